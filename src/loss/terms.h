/* Inside the terms, and what the reductions and the objectives share. */
#ifndef RSP_LOSS_TERMS_H
#define RSP_LOSS_TERMS_H

#include <ringspan/terms.h>

#include "comm/group.h"

enum { RSP_MASKED = -1 };

struct rsp_terms {
    rsp_terms_summary summary; /* which points into `memory` */
    int *owners;               /* by entry: a rank, or RSP_MASKED */
    uint64_t responses_hash, layout_hash;
    int rank, degree;
    int64_t *first_term; /* [degree + 1]: the terms of all lower ranks */
    int64_t *memory;
};

/* Checks that the terms are this rank's, and writes the items that all ranks must share. The first is named
 * after the call. */
enum { RSP_TERMS_ITEMS = 5 };
rsp_status rsp_terms_check_items(const rsp_group *group, const rsp_terms *terms, const char *call,
                                 rsp_check_item *items);

/* Checks a reduction, and fills a `*step_count` of 0 in. */
rsp_status rsp_take_reduction(const rsp_terms *terms, rsp_reduction reduction, int64_t *step_count);

/* A buffer for the samples' sums, allocated before the consistency check. The sums come first in it. */
rsp_status rsp_new_sample_buffer(const rsp_terms *terms, float **buffer);

/* Collective, after the consistency check: sums values - offsets. `offsets` may be NULL. */
rsp_status rsp_sum_samples(rsp_group *group, const rsp_terms *terms, const float *values,
                           const float *offsets, float *buffer);

#endif
