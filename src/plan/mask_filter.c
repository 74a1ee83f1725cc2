/* A predicate is evaluated once, into tiles of 64 by 64. Empty tiles vanish, full ones are plain blocks, and
 * partial ones are blocks with bits. Neighbours of one kind in a row of tiles become one block. */
#include "plan/mask.h"

typedef enum fill { EMPTY, PARTIAL, FULL } fill;

typedef struct filter {
    rsp_tile_filter *keep;
    void *context;
    rsp_mask *mask;
    uint64_t *words; /* of the current row of tiles, by key */
} filter;

static int64_t first_of_tile(const rsp_block *row) { return row->slice.q0 / RSP_BIT_TILE * RSP_BIT_TILE; }

static fill fill_of(const filter *f, const rsp_block *row, rsp_range keys) {
    bool any = false, all = !row->bits;
    for (int64_t key = keys.start; key < keys.end; key++) {
        any |= f->words[key] != 0;
        all &= f->words[key] == rsp_block_query_bits(row, key, first_of_tile(row));
    }
    return !any ? EMPTY : all ? FULL : PARTIAL;
}

/* `words` may still move, so a partial block only marks that it has bits. */
static rsp_status add_tiles(const filter *f, const rsp_block *row, rsp_range keys, fill kind) {
    rsp_block block;
    if (kind == EMPTY || !rsp_block_clip(row, RSP_ALL_ROWS, keys, &block)) return RSP_OK;
    if (f->mask->blocks.count == RSP_MAX_SLICES ||
        (kind == PARTIAL && f->mask->words.count + rsp_length(keys) > RSP_MAX_MASK_WORDS))
        return RSP_FAIL(RSP_INVALID,
                        "what the predicate keeps is over the limit of %d slices or %d partial tiles; give "
                        "its regular part as a window, blocks or slices",
                        RSP_MAX_SLICES, RSP_MAX_MASK_WORDS / RSP_BIT_TILE);
    block.bits = kind == PARTIAL ? f->words : NULL;
    for (int64_t key = block.slice.k0; kind == PARTIAL && key < block.slice.k1; key++)
        RSP_TRY(RSP_PUSH(f->mask->words, f->words[key]));
    return RSP_PUSH(f->mask->blocks, block);
}

static rsp_status add_row(const filter *f, const rsp_block *row) {
    for (int64_t key = row->slice.k0; key < row->slice.k1; key++)
        f->words[key] = rsp_block_query_bits(row, key, first_of_tile(row));
    RSP_TRY(f->keep(f->context, rsp_query_rows(row), rsp_key_rows(row), f->words + row->slice.k0));
    rsp_range run = {row->slice.k0, row->slice.k0};
    fill run_kind = EMPTY;
    while (run.end < row->slice.k1) {
        rsp_range keys = {run.end, rsp_min(rsp_round_up(run.end + 1, RSP_BIT_TILE), row->slice.k1)};
        fill kind = fill_of(f, row, keys);
        if (kind != run_kind) {
            RSP_TRY(add_tiles(f, row, run, run_kind));
            run.start = keys.start, run_kind = kind;
        }
        run.end = keys.end;
    }
    return add_tiles(f, row, run, run_kind);
}

static rsp_status add_filtered(filter *f, const rsp_mask *base) {
    rsp_mask *mask = f->mask;
    if (base->pairs > RSP_MAX_FILTERED_PAIRS)
        return RSP_FAIL(RSP_INVALID,
                        "a predicate on %" PRId64 " pairs is over the limit of %" PRId64
                        "; filter a narrower mask, such as a window or documents",
                        base->pairs, RSP_MAX_FILTERED_PAIRS);
    mask->tokens = base->tokens;
    RSP_TRY(RSP_NEW(f->words, base->tokens));
    for (int64_t i = 0; i < base->documents.count; i++)
        RSP_TRY(RSP_PUSH(mask->documents, base->documents.items[i]));
    for (int64_t i = 0; i < base->blocks.count; i++) {
        const rsp_block *block = &base->blocks.items[i];
        for (int64_t q = block->slice.q0 / RSP_BIT_TILE * RSP_BIT_TILE; q < block->slice.q1;
             q += RSP_BIT_TILE) {
            rsp_block row;
            if (rsp_block_clip(block, (rsp_range){q, q + RSP_BIT_TILE}, RSP_ALL_ROWS, &row))
                RSP_TRY(add_row(f, &row));
        }
    }
    for (int64_t i = 0, word = 0; i < mask->blocks.count; i++) {
        rsp_block *block = &mask->blocks.items[i];
        if (!block->bits) continue;
        block->bits = mask->words.items + word;
        word += block->slice.k1 - block->slice.k0;
    }
    return RSP_OK;
}

rsp_status rsp_mask_filter_tiles(const rsp_mask *base, const rsp_mask *beside, rsp_tile_filter *keep,
                                 void *context, rsp_mask **mask) {
    RSP_TRY(rsp_mask_start(mask));
    filter f = {keep, context, *mask, NULL};
    rsp_status status = add_filtered(&f, base);
    free(f.words);
    for (int64_t i = 0; beside && i < beside->blocks.count && status == RSP_OK; i++)
        status = RSP_PUSH((*mask)->blocks, beside->blocks.items[i]);
    return rsp_mask_end(mask, status);
}

typedef struct predicate {
    rsp_predicate *keep;
    void *context;
} predicate;

static rsp_status ask_each_pair(void *context, rsp_range queries, rsp_range keys, uint64_t *words) {
    const predicate *p = context;
    int64_t first = queries.start / RSP_BIT_TILE * RSP_BIT_TILE;
    for (int64_t key = keys.start; key < keys.end; key++, words++)
        for (uint64_t rest = *words; rest; rest &= rest - 1)
            if (!p->keep(p->context, first + __builtin_ctzll(rest), key)) *words &= ~(rest & -rest);
    return RSP_OK;
}

rsp_status rsp_mask_filter(const rsp_mask *base, rsp_predicate *keep, void *context, rsp_mask **mask) {
    *mask = NULL;
    if (!base || !keep) return RSP_FAIL(RSP_INVALID, "rsp_mask_filter needs a mask and a predicate");
    return rsp_mask_filter_tiles(base, NULL, ask_each_pair, &(predicate){keep, context}, mask);
}
