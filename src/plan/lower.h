/* A stage's blocks in the forms that FlashAttention, cuDNN and FlexAttention take. All indices here are rows.
 */
#ifndef RSP_PLAN_LOWER_H
#define RSP_PLAN_LOWER_H

#include "plan/mask.h"

/* FlashAttention's window, which counts from the diagonal through the last query and the last key.
 * -1 is unbounded: (-1, -1) is full, and (-1, 0) causal. */
typedef struct rsp_window {
    int64_t left, right;
} rsp_window;

/* Each of its queries sees a key. Unless it is full, it has no more queries than keys. */
typedef struct rsp_tile {
    rsp_range queries, keys;
    rsp_window window;
} rsp_tile;
typedef RSP_LIST(rsp_tile) rsp_tile_list;

/* What a kernel must support to compute some blocks, from least to most. */
typedef enum rsp_mask_complexity {
    RSP_ONE_BLOCK,   /* full or causal */
    RSP_MANY_BLOCKS, /* of those */
    RSP_WINDOWS,
    RSP_PREDICATE,
} rsp_mask_complexity;

rsp_mask_complexity rsp_complexity_of(const rsp_block *blocks, int64_t count);

typedef enum rsp_tiling {
    /* Causal tiles are square, so it does not matter from which corner a kernel counts. */
    RSP_SQUARE_TILES,
    /* For a kernel that takes ragged input. Tiles that can share a window get it and follow each other: they
     * are one call. */
    RSP_RAGGED_TILES,
    /* The same for one that is compiled for each window. Wherever a mask's band is cut, its tiles are full,
     * causal, (its width - 1, 0), or squares with (0, -1), which are causal when read backwards. */
    RSP_TILES_OF_FEW_WINDOWS,
    RSP_TILINGS,
} rsp_tiling;

static inline rsp_mask_complexity rsp_most_for_tiles(rsp_tiling tiling) {
    return tiling == RSP_SQUARE_TILES ? RSP_MANY_BLOCKS : RSP_WINDOWS;
}

/* `tiles` starts empty. */
rsp_status rsp_lower_to_tiles(const rsp_block *blocks, int64_t count, rsp_tiling tiling,
                              rsp_tile_list *tiles);

enum { RSP_CELL = 128, RSP_CELL_WORDS = RSP_CELL * RSP_CELL / 64, RSP_EMPTY_CELL = 0, RSP_FULL_CELL = 1 };

/* For FlexAttention, which takes any blocks: squares of RSP_CELL rows, each with the number of its bitmap. */
typedef struct rsp_grid {
    int64_t height, width;
    int32_t *cells;
    RSP_LIST(uint64_t) bitmaps; /* [bitmap][key][query / 64], with bit query % 64 set for a visible pair */
    int64_t *query_indices, *key_indices; /* of each row in the whole sequence; 0 if no block has the row */
} rsp_grid;

/* `blocks` are sorted. `grid` starts zeroed, and is to be freed also after a failure. */
rsp_status rsp_lower_to_grid(const rsp_block *blocks, int64_t count, int64_t queries, int64_t keys,
                             rsp_grid *grid);
void rsp_grid_free(rsp_grid *grid);

/* The block with rows for its indices, and without bits. */
static inline rsp_block rsp_block_in_rows(const rsp_block *block) {
    rsp_range queries = rsp_query_rows(block), keys = rsp_key_rows(block);
    int64_t shift = (keys.start - queries.start) - (block->slice.k0 - block->slice.q0);
    return (rsp_block){.slice = {queries.start, queries.end, keys.start, keys.end, block->slice.lo + shift,
                                 block->slice.hi + shift, 0},
                       .q_row = queries.start,
                       .k_row = keys.start};
}

#endif
