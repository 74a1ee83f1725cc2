/* json-c misreads three things without a word, so this pass sees to them: it clamps integers past 64 bits,
 * replaces a lone surrogate, and loses some pairs, such as U+2D800. */
#include "io/json_prepare.h"

#include <ctype.h>

enum { ESCAPE_BYTES = 6, HIGH_SURROGATE = 0xd800, LOW_SURROGATE = 0xdc00, SURROGATES = 0x400 };

static rsp_status copy(json_cursor *in, prepared_json *out, size_t bytes) {
    RSP_TRY(bytes_append(&out->text, in->text.bytes + in->at, (int64_t)bytes));
    cursor_advance(in, (int64_t)bytes);
    return RSP_OK;
}

/* The place of the \uXXXX at `text` among the surrogates from `first`, or -1. */
static int32_t surrogate_at(const char *text, int32_t first) {
    char digits[5] = {0};
    if (text[0] != '\\' || text[1] != 'u') return -1;
    for (int i = 0; i < 4 && isxdigit((uint8_t)text[2 + i]); i++) digits[i] = text[2 + i];
    int32_t place = (int32_t)strtol(digits, NULL, 16) - first;
    return place >= 0 && place < SURROGATES ? place : -1;
}

static rsp_status prepare_escape(json_cursor *in, prepared_json *out) {
    const char *escape = in->text.bytes + in->at;
    int32_t high = surrogate_at(escape, HIGH_SURROGATE);
    if (high < 0 && surrogate_at(escape, LOW_SURROGATE) < 0) return copy(in, out, strnlen(escape, 2));
    int32_t low = high < 0 ? -1 : surrogate_at(escape + ESCAPE_BYTES, LOW_SURROGATE);
    if (low < 0)
        return RSP_FAIL(RSP_INVALID,
                        "%s:%" PRId64 ": %.6s is half of a surrogate pair and no character; remove it",
                        in->path, in->line, escape);
    cursor_advance(in, ESCAPE_BYTES + ESCAPE_BYTES);
    return text_append_character(&out->text, 0x10000 + high * SURROGATES + low);
}

static rsp_status prepare_string(json_cursor *in, prepared_json *out) {
    RSP_TRY(copy(in, out, 1));
    while (true) {
        RSP_TRY(copy(in, out, strcspn(in->text.bytes + in->at, "\"\\\n")));
        if (in->text.bytes[in->at] == '"') return copy(in, out, 1);
        if (in->text.bytes[in->at] != '\\')
            return cursor_invalid(
                in, "a string is not closed on its line; is the file cut short, or a line break not "
                    "written as \\n?");
        RSP_TRY(prepare_escape(in, out));
    }
}

static rsp_status prepare_number(json_cursor *in, prepared_json *out) {
    const char *number = in->text.bytes + in->at;
    size_t length = strspn(number, "0123456789.eE+-");
    bool huge =
        length > 18 && strspn(number, "0123456789") == length && strtoull(number, NULL, 10) > INT64_MAX;
    RSP_TRY(copy(in, out, length));
    out->has_huge |= huge;
    return huge ? bytes_append(&out->text, JSON_HUGE_MARK, (int64_t)strlen(JSON_HUGE_MARK)) : RSP_OK;
}

rsp_status json_prepare(json_cursor *in, prepared_json *out) {
    while (true) {
        RSP_TRY(copy(in, out, strcspn(in->text.bytes + in->at, "\"0123456789")));
        if (in->at == in->text.length) return RSP_OK;
        if (in->text.bytes[in->at] == '\0') return cursor_invalid(in, "a NUL byte");
        RSP_TRY(in->text.bytes[in->at] == '"' ? prepare_string(in, out) : prepare_number(in, out));
    }
}

int64_t json_whole_tokens(byte_span text) {
    const char *newline = memrchr(text.bytes, '\n', (size_t)text.length); /* no token holds one */
    if (newline) return newline + 1 - text.bytes;
    int64_t length = 0;
    bool quoted = false;
    for (int64_t at = 0; at < text.length; at++) {
        char byte = text.bytes[at];
        if (quoted && byte == '\\') at++;
        if (byte == '"') quoted = !quoted;
        if (!quoted && (byte == ',' || byte == '[' || byte == '}')) length = at + 1;
    }
    return length;
}

static int64_t after_string(byte_span text, int64_t at) {
    for (; at < text.length; at += 2) {
        at += (int64_t)strcspn(text.bytes + at, "\"\\");
        if (text.bytes[at] == '"') return at + 1;
    }
    return text.length;
}

bool json_measure(byte_span text, json_extent *extent) {
    json_extent e = *extent;
    while (e.bytes < text.length && (e.depth > 0 || e.bytes == 0)) {
        char byte = text.bytes[e.bytes++];
        if (byte == '"') e.bytes = after_string(text, e.bytes);
        if (byte == '[' || byte == '{') e.depth++, e.containers++;
        if (byte == ']' || byte == '}') e.depth--;
        e.commas += byte == ',', e.colons += byte == ':';
    }
    *extent = e;
    return e.bytes > 0 && e.depth <= 0;
}
