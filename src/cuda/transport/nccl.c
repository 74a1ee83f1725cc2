/* Exchanges as groups of NCCL sends and receives. Consistency checks travel the same way, through a small
 * buffer on the GPU, so that the caller needs nothing but its communicator. */
#include "base/clock.h"
#include "base/integer.h"
#include "cuda/transport/transport.h"

enum { BOUNCE_BYTES_PER_RANK = 4096 }; /* twice the report of a consistency check */
enum { BOUNCED }; /* in the state of a host's transfer: its place in the buffer, if it is received */

typedef struct connection {
    ncclComm_t communicator;
    char *bounce;
    int64_t bounce_used;
} connection;

static rsp_status from_nccl(ncclResult_t result, ncclComm_t communicator, const char *function) {
    if (result == ncclSuccess || result == ncclInProgress) return RSP_OK;
    return RSP_FAIL(RSP_TRANSPORT, "%s failed: %s. %s", function, ncclGetErrorString(result),
                    ncclGetLastError(communicator));
}

static rsp_status get_async_state(const connection *c, ncclResult_t *state) {
    RSP_TRY(
        from_nccl(ncclCommGetAsyncError(c->communicator, state), c->communicator, "ncclCommGetAsyncError"));
    return from_nccl(*state, c->communicator, "an earlier NCCL transfer");
}

static rsp_status watch(rsp_gpu_transport *transport) {
    ncclResult_t state;
    return get_async_state(transport->state, &state);
}

/* A non-blocking communicator has put its work on the stream only once it is no longer in progress. */
static rsp_status wait_until_queued(rsp_gpu_transport *transport) {
    for (double start = rsp_seconds();;) {
        ncclResult_t state;
        RSP_TRY(get_async_state(transport->state, &state));
        if (state != ncclInProgress) return RSP_OK;
        RSP_TRY(rsp_gpu_transport_pause(transport, start));
    }
}

/* A group that was started is ended whatever happens, or the thread's later NCCL calls would join it. */
static rsp_status run_exchange(rsp_gpu_transport *transport) {
    ncclComm_t communicator = ((connection *)transport->state)->communicator;
    RSP_TRY(from_nccl(ncclGroupStart(), communicator, "ncclGroupStart"));
    rsp_status status = RSP_OK;
    for (const rsp_message *m = transport->queue.items;
         m < transport->queue.items + transport->queue.count && status == RSP_OK; m++)
        status = m->sending ? from_nccl(ncclSend(m->data, (size_t)m->bytes, ncclUint8, m->peer, communicator,
                                                 transport->stream),
                                        communicator, "ncclSend")
                            : from_nccl(ncclRecv(m->data, (size_t)m->bytes, ncclUint8, m->peer, communicator,
                                                 transport->stream),
                                        communicator, "ncclRecv");
    ncclResult_t ended = ncclGroupEnd();
    RSP_TRY(status);
    RSP_TRY(from_nccl(ended, communicator, "ncclGroupEnd"));
    return wait_until_queued(transport);
}

/* A copy to or from pageable memory may wait for its stream, with no timeout, so that is drained first. */
static rsp_status bounce(rsp_gpu_transport *transport, void *to, const void *from, int64_t bytes) {
    RSP_TRY(rsp_gpu_transport_drain(transport, transport->stream));
    RSP_TRY(RSP_CUDA(cudaMemcpyAsync, to, from, (size_t)bytes, cudaMemcpyDefault, transport->stream));
    return rsp_gpu_transport_drain(transport, transport->stream);
}

static rsp_status start_for_host(rsp_gpu_transport *transport, rsp_transfer *transfer, bool sending) {
    connection *c = transport->state;
    if (transport->queue.count == 0) c->bounce_used = 0;
    char *place = c->bounce + c->bounce_used;
    c->bounce_used += rsp_round_up(transfer->bytes, 16);
    if (c->bounce_used > (int64_t)transport->group->degree * BOUNCE_BYTES_PER_RANK)
        return RSP_FAIL(RSP_TRANSPORT, "a message of %" PRId64 " bytes between hosts is too long",
                        transfer->bytes);
    transfer->state[BOUNCED].pointer = sending ? NULL : place;
    if (sending) RSP_TRY(bounce(transport, place, transfer->data, transfer->bytes));
    return rsp_gpu_transport_queue(transport, (rsp_message){sending, transfer->peer, place, transfer->bytes});
}

static int send_for_host(void *context, rsp_transfer *transfer) {
    return (int)start_for_host(context, transfer, true);
}
static int receive_for_host(void *context, rsp_transfer *transfer) {
    return (int)start_for_host(context, transfer, false);
}

/* Collectives wait for all that they have started before they start more: the first wait ends an exchange. */
static int wait_for_host(void *context, rsp_transfer *transfer) {
    rsp_gpu_transport *transport = context;
    rsp_status status = transport->queue.count > 0 ? run_exchange(transport) : RSP_OK;
    transport->queue.count = 0;
    if (status != RSP_OK) return (int)status;
    void *place = transfer->state[BOUNCED].pointer;
    return (int)(place ? bounce(transport, transfer->data, place, transfer->bytes)
                       : rsp_gpu_transport_drain(transport, transport->stream));
}

/* The communicator is the caller's to abort. The other ranks learn of it from NCCL, or at their timeout. */
static void abort_for_host(void *context, const char *reason) {
    rsp_keep(&((rsp_gpu_transport *)context)->failure, RSP_FAIL(RSP_TRANSPORT, "%s", reason));
}

static void close_connection(rsp_gpu_transport *transport, rsp_failure *failure) {
    connection *c = transport->state;
    if (c && c->bounce) rsp_keep(failure, RSP_CUDA(cudaFreeAsync, c->bounce, transport->stream));
    rsp_group_destroy(transport->host_group);
    free(c);
}

rsp_status rsp_gpu_of_nccl(ncclComm_t communicator, int *gpu) {
    return from_nccl(ncclCommCuDevice(communicator, gpu), communicator, "ncclCommCuDevice");
}

rsp_status rsp_gpu_transport_by_nccl(rsp_gpu_transport *transport, ncclComm_t communicator) {
    static const rsp_exchange_ops ops = {run_exchange, watch, close_connection};
    static const rsp_transport for_hosts = {
        sizeof for_hosts, send_for_host, receive_for_host, NULL, wait_for_host, abort_for_host, NULL};
    int rank, degree;
    RSP_TRY(from_nccl(ncclCommUserRank(communicator, &rank), communicator, "ncclCommUserRank"));
    RSP_TRY(from_nccl(ncclCommCount(communicator, &degree), communicator, "ncclCommCount"));
    RSP_TRY(rsp_gpu_transport_open(transport, &ops, rank, degree));
    connection *c;
    RSP_TRY(RSP_NEW(c, 1));
    c->communicator = communicator, transport->state = c;
    RSP_TRY(RSP_CUDA(cudaMallocAsync, (void **)&c->bounce, (size_t)degree * BOUNCE_BYTES_PER_RANK,
                     transport->stream));
    RSP_TRY(rsp_group_create(&for_hosts, transport, rank, degree, &transport->host_group));
    transport->host_group->sets_error_text = true;
    return RSP_OK;
}
