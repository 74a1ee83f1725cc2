/* A fragment is a lane's share of 16 rows of a tensor core's accumulator. Those of mma and of wgmma lie
 * alike: lane l holds as element 4 j + 2 i + c the row 8 i + l / 4 and the column 8 j + 2 (l % 4) + c. */
#ifndef RSP_CUDA_KERNELS_FRAGMENT_CUH
#define RSP_CUDA_KERNELS_FRAGMENT_CUH

#include "cuda/kernels/tasks.cuh"

namespace {

DEVICE int lane_index() { return static_cast<int>(threadIdx.x % 32); }
DEVICE int first_column() { return 2 * static_cast<int>(threadIdx.x % 4); }

/* Of a lane's two rows, and of its columns, which one an element has. */
DEVICE constexpr int row_in_lane(int element) { return element / 2 % 2; }
DEVICE constexpr int column_in_lane(int element) { return element / 4 * 2 + element % 2; }
DEVICE constexpr int element_at(int row, int column) { return column / 2 * 4 + 2 * row + column % 2; }

/* Where a lane's column lies in the tile. */
DEVICE int column_in_tile(int column) { return column / 2 * 8 + column % 2 + first_column(); }

/* A set of a fragment's pairs: for each of its two rows, a bit for each column. */
struct pairs {
    uint32_t of_row[2];
};

/* `row` is the lane's first in its item, here and below. */
DEVICE pairs visible_pairs(const arguments &a, const tile &at, int row) {
    if (at.bitmap == RSP_FULL_TILE) return {{~0U, ~0U}};
    const uint32_t *word = a.bitmaps[at.bitmap + row].words + threadIdx.x % 4;
    return {{__ldg(word), __ldg(word + 8 * sizeof(rsp_bitmap_row) / sizeof *word)}};
}

template <int N> DEVICE void replace_all_but(float (&x)[N], pairs kept, float value) {
    UNROLL
    for (int e = 0; e < N; e++) x[e] = kept.of_row[row_in_lane(e)] >> column_in_lane(e) & 1 ? x[e] : value;
}

template <int N> DEVICE void multiply(float (&x)[N], const float (&factors)[N]) {
    UNROLL
    for (int e = 0; e < N; e++) x[e] *= factors[e];
}

/* The result is the left operand of the next GEMM. */
template <int N> DEVICE void to_16_bits(uint32_t (&to)[N], const float (&from)[2 * N]) {
    UNROLL
    for (int i = 0; i < N; i++) to[i] = pack(from[2 * i], from[2 * i + 1]);
}

/* Over the four lanes that share a row. */
DEVICE float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(~0U, x, 1));
    return fmaxf(x, __shfl_xor_sync(~0U, x, 2));
}

DEVICE float row_sum(float x) {
    x += __shfl_xor_sync(~0U, x, 1);
    return x + __shfl_xor_sync(~0U, x, 2);
}

/* Adds `factor` times a fragment to its rows of an fp32 array, from `token` on and before `end`. */
template <int N>
DEVICE void add_to(const rsp_array &to, int token, int end, int head, int column, const float (&x)[N],
                   float factor) {
    UNROLL
    for (int i = 0; i < 2; i++) {
        if (token + 8 * i >= end) continue;
        float *row = row_of<float>(to, token + 8 * i, head) + column + first_column();
        UNROLL
        for (int j = 0; j < N / 4; j++, row += 8)
            if (column + 8 * j < static_cast<int>(to.width))
                red_add(row, x[4 * j + 2 * i] * factor, x[4 * j + 2 * i + 1] * factor);
    }
}

} // namespace

#endif
