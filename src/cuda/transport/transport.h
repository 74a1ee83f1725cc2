/* The executor's transport for a GPU. Transfers wait in a queue until their exchange is launched, and then
 * run on a second stream. Events order the two streams, so the host waits for neither. */
#ifndef RSP_CUDA_TRANSPORT_TRANSPORT_H
#define RSP_CUDA_TRANSPORT_TRANSPORT_H

#include <ringspan/cuda.h>

#include "base/cuda_failure.h"
#include "base/memory.h"
#include "comm/group.h"

/* A pass has fewer exchanges under way than this. If an event were reused, its wait would only be longer. */
enum { RSP_EXCHANGE_EVENTS = 8 };

typedef struct rsp_message {
    bool sending;
    int peer;
    void *data;
    int64_t bytes;
} rsp_message;

typedef struct rsp_gpu_transport rsp_gpu_transport;

/* What moves an exchange: NCCL, or copies on one GPU. */
typedef struct rsp_exchange_ops {
    /* Puts all of the queue on the transport's stream. */
    rsp_status (*run_exchange)(rsp_gpu_transport *transport);
    /* Fails if something has gone wrong in the background. May be NULL. */
    rsp_status (*watch)(rsp_gpu_transport *transport);
    void (*close)(rsp_gpu_transport *transport, rsp_failure *failure);
} rsp_exchange_ops;

struct rsp_gpu_transport {
    rsp_group *group;      /* for the executor: its transfers are of the GPU's memory */
    rsp_group *host_group; /* for consistency checks: its transfers are of host memory */
    double timeout;
    const rsp_exchange_ops *ops;
    void *state; /* of `ops` */

    cudaStream_t compute, stream;
    cudaEvent_t ready; /* on `compute`: the latest exchange's buffers are packed, or free */
    cudaEvent_t done[RSP_EXCHANGE_EVENTS]; /* on `stream`, by the exchange's number */
    int64_t launched, awaited;             /* so many exchanges */
    RSP_LIST(rsp_message) queue;           /* which never grows */
    rsp_failure failure;                   /* after which the transport stays broken */
};

/* For all three, `transport` starts zeroed but for `compute` and `timeout`, and is to be closed also after a
 * failure. None talks to a peer. */
rsp_status rsp_gpu_transport_alone(rsp_gpu_transport *transport);
rsp_status rsp_gpu_transport_by_nccl(rsp_gpu_transport *transport, ncclComm_t communicator);
rsp_status rsp_gpu_transport_on_one_gpu(rsp_gpu_transport *transport, rsp_group *threads);
void rsp_gpu_transport_close(rsp_gpu_transport *transport, rsp_failure *failure);

/* The GPU that a communicator was made on. */
rsp_status rsp_gpu_of_nccl(ncclComm_t communicator, int *gpu);

/* Collective. NCCL connects two ranks at their first transfer, and the host waits for it: this makes that
 * now. */
rsp_status rsp_gpu_transport_connect(rsp_gpu_transport *transport);

/* Has the host wait for a stream, up to the timeout, while it watches for errors. */
rsp_status rsp_gpu_transport_drain(rsp_gpu_transport *transport, cudaStream_t stream);

/* For nccl.c and one_gpu.c. `open` sets up all but `host_group`. */
rsp_status rsp_gpu_transport_open(rsp_gpu_transport *transport, const rsp_exchange_ops *ops, int rank,
                                  int degree);
rsp_status rsp_gpu_transport_queue(rsp_gpu_transport *transport, rsp_message message);

/* For a loop that waits since `start`: sleeps a little, or fails once the time is up. */
rsp_status rsp_gpu_transport_pause(const rsp_gpu_transport *transport, double start);

#endif
