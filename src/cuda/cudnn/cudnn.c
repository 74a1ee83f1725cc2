#include "cuda/cudnn/cudnn.h"

#include "plan/lower.h"

static rsp_status refuse(const char *what) {
    return RSP_FAIL(RSP_UNSUPPORTED, "cuDNN does not take %s; the backend \"cuda\" does", what);
}

rsp_status rsp_cudnn_check_plan(const rsp_plan *plan, const rsp_gpu_settings *settings) {
    const rsp_shape *shape = &plan->shape;
    if (settings->deterministic) return refuse("a deterministic backward");
    if (plan->exact) return refuse("exact mode");
    if (rsp_complexity_of(plan->mask->blocks.items, plan->mask->blocks.count) == RSP_PREDICATE)
        return refuse("a mask with a predicate");
    int major = settings->gpu.capability / 10;
    bool fits = rsp_max(shape->dim, shape->value_dim) <= (major == 9 ? 256 : 128) ||
                (major == 10 && shape->dim <= 192 && shape->value_dim <= 128);
    return fits ? RSP_OK : refuse("heads of this size on this GPU");
}

rsp_status rsp_cudnn_check_call(const rsp_call *call, float scale) {
    const rsp_scores *scores = &call->scores;
    if (scores->scale <= 0) return refuse("a scale that is not positive");
    if (scores->scale != scale) return refuse("another scale than the one that was prepared");
    if (scores->softcap > 0) return refuse("a soft cap");
    if (scores->alibi_slopes) return refuse("ALiBi");
    if (scores->sinks) return refuse("sinks");
    if (scores->bias) return refuse("a bias");
    if (scores->dropout > 0) return refuse("dropout");
    return call->tensors[RSP_D_LSE].data ? refuse("d_lse") : RSP_OK;
}

int64_t rsp_stand_in_start(const rsp_pass *pass) {
    return rsp_round_up(rsp_workspace_bytes(pass), RSP_GPU_ALIGNMENT);
}

int64_t rsp_staging_start(const rsp_pass *pass, const rsp_lowered *lowered) {
    return rsp_stand_in_start(pass) + rsp_round_up(lowered->stand_in_bytes, RSP_GPU_ALIGNMENT);
}

int64_t rsp_staged_start(const rsp_cudnn_shape *shape, int tensor) {
    int64_t start = 0;
    for (int before = 0; before < tensor && rsp_uses(shape, before); before++) {
        rsp_extent extent = rsp_extent_of(shape, before);
        int64_t elements = rsp_rows_of(shape, rsp_has_keys(before)) * extent.sizes[1] * extent.sizes[3];
        start += rsp_round_up(elements * rsp_type_bytes(before == RSP_CUDNN_LSE ? RSP_F32 : shape->type),
                              RSP_GPU_ALIGNMENT);
    }
    return start;
}

static rsp_status find_or_build(rsp_cudnn *cudnn, const rsp_cudnn_shape *shape, rsp_built *built) {
    for (int64_t i = 0; i < cudnn->built.count; i++) {
        *built = cudnn->built.items[i];
        if (rsp_same_shape(&built->shape, shape)) return RSP_OK;
    }
    built->shape = *shape;
    RSP_TRY(rsp_cudnn_graph_build(cudnn->handle, shape, &built->plan, &built->workspace_bytes));
    return RSP_PUSH(cudnn->built, *built);
}

static rsp_status open_handle(rsp_cudnn *cudnn, cudaStream_t stream, int capability) {
    rsp_failure failure = {0};
    if (rsp_keep(&failure, rsp_cudnn_handle_create(stream, capability, &cudnn->handle)) == RSP_OK)
        return RSP_OK;
    rsp_keep(&failure, rsp_cudnn_handle_destroy(cudnn->handle));
    cudnn->handle = NULL;
    return rsp_recall(&failure);
}

rsp_status rsp_cudnn_build(rsp_cudnn *cudnn, cudaStream_t stream, int capability, const rsp_pass *pass,
                           rsp_lowered *lowered, int64_t *workspace_bytes) {
    if (!cudnn->handle) RSP_TRY(open_handle(cudnn, stream, capability));
    int64_t most = 0;
    for (rsp_cudnn_call *call = lowered->calls.items; call < lowered->calls.items + lowered->calls.count;
         call++) {
        rsp_built built;
        RSP_TRY(find_or_build(cudnn, &call->shape, &built));
        call->plan = built.plan;
        most = rsp_max(most, rsp_staged_start(&call->shape, RSP_CUDNN_TENSORS) + built.workspace_bytes);
    }
    *workspace_bytes = rsp_staging_start(pass, lowered) + most;
    return RSP_OK;
}

void rsp_cudnn_close(rsp_cudnn *cudnn, cudaStream_t stream, rsp_failure *failure) {
    if (cudnn->built.count > 0) rsp_keep(failure, RSP_CUDA(cudaStreamSynchronize, stream));
    if (cudnn->handle) rsp_keep(failure, rsp_cudnn_handle_destroy(cudnn->handle));
    free(cudnn->built.items);
}
