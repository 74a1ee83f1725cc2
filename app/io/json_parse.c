/* From text to JSON values. A file of records is read in pieces that end between two tokens. */
#include <json-c/json_visit.h>

#include "base/integer.h"
#include "io/json.h"
#include "io/json_prepare.h"

enum { MAX_DEPTH = 256, MOST_ITEMS = 1 << 26, MOST_CONTAINERS = 1 << 22 };
enum { QUOTED_BYTES = 20, TRIAL_BYTES = 1 << 20 };

typedef struct parser {
    text_stream *stream; /* NULL once all is prepared */
    byte_list raw;       /* read from it, and not yet prepared */
    int64_t raw_line;
    prepared_json prepared;
    json_cursor cursor; /* in the prepared text */
    json_tokener *tokener;
} parser;

/* Text */

static rsp_status parser_init(parser *in, const char *path) {
    *in = (parser){
        .raw_line = 1, .cursor = {path, {"", 0}, .line = 1}, .tokener = json_tokener_new_ex(MAX_DEPTH + 1)};
    if (!in->tokener) return RSP_FAIL(RSP_NO_MEMORY, "out of memory while reading %s", path);
    json_tokener_set_flags(in->tokener, JSON_TOKENER_STRICT | JSON_TOKENER_ALLOW_TRAILING_CHARS);
    return RSP_OK;
}

static void parser_free(parser *in) {
    if (in->tokener) json_tokener_free(in->tokener);
    free(in->raw.items);
    free(in->prepared.text.items);
}

static const char *rest(const parser *in) { return in->cursor.text.bytes + in->cursor.at; }
static int64_t left(const parser *in) { return in->cursor.text.length - in->cursor.at; }

static rsp_status too_large(const parser *in, int64_t line) {
    return RSP_FAIL(RSP_UNSUPPORTED,
                    "%s:%" PRId64 ": a value is over the limit of %d MiB, %d items or %d lists and objects; "
                    "split it, or give long documents as text files or in Megatron's format",
                    in->cursor.path, line, TEXT_MOST_MIB, MOST_ITEMS, MOST_CONTAINERS);
}

/* Puts `text`, which has a NUL after it, behind what is left to parse. */
static rsp_status add_text(parser *in, byte_span text) {
    json_cursor raw = {in->cursor.path, text, .line = in->raw_line};
    if (in->cursor.at > 0) bytes_drop(&in->prepared.text, in->cursor.at);
    RSP_TRY(json_prepare(&raw, &in->prepared));
    in->raw_line = raw.line;
    in->cursor.text = span_of(&in->prepared.text), in->cursor.at = 0;
    return RSP_OK;
}

static rsp_status add_piece(parser *in) {
    int64_t length = 0;
    while (length == 0 && in->stream) {
        if (in->raw.count > TEXT_MOST_BYTES) return too_large(in, in->raw_line);
        RSP_TRY(text_read(in->stream, rsp_min(2 * in->raw.count, TEXT_MOST_BYTES) + 1, &in->raw));
        if (text_has_ended(in->stream)) in->stream = NULL;
        length = in->stream ? json_whole_tokens(span_of(&in->raw)) : in->raw.count;
    }
    char next = in->raw.items[length];
    in->raw.items[length] = '\0';
    RSP_TRY(add_text(in, span_cut(span_of(&in->raw), 0, length)));
    in->raw.items[length] = next;
    bytes_drop(&in->raw, length);
    return RSP_OK;
}

/* Afterwards nothing is left only where the file ends. */
static rsp_status skip_space(parser *in) {
    while (true) {
        cursor_advance(&in->cursor, (int64_t)strspn(rest(in), " \t\r\n"));
        if (left(in) > 0 || !in->stream) return RSP_OK;
        RSP_TRY(add_piece(in));
    }
}

/* Passes `token` if it is next. */
static bool take(parser *in, const char *token) {
    size_t length = strlen(token);
    if (strncmp(rest(in), token, length) != 0) return false;
    cursor_advance(&in->cursor, (int64_t)length);
    return true;
}

/* Files joined with cat keep their byte order marks. */
static rsp_status skip_space_and_marks(parser *in) {
    do RSP_TRY(skip_space(in));
    while (take(in, "\xef\xbb\xbf"));
    return RSP_OK;
}

/* Values */

/* json-c prints a real as it was written, so without the mark a huge integer is printed as one. */
static int drop_huge_mark(json_object *value, int flags, json_object *parent, const char *key, size_t *index,
                          void *context) {
    (void)flags, (void)parent, (void)key, (void)index, (void)context;
    char *written = json_object_is_type(value, json_type_double) ? json_object_get_userdata(value) : NULL;
    char *mark = written ? strchr(written, '.') : NULL;
    if (mark && strcmp(mark, JSON_HUGE_MARK) == 0) *mark = '\0';
    return JSON_C_VISIT_RETURN_CONTINUE;
}

/* A record that lacks its end is only found out on a later line, so both lines are named. */
static rsp_status explain(parser *in, int64_t first_line, enum json_tokener_error error) {
    if (error == json_tokener_error_depth)
        return RSP_FAIL(RSP_UNSUPPORTED, "%s:%" PRId64 ": a value is nested too deep; the limit is %d levels",
                        in->cursor.path, first_line, MAX_DEPTH);
    while (left(in) < QUOTED_BYTES && in->stream) RSP_TRY(add_piece(in));
    if (left(in) == 0)
        return RSP_FAIL(RSP_INVALID,
                        "%s:%" PRId64 ": not valid JSON: the file ends too soon; is it cut short?",
                        in->cursor.path, first_line);
    return RSP_FAIL(RSP_INVALID, "%s:%" PRId64 ": not valid JSON: %s on line %" PRId64 ", before '%.*s'",
                    in->cursor.path, first_line, json_tokener_error_desc(error), in->cursor.line,
                    (int)rsp_min(QUOTED_BYTES, (int64_t)strcspn(rest(in), "\n")), rest(in));
}

static bool is_within_limits(const json_extent *extent) {
    return extent->bytes <= TEXT_MOST_BYTES && extent->commas < MOST_ITEMS &&
           extent->containers <= MOST_CONTAINERS;
}

/* Where an allocation fails, json-c goes on without a word, and drops text or values. So the most that it can
 * need is first allocated once, though never touched. */
static rsp_status check_room(const parser *in, int64_t line, const json_extent *e) {
    int64_t bytes = (1 << 14) + 4 * e->bytes + 128 * e->commas + 224 * e->colons + 1024 * e->containers;
    void *volatile room = malloc((size_t)bytes);
    if (room) return free(room), RSP_OK;
    return RSP_FAIL(RSP_NO_MEMORY, "%s:%" PRId64 ": out of memory: this value may need %" PRId64 " bytes",
                    in->cursor.path, line, bytes);
}

/* A value is measured before it is built. One that seems too large may only lack its closing bracket, so its
 * start is parsed all the same. */
static rsp_status parse_value(parser *in, json_object **value) {
    int64_t first_line = in->cursor.line;
    json_extent extent = {0};
    while (!json_measure((byte_span){rest(in), left(in)}, &extent) && in->stream && is_within_limits(&extent))
        RSP_TRY(add_piece(in));
    *value = NULL;
    RSP_TRY(
        check_room(in, first_line,
                   is_within_limits(&extent) ? &extent : &(json_extent){.bytes = (int64_t)64 * TRIAL_BYTES}));
    /* The NUL tells json-c that the file ends. */
    int64_t offered = rsp_min(left(in) + !in->stream, is_within_limits(&extent) ? INT32_MAX : TRIAL_BYTES);
    json_tokener_reset(in->tokener);
    *value = json_tokener_parse_ex(in->tokener, rest(in), (int)offered);
    cursor_advance(&in->cursor, rsp_min(left(in), (int64_t)json_tokener_get_parse_end(in->tokener)));
    if (in->prepared.has_huge) json_c_visit(*value, 0, drop_huge_mark, NULL);
    enum json_tokener_error error = json_tokener_get_error(in->tokener);
    if (error == json_tokener_continue && !is_within_limits(&extent)) return too_large(in, first_line);
    return error == json_tokener_success ? RSP_OK : explain(in, first_line, error);
}

static rsp_status parse_object(parser *in, byte_span text, json_object **root) {
    RSP_TRY(add_text(in, text));
    RSP_TRY(skip_space(in));
    RSP_TRY(parse_value(in, root));
    RSP_TRY(skip_space_and_marks(in));
    if (left(in) > 0) return cursor_invalid(&in->cursor, "more follows the first value");
    if (!json_object_is_type(*root, json_type_object))
        return RSP_FAIL(RSP_INVALID, "%s holds %.40s, not a JSON object", in->cursor.path, json_show(*root));
    return RSP_OK;
}

rsp_status json_parse(const char *path, const byte_list *text, json_object **root) {
    parser in;
    *root = NULL;
    rsp_status status = parser_init(&in, path);
    if (status == RSP_OK) status = parse_object(&in, span_of(text), root);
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

/* Records */

static rsp_status visit_value(parser *in, json_visitor *visit, void *context) {
    int64_t line = in->cursor.line;
    json_object *record;
    RSP_TRY(parse_value(in, &record));
    rsp_status status = visit(context, record, line);
    json_object_put(record);
    if (status != RSP_OK) rsp_set_error("%s:%" PRId64 ": %s", in->cursor.path, line, rsp_last_error());
    return status;
}

/* Follows the opening bracket. */
static rsp_status visit_array(parser *in, json_visitor *visit, void *context) {
    for (bool separated = true;; separated = take(in, ",")) {
        RSP_TRY(skip_space_and_marks(in));
        if (take(in, "]")) return RSP_OK;
        if (left(in) == 0)
            return cursor_invalid(&in->cursor, "the array of records is not closed; is the file cut short?");
        if (!separated) return cursor_invalid(&in->cursor, "a comma is missing between two records");
        RSP_TRY(visit_value(in, visit, context));
        RSP_TRY(skip_space(in));
    }
}

static rsp_status visit_all(parser *in, json_visitor *visit, void *context) {
    while (true) {
        RSP_TRY(skip_space_and_marks(in));
        if (left(in) == 0) return RSP_OK;
        RSP_TRY(take(in, "[") ? visit_array(in, visit, context) : visit_value(in, visit, context));
    }
}

rsp_status json_read_records(const char *path, text_stream *stream, byte_span start, json_visitor *visit,
                             void *context) {
    parser in;
    rsp_status status = parser_init(&in, path);
    if (status == RSP_OK) status = bytes_append(&in.raw, start.bytes, start.length);
    in.stream = stream;
    if (status == RSP_OK) status = visit_all(&in, visit, context);
    parser_free(&in);
    return status;
}
