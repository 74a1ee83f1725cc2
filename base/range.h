#ifndef RSP_BASE_RANGE_H
#define RSP_BASE_RANGE_H

#include "base/integer.h"

/* [start, end) */
typedef struct rsp_range {
    int64_t start, end;
} rsp_range;

static inline int64_t rsp_length(rsp_range range) { return range.end - range.start; }

static inline rsp_range rsp_intersect(rsp_range a, rsp_range b) {
    int64_t start = rsp_max(a.start, b.start);
    return (rsp_range){start, rsp_max(start, rsp_min(a.end, b.end))};
}

#endif
