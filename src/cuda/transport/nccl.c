/* Exchanges as groups of NCCL sends and receives. The ranks' agreements travel the same way, through a small
 * buffer on the card, so that the caller needs nothing but its communicator. */
#include "base/clock.h"
#include "base/integer.h"
#include "cuda/transport/link.h"

enum { BOUNCE_BYTES_A_RANK = 4096 }; /* twice an agreement's report */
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

static rsp_status ask(const connection *c, ncclResult_t *state) {
    RSP_TRY(
        from_nccl(ncclCommGetAsyncError(c->communicator, state), c->communicator, "ncclCommGetAsyncError"));
    return from_nccl(*state, c->communicator, "an earlier NCCL transfer");
}

static rsp_status watch(rsp_link *link) {
    ncclResult_t state;
    return ask(link->state, &state);
}

/* A non-blocking communicator has put its work on the stream only once it is no longer in progress. */
static rsp_status settle(rsp_link *link) {
    for (double start = rsp_seconds();;) {
        ncclResult_t state;
        RSP_TRY(ask(link->state, &state));
        if (state != ncclInProgress) return RSP_OK;
        RSP_TRY(rsp_link_pause(link, start));
    }
}

/* A group that was started is ended whatever happens, or the thread's later NCCL calls would join it. */
static rsp_status carry(rsp_link *link) {
    ncclComm_t communicator = ((connection *)link->state)->communicator;
    RSP_TRY(from_nccl(ncclGroupStart(), communicator, "ncclGroupStart"));
    rsp_status status = RSP_OK;
    for (const rsp_message *m = link->queue.items;
         m < link->queue.items + link->queue.count && status == RSP_OK; m++)
        status = m->sending ? from_nccl(ncclSend(m->data, (size_t)m->bytes, ncclUint8, m->peer, communicator,
                                                 link->stream),
                                        communicator, "ncclSend")
                            : from_nccl(ncclRecv(m->data, (size_t)m->bytes, ncclUint8, m->peer, communicator,
                                                 link->stream),
                                        communicator, "ncclRecv");
    ncclResult_t ended = ncclGroupEnd();
    RSP_TRY(status);
    RSP_TRY(from_nccl(ended, communicator, "ncclGroupEnd"));
    return settle(link);
}

/* A copy to or from pageable memory may wait for its stream, with no timeout, so that is drained first. */
static rsp_status bounce(rsp_link *link, void *to, const void *from, int64_t bytes) {
    RSP_TRY(rsp_link_drain(link, link->stream));
    RSP_TRY(RSP_CUDA(cudaMemcpyAsync, to, from, (size_t)bytes, cudaMemcpyDefault, link->stream));
    return rsp_link_drain(link, link->stream);
}

static rsp_status start_for_host(rsp_link *link, rsp_transfer *transfer, bool sending) {
    connection *c = link->state;
    if (link->queue.count == 0) c->bounce_used = 0;
    char *place = c->bounce + c->bounce_used;
    c->bounce_used += rsp_round_up(transfer->bytes, 16);
    if (c->bounce_used > (int64_t)link->group->degree * BOUNCE_BYTES_A_RANK)
        return RSP_FAIL(RSP_TRANSPORT, "a message of %" PRId64 " bytes between hosts is too long",
                        transfer->bytes);
    transfer->state[BOUNCED].pointer = sending ? NULL : place;
    if (sending) RSP_TRY(bounce(link, place, transfer->data, transfer->bytes));
    return rsp_link_queue(link, (rsp_message){sending, transfer->peer, place, transfer->bytes});
}

static int send_for_host(void *context, rsp_transfer *transfer) {
    return (int)start_for_host(context, transfer, true);
}
static int receive_for_host(void *context, rsp_transfer *transfer) {
    return (int)start_for_host(context, transfer, false);
}

/* Collectives wait for all that they have started before they start more: the first wait ends an exchange. */
static int wait_for_host(void *context, rsp_transfer *transfer) {
    rsp_link *link = context;
    rsp_status status = link->queue.count > 0 ? carry(link) : RSP_OK;
    link->queue.count = 0;
    if (status != RSP_OK) return (int)status;
    void *place = transfer->state[BOUNCED].pointer;
    return (int)(place ? bounce(link, transfer->data, place, transfer->bytes)
                       : rsp_link_drain(link, link->stream));
}

/* The communicator is the caller's to abort. The other ranks learn of it from NCCL, or at their timeout. */
static void abort_for_host(void *context, const char *reason) {
    rsp_keep(&((rsp_link *)context)->failure, RSP_FAIL(RSP_TRANSPORT, "%s", reason));
}

static void close_connection(rsp_link *link, rsp_failure *failure) {
    connection *c = link->state;
    if (c && c->bounce) rsp_keep(failure, RSP_CUDA(cudaFreeAsync, c->bounce, link->stream));
    rsp_group_destroy(link->hosts);
    free(c);
}

rsp_status rsp_card_of_nccl(ncclComm_t communicator, int *card) {
    return from_nccl(ncclCommCuDevice(communicator, card), communicator, "ncclCommCuDevice");
}

rsp_status rsp_link_by_nccl(rsp_link *link, ncclComm_t communicator) {
    static const rsp_carrier carrier = {carry, watch, close_connection};
    static const rsp_transport for_hosts = {
        sizeof for_hosts, send_for_host, receive_for_host, NULL, wait_for_host, abort_for_host, NULL};
    int rank, degree;
    RSP_TRY(from_nccl(ncclCommUserRank(communicator, &rank), communicator, "ncclCommUserRank"));
    RSP_TRY(from_nccl(ncclCommCount(communicator, &degree), communicator, "ncclCommCount"));
    RSP_TRY(rsp_link_open(link, &carrier, rank, degree));
    connection *c;
    RSP_TRY(RSP_NEW(c, 1));
    c->communicator = communicator, link->state = c;
    RSP_TRY(
        RSP_CUDA(cudaMallocAsync, (void **)&c->bounce, (size_t)degree * BOUNCE_BYTES_A_RANK, link->stream));
    RSP_TRY(rsp_group_create(&for_hosts, link, rank, degree, &link->hosts));
    link->hosts->sets_error_text = true;
    return RSP_OK;
}
