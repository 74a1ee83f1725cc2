/* What attention computes on: strided tensors, and the options that shape its scores. */
#ifndef RINGSPAN_TENSOR_H
#define RINGSPAN_TENSOR_H

#include <ringspan/base.h>

RSP_BEGIN_DECLARATIONS

#define RSP_MAX_HEAD_DIM 256

/* A rank's [tokens, heads, dim]. Strides count elements, and the last dimension is contiguous. */
typedef struct rsp_tensor {
    void *data;
    int64_t token_stride, head_stride;
} rsp_tensor;

static inline rsp_tensor rsp_token_major(const void *data, int64_t heads, int64_t dim) {
    rsp_tensor tensor = {(void *)data, heads * dim, dim};
    return tensor;
}

static inline rsp_tensor rsp_head_major(const void *data, int64_t tokens, int64_t dim) {
    rsp_tensor tensor = {(void *)data, dim, tokens * dim};
    return tensor;
}

/* score = softcap tanh(scale q.k / softcap) - slope |distance| + bias. Every rank passes the same values.
 * Start from RSP_SCORES_DEFAULTS; pointers may be NULL. */
typedef struct rsp_scores {
    size_t size;
    float scale;               /* NAN, the default, is 1 / sqrt(dim) */
    float softcap;             /* 0 for none */
    const float *alibi_slopes; /* [heads] */
    const float *sinks;        /* [heads]: a logit that joins the softmax's sum and has no value */
    /* bias[head * bias_strides[0] + query * bias_strides[1] + key * bias_strides[2]], by global indices.
     * A stride may be 0 or negative. The bias is a constant: it gets no gradient. */
    const float *bias;
    int64_t bias_strides[3];
    float dropout;         /* the probability of dropping a pair, in [0, 1) */
    uint64_t dropout_seed; /* the same in backward; another for each layer and step */
} rsp_scores;

#define RSP_SCORES_DEFAULTS \
    { sizeof(rsp_scores), __builtin_nanf(""), 0, NULL, NULL, NULL, {0, 0, 0}, 0, 0 }

RSP_END_DECLARATIONS
#endif
