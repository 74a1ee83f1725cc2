#include "base/memory.h"

#include <string.h>
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

static bool size_of(int64_t count, size_t size, size_t *bytes) {
    return count >= 0 && !__builtin_mul_overflow((size_t)count, size, bytes) && *bytes <= PTRDIFF_MAX;
}

static void report(int64_t count, size_t size) {
    rsp_set_error("out of memory: could not allocate %.0f bytes", (double)count * (double)size);
}

void *rsp_allocate(int64_t count, size_t size) {
    size_t bytes = 0;
    void *memory = NULL;
    bool fits = size_of(count, size, &bytes), huge = bytes >= HUGE_PAGE;
    if (!fits || posix_memalign(&memory, huge ? HUGE_PAGE : RSP_CACHE_LINE, bytes ? bytes : 1) != 0) {
        report(count, size);
        return NULL;
    }
#ifdef MADV_HUGEPAGE
    /* Matrices are walked across their rows, which takes a TLB entry a row on small pages. */
    if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memset(memory, 0, bytes);
}

void *rsp_grow(void *items, int64_t *capacity, int64_t needed, size_t size) {
    int64_t doubled = *capacity * 2 + 8, wanted = needed > doubled ? needed : doubled;
    size_t bytes = 0;
    void *grown = size_of(wanted, size, &bytes) ? realloc(items, bytes) : NULL;
    if (!grown) {
        report(wanted, size);
        return items;
    }
    *capacity = wanted;
    return grown;
}
