#include "cuda/transport/transport.h"

#include <time.h>

#include "base/clock.h"

enum { EXCHANGE }; /* in a transfer's state: the number of its exchange, from 1 */

rsp_status rsp_gpu_transport_queue(rsp_gpu_transport *transport, rsp_message message) {
    RSP_TRY(rsp_recall(&transport->failure));
    if (transport->queue.count == transport->queue.capacity)
        return RSP_FAIL(RSP_TRANSPORT, "an exchange has more than %" PRId64 " transfers",
                        transport->queue.capacity);
    transport->queue.items[transport->queue.count++] = message;
    return RSP_OK;
}

static int start(rsp_gpu_transport *transport, rsp_transfer *transfer, bool sending) {
    transfer->state[EXCHANGE].integer = transport->launched + 1;
    return (int)rsp_gpu_transport_queue(
        transport, (rsp_message){sending, transfer->peer, transfer->data, transfer->bytes});
}

static int start_send(void *context, rsp_transfer *transfer) { return start(context, transfer, true); }
static int start_receive(void *context, rsp_transfer *transfer) { return start(context, transfer, false); }

/* All that was computed so far comes first: it fills what is sent, and reads what will be received over. */
static rsp_status launch(rsp_gpu_transport *transport) {
    RSP_TRY(RSP_CUDA(cudaEventRecord, transport->ready, transport->compute));
    RSP_TRY(RSP_CUDA(cudaStreamWaitEvent, transport->stream, transport->ready, 0));
    transport->launched++;
    RSP_TRY(transport->ops->run_exchange(transport));
    return RSP_CUDA(cudaEventRecord, transport->done[transport->launched % RSP_EXCHANGE_EVENTS],
                    transport->stream);
}

static void launch_queue(void *context) {
    rsp_gpu_transport *transport = context;
    if (transport->queue.count > 0 && launch(transport) != RSP_OK)
        rsp_keep(&transport->failure, RSP_TRANSPORT);
    transport->queue.count = 0;
}

static int wait_for(void *context, rsp_transfer *transfer) {
    rsp_gpu_transport *transport = context;
    int64_t exchange = transfer->state[EXCHANGE].integer;
    if (transport->failure.status != RSP_OK || exchange <= transport->awaited)
        return (int)rsp_recall(&transport->failure);
    transport->awaited = exchange;
    return (int)RSP_CUDA(cudaStreamWaitEvent, transport->compute,
                         transport->done[exchange % RSP_EXCHANGE_EVENTS], 0);
}

static void abort_transport(void *context, const char *reason) {
    rsp_gpu_transport *transport = context;
    rsp_keep(&transport->failure, RSP_FAIL(RSP_TRANSPORT, "%s", reason));
    rsp_group_abort(transport->host_group, RSP_TRANSPORT);
}

rsp_status rsp_gpu_transport_open(rsp_gpu_transport *transport, const rsp_exchange_ops *ops, int rank,
                                  int degree) {
    static const rsp_transport for_gpu = {sizeof for_gpu, start_send,      start_receive, launch_queue,
                                          wait_for,       abort_transport, NULL};
    transport->ops = ops;
    RSP_TRY(rsp_group_create(&for_gpu, transport, rank, degree, &transport->group));
    transport->group->sets_error_text = true;
    RSP_TRY(RSP_RESERVE(transport->queue, 2 * (int64_t)degree + 2));
    /* At the highest priority, or a transfer's few blocks would queue behind all of attention's. */
    int lowest, highest;
    RSP_TRY(RSP_CUDA(cudaDeviceGetStreamPriorityRange, &lowest, &highest));
    RSP_TRY(RSP_CUDA(cudaStreamCreateWithPriority, &transport->stream, cudaStreamNonBlocking, highest));
    for (int i = 0; i < RSP_EXCHANGE_EVENTS; i++)
        RSP_TRY(RSP_CUDA(cudaEventCreateWithFlags, &transport->done[i], cudaEventDisableTiming));
    return RSP_CUDA(cudaEventCreateWithFlags, &transport->ready, cudaEventDisableTiming);
}

rsp_status rsp_gpu_transport_alone(rsp_gpu_transport *transport) {
    RSP_TRY(rsp_group_alone(&transport->group));
    transport->host_group = transport->group;
    return RSP_OK;
}

void rsp_gpu_transport_close(rsp_gpu_transport *transport, rsp_failure *failure) {
    /* A broken transport may have left transfers that no kernel waits for, and the buffers must outlast them.
     * One that broke before its first exchange has none, but its stream may be stuck until the caller aborts
     * NCCL. */
    if (transport->launched > 0) rsp_keep(failure, RSP_CUDA(cudaStreamSynchronize, transport->stream));
    if (transport->ops) transport->ops->close(transport, failure);
    for (int i = 0; i < RSP_EXCHANGE_EVENTS; i++)
        if (transport->done[i]) rsp_keep(failure, RSP_CUDA(cudaEventDestroy, transport->done[i]));
    if (transport->ready) rsp_keep(failure, RSP_CUDA(cudaEventDestroy, transport->ready));
    if (transport->stream) rsp_keep(failure, RSP_CUDA(cudaStreamDestroy, transport->stream));
    rsp_group_destroy(transport->group);
    free(transport->queue.items);
}

rsp_status rsp_gpu_transport_connect(rsp_gpu_transport *transport) {
    rsp_group *host_group = transport->host_group;
    rsp_transfer *next = host_group->transfers;
    const uint64_t word = 0;
    for (int peer = 0; peer < host_group->degree; peer++) {
        if (peer == host_group->rank) continue;
        RSP_TRY(rsp_start_receive(host_group, next++, peer, &host_group->words[peer], sizeof word));
        RSP_TRY(rsp_start_send(host_group, next++, peer, &word, sizeof word));
    }
    return rsp_wait(host_group, host_group->transfers, next - host_group->transfers);
}

rsp_status rsp_gpu_transport_pause(const rsp_gpu_transport *transport, double start) {
    if (transport->timeout > 0 && rsp_seconds() - start > transport->timeout)
        return RSP_FAIL(RSP_TRANSPORT,
                        "rank %d waited for more than the timeout of %g seconds: has another rank stopped, "
                        "or made other calls?",
                        transport->group->rank, transport->timeout);
    nanosleep(&(struct timespec){.tv_nsec = 10000}, NULL);
    return RSP_OK;
}

static rsp_status drain(rsp_gpu_transport *transport, cudaStream_t stream) {
    for (double start = rsp_seconds();;) {
        cudaError_t state = cudaStreamQuery(stream);
        if (transport->ops && transport->ops->watch) RSP_TRY(transport->ops->watch(transport));
        if (state != cudaErrorNotReady) return rsp_from_cuda(state, "work on the GPU");
        RSP_TRY(rsp_gpu_transport_pause(transport, start));
    }
}

rsp_status rsp_gpu_transport_drain(rsp_gpu_transport *transport, cudaStream_t stream) {
    RSP_TRY(rsp_recall(&transport->failure));
    return drain(transport, stream) == RSP_OK ? RSP_OK : rsp_group_abort(transport->group, RSP_TRANSPORT);
}
