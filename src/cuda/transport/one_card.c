/* Exchanges between threads that share a card. The receiver copies on its own second stream. The threads only
 * pass each other addresses and events, in three rounds. */
#include "cuda/transport/link.h"

typedef struct note {
    void *data;
    int64_t bytes;
    cudaEvent_t event;
} note;

typedef struct mailbox {
    cudaEvent_t copied;
    note *notes; /* one for each message of the queue */
    rsp_transfer *transfers;
} mailbox;

/* Each message's sender, or else its receiver, gives the other side a note with `event`. */
static rsp_status pass_notes(rsp_link *link, bool from_senders, cudaEvent_t event) {
    mailbox *box = link->state;
    for (int64_t i = 0; i < link->queue.count; i++) {
        const rsp_message *m = &link->queue.items[i];
        box->notes[i] = (note){m->data, m->bytes, event};
        RSP_TRY(
            m->sending == from_senders
                ? rsp_start_send(link->hosts, &box->transfers[i], m->peer, &box->notes[i], sizeof(note))
                : rsp_start_receive(link->hosts, &box->transfers[i], m->peer, &box->notes[i], sizeof(note)));
    }
    return rsp_wait(link->hosts, box->transfers, link->queue.count);
}

static rsp_status copy(rsp_link *link, const rsp_message *to, const note *from) {
    if (from->bytes != to->bytes)
        return RSP_FAIL(RSP_TRANSPORT,
                        "ranks %d and %d are out of step: a message of %" PRId64 " bytes met one of %" PRId64,
                        link->hosts->rank, to->peer, to->bytes, from->bytes);
    RSP_TRY(RSP_CUDA(cudaStreamWaitEvent, link->stream, from->event, 0));
    return RSP_CUDA(cudaMemcpyAsync, to->data, from->data, (size_t)to->bytes, cudaMemcpyDeviceToDevice,
                    link->stream);
}

/* The last round tells a receiver that its event has been waited for, and may be recorded again. */
static rsp_status carry(rsp_link *link) {
    mailbox *box = link->state;
    const rsp_message *messages = link->queue.items;
    RSP_TRY(pass_notes(link, true, link->ready));
    for (int64_t i = 0; i < link->queue.count; i++)
        if (!messages[i].sending) RSP_TRY(copy(link, &messages[i], &box->notes[i]));
    RSP_TRY(RSP_CUDA(cudaEventRecord, box->copied, link->stream));
    RSP_TRY(pass_notes(link, false, box->copied));
    for (int64_t i = 0; i < link->queue.count; i++)
        if (messages[i].sending) RSP_TRY(RSP_CUDA(cudaStreamWaitEvent, link->stream, box->notes[i].event, 0));
    return pass_notes(link, true, NULL);
}

static void close_mailbox(rsp_link *link, rsp_failure *failure) {
    mailbox *box = link->state;
    if (!box) return;
    if (box->copied) rsp_keep(failure, RSP_CUDA(cudaEventDestroy, box->copied));
    free(box->notes);
    free(box->transfers);
    free(box);
}

rsp_status rsp_link_on_one_card(rsp_link *link, rsp_group *threads) {
    static const rsp_carrier carrier = {carry, NULL, close_mailbox};
    link->hosts = threads;
    RSP_TRY(rsp_link_open(link, &carrier, threads->rank, threads->degree));
    mailbox *box;
    RSP_TRY(RSP_NEW(box, 1));
    link->state = box;
    RSP_TRY(RSP_NEW(box->notes, link->queue.capacity));
    RSP_TRY(RSP_NEW(box->transfers, link->queue.capacity));
    return RSP_CUDA(cudaEventCreateWithFlags, &box->copied, cudaEventDisableTiming);
}
