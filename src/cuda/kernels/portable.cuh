/* What the two kernels for every GPU from sm_80 on share. A thread block of four warps does one task by mma,
 * in at most 99 KB of shared memory. Each tile needs two operands of the other side, and loads one while it
 * multiplies by the other. */
#ifndef RSP_CUDA_KERNELS_PORTABLE_CUH
#define RSP_CUDA_KERNELS_PORTABLE_CUH

#include "cuda/kernels/fragment.cuh"

namespace {

constexpr int WARPS = 4, THREADS = 32 * WARPS, CHUNKS = DIM / 8;

template <int ROWS> struct shared_tile { uint4 chunks[ROWS][CHUNKS]; };

/* Where a row's 16-byte chunk lies in its tile. The swizzle keeps ldmatrix free of bank conflicts. */
DEVICE int chunk_at(int row, int chunk) { return row * CHUNKS + (chunk ^ row % 8); }

DEVICE int warp_index() { return static_cast<int>(threadIdx.x / 32); }

/* Starts to load the rows from `first` on. What lies outside the array becomes zeros. */
template <int ROWS> DEVICE void load(shared_tile<ROWS> &to, const rsp_array &from, int head, int first) {
    constexpr int STEP = THREADS / CHUNKS;
    const int row = static_cast<int>(threadIdx.x / CHUNKS), chunk = static_cast<int>(threadIdx.x % CHUNKS);
    const int rows =
        8 * chunk < static_cast<int>(from.width) ? static_cast<int>(from.tokens) - first - row : 0;
    const uint16_t *source = row_of<uint16_t>(from, first + row, head) + 8 * chunk;
    UNROLL
    for (int i = 0; i < ROWS; i += STEP, source += STEP * from.token_stride)
        cp_async(to.chunks[0] + chunk_at(row + i % 8, chunk) + i / 8 * 8 * CHUNKS, source, i < rows);
}

/* The address that a lane gives ldmatrix, for 16 rows from `row` on and the 16 columns of part `k`. */
template <int ROWS> DEVICE const uint4 *square_at(const shared_tile<ROWS> &tile, int row, int k) {
    return tile.chunks[row] + chunk_at(lane_index() % 16, 2 * (k % 4) + lane_index() / 16) + k / 4 * 8;
}

/* d = a b^T, for M times 16 rows of `a` from `row` on. */
template <int M, int A_ROWS, int B_ROWS>
DEVICE void gemm_abt(float (&d)[M][B_ROWS / 2], const shared_tile<A_ROWS> &a, int row,
                     const shared_tile<B_ROWS> &b) {
    UNROLL
    for (int i = 0; i < M * B_ROWS / 2; i++) d[i % M][i / M] = 0;
    UNROLL
    for (int k = 0; k < DIM / 16; k++) {
        uint32_t left[M][4], right[4];
        UNROLL
        for (int m = 0; m < M; m++) ldmatrix(left[m], square_at(a, row + 16 * m, k));
        UNROLL
        for (int n = 0; n < B_ROWS / 16; n++) {
            ldmatrix(right, square_at(b, 16 * n, k));
            UNROLL
            for (int m = 0; m < M; m++)
                mma(&d[m][8 * n], left[m], right[0], right[2]),
                    mma(&d[m][8 * n + 4], left[m], right[1], right[3]);
        }
    }
}

/* d[m] += a[m] b, with `a` in registers. `sums_of(m)` gives d[m]. */
template <int M, int ROWS, typename Sums>
DEVICE void gemm_ab(Sums sums_of, const uint32_t (&a)[M][ROWS / 4], const shared_tile<ROWS> &b) {
    UNROLL
    for (int k = 0; k < ROWS / 16; k++) {
        UNROLL
        for (int n = 0; n < DIM / 16; n++) {
            uint32_t right[4];
            ldmatrix_transposed(right, square_at(b, 16 * k, n));
            UNROLL
            for (int m = 0; m < M; m++)
                mma(&sums_of(m)[8 * n], &a[m][4 * k], right[0], right[1]),
                    mma(&sums_of(m)[8 * n + 4], &a[m][4 * k], right[2], right[3]);
        }
    }
}

} // namespace

#endif
