#include "cuda/context.h"

rsp_status rsp_gpu_context_open(rsp_gpu_context *context, int number, cudaStream_t stream) {
    int streams_gpu;
    RSP_TRY(RSP_CUDA(cudaStreamGetDevice, stream, &streams_gpu));
    if (streams_gpu != number)
        return RSP_FAIL(RSP_INVALID, "the stream is on GPU %d, but the rank is on GPU %d", streams_gpu,
                        number);
    context->stream = stream;
    RSP_TRY(RSP_CUDA(cudaStreamCreateWithPriority, &context->uploads, cudaStreamNonBlocking, 0));
    RSP_TRY(RSP_CUDA(cudaEventCreateWithFlags, &context->uploaded, cudaEventDisableTiming));
    RSP_TRY(rsp_gpu_describe(number, &context->settings.gpu));
    return rsp_gpu_check(context->settings.gpu.capability, NULL, NULL);
}

void rsp_gpu_context_close(rsp_gpu_context *context, rsp_failure *failure) {
    if (context->memory) rsp_keep(failure, RSP_CUDA(cudaFreeAsync, context->memory, context->stream));
    if (context->memory) rsp_keep(failure, RSP_CUDA(cudaStreamSynchronize, context->stream));
    if (context->uploaded) rsp_keep(failure, RSP_CUDA(cudaEventDestroy, context->uploaded));
    if (context->uploads) rsp_keep(failure, RSP_CUDA(cudaStreamDestroy, context->uploads));
    rsp_cudnn_close(&context->cudnn, context->stream, failure);
    free(context->checked.items);
}

/* The old memory goes only once the new is there: other plans still need it if this one does not fit. */
rsp_status rsp_gpu_context_reserve(rsp_gpu_context *context, int64_t bytes) {
    if (bytes <= context->memory_bytes) return RSP_OK;
    void *old = context->memory, *memory;
    rsp_status status = RSP_CUDA(cudaMallocAsync, &memory, (size_t)bytes, context->stream);
    if (status != RSP_OK)
        return RSP_FAIL(status, "the plan needs %" PRId64 " bytes on the GPU: %s", bytes, rsp_last_error());
    context->memory = memory, context->memory_bytes = bytes;
    return old ? RSP_CUDA(cudaFreeAsync, old, context->stream) : RSP_OK;
}

/* A copy from pageable memory has read it by the time it returns. For that it may wait for all that is on its
 * stream, so it gets one that has no kernels. */
rsp_status rsp_gpu_context_upload(const rsp_gpu_context *context, const void *data, int64_t bytes,
                                  int64_t room, char **on_gpu) {
    RSP_TRY(RSP_CUDA(cudaMallocAsync, (void **)on_gpu, (size_t)room, context->uploads));
    RSP_TRY(
        RSP_CUDA(cudaMemcpyAsync, *on_gpu, data, (size_t)bytes, cudaMemcpyHostToDevice, context->uploads));
    RSP_TRY(RSP_CUDA(cudaEventRecord, context->uploaded, context->uploads));
    return RSP_CUDA(cudaStreamWaitEvent, context->stream, context->uploaded, 0);
}

static void unload_pass(const rsp_gpu_context *context, rsp_loaded_pass *loaded, rsp_failure *failure) {
    if (loaded->tables) rsp_keep(failure, RSP_CUDA(cudaFreeAsync, loaded->tables, context->stream));
    rsp_gpu_pass_free(&loaded->pass);
    rsp_lowered_free(&loaded->lowered);
    *loaded = (rsp_loaded_pass){0};
}

static rsp_status load_pass(rsp_gpu_context *context, const rsp_call *call, rsp_backend backend,
                            rsp_loaded_pass *loaded) {
    const rsp_gpu *gpu = &context->settings.gpu;
    const rsp_gpu_kernel *kernel = rsp_kernel_for(gpu, call, context->settings.deterministic);
    rsp_tables *tables = &loaded->pass.tables;
    RSP_TRY(rsp_gpu_pass_create(call->pass, backend == RSP_BACKEND_CUDA ? kernel : NULL, &loaded->pass));
    if (backend == RSP_BACKEND_CUDNN) {
        RSP_TRY(rsp_lower_pass(call->plan, call->pass, call->scores.scale, gpu->capability, tables,
                               &loaded->lowered));
        RSP_TRY(rsp_cudnn_build(&context->cudnn, context->stream, gpu->capability, call->pass,
                                &loaded->lowered, &loaded->workspace_bytes));
    }
    if (tables->count == 0) return RSP_OK;
    return rsp_gpu_context_upload(context, tables->items, tables->count, tables->count, &loaded->tables);
}

rsp_status rsp_gpu_context_load(rsp_gpu_context *context, rsp_loaded *loaded, const rsp_call *call,
                                rsp_backend backend, const rsp_loaded_pass **pass) {
    const rsp_plan *plan = call->plan;
    bool is_ours = backend == RSP_BACKEND_CUDA;
    rsp_loaded_pass *own =
        &loaded->passes[rsp_is_backward(call)][is_ours ? rsp_variant_for(call) : RSP_VARIANTS];
    if (!loaded->transfers)
        RSP_TRY(RSP_NEW(loaded->transfers, rsp_max(plan->forward.transfers, plan->backward.transfers)));
    if (!own->is_loaded) {
        rsp_failure failure = {0};
        own->is_loaded = rsp_keep(&failure, load_pass(context, call, backend, own)) == RSP_OK;
        if (!own->is_loaded) unload_pass(context, own, &failure);
        RSP_TRY(rsp_recall(&failure));
    }
    *pass = own;
    return rsp_gpu_context_reserve(
        context, rsp_max(is_ours ? rsp_gpu_workspace_bytes(&own->pass, call) : own->workspace_bytes, 1));
}

void rsp_gpu_context_unload(const rsp_gpu_context *context, rsp_loaded *loaded, rsp_failure *failure) {
    for (int backward = 0; backward < 2; backward++)
        for (int i = 0; i <= RSP_VARIANTS; i++) unload_pass(context, &loaded->passes[backward][i], failure);
    free(loaded->transfers);
}

void rsp_gpu_context_run(const rsp_gpu_context *context, const rsp_loaded *loaded,
                         const rsp_loaded_pass *pass, rsp_group *group, const rsp_call *call,
                         rsp_failure *failure) {
    static const rsp_device idle = {{0}};
    rsp_cudnn_run run = {{&context->settings, call, .workspace = context->memory, context->stream, failure},
                         .cudnn = &context->cudnn};
    const rsp_device *device = &idle;
    if (failure->status == RSP_OK) {
        run.gpu.pass = &pass->pass, run.gpu.tables = pass->tables, run.lowered = &pass->lowered;
        device = pass->pass.kernel ? &rsp_gpu_device : &rsp_cudnn_device;
    } else {
        rsp_gpu_fill_with_nan(&run.gpu);
    }
    rsp_status status =
        rsp_execute(&(rsp_executor){device, &run, context->memory, group, loaded->transfers}, call);
    if (status != RSP_OK) failure->status = RSP_OK; /* a broken transport matters more */
    rsp_keep(failure, status);
}
