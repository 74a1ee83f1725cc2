/* Runs of bytes: a span borrows them, a list owns them and grows. */
#ifndef APP_IO_BYTES_H
#define APP_IO_BYTES_H

#include <string.h>

#include "base/memory.h"

typedef struct byte_span {
    const char *bytes;
    int64_t length;
} byte_span;

/* The functions that fill one keep a NUL after its last byte. Free `items`. */
typedef RSP_LIST(char) byte_list;

/* A string literal, NULs and all, as an initializer. */
#define SPAN_LITERAL(literal) \
    { (literal), sizeof(literal) - 1 }

static inline byte_span span_of(const byte_list *list) { return (byte_span){list->items, list->count}; }

static inline byte_span span_cut(byte_span span, int64_t start, int64_t end) {
    return (byte_span){span.bytes + start, end - start};
}

static inline bool span_starts_with(byte_span span, byte_span prefix) {
    return span.length >= prefix.length && memcmp(span.bytes, prefix.bytes, (size_t)prefix.length) == 0;
}

static inline rsp_status bytes_append(byte_list *list, const void *bytes, int64_t length) {
    if (RSP_RESERVE(*list, length + 1) != RSP_OK || !list->items) return RSP_NO_MEMORY;
    memcpy(list->items + list->count, bytes, (size_t)length);
    list->count += length;
    list->items[list->count] = '\0';
    return RSP_OK;
}

/* Removes the first `length` bytes of a list that has been filled. */
static inline void bytes_drop(byte_list *list, int64_t length) {
    list->count -= length;
    memmove(list->items, list->items + length, (size_t)list->count);
    list->items[list->count] = '\0';
}

/* Free `*copy`. */
static inline rsp_status string_copy(char **copy, const char *string) {
    byte_list list = {0};
    rsp_status status = bytes_append(&list, string, (int64_t)strlen(string));
    *copy = list.items;
    return status;
}

#endif
