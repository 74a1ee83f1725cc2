/* The two 16-bit floats. Narrowing rounds to nearest even. Written without branches, so that loops vectorise.
 */
#ifndef RSP_BASE_HALF_H
#define RSP_BASE_HALF_H

#include <ringspan/base.h>
#include <string.h>

#include "base/integer.h"

RSP_INLINE int64_t rsp_type_bytes(rsp_type type) { return type == RSP_F32 ? 4 : 2; }

RSP_INLINE uint32_t rsp_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

RSP_INLINE float rsp_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

RSP_INLINE float rsp_from_bf16(uint16_t half) { return rsp_bits_float((uint32_t)half << 16); }

RSP_INLINE uint16_t rsp_to_bf16(float value) {
    uint32_t bits = rsp_float_bits(value);
    uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (uint16_t)(((bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : rounded) >> 16);
}

RSP_INLINE float rsp_from_f16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fffU;
    uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224U : 112U) << 23);
    uint32_t subnormal = rsp_float_bits((float)(int32_t)magnitude * 0x1p-24F);
    return rsp_bits_float(sign | (magnitude < 0x400 ? subnormal : normal));
}

RSP_INLINE uint16_t rsp_to_f16(float value) {
    uint32_t bits = rsp_float_bits(value), magnitude = bits & 0x7fffffff;
    uint32_t normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* Floats near 0.5 are 2^-24 apart, as subnormal halves are: the addition does the rounding. */
    uint32_t subnormal = rsp_float_bits(rsp_bits_float(magnitude) + 0.5F) - rsp_float_bits(0.5F);
    uint32_t beyond = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    uint32_t half = magnitude < 113U << 23 ? subnormal : magnitude < 143U << 23 ? normal : beyond;
    return (uint16_t)((bits >> 16 & 0x8000) | half);
}

/* `from` is aligned to its type. */
RSP_INLINE void rsp_widen(float *__restrict to, const void *__restrict from, rsp_type type, int64_t count) {
    const uint16_t *halves = (const uint16_t *)from;
    if (type == RSP_F32)
        memcpy(to, from, (size_t)count * sizeof *to);
    else if (type == RSP_BF16)
        for (int64_t i = 0; i < count; i++) to[i] = rsp_from_bf16(halves[i]);
    else
        for (int64_t i = 0; i < count; i++) to[i] = rsp_from_f16(halves[i]);
}

RSP_INLINE void rsp_narrow(void *__restrict to, rsp_type type, const float *__restrict from, int64_t count) {
    uint16_t *halves = (uint16_t *)to;
    if (type == RSP_F32)
        memcpy(to, from, (size_t)count * sizeof *from);
    else if (type == RSP_BF16)
        for (int64_t i = 0; i < count; i++) halves[i] = rsp_to_bf16(from[i]);
    else
        for (int64_t i = 0; i < count; i++) halves[i] = rsp_to_f16(from[i]);
}

#endif
