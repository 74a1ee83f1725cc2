/* The public calls on the head: each checks its arguments, and sweeps with a judge that only copies. */
#include "base/options.h"
#include "loss/head.h"

rsp_status rsp_head_create(const rsp_head_options *given, rsp_head **head) {
    *head = NULL;
    rsp_head_options options = RSP_HEAD_DEFAULTS;
    RSP_TRY(rsp_take_options(&options, given, "RSP_HEAD_DEFAULTS"));
    if (options.chunk_bytes < 0) return RSP_FAIL(RSP_INVALID, "chunk_bytes cannot be negative");
    rsp_cpu *cpu;
    RSP_TRY(rsp_cpu_create(options.threads, options.isa, &cpu));
    rsp_status status = RSP_NEW(*head, 1);
    if (status == RSP_OK)
        **head = (rsp_head){.cpu = cpu, .chunk_bytes = options.chunk_bytes};
    else
        rsp_cpu_destroy(cpu);
    return status;
}

void rsp_head_destroy(rsp_head *head) {
    if (!head) return;
    rsp_head_free(head);
    rsp_cpu_destroy(head->cpu);
    free(head);
}

static rsp_status check_targets(const rsp_predictions *p) {
    if (p->count > 0 && !p->targets) return RSP_FAIL(RSP_INVALID, "the targets are NULL");
    if (!p->rows && p->count != p->tokens && p->count > 0)
        return RSP_FAIL(RSP_INVALID, "%" PRId64 " targets for %" PRId64 " tokens; give one for each, or rows",
                        p->count, p->tokens);
    for (int64_t i = 0; i < p->count; i++) {
        if (p->targets[i] == RSP_NO_TARGET) continue;
        if (p->targets[i] < 0 || p->targets[i] >= p->vocabulary)
            return RSP_FAIL(RSP_INVALID,
                            "target %" PRId64 " is outside the vocabulary (%" PRId64
                            "); only -100 is skipped",
                            p->targets[i], p->vocabulary);
        if (p->rows && (p->rows[i] < 0 || p->rows[i] >= p->tokens))
            return RSP_FAIL(RSP_INVALID, "row %" PRId64 " is outside the %" PRId64 " tokens", p->rows[i],
                            p->tokens);
    }
    return RSP_OK;
}

static rsp_status take_predictions(const rsp_head *head, const rsp_predictions *given, rsp_predictions *p) {
    if (!head || !given) return RSP_FAIL(RSP_INVALID, "the head or the predictions are NULL");
    *p = (rsp_predictions)RSP_PREDICTIONS_DEFAULTS;
    RSP_TRY(rsp_take_options(p, given, "RSP_PREDICTIONS_DEFAULTS"));
    if (p->tokens < 0 || p->count < 0 || p->hidden < 0 || p->hidden > INT32_MAX || p->vocabulary < 1 ||
        p->vocabulary > INT32_MAX)
        return RSP_FAIL(
            RSP_INVALID,
            "no size may be negative, the vocabulary is 1 to 2^31 - 1, and the hidden size no more");
    if (p->logits ? p->states || p->weight : p->count > 0 && !(p->states && p->weight && p->hidden > 0))
        return RSP_FAIL(RSP_INVALID,
                        "give either the logits, or the states and the weight with their hidden size");
    if (!(p->temperature >= 1e-30 && p->temperature <= 1e30))
        return RSP_FAIL(RSP_INVALID, "the temperature is %g, but must be positive and finite",
                        p->temperature);
    return check_targets(p);
}

typedef struct results {
    float *logprobs, *entropy;
} results;

static rsp_score keep(void *context, int64_t index, rsp_score values) {
    const results *to = context;
    if (to->logprobs) to->logprobs[index] = values.logprob;
    if (to->entropy) to->entropy[index] = values.entropy;
    return (rsp_score){0};
}

rsp_status rsp_logprobs_forward(rsp_head *head, const rsp_predictions *predictions, float *logprobs,
                                float *entropy) {
    rsp_predictions p;
    results to = {logprobs, entropy};
    RSP_TRY(take_predictions(head, predictions, &p));
    for (int64_t i = 0; i < p.count; i++) keep(&to, i, (rsp_score){0});
    return rsp_head_sweep(head, &p, keep, &to, NULL);
}

typedef struct upstream {
    const float *d_logprobs, *d_entropy;
} upstream;

static rsp_score recall(void *context, int64_t index, rsp_score values) {
    (void)values;
    const upstream *from = context;
    return (rsp_score){from->d_logprobs ? from->d_logprobs[index] : 0,
                       from->d_entropy ? from->d_entropy[index] : 0};
}

rsp_status rsp_logprobs_backward(rsp_head *head, const rsp_predictions *predictions, const float *d_logprobs,
                                 const float *d_entropy, const rsp_head_gradients *gradients) {
    rsp_predictions p;
    RSP_TRY(take_predictions(head, predictions, &p));
    if (!gradients) return RSP_FAIL(RSP_INVALID, "the gradients are NULL");
    if (p.count > 0 && (p.logits ? gradients->states || gradients->weight : gradients->logits != NULL))
        return RSP_FAIL(RSP_INVALID, "a gradient is asked for that has no input among the predictions");
    return rsp_head_sweep(head, &p, recall, &(upstream){d_logprobs, d_entropy}, gradients);
}
