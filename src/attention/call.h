/* One call of attention: its arguments, their checks, and what must be the same on all ranks. The same on
 * every device.
 */
#ifndef RSP_ATTENTION_CALL_H
#define RSP_ATTENTION_CALL_H

#include <ringspan/attention.h>

#include "comm/group.h"
#include "plan/steps.h"

typedef struct rsp_call {
    const rsp_plan *plan;
    const rsp_pass *pass;
    rsp_scores scores;
    rsp_tensor tensors[RSP_TENSORS];
    float *d_sinks;
    int64_t bias_row_stride; /* between the rows of a batch */
} rsp_call;

/* What divides an index into a row of the batch and a token of that row. */
static inline int64_t rsp_row_pitch(const rsp_call *call) {
    return call->plan->mask->row_pitch > 0 ? call->plan->mask->row_pitch : RSP_MAX_TOKENS;
}

static inline bool rsp_is_backward(const rsp_call *call) { return call->pass == &call->plan->backward; }

/* Both leave the scores to rsp_take_scores, and check nothing. `plan` is not NULL. */
rsp_call rsp_forward_call(const rsp_plan *plan, const rsp_qkv *in, rsp_tensor out, float *lse);
rsp_call rsp_backward_call(const rsp_plan *plan, const rsp_qkv *in, const rsp_outputs *outputs,
                           const rsp_qkv *gradients);

/* Checks `given`, which may be NULL, and fills in the scale. */
rsp_status rsp_take_scores(rsp_scores *scores, const rsp_scores *given, const rsp_shape *shape);
rsp_status rsp_check_plan(const rsp_plan *plan, const rsp_group *group);
rsp_status rsp_check_tensors(const rsp_call *call);
const char *rsp_tensor_name(rsp_place tensor);

/* Collective. `kernels` names what gives an exact plan its bits. */
rsp_status rsp_check_same_call(rsp_group *group, const rsp_call *call, int kernels);

#endif
