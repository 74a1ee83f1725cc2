#include "train/rows.h"

static rsp_status add_document(row_source *s, const document *record) {
    int64_t seq_len = s->packing.seq_len, kept = record->length;
    if (record->has_labels && kept > seq_len) {
        if (s->packing.overlong == OVERLONG_ERROR)
            return RSP_FAIL(RSP_INVALID,
                            "%s:%" PRId64 ": this record has labels and %" PRId64
                            " tokens, more than --seq-len %" PRId64
                            "; raise that, or pass --overlong drop or --overlong truncate",
                            record->file, record->line, record->length, seq_len);
        kept = s->packing.overlong == OVERLONG_DROP ? 0 : seq_len;
        s->overlong_documents++;
        s->lost_tokens += record->length - kept;
    }
    for (int64_t done = 0; done < kept; done += seq_len)
        RSP_TRY(RSP_PUSH(s->pieces,
                         (rsp_range){record->start + done, record->start + rsp_min(done + seq_len, kept)}));
    s->tokens += kept;
    s->longest_piece = rsp_max(s->longest_piece, rsp_min(kept, seq_len));
    return RSP_OK;
}

/* A piece's first token is nobody's target. */
static int64_t count_targets(const dataset *data, rsp_range piece) {
    int64_t targets = 0;
    for (int64_t i = piece.start + 1; i < piece.end; i++) targets += data->labels.items[i] != NO_LABEL;
    return targets;
}

/* Shuffles the pieces by seed and pass, and starts a new row whenever the next piece does not fit. */
static void start_pass(row_source *s) {
    uint64_t key = rsp_hash(rsp_hash(0, (uint64_t)s->packing.seed), (uint64_t)s->passes++);
    for (int64_t i = 0; i < s->pieces.count; i++) {
        int64_t place = s->packing.in_order ? i : (int64_t)(rsp_hash(key, (uint64_t)i) % (uint64_t)(i + 1));
        s->shuffled[i] = s->shuffled[place];
        s->shuffled[place] = s->pieces.items[i];
    }
    s->next_row = s->row_count = 0;
    for (int64_t i = 0; i < s->pieces.count; i++) {
        int64_t tokens = rsp_length(s->shuffled[i]);
        if (i == 0 || s->rows[s->row_count - 1].tokens + tokens > s->packing.seq_len)
            s->rows[s->row_count++] = (row){.pieces = &s->shuffled[i]};
        row *last = &s->rows[s->row_count - 1];
        last->piece_count++;
        last->tokens += tokens;
        last->pairs += tokens * (tokens + 1) / 2;
        last->targets += count_targets(s->data, s->shuffled[i]);
    }
}

rsp_status rows_init(row_source *source, const dataset *data, packing how) {
    *source = (row_source){.data = data, .packing = how};
    for (int64_t i = 0; i < data->documents.count; i++)
        RSP_TRY(add_document(source, &data->documents.items[i]));
    if (source->tokens == 0)
        return RSP_FAIL(RSP_INVALID, "%s",
                        source->overlong_documents ? "--overlong drop leaves no document to train on"
                                                   : "the data holds no token to train on");
    RSP_TRY(RSP_NEW(source->shuffled, source->pieces.count));
    RSP_TRY(RSP_NEW(source->rows, source->pieces.count));
    start_pass(source);
    return RSP_OK;
}

void rows_free(row_source *source) {
    free(source->pieces.items);
    free(source->shuffled);
    free(source->rows);
}

const row *rows_next_step(row_source *source, int64_t *count) {
    if (source->next_row == source->row_count) start_pass(source);
    *count = rsp_min(source->packing.rows_per_step, source->row_count - source->next_row);
    source->next_row += *count;
    return source->rows + source->next_row - *count;
}
