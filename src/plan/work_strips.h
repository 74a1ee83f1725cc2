/* One item of a work list: from the blocks in its rows to strips and bitmaps. */
#ifndef RSP_PLAN_WORK_STRIPS_H
#define RSP_PLAN_WORK_STRIPS_H

#include "plan/work_tables.h"

enum { RSP_RECENT_BITMAPS = 256 };

/* Cuts the items of one side. It starts zeroed but for the first two. */
typedef struct rsp_strip_cutter {
    rsp_work_lists *lists;
    rsp_side side;
    int32_t recent[RSP_RECENT_BITMAPS]; /* bitmaps by their hash, so that equal tiles mostly share one */
} rsp_strip_cutter;

static inline rsp_side rsp_other_side(rsp_side side) { return side == RSP_QUERIES ? RSP_KEYS : RSP_QUERIES; }

static inline rsp_range rsp_rows_on(const rsp_block *block, rsp_side side) {
    return side == RSP_QUERIES ? rsp_query_rows(block) : rsp_key_rows(block);
}

/* rsp_block_clip, with `rows` on that side and `columns` on the other. It keeps the block's tile. */
static inline bool rsp_clip_on(const rsp_block *block, rsp_side side, rsp_range rows, rsp_range columns,
                               rsp_block *part) {
    rsp_range tile = block->tile;
    if (!rsp_block_clip(block, side == RSP_QUERIES ? rows : columns, side == RSP_QUERIES ? columns : rows,
                        part))
        return false;
    part->tile = tile;
    return true;
}

/* Appends the strips of an item that starts at `row`. `blocks` are clipped to it, and are overwritten. */
rsp_status rsp_add_strips(rsp_strip_cutter *cutter, int64_t row, rsp_block *blocks, int64_t count);

#endif
