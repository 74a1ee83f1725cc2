/* Declares the decoder's kernels other than GEMM and attention. All are threaded, and give the same bits with
 * any number of threads. */
#ifndef APP_ENGINE_KERNELS_H
#define APP_ENGINE_KERNELS_H

#include <ringspan/cpu.h>
#include <ringspan/tensor.h>

#include "base/range.h"
#include "model/config.h"

/* [rows, width], with `stride` floats from a row to the next. */
typedef struct matrix {
    float *data;
    int64_t rows, width, stride;
} matrix;

#define NO_MATRIX ((matrix){0})

static inline matrix matrix_rows(matrix all, rsp_range rows) {
    return (matrix){all.data + rows.start * all.stride, rsp_length(rows), all.width, all.stride};
}

static inline matrix matrix_columns(matrix all, rsp_range columns) {
    return (matrix){all.data + columns.start, all.rows, rsp_length(columns), all.stride};
}

/* RMSNorm, or with a bias LayerNorm. */
typedef struct norm_weights {
    const float *weight, *bias;
    float epsilon;
} norm_weights;

/* Whether an element is dropped follows from the seed, its token's index and its column. */
typedef struct dropout_mask {
    float probability;
    uint64_t seed;
    const int64_t *indices; /* by row of the matrix */
} dropout_mask;

typedef struct adamw_step {
    float gradient_scale, beta1, beta2, rest1, rest2; /* rest = 1 - beta, taken in double precision */
    float kept;                                       /* 1 - lr weight_decay */
    float step_size, second_scale, epsilon;           /* with the bias corrections */
} adamw_step;

typedef struct layer_kernels {
    /* out = residual + norm(x), where the residual may have no data. */
    void (*norm_forward)(rsp_cpu *cpu, matrix out, matrix residual, matrix x, norm_weights n);
    /* Adds to d_x, and leaves in d_out the terms of the weight's gradient. */
    void (*norm_backward)(rsp_cpu *cpu, matrix d_x, matrix d_out, matrix x, norm_weights n);

    /* For SWIGLU, a row of `up` is a gate and then what it scales. */
    void (*activate_forward)(rsp_cpu *cpu, activation kind, matrix out, matrix up);
    /* Replaces `up` by its gradient, and d_out by the forward pass's `out`. */
    void (*activate_backward)(rsp_cpu *cpu, activation kind, matrix d_out, matrix up);

    /* Applies RoPE to the first part of each head, with the token's row of angles. Backward passes a
     * direction of -1. */
    void (*rotate)(rsp_cpu *cpu, rsp_tensor x, int64_t heads, matrix angles, float direction);

    /* out = residual + dropout(x), where the residual may have no data and `out` may be x. The same function
     * computes backward. */
    void (*drop)(rsp_cpu *cpu, matrix out, matrix residual, matrix x, dropout_mask mask);

    /* out = x + bias. Either may be missing. */
    void (*start_rows)(rsp_cpu *cpu, matrix out, matrix x, const float *bias);
    void (*add_column_sums)(rsp_cpu *cpu, float *sums, matrix terms);

    void (*add)(rsp_cpu *cpu, float *to, const float *from, int64_t count);
    double (*sum_of_squares)(rsp_cpu *cpu, const float *values, int64_t count);
    void (*adamw)(rsp_cpu *cpu, float *values, const float *gradients, float *first, float *second,
                  int64_t count, const adamw_step *step);
} layer_kernels;

const layer_kernels *layer_kernels_for(const rsp_cpu *cpu);

/* Zeroes floats on all threads. */
void clear_floats(rsp_cpu *cpu, float *values, int64_t count);

#endif
