/* The pass that JSON text takes before json-c sees it, where the text may be cut for that, and how large a
 * value is. */
#ifndef APP_IO_JSON_PREPARE_H
#define APP_IO_JSON_PREPARE_H

#include "io/text.h"

typedef struct json_cursor {
    const char *path;
    byte_span text; /* with a NUL after it */
    int64_t at, line;
} json_cursor;

static inline void cursor_advance(json_cursor *in, int64_t bytes) {
    in->line += text_count_newlines(span_cut(in->text, in->at, in->at + bytes));
    in->at += bytes;
}

static inline rsp_status cursor_invalid(const json_cursor *in, const char *problem) {
    return RSP_FAIL(RSP_INVALID, "%s:%" PRId64 ": not valid JSON: %s", in->path, in->line, problem);
}

/* Makes a real of a huge integer while it is parsed. */
#define JSON_HUGE_MARK ".0e-00"

typedef struct prepared_json {
    byte_list text; /* whose lines are those of the original */
    bool has_huge;
} prepared_json;

/* Appends all that is left of `in`. */
rsp_status json_prepare(json_cursor *in, prepared_json *out);

/* The length of a long start of `text` that ends between two tokens, or 0. The text starts between two. */
int64_t json_whole_tokens(byte_span text);

typedef struct json_extent {
    int64_t bytes, depth, commas, colons, containers;
} json_extent;

/* Goes on measuring the value that `text`, which has a NUL after it, starts with. Returns whether it has seen
 * its end. */
bool json_measure(byte_span text, json_extent *extent);

#endif
