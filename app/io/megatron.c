/* Reading Megatron's data. All of the index is checked at opening, but the ids may be terabytes: they stay
 * where they are, and most are first seen when they are fetched. No file stays open in between. */
#include "io/megatron.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "io/file.h"
#include "io/reader.h"

/* The fingerprint takes all ids in the first bytes of a corpus, and then samples from each file. */
enum { FIRST_BYTES = 64 << 20, SAMPLES = 64, SAMPLE_TOKENS = 4096 };

/* Of the types that are integers. */
static const struct {
    int64_t bytes;
    bool is_signed;
} TYPES[] = {
    [MEGATRON_UINT8] = {1, false}, [MEGATRON_INT8] = {1, true},  [MEGATRON_INT16] = {2, true},
    [MEGATRON_INT32] = {4, true},  [MEGATRON_INT64] = {8, true}, [MEGATRON_UINT16] = {2, false},
};

rsp_status megatron_name(const char *path, megatron_pair *pair) {
    int prefix = (int)strnlen(path, PATH_MAX);
    if (string_ends_with(path, ".bin") || string_ends_with(path, ".idx")) prefix -= (int)strlen(".bin");
    RSP_TRY(path_format(pair->ids, "%.*s.bin", prefix, path));
    return path_format(pair->index, "%.*s.idx", prefix, path);
}

/* Ids */

static int64_t id_at(const uint8_t *bytes, megatron_type type) {
    int64_t last = TYPES[type].bytes - 1;
    int64_t id = bytes[last] - (TYPES[type].is_signed && bytes[last] >= 128 ? 256 : 0);
    while (last > 0) id = id * 256 + bytes[--last];
    return id;
}

static rsp_status read_tokens(int descriptor, const document *record, int64_t vocabulary, rsp_range tokens,
                              int32_t *ids) {
    uint8_t block[SAMPLE_TOKENS * sizeof(int64_t)];
    int64_t size = TYPES[record->megatron_type].bytes;
    for (int64_t at = tokens.start; at < tokens.end; at += SAMPLE_TOKENS) {
        int64_t bytes = rsp_min(SAMPLE_TOKENS, tokens.end - at) * size;
        int64_t got = file_read_at(descriptor, record->place + at * size, block, bytes);
        if (got < 0) return FILE_FAIL("read", record->file);
        if (got < bytes) return DOCUMENT_FAIL(record, "the file has been cut short since it was opened");
        for (int64_t i = 0; i < bytes; i += size) {
            int64_t id = id_at(block + i, record->megatron_type);
            if (check_id(vocabulary, "token id", id, OTHER_MODEL_QUESTION) != RSP_OK)
                return document_blame(record);
            *ids++ = (int32_t)id;
        }
    }
    return RSP_OK;
}

rsp_status fetch_megatron_ids(const corpus *data, const document *record, rsp_range tokens, int32_t *ids) {
    int descriptor = open(record->file, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return FILE_FAIL("open", record->file);
    rsp_status status = read_tokens(descriptor, record, data->vocabulary, tokens, ids);
    close(descriptor);
    return status;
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
    x->id_bytes = header->type < RSP_COUNT(TYPES) ? TYPES[header->type].bytes : 0;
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

static rsp_status look_at(indexer *x, rsp_range tokens) {
    int32_t ids[SAMPLE_TOKENS];
    for (int64_t at = tokens.start; at < tokens.end; at += SAMPLE_TOKENS) {
        rsp_range part = {at, rsp_min(at + SAMPLE_TOKENS, tokens.end)};
        RSP_TRY(read_tokens(x->descriptor, &x->in->open, x->in->how.vocabulary, part, ids));
        fingerprint_ids(x->in, ids, rsp_length(part));
    }
    return RSP_OK;
}

/* Checks some of the open document's ids, and adds them to the fingerprint. */
static rsp_status look_at_document(indexer *x) {
    int64_t length = x->in->open.length,
            stride = rsp_max(x->file_bytes / x->id_bytes / SAMPLES, SAMPLE_TOKENS);
    int64_t first = rsp_clamp((FIRST_BYTES - x->in->megatron_bytes) / x->id_bytes, 0, length);
    x->in->megatron_bytes = rsp_min(x->in->megatron_bytes + length * x->id_bytes, FIRST_BYTES);
    RSP_TRY(look_at(x, (rsp_range){0, first}));
    for (; x->next_sample < length; x->next_sample += stride) {
        rsp_range sample = {x->next_sample, x->next_sample + SAMPLE_TOKENS};
        RSP_TRY(look_at(x, rsp_intersect(sample, (rsp_range){first, length})));
    }
    x->next_sample -= length;
    /* Where the ids go unseen, their place stands for them. */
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
        RSP_TRY(look_at_document(x));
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
