/* Declares the GPU's kernels. device/device.h says what those with an operation's name do. */
#ifndef APP_GPU_KERNELS_H
#define APP_GPU_KERNELS_H

#include "gpu/queue.h"

RSP_BEGIN_DECLARATIONS

/* elementwise.cu */
void gpu_copy(device *d, matrix out, matrix x);
void gpu_add(device *d, float *to, const float *from, int64_t count);
void gpu_activate_forward(device *d, activation kind, matrix out, matrix up);
void gpu_activate_backward(device *d, activation kind, matrix d_out, matrix up);
void gpu_drop(device *d, matrix out, matrix residual, matrix x, dropout_mask mask);
void gpu_adamw(device *d, adamw_arrays a, adamw_step step);

/* embedding.cu */
void gpu_take_rows(device *d, matrix out, matrix addend, matrix table, const int64_t *indices);
void gpu_add_rows(device *d, matrix table, matrix rows, const int64_t *indices, int64_t skipped);

/* norms.cu */
void gpu_norm_forward(device *d, matrix out, matrix residual, matrix x, norm_weights n);
void gpu_norm_backward(device *d, matrix d_x, matrix d_out, matrix x, norm_weights n);

/* rope.cu */
void gpu_fill_angles(device *d, matrix angles, const rope_frequencies *rope, const int64_t *positions);
void gpu_rotate_forward(device *d, rotation all);
void gpu_rotate_backward(device *d, rotation all);

/* sums.cu. The first takes a row of `terms` as so many rows side by side. */
void gpu_add_folded_sums(device *d, float *sums, matrix terms, int64_t folds);
void gpu_add_column_sums(device *d, float *sums, matrix terms);
void gpu_sum_squares(device *d, double *sum, const float *values, int64_t count);

/* softmax.cu, on a chunk of logits. The arrays are by row, and those of the loss may be NULL. */
typedef struct softmax_work {
    matrix logits, d_logits;
    float scale; /* 1 / temperature */
    const int64_t *targets;
    void *statistics; /* which forward leaves for backward */
    float *logprobs, *entropy;
    const float *d_logprobs, *d_entropy;
} softmax_work;

void gpu_softmax_forward(device *d, softmax_work w);
void gpu_softmax_backward(device *d, softmax_work w);
void gpu_fill_missing(device *d, float *values, const float *logprobs, int64_t count);
void gpu_rate_terms(device *d, uint64_t *worst, const float *logprobs, const float *d_logprobs,
                    const int64_t *samples, int64_t first_sample, int64_t count);

RSP_END_DECLARATIONS
#endif
