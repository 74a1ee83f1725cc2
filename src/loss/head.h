/* The language-model head, a chunk of logits at a time. One sweep serves forward, backward and both at once.
 */
#ifndef RSP_LOSS_HEAD_H
#define RSP_LOSS_HEAD_H

#include <ringspan/logprobs.h>

#include "base/memory.h"
#include "kernel/kernel.h"

/* A row of the chunk. */
typedef struct rsp_head_row {
    int64_t index; /* among the predictions */
    rsp_softmax softmax;
} rsp_head_row;

struct rsp_head {
    rsp_cpu *cpu, *own_cpu;
    int64_t chunk_bytes;
    /* Both grow to the largest chunk so far. */
    RSP_LIST(float) buffer;
    RSP_LIST(rsp_head_row) rows;
};

/* The predictions have been checked. Without `gradients` it is only the forward pass. */
rsp_status rsp_head_sweep(rsp_head *head, const rsp_predictions *all, const rsp_fused_loss *loss,
                          const rsp_head_gradients *gradients);

#endif
