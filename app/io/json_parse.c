/* From text to JSON values. json-c misreads three things without a word, so a first pass sees to them:
 * it clamps integers past 64 bits, replaces a lone surrogate, and loses some pairs, such as U+2D800. */
#include <ctype.h>
#include <inttypes.h>
#include <json-c/json_visit.h>

#include "base/integer.h"
#include "io/json.h"
#include "io/text.h"

enum {
    MAX_DEPTH = 256,
    ESCAPE_BYTES = 6,
    HIGH_SURROGATE = 0xd800,
    LOW_SURROGATE = 0xdc00,
    SURROGATES = 0x400
};

/* Makes a real of a huge integer while it is parsed. */
#define HUGE_MARK ".0e-00"

typedef struct parser {
    const char *path;
    byte_span text; /* with a NUL after it */
    int64_t at, line;
    byte_list prepared;
    json_tokener *tokener;
    bool has_huge;
} parser;

static rsp_status invalid(const parser *in, const char *problem) {
    return RSP_FAIL(RSP_INVALID, "%s:%" PRId64 ": not valid JSON: %s", in->path, in->line, problem);
}

static void advance(parser *in, int64_t bytes) {
    in->line += text_count_newlines(span_cut(in->text, in->at, in->at + bytes));
    in->at += bytes;
}

static rsp_status copy(parser *in, size_t bytes) {
    RSP_TRY(bytes_append(&in->prepared, in->text.bytes + in->at, (int64_t)bytes));
    advance(in, (int64_t)bytes);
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

static rsp_status prepare_escape(parser *in) {
    const char *escape = in->text.bytes + in->at;
    int32_t high = surrogate_at(escape, HIGH_SURROGATE);
    if (high < 0 && surrogate_at(escape, LOW_SURROGATE) < 0) return copy(in, strnlen(escape, 2));
    int32_t low = high < 0 ? -1 : surrogate_at(escape + ESCAPE_BYTES, LOW_SURROGATE);
    if (low < 0)
        return RSP_FAIL(RSP_INVALID,
                        "%s:%" PRId64 ": %.6s is half of a surrogate pair and no character; remove it",
                        in->path, in->line, escape);
    advance(in, ESCAPE_BYTES + ESCAPE_BYTES);
    return text_append_character(&in->prepared, 0x10000 + high * SURROGATES + low);
}

static rsp_status prepare_string(parser *in) {
    RSP_TRY(copy(in, 1));
    while (true) {
        RSP_TRY(copy(in, strcspn(in->text.bytes + in->at, "\"\\\n")));
        if (in->text.bytes[in->at] == '"') return copy(in, 1);
        if (in->text.bytes[in->at] != '\\')
            return invalid(in,
                           "a string is not closed on its line; is the file cut short, or a line break not "
                           "written as \\n?");
        RSP_TRY(prepare_escape(in));
    }
}

static rsp_status prepare_number(parser *in) {
    const char *number = in->text.bytes + in->at;
    size_t length = strspn(number, "0123456789.eE+-");
    bool huge =
        length > 18 && strspn(number, "0123456789") == length && strtoull(number, NULL, 10) > INT64_MAX;
    RSP_TRY(copy(in, length));
    in->has_huge |= huge;
    return huge ? bytes_append(&in->prepared, HUGE_MARK, (int64_t)strlen(HUGE_MARK)) : RSP_OK;
}

/* Leaves the parser at the start of the prepared text, whose lines are those of the original. */
static rsp_status prepare(parser *in) {
    in->line = 1;
    do {
        RSP_TRY(copy(in, strcspn(in->text.bytes + in->at, "\"0123456789")));
        if (in->at == in->text.length) break;
        if (in->text.bytes[in->at] == '\0') return invalid(in, "a NUL byte");
        RSP_TRY(in->text.bytes[in->at] == '"' ? prepare_string(in) : prepare_number(in));
    } while (in->at < in->text.length);
    in->text = span_of(&in->prepared);
    in->at = 0;
    in->line = 1;
    in->tokener = json_tokener_new_ex(MAX_DEPTH);
    if (!in->tokener) return RSP_FAIL(RSP_NO_MEMORY, "out of memory while reading %s", in->path);
    json_tokener_set_flags(in->tokener, JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS);
    return RSP_OK;
}

static void parser_free(parser *in) {
    if (in->tokener) json_tokener_free(in->tokener);
    free(in->prepared.items);
}

/* Passes white space, and then `token` if it is there. */
static bool take(parser *in, const char *token) {
    advance(in, (int64_t)strspn(in->text.bytes + in->at, " \t\r\n"));
    size_t length = strlen(token);
    if (strncmp(in->text.bytes + in->at, token, length) != 0) return false;
    advance(in, (int64_t)length);
    return true;
}

static bool at_end(parser *in) {
    while (take(in, "\xef\xbb\xbf")) continue; /* files joined with cat keep their byte order marks */
    return in->at == in->text.length;
}

/* json-c prints a real as it was written, so without the mark a huge integer is printed as one. */
static int drop_huge_mark(json_object *value, int flags, json_object *parent, const char *key, size_t *index,
                          void *context) {
    (void)flags, (void)parent, (void)key, (void)index, (void)context;
    char *written = json_object_is_type(value, json_type_double) ? json_object_get_userdata(value) : NULL;
    char *mark = written ? strchr(written, '.') : NULL;
    if (mark && strcmp(mark, HUGE_MARK) == 0) *mark = '\0';
    return JSON_C_VISIT_RETURN_CONTINUE;
}

static rsp_status parse_value(parser *in, json_object **value) {
    int64_t first_line = in->line, left = in->text.length - in->at;
    json_tokener_reset(in->tokener);
    *value = json_tokener_parse_ex(in->tokener, in->text.bytes + in->at, (int)rsp_min(left + 1, INT32_MAX));
    enum json_tokener_error error = json_tokener_get_error(in->tokener);
    advance(in, rsp_min(left, (int64_t)json_tokener_get_parse_end(in->tokener)));
    if (in->has_huge) json_c_visit(*value, 0, drop_huge_mark, NULL);
    if (error == json_tokener_success) return RSP_OK;
    if (error == json_tokener_continue)
        return RSP_FAIL(RSP_UNSUPPORTED, "%s:%" PRId64 ": a value of over 2 GiB; split it", in->path,
                        first_line);
    /* A record that lacks its end is only found out on a later line, so both lines are named. */
    const char *rest = in->text.bytes + in->at;
    if (!*rest)
        return RSP_FAIL(RSP_INVALID,
                        "%s:%" PRId64 ": not valid JSON: the file ends too soon; is it cut short?", in->path,
                        first_line);
    return RSP_FAIL(RSP_INVALID, "%s:%" PRId64 ": not valid JSON: %s on line %" PRId64 ", before '%.*s'",
                    in->path, first_line, json_tokener_error_desc(error), in->line,
                    (int)rsp_min(20, (int64_t)strcspn(rest, "\n")), rest);
}

static rsp_status parse_object(parser *in, json_object **root) {
    RSP_TRY(prepare(in));
    RSP_TRY(parse_value(in, root));
    if (!at_end(in)) return invalid(in, "more follows the first value");
    if (!json_object_is_type(*root, json_type_object))
        return RSP_FAIL(RSP_INVALID, "%s holds %.40s, not a JSON object", in->path, json_show(*root));
    return RSP_OK;
}

rsp_status json_parse(const char *path, const byte_list *text, json_object **root) {
    parser in = {.path = path, .text = span_of(text)};
    *root = NULL;
    rsp_status status = parse_object(&in, root);
    if (status != RSP_OK) {
        json_object_put(*root);
        *root = NULL;
    }
    parser_free(&in);
    return status;
}

rsp_status json_read_file(const char *path, json_object **root) {
    byte_list text = {0};
    *root = NULL;
    rsp_status status = text_read_file(path, &text);
    if (status == RSP_OK) status = json_parse(path, &text, root);
    free(text.items);
    return status;
}

static rsp_status visit_value(parser *in, json_visitor *visit, void *context) {
    int64_t line = in->line;
    json_object *record;
    RSP_TRY(parse_value(in, &record));
    rsp_status status = visit(context, record, line);
    json_object_put(record);
    if (status != RSP_OK) rsp_set_error("%s:%" PRId64 ": %s", in->path, line, rsp_last_error());
    return status;
}

/* Follows the opening bracket. */
static rsp_status visit_array(parser *in, json_visitor *visit, void *context) {
    for (bool separated = true; !take(in, "]"); separated = take(in, ",")) {
        if (at_end(in)) return invalid(in, "the array of records is not closed; is the file cut short?");
        if (!separated) return invalid(in, "a comma is missing between two records");
        RSP_TRY(visit_value(in, visit, context));
    }
    return RSP_OK;
}

rsp_status json_read_records(const char *path, json_visitor *visit, void *context) {
    byte_list text = {0};
    rsp_status status = text_read_file(path, &text);
    parser in = {.path = path, .text = span_of(&text)};
    if (status == RSP_OK) status = prepare(&in);
    free(text.items);
    while (status == RSP_OK && !at_end(&in))
        status = take(&in, "[") ? visit_array(&in, visit, context) : visit_value(&in, visit, context);
    parser_free(&in);
    return status;
}
