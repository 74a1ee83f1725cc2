#include "plan/mask.h"

#include <stdatomic.h>

rsp_status rsp_mask_start(rsp_mask **mask) {
    RSP_TRY(RSP_NEW(*mask, 1));
    (*mask)->owners = 1;
    return RSP_OK;
}

rsp_status rsp_mask_add(rsp_mask *mask, rsp_slice slice) {
    rsp_block block = {.slice = slice, .q_row = slice.q0, .k_row = slice.k0};
    return rsp_block_clip(&block, RSP_ALL_ROWS, RSP_ALL_ROWS, &block) ? RSP_PUSH(mask->blocks, block)
                                                                      : RSP_OK;
}

rsp_status rsp_mask_end(rsp_mask **mask, rsp_status status) {
    rsp_mask *made = *mask;
    if (status != RSP_OK) {
        rsp_mask_destroy(made);
        *mask = NULL;
        return status;
    }
    rsp_blocks_sort(made->blocks.items, made->blocks.count);
    made->lengths_hash =
        rsp_hash_bytes(0, made->documents.items, made->documents.count * (int64_t)sizeof(rsp_document));
    made->hash = rsp_hash_bytes(0, made->words.items, made->words.count * (int64_t)sizeof(uint64_t));
    for (int64_t i = 0; i < made->blocks.count; i++) {
        const rsp_block *block = &made->blocks.items[i];
        made->pairs += rsp_block_pairs(block);
        made->slice_keys += rsp_length(rsp_key_rows(block));
        made->hash = rsp_hash_bytes(made->hash + (block->bits != NULL), &block->slice, sizeof block->slice);
    }
    return RSP_OK;
}

rsp_mask *rsp_mask_share(const rsp_mask *mask) {
    rsp_mask *shared = (rsp_mask *)mask;
    shared->owners++;
    return shared;
}

void rsp_mask_destroy(rsp_mask *mask) {
    if (!mask || --mask->owners > 0) return;
    for (int64_t i = 0; i < mask->rows.count; i++) rsp_mask_destroy(mask->rows.items[i]);
    free(mask->rows.items);
    free(mask->blocks.items);
    free(mask->documents.items);
    free(mask->words.items);
    free(mask);
}

int64_t rsp_mask_tokens(const rsp_mask *mask) { return mask->tokens; }
int64_t rsp_mask_pairs(const rsp_mask *mask) { return mask->pairs; }

void rsp_mask_positions(const rsp_mask *mask, int64_t *positions) {
    for (int64_t i = 0; i < mask->documents.count; i++) {
        rsp_document document = mask->documents.items[i];
        for (int64_t token = document.tokens.start; token < document.tokens.end; token++)
            positions[token] = document.position++;
    }
}

bool rsp_block_within(const rsp_block *block, rsp_slice slice, rsp_block *part) {
    *part = *block;
    part->slice.lo = rsp_max(block->slice.lo, slice.lo);
    part->slice.hi = rsp_min(block->slice.hi, slice.hi);
    return rsp_block_clip(part, (rsp_range){slice.q0, slice.q1}, (rsp_range){slice.k0, slice.k1}, part);
}

rsp_status rsp_check_disjoint(const rsp_block *blocks, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        for (int64_t j = i + 1; j < count && blocks[j].slice.q0 < blocks[i].slice.q1; j++) {
            rsp_block both;
            if (rsp_block_within(&blocks[i], blocks[j].slice, &both))
                return RSP_FAIL(RSP_INVALID, "slices overlap: two hold query %" PRId64 " with key %" PRId64,
                                both.slice.q0, both.slice.k0);
        }
    }
    return RSP_OK;
}

/* Any two slices that share a query must be compared. */
static rsp_status check_comparisons(const rsp_block *blocks, int64_t count) {
    int64_t comparisons = 0;
    for (int64_t i = 0; i < count; i++)
        comparisons += RSP_FIRST_ABOVE(blocks, count, q_row, blocks[i].slice.q1 - 1) - i - 1;
    if (comparisons <= RSP_MAX_WORK) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "%" PRId64 " pairs of slices share a query, over the limit of %" PRId64
                    "; join neighbouring slices, or filter a mask",
                    comparisons, RSP_MAX_WORK);
}

static rsp_status add_slices(rsp_mask *mask, int64_t tokens, const rsp_slice *slices, int64_t count) {
    if (tokens < 0 || tokens > RSP_MAX_TOKENS)
        return RSP_FAIL(RSP_INVALID, "a mask has 0 to %" PRId64 " tokens, not %" PRId64, RSP_MAX_TOKENS,
                        tokens);
    if (count < 0 || (count > 0 && !slices))
        return RSP_FAIL(RSP_INVALID, "the slices are NULL or their count is negative");
    if (count > RSP_MAX_SLICES)
        return RSP_FAIL(RSP_INVALID, "%" PRId64 " slices are over the limit of %d; join neighbouring ones",
                        count, RSP_MAX_SLICES);
    mask->tokens = tokens;
    if (tokens > 0) RSP_TRY(RSP_PUSH(mask->documents, (rsp_document){{0, tokens}, 0, -1}));
    for (int64_t i = 0; i < count; i++) {
        rsp_slice s = slices[i];
        if (s.q0 < 0 || s.q0 > s.q1 || s.q1 > tokens || s.k0 < 0 || s.k0 > s.k1 || s.k1 > tokens)
            return RSP_FAIL(RSP_INVALID,
                            "slice %" PRId64 ": queries [%" PRId64 ", %" PRId64 ") and keys [%" PRId64
                            ", %" PRId64 ") must be ranges within the %" PRId64 " tokens",
                            i, s.q0, s.q1, s.k0, s.k1, tokens);
        if (s.lo > s.hi)
            return RSP_FAIL(RSP_INVALID, "slice %" PRId64 ": lo (%" PRId64 ") is above hi (%" PRId64 ")", i,
                            s.lo, s.hi);
        if (s.offset < -RSP_MAX_TOKENS || s.offset > RSP_MAX_TOKENS)
            return RSP_FAIL(RSP_INVALID,
                            "slice %" PRId64 ": an offset of %" PRId64 " is longer than any sequence", i,
                            s.offset);
        RSP_TRY(rsp_mask_add(mask, s));
    }
    rsp_blocks_sort(mask->blocks.items, mask->blocks.count);
    RSP_TRY(check_comparisons(mask->blocks.items, mask->blocks.count));
    return rsp_check_disjoint(mask->blocks.items, mask->blocks.count);
}

rsp_status rsp_mask_from_slices(int64_t tokens, const rsp_slice *slices, int64_t count, rsp_mask **mask) {
    RSP_TRY(rsp_mask_start(mask));
    return rsp_mask_end(mask, add_slices(*mask, tokens, slices, count));
}

int64_t rsp_mask_slices(const rsp_mask *mask, int64_t start, int64_t end, rsp_slice *slices,
                        int64_t capacity) {
    rsp_range queries = {rsp_clamp(start, 0, mask->tokens), rsp_clamp(end, 0, mask->tokens)};
    rsp_range near = rsp_blocks_near(mask->blocks.items, mask->blocks.count, queries);
    int64_t count = 0;
    for (int64_t i = near.start; i < near.end; i++) {
        rsp_block part;
        if (!rsp_block_clip(&mask->blocks.items[i], queries, RSP_ALL_ROWS, &part)) continue;
        if (count < capacity) slices[count] = part.slice;
        count++;
    }
    return count;
}
