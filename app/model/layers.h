/* The model's work besides products and attention. layers_simd.c is compiled for each instruction set.
 * All of it is threaded, and none gives other bits with another number of threads. */
#ifndef APP_MODEL_LAYERS_H
#define APP_MODEL_LAYERS_H

#include <ringspan/cpu.h>
#include <ringspan/tensor.h>

#include "base/range.h"
#include "model/config.h"

/* [rows, width], with `stride` floats from a row to the next. */
typedef struct table {
    float *data;
    int64_t rows, width, stride;
} table;

#define NO_TABLE ((table){0})

static inline table table_rows(table all, rsp_range rows) {
    return (table){all.data + rows.start * all.stride, rsp_length(rows), all.width, all.stride};
}

static inline table table_columns(table all, rsp_range columns) {
    return (table){all.data + columns.start, all.rows, rsp_length(columns), all.stride};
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
    void (*norm_forward)(rsp_cpu *cpu, table out, table residual, table x, norm_weights n);
    /* Adds to d_x, and leaves in d_out the terms of the weight's gradient. */
    void (*norm_backward)(rsp_cpu *cpu, table d_x, table d_out, table x, norm_weights n);

    /* For SWIGLU, a row of `up` is a gate and then what it scales. */
    void (*activate_forward)(rsp_cpu *cpu, activation kind, table out, table up);
    /* Replaces `up` by its gradient, and d_out by the forward pass's `out`. */
    void (*activate_backward)(rsp_cpu *cpu, activation kind, table d_out, table up);

    /* Turns the start of each of a token's heads by its row of angles; backward turns by direction -1. */
    void (*rotate)(rsp_cpu *cpu, rsp_tensor x, int64_t heads, table angles, float direction);

    /* out = residual + dropout(x), where the residual may have no data and `out` may be x. It is its own
     * backward. */
    void (*drop)(rsp_cpu *cpu, table out, table residual, table x, dropout_mask mask);

    /* out = x + bias. Either may be missing. */
    void (*start_rows)(rsp_cpu *cpu, table out, table x, const float *bias);
    void (*add_column_sums)(rsp_cpu *cpu, float *sums, table terms);

    void (*add)(rsp_cpu *cpu, float *to, const float *from, int64_t count);
    double (*sum_of_squares)(rsp_cpu *cpu, const float *values, int64_t count);
    void (*adamw)(rsp_cpu *cpu, float *values, const float *gradients, float *first, float *second,
                  int64_t count, const adamw_step *step);
} layer_kernels;

const layer_kernels *layer_kernels_for(const rsp_cpu *cpu);

/* Zeroes floats on all threads. */
void clear_floats(rsp_cpu *cpu, float *values, int64_t count);

#endif
