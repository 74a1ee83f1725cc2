/* Cuts documents into samples, and groups the samples that share a prompt. */
#include "packing/dataset.h"

typedef struct sample_start {
    int64_t document, token;
} sample_start;

static int64_t sample_count(const source *s) { return s->samples.length / (int64_t)sizeof(sample_start); }

static rsp_status start_group(source *s) {
    if (s->group_count++ == UINT32_MAX)
        return RSP_FAIL(RSP_UNSUPPORTED,
                        "a source has over %" PRIu32 " samples; split it and give --data-weights",
                        UINT32_MAX);
    return spool_append(&s->groups, &(int64_t){sample_count(s)}, sizeof(int64_t));
}

static rsp_status keep_of_document(dataset *c, const document *record, int64_t *kept) {
    const packing *how = &c->packing;
    *kept = record->length;
    if (*kept <= how->seq_len || !(how->for_scoring ? record->prompt > 0 : record->has_labels)) return RSP_OK;
    if (how->overlong == OVERLONG_ERROR)
        return DOCUMENT_FAIL(
            record, "this record has %s and %" PRId64 " tokens, more than %s %" PRId64 "; raise that%s",
            record->prompt > 0 ? "a response" : "labels", record->length,
            how->length_flag ? how->length_flag : "--seq-len", how->seq_len,
            how->for_scoring ? "" : ", or pass --overlong drop or --overlong truncate");
    *kept = how->overlong == OVERLONG_DROP ? 0 : how->seq_len;
    c->overlong_documents++;
    c->lost_tokens += record->length - *kept;
    return RSP_OK;
}

/* Adds a document, and with it those that share its prompt, unless the data's order is kept. */
static rsp_status add_document(dataset *c, source *s, int64_t index) {
    document record;
    RSP_TRY(corpus_document(s->data, index, &record));
    bool is_grouped = record.prompt > 0 && !c->packing.in_order;
    if (is_grouped && record.first_with_prompt != index) return RSP_OK;
    for (int64_t first_sample = sample_count(s), kept;;) {
        RSP_TRY(keep_of_document(c, &record, &kept));
        for (int64_t token = 0; token < kept; token += c->packing.seq_len) {
            if (!is_grouped || sample_count(s) == first_sample) RSP_TRY(start_group(s));
            RSP_TRY(spool_append(&s->samples, &(sample_start){index, token}, sizeof(sample_start)));
        }
        s->tokens += kept;
        c->longest_sample = rsp_max(c->longest_sample, rsp_min(kept, c->packing.seq_len));
        if (!is_grouped || record.next_with_prompt == 0) return RSP_OK;
        index = record.next_with_prompt;
        RSP_TRY(corpus_document(s->data, index, &record));
    }
}

rsp_status dataset_add(dataset *c, corpus *data, double weight) {
    if (RSP_PUSH(c->sources, (source){data, .weight = weight}) != RSP_OK)
        return corpus_close(data), RSP_NO_MEMORY;
    source *s = &c->sources.items[c->sources.count - 1];
    int64_t overlong_before = c->overlong_documents;
    for (int64_t i = 0; i < corpus_documents(data); i++) RSP_TRY(add_document(c, s, i));
    c->documents += corpus_documents(data), c->tokens += s->tokens, c->samples += sample_count(s);
    if (s->tokens == 0 && !c->packing.for_scoring)
        return RSP_FAIL(RSP_INVALID, "%s",
                        c->overlong_documents > overlong_before
                            ? "--overlong drop leaves no document to train on"
                            : "the data holds no token to train on");
    return spool_append(&s->groups, &(int64_t){sample_count(s)}, sizeof(int64_t));
}

static rsp_status note_length(void *longest, const document *record) {
    *(int64_t *)longest = rsp_max(*(int64_t *)longest, record->length);
    return RSP_OK;
}

rsp_status dataset_for_scoring(dataset *c, corpus *data, int64_t usual_row_tokens) {
    c->packing.in_order = c->packing.for_scoring = true;
    if (c->packing.seq_len == 0) {
        c->packing.seq_len = usual_row_tokens;
        rsp_status status = corpus_visit(data, note_length, &c->packing.seq_len);
        if (status != RSP_OK) return corpus_close(data), status;
    }
    return dataset_add(c, data, 1);
}

void dataset_free(dataset *c) {
    for (int64_t i = 0; i < c->sources.count; i++) {
        corpus_close(c->sources.items[i].data);
        spool_free(&c->sources.items[i].samples);
        spool_free(&c->sources.items[i].groups);
    }
    free(c->sources.items);
}

rsp_status dataset_sample(const dataset *c, const source *from, int64_t group, int64_t member, sample *found,
                          int64_t *members) {
    rsp_range samples;
    sample_start start;
    document record;
    RSP_TRY(spool_read(&from->groups, group * (int64_t)sizeof(int64_t), &samples, sizeof samples));
    *members = rsp_length(samples);
    if (member >= *members)
        return RSP_FAIL(RSP_INVALID, "the data has no sample at the checkpoint's position");
    RSP_TRY(
        spool_read(&from->samples, (samples.start + member) * (int64_t)sizeof start, &start, sizeof start));
    RSP_TRY(corpus_document(from->data, start.document, &record));

    rsp_range tokens = {start.token, rsp_min(start.token + c->packing.seq_len, record.length)};
    bool goes_on = c->packing.for_scoring && tokens.end < record.length;
    rsp_range targets = {rsp_min(tokens.start + rsp_max(record.prompt, 1), tokens.end), tokens.end + goes_on};
    bool shares = !c->packing.copy_prompts && record.prompt <= rsp_length(tokens);
    *found = (sample){from->data, start.document, record, tokens, targets, shares ? record.prompt : 0, 0};
    return RSP_OK;
}
