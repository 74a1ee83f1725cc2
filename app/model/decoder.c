/* A layer is   middle = input + out(attention(rotate(qkv(norm(input)))))
 *              output = middle + down(swiglu(gate_up(norm(middle))))
 * Norms and the activation are cheap, so backward always computes them again. */
#include "model/decoder.h"

#include "attention/executor.h"

rsp_status decoder_init(decoder *d, const model_config *config, parameters *all, rsp_attention *attention,
                        int64_t tokens, keeping keep) {
    *d = (decoder){.config = config,
                   .parameters = all,
                   .attention = attention,
                   .cpu = attention->cpu,
                   .kernels = layer_kernels_for(attention->cpu),
                   .head = {.cpu = attention->cpu}};
    RSP_TRY(activations_init(&d->memory, config, tokens, keep));
    return rsp_head_reserve(&d->head, config->hidden, config->vocabulary, tokens);
}

void decoder_free(decoder *d) {
    activations_free(&d->memory);
    rsp_head_free(&d->head);
}

static table first_rows(table all, int64_t rows) { return all.rows = rows, all; }

/* out = residual + x weight^T + bias. A matrix's bias is the slot after it. */
static void linear_forward(const decoder *d, table out, const float *residual, table x, const unit_view *w,
                           slot matrix) {
    const float *bias = w->value[matrix + 1];
    if (residual || bias) d->kernels->start_rows(d->cpu->pool, out, residual, bias);
    d->cpu->kernels->product(d->cpu, &(rsp_product){x.rows, out.width, x.width, rsp_by_rows(x.data, x.width),
                                                    rsp_transposed(w->value[matrix], x.width), out.data,
                                                    out.width, residual || bias});
}

static void linear_backward_input(const decoder *d, table d_x, table d_out, const unit_view *w, slot matrix) {
    d->cpu->kernels->product(
        d->cpu, &(rsp_product){d_x.rows, d_x.width, d_out.width, rsp_by_rows(d_out.data, d_out.width),
                               rsp_by_rows(w->value[matrix], d_x.width), d_x.data, d_x.width, false});
}

static void linear_backward_weight(const decoder *d, table x, table d_out, const unit_view *w, slot matrix) {
    d->cpu->kernels->product(
        d->cpu, &(rsp_product){d_out.width, x.width, x.rows, rsp_transposed(d_out.data, d_out.width),
                               rsp_by_rows(x.data, x.width), w->gradient[matrix], x.width, true});
    if (w->gradient[matrix + 1]) d->kernels->add_column_sums(d->cpu->pool, w->gradient[matrix + 1], d_out);
}

static table norm_forward(const decoder *d, table x, const unit_view *w, slot norm) {
    table out = first_rows(d->memory.normed, x.rows);
    d->kernels->norm_forward(d->cpu->pool, out, x, w->value[norm], (float)d->config->norm_epsilon);
    return out;
}

static void norm_backward(const decoder *d, table d_x, table d_out, table x, const unit_view *w, slot norm) {
    d->kernels->norm_backward(d->cpu->pool, d_x, d_out, x, w->value[norm], (float)d->config->norm_epsilon);
    d->kernels->add_column_sums(d->cpu->pool, w->gradient[norm], d_out);
}

/* Backward through matrix(norm(x)), adding to d_x. */
static void normed_linear_backward(const decoder *d, table d_x, table d_out, table x, const unit_view *w,
                                   slot norm, slot matrix) {
    table d_normed = first_rows(d->memory.d_normed, x.rows);
    linear_backward_weight(d, norm_forward(d, x, w, norm), d_out, w, matrix);
    linear_backward_input(d, d_normed, d_out, w, matrix);
    norm_backward(d, d_x, d_normed, x, w, norm);
}

static void rotate(const decoder *d, table qkv, float direction) {
    d->kernels->rotate(d->cpu->pool, qkv, d->config->heads + d->config->kv_heads, d->memory.angles,
                       direction);
}

static rsp_tensor heads_of(const decoder *d, table t, int64_t first_head) {
    return (rsp_tensor){t.data + first_head * d->config->head_dim, t.width, d->config->head_dim};
}

static rsp_qkv split_qkv(const decoder *d, table qkv) {
    return (rsp_qkv){heads_of(d, qkv, 0), heads_of(d, qkv, d->config->heads),
                     heads_of(d, qkv, d->config->heads + d->config->kv_heads)};
}

static kept kept_of(const decoder *d, int64_t layer, int64_t tokens) {
    kept k = d->memory.layers[layer];
    k.input.rows = k.attended.rows = k.qkv.rows = k.middle.rows = tokens;
    return k;
}

static void project_qkv(const decoder *d, const kept *k, const unit_view *w) {
    linear_forward(d, k->qkv, NULL, norm_forward(d, k->input, w, ATTENTION_NORM), w, QKV);
    rotate(d, k->qkv, 1);
}

static rsp_status attention_forward(const decoder *d, const shard *s, const kept *k, const unit_view *w) {
    rsp_qkv qkv = split_qkv(d, k->qkv);
    project_qkv(d, k, w);
    RSP_TRY(
        rsp_attention_forward(d->attention, s->plan, NULL, &qkv, heads_of(d, k->attended, 0), k->lse.data));
    linear_forward(d, k->middle, k->input.data, k->attended, w, ATTENTION_OUT);
    return RSP_OK;
}

static rsp_status attention_backward(const decoder *d, const shard *s, const kept *k, const unit_view *w) {
    table d_stream = first_rows(d->memory.d_stream, s->tokens),
          d_qkv = first_rows(d->memory.d_qkv, s->tokens);
    table d_attended = first_rows(d->memory.d_attended, s->tokens);
    rsp_qkv qkv = split_qkv(d, k->qkv), gradients = split_qkv(d, d_qkv);
    rsp_outputs outputs = {heads_of(d, k->attended, 0), heads_of(d, d_attended, 0), k->lse.data, NULL};
    linear_backward_weight(d, k->attended, d_stream, w, ATTENTION_OUT);
    linear_backward_input(d, d_attended, d_stream, w, ATTENTION_OUT);
    if (d->memory.recompute) project_qkv(d, k, w);
    RSP_TRY(rsp_attention_backward(d->attention, s->plan, NULL, &qkv, &outputs, &gradients, NULL));
    rotate(d, d_qkv, -1);
    normed_linear_backward(d, d_stream, d_qkv, k->input, w, ATTENTION_NORM, QKV);
    return RSP_OK;
}

static int64_t mlp_tiles(const kept *k) { return rsp_divide_up(k->middle.rows, MLP_TILE_TOKENS); }

static rsp_range mlp_tile(const kept *k, int64_t tile) {
    return (rsp_range){rsp_cut(k->middle.rows, mlp_tiles(k), tile),
                       rsp_cut(k->middle.rows, mlp_tiles(k), tile + 1)};
}

static table gate_up_of(const decoder *d, const kept *k, rsp_range rows) {
    return d->memory.recompute ? first_rows(k->gate_up, rsp_length(rows)) : table_rows(k->gate_up, rows);
}

static void project_gate_up(const decoder *d, const kept *k, const unit_view *w, rsp_range rows) {
    linear_forward(d, gate_up_of(d, k, rows), NULL, norm_forward(d, table_rows(k->middle, rows), w, MLP_NORM),
                   w, GATE_UP);
}

static void mlp_forward(const decoder *d, const kept *k, const unit_view *w, table output) {
    for (int64_t tile = 0; tile < mlp_tiles(k); tile++) {
        rsp_range rows = mlp_tile(k, tile);
        table inner = first_rows(d->memory.inner, rsp_length(rows));
        project_gate_up(d, k, w, rows);
        d->kernels->swiglu_forward(d->cpu->pool, inner, gate_up_of(d, k, rows));
        linear_forward(d, table_rows(output, rows), table_rows(k->middle, rows).data, inner, w, DOWN);
    }
}

static void mlp_backward(const decoder *d, const kept *k, const unit_view *w) {
    if (d->memory.recompute) linear_forward(d, k->middle, k->input.data, k->attended, w, ATTENTION_OUT);
    for (int64_t tile = 0; tile < mlp_tiles(k); tile++) {
        rsp_range rows = mlp_tile(k, tile);
        table inner = first_rows(d->memory.inner, rsp_length(rows)),
              d_stream = table_rows(d->memory.d_stream, rows);
        if (d->memory.recompute) project_gate_up(d, k, w, rows);
        linear_backward_input(d, inner, d_stream, w, DOWN);
        d->kernels->swiglu_backward(d->cpu->pool, inner, gate_up_of(d, k, rows));
        linear_backward_weight(d, inner, d_stream, w, DOWN);
        normed_linear_backward(d, d_stream, gate_up_of(d, k, rows), table_rows(k->middle, rows), w, MLP_NORM,
                               GATE_UP);
    }
}

static rsp_status layer_forward(const decoder *d, const shard *s, int64_t layer) {
    timeline_mark(d->phases, "forward layer", layer);
    const unit_view *w = parameters_acquire(d->parameters, layer_unit(layer));
    kept k = kept_of(d, layer, s->tokens);
    RSP_TRY(attention_forward(d, s, &k, w));
    mlp_forward(d, &k, w, d->memory.layers[layer + 1].input);
    parameters_release(d->parameters, layer_unit(layer));
    return RSP_OK;
}

static rsp_status layer_backward(const decoder *d, const shard *s, int64_t layer) {
    timeline_mark(d->phases, "backward layer", layer);
    const unit_view *w = parameters_acquire(d->parameters, layer_unit(layer));
    kept k = kept_of(d, layer, s->tokens);
    mlp_backward(d, &k, w);
    RSP_TRY(attention_backward(d, s, &k, w));
    parameters_release(d->parameters, layer_unit(layer));
    return RSP_OK;
}

static void embedding_forward(const decoder *d, const shard *s) {
    const float *embedding = parameters_acquire(d->parameters, EMBEDDING_UNIT)->value[EMBEDDING];
    int64_t hidden = d->config->hidden;
    for (int64_t token = 0; token < s->tokens; token++)
        memcpy(d->memory.layers[0].input.data + token * hidden, embedding + s->ids[token] * hidden,
               (size_t)hidden * sizeof *embedding);
    parameters_release(d->parameters, EMBEDDING_UNIT);
}

static void embedding_backward(const decoder *d, const shard *s) {
    float *gradient = parameters_acquire(d->parameters, EMBEDDING_UNIT)->gradient[EMBEDDING];
    int64_t hidden = d->config->hidden;
    for (int64_t token = 0; token < s->tokens; token++) {
        if (s->ids[token] == d->config->pad_token) continue;
        for (int64_t i = 0; i < hidden; i++)
            gradient[s->ids[token] * hidden + i] += d->memory.d_stream.data[token * hidden + i];
    }
    parameters_release(d->parameters, EMBEDDING_UNIT);
}

rsp_status decoder_forward(decoder *d, const shard *s) {
    rope_fill_table(d->cpu->pool, &d->config->rope, s->positions, s->tokens, d->memory.angles.data);
    embedding_forward(d, s);
    for (int64_t layer = 0; layer < d->config->layers; layer++) RSP_TRY(layer_forward(d, s, layer));
    return RSP_OK;
}

/* With `backward`, it also starts the stream's gradient. */
static rsp_status run_head(decoder *d, const shard *s, rsp_judge *judge, void *context, bool backward) {
    timeline_mark(d->phases, "head and loss", -1);
    int64_t last = layer_unit(d->config->layers);
    bool tied = d->config->tied_head;
    const unit_view *w = parameters_acquire(d->parameters, last),
                    *owner = tied ? parameters_acquire(d->parameters, EMBEDDING_UNIT) : w;
    slot head = tied ? EMBEDDING : HEAD;
    table x = kept_of(d, d->config->layers, s->tokens).input;
    table d_normed = first_rows(d->memory.d_normed, s->tokens),
          d_stream = first_rows(d->memory.d_stream, s->tokens);
    if (backward) {
        clear_floats(d->cpu, d_normed.data, x.rows * x.width);
        clear_floats(d->cpu, d_stream.data, x.rows * x.width);
    }
    rsp_predictions p = s->predictions;
    p.tokens = s->tokens, p.vocabulary = d->config->vocabulary, p.hidden = d->config->hidden;
    p.states = norm_forward(d, x, w, FINAL_NORM).data, p.weight = owner->value[head];
    const rsp_head_gradients gradients = {d_normed.data, owner->gradient[head], NULL};
    RSP_TRY(rsp_head_sweep(&d->head, &p, judge, context, backward ? &gradients : NULL));
    if (backward) norm_backward(d, d_stream, d_normed, x, w, FINAL_NORM);
    if (tied) parameters_release(d->parameters, EMBEDDING_UNIT);
    parameters_release(d->parameters, last);
    return RSP_OK;
}

rsp_status decoder_predict(decoder *d, const shard *s, rsp_judge *judge, void *context) {
    return run_head(d, s, judge, context, false);
}

rsp_status decoder_backward(decoder *d, const shard *s, rsp_judge *judge, void *context) {
    RSP_TRY(run_head(d, s, judge, context, true));
    for (int64_t layer = d->config->layers - 1; layer >= 0; layer--) RSP_TRY(layer_backward(d, s, layer));
    embedding_backward(d, s);
    return RSP_OK;
}

double decoder_flops(const model_config *c, int64_t tokens, int64_t targets, int64_t pairs) {
    double in_a_layer =
        (double)(c->hidden * (2 * (c->heads + c->kv_heads) * c->head_dim + 3 * c->intermediate));
    double attention = 14 * (double)(c->heads * c->head_dim) * (double)pairs;
    return (double)c->layers * (6 * in_a_layer * (double)tokens + attention) +
           6 * (double)(c->hidden * c->vocabulary) * (double)targets;
}
