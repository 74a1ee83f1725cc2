/* Allocation with checked sizes, and lists that grow. Everything here is released with free(). */
#ifndef RSP_BASE_MEMORY_H
#define RSP_BASE_MEMORY_H

#include <stdlib.h>

#include "base/status.h"

RSP_BEGIN_DECLARATIONS

enum { RSP_CACHE_LINE = 64 };

/* Zeroed and aligned to a cache line; valid for a count of 0. Sets the error text when it returns NULL. */
void *rsp_allocate(int64_t count, size_t size);

/* RSP_TRY(RSP_NEW(rows, count)); */
#define RSP_NEW(pointer, count) \
    (((pointer) = rsp_allocate((count), sizeof *(pointer))) ? RSP_OK : RSP_NO_MEMORY)

/* A list is empty when zeroed:  RSP_LIST(int) ids = {0};  RSP_TRY(RSP_PUSH(ids, 7));  free(ids.items); */
#define RSP_LIST(type)                                                \
    struct {                                                          \
        type *items; /* NOLINT(bugprone-macro-parentheses): a type */ \
        int64_t count, capacity;                                      \
    }

/* Returns `items` with room for `needed` of them, or unchanged and with the error text set. */
void *rsp_grow(void *items, int64_t *capacity, int64_t needed, size_t size);

/* Makes room for `more` items after the last. */
#define RSP_RESERVE(list, more)                                                                        \
    ((list).count + (more) <= (list).capacity                                                          \
         ? RSP_OK                                                                                      \
         : ((list).items =                                                                             \
                rsp_grow((list).items, &(list).capacity, (list).count + (more), sizeof *(list).items), \
            (list).items && (list).count + (more) <= (list).capacity ? RSP_OK : RSP_NO_MEMORY))

#define RSP_PUSH(list, ...) \
    (RSP_RESERVE(list, 1) == RSP_OK ? ((list).items[(list).count++] = (__VA_ARGS__), RSP_OK) : RSP_NO_MEMORY)

#define RSP_COUNT(array) ((int64_t)(sizeof(array) / sizeof *(array)))

RSP_END_DECLARATIONS
#endif
