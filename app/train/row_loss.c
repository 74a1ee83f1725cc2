#include "train/row_loss.h"

#include <math.h>

#include "loss/objective.h"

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
static rsp_score note(void *context, int64_t term, rsp_score values) {
    const row_loss *loss = context;
    const document *record = &loss->pieces[rsp_terms_summarize(loss->terms)->sample_of[term]].record;
    loss->logprobs[term] = values.logprob, loss->entropy[term] = values.entropy;
    for (policy p = 0; p < POLICIES; p++)
        if (!record->has_logprobs[p]) loss->others[p][term] = isfinite(values.logprob) ? values.logprob : 0;
    return (rsp_score){0};
}

static rsp_score note_and_judge(void *context, int64_t term, rsp_score values) {
    const row_loss *loss = context;
    note(context, term, values);
    return rsp_term_gradients(loss->terms, loss->objective, &loss->inputs, term);
}

static rsp_score recall(void *context, int64_t term, rsp_score values) {
    (void)values;
    const row_loss *loss = context;
    return (rsp_score){loss->d_logprobs[term], loss->d_entropy[term]};
}

rsp_status row_loss_predict(row_loss *loss, decoder *d, const shard *own) {
    return decoder_predict(d, own, note, loss);
}

/* A term of GSPO needs its whole sample, so only there are the logits computed twice. */
rsp_status row_loss_learn(row_loss *loss, rsp_group *group, decoder *d, const shard *own,
                          const rsp_objective *objective, rsp_metrics *sums) {
    bool twice = objective->kind == RSP_OBJECTIVE_GSPO;
    loss->objective = objective;
    loss->inputs.advantages = objective->kind == RSP_OBJECTIVE_LM ? NULL : loss->advantages;
    rsp_metrics m;
    RSP_TRY(twice ? row_loss_predict(loss, d, own) : decoder_backward(d, own, note_and_judge, loss));
    RSP_TRY(rsp_loss(group, loss->terms, objective, &loss->inputs, loss->d_logprobs, loss->d_entropy, &m));
    if (twice) RSP_TRY(decoder_backward(d, own, recall, loss));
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
