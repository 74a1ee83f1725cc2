/* The output head and the cross-entropy loss on a rank's own tokens, forward and backward in one sweep.
 * Logits exist for one chunk of tokens at a time, and only for tokens that have a target. */
#ifndef RSP_LOSS_HEAD_H
#define RSP_LOSS_HEAD_H

#include "kernel/kernel.h"

/* Adds weight times -log p(target) to the loss. A token may have no term, or several. */
typedef struct rsp_term {
    int64_t token, target;
    double weight;
} rsp_term;

typedef struct rsp_head {
    int64_t hidden, vocabulary, chunk;
    float *logits, *states; /* of a chunk */
    double *losses;
} rsp_head;

int64_t rsp_head_bytes(int64_t hidden, int64_t vocabulary, int64_t most_terms);

/* `head` is to be freed after a failure too. */
rsp_status rsp_head_init(rsp_head *head, int64_t hidden, int64_t vocabulary, int64_t most_terms);
void rsp_head_free(rsp_head *head);

/* Returns the terms' sum, and adds its gradients to d_states [tokens, hidden] and d_weight [vocabulary,
 * hidden]. */
double rsp_head_loss(const rsp_head *head, rsp_cpu *cpu, const rsp_term *terms, int64_t count,
                     const float *states, const float *weight, float *d_states, float *d_weight);

#endif
