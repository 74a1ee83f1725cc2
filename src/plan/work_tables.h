/* The tables that our GPU kernels read for one pass. work_list.c fills them. */
#ifndef RSP_PLAN_WORK_TABLES_H
#define RSP_PLAN_WORK_TABLES_H

#include "plan/mask.h"
#include "plan/work_item.h"

typedef struct rsp_launch {
    rsp_range steps; /* of the pass. Exact mode cuts a stage into several for the CPU */
    /* For each side: its items, the most costly first, and where its rows start among the indices. */
    rsp_range items[RSP_SIDES];
    int64_t first_index[RSP_SIDES];
    /* Of the last side that has items: the tiles of all of them, and of the first. */
    int64_t tiles, most_tiles;
    bool overlaps_transfers;
} rsp_launch;

typedef struct rsp_work_lists {
    rsp_tile_shape shapes[RSP_SIDES];
    RSP_LIST(rsp_launch) launches;
    RSP_LIST(rsp_item) items;
    RSP_LIST(rsp_strip) strips;
    RSP_LIST(rsp_bitmap_row) bitmaps;
    /* Each row's index in the whole sequence, or 0 if no block has the row. Each array of rows is followed by
     * RSP_LARGEST_TILE zeros, for tiles that reach past its end. */
    RSP_LIST(int32_t) indices;
    RSP_LIST(rsp_visits) visits; /* in forward, for each query row */
    bool has_unvisited_queries;
} rsp_work_lists;

#endif
