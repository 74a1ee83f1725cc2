/* Computes a layer of any architecture, forward and backward, on either side of attention. */
#include "engine/layer.h"

#include "model/architectures.h"

static matrix first_rows(matrix all, int64_t rows) { return matrix_rows(all, (rsp_range){0, rows}); }
static const layer_kernels *kernels(const layer_work *l) { return layer_kernels_for(l->cpu); }
static const saved_activations *saved_of(const layer_work *l) { return &l->memory->layers[l->index]; }
static matrix own(const layer_work *l, matrix all) { return first_rows(all, l->tokens); }

/* Linear layers */

static rsp_matrix gemm_operand(const float *data, int64_t stride, bool transposed) {
    return transposed ? rsp_transposed(data, stride) : rsp_row_major(data, stride);
}

static void gemm(const layer_work *l, matrix out, rsp_matrix a, rsp_matrix b, int64_t depth, bool add) {
    rsp_cpu_gemm(l->cpu, &(rsp_gemm){out.rows, out.width, depth, a, b, out.data, out.stride, add});
}

/* out = residual + x weight^T + bias. The residual may have no data. */
static void linear_forward(const layer_work *l, matrix out, matrix residual, matrix x, slot linear) {
    bool transposed = l->config->architecture->stores_transposed;
    const float *bias = l->weights.value[linear + 1];
    if (residual.data || bias) kernels(l)->start_rows(l->cpu, out, residual, bias);
    gemm(l, out, rsp_row_major(x.data, x.stride),
         gemm_operand(l->weights.value[linear], transposed ? out.width : x.width, !transposed), x.width,
         residual.data || bias);
}

static void linear_backward_input(const layer_work *l, matrix d_x, matrix d_out, slot linear, bool add) {
    bool transposed = l->config->architecture->stores_transposed;
    gemm(l, d_x, rsp_row_major(d_out.data, d_out.stride),
         gemm_operand(l->weights.value[linear], transposed ? d_out.width : d_x.width, transposed),
         d_out.width, add);
}

static void linear_backward_weight(const layer_work *l, matrix x, matrix d_out, slot linear) {
    bool transposed = l->config->architecture->stores_transposed;
    matrix a = transposed ? x : d_out, b = transposed ? d_out : x;
    float *d_bias = l->weights.gradient[linear + 1];
    gemm(l, (matrix){l->weights.gradient[linear], a.width, b.width, b.width},
         rsp_transposed(a.data, a.stride), rsp_row_major(b.data, b.stride), x.rows, true);
    if (d_bias) kernels(l)->add_column_sums(l->cpu, d_bias, d_out);
}

/* Norms */

static norm_weights norm_of(const layer_work *l, slot weight) {
    return (norm_weights){l->weights.value[weight], l->weights.value[weight + 1],
                          (float)l->config->norm_epsilon};
}

static void norm_forward(const layer_work *l, matrix out, matrix residual, matrix x, slot weight) {
    kernels(l)->norm_forward(l->cpu, out, residual, x, norm_of(l, weight));
}

/* Adds to d_x, and overwrites d_out. */
static void norm_backward(const layer_work *l, matrix d_x, matrix d_out, matrix x, slot weight) {
    float *d_bias = l->weights.gradient[weight + 1];
    if (d_bias) kernels(l)->add_column_sums(l->cpu, d_bias, d_out);
    kernels(l)->norm_backward(l->cpu, d_x, d_out, x, norm_of(l, weight));
    kernels(l)->add_column_sums(l->cpu, l->weights.gradient[weight], d_out);
}

static matrix zeroed(const layer_work *l, matrix t) {
    return kernels(l)->start_rows(l->cpu, t, NO_MATRIX, NULL), t;
}

/* Dropout */

dropout_mask layer_dropout(const layer_work *l, dropout_site site) {
    return (dropout_mask){l->dropout.is_on ? l->config->dropout[site] : 0,
                          rsp_hash(rsp_hash(l->dropout.seed, (uint64_t)l->index), site), l->dropout.indices};
}

void embedding_dropout(const layer_work *l, matrix x) {
    dropout_mask mask = layer_dropout(l, DROP_EMBEDDING);
    if (mask.probability > 0) kernels(l)->drop(l->cpu, own(l, x), NO_MATRIX, own(l, x), mask);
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
    if (has_dropout) kernels(l)->drop(l->cpu, out, stream, out, mask);
}

/* The gradient of that matrix's output. */
static matrix branch_gradient(const layer_work *l, matrix d_stream, matrix branch, slot weight,
                              dropout_mask mask) {
    if (mask.probability > 0) {
        matrix d_branch = first_rows(l->memory->normed, d_stream.rows);
        return kernels(l)->drop(l->cpu, d_branch, NO_MATRIX, d_stream, mask), d_branch;
    }
    if (!l->config->norms_after) return d_stream;
    matrix copy = first_rows(l->memory->d_normed, d_stream.rows),
           d_branch = zeroed(l, first_rows(l->memory->normed, d_stream.rows));
    kernels(l)->start_rows(l->cpu, copy, d_stream, NULL);
    norm_backward(l, d_branch, copy, branch, weight);
    return d_branch;
}

/* Around attention */

static rsp_qkv split_heads(const layer_work *l, matrix qk, matrix qkv) {
    const model_config *c = l->config;
    bool interleaved = c->architecture->interleaves_qkv;
    int64_t head_stride = (interleaved ? 3 : 1) * c->head_dim,
            keys = (interleaved ? 1 : c->heads) * c->head_dim,
            values = keys + c->head_dim * (interleaved ? 1 : c->kv_heads);
    return (rsp_qkv){{qk.data, qk.stride, head_stride},
                     {qk.data + keys, qk.stride, head_stride},
                     {qkv.data + values, qkv.stride, head_stride}};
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

static void rotate(const layer_work *l, rsp_qkv qkv, float direction) {
    matrix angles = own(l, l->memory->angles);
    if (angles.width == 0) return;
    kernels(l)->rotate(l->cpu, qkv.q, l->config->heads, angles, direction);
    kernels(l)->rotate(l->cpu, qkv.k, l->config->kv_heads, angles, direction);
}

/* Forward from `qkv` to `qk`, or backward between their gradients. */
static void norm_queries_and_keys(const layer_work *l, bool backward) {
    const model_config *c = l->config;
    const saved_activations *k = saved_of(l);
    for (int64_t head = 0, heads; c->qk_norm != QK_NORM_NONE && head < c->heads + c->kv_heads;
         head += heads) {
        slot weight = head < c->heads ? QUERY_NORM : KEY_NORM;
        heads = c->qk_norm == QK_NORM_BY_HEAD ? 1 : weight == QUERY_NORM ? c->heads : c->kv_heads;
        rsp_range at = {head * c->head_dim, (head + heads) * c->head_dim};
        matrix x = matrix_columns(own(l, k->qkv), at);
        if (backward)
            norm_backward(l, zeroed(l, matrix_columns(own(l, l->memory->d_qkv), at)),
                          matrix_columns(own(l, l->memory->d_qk), at), x, weight);
        else
            norm_forward(l, matrix_columns(own(l, k->qk), at), NO_MATRIX, x, weight);
    }
}

void layer_forward_to_attention(const layer_work *l) {
    const saved_activations *k = saved_of(l);
    linear_forward(l, own(l, k->qkv), NO_MATRIX, branch_input(l, own(l, k->input), ATTENTION_NORM), QKV);
    norm_queries_and_keys(l, false);
    rotate(l, split_heads(l, k->qk, k->qkv), 1);
}

void layer_backward_from_attention(const layer_work *l) {
    const activations *a = l->memory;
    rotate(l, split_heads(l, a->d_qk, a->d_qkv), -1);
    norm_queries_and_keys(l, true);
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
    rsp_range rows;
    matrix input, up, inner, branch;
    dropout_mask mask;
} mlp_tile;

static int64_t mlp_tiles(const layer_work *l) { return rsp_divide_up(l->tokens, MLP_TILE_TOKENS); }

static mlp_tile tile_of(const layer_work *l, int64_t tile) {
    const saved_activations *k = saved_of(l);
    rsp_range rows = {rsp_cut(l->tokens, mlp_tiles(l), tile), rsp_cut(l->tokens, mlp_tiles(l), tile + 1)};
    dropout_mask mask = layer_dropout(l, DROP_MLP_OUT);
    mask.indices += rows.start;
    return (mlp_tile){rows,
                      matrix_rows(l->config->parallel_residual ? k->input : k->middle, rows),
                      l->memory->recompute ? first_rows(k->up, rsp_length(rows)) : matrix_rows(k->up, rows),
                      first_rows(l->memory->inner, rsp_length(rows)),
                      matrix_rows(k->mlp_branch, rows),
                      mask};
}

static void project_up(const layer_work *l, mlp_tile t) {
    linear_forward(l, t.up, NO_MATRIX, branch_input(l, t.input, MLP_NORM), UP);
}

static void activate(const layer_work *l, mlp_tile t) {
    kernels(l)->activate_forward(l->cpu, l->config->activation, t.inner, t.up);
}

static void mlp_forward(const layer_work *l, mlp_tile t) {
    project_up(l, t);
    activate(l, t);
    add_branch(l, matrix_rows(saved_of(l)[1].input, t.rows), matrix_rows(saved_of(l)->middle, t.rows),
               t.branch, t.inner, DOWN, MLP_NORM, t.mask);
}

static void mlp_backward(const layer_work *l, mlp_tile t) {
    matrix d_stream = matrix_rows(l->memory->d_stream, t.rows);
    if (l->memory->recompute) project_up(l, t);
    if (l->memory->recompute && l->config->norms_after) {
        activate(l, t);
        linear_forward(l, t.branch, NO_MATRIX, t.inner, DOWN);
    }
    matrix d_branch = branch_gradient(l, d_stream, t.branch, MLP_NORM, t.mask);
    linear_backward_input(l, t.inner, d_branch, DOWN, false);
    kernels(l)->activate_backward(l->cpu, l->config->activation, t.inner, t.up);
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
    if (l->memory->recompute && !parallel_residual) add_attention(l);
    for (int64_t tile = 0; tile < mlp_tiles(l); tile++) mlp_backward(l, tile_of(l, tile));
    if (!parallel_residual) add_attention_backward(l);
    if (l->memory->recompute) layer_forward_to_attention(l);
}

void final_norm_forward(const layer_work *l) {
    norm_forward(l, own(l, l->memory->normed), NO_MATRIX, own(l, saved_of(l)->input), FINAL_NORM);
}

void final_norm_backward(const layer_work *l) {
    norm_backward(l, zeroed(l, own(l, l->memory->d_stream)), own(l, l->memory->d_normed),
                  own(l, saved_of(l)->input), FINAL_NORM);
}
