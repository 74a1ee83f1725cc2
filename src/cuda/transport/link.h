/* The executor's transport for a card. Transfers wait in a queue until their exchange is launched, and then
 * run on a second stream. Events order the two streams, so the host waits for neither. */
#ifndef RSP_CUDA_TRANSPORT_LINK_H
#define RSP_CUDA_TRANSPORT_LINK_H

#include <ringspan/cuda.h>

#include "base/memory.h"
#include "comm/group.h"
#include "cuda/failure.h"

/* More than a pass has exchanges under way. One that has lost its event waits for a later one. */
enum { RSP_LINK_EVENTS = 8 };

typedef struct rsp_message {
    bool sending;
    int peer;
    void *data;
    int64_t bytes;
} rsp_message;

typedef struct rsp_link rsp_link;

/* What moves an exchange: NCCL, or copies on one card. */
typedef struct rsp_carrier {
    /* Puts all of the queue on the link's stream. */
    rsp_status (*carry)(rsp_link *link);
    /* Fails if something has gone wrong in the background. May be NULL. */
    rsp_status (*watch)(rsp_link *link);
    void (*close)(rsp_link *link, rsp_failure *failure);
} rsp_carrier;

struct rsp_link {
    rsp_group *group; /* for the executor: its transfers are of the card's memory */
    rsp_group *hosts; /* for the ranks' agreements: its transfers are of the host's */
    double timeout;
    const rsp_carrier *carrier;
    void *state; /* the carrier's */

    cudaStream_t compute, stream;
    cudaEvent_t ready;                 /* on `compute`: the latest exchange's buffers are packed, or free */
    cudaEvent_t done[RSP_LINK_EVENTS]; /* on `stream`, by the exchange's number */
    int64_t launched, awaited;         /* so many exchanges */
    RSP_LIST(rsp_message) queue;       /* which never grows */
    rsp_failure failure;               /* after which the link stays broken */
};

/* For all three, `link` starts zeroed but for `compute` and `timeout`, and is to be closed also after a
 * failure. None talks to a peer. */
rsp_status rsp_link_alone(rsp_link *link);
rsp_status rsp_link_by_nccl(rsp_link *link, ncclComm_t communicator);
rsp_status rsp_link_on_one_card(rsp_link *link, rsp_group *threads);
void rsp_link_close(rsp_link *link, rsp_failure *failure);

/* The card that a communicator was made on. */
rsp_status rsp_card_of_nccl(ncclComm_t communicator, int *card);

/* Collective. NCCL connects two ranks at their first transfer, and the host waits for it: this makes that
 * now. */
rsp_status rsp_link_connect(rsp_link *link);

/* Has the host wait for a stream, up to the timeout, while it watches the carrier. */
rsp_status rsp_link_drain(rsp_link *link, cudaStream_t stream);

/* For the carriers: all but `hosts`. */
rsp_status rsp_link_open(rsp_link *link, const rsp_carrier *carrier, int rank, int degree);
rsp_status rsp_link_queue(rsp_link *link, rsp_message message);

/* For a loop that waits since `start`: sleeps a little, or fails once the time is up. */
rsp_status rsp_link_pause(const rsp_link *link, double start);

#endif
