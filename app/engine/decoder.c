/* Runs the embedding, the layers and the head on a shard, gathering each unit's weights just in time. */
#include "engine/decoder.h"

#include <math.h>

rsp_status decoder_init(decoder *d, const model_config *config, sharded_model *model,
                        rsp_attention *attention, int64_t tokens, keep_mode keep) {
    *d = (decoder){
        .config = config, .model = model, .attention = attention, .cpu = rsp_attention_cpu(attention)};
    RSP_TRY(rsp_head_create(&(rsp_head_options){sizeof(rsp_head_options), .cpu = d->cpu}, &d->head));
    RSP_TRY(activations_init(&d->memory, config, tokens, keep));
    return rsp_head_reserve(d->head, config->hidden, config->vocabulary, tokens);
}

void decoder_free(decoder *d) {
    activations_free(&d->memory);
    rsp_head_destroy(d->head);
}

/* Layers */

static layer_work work_on(const decoder *d, const shard *s, int64_t index) {
    return (layer_work){d->config, d->cpu, &d->memory, index, s->tokens, .dropout = s->dropout};
}

static rsp_status acquire_layer(const decoder *d, const shard *s, int64_t index, bool backward,
                                layer_work *l) {
    *l = work_on(d, s, index);
    return unit_acquire(d->model, layer_unit(index), UNIT_VALUES | (backward ? UNIT_GRADIENTS : 0),
                        &l->weights);
}

static rsp_status attend(decoder *d, const shard *s, const layer_work *l, bool backward) {
    const model_config *c = d->config;
    const rsp_plan *plan = s->plans[c->mask_of_layer[l->index]];
    attention_tensors t = layer_attention_tensors(l);
    rsp_scores scores = RSP_SCORES_DEFAULTS;
    scores.scale = (float)(1 / (c->scales_by_head_dim ? sqrt((double)c->head_dim) : 1) /
                           (double)(c->scales_by_layer ? l->index + 1 : 1));
    dropout_mask mask = layer_dropout(l, DROP_ATTENTION);
    scores.dropout = mask.probability, scores.dropout_seed = mask.seed;
    rsp_status status = d->hooks.at_layer ? d->hooks.at_layer(d->hooks.context, l->index, backward) : RSP_OK;
    d->is_cancelled = status != RSP_OK;
    RSP_TRY(status);
    if (backward)
        return rsp_attention_backward(d->attention, plan, &scores, &t.qkv, &t.outputs, &t.gradients, NULL);
    return rsp_attention_forward(d->attention, plan, &scores, &t.qkv, t.outputs.out, (float *)t.outputs.lse);
}

static rsp_status layer_forward(decoder *d, const shard *s, int64_t index) {
    layer_work l;
    timeline_mark(d->hooks.phases, "forward layer", index);
    RSP_TRY(acquire_layer(d, s, index, false, &l));
    RSP_TRY(unit_prefetch(d->model, layer_unit(index + 1)));
    if (index + 1 == d->config->layers) RSP_TRY(unit_prefetch(d->model, head_unit(d->config)));
    layer_forward_to_attention(&l);
    RSP_TRY(attend(d, s, &l, false));
    layer_forward_from_attention(&l);
    return RSP_OK;
}

static rsp_status layer_backward(decoder *d, const shard *s, int64_t index) {
    layer_work l;
    timeline_mark(d->hooks.phases, "backward layer", index);
    RSP_TRY(acquire_layer(d, s, index, true, &l));
    if (index > 0) RSP_TRY(unit_prefetch(d->model, layer_unit(index - 1)));
    layer_backward_to_attention(&l);
    RSP_TRY(attend(d, s, &l, true));
    layer_backward_from_attention(&l);
    return unit_reduce_gradients(d->model, layer_unit(index));
}

/* Before the layers */

static void add_row(float *restrict to, const float *restrict from, int64_t width) {
    for (int64_t i = 0; i < width; i++) to[i] += from[i];
}

static rsp_status embedding_forward(const decoder *d, const shard *s) {
    unit_view w;
    int64_t hidden = d->config->hidden;
    RSP_TRY(unit_prefetch(d->model, EMBEDDING_UNIT));
    RSP_TRY(unit_prefetch(d->model, layer_unit(0)));
    RSP_TRY(unit_acquire(d->model, EMBEDDING_UNIT, UNIT_VALUES, &w));
    for (int64_t token = 0; token < s->tokens; token++) {
        float *state = d->memory.layers[0].input.data + token * hidden;
        memcpy(state, w.value[EMBEDDING] + s->ids[token] * hidden, (size_t)hidden * sizeof *state);
        if (w.value[POSITION_EMBEDDING])
            add_row(state, w.value[POSITION_EMBEDDING] + s->positions[token] * hidden, hidden);
    }
    layer_work first = work_on(d, s, 0);
    embedding_dropout(&first, d->memory.layers[0].input);
    return RSP_OK;
}

static rsp_status embedding_backward(const decoder *d, const shard *s) {
    unit_view w;
    int64_t hidden = d->config->hidden;
    layer_work first = work_on(d, s, 0);
    embedding_dropout(&first, d->memory.d_stream);
    RSP_TRY(unit_acquire(d->model, EMBEDDING_UNIT, UNIT_GRADIENTS, &w));
    for (int64_t token = 0; token < s->tokens; token++) {
        const float *d_state = d->memory.d_stream.data + token * hidden;
        if (s->ids[token] != d->config->pad_token)
            add_row(w.gradient[EMBEDDING] + s->ids[token] * hidden, d_state, hidden);
        if (w.gradient[POSITION_EMBEDDING])
            add_row(w.gradient[POSITION_EMBEDDING] + s->positions[token] * hidden, d_state, hidden);
    }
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
    rsp_predictions p = s->predictions;
    p.tokens = s->tokens, p.vocabulary = c->vocabulary, p.hidden = c->hidden;
    p.states = d->memory.normed.data, p.weight = w.value[head];
    if (!backward) return rsp_logprobs_forward(d->head, &p, loss->logprobs, loss->entropy);

    clear_floats(last.cpu, d->memory.d_normed.data, s->tokens * c->hidden);
    RSP_TRY(rsp_logprobs_fused(d->head, &p, loss,
                               &(rsp_head_gradients){d->memory.d_normed.data, w.gradient[head], NULL}));
    if (!c->tied_head) RSP_TRY(unit_reduce_gradients(d->model, head_unit(c)));
    final_norm_backward(&last);
    return unit_reduce_gradients(d->model, final_norm_unit(c));
}

rsp_status decoder_forward(decoder *d, const shard *s) {
    rope_fill_table(d->cpu, &d->config->rope, s->positions, s->tokens, d->memory.angles.data);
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
