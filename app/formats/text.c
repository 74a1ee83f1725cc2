/* Checks that a file is UTF-8 and normalizes its line ends. Other encodings are refused and never guessed,
 * because a wrong guess would silently train on garbage. */
#include "formats/text.h"

#include <utf8proc.h>

#include "base/integer.h"
#include "formats/decompress.h"

enum { FIRST_LOOK_BYTES = 4096 };

/* These explain why a file is not UTF-8. UTF-32's mark starts with UTF-16's, so it comes first. A file that
 * has been compressed twice still starts with the signature of gzip or zstd. */
static const struct other_format {
    byte_span signature;
    const char *name, *way_out;
} OTHER_FORMATS[] = {
    {SPAN_LITERAL("\xff\xfe\0\0"), "encoded in UTF-32", "convert it with iconv -f UTF-32 -t UTF-8"},
    {SPAN_LITERAL("\0\0\xfe\xff"), "encoded in UTF-32", "convert it with iconv -f UTF-32 -t UTF-8"},
    {SPAN_LITERAL("\xff\xfe"), "encoded in UTF-16", "convert it with iconv -f UTF-16 -t UTF-8"},
    {SPAN_LITERAL("\xfe\xff"), "encoded in UTF-16", "convert it with iconv -f UTF-16 -t UTF-8"},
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

struct text_stream {
    const char *path;
    byte_stream *source;
    const struct other_format *format; /* whose signature the file starts with, or NULL */
    byte_list unchecked;               /* read, but not yet handed on */
    int64_t newlines;                  /* before those bytes */
    char previous;                     /* the byte before them */
    bool begun;
};

int64_t text_decode(byte_span text, int64_t at, int32_t *character) {
    return utf8proc_iterate((const uint8_t *)text.bytes + at, text.length - at, character);
}

int64_t text_encode(int32_t character, char *bytes) {
    return utf8proc_encode_char(character, (uint8_t *)bytes);
}

rsp_status text_append_character(byte_list *text, int32_t character) {
    char bytes[TEXT_LONGEST_CHARACTER];
    return bytes_append(text, bytes, text_encode(character, bytes));
}

static int64_t line_at(const text_stream *in, int64_t end) {
    int64_t line = 1 + in->newlines;
    for (int64_t at = 0; at < end; at++) line += in->unchecked.items[at] == '\n';
    return line;
}

/* Explains why byte `at` of the unchecked ones is not text. */
static rsp_status refuse(const text_stream *in, int64_t at) {
    if (in->format)
        return RSP_FAIL(RSP_UNSUPPORTED, "%s is %s, not UTF-8 text; %s", in->path, in->format->name,
                        in->format->way_out);
    if (in->unchecked.items[at] == '\0')
        return RSP_FAIL(RSP_INVALID,
                        "%s:%" PRId64
                        ": a NUL byte: the file is binary, or UTF-16 without a byte order mark; "
                        "save it as UTF-8 text",
                        in->path, line_at(in, at));
    return RSP_FAIL(RSP_INVALID, "%s:%" PRId64 ": byte 0x%02X is not valid UTF-8; save the file as UTF-8",
                    in->path, line_at(in, at), (uint8_t)in->unchecked.items[at]);
}

rsp_status text_open(const char *path, text_stream **opened) {
    RSP_TRY(RSP_NEW(*opened, 1));
    text_stream *in = *opened;
    in->path = path;
    RSP_TRY(stream_open(path, &in->source));
    RSP_TRY(stream_read(in->source, &in->unchecked));
    for (const struct other_format *row = OTHER_FORMATS;
         !in->format && row < OTHER_FORMATS + RSP_COUNT(OTHER_FORMATS); row++)
        if (span_starts_with(span_of(&in->unchecked), row->signature)) in->format = row;
    /* A binary file nearly always has a NUL near its start. */
    int64_t first_nul = (int64_t)strlen(in->unchecked.items);
    return first_nul < rsp_min(in->unchecked.count, FIRST_LOOK_BYTES) ? refuse(in, first_nul) : RSP_OK;
}

/* Finds how many of the unchecked bytes are whole characters. */
static rsp_status check_utf8(const text_stream *in, int64_t *length) {
    byte_span text = span_of(&in->unchecked);
    int64_t at = 0;
    for (int64_t bytes; at < text.length; at += bytes) {
        int32_t character = (uint8_t)text.bytes[at];
        bytes = character < 0x80 ? 1 : text_decode(text, at, &character);
        /* The next block may complete the last character. */
        if (bytes < 0 && text.length - at < TEXT_LONGEST_CHARACTER && !stream_has_ended(in->source)) break;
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
    RSP_TRY(stream_read(in->source, &in->unchecked));
    RSP_TRY(check_utf8(in, &length));
    byte_span unchecked = span_of(&in->unchecked);
    int64_t byte_order_mark = !in->begun && string_starts_with(unchecked.bytes, "\xef\xbb\xbf") ? 3 : 0;
    RSP_TRY(append_without_returns(in, span_cut(unchecked, byte_order_mark, length), text));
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
    free(in->unchecked.items);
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
