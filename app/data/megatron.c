/* Reads and writes Megatron's indexed data. The whole index is checked at opening. The ids may be terabytes,
 * so they stay where they are, and most are first checked when they are fetched. */
#include "data/megatron.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "data/reader.h"
#include "os/atomic.h"
#include "os/file.h"

/* The fingerprint covers all ids in the first bytes of a corpus, and after that a sample from each file. */
enum { FIRST_BYTES = 64 << 20, SAMPLES = 64, SAMPLE_TOKENS = 4096 };

rsp_status megatron_name(const char *path, megatron_pair *pair) {
    int prefix = (int)strnlen(path, PATH_MAX);
    if (string_ends_with(path, ".bin") || string_ends_with(path, ".idx")) prefix -= (int)strlen(".bin");
    RSP_TRY(path_format(pair->ids, "%.*s.bin", prefix, path));
    return path_format(pair->index, "%.*s.idx", prefix, path);
}

/* The index */

enum { LENGTHS, OFFSETS, BOUNDARIES, MODES, COLUMNS };

typedef struct indexer {
    reader *in;
    const char *path;
    megatron_header header;
    FILE *columns[COLUMNS]; /* each at its next value; NULL for modes that are absent */
    int descriptor;         /* of the ids */
    int64_t file_bytes, id_bytes;
    int64_t sequence, furthest; /* the next one; the last byte that any has reached */
    int64_t next_sample;        /* in tokens from the open document's start */
} indexer;

#define DAMAGED(x, format, ...) \
    RSP_FAIL(RSP_INVALID, "%s is damaged: " format "; copy or write it again", (x)->path, __VA_ARGS__)

static rsp_status regular_size(const char *path, int64_t *bytes) {
    struct stat about;
    if (stat(path, &about) != 0) return FILE_FAIL("open", path);
    *bytes = about.st_size;
    if (S_ISREG(about.st_mode)) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s is not a regular file, which Megatron's data must be", path);
}

static rsp_status open_column(indexer *x, int column, int64_t start) {
    x->columns[column] = fopen(x->path, "rb");
    return x->columns[column] && fseeko(x->columns[column], start, SEEK_SET) == 0
               ? RSP_OK
               : FILE_FAIL("open", x->path);
}

static rsp_status next_value(indexer *x, int column, void *value, size_t size) {
    if (fread(value, size, 1, x->columns[column]) == 1) return RSP_OK;
    if (ferror(x->columns[column])) return FILE_FAIL("read", x->path);
    return RSP_FAIL(RSP_INVALID, "%s is cut short; copy or write it again", x->path);
}

static rsp_status read_header(indexer *x) {
    megatron_header *header = &x->header;
    RSP_TRY(open_column(x, LENGTHS, 0));
    RSP_TRY(next_value(x, LENGTHS, header, sizeof *header));
    if (memcmp(header->magic, MEGATRON_MAGIC, sizeof header->magic) != 0)
        return RSP_FAIL(RSP_UNSUPPORTED,
                        "%s does not start with MMIDIDX; of Megatron's formats, write the mmap one", x->path);
    if (header->version != MEGATRON_VERSION)
        return RSP_FAIL(RSP_UNSUPPORTED, "%s has version %" PRIu64 "; only version 1 is supported", x->path,
                        header->version);
    x->id_bytes = megatron_type_bytes(header->type);
    if (x->id_bytes > 0) return RSP_OK;
    return RSP_FAIL(RSP_UNSUPPORTED,
                    "%s has type %d, which is no integer type; write the ids as uint16 or int32", x->path,
                    header->type);
}

static rsp_status open_columns(indexer *x, int64_t index_bytes) {
    uint64_t sequences = x->header.sequences, boundaries = x->header.boundaries;
    if (sequences > (uint64_t)index_bytes / 12 || boundaries > (uint64_t)index_bytes / 8 ||
        sizeof x->header + 12 * sequences + 8 * boundaries > (uint64_t)index_bytes)
        return RSP_FAIL(RSP_INVALID,
                        "%s is cut short: %" PRId64 " bytes do not hold %" PRIu64 " sequences and %" PRIu64
                        " document indices; copy or write it again",
                        x->path, index_bytes, sequences, boundaries);
    int64_t end = (int64_t)(sizeof x->header + 12 * sequences + 8 * boundaries);
    RSP_TRY(open_column(x, OFFSETS, (int64_t)(sizeof x->header + 4 * sequences)));
    RSP_TRY(open_column(x, BOUNDARIES, (int64_t)(sizeof x->header + 12 * sequences)));
    if (index_bytes == end) return RSP_OK;
    if (index_bytes - end == (int64_t)sequences) return open_column(x, MODES, end);
    return DAMAGED(x, "%" PRId64 " bytes follow its end", index_bytes - end);
}

/* Adds the next sequence to the open document. */
static rsp_status read_sequence(indexer *x) {
    document *record = &x->in->open;
    int32_t length;
    int64_t offset;
    int8_t mode = 0;
    RSP_TRY(next_value(x, LENGTHS, &length, sizeof length));
    RSP_TRY(next_value(x, OFFSETS, &offset, sizeof offset));
    if (x->columns[MODES]) RSP_TRY(next_value(x, MODES, &mode, sizeof mode));
    if (mode != 0)
        return RSP_FAIL(RSP_UNSUPPORTED,
                        "%s is multimodal: sequence %" PRId64 " has mode %d; give text alone", x->path,
                        x->sequence, mode);
    if (length < 0 || offset < 0 || offset % x->id_bytes != 0)
        return DAMAGED(x, "sequence %" PRId64 " has length %d and offset %" PRId64, x->sequence, length,
                       offset);
    if (offset > x->file_bytes - length * x->id_bytes)
        return RSP_FAIL(RSP_INVALID,
                        "%s has %" PRId64 " bytes, but its index puts the %d ids of sequence %" PRId64
                        " at byte %" PRId64 "; is it cut short, or the index another file's?",
                        record->file, x->file_bytes, length, x->sequence, offset);
    if (record->length == 0) record->place = offset;
    if (length > 0 && offset != record->place + record->length * x->id_bytes)
        return DAMAGED(x, "sequence %" PRId64 " does not follow the one before it in its document",
                       x->sequence);
    record->length += length;
    x->furthest = rsp_max(x->furthest, offset + length * x->id_bytes);
    return RSP_OK;
}

static rsp_status check_ids(indexer *x, rsp_range tokens) {
    int32_t ids[SAMPLE_TOKENS];
    for (int64_t at = tokens.start; at < tokens.end; at += SAMPLE_TOKENS) {
        rsp_range part = {at, rsp_min(at + SAMPLE_TOKENS, tokens.end)};
        RSP_TRY(read_file_ids(x->descriptor, &x->in->open, x->in->how.vocabulary, part, ids));
        fingerprint_ids(x->in, ids, rsp_length(part));
    }
    return RSP_OK;
}

/* Checks some of the open document's ids, and adds them to the fingerprint. */
static rsp_status check_document(indexer *x) {
    int64_t length = x->in->open.length,
            stride = rsp_max(x->file_bytes / x->id_bytes / SAMPLES, SAMPLE_TOKENS);
    int64_t first = rsp_clamp((FIRST_BYTES - x->in->megatron_bytes) / x->id_bytes, 0, length);
    x->in->megatron_bytes = rsp_min(x->in->megatron_bytes + length * x->id_bytes, FIRST_BYTES);
    RSP_TRY(check_ids(x, (rsp_range){0, first}));
    for (; x->next_sample < length; x->next_sample += stride) {
        rsp_range part = {x->next_sample, x->next_sample + SAMPLE_TOKENS};
        RSP_TRY(check_ids(x, rsp_intersect(part, (rsp_range){first, length})));
    }
    x->next_sample -= length;
    /* Ids that are not sampled are represented by their offset. */
    if (first < length) fingerprint_integer(x->in, x->in->open.place);
    return RSP_OK;
}

static rsp_status read_documents(indexer *x) {
    int64_t sequences = (int64_t)x->header.sequences;
    for (int64_t i = 0, boundary; i < (int64_t)x->header.boundaries; i++) {
        RSP_TRY(next_value(x, BOUNDARIES, &boundary, sizeof boundary));
        if (boundary < x->sequence || boundary > (i == 0 ? 0 : sequences))
            return DAMAGED(x,
                           "document index %" PRId64 " is %" PRId64 ", but they must rise from 0 to %" PRId64,
                           i, boundary, sequences);
        if (i == 0) continue;
        start_document(x->in, i);
        x->in->open.megatron_type = x->header.type;
        for (; x->sequence < boundary; x->sequence++) RSP_TRY(read_sequence(x));
        RSP_TRY(check_document(x));
        RSP_TRY(end_document(x->in));
    }
    if (x->sequence == sequences) return RSP_OK;
    return DAMAGED(x, "its documents hold only %" PRId64 " of its %" PRId64 " sequences", x->sequence,
                   sequences);
}

static rsp_status read_pair(indexer *x) {
    const char *file = x->in->file;
    int64_t index_bytes;
    RSP_TRY(regular_size(x->path, &index_bytes));
    RSP_TRY(regular_size(file, &x->file_bytes));
    RSP_TRY(read_header(x));
    RSP_TRY(open_columns(x, index_bytes));
    x->descriptor = open(file, O_RDONLY | O_CLOEXEC);
    if (x->descriptor < 0) return FILE_FAIL("open", file);
    RSP_TRY(read_documents(x));
    if (x->furthest == x->file_bytes || x->in->how.conventions == 1) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "the last %" PRId64
                    " bytes of %s are in no document; is the index another file's? If not, "
                    "cut them off",
                    x->file_bytes - x->furthest, file);
}

rsp_status read_megatron_file(reader *in, const char *index_path) {
    indexer x = {.in = in, .path = index_path, .descriptor = -1};
    rsp_status status = read_pair(&x);
    for (int column = 0; column < COLUMNS; column++)
        if (x.columns[column]) fclose(x.columns[column]);
    if (x.descriptor >= 0) close(x.descriptor);
    return status;
}

/* Writing. A document is one sequence, or several if its length does not fit 32 bits. The index has three
 * columns, and writing each takes one loop over the documents. */

/* Megatron itself stores 16-bit ids for a vocabulary below the first of these limits. */
enum { SMALL_VOCABULARY = 65500, LONGEST_SEQUENCE = INT32_MAX, BLOCK_TOKENS = 4096 };

typedef struct writer {
    const corpus *data;
    int64_t id_bytes;
    megatron_header header;
    FILE *stream;
    int64_t passed; /* bytes or sequences, as the column counts */
} writer;

static int64_t sequences_of(const document *record) {
    return rsp_divide_up(record->length, LONGEST_SEQUENCE);
}

static rsp_status count_document(void *context, const document *record) {
    writer *out = context;
    if (record->has_labels)
        return DOCUMENT_FAIL(record,
                             "this record has %s, which Megatron's format cannot hold; keep it in JSON Lines",
                             record->prompt > 0 ? "a prompt and a response" : "labels");
    out->header.sequences += (uint64_t)sequences_of(record);
    out->header.boundaries++;
    return RSP_OK;
}

static rsp_status write_ids(void *context, const document *record) {
    writer *out = context;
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

static rsp_status write_lengths(void *context, const document *record) {
    writer *out = context;
    for (int64_t at = 0; at < record->length; at += LONGEST_SEQUENCE)
        fwrite(&(int32_t){(int32_t)rsp_min(LONGEST_SEQUENCE, record->length - at)}, sizeof(int32_t), 1,
               out->stream);
    return RSP_OK;
}

static rsp_status write_offsets(void *context, const document *record) {
    writer *out = context;
    for (int64_t at = 0; at < record->length; at += LONGEST_SEQUENCE)
        fwrite(&(int64_t){out->passed + at * out->id_bytes}, sizeof(int64_t), 1, out->stream);
    out->passed += record->length * out->id_bytes;
    return RSP_OK;
}

static rsp_status write_boundary(void *context, const document *record) {
    writer *out = context;
    out->passed += sequences_of(record);
    fwrite(&out->passed, sizeof out->passed, 1, out->stream);
    return RSP_OK;
}

static rsp_status write_index(writer *out) {
    fwrite(&out->header, sizeof out->header, 1, out->stream);
    RSP_TRY(corpus_visit(out->data, write_lengths, out));
    RSP_TRY(corpus_visit(out->data, write_offsets, out));
    out->passed = 0;
    fwrite(&out->passed, sizeof out->passed, 1, out->stream);
    return corpus_visit(out->data, write_boundary, out);
}

/* The index gets its name last: without it, no reader takes the ids for data. */
static rsp_status write_pair(writer *out, const megatron_pair *pair) {
    atomic_file ids, index;
    RSP_TRY(atomic_file_open(pair->ids, &ids));
    rsp_status status = atomic_file_open(pair->index, &index);
    if (status != RSP_OK) return atomic_file_close(&ids, status);
    out->stream = ids.stream;
    status = corpus_visit(out->data, write_ids, out);
    out->stream = index.stream;
    rsp_status published = atomic_file_close(&ids, status == RSP_OK ? write_index(out) : status);
    status = atomic_file_close(&index, published);
    if (status != RSP_OK && published == RSP_OK) path_remove(pair->ids);
    return status;
}

rsp_status megatron_write(const megatron_pair *pair, const corpus *data, int64_t vocabulary) {
    bool small = vocabulary < SMALL_VOCABULARY;
    writer out = {.data = data,
                  .id_bytes = small ? sizeof(uint16_t) : sizeof(int32_t),
                  .header = {MEGATRON_MAGIC, MEGATRON_VERSION, small ? MEGATRON_UINT16 : MEGATRON_INT32,
                             .boundaries = 1}};
    RSP_TRY(corpus_visit(data, count_document, &out));
    return write_pair(&out, pair);
}
