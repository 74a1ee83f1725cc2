/* The cost model behind both kinds of `auto`. */
#ifndef RSP_PLAN_COST_H
#define RSP_PLAN_COST_H

#include "plan/ulysses.h"

typedef struct rsp_estimate {
    double ring, gather;   /* seconds with keys from one group at a time, and from all at once */
    int64_t gathered_keys; /* the most that a rank sends or receives in all */
} rsp_estimate;

/* `options` has a strategy, a Ulysses degree, and a budget that can be kept. An estimate that is sure to be
 * at least `bound` is cut short and given as infinite.
 */
rsp_status rsp_estimate_seconds(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                                const rsp_plan_options *options, double bound, rsp_estimate *estimate);

#endif
