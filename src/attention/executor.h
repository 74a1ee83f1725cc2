/* Carries out a pass's steps. It knows no mask, layout or strategy, and reaches memory and kernels only
 * through the device's table and peers only through the transport's. */
#ifndef RSP_ATTENTION_EXECUTOR_H
#define RSP_ATTENTION_EXECUTOR_H

#include <ringspan/attention.h>

#include "comm/group.h"
#include "kernel/kernel.h"
#include "plan/steps.h"

struct rsp_attention {
    rsp_group *group, *own_group;
    rsp_cpu *cpu;
    /* Both grow to the largest pass so far. */
    char *workspace;
    int64_t workspace_bytes;
    RSP_LIST(rsp_transfer) transfers;
};

/* One call's arguments, checked. */
typedef struct rsp_call {
    const rsp_plan *plan;
    const rsp_pass *pass;
    rsp_scores scores;
    rsp_tensor tensors[RSP_TENSORS];
    float *d_sinks;
} rsp_call;

rsp_status rsp_reserve_workspace(rsp_attention *attention, int64_t bytes);

/* Makes room for a call. After it, only a transfer can fail. */
rsp_status rsp_reserve(rsp_attention *attention, const rsp_call *call);
rsp_status rsp_execute(rsp_attention *attention, const rsp_call *call);

/* Carries out one step that is no transfer and no wait. `workspace` has the pass's buffers in a row. */
void rsp_compute(rsp_cpu *cpu, const rsp_call *call, char *workspace, int64_t index);

#endif
