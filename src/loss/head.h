/* One sweep over chunks of logits serves forward, backward, and both at once: a judge is told each target's
 * log-prob and entropy while its logits are at hand, and answers with their gradients. */
#ifndef RSP_LOSS_HEAD_H
#define RSP_LOSS_HEAD_H

#include <ringspan/logprobs.h>

#include "base/memory.h"
#include "kernel/kernel.h"

struct rsp_head {
    rsp_cpu *cpu;
    int64_t chunk_bytes;
    /* Both grow to the largest chunk so far. */
    RSP_LIST(float) room;
    RSP_LIST(int64_t) chosen;
};

/* Of one target: the two values, or the loss's gradients by them. */
typedef struct rsp_score {
    float logprob, entropy;
} rsp_score;

/* Called once for each target that is not skipped, on any of the threads. */
typedef rsp_score rsp_judge(void *context, int64_t index, rsp_score values);

/* Of a head with the default chunk. */
int64_t rsp_head_bytes(int64_t hidden, int64_t vocabulary, int64_t most_targets);

/* After it, a sweep over so many targets cannot fail. `hidden` is 0 for logits that are given. */
rsp_status rsp_head_reserve(rsp_head *head, int64_t hidden, int64_t vocabulary, int64_t most_targets);

/* Frees all but the threads. */
void rsp_head_free(rsp_head *head);

/* The predictions have been checked. Without `gradients`, the judge's answers are dropped. */
rsp_status rsp_head_sweep(rsp_head *head, const rsp_predictions *all, rsp_judge *judge, void *context,
                          const rsp_head_gradients *gradients);

#endif
