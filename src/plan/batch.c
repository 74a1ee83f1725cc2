#include "plan/batch.h"

/* A predicate's bits lie in aligned tiles of queries, so such rows start at a multiple of the tile. No rank
 * holds the indices between two rows. */
static int64_t pitch_of(const rsp_mask *const *rows, int64_t count) {
    bool has_bits = false;
    for (int64_t i = 0; i < count; i++) has_bits |= rows[i]->words.count > 0;
    return rsp_round_up(rows[0]->tokens, has_bits ? RSP_BIT_TILE : 1);
}

static rsp_status add_row(rsp_mask *mask, const rsp_mask *row, int64_t shift) {
    RSP_TRY(RSP_RESERVE(mask->rows, 1));
    mask->rows.items[mask->rows.count++] = rsp_mask_share(row);
    for (int64_t i = 0; i < row->blocks.count; i++) {
        rsp_block block = row->blocks.items[i];
        block.slice.q0 += shift, block.slice.q1 += shift, block.q_row += shift;
        block.slice.k0 += shift, block.slice.k1 += shift, block.k_row += shift;
        RSP_TRY(RSP_PUSH(mask->blocks, block));
    }
    for (int64_t i = 0, first = mask->documents.count; i < row->documents.count; i++) {
        rsp_document document = row->documents.items[i];
        document.tokens.start += shift, document.tokens.end += shift;
        if (document.parent >= 0) document.parent += first;
        RSP_TRY(RSP_PUSH(mask->documents, document));
    }
    return RSP_OK;
}

static rsp_status add_rows(rsp_mask *mask, const rsp_mask *const *rows, int64_t count) {
    mask->row_pitch = pitch_of(rows, count);
    if (mask->row_pitch > RSP_MAX_TOKENS / count)
        return RSP_FAIL(RSP_INVALID,
                        "%" PRId64 " rows of %" PRId64 " tokens are over the limit of %" PRId64
                        " tokens in a batch",
                        count, rows[0]->tokens, RSP_MAX_TOKENS);
    mask->tokens = count * mask->row_pitch;
    for (int64_t i = 0; i < count; i++) RSP_TRY(add_row(mask, rows[i], i * mask->row_pitch));
    return RSP_OK;
}

rsp_status rsp_mask_of_batch(const rsp_mask *const *rows, int64_t count, rsp_mask **mask) {
    RSP_TRY(rsp_mask_start(mask));
    return rsp_mask_end(mask, add_rows(*mask, rows, count));
}

rsp_status rsp_layout_of_batch(const rsp_layout *row, const rsp_mask *batch, rsp_layout **layout) {
    rsp_run *runs;
    int64_t count = batch->rows.count * row->run_count;
    RSP_TRY(RSP_NEW(runs, count));
    for (int64_t i = 0; i < count; i++) {
        int64_t shift = i / row->run_count * batch->row_pitch;
        runs[i] = row->by_rank[i % row->run_count];
        runs[i].start += shift, runs[i].end += shift;
    }
    rsp_status status = rsp_layout_from_sound_runs(batch->tokens, row->degree, runs, count, layout);
    free(runs);
    return status;
}
