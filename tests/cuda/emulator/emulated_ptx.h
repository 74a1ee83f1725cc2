/* src/cuda/kernels/ptx.cuh for a CPU.
 *
 * Thread blocks run one after the other, and their threads as fibers, under priorities that change at random.
 * Asynchronous work ends as late as it may. Until then its destination holds NaN, and its sources must not
 * change. So a missing wait gives a wrong number or a fault. */
#ifndef TESTS_EMULATOR_EMULATED_PTX_H
#define TESTS_EMULATOR_EMULATED_PTX_H

#include <cuda.h>
#include <cuda_runtime.h>
#include <math.h>

#include "base/half.h"

#define DEVICE inline
#define UNROLL
#define NO_UNROLL

/* Where a kernel synchronizes, so that a test can take that out. */
struct site {
    const char *file;
    int line;
    static site here(const char *file = __builtin_FILE(), int line = __builtin_LINE()) {
        return {file, line};
    }
};

namespace emulator {
extern char shared_bytes[];
uint32_t shuffle(uint32_t value, unsigned lane);
void load_matrices(uint32_t *m, const void *row, bool transposed);
void multiply_in_warp(rsp_type type, float *d, const uint32_t *a, uint32_t b0, uint32_t b1);

/* One wgmma, as a lane gives it. With `a_registers` it has no descriptor `a`. */
struct product {
    rsp_type type;
    int columns;
    float *d;
    const uint32_t *a_registers;
    uint64_t a, b;
    bool a_is_transposed, b_is_transposed, adds;
};
void queue_product(const product &own);
void wait_for_products(unsigned pending, site at);
} // namespace emulator

template <typename T> T &shared_memory() { return *reinterpret_cast<T *>(emulator::shared_bytes); }

inline uint32_t shared_address(const void *p) {
    return static_cast<uint32_t>(static_cast<const char *>(p) - emulator::shared_bytes);
}

template <typename T> T __shfl_sync(unsigned /* mask */, T x, unsigned lane) {
    return __builtin_bit_cast(T, emulator::shuffle(__builtin_bit_cast(uint32_t, x), lane));
}
template <typename T> T __shfl_xor_sync(unsigned mask, T x, unsigned lanes) {
    return __shfl_sync(mask, x, threadIdx.x % 32 ^ lanes);
}

void __syncthreads(site at = site::here());
void __syncwarp(site at = site::here());
void barrier_sync(int id, int threads, site at = site::here());
void barrier_arrive(int id, int threads, site at = site::here());
void mbarrier_init(uint64_t *barrier, int count);
void mbarrier_arrive(uint64_t *barrier, site at = site::here());
void mbarrier_expect(uint64_t *barrier, int bytes, site at = site::here());
void mbarrier_wait(uint64_t *barrier, unsigned parity, site at = site::here());
template <int N> void setmaxnreg_dec() {}
template <int N> void setmaxnreg_inc() {}

void red_add(float *to, float a, float b);
void cp_async(void *to, const void *from, bool valid);
void cp_async_wait(site at = site::here());
void st_shared(float *to, float value);
void stmatrix(void *row, const uint32_t *m);
void fence_proxy_async(site at = site::here());
void tma_load(void *to, const CUtensorMap *map, int column, int head, int token, uint64_t *barrier);
void tma_reduce_add(const CUtensorMap *map, int column, int head, int token, const void *from);
void tma_commit(site at = site::here());
void tma_wait_read(site at = site::here());

inline void ldmatrix(uint32_t (&m)[4], const void *row) { emulator::load_matrices(m, row, false); }
inline void ldmatrix_transposed(uint32_t (&m)[4], const void *row) { emulator::load_matrices(m, row, true); }

void wgmma_fence(site at = site::here());
void wgmma_commit(site at = site::here());
template <int N> void wgmma_wait(site at = site::here()) { emulator::wait_for_products(N, at); }
template <typename T> void pin_registers(T & /* registers */) {}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_tanh(float x) { return tanhf(x); }

/* What depends on a kernel's type. */
#ifdef PTX_TYPE
namespace {

constexpr rsp_type OPERAND_TYPE = PTX_TYPE[0] == 'f' ? RSP_F16 : RSP_BF16;

inline uint32_t pack(float low, float high) {
    return OPERAND_TYPE == RSP_F16 ? rsp_to_f16(low) | static_cast<uint32_t>(rsp_to_f16(high)) << 16
                                   : rsp_to_bf16(low) | static_cast<uint32_t>(rsp_to_bf16(high)) << 16;
}

inline void mma(float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    emulator::multiply_in_warp(OPERAND_TYPE, d, a, b0, b1);
}

template <int TRANSPOSED, int N> void wgmma_ss(float (&d)[N], uint64_t a, uint64_t b, int add) {
    emulator::queue_product(
        {OPERAND_TYPE, 2 * N, d, nullptr, a, b, TRANSPOSED != 0, TRANSPOSED != 0, add != 0});
}

template <int N> void wgmma_rs(float (&d)[N], const uint32_t *a, uint64_t b) {
    emulator::queue_product({OPERAND_TYPE, 2 * N, d, a, 0, b, false, true, true});
}

} // namespace
#endif

#endif
