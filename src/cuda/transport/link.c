#include "cuda/transport/link.h"

#include <time.h>

#include "base/clock.h"

enum { EXCHANGE }; /* in a transfer's state: the number of its exchange, from 1 */

rsp_status rsp_link_queue(rsp_link *link, rsp_message message) {
    RSP_TRY(rsp_recall(&link->failure));
    if (link->queue.count == link->queue.capacity)
        return RSP_FAIL(RSP_TRANSPORT, "an exchange has more than %" PRId64 " transfers",
                        link->queue.capacity);
    link->queue.items[link->queue.count++] = message;
    return RSP_OK;
}

static int start(rsp_link *link, rsp_transfer *transfer, bool sending) {
    transfer->state[EXCHANGE].integer = link->launched + 1;
    return (int)rsp_link_queue(link, (rsp_message){sending, transfer->peer, transfer->data, transfer->bytes});
}

static int start_send(void *context, rsp_transfer *transfer) { return start(context, transfer, true); }
static int start_receive(void *context, rsp_transfer *transfer) { return start(context, transfer, false); }

/* All that was computed so far comes first: it fills what is sent, and reads what will be received over. */
static rsp_status launch(rsp_link *link) {
    RSP_TRY(RSP_CUDA(cudaEventRecord, link->ready, link->compute));
    RSP_TRY(RSP_CUDA(cudaStreamWaitEvent, link->stream, link->ready, 0));
    link->launched++;
    RSP_TRY(link->carrier->carry(link));
    return RSP_CUDA(cudaEventRecord, link->done[link->launched % RSP_LINK_EVENTS], link->stream);
}

static void launch_queue(void *context) {
    rsp_link *link = context;
    if (link->queue.count > 0 && launch(link) != RSP_OK) rsp_keep(&link->failure, RSP_TRANSPORT);
    link->queue.count = 0;
}

static int wait_for(void *context, rsp_transfer *transfer) {
    rsp_link *link = context;
    int64_t exchange = transfer->state[EXCHANGE].integer;
    if (link->failure.status != RSP_OK || exchange <= link->awaited) return (int)rsp_recall(&link->failure);
    link->awaited = exchange;
    return (int)RSP_CUDA(cudaStreamWaitEvent, link->compute, link->done[exchange % RSP_LINK_EVENTS], 0);
}

static void abort_link(void *context, const char *reason) {
    rsp_link *link = context;
    rsp_keep(&link->failure, RSP_FAIL(RSP_TRANSPORT, "%s", reason));
    rsp_group_abort(link->hosts, RSP_TRANSPORT);
}

rsp_status rsp_link_open(rsp_link *link, const rsp_carrier *carrier, int rank, int degree) {
    static const rsp_transport transport = {sizeof transport, start_send, start_receive, launch_queue,
                                            wait_for,         abort_link, NULL};
    link->carrier = carrier;
    RSP_TRY(rsp_group_create(&transport, link, rank, degree, &link->group));
    link->group->sets_error_text = true;
    RSP_TRY(RSP_RESERVE(link->queue, 2 * (int64_t)degree + 2));
    /* At the highest priority, or a transfer's few blocks would queue behind all of attention's. */
    int lowest, highest;
    RSP_TRY(RSP_CUDA(cudaDeviceGetStreamPriorityRange, &lowest, &highest));
    RSP_TRY(RSP_CUDA(cudaStreamCreateWithPriority, &link->stream, cudaStreamNonBlocking, highest));
    for (int i = 0; i < RSP_LINK_EVENTS; i++)
        RSP_TRY(RSP_CUDA(cudaEventCreateWithFlags, &link->done[i], cudaEventDisableTiming));
    return RSP_CUDA(cudaEventCreateWithFlags, &link->ready, cudaEventDisableTiming);
}

rsp_status rsp_link_alone(rsp_link *link) {
    RSP_TRY(rsp_group_alone(&link->group));
    link->hosts = link->group;
    return RSP_OK;
}

void rsp_link_close(rsp_link *link, rsp_failure *failure) {
    /* A broken link may have left transfers that no kernel waits for, and the buffers must outlast them. One
     * that broke before its first exchange has none, but its stream may be stuck until the caller aborts
     * NCCL. */
    if (link->launched > 0) rsp_keep(failure, RSP_CUDA(cudaStreamSynchronize, link->stream));
    if (link->carrier) link->carrier->close(link, failure);
    for (int i = 0; i < RSP_LINK_EVENTS; i++)
        if (link->done[i]) rsp_keep(failure, RSP_CUDA(cudaEventDestroy, link->done[i]));
    if (link->ready) rsp_keep(failure, RSP_CUDA(cudaEventDestroy, link->ready));
    if (link->stream) rsp_keep(failure, RSP_CUDA(cudaStreamDestroy, link->stream));
    rsp_group_destroy(link->group);
    free(link->queue.items);
}

rsp_status rsp_link_connect(rsp_link *link) {
    rsp_group *hosts = link->hosts;
    rsp_transfer *next = hosts->transfers;
    const uint64_t word = 0;
    for (int peer = 0; peer < hosts->degree; peer++) {
        if (peer == hosts->rank) continue;
        RSP_TRY(rsp_start_receive(hosts, next++, peer, &hosts->words[peer], sizeof word));
        RSP_TRY(rsp_start_send(hosts, next++, peer, &word, sizeof word));
    }
    return rsp_wait(hosts, hosts->transfers, next - hosts->transfers);
}

rsp_status rsp_link_pause(const rsp_link *link, double start) {
    if (link->timeout > 0 && rsp_seconds() - start > link->timeout)
        return RSP_FAIL(RSP_TRANSPORT,
                        "rank %d waited for more than the timeout of %g seconds: has another rank stopped, "
                        "or made other calls?",
                        link->group->rank, link->timeout);
    nanosleep(&(struct timespec){.tv_nsec = 10000}, NULL);
    return RSP_OK;
}

static rsp_status drain(rsp_link *link, cudaStream_t stream) {
    for (double start = rsp_seconds();;) {
        cudaError_t state = cudaStreamQuery(stream);
        if (link->carrier && link->carrier->watch) RSP_TRY(link->carrier->watch(link));
        if (state != cudaErrorNotReady) return rsp_from_cuda(state, "work on the card");
        RSP_TRY(rsp_link_pause(link, start));
    }
}

rsp_status rsp_link_drain(rsp_link *link, cudaStream_t stream) {
    RSP_TRY(rsp_recall(&link->failure));
    return drain(link, stream) == RSP_OK ? RSP_OK : rsp_group_abort(link->group, RSP_TRANSPORT);
}
