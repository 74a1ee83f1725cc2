/* Opens and closes a GPU's device, and implements its operations on memory and those that are the library's.
 */
#include "gpu/gpu.h"

#include "base/memory.h"
#include "device/devices.h"
#include "gpu/kernels.h"
#include "os/bytes.h"
#include "os/message.h"

/* Memory */

/* A lack of memory leaves the GPU usable, so the run can still be saved. */
static rsp_status allocate(device *d, int64_t bytes, void **memory) {
    rsp_status status = RSP_CUDA(cudaMallocAsync, memory, (size_t)rsp_max(bytes, 1), queue_of(d)->stream);
    if (status == RSP_OK) return RSP_OK;
    *memory = NULL;
    return RSP_FAIL(status, "could not allocate %s on the GPU of rank %d (%s); does another process use it?",
                    SHOW_BYTES(bytes), rsp_group_rank(d->group), rsp_last_error());
}

static void release(device *d, void *memory) {
    if (memory) cudaFreeAsync(memory, queue_of(d)->stream);
}

static void clear(device *d, void *memory, int64_t bytes) {
    QUEUE(queue_of(d), cudaMemsetAsync, memory, 0, (size_t)bytes, queue_of(d)->stream);
}

static rsp_status read_bytes(device *d, void *to_host, const void *from, int64_t bytes) {
    gpu_queue *q = queue_of(d);
    QUEUE(q, cudaMemcpyAsync, to_host, from, (size_t)bytes, cudaMemcpyDeviceToHost, q->stream);
    return QUEUE(q, cudaStreamSynchronize, q->stream);
}

static rsp_status allocate_on_host(device *d, int64_t bytes, void **memory) {
    if (RSP_CUDA(cudaMallocHost, memory, (size_t)bytes) != RSP_OK)
        return RSP_FAIL(RSP_NO_MEMORY, "could not pin %s of the host's memory for activations (%s)",
                        SHOW_BYTES(bytes), rsp_last_error());
    gpu_of(d)->on_host = *memory;
    return RSP_OK;
}

static void start_copy(device *d, void *to, const void *from, int64_t bytes) {
    gpu_device *gpu = gpu_of(d);
    queue_order(&gpu->queue, gpu->copies, gpu->queue.stream, gpu->ready);
    QUEUE(&gpu->queue, cudaMemcpyAsync, to, from, (size_t)bytes, cudaMemcpyDefault, gpu->copies);
}

static void wait_for_copies(device *d) {
    gpu_device *gpu = gpu_of(d);
    queue_order(&gpu->queue, gpu->queue.stream, gpu->copies, gpu->ready);
}

/* A row */

static rsp_status reserve_attention(device *d, int64_t bytes) {
    return rsp_cuda_reserve(gpu_of(d)->attention, bytes);
}

static rsp_status start_row(device *d, const rsp_plan *const plans[DEVICE_PLANS], const rsp_scores *scores,
                            const rsp_terms *terms) {
    gpu_device *gpu = gpu_of(d);
    for (int i = 0; i < DEVICE_PLANS; i++)
        if (plans[i]) RSP_TRY(rsp_cuda_prepare(gpu->attention, plans[i], scores, &gpu->plans[i]));
    return rsp_cuda_terms_prepare(gpu->attention, terms, &gpu->terms);
}

/* The error text may be that of a failure which is being passed on. */
static void end_row(device *d) {
    gpu_device *gpu = gpu_of(d);
    const char *error = FORMAT(RSP_ERROR_BYTES, "%s", rsp_last_error());
    for (int i = 0; i < DEVICE_PLANS; i++)
        rsp_keep(&gpu->queue.failure, rsp_cuda_plan_destroy(gpu->plans[i])), gpu->plans[i] = NULL;
    rsp_keep(&gpu->queue.failure, rsp_cuda_terms_destroy(gpu->terms)), gpu->terms = NULL;
    rsp_set_error("%s", error);
}

/* Its marks show the monitor that the GPU has work, and is getting on. */
static rsp_status attend(device *d, int plan, const rsp_scores *scores, const attention_tensors *t,
                         bool backward) {
    gpu_device *gpu = gpu_of(d);
    rsp_cuda_plan *on_gpu = gpu->plans[plan];
    queue_mark(&gpu->queue);
    RSP_TRY(queue_failure(&gpu->queue));
    RSP_TRY(backward
                ? rsp_cuda_backward_with(on_gpu, scores, &t->qkv, &t->outputs, &t->gradients, NULL)
                : rsp_cuda_forward_with(on_gpu, scores, &t->qkv, t->outputs.out, (float *)t->outputs.lse));
    queue_mark(&gpu->queue);
    return RSP_OK;
}

static void loss_gradients(device *d, const rsp_objective *objective, const rsp_loss_inputs *inputs,
                           rsp_range terms, float *d_logprobs, float *d_entropy) {
    rsp_keep(&queue_of(d)->failure, rsp_cuda_loss_gradients(gpu_of(d)->terms, objective, inputs, terms.start,
                                                            terms.end, d_logprobs, d_entropy));
}

static rsp_status loss(device *d, const rsp_objective *objective, const rsp_loss_inputs *inputs,
                       float *d_logprobs, float *d_entropy, rsp_metrics *sums) {
    return rsp_cuda_loss(gpu_of(d)->terms, objective, inputs, d_logprobs, d_entropy, sums);
}

/* Opening */

/* What fails here matters no more, and must not replace the error that ended the run. */
static void close_gpu(device *d) {
    gpu_device *gpu = gpu_of(d);
    gpu_queue *q = &gpu->queue;
    const char *error = FORMAT(RSP_ERROR_BYTES, "%s", rsp_last_error());
    bool is_broken = q->failure.status != RSP_OK || rsp_group_is_aborted(d->group);
    if (is_broken) monitor_report_failure(error);
    release(d, gpu->chunk), release(d, q->scratch);
    gpu_disconnect(gpu, is_broken);
    const cudaStream_t streams[] = {gpu->copies, gpu->exchanges, q->stream};
    for (int64_t i = 0; i < RSP_COUNT(streams); i++)
        if (streams[i]) cudaStreamSynchronize(streams[i]), cudaStreamDestroy(streams[i]);
    for (int i = 0; i < DEVICE_EXCHANGES; i++)
        if (gpu->exchanged[i]) cudaEventDestroy(gpu->exchanged[i]);
    if (gpu->ready) cudaEventDestroy(gpu->ready);
    if (gpu->cublas) cublasLtDestroy(gpu->cublas);
    if (gpu->on_host) cudaFreeHost(gpu->on_host);
    if (q->staging) cudaFreeHost(q->staging);
    watchdog_stop(&gpu->monitor);
    free(gpu);
    rsp_set_error("%s", error);
}

static const device OPERATIONS = {
    .type = RSP_BF16,
    .allocate = allocate,
    .release = release,
    .clear = clear,
    .write = queue_write,
    .read = read_bytes,
    .finish = gpu_finish,
    .close = close_gpu,
    .allocate_on_host = allocate_on_host,
    .start_copy = start_copy,
    .wait_for_copies = wait_for_copies,
    .start_exchange = gpu_start_exchange,
    .finish_exchange = gpu_finish_exchange,
    .reserve_attention = reserve_attention,
    .reserve_head = gpu_reserve_head,
    .start_row = start_row,
    .end_row = end_row,
    .attend = attend,
    .head = gpu_head,
    .loss_gradients = loss_gradients,
    .loss = loss,
    .fill_missing = gpu_fill_missing,
    .rate_terms = gpu_rate_terms,
    .gemm = gpu_gemm,
    .copy = gpu_copy,
    .add = gpu_add,
    .add_column_sums = gpu_add_column_sums,
    .take_rows = gpu_take_rows,
    .add_rows = gpu_add_rows,
    .norm_forward = gpu_norm_forward,
    .norm_backward = gpu_norm_backward,
    .fill_angles = gpu_fill_angles,
    .rotate_forward = gpu_rotate_forward,
    .rotate_backward = gpu_rotate_backward,
    .activate_forward = gpu_activate_forward,
    .activate_backward = gpu_activate_backward,
    .drop = gpu_drop,
    .sum_squares = gpu_sum_squares,
    .adamw = gpu_adamw,
};

/* FSDP's exchanges have the highest priority, or their few blocks would queue behind a GEMM's. */
static rsp_status set_up(gpu_device *gpu) {
    gpu_queue *q = &gpu->queue;
    const gpu_placement *gpus = &gpu->settings->gpus;
    const rsp_group *group = q->table.group;
    int lowest, highest;
    RSP_TRY(monitor_start(gpu));
    RSP_TRY(
        RSP_CUDA(cudaSetDevice, gpus->first + rsp_group_rank(group) * gpus->count / rsp_group_degree(group)));
    RSP_TRY(RSP_CUDA(cudaDeviceGetStreamPriorityRange, &lowest, &highest));
    RSP_TRY(RSP_CUDA(cudaStreamCreate, &q->stream));
    RSP_TRY(RSP_CUDA(cudaStreamCreateWithPriority, &gpu->copies, cudaStreamNonBlocking, lowest));
    RSP_TRY(RSP_CUDA(cudaStreamCreateWithPriority, &gpu->exchanges, cudaStreamNonBlocking, highest));
    RSP_TRY(RSP_CUDA(cudaEventCreateWithFlags, &gpu->ready, cudaEventDisableTiming));
    for (int i = 0; i < DEVICE_EXCHANGES; i++)
        RSP_TRY(RSP_CUDA(cudaEventCreateWithFlags, &gpu->exchanged[i], cudaEventDisableTiming));
    RSP_TRY(RSP_CUDA(cudaMallocHost, (void **)&q->staging, GPU_STAGING_BYTES));
    RSP_TRY(allocate(&q->table, GPU_SCRATCH_BYTES, (void **)&q->scratch));
    return gpu_start_cublas(gpu);
}

rsp_status gpu_open(const device_settings *settings, rsp_group *group, rsp_group *replica_group, device **d) {
    gpu_device *gpu;
    rsp_status status = RSP_NEW(gpu, 1);
    *d = (device *)gpu;
    if (!gpu) return rsp_group_agree(group, status);
    **d = OPERATIONS, (*d)->group = group, (*d)->replica_group = replica_group;
    gpu->settings = settings;
    RSP_TRY(rsp_group_agree(group, set_up(gpu)));
    return gpu_connect(gpu);
}
