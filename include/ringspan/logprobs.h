/* Log-probs and entropy of a rank's own tokens, in fp32. Nothing here talks to another rank.
 * Logits exist for one chunk of tokens at a time, and only where there is a target. A result's bits depend on
 * no other token, and not on the number of threads. */
#ifndef RINGSPAN_LOGPROBS_H
#define RINGSPAN_LOGPROBS_H

#include <ringspan/base.h>

RSP_BEGIN_DECLARATIONS

#define RSP_NO_TARGET (-100)

/* A rank's threads and its chunk of logits. It serves any sizes, and keeps nothing between calls. */
typedef struct rsp_head rsp_head;

/* Start from RSP_HEAD_DEFAULTS. */
typedef struct rsp_head_options {
    size_t size;
    int threads;
    const char *isa;     /* as for attention */
    int64_t chunk_bytes; /* 0 for about 56 MiB */
} rsp_head_options;

#define RSP_HEAD_DEFAULTS \
    { sizeof(rsp_head_options), 1, NULL, 0 }

/* `options` may be NULL. */
RSP_API rsp_status rsp_head_create(const rsp_head_options *options, rsp_head **head);
RSP_API void rsp_head_destroy(rsp_head *head);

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

RSP_END_DECLARATIONS
#endif
