/* An encoding is never guessed: a wrong guess would train on garbage without a word. */
#include "io/text.h"

#include <iconv.h>
#include <inttypes.h>
#include <utf8proc.h>

#include "io/file.h"

enum { FIRST_LOOK_BYTES = 4096 };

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

/* Explains why byte `at` is not text. */
static rsp_status refuse(const char *path, byte_span file, int64_t at) {
    for (int64_t i = 0; i < RSP_COUNT(OTHER_FORMATS); i++)
        if (span_starts_with(file, OTHER_FORMATS[i].signature))
            return RSP_FAIL(RSP_UNSUPPORTED, "%s is %s, not text; %s", path, OTHER_FORMATS[i].name,
                            OTHER_FORMATS[i].way_out);
    int64_t line = 1 + text_count_newlines(span_cut(file, 0, at));
    if (file.bytes[at] == '\0')
        return RSP_FAIL(RSP_INVALID,
                        "%s:%" PRId64
                        ": a NUL byte: the file is binary, or UTF-16 without a byte order mark; "
                        "save it as UTF-8 text",
                        path, line);
    return RSP_FAIL(RSP_INVALID, "%s:%" PRId64 ": byte 0x%02X is not valid UTF-8; save the file as UTF-8",
                    path, line, (uint8_t)file.bytes[at]);
}

static const char *wide_encoding(byte_span file) {
    for (int64_t i = 0; i < RSP_COUNT(WIDE_ENCODINGS); i++)
        if (span_starts_with(file, WIDE_ENCODINGS[i].mark)) return WIDE_ENCODINGS[i].name;
    return NULL;
}

static rsp_status convert_to_utf8(const char *path, const char *encoding, byte_list *text) {
    byte_list narrow = {0};
    RSP_TRY(RSP_RESERVE(narrow, text->count * 3 / 2 + 1));
    char *from = text->items, *to = narrow.items;
    size_t left = (size_t)text->count, room = (size_t)narrow.capacity - 1;
    iconv_t converter = iconv_open("UTF-8", encoding);
    bool available = (intptr_t)converter != -1;
    if (available) {
        iconv(converter, &from, &left, &to, &room);
        iconv_close(converter);
    }
    narrow.count = to - narrow.items;
    free(text->items);
    *text = narrow;
    if (left == 0) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s:%" PRId64 ": %s %s; save the file as UTF-8", path,
                    1 + text_count_newlines(span_of(text)),
                    available ? "cut short or not valid" : "this system cannot decode", encoding);
}

static rsp_status check_utf8(const char *path, byte_span text) {
    for (int64_t at = 0, bytes; at < text.length; at += bytes) {
        int32_t character;
        bytes = text_decode(text, at, &character);
        if (bytes < 0 || character == 0) return refuse(path, text, at);
    }
    return RSP_OK;
}

/* CRLF and a lone CR become LF, as in Python's text mode. */
static void drop_mark_and_returns(byte_list *text) {
    int64_t kept = 0, first = span_starts_with(span_of(text), UTF8_MARK) ? UTF8_MARK.length : 0;
    for (int64_t at = first; at < text->count; at++) {
        if (text->items[at] != '\r')
            text->items[kept++] = text->items[at];
        else if (at + 1 == text->count || text->items[at + 1] != '\n')
            text->items[kept++] = '\n';
    }
    text->count = kept;
    text->items[kept] = '\0';
}

static rsp_status read_stream(FILE *stream, const char *path, byte_list *text) {
    /* A binary file may be huge, and nearly always gives itself away at its start. */
    RSP_TRY(file_read_until(stream, path, FIRST_LOOK_BYTES, text));
    const char *encoding = wide_encoding(span_of(text));
    int64_t first_nul = (int64_t)strlen(text->items);
    if (!encoding && first_nul < text->count) return refuse(path, span_of(text), first_nul);

    RSP_TRY(file_read_until(stream, path, INT64_MAX, text));
    if (encoding) RSP_TRY(convert_to_utf8(path, encoding, text));
    RSP_TRY(check_utf8(path, span_of(text)));
    drop_mark_and_returns(text);
    return RSP_OK;
}

rsp_status text_read_file(const char *path, byte_list *text) {
    FILE *stream = fopen(path, "rb");
    if (!stream) return FILE_FAIL("open", path);
    rsp_status status = read_stream(stream, path, text);
    fclose(stream);
    return status;
}
