/* Connects the ranks' GPUs, exchanges FSDP's units between them, and waits for all of them. */
#include "device/transfers.h"
#include "gpu/gpu.h"
#include "launch/launch.h"

static rsp_status from_nccl(ncclResult_t result, const char *function) {
    if (result == ncclSuccess) return RSP_OK;
    return RSP_FAIL(RSP_TRANSPORT, "%s failed: %s. %s", function, ncclGetErrorString(result),
                    ncclGetLastError(NULL));
}

#define NCCL(function, ...) from_nccl(function(__VA_ARGS__), #function)

/* Collective over all ranks, each of which joins its own part. If one fails, NCCL keeps the others waiting,
 * and only the monitor can end that. */
static rsp_status join(gpu_device *gpu, rsp_group *part, ncclComm_t *communicator) {
    rsp_group *all = gpu->queue.table.group;
    ncclUniqueId id = {0};
    if (rsp_group_degree(part) == 1) return RSP_OK;
    rsp_status status = nccl_load();
    RSP_TRY(rsp_group_agree(all, status == RSP_OK && is_root(part) ? NCCL(ncclGetUniqueId, &id) : status));
    RSP_TRY(rsp_broadcast(part, &id, sizeof id));
    gpu->is_connecting = true;
    status = NCCL(ncclCommInitRank, communicator, rsp_group_degree(part), id, rsp_group_rank(part));
    gpu->is_connecting = false;
    if (status != RSP_OK) monitor_report_failure(rsp_last_error());
    return rsp_group_agree(all, status);
}

rsp_status gpu_connect(gpu_device *gpu) {
    const device *d = &gpu->queue.table;
    cudaStream_t stream = gpu->queue.stream;
    rsp_cuda_options options = RSP_CUDA_DEFAULTS;
    options.backend = "cuda", options.timeout = gpu->settings->timeout;
    options.deterministic = gpu->settings->deterministic;
    if (device_reduces_by_transfers(gpu->settings)) {
        RSP_TRY(rsp_cuda_create_on_one_card(stream, d->group, &options, &gpu->copier));
        return rsp_group_agree(
            d->group, rsp_cuda_create_on_one_card(stream, d->replica_group, &options, &gpu->attention));
    }
    RSP_TRY(join(gpu, d->group, &gpu->all_ranks));
    RSP_TRY(join(gpu, d->replica_group, &gpu->replica));
    options.hosts = d->replica_group;
    return rsp_group_agree(d->group, rsp_cuda_create(stream, gpu->replica, &options, &gpu->attention));
}

/* In one group, since an abort waits for the GPU, which the other communicator's kernel may still hold. */
static void abort_both(const gpu_device *gpu) {
    ncclGroupStart();
    ncclCommAbort(gpu->all_ranks);
    if (gpu->replica) ncclCommAbort(gpu->replica);
    ncclGroupEnd();
}

void gpu_disconnect(gpu_device *gpu, bool is_broken) {
    const ncclComm_t communicators[] = {gpu->replica, gpu->all_ranks};
    if (gpu->all_ranks && is_broken) abort_both(gpu);
    if (gpu->queue.stream) cudaStreamSynchronize(gpu->queue.stream);
    rsp_cuda_destroy(gpu->attention);
    rsp_cuda_destroy(gpu->copier);
    for (int i = 0; i < 2; i++)
        if (communicators[i] && !is_broken) ncclCommDestroy(communicators[i]);
}

/* Exchanges */

static float *own_row(device *d, const exchange *e) {
    return matrix_at(e->whole, rsp_group_rank(d->group), 0);
}

/* It starts after all work so far, which fills what is sent, or still reads what will be written over. */
rsp_status gpu_start_exchange(device *d, const exchange *e) {
    gpu_device *gpu = gpu_of(d);
    size_t count = (size_t)e->own.width;
    ncclDataType_t type = e->own.type == RSP_F32 ? ncclFloat32 : ncclBfloat16;
    if (gpu->copier) return transfers_start(d, rsp_cuda_transfers(gpu->copier), e);
    queue_order(&gpu->queue, gpu->exchanges, gpu->queue.stream, gpu->ready);
    RSP_TRY(queue_failure(&gpu->queue));
    RSP_TRY(e->reduces ? NCCL(ncclReduceScatter, e->whole.data, own_row(d, e), count, type, ncclSum,
                              gpu->all_ranks, gpu->exchanges)
                       : NCCL(ncclAllGather, e->own.data, e->whole.data, count, type, gpu->all_ranks,
                              gpu->exchanges));
    return QUEUE(&gpu->queue, cudaEventRecord, gpu->exchanged[e->number], gpu->exchanges);
}

rsp_status gpu_finish_exchange(device *d, const exchange *e) {
    gpu_device *gpu = gpu_of(d);
    if (gpu->copier) return transfers_finish(d, rsp_cuda_transfers(gpu->copier), e);
    RSP_TRY(QUEUE(&gpu->queue, cudaStreamWaitEvent, gpu->queue.stream, gpu->exchanged[e->number], 0));
    if (e->reduces) d->add(d, e->own.data, own_row(d, e), e->own.width);
    return RSP_OK;
}

/* Waiting */

static rsp_status check_transfers(ncclComm_t communicator) {
    ncclResult_t state = ncclSuccess;
    if (communicator) RSP_TRY(NCCL(ncclCommGetAsyncError, communicator, &state));
    return from_nccl(state, "an earlier NCCL transfer");
}

/* The ranks meet again and again, since a GPU whose peer has failed would wait for it for ever. */
rsp_status gpu_finish(device *d) {
    const double seconds_between_meetings = 0.05;
    gpu_device *gpu = gpu_of(d);
    rsp_failure *failure = &gpu->queue.failure;
    int64_t mark = queue_mark(&gpu->queue);
    for (double busy = 1; busy > 0;) {
        busy = !queue_has_passed(&gpu->queue, mark, seconds_between_meetings);
        rsp_keep(failure, check_transfers(gpu->all_ranks));
        rsp_keep(failure, check_transfers(gpu->replica));
        if (failure->status != RSP_OK) return rsp_group_abort(d->group, queue_failure(&gpu->queue));
        RSP_TRY(rsp_all_reduce(d->group, &busy, 1));
    }
    return RSP_OK;
}
