/* Log-probs and entropy of a rank's own tokens, in fp32. Nothing here talks to another rank.
 * Logits exist for one chunk of tokens at a time, and only where there is a target. A result's bits depend on
 * no other token, and not on the number of threads. */
#ifndef RINGSPAN_LOGPROBS_H
#define RINGSPAN_LOGPROBS_H

#include <ringspan/cpu.h>

RSP_BEGIN_DECLARATIONS

#define RSP_NO_TARGET (-100)

/* A rank's threads and its chunk of logits. It serves any sizes, and keeps nothing between calls. */
typedef struct rsp_head rsp_head;

/* Start from RSP_HEAD_DEFAULTS. */
typedef struct rsp_head_options {
    size_t size;
    int threads;
    const char *isa;     /* as for rsp_cpu_create */
    int64_t chunk_bytes; /* 0 for about 56 MiB */
    rsp_cpu *cpu;        /* if not NULL, threads to borrow in place of `threads` and `isa` */
} rsp_head_options;

#define RSP_HEAD_DEFAULTS \
    { sizeof(rsp_head_options), 1, NULL, 0, NULL }

/* `options` may be NULL. */
RSP_API rsp_status rsp_head_create(const rsp_head_options *options, rsp_head **head);
RSP_API void rsp_head_destroy(rsp_head *head);

/* The memory that a head with the default chunk takes for up to so many targets. */
RSP_API int64_t rsp_head_bytes(int64_t hidden, int64_t vocabulary, int64_t targets);

/* Allocates it now, so that no call with up to so many targets does. `hidden` is 0 for given logits. */
RSP_API rsp_status rsp_head_reserve(rsp_head *head, int64_t hidden, int64_t vocabulary, int64_t targets);

/* Which tokens predict what, and from which logits. Start from RSP_PREDICTIONS_DEFAULTS. */
typedef struct rsp_predictions {
    size_t size;
    int64_t tokens, vocabulary, hidden;
    const float *states, *weight; /* [tokens, hidden] and [vocabulary, hidden] */
    const float *logits;          /* or else [tokens, vocabulary], where -INFINITY rules an id out */
    double temperature;           /* divides the logits */
    /* Token rows[i] predicts targets[i], so a token may have several. Without `rows` it is token i. A target
     * of RSP_NO_TARGET is skipped: its results are 0, and neither its token nor its gradients are read. */
    int64_t count;
    const int64_t *rows, *targets;
} rsp_predictions;

#define RSP_PREDICTIONS_DEFAULTS \
    { sizeof(rsp_predictions), 0, 0, 0, NULL, NULL, NULL, 1, 0, NULL, NULL }

/* Both results are [count]. Either may be NULL. */
RSP_API rsp_status rsp_logprobs_forward(rsp_head *head, const rsp_predictions *predictions, float *logprobs,
                                        float *entropy);

/* Backward adds to those that are not NULL. The weight's is this rank's share: sum it over the ranks. */
typedef struct rsp_head_gradients {
    float *states, *weight, *logits;
} rsp_head_gradients;

/* Computes the logits again. `d_logprobs` or `d_entropy` may be NULL for zeros. */
RSP_API rsp_status rsp_logprobs_backward(rsp_head *head, const rsp_predictions *predictions,
                                         const float *d_logprobs, const float *d_entropy,
                                         const rsp_head_gradients *gradients);

/* The arrays of a loss, each [count] or NULL, and the callback that computes one pair from the other. */
typedef struct rsp_fused_loss {
    float *logprobs, *entropy;
    const float *d_logprobs, *d_entropy;
    /* Called when the log-probs and entropy of targets [start, end) are ready, to fill their gradients. */
    void (*callback)(void *context, int64_t start, int64_t end);
    void *context;
} rsp_fused_loss;

/* Forward and backward at once, for a loss whose gradient at a target needs no later target. It computes the
 * logits once in place of twice. */
RSP_API rsp_status rsp_logprobs_fused(rsp_head *head, const rsp_predictions *predictions,
                                      const rsp_fused_loss *loss, const rsp_head_gradients *gradients);

RSP_END_DECLARATIONS
#endif
