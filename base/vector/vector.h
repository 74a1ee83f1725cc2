/* The thin vector layer. The build compiles a source once for each instruction set, with RSP_ISA naming the
 * set and RSP_ISA_HEADER its header, which gives:
 *
 * - vec, LANES, TILE_VECTORS: the type, its floats, and how many are side by side in a register tile.
 * - vec_load, vec_store, vec_splat: no alignment is needed.
 * - vec_add, sub, mul, div, sqrt, max: what max makes of a NaN differs by set.
 * - vec_fma(a, b, c): a b + c.
 * - vec_if_less(a, b, yes, no): by lane, and `no` for a NaN.
 * - vec_if_bit(bits, yes, no): lane i by bit i.
 * - vec_shift_23: each lane's bits, moved left into the exponent.
 * - vec_zip_low, vec_zip_high: a0 b0 a1 b1 ... from the lower or the upper halves.
 *
 * Everything else is written once, below. */
#ifndef RSP_BASE_VECTOR_H
#define RSP_BASE_VECTOR_H

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed" /* a hint to unroll is only a hint */
#endif

#include RSP_ISA_HEADER

/* FOR_THIS_ISA(table) is table_avx2 and so on. */
#define JOIN_EXPANDED(name, isa) name##_##isa
#define JOIN(name, isa) JOIN_EXPANDED(name, isa)
#define FOR_THIS_ISA(name) JOIN(name, RSP_ISA)

#define LOG2_E 1.44269504088896341F
#define LN_2 0.693147180559945309F

/* For the loop  for (i = 0; i < count; i += LANES),  with left = count - i: nothing past the end is touched.
 */
INLINE vec vec_get_or(const float *from, int64_t left, float padding) {
    if (__builtin_expect(left >= LANES, 1)) return vec_load(from);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < left ? from[i] : padding;
    return vec_load(lanes);
}

INLINE vec vec_get(const float *from, int64_t left) { return vec_get_or(from, left, 0); }

INLINE void vec_put(float *to, int64_t left, vec value) {
    if (__builtin_expect(left >= LANES, 1)) {
        vec_store(to, value);
        return;
    }
    float lanes[LANES];
    vec_store(lanes, value);
    for (int i = 0; i < left; i++) to[i] = lanes[i];
}

INLINE float vec_total(vec value) {
    float lanes[LANES];
    vec_store(lanes, value);
    UNROLL
    for (int half = LANES / 2; half > 0; half /= 2) {
        UNROLL
        for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    }
    return lanes[0];
}

INLINE float vec_dot(const float *a, const float *b, int64_t count) {
    vec sum = vec_splat(0);
    for (int64_t i = 0; i < count; i += LANES)
        sum = vec_fma(vec_get(a + i, count - i), vec_get(b + i, count - i), sum);
    return vec_total(sum);
}

/* Each perfect shuffle rotates the bits of an element's index by one, so log2(LANES) swap row and lane. */
INLINE void vec_transpose(vec rows[LANES]) {
    UNROLL
    for (int round = 1; round < LANES; round *= 2) {
        vec zipped[LANES];
        UNROLL
        for (int64_t i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = vec_zip_low(rows[i], rows[i + LANES / 2]);
            zipped[2 * i + 1] = vec_zip_high(rows[i], rows[i + LANES / 2]);
        }
        UNROLL
        for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

/* 2^x for x < 127, within 2e-7 and exact at whole numbers. A NaN stays one. Below -100 it is 0, which keeps
 * subnormal numbers, and the slow paths that they take, out of the products that follow. */
INLINE vec vec_exp2(vec x) {
    /* This sum rounds x to a whole number and leaves it, with the exponent's bias, in the lowest bits. */
    vec rounder = vec_splat(0x1.8p23F + 127), rounded = vec_add(x, rounder);
    vec fraction = vec_sub(x, vec_sub(rounded, rounder));
    vec power = vec_fma(vec_splat(0.00132647272F), fraction, vec_splat(0.00967151281F));
    power = vec_fma(power, fraction, vec_splat(0.0555073374F));
    power = vec_fma(power, fraction, vec_splat(0.240222421F));
    power = vec_fma(power, fraction, vec_splat(0.693146978F));
    power = vec_fma(power, fraction, vec_splat(1));
    return vec_if_less(x, vec_splat(-100), vec_splat(0), vec_mul(power, vec_shift_23(rounded)));
}

INLINE vec vec_sigmoid(vec x) {
    vec exponent = vec_mul(x, vec_splat(-LOG2_E)), limit = vec_splat(100), one = vec_splat(1);
    return vec_div(one, vec_add(one, vec_exp2(vec_if_less(limit, exponent, limit, exponent))));
}

/* Near 0, where 2 sigmoid(2x) - 1 cancels, it is the Taylor series. */
INLINE vec vec_tanh(vec x) {
    vec square = vec_mul(x, x);
    vec series = vec_fma(vec_splat(21844.0F / 6081075), square, vec_splat(-1382.0F / 155925));
    series = vec_fma(series, square, vec_splat(62.0F / 2835));
    series = vec_fma(series, square, vec_splat(-17.0F / 315));
    series = vec_fma(series, square, vec_splat(2.0F / 15));
    series = vec_fma(series, square, vec_splat(-1.0F / 3));
    return vec_if_less(square, vec_splat(0.25F), vec_fma(vec_mul(series, square), x, x),
                       vec_fma(vec_splat(2), vec_sigmoid(vec_add(x, x)), vec_splat(-1)));
}

#endif
