/* Plain C, for every other processor. Four lanes, so that a compiler can use whatever vectors there are. */
#include "base/half.h"

enum { LANES = 4, TILE_VECTORS = 2 };
typedef struct vec {
    float lane[LANES];
} vec;

#define RETURN_LANES(expression)                                   \
    vec result;                                                    \
    UNROLL                                                         \
    for (int i = 0; i < LANES; i++) result.lane[i] = (expression); \
    return result

INLINE vec vec_load(const float *from) { RETURN_LANES(from[i]); }
INLINE void vec_store(float *to, vec a) { memcpy(to, a.lane, sizeof a.lane); }
INLINE vec vec_splat(float value) { RETURN_LANES(value); }
INLINE vec vec_add(vec a, vec b) { RETURN_LANES(a.lane[i] + b.lane[i]); }
INLINE vec vec_sub(vec a, vec b) { RETURN_LANES(a.lane[i] - b.lane[i]); }
INLINE vec vec_mul(vec a, vec b) { RETURN_LANES(a.lane[i] * b.lane[i]); }
INLINE vec vec_div(vec a, vec b) { RETURN_LANES(a.lane[i] / b.lane[i]); }
INLINE vec vec_sqrt(vec a) { RETURN_LANES(sqrtf(a.lane[i])); }
INLINE vec vec_max(vec a, vec b) { RETURN_LANES(a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
INLINE vec vec_fma(vec a, vec b, vec c) { RETURN_LANES(a.lane[i] * b.lane[i] + c.lane[i]); }
INLINE vec vec_if_less(vec a, vec b, vec yes, vec no) {
    RETURN_LANES(a.lane[i] < b.lane[i] ? yes.lane[i] : no.lane[i]);
}
INLINE vec vec_if_bit(uint64_t bits, vec yes, vec no) {
    RETURN_LANES(bits >> i & 1 ? yes.lane[i] : no.lane[i]);
}
INLINE vec vec_shift_23(vec a) { RETURN_LANES(rsp_bits_float(rsp_float_bits(a.lane[i]) << 23)); }
INLINE vec vec_zip_low(vec a, vec b) { RETURN_LANES(i % 2 ? b.lane[i / 2] : a.lane[i / 2]); }
INLINE vec vec_zip_high(vec a, vec b) { RETURN_LANES(i % 2 ? b.lane[2 + i / 2] : a.lane[2 + i / 2]); }
