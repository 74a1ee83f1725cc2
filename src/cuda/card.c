#include "cuda/card.h"

rsp_status rsp_card_open(rsp_card *card, int number, cudaStream_t stream) {
    int streams_gpu;
    RSP_TRY(RSP_CUDA(cudaStreamGetDevice, stream, &streams_gpu));
    if (streams_gpu != number)
        return RSP_FAIL(RSP_INVALID, "the stream is on GPU %d, but the rank is on GPU %d", streams_gpu,
                        number);
    card->stream = stream;
    RSP_TRY(rsp_gpu_describe(number, &card->settings.gpu));
    return rsp_gpu_check(card->settings.gpu.capability, NULL, NULL);
}

void rsp_card_close(rsp_card *card, rsp_failure *failure) {
    if (card->memory) rsp_keep(failure, RSP_CUDA(cudaFreeAsync, card->memory, card->stream));
    if (card->memory) rsp_keep(failure, RSP_CUDA(cudaStreamSynchronize, card->stream));
    rsp_cudnn_close(&card->cudnn, card->stream, failure);
    free(card->checked.items);
}

/* The old memory goes only once the new is there: other plans still need it if this one does not fit. */
static rsp_status reserve(rsp_card *card, int64_t bytes) {
    if (bytes <= card->memory_bytes) return RSP_OK;
    void *old = card->memory, *memory;
    rsp_status status = RSP_CUDA(cudaMallocAsync, &memory, (size_t)bytes, card->stream);
    if (status != RSP_OK)
        return RSP_FAIL(status, "the plan needs %" PRId64 " bytes on the GPU: %s", bytes, rsp_last_error());
    card->memory = memory, card->memory_bytes = bytes;
    return old ? RSP_CUDA(cudaFreeAsync, old, card->stream) : RSP_OK;
}

static void unload_pass(const rsp_card *card, rsp_loaded_pass *loaded, rsp_failure *failure) {
    if (loaded->tables) rsp_keep(failure, RSP_CUDA(cudaFreeAsync, loaded->tables, card->stream));
    rsp_gpu_pass_free(&loaded->pass);
    rsp_lowered_free(&loaded->lowered);
    *loaded = (rsp_loaded_pass){0};
}

static rsp_status load_pass(rsp_card *card, const rsp_call *call, rsp_backend backend,
                            rsp_loaded_pass *loaded) {
    const rsp_gpu *gpu = &card->settings.gpu;
    const rsp_gpu_kernel *kernel = rsp_kernel_for(gpu, call, card->settings.deterministic);
    rsp_tables *tables = &loaded->pass.tables;
    RSP_TRY(rsp_gpu_pass_create(call->pass, backend == RSP_BACKEND_CUDA ? kernel : NULL, &loaded->pass));
    if (backend == RSP_BACKEND_CUDNN) {
        RSP_TRY(rsp_lower_pass(call->plan, call->pass, call->scores.scale, gpu->capability, tables,
                               &loaded->lowered));
        RSP_TRY(rsp_cudnn_build(&card->cudnn, card->stream, gpu->capability, call->pass, &loaded->lowered,
                                &loaded->workspace_bytes));
    }
    if (tables->count == 0) return RSP_OK;
    /* A copy from pageable memory has read it by the time it returns. */
    RSP_TRY(RSP_CUDA(cudaMallocAsync, (void **)&loaded->tables, (size_t)tables->count, card->stream));
    return RSP_CUDA(cudaMemcpyAsync, loaded->tables, tables->items, (size_t)tables->count,
                    cudaMemcpyHostToDevice, card->stream);
}

rsp_status rsp_card_load(rsp_card *card, rsp_loaded *loaded, const rsp_call *call, rsp_backend backend,
                         const rsp_loaded_pass **pass) {
    const rsp_plan *plan = call->plan;
    bool is_ours = backend == RSP_BACKEND_CUDA;
    rsp_loaded_pass *own =
        &loaded->passes[rsp_is_backward(call)][is_ours ? rsp_variant_for(call) : RSP_VARIANTS];
    if (!loaded->transfers)
        RSP_TRY(RSP_NEW(loaded->transfers, rsp_max(plan->forward.transfers, plan->backward.transfers)));
    if (!own->is_loaded) {
        rsp_failure failure = {0};
        own->is_loaded = rsp_keep(&failure, load_pass(card, call, backend, own)) == RSP_OK;
        if (!own->is_loaded) unload_pass(card, own, &failure);
        RSP_TRY(rsp_recall(&failure));
    }
    *pass = own;
    return reserve(card,
                   rsp_max(is_ours ? rsp_gpu_workspace_bytes(&own->pass, call) : own->workspace_bytes, 1));
}

void rsp_card_unload(const rsp_card *card, rsp_loaded *loaded, rsp_failure *failure) {
    for (int backward = 0; backward < 2; backward++)
        for (int i = 0; i <= RSP_VARIANTS; i++) unload_pass(card, &loaded->passes[backward][i], failure);
    free(loaded->transfers);
}

void rsp_card_run(const rsp_card *card, const rsp_loaded *loaded, const rsp_loaded_pass *pass,
                  rsp_group *group, const rsp_call *call, rsp_failure *failure) {
    static const rsp_device idle = {{0}};
    rsp_cudnn_run run = {{&card->settings, call, .workspace = card->memory, card->stream, failure},
                         .cudnn = &card->cudnn};
    const rsp_device *device = &idle;
    if (failure->status == RSP_OK) {
        run.gpu.pass = &pass->pass, run.gpu.tables = pass->tables, run.lowered = &pass->lowered;
        device = pass->pass.kernel ? &rsp_gpu_device : &rsp_cudnn_device;
    } else {
        rsp_gpu_spoil(&run.gpu);
    }
    rsp_status status =
        rsp_execute(&(rsp_executor){device, &run, card->memory, group, loaded->transfers}, call);
    if (status != RSP_OK) failure->status = RSP_OK; /* a broken link matters more */
    rsp_keep(failure, status);
}
