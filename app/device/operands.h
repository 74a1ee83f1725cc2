/* Declares what a device computes on. Pointers are to its own memory. */
#ifndef APP_DEVICE_OPERANDS_H
#define APP_DEVICE_OPERANDS_H

#include <ringspan/logprobs.h>
#include <ringspan/objective.h>
#include <ringspan/tensor.h>

#include "base/half.h"
#include "base/range.h"

/* [rows, width], with `stride` elements from a row to the next. */
typedef struct matrix {
    void *data;
    int64_t rows, width, stride;
    rsp_type type;
    bool is_transposed; /* only for a GEMM's operand; the sizes stay as it is stored */
} matrix;

static const matrix NO_MATRIX = {NULL, 0, 0, 0, RSP_F32, false};

static inline matrix matrix_of(const void *data, rsp_type type, int64_t rows, int64_t width) {
    matrix made = {(void *)data, rows, width, width, type, false};
    return made;
}

static inline void *matrix_at(matrix all, int64_t i, int64_t j) {
    return all.data ? (char *)all.data + (i * all.stride + j) * rsp_type_bytes(all.type) : NULL;
}

static inline int64_t matrix_bytes(matrix all) { return all.rows * all.stride * rsp_type_bytes(all.type); }

static inline matrix matrix_rows(matrix all, int64_t first, int64_t count) {
    return all.data = matrix_at(all, first, 0), all.rows = count, all;
}

static inline matrix matrix_columns(matrix all, int64_t first, int64_t count) {
    return all.data = matrix_at(all, 0, first), all.width = count, all;
}

static inline matrix transposed(matrix all) { return all.is_transposed = !all.is_transposed, all; }

/* RMSNorm, or with a bias LayerNorm. */
typedef struct norm_weights {
    const float *weight, *bias;
    float epsilon;
} norm_weights;

typedef enum activation { SWIGLU, GELU, GELU_TANH } activation;

typedef struct rope_frequencies {
    int64_t count;                             /* half of the rotated part of a head; 0 without RoPE */
    double per_position[RSP_MAX_HEAD_DIM / 2]; /* in radians */
    double amplitude;                          /* YaRN also scales cosines and sines */
} rope_frequencies;

/* RoPE on queries or keys. As in transformers, element i of a head's rotated part pairs with element i of
 * that part's second half. The matrices are the first head's. */
typedef struct rotation {
    matrix heads; /* which are rotated in place; in backward, their gradient */
    int64_t count, head_stride;
    matrix angles; /* a token's cosines, and then its sines */
    /* With a weight, each head is first made from `x` by RMSNorm, and all of it is rotated. Backward then
     * writes d_x, adds to d_weight, and overwrites `heads`. */
    norm_weights norm;
    matrix x, d_x;
    float *d_weight;
} rotation;

/* Whether an element is dropped follows from the seed, its token's index and its column. */
typedef struct dropout_mask {
    float probability;
    uint64_t seed;
    const int64_t *indices; /* by row of the matrix */
} dropout_mask;

/* The output head on a shard. Token rows[i] predicts targets[i], and those two arrays are the host's. */
typedef struct head_work {
    matrix states, weight;
    matrix d_states, d_weight; /* which backward adds to; without data there is none */
    double temperature;
    int64_t count;
    const int64_t *rows, *targets;
} head_work;

/* What a step adds up on the device, and the host reads once. */
typedef struct step_totals {
    rsp_metrics metrics; /* this rank's share */
    double squares;      /* of its gradients */
    uint64_t worst_term; /* the highest term_rating */
} step_totals;

/* Rates a loss term by its gradient's size, and has its sample's number in the low half. A term whose own
 * log-prob is not finite is the model's fault, and is rated 0. */
RSP_INLINE uint64_t term_rating(float logprob, float d_logprob, int64_t number) {
    const uint32_t infinity = 0x7f800000, magnitude = 0x7fffffff;
    uint32_t size = rsp_float_bits(d_logprob) & magnitude;
    if ((rsp_float_bits(logprob) & magnitude) >= infinity) return 0;
    return (uint64_t)(size < infinity ? size : infinity) << 32 | ~(uint32_t)number;
}

/* All of one size, and in fp32 but for `rounded`, which may be `values`. */
typedef struct adamw_arrays {
    matrix values, rounded, gradients, first, second;
} adamw_arrays;

typedef struct adamw_step {
    float gradient_scale, beta1, beta2, rest1, rest2; /* rest = 1 - beta, taken in double precision */
    float kept;                                       /* 1 - lr weight_decay */
    float step_size, second_scale, epsilon;           /* with the bias corrections */
} adamw_step;

#endif
