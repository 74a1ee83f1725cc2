/* Seeded random numbers, and 16-bit floats from their definition. */
#ifndef TESTS_NUMBERS_H
#define TESTS_NUMBERS_H

#include <math.h>
#include <ringspan/base.h>
#include <stdlib.h>

static inline bool full_sweep(void) {
    const char *value = getenv("RINGSPAN_TEST_FULL");
    return value && value[0] == '1';
}

/* Sanitized builds are several times slower, and the plain build runs the same tests, so their sample is
 * smaller. */
static inline bool small_sample(void) {
#ifdef __SANITIZE_ADDRESS__
    return !full_sweep();
#else
    return false;
#endif
}

/* How many cases a sweep draws. */
static inline int sweep_size(int usual, int whole) {
    return full_sweep() ? whole : small_sample() ? (usual + 3) / 4 : usual;
}

static inline void *zeros(int64_t count, size_t size) {
    void *memory = calloc((size_t)count + 1, size);
    if (!memory) abort();
    return memory;
}

static inline double uniform(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    uint64_t mixed = (*state ^ *state >> 32) * 0xd6e8feb86659fd93U;
    return (double)(mixed >> 11) * 0x1p-53;
}

static inline int64_t between(uint64_t *state, int64_t low, int64_t high) {
    return low + (int64_t)(uniform(state) * (double)(high - low + 1));
}
static inline bool one_in(uint64_t *state, int64_t odds) { return between(state, 1, odds) == 1; }

static inline double normal(uint64_t *state) {
    double radius = sqrt(-2 * log(1 - uniform(state)));
    return radius * cos(2 * M_PI * uniform(state));
}

static inline int fraction_bits(rsp_type type) { return type == RSP_BF16 ? 7 : 10; }
static inline int exponent_bias(rsp_type type) { return type == RSP_BF16 ? 127 : 15; }

static inline double decode_half(uint16_t bits, rsp_type type) {
    int places = fraction_bits(type), bias = exponent_bias(type);
    int exponent = (bits & 0x7fff) >> places, fraction = bits & ((1 << places) - 1);
    double size = exponent == 2 * bias + 1 ? (fraction ? NAN : INFINITY)
                  : exponent == 0          ? ldexp(fraction, 1 - bias - places)
                                           : ldexp(fraction + (1 << places), exponent - bias - places);
    return bits >> 15 ? -size : size;
}

static inline uint16_t encode_half(double value, rsp_type type) {
    if (isnan(value)) return 0x7fff;
    if (isinf(value)) value = copysign(1e300, value);
    int places = fraction_bits(type), bias = exponent_bias(type);
    int exponent = value == 0 || ilogb(value) < 1 - bias ? 1 - bias : ilogb(value);
    double steps = ldexp(exponent + bias - 1, places) + nearbyint(ldexp(fabs(value), places - exponent));
    return (uint16_t)((signbit(value) ? 0x8000 : 0) | (int)fmin(steps, (2 * bias + 1) << places));
}

static inline double rounded_to(double value, rsp_type type) {
    return type == RSP_F32 ? (float)value : decode_half(encode_half(value, type), type);
}

#endif
