/* What one of cuDNN's plans is built for, and how its operands lie in memory. */
#ifndef RSP_CUDA_CUDNN_SHAPE_H
#define RSP_CUDA_CUDNN_SHAPE_H

#include <ringspan/base.h>

/* How a call's tiles lie in its rows, which are [rows, heads, width] without gaps. */
typedef enum rsp_packing {
    RSP_WHOLE,  /* one tile, of exactly `queries` by `keys` */
    RSP_PADDED, /* each tile has `queries` and `keys` rows, and tables of lengths say how many count */
    RSP_RAGGED, /* tiles follow each other in so many rows, and further tables say where each starts */
} rsp_packing;

typedef struct rsp_cudnn_shape {
    int64_t batch, queries, keys;
    int64_t longest; /* if not 0, no ragged tile has more queries or keys, which makes the grid smaller */
    int64_t heads, kv_heads, dim, value_dim;
    /* With `causal`, a tile's last query sees its last key, and `left` keys before it, or all for -1. */
    int64_t left;
    bool causal, backward;
    rsp_type type;
    rsp_packing packing;
    float scale;
} rsp_cudnn_shape;

static inline bool rsp_same_shape(const rsp_cudnn_shape *a, const rsp_cudnn_shape *b) {
    return a->batch == b->batch && a->queries == b->queries && a->keys == b->keys &&
           a->longest == b->longest && a->heads == b->heads && a->kv_heads == b->kv_heads &&
           a->dim == b->dim && a->value_dim == b->value_dim && a->left == b->left && a->causal == b->causal &&
           a->backward == b->backward && a->type == b->type && a->packing == b->packing &&
           a->scale == b->scale;
}

typedef enum rsp_operand {
    RSP_CUDNN_Q,
    RSP_CUDNN_K,
    RSP_CUDNN_V,
    RSP_CUDNN_OUT,
    RSP_CUDNN_LSE, /* fp32, in natural logarithms */
    RSP_FORWARD_TENSORS,
    RSP_CUDNN_D_OUT = RSP_FORWARD_TENSORS,
    RSP_CUDNN_DQ,
    RSP_CUDNN_DK,
    RSP_CUDNN_DV,
    RSP_CUDNN_TENSORS,
    RSP_QUERY_LENGTHS = RSP_CUDNN_TENSORS, /* int32 [batch] */
    RSP_KEY_LENGTHS,
    RSP_OFFSETS, /* one table for each forward tensor: int64 [batch + 1], in elements */
    RSP_OPERANDS = RSP_OFFSETS + RSP_FORWARD_TENSORS,
} rsp_operand;

/* A gradient lies as its tensor does. */
static inline rsp_operand rsp_laid_like(int tensor) {
    int like = tensor == RSP_CUDNN_D_OUT ? RSP_CUDNN_OUT
               : tensor >= RSP_CUDNN_DQ  ? tensor - RSP_CUDNN_DQ
                                         : tensor;
    return (rsp_operand)like;
}

static inline bool rsp_has_keys(int tensor) {
    return rsp_laid_like(tensor) == RSP_CUDNN_K || rsp_laid_like(tensor) == RSP_CUDNN_V;
}

static inline bool rsp_uses(const rsp_cudnn_shape *shape, int operand) {
    if (operand < RSP_CUDNN_TENSORS) return operand < RSP_FORWARD_TENSORS || shape->backward;
    return operand < RSP_OFFSETS ? shape->packing != RSP_WHOLE : shape->packing == RSP_RAGGED;
}

static inline int64_t rsp_rows_of(const rsp_cudnn_shape *shape, bool keys) {
    return (keys ? shape->keys : shape->queries) * (shape->packing == RSP_RAGGED ? 1 : shape->batch);
}

/* In cuDNN's order: batch, heads, tokens, width. Strides count elements. */
typedef struct rsp_extent {
    int64_t sizes[4], strides[4];
} rsp_extent;

/* The log-sum-exp is the exception: cuDNN takes it token by token only in a ragged call. */
static inline rsp_extent rsp_extent_of(const rsp_cudnn_shape *shape, int tensor) {
    rsp_operand like = rsp_laid_like(tensor);
    int64_t heads = rsp_has_keys(like) ? shape->kv_heads : shape->heads;
    int64_t tokens = rsp_has_keys(like) ? shape->keys : shape->queries;
    if (shape->longest > 0 && shape->longest < tokens) tokens = shape->longest;
    int64_t width = like == RSP_CUDNN_LSE ? 1 : like <= RSP_CUDNN_K ? shape->dim : shape->value_dim;
    rsp_extent extent = {{shape->batch, heads, tokens, width},
                         {tokens * heads * width, width, heads * width, 1}};
    if (like == RSP_CUDNN_LSE && shape->packing != RSP_RAGGED)
        extent.strides[1] = tokens, extent.strides[2] = 1;
    return extent;
}

#endif
