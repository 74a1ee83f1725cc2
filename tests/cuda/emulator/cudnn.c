/* cuDNN's attention as its documentation states it: by sizes, strides, lengths and ragged offsets. It refuses
 * what cuDNN refuses, reads past a tile's end as blocked kernels do, and leaves NaN wherever cuDNN promises
 * nothing. */
#include "cuda/cudnn/graph.h"

#include <stdio.h>
#include <string.h>

#include "base/status.h"
#include "emulator/streams.h"
#include "support/numbers.h"

enum { WORKSPACE_BYTES = 5000, BLOCK_ROWS = 128 };

struct rsp_cudnn_handle {
    cudaStream_t stream;
    int capability;
};

struct rsp_cudnn_graph {
    rsp_cudnn_shape shape;
};

typedef struct call {
    rsp_cudnn_shape shape;
    void *operands[RSP_OPERANDS], *workspace;
} call;

/* One entry of the batch. */
typedef struct tile {
    const call *call;
    int64_t entry, queries, keys;
} tile;

static void require(bool condition, const char *what) {
    if (!condition) fprintf(stderr, "cuDNN would go wrong: %s\n", what), abort();
}

static int64_t start_of(const tile *t, int tensor, int64_t head, int64_t token) {
    const rsp_cudnn_shape *s = &t->call->shape;
    rsp_extent e = rsp_extent_of(s, tensor);
    const int64_t *offsets = t->call->operands[RSP_OFFSETS + rsp_laid_like(tensor)];
    return (s->packing == RSP_RAGGED ? offsets[t->entry] : t->entry * e.strides[0]) + head * e.strides[1] +
           token * e.strides[2];
}

static float *lse_at(const tile *t, int64_t head, int64_t token) {
    return (float *)t->call->operands[RSP_CUDNN_LSE] + start_of(t, RSP_CUDNN_LSE, head, token);
}

static int64_t width_of(const tile *t, int tensor) { return rsp_extent_of(&t->call->shape, tensor).sizes[3]; }

static int64_t elements_of(const rsp_cudnn_shape *s, int tensor) {
    rsp_extent e = rsp_extent_of(s, tensor);
    return s->packing == RSP_RAGGED ? e.strides[2] * (rsp_has_keys(tensor) ? s->keys : s->queries)
                                    : e.strides[0] * s->batch;
}

/* The tile's rows of one head. If the rest of their last block has a NaN, 0 times that spoils the first. */
static double *read_rows(const tile *t, int tensor, int64_t head) {
    const rsp_cudnn_shape *s = &t->call->shape;
    int64_t width = width_of(t, tensor), count = rsp_has_keys(tensor) ? t->keys : t->queries;
    const uint16_t *data = t->call->operands[tensor];
    double *rows = zeros(count * width, sizeof *rows);
    for (int64_t token = 0; token < (count + BLOCK_ROWS - 1) / BLOCK_ROWS * BLOCK_ROWS; token++) {
        int64_t start = start_of(t, tensor, head, token);
        for (int64_t i = 0; token < count && i < width; i++)
            rows[token * width + i] = decode_half(data[start + i], s->type);
        if (token >= count && start < elements_of(s, tensor) && data[start + width - 1] == 0xffff)
            rows[0] = NAN;
    }
    return rows;
}

static void write_rows(const tile *t, int tensor, int64_t head, double *rows) {
    int64_t width = width_of(t, tensor);
    for (int64_t token = 0; token < (rsp_has_keys(tensor) ? t->keys : t->queries); token++) {
        uint16_t *row = (uint16_t *)t->call->operands[tensor] + start_of(t, tensor, head, token);
        for (int64_t i = 0; i < width; i++)
            row[i] = encode_half(rows[token * width + i], t->call->shape.type);
    }
    free(rows);
}

static bool sees(const tile *t, int64_t query, int64_t key) {
    const rsp_cudnn_shape *s = &t->call->shape;
    int64_t diagonal = query + t->keys - t->queries;
    return (!s->causal || key <= diagonal) &&
           (s->left < 0 || key >= diagonal - s->left + settings.wrong_window);
}

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static void add(double *to, const double *from, double factor, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] += factor * from[i];
}

static void forward(const tile *t, int64_t head, const double *q, const double *k, const double *v) {
    const rsp_cudnn_shape *s = &t->call->shape;
    double *out = zeros(t->queries * s->value_dim, sizeof *out), *scores = zeros(t->keys, sizeof *scores);
    for (int64_t query = 0; query < t->queries; query++) {
        double top = -INFINITY, sum = 0;
        for (int64_t key = 0; key < t->keys; key++) {
            scores[key] = sees(t, query, key) ? s->scale * dot(q + query * s->dim, k + key * s->dim, s->dim)
                                              : -INFINITY;
            top = fmax(top, scores[key]);
        }
        for (int64_t key = 0; key < t->keys; key++) sum += scores[key] = exp(scores[key] - top);
        for (int64_t key = 0; key < t->keys; key++)
            if (sees(t, query, key))
                add(out + query * s->value_dim, v + key * s->value_dim, scores[key] / sum, s->value_dim);
        *lse_at(t, head, query) = (float)(top + log(sum));
    }
    write_rows(t, RSP_CUDNN_OUT, head, out);
    free(scores);
}

static void backward(const tile *t, int64_t head, const double *q, const double *k, const double *v,
                     double *dk, double *dv) {
    const rsp_cudnn_shape *s = &t->call->shape;
    int64_t dim = s->dim, width = s->value_dim;
    double *out = read_rows(t, RSP_CUDNN_OUT, head), *d_out = read_rows(t, RSP_CUDNN_D_OUT, head);
    double *dq = zeros(t->queries * dim, sizeof *dq);
    for (int64_t query = 0; query < t->queries; query++) {
        double delta = dot(out + query * width, d_out + query * width, width), lse = *lse_at(t, head, query);
        for (int64_t key = 0; key < t->keys; key++) {
            if (!sees(t, query, key)) continue;
            double weight = exp(s->scale * dot(q + query * dim, k + key * dim, dim) - lse);
            double d_score = s->scale * weight * (dot(d_out + query * width, v + key * width, width) - delta);
            add(dq + query * dim, k + key * dim, d_score, dim);
            add(dk + key * dim, q + query * dim, d_score, dim);
            add(dv + key * width, d_out + query * width, weight, width);
        }
    }
    write_rows(t, RSP_CUDNN_DQ, head, dq);
    free(out), free(d_out);
}

static void attend(const tile *t, int64_t kv_head) {
    const rsp_cudnn_shape *s = &t->call->shape;
    double *k = read_rows(t, RSP_CUDNN_K, kv_head), *v = read_rows(t, RSP_CUDNN_V, kv_head);
    double *dk = zeros(t->keys * s->dim, sizeof *dk), *dv = zeros(t->keys * s->value_dim, sizeof *dv);
    for (int64_t group = s->heads / s->kv_heads, head = kv_head * group; head < (kv_head + 1) * group;
         head++) {
        double *q = read_rows(t, RSP_CUDNN_Q, head);
        s->backward ? backward(t, head, q, k, v, dk, dv) : forward(t, head, q, k, v);
        free(q);
    }
    if (s->backward)
        write_rows(t, RSP_CUDNN_DK, kv_head, dk), write_rows(t, RSP_CUDNN_DV, kv_head, dv);
    else
        free(dk), free(dv);
    free(k), free(v);
}

static tile tile_of(const call *c, int64_t entry) {
    const rsp_cudnn_shape *s = &c->shape;
    tile t = {c, entry, s->queries, s->keys};
    if (s->packing == RSP_WHOLE) return t;
    t.queries = ((const int32_t *)c->operands[RSP_QUERY_LENGTHS])[entry];
    t.keys = ((const int32_t *)c->operands[RSP_KEY_LENGTHS])[entry];
    require(t.queries > 0 && t.queries <= rsp_extent_of(s, RSP_CUDNN_Q).sizes[2] && t.keys > 0 &&
                t.keys <= rsp_extent_of(s, RSP_CUDNN_K).sizes[2],
            "a length is out of range");
    require(!s->causal || t.keys >= t.queries, "a query sees no key");
    for (int tensor = 0; tensor < RSP_FORWARD_TENSORS && s->packing == RSP_RAGGED; tensor++) {
        int64_t next = ((const int64_t *)c->operands[RSP_OFFSETS + tensor])[entry + 1];
        require(next == start_of(&t, tensor, 0, rsp_has_keys(tensor) ? t.keys : t.queries) &&
                    next <= elements_of(s, tensor),
                "a ragged offset is not the end of its tile, in elements");
    }
    return t;
}

static int64_t bytes_of(const rsp_cudnn_shape *s, int operand) {
    if (operand >= RSP_CUDNN_TENSORS) return operand >= RSP_OFFSETS ? 8 * (s->batch + 1) : 4 * s->batch;
    return elements_of(s, operand) * (operand == RSP_CUDNN_LSE ? 4 : 2);
}

static bool attempt_call(void *argument, bool force) {
    const call *c = argument;
    const rsp_cudnn_shape *s = &c->shape;
    (void)force;
    require(gpu_of(c->workspace, WORKSPACE_BYTES) >= 0 && (uintptr_t)c->workspace % 256 == 0,
            "the workspace is too small, or not aligned");
    memset(c->workspace, 0xff, WORKSPACE_BYTES);
    for (int operand = 0; operand < RSP_OPERANDS; operand++) {
        if (!rsp_uses(s, operand)) continue;
        require(gpu_of(c->operands[operand], bytes_of(s, operand)) >= 0 &&
                    (uintptr_t)c->operands[operand] % 16 == 0,
                "an operand is too small, or not aligned");
        if (s->backward ? operand >= RSP_CUDNN_DQ && operand <= RSP_CUDNN_DV
                        : operand == RSP_CUDNN_OUT || operand == RSP_CUDNN_LSE)
            memset(c->operands[operand], 0xff, (size_t)bytes_of(s, operand));
    }
    for (int64_t entry = 0; entry < s->batch; entry++) {
        tile t = tile_of(c, entry);
        for (int64_t kv_head = 0; kv_head < s->kv_heads; kv_head++) attend(&t, kv_head);
    }
    return true;
}

/* Stated again, since this file reads by the library's own strides: BSHD or THD, and BHS1 or TH1. */
static bool has_a_known_layout(const rsp_cudnn_shape *s, int tensor) {
    rsp_extent e = rsp_extent_of(s, tensor);
    int64_t h = e.sizes[1], n = e.sizes[2], d = e.sizes[3];
    const int64_t by_token[] = {n * h * d, d, h * d, 1}, by_head[] = {h * n, n, 1, 1};
    bool is_by_head = tensor == RSP_CUDNN_LSE && s->packing != RSP_RAGGED;
    return e.sizes[0] == s->batch &&
           memcmp(e.strides, is_by_head ? by_head : by_token, sizeof e.strides) == 0;
}

static const char *refusal_of(const rsp_cudnn_shape *s, int capability) {
    int major = capability / 10, widest = major == 9 ? 256 : 128;
    if (s->type == RSP_F32) return "fp32";
    if (s->dim % 8 || s->value_dim % 8 || (s->packing == RSP_RAGGED && (s->dim % 16 || s->value_dim % 16)))
        return "such head sizes";
    if ((s->dim > widest || s->value_dim > widest) && !(major == 10 && s->dim == 192 && s->value_dim == 128))
        return "so wide a head";
    if (s->heads % s->kv_heads) return "uneven groups of heads";
    if (s->packing == RSP_RAGGED && major != 9 && major != 10) return "ragged calls on this GPU";
    for (int tensor = 0; tensor < RSP_CUDNN_TENSORS; tensor++)
        if (!has_a_known_layout(s, tensor)) return "such strides";
    if (s->packing == RSP_WHOLE && s->causal && s->queries > s->keys)
        return "more queries than keys under a mask";
    if (s->left >= 0 && !s->causal) return "a window without a right edge";
    if (s->batch > UINT16_MAX) return "so large a batch";
    return s->backward && s->queries == 1 && s->keys == 1 ? "a backward of 1 by 1" : NULL;
}

rsp_status rsp_cudnn_handle_create(cudaStream_t stream, int capability, rsp_cudnn_handle **cudnn) {
    MAY_FAIL(RSP_FAIL(RSP_SYSTEM, "a planted error"));
    *cudnn = zeros(1, sizeof **cudnn);
    **cudnn = (rsp_cudnn_handle){stream, capability};
    return RSP_OK;
}

rsp_status rsp_cudnn_handle_destroy(rsp_cudnn_handle *cudnn) {
    free(cudnn);
    MAY_FAIL(RSP_FAIL(RSP_SYSTEM, "a planted error"));
    return RSP_OK;
}

rsp_status rsp_cudnn_graph_build(rsp_cudnn_handle *cudnn, const rsp_cudnn_shape *shape,
                                 const rsp_cudnn_graph **plan, int64_t *workspace_bytes) {
    MAY_FAIL(RSP_FAIL(RSP_SYSTEM, "a planted error"));
    const char *refusal = refusal_of(shape, cudnn->capability);
    if (refusal) return RSP_FAIL(RSP_UNSUPPORTED, "cuDNN refuses %s", refusal);
    checking_stalls++, checking_builds++;
    lock_device();
    *plan = memcpy(kept(sizeof **plan), shape, sizeof *shape);
    unlock_device();
    *workspace_bytes = WORKSPACE_BYTES;
    return RSP_OK;
}

rsp_status rsp_cudnn_graph_run(rsp_cudnn_handle *cudnn, const rsp_cudnn_graph *plan,
                               void *const operands[RSP_OPERANDS], void *workspace) {
    MAY_FAIL(RSP_FAIL(RSP_SYSTEM, "a planted error"));
    call c = {.shape = plan->shape, .workspace = workspace};
    memcpy(c.operands, operands, sizeof c.operands);
    return submit(cudnn->stream, attempt_call, &c, sizeof c) == cudaSuccess
               ? RSP_OK
               : RSP_FAIL(RSP_SYSTEM, "another GPU is current");
}
