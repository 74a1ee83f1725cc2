/* Takes one row through the decoder and the objective. */
#include "engine/runner.h"

rsp_status runner_init(row_runner *r, const runner_settings *settings, const model_config *config,
                       sharded_model *model) {
    device *d = model->device;
    int degree = rsp_group_degree(d->replica_group);
    int64_t tokens = most_shard_tokens(settings->most_row_tokens, degree);
    *r = (row_runner){.settings = *settings, .loss = {d}};
    RSP_TRY(d->reserve_attention(d, settings->attention_bytes));
    RSP_TRY(decoder_init(&r->decoder, config, model, tokens, settings->activations));
    RSP_TRY(row_loss_reserve(&r->loss, tokens));
    return sharder_init(&r->sharder, rsp_group_rank(d->replica_group), degree, config, settings->splitting,
                        settings->most_row_tokens);
}

void runner_free(row_runner *r) {
    row_loss_free(&r->loss);
    sharder_free(&r->sharder);
    decoder_free(&r->decoder);
    row_content_free(&r->content);
}

rsp_status runner_prepare(row_runner *r, const row *whole) {
    const model_config *config = r->decoder.config;
    device *d = r->decoder.device;
    RSP_TRY(row_content_fetch(&r->content, whole, r->settings.ignores_labels));
    RSP_TRY(sharder_cut(&r->sharder, whole, &r->content, &r->own));
    r->own.temperature = r->settings.temperature;
    RSP_TRY(row_loss_prepare(&r->loss, r->own.terms, whole, &r->content));
    return d->reserve_head(d, config->hidden, config->vocabulary, rsp_terms_summarize(r->own.terms)->count);
}

static rsp_status run_forward(row_runner *r) {
    rsp_status status = rsp_group_agree(r->decoder.device->group, decoder_start_row(&r->decoder, &r->own));
    r->decoder.is_cancelled = status != RSP_OK;
    return status == RSP_OK ? decoder_forward(&r->decoder, &r->own) : status;
}

/* Other replicas cannot be told of a failure in the middle of a pass, while weights are being exchanged. Only
 * a cancellation happens on all ranks at once. */
static rsp_status end_pass(row_runner *r, rsp_status status) {
    device *d = r->decoder.device;
    if (status != RSP_OK && !r->decoder.is_cancelled) rsp_group_abort(d->group, status);
    d->end_row(d);
    if (status != RSP_OK && !rsp_group_is_aborted(d->group)) RSP_TRY(sharded_model_wait(r->decoder.model));
    return status;
}

rsp_status runner_predict(row_runner *r, predictions *made) {
    *made = (predictions){.count = rsp_terms_summarize(r->own.terms)->count};
    rsp_status status = run_forward(r);
    if (status == RSP_OK) status = decoder_predict(&r->decoder, &r->own, r->loss.logprobs, r->loss.entropy);
    if (status == RSP_OK) status = row_loss_read(&r->loss, made->count, &made->logprobs);
    if (made->logprobs) made->entropy = made->logprobs + made->count;
    return end_pass(r, status);
}

rsp_status runner_train(row_runner *r, const rsp_objective *objective, int64_t first_sample,
                        step_totals *totals) {
    rsp_status status = run_forward(r);
    if (status == RSP_OK)
        status = row_loss_backward(&r->loss, &r->decoder, &r->own, objective, first_sample, totals);
    return end_pass(r, status);
}
