/* Fetches documents and their tokens from a corpus that is open. */
#include "data/corpus.h"

#include <fcntl.h>
#include <unistd.h>

#include "os/file.h"

enum { TOKEN_BYTES = 4, BLOCK_TOKENS = 4096 };

const char *const POLICY_FIELDS[POLICIES] = {"old_logprobs", "ref_logprobs"};

void corpus_close(corpus *data) {
    if (!data) return;
    string_list_free(&data->files);
    spool_free(&data->documents), spool_free(&data->tokens);
    free(data->chat_template);
    free(data);
}

int64_t corpus_documents(const corpus *data) { return data->documents.length / (int64_t)sizeof(document); }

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

rsp_status document_error(const document *record) {
    if (record->line == 0) return RSP_FAIL(RSP_INVALID, "%s: %s", record->file, rsp_last_error());
    return RSP_FAIL(RSP_INVALID, "%s:%" PRId64 ": %s", record->file, record->line, rsp_last_error());
}

/* Ids that stay in a file of Megatron's format */

static const struct {
    int64_t bytes;
    bool is_signed;
} TYPES[] = {
    [MEGATRON_UINT8] = {1, false}, [MEGATRON_INT8] = {1, true},  [MEGATRON_INT16] = {2, true},
    [MEGATRON_INT32] = {4, true},  [MEGATRON_INT64] = {8, true}, [MEGATRON_UINT16] = {2, false},
};

int64_t megatron_type_bytes(uint8_t type) { return type < RSP_COUNT(TYPES) ? TYPES[type].bytes : 0; }

static int64_t id_at(const uint8_t *bytes, megatron_type type) {
    int64_t last = TYPES[type].bytes - 1;
    int64_t id = bytes[last] - (TYPES[type].is_signed && bytes[last] >= 128 ? 256 : 0);
    while (last > 0) id = id * 256 + bytes[--last];
    return id;
}

rsp_status read_file_ids(int descriptor, const document *record, int64_t vocabulary, rsp_range tokens,
                         int32_t *ids) {
    uint8_t block[BLOCK_TOKENS * sizeof(int64_t)];
    int64_t size = TYPES[record->megatron_type].bytes;
    for (int64_t at = tokens.start; at < tokens.end; at += BLOCK_TOKENS) {
        int64_t bytes = rsp_min(BLOCK_TOKENS, tokens.end - at) * size;
        int64_t got = file_read_at(descriptor, record->place + at * size, block, bytes);
        if (got < 0) return FILE_FAIL("read", record->file);
        if (got < bytes) return DOCUMENT_FAIL(record, "the file has been cut short since it was opened");
        for (int64_t i = 0; i < bytes; i += size) {
            int64_t id = id_at(block + i, record->megatron_type);
            if (check_id(vocabulary, "token id", id, OTHER_MODEL_QUESTION) != RSP_OK)
                return document_error(record);
            *ids++ = (int32_t)id;
        }
    }
    return RSP_OK;
}

static rsp_status fetch_file_ids(const corpus *data, const document *record, rsp_range tokens, int32_t *ids) {
    int descriptor = open(record->file, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return FILE_FAIL("open", record->file);
    rsp_status status = read_file_ids(descriptor, record, data->vocabulary, tokens, ids);
    close(descriptor);
    return status;
}

/* Fetching */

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
    if (record->megatron_type) return fetch_file_ids(data, record, tokens, values);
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
