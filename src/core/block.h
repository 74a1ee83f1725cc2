/* A block is what the planner hands to the kernels: a slice of the mask, and the rows at which its
 * queries and keys lie in memory. In a mask itself, rows are indices. */
#ifndef RSP_CORE_BLOCK_H
#define RSP_CORE_BLOCK_H

#include <ringspan/mask.h>

#include "base/range.h"

#define RSP_ALL_ROWS ((rsp_range){0, (int64_t)1 << 60})

enum { RSP_BIT_TILE = 64, RSP_KEY_TILE = 96 };

typedef struct rsp_block {
    rsp_slice slice; /* tight: each of its queries, keys and diagonals has a pair, `bits` apart */
    int64_t q_row, k_row;
    /* NULL, or what a predicate left: a word for each key from k0, with bit q % 64 set if query q sees it.
     * The block's queries then lie in one aligned tile of 64. */
    const uint64_t *bits;
    int64_t rows_end; /* in a sorted list: the highest end of the query rows of this and all earlier blocks */
    /* In exact mode, a block's keys lie in one tile of up to RSP_KEY_TILE, which a query folds in at once.
     * These are that tile's rows, from its first key on. Otherwise empty. */
    rsp_range tile;
} rsp_block;

static inline rsp_range rsp_query_rows(const rsp_block *block) {
    return (rsp_range){block->q_row, block->q_row + block->slice.q1 - block->slice.q0};
}

static inline rsp_range rsp_key_rows(const rsp_block *block) {
    return (rsp_range){block->k_row, block->k_row + block->slice.k1 - block->slice.k0};
}

/* The part of a block in these rows, made tight. False if nothing is left. `part` may be `block`. */
static inline bool rsp_block_clip(const rsp_block *block, rsp_range queries, rsp_range keys,
                                  rsp_block *part) {
    rsp_slice old = block->slice, cut = old;
    int64_t q_shift = old.q0 - block->q_row, k_shift = old.k0 - block->k_row;
    int64_t q0 = rsp_max(old.q0, queries.start + q_shift), q1 = rsp_min(old.q1, queries.end + q_shift);
    int64_t k0 = rsp_max(old.k0, keys.start + k_shift), k1 = rsp_min(old.k1, keys.end + k_shift);
    if (q0 >= q1 || k0 >= k1) return false;
    cut.lo = rsp_max(old.lo, k0 - (q1 - 1));
    cut.hi = rsp_min(old.hi, k1 - 1 - q0);
    if (cut.lo > cut.hi) return false;
    cut.q0 = rsp_max(q0, k0 - cut.hi);
    cut.q1 = rsp_min(q1, k1 - cut.lo);
    cut.k0 = rsp_max(k0, q0 + cut.lo);
    cut.k1 = rsp_min(k1, q1 + cut.hi);
    *part = (rsp_block){.slice = cut,
                        .q_row = cut.q0 - q_shift,
                        .k_row = cut.k0 - k_shift,
                        .bits = block->bits ? block->bits + (cut.k0 - old.k0) : NULL};
    return true;
}

/* Which of the 64 queries from index `first` see a key of the block: bit 0 is query `first`. */
static inline uint64_t rsp_block_query_bits(const rsp_block *block, int64_t key, int64_t first) {
    const rsp_slice *slice = &block->slice;
    int64_t start = rsp_max(rsp_max(slice->q0, key - slice->hi) - first, 0);
    int64_t end = rsp_min(rsp_min(slice->q1, key - slice->lo + 1) - first, 64);
    if (start >= end) return 0;
    uint64_t queries = ~(uint64_t)0 >> (64 - (end - start)) << start;
    if (!block->bits) return queries;
    uint64_t word = block->bits[key - slice->k0], shift = (uint64_t)first % 64;
    return queries & (word >> shift | word << (64 - shift) % 64);
}

int64_t rsp_block_pairs(const rsp_block *block);

/* What it costs a kernel, in pairs. A predicate's partial tiles cost as much as full ones. */
static inline int64_t rsp_block_work(const rsp_block *block) {
    return rsp_block_pairs(block->bits ? &(rsp_block){.slice = block->slice} : block);
}

/* Sorts by query row, then by key row, and sets `rows_end`. */
void rsp_blocks_sort(rsp_block *blocks, int64_t count);

/* The stretch of a sorted list outside which no block has a query in `rows`. */
rsp_range rsp_blocks_near(const rsp_block *blocks, int64_t count, rsp_range rows);

#endif
