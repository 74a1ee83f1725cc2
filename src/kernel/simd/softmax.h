/* The softmax of one row of logits. */
#ifndef RSP_KERNEL_SIMD_SOFTMAX_H
#define RSP_KERNEL_SIMD_SOFTMAX_H

#include "base/integer.h"
#include "kernel/vector/vector.h"

enum { SOFTMAX_RUN = 1024 }; /* terms summed in fp32 before they join a double */

static double softmax(float *logits, int64_t count, float weight) {
    vec maxima = vec_splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES)
        maxima = vec_max(maxima, vec_get_or(logits + i, count - i, -INFINITY));
    float lanes[LANES], maximum = -INFINITY;
    vec_store(lanes, maxima);
    for (int i = 0; i < LANES; i++) maximum = lanes[i] > maximum ? lanes[i] : maximum;

    double sum = 0;
    for (int64_t run = 0; run < count; run += SOFTMAX_RUN) {
        vec sums = vec_splat(0);
        for (int64_t i = run, end = rsp_min(run + SOFTMAX_RUN, count); i < end; i += LANES) {
            vec below = vec_sub(vec_get_or(logits + i, count - i, -INFINITY), vec_splat(maximum));
            vec power = vec_exp2(vec_mul(below, vec_splat(LOG2_E)));
            vec_put(logits + i, count - i, power);
            sums = vec_add(sums, power);
        }
        sum += vec_total(sums);
    }
    vec factor = vec_splat((float)(weight / sum));
    for (int64_t i = 0; i < count; i += LANES)
        vec_put(logits + i, count - i, vec_mul(vec_get(logits + i, count - i), factor));
    return maximum + log(sum);
}

#endif
