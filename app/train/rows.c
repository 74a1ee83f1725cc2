#include "train/rows.h"

static rsp_status add_piece(row_source *s, const document *record, rsp_range tokens) {
    bool goes_on = s->packing.for_scoring && tokens.end < record->place + record->length;
    rsp_range targets = {rsp_min(tokens.start + rsp_max(record->prompt, 1), tokens.end),
                         tokens.end + goes_on};
    bool shares = !s->packing.copy_prompts && record->prompt <= rsp_length(tokens);
    return RSP_PUSH(s->pieces, (piece){record, tokens, targets, shares ? record->prompt : 0, 0});
}

static rsp_status add_document(row_source *s, const document *record) {
    int64_t seq_len = s->packing.seq_len, kept = record->length;
    if (kept > seq_len && (s->packing.for_scoring ? record->prompt > 0 : record->has_labels)) {
        if (s->packing.overlong == OVERLONG_ERROR)
            return DOCUMENT_FAIL(
                record,
                "this record has %s and %" PRId64 " tokens, more than --seq-len %" PRId64 "; raise that%s",
                record->prompt > 0 ? "a response" : "labels", record->length, seq_len,
                s->packing.for_scoring ? "" : ", or pass --overlong drop or --overlong truncate");
        kept = s->packing.overlong == OVERLONG_DROP ? 0 : seq_len;
        s->overlong_documents++;
        s->lost_tokens += record->length - kept;
    }
    for (int64_t done = 0; done < kept; done += seq_len)
        RSP_TRY(add_piece(s, record,
                          (rsp_range){record->place + done, record->place + rsp_min(done + seq_len, kept)}));
    s->tokens += kept;
    s->longest_piece = rsp_max(s->longest_piece, rsp_min(kept, seq_len));
    return RSP_OK;
}

static rsp_status find_families(row_source *s) {
    for (int64_t i = 0; i < s->pieces.count; i++) {
        const document *record = s->pieces.items[i].record;
        int64_t *latest = &s->latest[record->eldest];
        if (record->prompt > 0 && *latest > 0 && !s->packing.in_order)
            s->next_of_family[*latest - 1] = i;
        else
            RSP_TRY(RSP_PUSH(s->families, i));
        *latest = i + 1;
    }
    return RSP_OK;
}

static void shuffle(row_source *s) {
    uint64_t key = rsp_hash(rsp_hash(0, (uint64_t)s->packing.seed), (uint64_t)s->passes++);
    for (int64_t i = 0; i < s->families.count; i++) {
        int64_t place = s->packing.in_order ? i : (int64_t)(rsp_hash(key, (uint64_t)i) % (uint64_t)(i + 1));
        s->family_order[i] = s->family_order[place];
        s->family_order[place] = s->families.items[i];
    }
    for (int64_t i = 0, count = 0; i < s->families.count; i++) {
        int64_t member = s->family_order[i];
        do s->shuffled[count++] = s->pieces.items[member];
        while ((member = s->next_of_family[member]) > 0);
    }
}

static void add_to_row(const dataset *data, row *to, const piece *p) {
    int64_t tokens = rsp_length(p->tokens), spared = p->behind_holder ? p->prompt : 0;
    to->piece_count++;
    to->tokens += tokens - spared;
    to->pairs += tokens * (tokens + 1) / 2 - spared * (spared + 1) / 2;
    for (int64_t i = p->targets.start; i < p->targets.end; i++)
        to->targets += data->labels.items[i] != NO_LABEL;
}

/* Starts a new row whenever the next piece does not fit. A prompt that the row has takes no room again. */
static void start_pass(row_source *s) {
    shuffle(s);
    memset(s->latest, 0, (size_t)s->data->documents.count * sizeof *s->latest);
    s->next_row = s->row_count = 0;
    for (int64_t i = 0, first = 0; i < s->pieces.count; i++) {
        piece *p = &s->shuffled[i];
        int64_t *holder = &s->latest[p->record->eldest];
        int64_t tokens = rsp_length(p->tokens) - (*holder > first ? p->prompt : 0);
        if (i == 0 || s->rows[s->row_count - 1].tokens + tokens > s->packing.seq_len)
            s->rows[s->row_count++] = (row){.pieces = &s->shuffled[first = i]};
        if (*holder <= first) *holder = i + 1;
        p->behind_holder = p->prompt > 0 ? i + 1 - *holder : 0;
        add_to_row(s->data, &s->rows[s->row_count - 1], p);
    }
}

rsp_status rows_init(row_source *source, const dataset *data, packing how) {
    *source = (row_source){.data = data, .packing = how};
    for (int64_t i = 0; i < data->documents.count; i++)
        RSP_TRY(add_document(source, &data->documents.items[i]));
    if (source->tokens == 0 && !how.for_scoring)
        return RSP_FAIL(RSP_INVALID, "%s",
                        source->overlong_documents ? "--overlong drop leaves no document to train on"
                                                   : "the data holds no token to train on");
    RSP_TRY(RSP_NEW(source->latest, data->documents.count));
    RSP_TRY(RSP_NEW(source->next_of_family, source->pieces.count));
    RSP_TRY(find_families(source));
    RSP_TRY(RSP_NEW(source->family_order, source->families.count));
    RSP_TRY(RSP_NEW(source->shuffled, source->pieces.count));
    RSP_TRY(RSP_NEW(source->rows, source->pieces.count));
    start_pass(source);
    return RSP_OK;
}

void rows_free(row_source *source) {
    free(source->pieces.items);
    free(source->families.items);
    free(source->next_of_family);
    free(source->family_order);
    free(source->latest);
    free(source->shuffled);
    free(source->rows);
}

const row *rows_next_step(row_source *source, int64_t *count) {
    if (source->next_row == source->row_count) start_pass(source);
    *count = rsp_min(source->packing.rows_per_step, source->row_count - source->next_row);
    source->next_row += *count;
    return source->rows + source->next_row - *count;
}
