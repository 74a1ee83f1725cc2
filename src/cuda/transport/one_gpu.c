/* Exchanges between threads that share GPUs. The receiver copies on its own second stream. The threads only
 * pass each other addresses and events, in three rounds. */
#include "cuda/transport/transport.h"

typedef struct buffer_handle {
    void *data;
    int64_t bytes;
    cudaEvent_t event;
    int64_t gpu;
} buffer_handle;

typedef struct copier {
    int gpu;
    cudaEvent_t copied;
    buffer_handle *handles; /* one for each message of the queue */
    rsp_transfer *transfers;
} copier;

/* Each message's sender, or else its receiver, gives the other side its buffer and `event`. */
static rsp_status pass_handles(rsp_gpu_transport *transport, bool from_senders, cudaEvent_t event) {
    copier *state = transport->state;
    for (int64_t i = 0; i < transport->queue.count; i++) {
        const rsp_message *m = &transport->queue.items[i];
        state->handles[i] = (buffer_handle){m->data, m->bytes, event, state->gpu};
        RSP_TRY(m->sending == from_senders
                    ? rsp_start_send(transport->host_group, &state->transfers[i], m->peer, &state->handles[i],
                                     sizeof(buffer_handle))
                    : rsp_start_receive(transport->host_group, &state->transfers[i], m->peer,
                                        &state->handles[i], sizeof(buffer_handle)));
    }
    return rsp_wait(transport->host_group, state->transfers, transport->queue.count);
}

static rsp_status copy(rsp_gpu_transport *transport, const rsp_message *to, const buffer_handle *from) {
    if (from->bytes != to->bytes)
        return RSP_FAIL(RSP_TRANSPORT,
                        "ranks %d and %d are out of step: a message of %" PRId64 " bytes met one of %" PRId64,
                        transport->host_group->rank, to->peer, to->bytes, from->bytes);
    RSP_TRY(RSP_CUDA(cudaStreamWaitEvent, transport->stream, from->event, 0));
    return RSP_CUDA(cudaMemcpyPeerAsync, to->data, ((copier *)transport->state)->gpu, from->data,
                    (int)from->gpu, (size_t)to->bytes, transport->stream);
}

/* The last round tells a receiver that its event has been waited for, and may be recorded again. */
static rsp_status run_exchange(rsp_gpu_transport *transport) {
    copier *state = transport->state;
    const rsp_message *messages = transport->queue.items;
    RSP_TRY(pass_handles(transport, true, transport->ready));
    for (int64_t i = 0; i < transport->queue.count; i++)
        if (!messages[i].sending) RSP_TRY(copy(transport, &messages[i], &state->handles[i]));
    RSP_TRY(RSP_CUDA(cudaEventRecord, state->copied, transport->stream));
    RSP_TRY(pass_handles(transport, false, state->copied));
    for (int64_t i = 0; i < transport->queue.count; i++)
        if (messages[i].sending)
            RSP_TRY(RSP_CUDA(cudaStreamWaitEvent, transport->stream, state->handles[i].event, 0));
    return pass_handles(transport, true, NULL);
}

static void close_copier(rsp_gpu_transport *transport, rsp_failure *failure) {
    copier *state = transport->state;
    if (!state) return;
    if (state->copied) rsp_keep(failure, RSP_CUDA(cudaEventDestroy, state->copied));
    free(state->handles);
    free(state->transfers);
    free(state);
}

rsp_status rsp_gpu_transport_on_one_gpu(rsp_gpu_transport *transport, rsp_group *threads) {
    static const rsp_exchange_ops ops = {run_exchange, NULL, close_copier};
    transport->host_group = threads;
    RSP_TRY(rsp_gpu_transport_open(transport, &ops, threads->rank, threads->degree));
    copier *state;
    RSP_TRY(RSP_NEW(state, 1));
    transport->state = state;
    RSP_TRY(RSP_CUDA(cudaGetDevice, &state->gpu));
    RSP_TRY(RSP_NEW(state->handles, transport->queue.capacity));
    RSP_TRY(RSP_NEW(state->transfers, transport->queue.capacity));
    return RSP_CUDA(cudaEventCreateWithFlags, &state->copied, cudaEventDisableTiming);
}
