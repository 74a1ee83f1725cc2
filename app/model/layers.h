/* The model's work besides products and attention. layers_simd.c is compiled for each instruction set.
 * All of it is threaded, and none gives other bits with another number of threads. */
#ifndef APP_MODEL_LAYERS_H
#define APP_MODEL_LAYERS_H

#include "kernel/kernel.h"

/* [rows, width], dense. */
typedef struct table {
    float *data;
    int64_t rows, width;
} table;

static inline table table_rows(table all, rsp_range rows) {
    return (table){all.data + rows.start * all.width, rsp_length(rows), all.width};
}

typedef struct adamw_step {
    float gradient_scale, beta1, beta2, rest1, rest2; /* rest = 1 - beta, taken in double precision */
    float kept;                                       /* 1 - lr weight_decay */
    float step_size, second_scale, epsilon;           /* with the bias corrections */
} adamw_step;

typedef struct layer_kernels {
    void (*norm_forward)(rsp_pool *pool, table out, table x, const float *weight, float epsilon);
    /* Adds to d_x, and leaves in d_out the terms of the weight's gradient. */
    void (*norm_backward)(rsp_pool *pool, table d_x, table d_out, table x, const float *weight,
                          float epsilon);

    /* out = silu(gate) up, where a row of gate_up is a gate and then an up. */
    void (*swiglu_forward)(rsp_pool *pool, table out, table gate_up);
    /* Replaces gate_up by its gradient, and d_out by the forward pass's `out`. */
    void (*swiglu_backward)(rsp_pool *pool, table d_out, table gate_up);

    /* Turns each row's first `heads` heads by its row of angles; backward turns by direction -1. */
    void (*rotate)(rsp_pool *pool, table qkv, int64_t heads, table angles, float direction);

    /* out = x + bias. Either may be NULL. */
    void (*start_rows)(rsp_pool *pool, table out, const float *x, const float *bias);
    void (*add_column_sums)(rsp_pool *pool, float *sums, table terms);

    double (*sum_of_squares)(rsp_pool *pool, const float *values, int64_t count);
    void (*adamw)(rsp_pool *pool, float *values, const float *gradients, float *first, float *second,
                  int64_t count, const adamw_step *step);
} layer_kernels;

const layer_kernels *layer_kernels_for(const rsp_cpu *cpu);

/* Zeroes floats on all threads. */
void clear_floats(rsp_cpu *cpu, float *values, int64_t count);

#endif
