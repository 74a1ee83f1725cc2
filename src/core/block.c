#include "core/block.h"

#include "base/sorted.h"

static int64_t triangle(int64_t side) { return side * (side + 1) / 2; }

/* A tight slice is its rectangle less two whole corners. */
int64_t rsp_block_pairs(const rsp_block *block) {
    const rsp_slice *slice = &block->slice;
    if (!block->bits)
        return (slice->q1 - slice->q0) * (slice->k1 - slice->k0) -
               triangle(slice->k1 - 1 - slice->q0 - slice->hi) -
               triangle(slice->lo - (slice->k0 - (slice->q1 - 1)));
    int64_t pairs = 0;
    for (int64_t key = slice->k0; key < slice->k1; key++)
        pairs += __builtin_popcountll(rsp_block_query_bits(block, key, slice->q0));
    return pairs;
}

/* A total order on disjoint blocks, so that every C library sorts them alike. */
static int compare_blocks(const void *left, const void *right) {
    const rsp_block *a = left, *b = right;
    if (a->q_row != b->q_row) return a->q_row < b->q_row ? -1 : 1;
    if (a->k_row != b->k_row) return a->k_row < b->k_row ? -1 : 1;
    return (a->slice.lo > b->slice.lo) - (a->slice.lo < b->slice.lo);
}

void rsp_blocks_sort(rsp_block *blocks, int64_t count) {
    if (count > 1) qsort(blocks, (size_t)count, sizeof *blocks, compare_blocks);
    int64_t rows_end = 0;
    for (int64_t i = 0; i < count; i++)
        blocks[i].rows_end = rows_end = rsp_max(rows_end, rsp_query_rows(&blocks[i]).end);
}

rsp_range rsp_blocks_near(const rsp_block *blocks, int64_t count, rsp_range rows) {
    int64_t first = RSP_FIRST_ABOVE(blocks, count, rows_end, rows.start), end = first;
    while (end < count && blocks[end].q_row < rows.end) end++;
    return (rsp_range){first, end};
}
