/* What Hopper's two kernels share. Both are persistent: a thread block takes tasks from a counter. Its first
 * warpgroup is the producer, which reads the work list and loads tiles by TMA. The other two are consumers,
 * which run wgmma.
 *
 * A tile lies in shared memory as panels of 128 bytes a row, aligned to 1024, with the 16-byte chunk c of row
 * r stored at chunk c ^ (r % 8). TMA writes that form and wgmma reads it. */
#ifndef RSP_CUDA_KERNELS_HOPPER_CUH
#define RSP_CUDA_KERNELS_HOPPER_CUH

#include "cuda/kernels/fragment.cuh"
#include "cuda/kernels/tensor_map.h"

namespace {

constexpr int WARPGROUP = 128, THREADS = 3 * WARPGROUP, CONSUMERS = 2 * WARPGROUP,
              CONSUMER_WARPS = CONSUMERS / 32;
constexpr int PANEL_ROW_BYTES = 128, PANEL_COLUMNS = 64, SLOTS = 2;

template <int ROWS, int COLUMNS = DIM> struct alignas(1024) shared_tile {
    static constexpr int PANEL_BYTES = ROWS * PANEL_ROW_BYTES;
    char panels[COLUMNS / PANEL_COLUMNS][ROWS][PANEL_ROW_BYTES];
};

/* Guards a buffer that the producer fills and the consumers read in turns. Each side counts its uses. */
struct handover {
    uint64_t full, empty;
};

DEVICE void initialize(handover &h) { mbarrier_init(&h.full, 1), mbarrier_init(&h.empty, CONSUMER_WARPS); }

DEVICE unsigned full_parity(unsigned use) { return use % 2; }
DEVICE unsigned empty_parity(unsigned use) { return (use + 1) % 2; }

/* It follows a wgmma_wait, by which all lanes have read what they need. */
DEVICE void release(handover &h) {
    if (lane_index() == 0) mbarrier_arrive(&h.empty);
}

/* What the producer tells of the tile in a slot. */
struct tile_note {
    tile at;
    bool is_last;
};

/* A task without rows ends the kernel. */
template <rsp_side OWN> DEVICE task task_or_end(const arguments &a, int number) {
    return number < count_tasks<OWN>(a) ? task_of<OWN>(a, number) : task{};
}

/* By a shuffle, which tells the compiler that a warp agrees on it. */
DEVICE int warpgroup_index() { return __shfl_sync(~0U, static_cast<int>(threadIdx.x / WARPGROUP), 0); }

DEVICE int row_in_warpgroup() {
    return static_cast<int>(threadIdx.x % WARPGROUP / 32) * 16 + lane_index() / 4;
}

template <int ROWS>
DEVICE void load(shared_tile<ROWS> &to, const CUtensorMap &map, int head, int token, handover &h) {
    UNROLL
    for (int panel = 0; panel < DIM / PANEL_COLUMNS; panel++)
        tma_load(to.panels[panel], &map, panel * PANEL_COLUMNS, head, token, &h.full);
}

/* An operand of wgmma. Bits 0 to 13 are its address, 16 to 29 the distance between panels, and 32 to 45 that
 * between groups of 8 rows, all in 16 bytes. Bit 62 is the swizzle. */
DEVICE uint64_t descriptor(const void *start, int panel_bytes) {
    return shared_address(start) >> 4 | static_cast<uint64_t>(panel_bytes >> 4) << 16 |
           uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
}

DEVICE uint64_t advanced(uint64_t descriptor, int bytes) {
    return (descriptor & 0xffffffff00000000) | (static_cast<uint32_t>(descriptor) + (bytes >> 4));
}

/* Queues d = a b^T, for the 64 rows of `a` from `row` on. The sum runs along the rows, 32 bytes at a time. */
template <int A_ROWS, int B_ROWS>
DEVICE void gemm_abt(float (&d)[B_ROWS / 2], const shared_tile<A_ROWS> &a, int row,
                     const shared_tile<B_ROWS> &b) {
    const uint64_t left = descriptor(a.panels[0][row], 16), right = descriptor(&b, 16);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < DIM / 16; k++)
        wgmma_ss<0>(d, advanced(left, k / 4 * a.PANEL_BYTES + k % 4 * 32),
                    advanced(right, k / 4 * b.PANEL_BYTES + k % 4 * 32), k);
    wgmma_commit();
}

/* Queues d += a b, with `a` in registers. The sum runs down b, 16 rows at a time. */
template <int ROWS>
DEVICE void gemm_ab(float (&d)[DIM / 2], uint32_t (&a)[ROWS / 4], const shared_tile<ROWS> &b) {
    constexpr int PART = DIM == 64 ? 32 : 64; /* of d, for one instruction */
    const uint64_t right = descriptor(&b, b.PANEL_BYTES);
    pin_registers(d), pin_registers(a);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < ROWS / 16; k++) {
        UNROLL
        for (int part = 0; part < DIM / 2 / PART; part++)
            wgmma_rs(reinterpret_cast<float(&)[PART]>(d[PART * part]), &a[4 * k],
                     advanced(right, k * 16 * PANEL_ROW_BYTES + part * 2 * b.PANEL_BYTES));
    }
    wgmma_commit();
}

/* Queues d = a^T b, for one panel of `a`, and those of `b` from the given one on. The sum runs down both. */
template <int N, int ROWS>
DEVICE void gemm_atb(float (&d)[N], const char (&a)[ROWS][PANEL_ROW_BYTES],
                     const char (&b)[ROWS][PANEL_ROW_BYTES]) {
    const uint64_t left = descriptor(a, sizeof a), right = descriptor(b, sizeof b);
    wgmma_fence();
    UNROLL
    for (int k = 0; k < ROWS / 16; k++)
        wgmma_ss<1>(d, advanced(left, k * 16 * PANEL_ROW_BYTES), advanced(right, k * 16 * PANEL_ROW_BYTES),
                    k);
    wgmma_commit();
}

} // namespace

#endif
