/* Writing Megatron's data. A document is one sequence, or several if its length passes 32 bits. The index has
 * three columns, so the documents are gone through once for each. */
#include "io/draft.h"
#include "io/megatron.h"

/* Below the first, Megatron itself takes 16 bits. */
enum { SMALL_VOCABULARY = 65500, LONGEST_SEQUENCE = INT32_MAX, BLOCK_TOKENS = 4096 };

typedef struct writer {
    const corpus *data;
    int64_t id_bytes;
    megatron_header header;
    FILE *stream;
    int64_t passed; /* bytes or sequences, as the column counts */
} writer;

typedef rsp_status document_writer(writer *out, const document *record);

static int64_t sequences_of(const document *record) {
    return rsp_divide_up(record->length, LONGEST_SEQUENCE);
}

static rsp_status count_document(writer *out, const document *record) {
    if (record->has_labels)
        return DOCUMENT_FAIL(record,
                             "this record has %s, which Megatron's format cannot hold; keep it in JSON Lines",
                             record->prompt > 0 ? "a prompt and a response" : "labels");
    out->header.sequences += (uint64_t)sequences_of(record);
    out->header.boundaries++;
    return RSP_OK;
}

static rsp_status write_ids(writer *out, const document *record) {
    int32_t ids[BLOCK_TOKENS];
    uint16_t narrow[BLOCK_TOKENS];
    bool narrows = out->header.type == MEGATRON_UINT16;
    for (int64_t at = 0; at < record->length; at += BLOCK_TOKENS) {
        int64_t count = rsp_min(BLOCK_TOKENS, record->length - at);
        RSP_TRY(corpus_ids(out->data, record, (rsp_range){at, at + count}, ids));
        for (int64_t i = 0; narrows && i < count; i++) narrow[i] = (uint16_t)ids[i];
        fwrite(narrows ? (void *)narrow : ids, (size_t)out->id_bytes, (size_t)count, out->stream);
    }
    return RSP_OK;
}

static rsp_status write_lengths(writer *out, const document *record) {
    for (int64_t at = 0; at < record->length; at += LONGEST_SEQUENCE)
        fwrite(&(int32_t){(int32_t)rsp_min(LONGEST_SEQUENCE, record->length - at)}, sizeof(int32_t), 1,
               out->stream);
    return RSP_OK;
}

static rsp_status write_offsets(writer *out, const document *record) {
    for (int64_t at = 0; at < record->length; at += LONGEST_SEQUENCE)
        fwrite(&(int64_t){out->passed + at * out->id_bytes}, sizeof(int64_t), 1, out->stream);
    out->passed += record->length * out->id_bytes;
    return RSP_OK;
}

static rsp_status write_boundary(writer *out, const document *record) {
    out->passed += sequences_of(record);
    fwrite(&out->passed, sizeof out->passed, 1, out->stream);
    return RSP_OK;
}

static rsp_status for_each_document(writer *out, document_writer *write) {
    out->passed = 0;
    for (int64_t i = 0; i < corpus_documents(out->data); i++) {
        document record;
        RSP_TRY(corpus_document(out->data, i, &record));
        RSP_TRY(write(out, &record));
    }
    return RSP_OK;
}

static rsp_status write_index(writer *out) {
    fwrite(&out->header, sizeof out->header, 1, out->stream);
    RSP_TRY(for_each_document(out, write_lengths));
    RSP_TRY(for_each_document(out, write_offsets));
    fwrite(&(int64_t){0}, sizeof(int64_t), 1, out->stream);
    return for_each_document(out, write_boundary);
}

/* The index is published last: without it, nothing takes the ids for data. */
static rsp_status write_pair(writer *out, const megatron_pair *pair) {
    draft_file ids, index;
    RSP_TRY(draft_start(pair->ids, &ids));
    rsp_status status = draft_start(pair->index, &index);
    if (status != RSP_OK) return draft_finish(&ids, status);
    out->stream = ids.stream;
    status = for_each_document(out, write_ids);
    out->stream = index.stream;
    rsp_status published = draft_finish(&ids, status == RSP_OK ? write_index(out) : status);
    status = draft_finish(&index, published);
    if (status != RSP_OK && published == RSP_OK) path_remove(pair->ids);
    return status;
}

rsp_status megatron_write(const megatron_pair *pair, const corpus *data, int64_t vocabulary) {
    bool small = vocabulary < SMALL_VOCABULARY;
    writer out = {.data = data,
                  .id_bytes = small ? sizeof(uint16_t) : sizeof(int32_t),
                  .header = {MEGATRON_MAGIC, MEGATRON_VERSION, small ? MEGATRON_UINT16 : MEGATRON_INT32,
                             .boundaries = 1}};
    RSP_TRY(for_each_document(&out, count_document));
    return write_pair(&out, pair);
}
