/* The score options of the general variant. Each is a pass of its own over a fragment, behind a branch that
 * all threads take alike. OWN says what the fragment's rows are, and `own_row` is the lane's first in that
 * array. */
#ifndef RSP_CUDA_KERNELS_SCORES_CUH
#define RSP_CUDA_KERNELS_SCORES_CUH

#include "base/dropout.h"
#include "cuda/kernels/fragment.cuh"

namespace {

struct pair_indices {
    int query, key;
};

/* Of the lane's two pairs in a column, in the whole sequence. */
template <rsp_side OWN>
DEVICE void find_indices(pair_indices (&found)[2], const arguments &a, const tile &at, int own_row,
                         int column) {
    const int other = a.indices[RSP_KEYS - OWN][at.column + column_in_tile(column)];
    UNROLL
    for (int i = 0; i < 2; i++) {
        const int own = a.indices[OWN][own_row + 8 * i];
        found[i] = OWN == RSP_QUERIES ? pair_indices{own, other} : pair_indices{other, own};
    }
}

template <int N> DEVICE void apply_cap(float (&x)[N], const arguments &a) {
    UNROLL
    for (int e = 0; e < N; e++) x[e] = fast_tanh(x[e] * a.scores.cap_factor);
}

/* `capped` is what apply_cap left. */
template <int N> DEVICE void apply_slope_of_cap(float (&dx)[N], const float (&capped)[N]) {
    UNROLL
    for (int e = 0; e < N; e++) dx[e] *= fmaf(-capped[e], capped[e], 1);
}

/* Calls `modifier(query, key)` for each pair, and adds the result in units of log 2. */
template <rsp_side OWN, int N, typename Modifier>
DEVICE void add_modifier(float (&x)[N], const arguments &a, const tile &at, int own_row, Modifier modifier) {
    UNROLL
    for (int column = 0; column < N / 2; column++) {
        pair_indices pair[2];
        find_indices<OWN>(pair, a, at, own_row, column);
        UNROLL
        for (int i = 0; i < 2; i++)
            x[element_at(i, column)] =
                fmaf(modifier(pair[i].query, pair[i].key), LOG2_E, x[element_at(i, column)]);
    }
}

template <rsp_side OWN, int N>
DEVICE void add_modifiers(float (&x)[N], const arguments &a, const tile &at, int own_row) {
    const rsp_kernel_scores &s = a.scores;
    if (!s.has_modifiers) return;
    UNROLL
    for (int e = 0; e < N; e++) x[e] = __fmul_rn(x[e], s.modifier_factor);
    if (s.alibi_slopes) {
        const float slope = s.alibi_slopes[at.head];
        const int64_t offset = a.strips[at.strip].offset;
        add_modifier<OWN>(x, a, at, own_row, [=](int query, int key) {
            return __fmul_rn(-slope, fabsf(static_cast<float>(key - query + offset)));
        });
    }
    if (s.bias) {
        const float *bias = s.bias + at.head * s.bias_strides[0];
        add_modifier<OWN>(x, a, at, own_row, [&](int query, int key) {
            return bias[query / s.row_pitch * s.bias_row_stride + query % s.row_pitch * s.bias_strides[1] +
                        key % s.row_pitch * s.bias_strides[2]];
        });
    }
}

DEVICE bool has_dropout(const arguments &a) { return a.scores.dropout_threshold > 0; }

/* The pairs that dropout keeps, of a fragment with N elements. */
template <rsp_side OWN, int N> DEVICE pairs kept_pairs(const arguments &a, const tile &at, int own_row) {
    pairs kept = {};
    NO_UNROLL
    for (int column = 0; column < N / 2; column++) {
        pair_indices pair[2];
        find_indices<OWN>(pair, a, at, own_row, column);
        UNROLL
        for (int i = 0; i < 2; i++) {
            const uint64_t stream =
                rsp_dropout_stream(a.scores.dropout_seed, a.first_head + at.head, pair[i].query);
            const uint32_t draw = rsp_dropout_draw(stream, stream >> 32, pair[i].key);
            kept.of_row[i] |= static_cast<uint32_t>(draw >= a.scores.dropout_threshold) << column;
        }
    }
    return kept;
}

/* What a kept pair weighs. Kernels apply it to their sums. */
template <rsp_variant VARIANT> DEVICE float dropout_factor(const arguments &a) {
    return VARIANT == RSP_GENERAL ? a.scores.dropout_factor : 1;
}

} // namespace

#endif
