/* Declares spans, which borrow bytes, and lists, which own their items and grow. */
#ifndef APP_OS_BYTES_H
#define APP_OS_BYTES_H

#include <string.h>

#include "base/memory.h"

typedef struct byte_span {
    const char *bytes;
    int64_t length;
} byte_span;

/* The functions that fill a list keep a NUL after its last byte. The owner frees `items`. */
typedef RSP_LIST(char) byte_list;

typedef RSP_LIST(int32_t) int32_list;
typedef RSP_LIST(int64_t) int64_list;

/* A string_list owns its strings, and starts zeroed. */
typedef RSP_LIST(char *) string_list;
rsp_status string_list_add(string_list *list, const char *string); /* adds a copy */
void string_list_free(string_list *list);

/* Initializes a span from a string literal, which may hold NULs. */
#define SPAN_LITERAL(literal) \
    { (literal), sizeof(literal) - 1 }

static inline byte_span span_of(const byte_list *list) { return (byte_span){list->items, list->count}; }
static inline byte_span span_of_string(const char *text) { return (byte_span){text, (int64_t)strlen(text)}; }

static inline byte_span span_cut(byte_span span, int64_t start, int64_t end) {
    return (byte_span){span.bytes + start, end - start};
}

static inline bool span_starts_with(byte_span span, byte_span prefix) {
    return span.length >= prefix.length && memcmp(span.bytes, prefix.bytes, (size_t)prefix.length) == 0;
}

rsp_status bytes_append(byte_list *list, const void *bytes, int64_t length);

/* Removes the first `length` bytes of a list that has been filled. */
void bytes_drop(byte_list *list, int64_t length);

/* The caller frees `*copy`. */
rsp_status string_copy(char **copy, const char *string);
bool string_starts_with(const char *string, const char *start);
bool string_ends_with(const char *string, const char *ending);
bool string_is_among(const char *string, const char *const *strings); /* which end with NULL */

/* Formats like printf into a buffer of `bytes` that lasts until the end of the enclosing block. */
#define FORMAT(bytes, ...) format_into((char[bytes]){0}, bytes, __VA_ARGS__)
char *format_into(char *text, size_t bytes, const char *format, ...) __attribute__((format(printf, 3, 4)));

#endif
