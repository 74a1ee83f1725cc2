/* Fetching from an open corpus. reader.h says how a document lies in it. */
#include "io/corpus.h"

#include "io/reader.h"

enum { TOKEN_BYTES = 4 };

void corpus_close(corpus *data) {
    if (!data) return;
    string_list_free(&data->files);
    spool_free(&data->documents), spool_free(&data->tokens);
    free(data->chat_template);
    free(data);
}

int64_t corpus_documents(const corpus *data) { return data->documents.length / (int64_t)sizeof(document); }

const char *corpus_chat_template(const corpus *data) { return data->chat_template; }

uint64_t corpus_fingerprint(const corpus *data) { return data->fingerprint; }

rsp_status corpus_document(const corpus *data, int64_t index, document *record) {
    if (index < 0 || index >= corpus_documents(data))
        return RSP_FAIL(RSP_INVALID, "there is no document %" PRId64 " among %" PRId64, index,
                        corpus_documents(data));
    return spool_read(&data->documents, index * (int64_t)sizeof *record, record, sizeof *record);
}

rsp_status corpus_visit(const corpus *data, document_visitor *visit, void *context) {
    for (int64_t i = 0; i < corpus_documents(data); i++) {
        document record;
        RSP_TRY(corpus_document(data, i, &record));
        RSP_TRY(visit(context, &record));
    }
    return RSP_OK;
}

rsp_status document_blame(const document *record) {
    if (record->line == 0) return RSP_FAIL(RSP_INVALID, "%s: %s", record->file, rsp_last_error());
    return RSP_FAIL(RSP_INVALID, "%s:%" PRId64 ": %s", record->file, record->line, rsp_last_error());
}

/* Ids are column 0. */
static int64_t column_of_logprobs(const document *record, policy which) {
    int64_t column = 1 + record->has_labels;
    for (policy p = 0; p < which; p++) column += record->has_logprobs[p];
    return column;
}

static int64_t column_start(const document *record, int64_t column) {
    return record->place + column * record->length * TOKEN_BYTES;
}

static rsp_status fetch(const corpus *data, const document *record, int64_t column, rsp_range tokens,
                        void *values) {
    if (tokens.start < 0 || tokens.start > tokens.end || tokens.end > record->length)
        return DOCUMENT_FAIL(record, "tokens %" PRId64 " to %" PRId64 " are not among its %" PRId64,
                             tokens.start, tokens.end, record->length);
    if (record->megatron_type) return fetch_megatron_ids(data, record, tokens, values);
    return spool_read(&data->tokens, column_start(record, column) + tokens.start * TOKEN_BYTES, values,
                      rsp_length(tokens) * TOKEN_BYTES);
}

rsp_status corpus_ids(const corpus *data, const document *record, rsp_range tokens, int32_t *ids) {
    return fetch(data, record, 0, tokens, ids);
}

rsp_status corpus_labels(const corpus *data, const document *record, rsp_range tokens, int32_t *labels) {
    return fetch(data, record, record->has_labels ? 1 : 0, tokens, labels);
}

rsp_status corpus_logprobs(const corpus *data, const document *record, policy which, rsp_range tokens,
                           float *logprobs) {
    if (!record->has_logprobs[which])
        return DOCUMENT_FAIL(record, "this record has no %s", POLICY_FIELDS[which]);
    return fetch(data, record, column_of_logprobs(record, which), tokens, logprobs);
}

rsp_status corpus_record(const corpus *data, const document *record, byte_list *text) {
    int64_t at = column_start(record, column_of_logprobs(record, POLICIES)), length = 0;
    if (data->keeps_records && record->prompt > 0)
        RSP_TRY(spool_read(&data->tokens, at, &length, sizeof length));
    text->count = 0;
    RSP_TRY(RSP_RESERVE(*text, length + 1));
    RSP_TRY(spool_read(&data->tokens, at + (int64_t)sizeof length, text->items, length));
    text->count = length, text->items[length] = '\0';
    return RSP_OK;
}
