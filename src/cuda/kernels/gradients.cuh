/* Backward's arithmetic on a tile: from products q.k to probabilities, and from products d_out.v to the
 * gradients of the scores, which still lack the scale. */
#ifndef RSP_CUDA_KERNELS_GRADIENTS_CUH
#define RSP_CUDA_KERNELS_GRADIENTS_CUH

#include "cuda/kernels/scores.cuh"

namespace {

/* A query's log-sum-exp in units of log 2, and its delta. Under +inf, every probability of one that saw no
 * key is 0. */
DEVICE float2 statistics_of(const arguments &a, int token, int head) {
    const float *row =
        row_of<float>(a.statistics, min(token, static_cast<int>(a.statistics.tokens) - 1), head);
    const float2 given = *reinterpret_cast<const float2 *>(row);
    return given.x == -INFINITY ? make_float2(INFINITY, 0) : make_float2(given.x * LOG2_E, given.y);
}

/* Those of a tile whose columns are queries, in shared memory. */
template <int QUERIES> struct alignas(8) column_statistics {
    float lses[QUERIES], deltas[QUERIES];

    DEVICE void set(int column, float2 statistics) {
        lses[column] = statistics.x, deltas[column] = statistics.y;
    }
    DEVICE float lse(int element) const { return of(lses, element); }
    DEVICE float delta(int element) const { return of(deltas, element); }

    static DEVICE float of(const float *values, int element) {
        const float2 two = *reinterpret_cast<const float2 *>(values + column_in_tile(element / 4 * 2));
        return element % 2 ? two.y : two.x;
    }
};

/* Those of a lane whose rows are queries. */
struct row_statistics {
    float2 rows[2];

    DEVICE float lse(int element) const { return rows[row_in_lane(element)].x; }
    DEVICE float delta(int element) const { return rows[row_in_lane(element)].y; }
};

template <int N, typename Statistics>
DEVICE void to_probabilities(float (&x)[N], const arguments &a, const tile &at, pairs visible,
                             const Statistics &statistics) {
    if (at.bitmap != RSP_FULL_TILE) replace_all_but(x, visible, -INFINITY);
    UNROLL
    for (int e = 0; e < N; e++) x[e] = fast_exp2(fmaf(x[e], a.scores.factor, -statistics.lse(e)));
}

template <rsp_variant VARIANT, int N, typename Statistics>
DEVICE void subtract_delta(float (&dx)[N], const arguments &a, const Statistics &statistics) {
    UNROLL
    for (int e = 0; e < N; e++) dx[e] = fmaf(dx[e], dropout_factor<VARIANT>(a), -statistics.delta(e));
}

/* All of it, in place. What dropout drops ends as 0 in `x`. */
template <rsp_variant VARIANT, rsp_side OWN, int N, typename Statistics>
DEVICE void differentiate(float (&x)[N], float (&dx)[N], const arguments &a, const tile &at, int own_row,
                          pairs visible, const Statistics &statistics) {
    const bool drops = VARIANT == RSP_GENERAL && has_dropout(a);
    const pairs kept = drops ? kept_pairs<OWN, N>(a, at, own_row) : pairs{};
    if (drops) replace_all_but(dx, kept, 0);
    subtract_delta<VARIANT>(dx, a, statistics);
    if (VARIANT == RSP_GENERAL && a.scores.is_capped) apply_cap(x, a), apply_slope_of_cap(dx, x);
    if (VARIANT == RSP_GENERAL) add_modifiers<OWN>(x, a, at, own_row);
    to_probabilities(x, a, at, visible, statistics);
    multiply(dx, x);
    if (drops) replace_all_but(x, kept, 0);
}

/* Adds a task's sums to the gradient of its own rows. */
DEVICE void add_to_own_rows(const rsp_array &gradient, const task &t, int row, int head,
                            const float (&sums)[DIM / 2], float factor) {
    add_to(gradient, t.item.row + row, t.item.row + t.item.rows, head, 0, sums, factor);
}

} // namespace

#endif
