/* Takes one row through the decoder and the objective. */
#include "engine/runner.h"

#include <math.h>

static rsp_status row_loss_prepare(row_loss *loss, const rsp_terms *own, const row *whole,
                                   const row_content *content) {
    const rsp_terms_summary *terms = rsp_terms_summarize(own);
    float **by_term[] = {&loss->logprobs,           &loss->entropy,
                         &loss->d_logprobs,         &loss->d_entropy,
                         &loss->others[OLD_POLICY], &loss->others[REF_POLICY]};
    RSP_TRY(RSP_RESERVE(loss->memory, RSP_COUNT(by_term) * terms->count + terms->samples));
    for (int64_t i = 0; i < RSP_COUNT(by_term); i++) *by_term[i] = loss->memory.items + i * terms->count;
    loss->advantages = loss->memory.items + RSP_COUNT(by_term) * terms->count;
    loss->terms = own, loss->samples = whole->samples;
    loss->inputs = (rsp_loss_inputs){loss->logprobs,           loss->entropy, loss->others[OLD_POLICY],
                                     loss->others[REF_POLICY], NULL,          NULL};
    for (int64_t i = 0; i < terms->samples; i++) loss->advantages[i] = whole->samples[i].record.advantage;
    for (int64_t i = 0; i < terms->count; i++)
        for (policy p = 0; p < POLICIES; p++)
            if (whole->samples[terms->sample_of[i]].record.has_logprobs[p])
                loss->others[p][i] = content->logprobs[p].items[terms->entry_of[i]];
    return RSP_OK;
}

/* If a record lacks a policy's log-probs, the current policy's are used. A log-prob that is not finite shows
 * in the loss. */
static void fill_missing_policies(const row_loss *loss, int64_t start, int64_t end) {
    const int64_t *sample_of = rsp_terms_summarize(loss->terms)->sample_of;
    for (int64_t i = start; i < end; i++)
        for (policy p = 0; p < POLICIES; p++)
            if (!loss->samples[sample_of[i]].record.has_logprobs[p])
                loss->others[p][i] = isfinite(loss->logprobs[i]) ? loss->logprobs[i] : 0;
}

/* It can only fail on inputs that rsp_loss then refuses on every rank. */
static void fill_gradients(void *context, int64_t start, int64_t end) {
    const row_loss *loss = context;
    fill_missing_policies(loss, start, end);
    rsp_loss_gradients(loss->terms, loss->objective, &loss->inputs, start, end, loss->d_logprobs,
                       loss->d_entropy);
}

static rsp_status row_loss_predict(row_loss *loss, decoder *d, const shard *own) {
    RSP_TRY(decoder_predict(d, own, loss->logprobs, loss->entropy));
    fill_missing_policies(loss, 0, own->predictions.count);
    return RSP_OK;
}

/* A GSPO term needs its whole sample, so only GSPO computes the logits twice. */
static rsp_status row_loss_backward(row_loss *loss, rsp_group *group, decoder *d, const shard *own,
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

const document *row_loss_worst_record(const row_loss *loss, double *largest_gradient) {
    const rsp_terms_summary *terms = rsp_terms_summarize(loss->terms);
    const document *record = NULL;
    *largest_gradient = 0;
    for (int64_t i = 0; i < terms->count; i++) {
        double size = isnan(loss->d_logprobs[i]) ? INFINITY : fabs((double)loss->d_logprobs[i]);
        if (isfinite(loss->logprobs[i]) && size > *largest_gradient)
            *largest_gradient = size, record = &loss->samples[terms->sample_of[i]].record;
    }
    return record;
}

rsp_status runner_init(row_runner *r, const runner_settings *settings, const model_config *config,
                       sharded_model *model, rsp_group *group, rsp_attention *attention) {
    *r = (row_runner){.settings = *settings, .group = group};
    RSP_TRY(rsp_attention_reserve(attention, settings->attention_bytes));
    RSP_TRY(decoder_init(&r->decoder, config, model, attention,
                         most_shard_tokens(settings->most_row_tokens, rsp_group_degree(group)),
                         settings->keep));
    return sharder_init(&r->sharder, rsp_group_rank(group), rsp_group_degree(group), config,
                        settings->splitting, settings->most_row_tokens);
}

void runner_free(row_runner *r) {
    free(r->loss.memory.items);
    sharder_free(&r->sharder);
    decoder_free(&r->decoder);
    row_content_free(&r->content);
}

rsp_status runner_prepare(row_runner *r, const row *whole) {
    const model_config *config = r->decoder.config;
    RSP_TRY(row_content_fetch(&r->content, whole, r->settings.ignores_labels));
    RSP_TRY(sharder_cut(&r->sharder, whole, &r->content, &r->own));
    r->own.predictions.temperature = r->settings.temperature;
    RSP_TRY(row_loss_prepare(&r->loss, r->sharder.terms, whole, &r->content));
    return rsp_head_reserve(r->decoder.head, config->hidden, config->vocabulary, r->own.predictions.count);
}

/* Other replicas cannot be told of a failure in the middle of a pass, while weights are being exchanged. Only
 * a hook's failure happens on all ranks at once. */
static rsp_status end_pass(row_runner *r, rsp_status status) {
    if (status == RSP_OK) return RSP_OK;
    if (!r->decoder.is_cancelled) return rsp_group_abort(r->group, status);
    RSP_TRY(sharded_model_wait(r->decoder.model));
    return status;
}

rsp_status runner_predict(row_runner *r) {
    rsp_status status = decoder_forward(&r->decoder, &r->own);
    return end_pass(r, status == RSP_OK ? row_loss_predict(&r->loss, &r->decoder, &r->own) : status);
}

rsp_status runner_train(row_runner *r, const rsp_objective *objective, rsp_metrics *sums) {
    rsp_status status = decoder_forward(&r->decoder, &r->own);
    if (status == RSP_OK)
        status = row_loss_backward(&r->loss, r->group, &r->decoder, &r->own, objective, sums);
    return end_pass(r, status);
}
