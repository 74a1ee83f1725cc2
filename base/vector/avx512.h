/* AVX-512F: 32 registers of 16 floats. */
#ifdef RSP_EMULATE
#include <simde/x86/avx512.h>
typedef simde__mmask16 lane_mask;
#else
#include <immintrin.h>
typedef __mmask16 lane_mask;
#endif

typedef __m512 vec;
enum { LANES = 16, TILE_VECTORS = 4 };

INLINE vec vec_load(const float *from) { return _mm512_loadu_ps(from); }
INLINE void vec_store(float *to, vec a) { _mm512_storeu_ps(to, a); }
INLINE vec vec_splat(float value) { return _mm512_set1_ps(value); }
INLINE vec vec_add(vec a, vec b) { return _mm512_add_ps(a, b); }
INLINE vec vec_sub(vec a, vec b) { return _mm512_sub_ps(a, b); }
INLINE vec vec_mul(vec a, vec b) { return _mm512_mul_ps(a, b); }
INLINE vec vec_div(vec a, vec b) { return _mm512_div_ps(a, b); }
INLINE vec vec_sqrt(vec a) { return _mm512_sqrt_ps(a); }
INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vec_if_bit(uint64_t bits, vec yes, vec no) {
    return _mm512_mask_blend_ps((lane_mask)bits, no, yes);
}
INLINE vec vec_if_less(vec a, vec b, vec yes, vec no) {
    return vec_if_bit(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), yes, no);
}
INLINE vec vec_shift_23(vec a) { return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23)); }

INLINE vec vec_zip_low(vec a, vec b) {
    return _mm512_permutex2var_ps(a, _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0),
                                  b);
}

INLINE vec vec_zip_high(vec a, vec b) {
    return _mm512_permutex2var_ps(
        a, _mm512_set_epi32(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8), b);
}
