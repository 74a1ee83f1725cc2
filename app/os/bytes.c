/* Appends to lists of bytes, and compares and formats strings. */
#include "os/bytes.h"

#include <stdarg.h>
#include <stdio.h>

rsp_status bytes_append(byte_list *list, const void *bytes, int64_t length) {
    if (RSP_RESERVE(*list, length + 1) != RSP_OK || !list->items) return RSP_NO_MEMORY;
    memcpy(list->items + list->count, bytes, (size_t)length);
    list->count += length;
    list->items[list->count] = '\0';
    return RSP_OK;
}

void bytes_drop(byte_list *list, int64_t length) {
    list->count -= length;
    memmove(list->items, list->items + length, (size_t)list->count);
    list->items[list->count] = '\0';
}

rsp_status string_copy(char **copy, const char *string) {
    return (*copy = strdup(string)) ? RSP_OK : RSP_FAIL(RSP_NO_MEMORY, "out of memory for a string");
}

rsp_status string_list_add(string_list *list, const char *string) {
    RSP_TRY(RSP_PUSH(*list, NULL));
    return string_copy(&list->items[list->count - 1], string);
}

void string_list_free(string_list *list) {
    for (int64_t i = 0; i < list->count; i++) free(list->items[i]);
    free(list->items);
}

bool string_starts_with(const char *string, const char *start) {
    return strncmp(string, start, strlen(start)) == 0;
}

bool string_ends_with(const char *string, const char *ending) {
    return strlen(string) >= strlen(ending) && strcmp(string + strlen(string) - strlen(ending), ending) == 0;
}

bool string_is_among(const char *string, const char *const *strings) {
    while (*strings && strcmp(*strings, string) != 0) strings++;
    return *strings;
}

char *format_into(char *text, size_t bytes, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, bytes, format, arguments);
    va_end(arguments);
    return text;
}
