/* The softmax of one row of logits, and the gradient through it. */
#ifndef RSP_KERNEL_SIMD_SOFTMAX_H
#define RSP_KERNEL_SIMD_SOFTMAX_H

#include "base/vector/vector.h"
#include "kernel/kernel.h"

enum { SOFTMAX_RUN = 1024 }; /* terms summed in fp32 before they join a double */

/* How far logits lie below the maximum, in units of log 2. It stays finite, so that 0 times it is 0. */
INLINE vec depth_below(const float *logits, int64_t left, const rsp_softmax *row) {
    vec below = vec_sub(vec_get_or(logits, left, -INFINITY), vec_splat(row->maximum));
    vec depth = vec_mul(below, vec_splat((float)(M_LOG2E / row->temperature))), floor = vec_splat(-126);
    return vec_if_less(depth, floor, floor, depth);
}

static rsp_softmax softmax_forward(const float *logits, int64_t count, double temperature) {
    rsp_softmax row = {.temperature = temperature, .maximum = -INFINITY};
    vec maxima = vec_splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES)
        maxima = vec_max(maxima, vec_get_or(logits + i, count - i, -INFINITY));
    float lanes[LANES];
    vec_store(lanes, maxima);
    for (int i = 0; i < LANES; i++) row.maximum = lanes[i] > row.maximum ? lanes[i] : row.maximum;

    for (int64_t run = 0; run < count; run += SOFTMAX_RUN) {
        vec sums = vec_splat(0), depths = vec_splat(0);
        for (int64_t i = run, end = rsp_min(run + SOFTMAX_RUN, count); i < end; i += LANES) {
            vec depth = depth_below(logits + i, count - i, &row), power = vec_exp2(depth);
            sums = vec_add(sums, power);
            depths = vec_fma(power, depth, depths);
        }
        row.sum += vec_total(sums);
        row.mean += vec_total(depths);
    }
    row.mean *= M_LN2 / row.sum;
    return row;
}

/* With u = (logit - maximum) / T:  d_u = p (d_entropy (mean - u) - d_logprob), less the target's own term. */
static void softmax_backward(float *d_logits, const float *logits, int64_t count, const rsp_softmax *row,
                             double d_logprob, double d_entropy) {
    double factor = 1 / (row->sum * row->temperature);
    vec constant = vec_splat((float)(factor * (d_entropy * row->mean - d_logprob)));
    vec slope = vec_splat((float)(-factor * d_entropy * M_LN2));
    for (int64_t i = 0; i < count; i += LANES) {
        vec depth = depth_below(logits + i, count - i, row);
        vec_put(d_logits + i, count - i, vec_mul(vec_exp2(depth), vec_fma(depth, slope, constant)));
    }
}

#endif
