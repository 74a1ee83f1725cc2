/* Decompresses gzip and zstd. Such a file is a series of frames, which gzip calls members, and may end only
 * between two of them. */
#include "formats/decompress.h"

#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "base/integer.h"
#include "os/file.h"

enum { GZIP_WINDOW = 16 + MAX_WBITS, MOST_BLOCKS_TO_CHECKSUM = 4096 };

typedef struct codec {
    const char *name;
    bool (*recognises)(byte_span start);
    /* Decompresses until the input runs out or `bytes` has reached `limit`. */
    rsp_status (*unpack)(byte_stream *in, byte_list *bytes, int64_t limit);
} codec;

struct byte_stream {
    const char *path;
    FILE *file;
    const codec *codec;
    byte_list packed;
    int64_t at; /* in `packed` */
    bool in_frame, ended;
    z_stream gzip;
    ZSTD_DStream *zstd;
};

static rsp_status damaged(const byte_stream *in, const char *cause) {
    return RSP_FAIL(RSP_INVALID, "%s: the %s stream is corrupt (%s); copy or compress the file again",
                    in->path, in->codec->name, cause);
}

static rsp_status out_of_memory(const byte_stream *in) {
    return RSP_FAIL(RSP_NO_MEMORY, "out of memory for the %s window of %s; unpack the file first",
                    in->codec->name, in->path);
}

/* gzip */

static bool is_gzip(byte_span start) { return span_starts_with(start, (byte_span)SPAN_LITERAL("\x1f\x8b")); }

static rsp_status unpack_gzip(byte_stream *in, byte_list *bytes, int64_t limit) {
    z_stream *gzip = &in->gzip;
    if (!in->in_frame) {
        while (in->at < in->packed.count && !in->packed.items[in->at]) in->at++; /* padding, as in gunzip */
        if (in->at == in->packed.count) return RSP_OK;
        if ((gzip->state ? inflateReset(gzip) : inflateInit2(gzip, GZIP_WINDOW)) != Z_OK)
            return out_of_memory(in);
    }
    gzip->next_in = (Bytef *)in->packed.items + in->at, gzip->avail_in = (uInt)(in->packed.count - in->at);
    gzip->next_out = (Bytef *)bytes->items + bytes->count, gzip->avail_out = (uInt)(limit - bytes->count);
    int result = inflate(gzip, Z_NO_FLUSH);
    in->at = in->packed.count - gzip->avail_in, bytes->count = limit - gzip->avail_out;
    in->in_frame = result != Z_STREAM_END;
    if (result == Z_OK || result == Z_STREAM_END || result == Z_BUF_ERROR) return RSP_OK;
    return result == Z_MEM_ERROR ? out_of_memory(in) : damaged(in, gzip->msg ? gzip->msg : zError(result));
}

/* zstd */

/* pzstd starts a file with a frame that is to be skipped. */
static bool is_zstd(byte_span start) {
    uint32_t magic = 0;
    memcpy(&magic, start.bytes, (size_t)rsp_min(start.length, sizeof magic));
    return magic == ZSTD_MAGICNUMBER || (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START;
}

static rsp_status unpack_zstd(byte_stream *in, byte_list *bytes, int64_t limit) {
    if (!in->zstd) {
        in->zstd = ZSTD_createDStream();
        if (!in->zstd) return out_of_memory(in);
        ZSTD_DCtx_setParameter(in->zstd, ZSTD_d_windowLogMax,
                               ZSTD_dParam_getBounds(ZSTD_d_windowLogMax).upperBound);
    }
    ZSTD_inBuffer from = {in->packed.items, (size_t)in->packed.count, (size_t)in->at};
    ZSTD_outBuffer to = {bytes->items, (size_t)limit, (size_t)bytes->count};
    size_t result = ZSTD_decompressStream(in->zstd, &to, &from);
    in->at = (int64_t)from.pos, bytes->count = (int64_t)to.pos;
    in->in_frame = result != 0;
    if (!ZSTD_isError(result)) return RSP_OK;
    if (ZSTD_getErrorCode(result) == ZSTD_error_dictionary_wrong)
        return RSP_FAIL(RSP_UNSUPPORTED, "%s needs a zstd dictionary; unpack it with unzstd -D", in->path);
    if (ZSTD_getErrorCode(result) == ZSTD_error_memory_allocation) return out_of_memory(in);
    return damaged(in, ZSTD_getErrorName(result));
}

/* Any file */

static rsp_status copy_plain(byte_stream *in, byte_list *bytes, int64_t limit) {
    int64_t length = rsp_min(in->packed.count - in->at, limit - bytes->count);
    in->at += length;
    return bytes_append(bytes, in->packed.items + in->at - length, length);
}

/* The last row matches every file. */
static const codec CODECS[] = {
    {"gzip", is_gzip, unpack_gzip},
    {"zstd", is_zstd, unpack_zstd},
    {NULL, NULL, copy_plain},
};

static rsp_status read_packed(byte_stream *in) {
    in->at = in->packed.count = 0;
    return file_read_until(in->file, in->path, STREAM_BLOCK_BYTES, &in->packed);
}

rsp_status stream_open(const char *path, byte_stream **opened) {
    RSP_TRY(RSP_NEW(*opened, 1));
    byte_stream *in = *opened;
    in->path = path, in->file = fopen(path, "rb");
    if (!in->file) return FILE_FAIL("open", path);
    RSP_TRY(read_packed(in));
    in->codec = CODECS;
    while (in->codec->recognises && !in->codec->recognises(span_of(&in->packed))) in->codec++;
    return RSP_OK;
}

static rsp_status unpack_some(byte_stream *in, byte_list *bytes, int64_t limit) {
    if (in->at == in->packed.count && !feof(in->file)) RSP_TRY(read_packed(in));
    bool exhausted = in->at == in->packed.count;
    int64_t before = bytes->count;
    in->ended = exhausted && !in->in_frame;
    if (!in->ended) RSP_TRY(in->codec->unpack(in, bytes, limit));
    if (exhausted && in->in_frame && bytes->count == before)
        return RSP_FAIL(RSP_INVALID, "%s: the %s stream is cut short; copy or download the file again",
                        in->path, in->codec->name);
    return RSP_OK;
}

rsp_status stream_read(byte_stream *in, byte_list *bytes) {
    int64_t limit = bytes->count + STREAM_BLOCK_BYTES;
    rsp_status status = RSP_OK;
    RSP_TRY(RSP_RESERVE(*bytes, STREAM_BLOCK_BYTES + 1));
    while (status == RSP_OK && !in->ended && bytes->count < limit) status = unpack_some(in, bytes, limit);
    bytes->items[bytes->count] = '\0';
    in->ended |= status != RSP_OK;
    return status;
}

bool stream_has_ended(const byte_stream *in) { return in->ended; }

/* A damaged file decompresses to nonsense, which a reader refuses before the checksum is reached. Reading on
 * finds the true cause. */
static rsp_status look_for_damage(byte_stream *in) {
    byte_list block = {0};
    rsp_status status = RSP_OK;
    for (int i = 0; i < MOST_BLOCKS_TO_CHECKSUM && status == RSP_OK && !in->ended; i++, block.count = 0)
        status = stream_read(in, &block);
    free(block.items);
    return status;
}

rsp_status stream_close(byte_stream *in, rsp_status status) {
    if (!in) return status;
    if (status == RSP_INVALID && in->codec && in->codec->name) {
        rsp_status damage = look_for_damage(in);
        if (damage != RSP_OK) status = damage;
    }
    if (in->gzip.state) inflateEnd(&in->gzip);
    ZSTD_freeDStream(in->zstd);
    if (in->file) fclose(in->file);
    free(in->packed.items);
    free(in);
    return status;
}
