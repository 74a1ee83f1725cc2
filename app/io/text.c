/* An encoding is never guessed: a wrong guess would train on garbage without a word. */
#include "io/text.h"

#include <iconv.h>
#include <inttypes.h>
#include <utf8proc.h>

#include "base/integer.h"
#include "io/stream.h"

enum { FIRST_LOOK_BYTES = 4096 };

struct text_stream {
    const char *path;
    byte_stream *source;
    byte_list start;      /* of the file, which tells its kind */
    const char *encoding; /* NULL for UTF-8 */
    iconv_t converter;
    byte_list wide, unchecked; /* read and not yet converted; then UTF-8 that is not yet handed on */
    int64_t newlines;          /* before those */
    char previous;             /* the byte before them */
    bool begun;
};

static const byte_span UTF8_MARK = SPAN_LITERAL("\xef\xbb\xbf");

/* UTF-32LE stands before UTF-16LE, whose mark it starts with. */
static const struct {
    byte_span mark;
    const char *name;
} WIDE_ENCODINGS[] = {
    {SPAN_LITERAL("\xff\xfe\0\0"), "UTF-32LE"},
    {SPAN_LITERAL("\0\0\xfe\xff"), "UTF-32BE"},
    {SPAN_LITERAL("\xff\xfe"), "UTF-16LE"},
    {SPAN_LITERAL("\xfe\xff"), "UTF-16BE"},
};

/* gzip and zstd get here when a file has been compressed twice. */
static const struct {
    byte_span signature;
    const char *name, *way_out;
} OTHER_FORMATS[] = {
    {SPAN_LITERAL("\x1f\x8b"), "compressed with gzip", "unpack it with gunzip"},
    {SPAN_LITERAL("\x28\xb5\x2f\xfd"), "compressed with zstd", "unpack it with unzstd"},
    {SPAN_LITERAL("\xfd\x37zXZ"), "compressed with xz", "unpack it with unxz"},
    {SPAN_LITERAL("BZh"), "compressed with bzip2", "unpack it with bunzip2"},
    {SPAN_LITERAL("PK\3\4"), "a zip archive or an office document", "extract its text"},
    {SPAN_LITERAL("%PDF"), "a PDF document", "extract its text"},
    {SPAN_LITERAL("PAR1"), "a Parquet file", "convert it to JSON Lines"},
    {SPAN_LITERAL("ARROW1"), "an Arrow file", "convert it to JSON Lines"},
    {SPAN_LITERAL("MMIDIDX"), "a Megatron index", "it is read as NAME.idx with NAME.bin beside it"},
};

int64_t text_count_newlines(byte_span text) {
    int64_t newlines = 0;
    for (int64_t at = 0; at < text.length; at++) newlines += text.bytes[at] == '\n';
    return newlines;
}

int64_t text_decode(byte_span text, int64_t at, int32_t *character) {
    return utf8proc_iterate((const uint8_t *)text.bytes + at, text.length - at, character);
}

int64_t text_encode(int32_t character, char bytes[TEXT_LONGEST_CHARACTER]) {
    return utf8proc_encode_char(character, (uint8_t *)bytes);
}

rsp_status text_append_character(byte_list *text, int32_t character) {
    char bytes[TEXT_LONGEST_CHARACTER];
    return bytes_append(text, bytes, text_encode(character, bytes));
}

static int64_t line_at(const text_stream *in, int64_t at) {
    return 1 + in->newlines + text_count_newlines((byte_span){in->unchecked.items, at});
}

/* Whether the last bytes read may be the start of a character. */
static bool may_be_completed(const text_stream *in, int64_t bytes) {
    return bytes < TEXT_LONGEST_CHARACTER && !stream_has_ended(in->source);
}

/* Explains why byte `at` of the unchecked ones is not text. */
static rsp_status refuse(const text_stream *in, int64_t at) {
    for (int64_t i = 0; i < RSP_COUNT(OTHER_FORMATS); i++)
        if (span_starts_with(span_of(&in->start), OTHER_FORMATS[i].signature))
            return RSP_FAIL(RSP_UNSUPPORTED, "%s is %s, not text; %s", in->path, OTHER_FORMATS[i].name,
                            OTHER_FORMATS[i].way_out);
    if (in->unchecked.items[at] == '\0')
        return RSP_FAIL(RSP_INVALID,
                        "%s:%" PRId64
                        ": a NUL byte: the file is binary, or UTF-16 without a byte order mark; "
                        "save it as UTF-8 text",
                        in->path, line_at(in, at));
    return RSP_FAIL(RSP_INVALID, "%s:%" PRId64 ": byte 0x%02X is not valid UTF-8; save the file as UTF-8",
                    in->path, line_at(in, at), (uint8_t)in->unchecked.items[at]);
}

static rsp_status refuse_wide(const text_stream *in, const char *problem) {
    return RSP_FAIL(RSP_INVALID, "%s:%" PRId64 ": %s %s; save the file as UTF-8", in->path,
                    line_at(in, in->unchecked.count), problem, in->encoding);
}

static const char *wide_encoding(byte_span file) {
    for (int64_t i = 0; i < RSP_COUNT(WIDE_ENCODINGS); i++)
        if (span_starts_with(file, WIDE_ENCODINGS[i].mark)) return WIDE_ENCODINGS[i].name;
    return NULL;
}

rsp_status text_open(const char *path, text_stream **opened) {
    RSP_TRY(RSP_NEW(*opened, 1));
    text_stream *in = *opened;
    in->path = path;
    RSP_TRY(stream_open(path, &in->source));
    RSP_TRY(stream_read(in->source, &in->unchecked));
    RSP_TRY(bytes_append(&in->start, in->unchecked.items, rsp_min(in->unchecked.count, FIRST_LOOK_BYTES)));
    in->encoding = wide_encoding(span_of(&in->start));
    /* A binary file nearly always gives itself away at its start. */
    int64_t first_nul = (int64_t)strlen(in->start.items);
    if (!in->encoding) return first_nul < in->start.count ? refuse(in, first_nul) : RSP_OK;

    in->wide = in->unchecked, in->unchecked = (byte_list){0};
    iconv_t converter = iconv_open("UTF-8", in->encoding);
    if ((intptr_t)converter == -1) return refuse_wide(in, "this system cannot decode");
    in->converter = converter;
    return RSP_OK;
}

static rsp_status read_wide(text_stream *in) {
    RSP_TRY(stream_read(in->source, &in->wide));
    RSP_TRY(RSP_RESERVE(in->unchecked, in->wide.count * 3 / 2 + 1));
    char *from = in->wide.items, *to = in->unchecked.items + in->unchecked.count;
    size_t left = (size_t)in->wide.count, room = (size_t)(in->unchecked.capacity - in->unchecked.count) - 1;
    iconv(in->converter, &from, &left, &to, &room);
    in->unchecked.count = to - in->unchecked.items;
    bytes_drop(&in->wide, from - in->wide.items);
    return left == 0 || may_be_completed(in, (int64_t)left) ? RSP_OK
                                                            : refuse_wide(in, "cut short or not valid");
}

/* Finds how many of the unchecked bytes are whole characters. */
static rsp_status check_utf8(const text_stream *in, int64_t *length) {
    byte_span text = span_of(&in->unchecked);
    int64_t at = 0;
    for (int64_t bytes; at < text.length; at += bytes) {
        int32_t character = (uint8_t)text.bytes[at];
        bytes = character < 0x80 ? 1 : text_decode(text, at, &character);
        if (bytes < 0 && may_be_completed(in, text.length - at)) break;
        if (bytes < 0 || character == 0) return refuse(in, at);
    }
    *length = at;
    return RSP_OK;
}

/* CRLF and a lone CR become LF, as in Python's text mode. */
static rsp_status append_without_returns(text_stream *in, byte_span checked, byte_list *text) {
    RSP_TRY(RSP_RESERVE(*text, checked.length + 1));
    char *to = text->items + text->count, previous = in->previous;
    for (int64_t at = 0; at < checked.length; previous = checked.bytes[at++]) {
        if (checked.bytes[at] == '\r')
            *to++ = '\n';
        else if (checked.bytes[at] != '\n' || previous != '\r')
            *to++ = checked.bytes[at];
    }
    *to = '\0';
    text->count = to - text->items, in->previous = previous;
    return RSP_OK;
}

static rsp_status read_block(text_stream *in, byte_list *text) {
    int64_t length = 0;
    RSP_TRY(in->encoding ? read_wide(in) : stream_read(in->source, &in->unchecked));
    RSP_TRY(check_utf8(in, &length));
    byte_span unchecked = span_of(&in->unchecked);
    int64_t mark = !in->begun && span_starts_with(unchecked, UTF8_MARK) ? UTF8_MARK.length : 0;
    RSP_TRY(append_without_returns(in, span_cut(unchecked, mark, length), text));
    in->begun = true, in->newlines = line_at(in, length) - 1;
    bytes_drop(&in->unchecked, length);
    return RSP_OK;
}

bool text_has_ended(const text_stream *in) { return in->begun && stream_has_ended(in->source); }

rsp_status text_read(text_stream *in, int64_t wanted, byte_list *text) {
    while (text->count < wanted && !text_has_ended(in)) RSP_TRY(read_block(in, text));
    return RSP_OK;
}

rsp_status text_close(text_stream *in, rsp_status status) {
    if (!in) return status;
    status = stream_close(in->source, status);
    if (in->converter) iconv_close(in->converter);
    free(in->start.items), free(in->wide.items), free(in->unchecked.items);
    free(in);
    return status;
}

rsp_status text_read_file(const char *path, byte_list *text) {
    text_stream *in;
    rsp_status status = text_open(path, &in);
    if (status == RSP_OK) status = text_read(in, TEXT_MOST_BYTES + 1, text);
    if (status == RSP_OK && text->count > TEXT_MOST_BYTES)
        status =
            RSP_FAIL(RSP_UNSUPPORTED, "%s holds over %d MiB, the limit for such a file; is it the right one?",
                     path, TEXT_MOST_MIB);
    return text_close(in, status);
}
