/* Stores the documents that the readers find, and adds each to the corpus's fingerprint. */
#include "data/reader.h"

#include <math.h>

/* The fingerprint */

void fingerprint_integer(reader *in, int64_t value) {
    in->data->fingerprint = rsp_hash(in->data->fingerprint, (uint64_t)value);
}

void fingerprint_real(reader *in, double value) {
    int64_t bits = -1; /* machines differ in those of NAN */
    if (!isnan(value)) memcpy(&bits, &value, sizeof bits);
    fingerprint_integer(in, bits);
}

void fingerprint_ids(reader *in, const int32_t *ids, int64_t count) {
    for (int64_t i = 0; i < count; i++) fingerprint_integer(in, ids[i]);
}

/* Documents */

void start_document(reader *in, int64_t line) {
    in->open = (document){.place = in->data->tokens.length,
                          .file = in->file,
                          .line = line,
                          .first_with_prompt = corpus_documents(in->data),
                          .advantage = NAN};
    in->record.count = 0;
}

static rsp_status store_tokens(reader *in, int32_list *list) {
    int64_t count = list->count;
    list->count = 0;
    fingerprint_ids(in, list->items, count);
    return spool_append(&in->data->tokens, list->items, count * (int64_t)sizeof(int32_t));
}

rsp_status store_ids(reader *in) {
    in->open.length += in->ids.count;
    return store_tokens(in, &in->ids);
}

static rsp_status store_logprobs(reader *in, policy which) {
    int64_t count = in->logprobs[which].count;
    in->logprobs[which].count = 0;
    for (int64_t i = 0; i < count; i++) fingerprint_real(in, in->logprobs[which].items[i]);
    fingerprint_integer(in, count);
    return spool_append(&in->data->tokens, in->logprobs[which].items, count * (int64_t)sizeof(float));
}

rsp_status end_document(reader *in) {
    RSP_TRY(store_ids(in));
    fingerprint_integer(in, ~in->open.length); /* negative, so that it cannot pass for an id */
    if (in->open.has_labels) {
        RSP_TRY(store_tokens(in, &in->labels));
        for (policy p = 0; p < POLICIES; p++) RSP_TRY(store_logprobs(in, p));
        fingerprint_integer(in, in->open.prompt), fingerprint_real(in, in->open.advantage);
    }
    if (in->record.count > 0) {
        RSP_TRY(spool_append(&in->data->tokens, &in->record.count, sizeof in->record.count));
        RSP_TRY(spool_append(&in->data->tokens, in->record.items, in->record.count));
    }
    return spool_append(&in->data->documents, &in->open, sizeof in->open);
}

rsp_status amend_document(reader *in, int64_t index, size_t offset, const void *value, size_t size) {
    int64_t at = index * (int64_t)sizeof(document) + (int64_t)offset;
    return spool_overwrite(&in->data->documents, at, value, (int64_t)size);
}

/* The reader */

rsp_status reader_start(reader *in, read_options how) {
    *in = (reader){
        .how = how,
        .fields = {how.renamings, how.renaming_count, .has_first_conventions = how.conventions == 1}};
    RSP_TRY(fields_check_renamings(&in->fields));
    RSP_TRY(RSP_NEW(in->data, 1));
    in->data->vocabulary = how.vocabulary, in->data->keeps_records = how.replacing != 0;
    return RSP_OK;
}

rsp_status reader_finish(reader *in, rsp_status status, corpus **made) {
    tokenizer_free(in->encoder);
    fields_free(&in->fields);
    free(in->ids.items), free(in->labels.items), free(in->starts.items), free(in->other_starts.items);
    for (policy p = 0; p < POLICIES; p++) free(in->logprobs[p].items);
    free(in->record.items), free(in->group_name.items);
    interner_free(&in->group_names), interner_free(&in->prompts);
    free(in->groups.items), free(in->shared_prompts.items), free(in->rewards.items);
    if (status != RSP_OK) corpus_close(in->data);
    *made = status == RSP_OK ? in->data : NULL;
    return status;
}

static rsp_status add_ids(reader *in, const int32_t *ids, int64_t length) {
    start_document(in, corpus_documents(in->data) + 1);
    for (int64_t i = 0; i < length; i++) RSP_TRY(RSP_PUSH(in->ids, ids[i]));
    return end_document(in);
}

rsp_status corpus_of_ids(const int32_t *ids, const int64_t *lengths, int64_t documents, corpus **made) {
    reader in;
    rsp_status status = reader_start(&in, (read_options){0});
    in.file = "the given ids";
    for (int64_t i = 0; i < documents && status == RSP_OK; ids += lengths[i++])
        status = add_ids(&in, ids, lengths[i]);
    return reader_finish(&in, status, made);
}
