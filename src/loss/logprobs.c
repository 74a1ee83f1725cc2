/* The public calls on the head: each checks its arguments, and then sweeps. */
#include "core/options.h"
#include "loss/head.h"

rsp_status rsp_head_create(const rsp_head_options *given, rsp_head **head) {
    *head = NULL;
    rsp_head_options options = RSP_HEAD_DEFAULTS;
    RSP_TRY(rsp_take_options(&options, given, "RSP_HEAD_DEFAULTS"));
    if (options.chunk_bytes < 0) return RSP_FAIL(RSP_INVALID, "chunk_bytes cannot be negative");
    rsp_cpu *own = NULL;
    if (!options.cpu) RSP_TRY(rsp_cpu_create(options.threads, options.isa, &own));
    rsp_status status = RSP_NEW(*head, 1);
    if (status == RSP_OK)
        **head =
            (rsp_head){.cpu = own ? own : options.cpu, .own_cpu = own, .chunk_bytes = options.chunk_bytes};
    else
        rsp_cpu_destroy(own);
    return status;
}

void rsp_head_destroy(rsp_head *head) {
    if (!head) return;
    free(head->buffer.items);
    free(head->rows.items);
    rsp_cpu_destroy(head->own_cpu);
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

/* Skipped targets keep these zeros. */
static void clear_results(const rsp_fused_loss *loss, int64_t count) {
    if (loss->logprobs) memset(loss->logprobs, 0, (size_t)count * sizeof(float));
    if (loss->entropy) memset(loss->entropy, 0, (size_t)count * sizeof(float));
}

rsp_status rsp_logprobs_forward(rsp_head *head, const rsp_predictions *predictions, float *logprobs,
                                float *entropy) {
    rsp_predictions p;
    const rsp_fused_loss results = {.logprobs = logprobs, .entropy = entropy};
    RSP_TRY(take_predictions(head, predictions, &p));
    clear_results(&results, p.count);
    return rsp_head_sweep(head, &p, &results, NULL);
}

rsp_status rsp_logprobs_fused(rsp_head *head, const rsp_predictions *predictions, const rsp_fused_loss *loss,
                              const rsp_head_gradients *gradients) {
    rsp_predictions p;
    RSP_TRY(take_predictions(head, predictions, &p));
    if (!loss || !gradients) return RSP_FAIL(RSP_INVALID, "the %s NULL", loss ? "gradients are" : "loss is");
    if (p.count > 0 && (p.logits ? gradients->states || gradients->weight : gradients->logits != NULL))
        return RSP_FAIL(RSP_INVALID, "a gradient is asked for that has no input among the predictions");
    clear_results(loss, p.count);
    return rsp_head_sweep(head, &p, loss, gradients);
}

rsp_status rsp_logprobs_backward(rsp_head *head, const rsp_predictions *predictions, const float *d_logprobs,
                                 const float *d_entropy, const rsp_head_gradients *gradients) {
    const rsp_fused_loss given = {.d_logprobs = d_logprobs, .d_entropy = d_entropy};
    return rsp_logprobs_fused(head, predictions, &given, gradients);
}
