#include "train/row_runner.h"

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
    row_loss_free(&r->loss);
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

void runner_drop(row_runner *r, uint64_t seed) { r->own.dropout.is_on = true, r->own.dropout.seed = seed; }

/* Other replicas cannot be told of a failure in the middle of a pass, and weights are on their way. Only the
 * watcher's failures are those of all ranks at once. */
static rsp_status end_pass(row_runner *r, rsp_status status) {
    if (status == RSP_OK) return RSP_OK;
    if (!r->decoder.is_called_off) return rsp_group_abort(r->group, status);
    RSP_TRY(sharded_model_settle(r->decoder.model));
    return status;
}

rsp_status runner_predict(row_runner *r) {
    rsp_status status = decoder_forward(&r->decoder, &r->own);
    return end_pass(r, status == RSP_OK ? row_loss_predict(&r->loss, &r->decoder, &r->own) : status);
}

rsp_status runner_learn(row_runner *r, const rsp_objective *objective, rsp_metrics *sums) {
    rsp_status status = decoder_forward(&r->decoder, &r->own);
    if (status == RSP_OK) status = row_loss_learn(&r->loss, r->group, &r->decoder, &r->own, objective, sums);
    return end_pass(r, status);
}
