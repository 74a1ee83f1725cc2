#include "train/row_loss.h"

#include <math.h>

rsp_status row_loss_prepare(row_loss *loss, const rsp_terms *own, const row *whole,
                            const row_content *content) {
    const rsp_terms_summary *terms = rsp_terms_summarize(own);
    float **by_term[] = {&loss->logprobs,           &loss->entropy,
                         &loss->d_logprobs,         &loss->d_entropy,
                         &loss->others[OLD_POLICY], &loss->others[REF_POLICY]};
    RSP_TRY(RSP_RESERVE(loss->memory, RSP_COUNT(by_term) * terms->count + terms->samples));
    for (int64_t i = 0; i < RSP_COUNT(by_term); i++) *by_term[i] = loss->memory.items + i * terms->count;
    loss->advantages = loss->memory.items + RSP_COUNT(by_term) * terms->count;
    loss->terms = own, loss->pieces = whole->pieces;
    loss->inputs = (rsp_loss_inputs){loss->logprobs,           loss->entropy, loss->others[OLD_POLICY],
                                     loss->others[REF_POLICY], NULL,          NULL};
    for (int64_t i = 0; i < terms->samples; i++) loss->advantages[i] = whole->pieces[i].record.advantage;
    for (int64_t i = 0; i < terms->count; i++)
        for (policy p = 0; p < POLICIES; p++)
            if (whole->pieces[terms->sample_of[i]].record.has_logprobs[p])
                loss->others[p][i] = content->logprobs[p].items[terms->entry_of[i]];
    return RSP_OK;
}

void row_loss_free(row_loss *loss) { free(loss->memory.items); }

/* A policy that the record lacks is taken to be this one. A log-prob that is not finite shows in the loss. */
static void fill_missing_policies(const row_loss *loss, int64_t start, int64_t end) {
    const int64_t *sample_of = rsp_terms_summarize(loss->terms)->sample_of;
    for (int64_t i = start; i < end; i++)
        for (policy p = 0; p < POLICIES; p++)
            if (!loss->pieces[sample_of[i]].record.has_logprobs[p])
                loss->others[p][i] = isfinite(loss->logprobs[i]) ? loss->logprobs[i] : 0;
}

/* It can only fail on inputs that rsp_loss then refuses on every rank. */
static void fill_gradients(void *context, int64_t start, int64_t end) {
    const row_loss *loss = context;
    fill_missing_policies(loss, start, end);
    rsp_loss_gradients(loss->terms, loss->objective, &loss->inputs, start, end, loss->d_logprobs,
                       loss->d_entropy);
}

rsp_status row_loss_predict(row_loss *loss, decoder *d, const shard *own) {
    RSP_TRY(decoder_predict(d, own, loss->logprobs, loss->entropy));
    fill_missing_policies(loss, 0, own->predictions.count);
    return RSP_OK;
}

/* A term of GSPO needs its whole sample, so only there are the logits computed twice. */
rsp_status row_loss_learn(row_loss *loss, rsp_group *group, decoder *d, const shard *own,
                          const rsp_objective *objective, rsp_metrics *sums) {
    bool twice = objective->kind == RSP_OBJECTIVE_GSPO;
    loss->objective = objective;
    loss->inputs.advantages = objective->kind == RSP_OBJECTIVE_LM ? NULL : loss->advantages;
    const rsp_fused_loss fused = {loss->logprobs,  loss->entropy,  loss->d_logprobs,
                                  loss->d_entropy, fill_gradients, loss};
    const rsp_fused_loss known = {.d_logprobs = loss->d_logprobs, .d_entropy = loss->d_entropy};
    rsp_metrics m;
    RSP_TRY(twice ? row_loss_predict(loss, d, own) : decoder_backward(d, own, &fused));
    RSP_TRY(rsp_loss(group, loss->terms, objective, &loss->inputs, loss->d_logprobs, loss->d_entropy, &m));
    if (twice) RSP_TRY(decoder_backward(d, own, &known));
    sums->loss += m.loss, sums->policy += m.policy, sums->kl += m.kl, sums->entropy += m.entropy;
    sums->clipped += m.clipped, sums->abs_log_ratio += m.abs_log_ratio;
    return RSP_OK;
}

const document *row_loss_steepest(const row_loss *loss, double *slope) {
    const rsp_terms_summary *terms = rsp_terms_summarize(loss->terms);
    const document *record = NULL;
    *slope = 0;
    for (int64_t i = 0; i < terms->count; i++) {
        double size = isnan(loss->d_logprobs[i]) ? INFINITY : fabs((double)loss->d_logprobs[i]);
        if (isfinite(loss->logprobs[i]) && size > *slope)
            *slope = size, record = &loss->pieces[terms->sample_of[i]].record;
    }
    return record;
}
