/* Option structs start with their own size, so that they can grow: what an older caller lacks keeps its
 * default. */
#ifndef RSP_CORE_OPTIONS_H
#define RSP_CORE_OPTIONS_H

#include <string.h>

#include "base/status.h"

/* Lays `given`, which may be NULL, over `defaults`. */
static inline rsp_status rsp_take_options(void *defaults, const void *given, const char *initializer) {
    if (!given) return RSP_OK;
    size_t known = *(const size_t *)defaults, size = *(const size_t *)given;
    if (size <= sizeof size || size > known)
        return RSP_FAIL(RSP_INVALID, "options of size %zu, where this library knows %zu; start them from %s",
                        size, known, initializer);
    memcpy((char *)defaults + sizeof size, (const char *)given + sizeof size, size - sizeof size);
    return RSP_OK;
}

#endif
