/* NEON on 64-bit Arm: 32 registers of 4 floats. */
#ifdef RSP_EMULATE
#include <simde/arm/neon.h>
#include <simde/x86/sse.h>
#ifndef vdivq_f32 /* Debian 12's SIMDe lacks these two */
#define vdivq_f32 simde_mm_div_ps
#define vsqrtq_f32 simde_mm_sqrt_ps
#endif
#else
#include <arm_neon.h>
#endif

typedef float32x4_t vec;
enum { LANES = 4, TILE_VECTORS = 4 };

INLINE vec vec_load(const float *from) { return vld1q_f32(from); }
INLINE void vec_store(float *to, vec a) { vst1q_f32(to, a); }
INLINE vec vec_splat(float value) { return vdupq_n_f32(value); }
INLINE vec vec_add(vec a, vec b) { return vaddq_f32(a, b); }
INLINE vec vec_sub(vec a, vec b) { return vsubq_f32(a, b); }
INLINE vec vec_mul(vec a, vec b) { return vmulq_f32(a, b); }
INLINE vec vec_div(vec a, vec b) { return vdivq_f32(a, b); }
INLINE vec vec_sqrt(vec a) { return vsqrtq_f32(a); }
INLINE vec vec_max(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec vec_if_less(vec a, vec b, vec yes, vec no) { return vbslq_f32(vcltq_f32(a, b), yes, no); }
INLINE vec vec_shift_23(vec a) { return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a), 23)); }
INLINE vec vec_zip_low(vec a, vec b) { return vzip1q_f32(a, b); }
INLINE vec vec_zip_high(vec a, vec b) { return vzip2q_f32(a, b); }

INLINE vec vec_if_bit(uint64_t bits, vec yes, vec no) {
    static const uint32_t lane_bits[LANES] = {1, 2, 4, 8};
    return vbslq_f32(vtstq_u32(vdupq_n_u32((uint32_t)bits), vld1q_u32(lane_bits)), yes, no);
}
