/* Carries out a pass's steps. It knows no mask, layout or strategy, and reaches memory and kernels only
 * through the device's table and peers only through the transport's. */
#ifndef RSP_ATTENTION_EXECUTOR_H
#define RSP_ATTENTION_EXECUTOR_H

#include "attention/call.h"
#include "core/array.h"

/* A step, with its views as arrays. */
typedef struct rsp_work {
    const rsp_call *call;
    const rsp_step *step;
    rsp_array arrays[RSP_MOST_VIEWS];
} rsp_work;

/* What a device does for each kind of step that is no transfer. It returns no status, because the other ranks
 * need this rank's transfers even after a failure, so a device reports its failure at the end of the pass. A
 * NULL entry does nothing.
 *
 * On every device, the statistics of a query and head are [maximum in units of log 2, sum] in forward, and
 * [natural log-sum-exp, delta] in backward. */
typedef struct rsp_device {
    void (*compute[RSP_STEP_KINDS])(void *context, const rsp_work *work);
} rsp_device;

typedef struct rsp_executor {
    const rsp_device *device;
    void *context;
    char *workspace; /* on the device, for the pass's buffers */
    rsp_group *group;
    rsp_transfer *transfers; /* room for the pass's */
} rsp_executor;

rsp_status rsp_execute(const rsp_executor *executor, const rsp_call *call);

rsp_array rsp_resolve(const rsp_call *call, char *workspace, rsp_view view);

/* For a caller that makes the transfers itself: carries out those of `steps` that are the device's. */
void rsp_compute(const rsp_executor *executor, const rsp_call *call, rsp_range steps);

#endif
