/* Puts a row's old and reference log-probs and advantages on the device, and takes the head through the loss.
 */
#include "engine/row_loss.h"

#include <math.h>

static int64_t float_bytes(int64_t count) { return count * (int64_t)sizeof(float); }

static rsp_status reserve_floats(row_loss *loss, int64_t count) {
    if (loss->memory && count <= loss->capacity) return RSP_OK;
    if (loss->memory) loss->device->release(loss->device, loss->memory);
    loss->memory = NULL, loss->capacity = count;
    return loss->device->allocate(loss->device, float_bytes(count), &loss->memory);
}

rsp_status row_loss_reserve(row_loss *loss, int64_t terms) {
    return reserve_floats(loss, ROW_LOSS_FLOATS * terms);
}

void row_loss_free(row_loss *loss) {
    if (loss->memory) loss->device->release(loss->device, loss->memory);
    free(loss->on_host.items);
}

rsp_status row_loss_prepare(row_loss *loss, const rsp_terms *own, const row *whole,
                            const row_content *content) {
    const rsp_terms_summary *terms = rsp_terms_summarize(own);
    device *d = loss->device;
    float **by_term[] = {&loss->logprobs,           &loss->entropy,
                         &loss->d_logprobs,         &loss->d_entropy,
                         &loss->others[OLD_POLICY], &loss->others[REF_POLICY]};
    RSP_TRY(reserve_floats(loss, RSP_COUNT(by_term) * terms->count + terms->samples));
    RSP_TRY(RSP_RESERVE(loss->on_host, rsp_max(2 * terms->count, terms->samples)));
    for (int64_t i = 0; i < RSP_COUNT(by_term); i++) *by_term[i] = (float *)loss->memory + i * terms->count;
    loss->advantages = (float *)loss->memory + RSP_COUNT(by_term) * terms->count;
    loss->inputs = (rsp_loss_inputs){loss->logprobs,           loss->entropy, loss->others[OLD_POLICY],
                                     loss->others[REF_POLICY], NULL,          NULL};
    float *values = loss->on_host.items;
    for (int64_t i = 0; i < terms->samples; i++) values[i] = whole->samples[i].record.advantage;
    d->write(d, loss->advantages, values, float_bytes(terms->samples));
    for (policy p = 0; p < POLICIES; p++) {
        for (int64_t i = 0; i < terms->count; i++)
            values[i] = whole->samples[terms->sample_of[i]].record.has_logprobs[p]
                            ? content->logprobs[p].items[terms->entry_of[i]]
                            : NAN;
        d->write(d, loss->others[p], values, float_bytes(terms->count));
    }
    return RSP_OK;
}

static void fill_missing_policies(const row_loss *loss, int64_t start, int64_t end) {
    for (policy p = 0; p < POLICIES; p++)
        loss->device->fill_missing(loss->device, loss->others[p] + start, loss->logprobs + start,
                                   end - start);
}

static void fill_gradients(void *context, int64_t start, int64_t end) {
    const row_loss *loss = context;
    fill_missing_policies(loss, start, end);
    loss->device->loss_gradients(loss->device, loss->objective, &loss->inputs, (rsp_range){start, end},
                                 loss->d_logprobs, loss->d_entropy);
}

/* A GSPO term needs its whole sample, so only GSPO computes the logits twice. */
rsp_status row_loss_backward(row_loss *loss, decoder *d, const shard *own, const rsp_objective *objective,
                             int64_t first_sample, step_totals *totals) {
    const rsp_terms_summary *terms = rsp_terms_summarize(own->terms);
    device *on = loss->device;
    bool twice = objective->kind == RSP_OBJECTIVE_GSPO;
    loss->objective = objective;
    loss->inputs.advantages = objective->kind == RSP_OBJECTIVE_LM ? NULL : loss->advantages;
    const rsp_fused_loss fused = {loss->logprobs,  loss->entropy,  loss->d_logprobs,
                                  loss->d_entropy, fill_gradients, loss};
    const rsp_fused_loss known = {.d_logprobs = loss->d_logprobs, .d_entropy = loss->d_entropy};
    RSP_TRY(twice ? decoder_predict(d, own, loss->logprobs, loss->entropy)
                  : decoder_backward(d, own, &fused));
    if (twice) fill_missing_policies(loss, 0, terms->count);
    RSP_TRY(on->loss(on, objective, &loss->inputs, loss->d_logprobs, loss->d_entropy, &totals->metrics));
    on->rate_terms(on, &totals->worst_term, loss->logprobs, loss->d_logprobs, terms->sample_of, first_sample,
                   terms->count);
    return twice ? decoder_backward(d, own, &known) : RSP_OK;
}

rsp_status row_loss_read(row_loss *loss, int64_t terms, const float **values) {
    *values = loss->on_host.items;
    RSP_TRY(loss->device->finish(loss->device));
    return loss->device->read(loss->device, loss->on_host.items, loss->logprobs, float_bytes(2 * terms));
}
