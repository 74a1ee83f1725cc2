/* Computes a layer of any architecture, forward and backward, on either side of attention. */
#include "engine/layer.h"

#include "model/architectures.h"

static matrix first_rows(matrix all, int64_t rows) { return matrix_rows(all, 0, rows); }
static const saved_activations *saved_of(const layer_work *l) { return &l->memory->layers[l->index]; }
static matrix own(const layer_work *l, matrix all) { return first_rows(all, l->tokens); }
static bool recomputes(const layer_work *l) { return l->memory->plan.keep != KEEP_ALL; }

/* Linear layers */

/* As an operand of [outputs, inputs], however it is stored. */
static matrix weight_of(const layer_work *l, slot linear, matrix x, matrix out) {
    const void *values = l->weights.value[linear];
    return l->config->architecture->stores_transposed
               ? transposed(matrix_of(values, x.type, x.width, out.width))
               : matrix_of(values, x.type, out.width, x.width);
}

/* out = residual + x weight^T + bias. The residual may have no data. */
static void linear_forward(const layer_work *l, matrix out, matrix residual, matrix x, slot linear) {
    l->device->gemm(l->device, out, x, transposed(weight_of(l, linear, x, out)), residual,
                    l->weights.value[linear + 1]);
}

static void linear_backward_input(const layer_work *l, matrix d_x, matrix d_out, slot linear, bool add) {
    l->device->gemm(l->device, d_x, d_out, weight_of(l, linear, d_x, d_out), add ? d_x : NO_MATRIX, NULL);
}

static void linear_backward_weight(const layer_work *l, matrix x, matrix d_out, slot linear) {
    bool is_transposed = l->config->architecture->stores_transposed;
    matrix a = is_transposed ? x : d_out, b = is_transposed ? d_out : x;
    matrix d_weight = matrix_of(l->weights.gradient[linear], RSP_F32, a.width, b.width);
    float *d_bias = l->weights.gradient[linear + 1];
    l->device->gemm(l->device, d_weight, transposed(a), b, d_weight, NULL);
    if (d_bias) l->device->add_column_sums(l->device, d_bias, d_out);
}

/* Norms */

static norm_weights norm_of(const layer_work *l, slot weight) {
    return (norm_weights){l->weights.value[weight], l->weights.value[weight + 1],
                          (float)l->config->norm_epsilon};
}

static void norm_forward(const layer_work *l, matrix out, matrix residual, matrix x, slot weight) {
    l->device->norm_forward(l->device, out, residual, x, norm_of(l, weight));
}

/* Adds to d_x, and overwrites d_out. */
static void norm_backward(const layer_work *l, matrix d_x, matrix d_out, matrix x, slot weight) {
    float *d_bias = l->weights.gradient[weight + 1];
    if (d_bias) l->device->add_column_sums(l->device, d_bias, d_out);
    l->device->norm_backward(l->device, d_x, d_out, x, norm_of(l, weight));
    l->device->add_column_sums(l->device, l->weights.gradient[weight], d_out);
}

static matrix zeroed(const layer_work *l, matrix t) { return l->device->copy(l->device, t, NO_MATRIX), t; }

/* Dropout */

dropout_mask layer_dropout(const layer_work *l, dropout_site site) {
    return (dropout_mask){l->dropout.is_on ? l->config->dropout[site] : 0,
                          rsp_hash(rsp_hash(l->dropout.seed, (uint64_t)l->index), site), l->memory->indices};
}

void embedding_dropout(const layer_work *l, matrix x) {
    dropout_mask mask = layer_dropout(l, DROP_EMBEDDING);
    if (mask.probability > 0) l->device->drop(l->device, own(l, x), NO_MATRIX, own(l, x), mask);
}

/* The two ends of a residual branch, one of which has the norm */

static matrix branch_input(const layer_work *l, matrix x, slot weight) {
    if (l->config->norms_after) return x;
    matrix normed = first_rows(l->memory->normed, x.rows);
    norm_forward(l, normed, NO_MATRIX, x, weight);
    return normed;
}

/* Backward through matrix(branch_input(x)), adding to d_x. */
static void branch_input_backward(const layer_work *l, matrix d_x, matrix d_out, matrix x, slot weight,
                                  slot linear) {
    bool has_norm = !l->config->norms_after;
    matrix d_normed = first_rows(l->memory->d_normed, x.rows);
    linear_backward_weight(l, branch_input(l, x, weight), d_out, linear);
    linear_backward_input(l, has_norm ? d_normed : d_x, d_out, linear, !has_norm);
    if (has_norm) norm_backward(l, d_x, d_normed, x, weight);
}

/* out = stream + matrix(x), which goes through `branch` if a norm follows. No architecture has both that norm
 * and dropout. */
static void add_branch(const layer_work *l, matrix out, matrix stream, matrix branch, matrix x, slot linear,
                       slot weight, dropout_mask mask) {
    bool has_norm = l->config->norms_after, has_dropout = mask.probability > 0;
    linear_forward(l, has_norm ? branch : out, has_norm || has_dropout ? NO_MATRIX : stream, x, linear);
    if (has_norm) norm_forward(l, out, stream, branch, weight);
    if (has_dropout) l->device->drop(l->device, out, stream, out, mask);
}

/* The gradient of that matrix's output. */
static matrix branch_gradient(const layer_work *l, matrix d_stream, matrix branch, slot weight,
                              dropout_mask mask) {
    if (mask.probability > 0) {
        matrix d_branch = first_rows(l->memory->normed, d_stream.rows);
        return l->device->drop(l->device, d_branch, NO_MATRIX, d_stream, mask), d_branch;
    }
    if (!l->config->norms_after) return d_stream;
    matrix copy = first_rows(l->memory->d_normed, d_stream.rows),
           d_branch = zeroed(l, first_rows(l->memory->normed, d_stream.rows));
    l->device->copy(l->device, copy, d_stream);
    norm_backward(l, d_branch, copy, branch, weight);
    return d_branch;
}

/* Around attention */

typedef enum projection { OF_QUERIES, OF_KEYS, OF_VALUES } projection;

static int64_t head_stride(const model_config *c) {
    return (c->architecture->interleaves_qkv ? 3 : 1) * c->head_dim;
}
static int64_t head_count(const model_config *c, projection p) {
    return p == OF_QUERIES ? c->heads : c->kv_heads;
}

/* The first of these heads in a matrix that has all three kinds. */
static matrix first_head(const layer_work *l, matrix qkv, projection p) {
    const model_config *c = l->config;
    int64_t before =
        c->architecture->interleaves_qkv || p == OF_QUERIES ? p : c->heads + (p - 1) * c->kv_heads;
    return matrix_columns(own(l, qkv), before * c->head_dim, c->head_dim);
}

static rsp_tensor heads_of(const layer_work *l, matrix qkv, projection p) {
    return (rsp_tensor){first_head(l, qkv, p).data, qkv.stride, head_stride(l->config)};
}

static rsp_qkv split_heads(const layer_work *l, matrix qk, matrix qkv) {
    return (rsp_qkv){heads_of(l, qk, OF_QUERIES), heads_of(l, qk, OF_KEYS), heads_of(l, qkv, OF_VALUES)};
}

attention_tensors layer_attention_tensors(const layer_work *l) {
    const saved_activations *k = saved_of(l);
    int64_t heads = l->config->heads, dim = l->config->head_dim;
    attention_tensors t = {.qkv = split_heads(l, k->qk, k->qkv),
                           .outputs = {rsp_token_major(k->attended.data, heads, dim),
                                       rsp_token_major(l->memory->d_attended.data, heads, dim), k->lse.data}};
    if (l->memory->d_qkv.data) t.gradients = split_heads(l, l->memory->d_qk, l->memory->d_qkv);
    return t;
}

static slot norm_slot(projection p) { return p == OF_QUERIES ? QUERY_NORM : KEY_NORM; }

/* For a norm over all of these heads, which lie side by side. */
static matrix all_heads(const layer_work *l, matrix qkv, projection p) {
    return matrix_columns(first_head(l, qkv, p), 0, head_count(l->config, p) * l->config->head_dim);
}

static rotation rotation_of(const layer_work *l, matrix qk, projection p) {
    const model_config *c = l->config;
    rotation r = {first_head(l, qk, p), head_count(c, p), head_stride(c),
                  .angles = own(l, l->memory->angles)};
    if (c->qk_norm != QK_NORM_BY_HEAD) return r;
    r.norm = norm_of(l, norm_slot(p)), r.d_weight = l->weights.gradient[norm_slot(p)];
    r.x = first_head(l, saved_of(l)->qkv, p), r.d_x = first_head(l, l->memory->d_qkv, p);
    return r;
}

void layer_forward_to_attention(const layer_work *l) {
    const saved_activations *k = saved_of(l);
    linear_forward(l, own(l, k->qkv), NO_MATRIX, branch_input(l, own(l, k->input), ATTENTION_NORM), QKV);
    for (projection p = OF_QUERIES; p <= OF_KEYS; p++) {
        if (l->config->qk_norm == QK_NORM_WHOLE)
            norm_forward(l, all_heads(l, k->qk, p), NO_MATRIX, all_heads(l, k->qkv, p), norm_slot(p));
        if (!config_embeds_positions(l->config))
            l->device->rotate_forward(l->device, rotation_of(l, k->qk, p));
    }
}

void layer_backward_from_attention(const layer_work *l) {
    const activations *a = l->memory;
    for (projection p = OF_QUERIES; p <= OF_KEYS; p++) {
        if (!config_embeds_positions(l->config))
            l->device->rotate_backward(l->device, rotation_of(l, a->d_qk, p));
        if (l->config->qk_norm == QK_NORM_WHOLE)
            norm_backward(l, zeroed(l, all_heads(l, a->d_qkv, p)), all_heads(l, a->d_qk, p),
                          all_heads(l, saved_of(l)->qkv, p), norm_slot(p));
    }
    branch_input_backward(l, own(l, a->d_stream), own(l, a->d_qkv), own(l, saved_of(l)->input),
                          ATTENTION_NORM, QKV);
}

static void add_attention(const layer_work *l) {
    const saved_activations *k = saved_of(l);
    add_branch(l, own(l, k->middle), own(l, k->input), own(l, k->attention_branch), own(l, k->attended),
               ATTENTION_OUT, ATTENTION_NORM, layer_dropout(l, DROP_ATTENTION_OUT));
}

static void add_attention_backward(const layer_work *l) {
    const saved_activations *k = saved_of(l);
    matrix d_branch = branch_gradient(l, own(l, l->memory->d_stream), own(l, k->attention_branch),
                                      ATTENTION_NORM, layer_dropout(l, DROP_ATTENTION_OUT));
    linear_backward_weight(l, own(l, k->attended), d_branch, ATTENTION_OUT);
    linear_backward_input(l, own(l, l->memory->d_attended), d_branch, ATTENTION_OUT, false);
}

/* The MLP, a tile of tokens at a time */

typedef struct mlp_tile {
    int64_t first, tokens;
    matrix input, up, inner, branch;
    dropout_mask mask;
} mlp_tile;

static int64_t mlp_tiles(const layer_work *l) {
    return rsp_divide_up(l->tokens, l->memory->plan.tile_tokens);
}

static mlp_tile tile_of(const layer_work *l, int64_t tile) {
    const saved_activations *k = saved_of(l);
    int64_t first = rsp_cut(l->tokens, mlp_tiles(l), tile),
            tokens = rsp_cut(l->tokens, mlp_tiles(l), tile + 1) - first;
    dropout_mask mask = layer_dropout(l, DROP_MLP_OUT);
    if (mask.indices) mask.indices += first;
    return (mlp_tile){first,
                      tokens,
                      matrix_rows(l->config->parallel_residual ? k->input : k->middle, first, tokens),
                      matrix_rows(k->up, recomputes(l) ? 0 : first, tokens),
                      first_rows(l->memory->inner, tokens),
                      matrix_rows(k->mlp_branch, first, tokens),
                      mask};
}

static void project_up(const layer_work *l, mlp_tile t) {
    linear_forward(l, t.up, NO_MATRIX, branch_input(l, t.input, MLP_NORM), UP);
}

static void activate(const layer_work *l, mlp_tile t) {
    l->device->activate_forward(l->device, l->config->activation, t.inner, t.up);
}

static void mlp_forward(const layer_work *l, mlp_tile t) {
    project_up(l, t);
    activate(l, t);
    add_branch(l, matrix_rows(saved_of(l)[1].input, t.first, t.tokens),
               matrix_rows(saved_of(l)->middle, t.first, t.tokens), t.branch, t.inner, DOWN, MLP_NORM,
               t.mask);
}

static void mlp_backward(const layer_work *l, mlp_tile t) {
    matrix d_stream = matrix_rows(l->memory->d_stream, t.first, t.tokens);
    if (recomputes(l)) project_up(l, t);
    if (recomputes(l) && l->config->norms_after) {
        activate(l, t);
        linear_forward(l, t.branch, NO_MATRIX, t.inner, DOWN);
    }
    matrix d_branch = branch_gradient(l, d_stream, t.branch, MLP_NORM, t.mask);
    linear_backward_input(l, t.inner, d_branch, DOWN, false);
    l->device->activate_backward(l->device, l->config->activation, t.inner, t.up);
    linear_backward_weight(l, t.inner, d_branch, DOWN);
    branch_input_backward(l, d_stream, t.up, t.input, MLP_NORM, UP);
}

void layer_forward_from_attention(const layer_work *l) {
    add_attention(l);
    for (int64_t tile = 0; tile < mlp_tiles(l); tile++) mlp_forward(l, tile_of(l, tile));
}

/* In a parallel block, attention needs the residual's gradient before the MLP has added to it. */
void layer_backward_to_attention(const layer_work *l) {
    bool parallel_residual = l->config->parallel_residual;
    if (parallel_residual) add_attention_backward(l);
    if (recomputes(l) && !parallel_residual) add_attention(l);
    for (int64_t tile = 0; tile < mlp_tiles(l); tile++) mlp_backward(l, tile_of(l, tile));
    if (!parallel_residual) add_attention_backward(l);
    if (recomputes(l)) layer_forward_to_attention(l);
}

void final_norm_forward(const layer_work *l) {
    norm_forward(l, own(l, l->memory->normed), NO_MATRIX, own(l, saved_of(l)->input), FINAL_NORM);
}

void final_norm_backward(const layer_work *l) {
    norm_backward(l, zeroed(l, own(l, l->memory->d_stream)), own(l, l->memory->d_normed),
                  own(l, saved_of(l)->input), FINAL_NORM);
}
