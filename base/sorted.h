/* Sorting and searching arrays of structs by a count that they hold. */
#ifndef RSP_BASE_SORTED_H
#define RSP_BASE_SORTED_H

#include <stdint.h>
#include <stdlib.h>

static inline int rsp_compare_starts(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* For structs whose first field is their start. */
static inline void rsp_sort_by_start(void *items, int64_t count, size_t size) {
    if (count > 1) qsort(items, (size_t)count, size, rsp_compare_starts);
}

static inline int64_t rsp_first_above(const int64_t *field, int64_t count, int64_t size, int64_t value) {
    int64_t first = 0;
    while (first < count) {
        int64_t middle = first + (count - first) / 2;
        if (*(const int64_t *)((const char *)field + middle * size) <= value)
            first = middle + 1;
        else
            count = middle;
    }
    return first;
}

/* The index of the first item whose ascending `field` is above `value`, or `count`. */
#define RSP_FIRST_ABOVE(items, count, field, value) \
    ((count) > 0 ? rsp_first_above(&(items)->field, (count), sizeof *(items), (value)) : 0)

#endif
