/* Runs the embedding, the layers and the head on a shard, gathering each unit's weights just in time. */
#include "engine/decoder.h"

#include <math.h>

_Static_assert((int)MASK_KINDS == DEVICE_PLANS, "a device takes a plan for each kind of mask");

rsp_status decoder_init(decoder *d, const model_config *config, sharded_model *model, int64_t tokens,
                        activation_plan plan) {
    *d = (decoder){.config = config, .model = model, .device = model->device};
    RSP_TRY(activations_init(&d->memory, d->device, config, tokens, plan));
    return d->device->reserve_head(d->device, config->hidden, config->vocabulary, tokens);
}

void decoder_free(decoder *d) { activations_free(&d->memory, d->device); }

/* Layers */

static layer_work work_on(const decoder *d, const shard *s, int64_t index) {
    return (layer_work){d->config, d->device, &d->memory, index, s->tokens, .dropout = s->dropout};
}

static rsp_status acquire_layer(const decoder *d, const shard *s, int64_t index, bool backward,
                                layer_work *l) {
    *l = work_on(d, s, index);
    return unit_acquire(d->model, layer_unit(index), UNIT_VALUES | (backward ? UNIT_GRADIENTS : 0),
                        &l->weights);
}

static rsp_scores scores_of(const layer_work *l) {
    const model_config *c = l->config;
    rsp_scores scores = RSP_SCORES_DEFAULTS;
    scores.scale = (float)(1 / (c->scales_by_head_dim ? sqrt((double)c->head_dim) : 1) /
                           (double)(c->scales_by_layer ? l->index + 1 : 1));
    dropout_mask mask = layer_dropout(l, DROP_ATTENTION);
    scores.dropout = mask.probability, scores.dropout_seed = mask.seed;
    return scores;
}

static rsp_status attend(decoder *d, const layer_work *l, bool backward) {
    attention_tensors t = layer_attention_tensors(l);
    rsp_scores scores = scores_of(l);
    rsp_status status = d->hooks.at_layer ? d->hooks.at_layer(d->hooks.context, l->index, backward) : RSP_OK;
    d->is_cancelled = status != RSP_OK;
    RSP_TRY(status);
    return d->device->attend(d->device, d->config->mask_of_layer[l->index], &scores, &t, backward);
}

static rsp_status layer_forward(decoder *d, const shard *s, int64_t index) {
    layer_work l;
    timeline_mark(d->hooks.phases, "forward layer", index);
    RSP_TRY(acquire_layer(d, s, index, false, &l));
    RSP_TRY(unit_prefetch(d->model,
                          index + 1 < d->config->layers ? layer_unit(index + 1) : head_unit(d->config)));
    layer_forward_to_attention(&l);
    RSP_TRY(attend(d, &l, false));
    activations_move(&d->memory, d->device, index, s->tokens, true);
    layer_forward_from_attention(&l);
    return RSP_OK;
}

static rsp_status layer_backward(decoder *d, const shard *s, int64_t index) {
    layer_work l;
    timeline_mark(d->hooks.phases, "backward layer", index);
    RSP_TRY(acquire_layer(d, s, index, true, &l));
    if (index > 0) RSP_TRY(unit_prefetch(d->model, layer_unit(index - 1)));
    activations_move(&d->memory, d->device, index - 1, s->tokens, false);
    layer_backward_to_attention(&l);
    RSP_TRY(attend(d, &l, true));
    layer_backward_from_attention(&l);
    return unit_reduce_gradients(d->model, layer_unit(index));
}

/* Before the layers */

static matrix table_of(const decoder *d, const void *data, rsp_type type, slot place) {
    const model_config *c = d->config;
    return matrix_of(data, type, place == POSITION_EMBEDDING ? c->max_positions : c->vocabulary, c->hidden);
}

static matrix values_of(const decoder *d, const unit_view *w, slot place) {
    return table_of(d, w->value[place], d->device->type, place);
}

static matrix gradient_of(const decoder *d, const unit_view *w, slot place) {
    return table_of(d, w->gradient[place], RSP_F32, place);
}

static rsp_status embedding_forward(const decoder *d, const shard *s) {
    unit_view w;
    layer_work first = work_on(d, s, 0);
    matrix states = matrix_rows(d->memory.layers[0].input, 0, s->tokens);
    RSP_TRY(unit_prefetch(d->model, EMBEDDING_UNIT));
    RSP_TRY(unit_prefetch(d->model, d->model->all->norms_unit));
    RSP_TRY(unit_prefetch(d->model, layer_unit(0)));
    RSP_TRY(unit_acquire(d->model, EMBEDDING_UNIT, UNIT_VALUES, &w));
    d->device->take_rows(d->device, states, NO_MATRIX, values_of(d, &w, EMBEDDING), s->ids);
    if (config_embeds_positions(d->config))
        d->device->take_rows(d->device, states, states, values_of(d, &w, POSITION_EMBEDDING), s->positions);
    embedding_dropout(&first, states);
    return RSP_OK;
}

static rsp_status embedding_backward(const decoder *d, const shard *s) {
    unit_view w;
    layer_work first = work_on(d, s, 0);
    matrix d_states = matrix_rows(d->memory.d_stream, 0, s->tokens);
    embedding_dropout(&first, d_states);
    RSP_TRY(unit_acquire(d->model, EMBEDDING_UNIT, UNIT_GRADIENTS, &w));
    d->device->add_rows(d->device, gradient_of(d, &w, EMBEDDING), d_states, s->ids, d->config->pad_token);
    if (config_embeds_positions(d->config))
        d->device->add_rows(d->device, gradient_of(d, &w, POSITION_EMBEDDING), d_states, s->positions, -1);
    return unit_reduce_gradients(d->model, EMBEDDING_UNIT);
}

/* The units after the layers. A tied head's gradient is kept until the embedding's has been added to it. */

static rsp_status run_head(decoder *d, const shard *s, const rsp_fused_loss *loss, bool backward) {
    const model_config *c = d->config;
    layer_work last;
    unit_view w;
    slot head = c->tied_head ? EMBEDDING : HEAD;
    timeline_mark(d->hooks.phases, "head and loss", -1);
    RSP_TRY(acquire_layer(d, s, c->layers, backward, &last));
    RSP_TRY(unit_acquire(d->model, head_unit(c), UNIT_VALUES | (backward ? UNIT_GRADIENTS : 0), &w));
    final_norm_forward(&last);
    const rsp_terms_summary *terms = rsp_terms_summarize(s->terms);
    const head_work work = {matrix_rows(d->memory.normed, 0, s->tokens),
                            values_of(d, &w, head),
                            matrix_rows(d->memory.d_normed, 0, s->tokens),
                            gradient_of(d, &w, head),
                            s->temperature,
                            terms->count,
                            terms->row_of,
                            s->targets};
    if (backward) d->device->copy(d->device, work.d_states, NO_MATRIX);
    RSP_TRY(d->device->head(d->device, &work, loss));
    if (!backward) return RSP_OK;
    if (!c->tied_head) RSP_TRY(unit_reduce_gradients(d->model, head_unit(c)));
    return final_norm_backward(&last), RSP_OK;
}

rsp_status decoder_start_row(decoder *d, const shard *s) {
    layer_work first = work_on(d, s, 0);
    rsp_scores scores = scores_of(&first);
    return d->device->start_row(d->device, s->plans, &scores, s->terms);
}

rsp_status decoder_forward(decoder *d, const shard *s) {
    device *on = d->device;
    if (s->dropout.is_on)
        on->write(on, d->memory.indices, s->dropout.indices, s->tokens * (int64_t)sizeof(int64_t));
    on->fill_angles(on, matrix_rows(d->memory.angles, 0, s->tokens), &d->config->rope, s->positions);
    RSP_TRY(embedding_forward(d, s));
    for (int64_t index = 0; index < d->config->layers; index++) RSP_TRY(layer_forward(d, s, index));
    return RSP_OK;
}

rsp_status decoder_predict(decoder *d, const shard *s, float *logprobs, float *entropy) {
    return run_head(d, s, &(rsp_fused_loss){.logprobs = logprobs, .entropy = entropy}, false);
}

rsp_status decoder_backward(decoder *d, const shard *s, const rsp_fused_loss *loss) {
    RSP_TRY(run_head(d, s, loss, true));
    for (int64_t index = d->config->layers - 1; index >= 0; index--) RSP_TRY(layer_backward(d, s, index));
    RSP_TRY(unit_reduce_gradients(d->model, d->model->all->norms_unit));
    return embedding_backward(d, s);
}

double decoder_flops(const model_config *c, int64_t tokens, int64_t targets,
                     const int64_t pairs[MASK_KINDS]) {
    double in_a_layer = (double)(c->hidden * (2 * (c->heads + c->kv_heads) * c->head_dim +
                                              config_up_width(c) + c->intermediate));
    double flops = 6 * (double)(c->hidden * c->vocabulary) * (double)targets;
    for (int64_t index = 0; index < c->layers; index++)
        flops += 6 * in_a_layer * (double)tokens +
                 14 * (double)(c->heads * c->head_dim) * (double)pairs[c->mask_of_layer[index]];
    return flops;
}
