/* What the kernels are written with. A thread works on eight neighbouring elements in fp32, whatever type
 * they are stored in. Threads meet only within a warp, so no kernel has shared memory or a barrier. nvcc
 * builds this for a GPU, and g++ for the emulator in tests/cuda. */
#ifndef APP_GPU_VECTORS_CUH
#define APP_GPU_VECTORS_CUH

#include <cuda_runtime.h>
#include <math.h>

#include "gpu/kernels.h"

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#else
#include "emulated_ptx.h"
#endif

constexpr int WIDE = 8, WARP = 32, THREADS = 256;

/* NOLINTBEGIN(bugprone-macro-parentheses): a name */
#define EACH(i) \
    UNROLL      \
    for (int i = 0; i < WIDE; i++)
/* NOLINTEND(bugprone-macro-parentheses) */

struct floats {
    float at[WIDE];
    DEVICE float &operator[](int i) { return at[i]; }
    DEVICE float operator[](int i) const { return at[i]; }
};

/* Memory. Whole, aligned vectors move in 16-byte words, and all others by element. */

DEVICE char *address_of(const matrix &m, int64_t row, int64_t column) {
    return static_cast<char *>(m.data) + (row * m.stride + column) * rsp_type_bytes(m.type);
}

DEVICE bool is_whole(const void *address, int64_t left) {
    return left >= WIDE && reinterpret_cast<uintptr_t>(address) % sizeof(uint4) == 0;
}

/* What lies past the width, or in a matrix without data, is `fill`. */
DEVICE floats load(const matrix &m, int64_t row, int64_t column, float fill = 0) {
    floats x;
    EACH(i) x[i] = fill;
    if (!m.data) return x;
    const char *from = address_of(m, row, column);
    const int64_t left = m.width - column;
    if (!is_whole(from, left)) {
        EACH(i) {
            if (i >= left) continue;
            x[i] = m.type == RSP_F32 ? reinterpret_cast<const float *>(from)[i]
                                     : rsp_from_bf16(reinterpret_cast<const uint16_t *>(from)[i]);
        }
    } else if (m.type == RSP_F32) {
        const float4 a = reinterpret_cast<const float4 *>(from)[0],
                     b = reinterpret_cast<const float4 *>(from)[1];
        x = {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    } else {
        const uint4 word = *reinterpret_cast<const uint4 *>(from);
        const uint32_t pairs[] = {word.x, word.y, word.z, word.w};
        EACH(i) x[i] = rsp_bits_float(i % 2 ? pairs[i / 2] & 0xffff0000U : pairs[i / 2] << 16);
    }
    return x;
}

DEVICE uint32_t pair_of(float low, float high) {
    return rsp_to_bf16(low) | static_cast<uint32_t>(rsp_to_bf16(high)) << 16;
}

DEVICE void store(const matrix &m, int64_t row, int64_t column, const floats &x) {
    char *to = address_of(m, row, column);
    const int64_t left = m.width - column;
    if (!is_whole(to, left)) {
        EACH(i) {
            if (i < left && m.type == RSP_F32) reinterpret_cast<float *>(to)[i] = x[i];
            if (i < left && m.type != RSP_F32) reinterpret_cast<uint16_t *>(to)[i] = rsp_to_bf16(x[i]);
        }
    } else if (m.type == RSP_F32) {
        reinterpret_cast<float4 *>(to)[0] = {x[0], x[1], x[2], x[3]};
        reinterpret_cast<float4 *>(to)[1] = {x[4], x[5], x[6], x[7]};
    } else {
        *reinterpret_cast<uint4 *>(to) = {pair_of(x[0], x[1]), pair_of(x[2], x[3]), pair_of(x[4], x[5]),
                                          pair_of(x[6], x[7])};
    }
}

/* Arithmetic */

DEVICE floats operator+(floats a, const floats &b) {
    EACH(i) a[i] += b[i];
    return a;
}

DEVICE floats operator*(floats a, const floats &b) {
    EACH(i) a[i] *= b[i];
    return a;
}

DEVICE floats operator*(floats a, float b) {
    EACH(i) a[i] *= b;
    return a;
}

DEVICE floats operator-(const floats &a, const floats &b) { return a + b * -1; }

DEVICE floats operator-(floats a, float b) {
    EACH(i) a[i] -= b;
    return a;
}

DEVICE float total(const floats &x) {
    return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

/* Over each run of so many lanes, a power of two. The whole warp must call it. */
DEVICE float sum_over(int lanes, float x) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(~0U, x, distance);
    return x;
}

/* Launching. A kernel is a lambda, and gets copies of the variables that it names. */

template <typename Work> struct job {
    int64_t rows, items; /* in a row */
    Work work;
};

template <typename Work>
__global__ void __launch_bounds__(THREADS, 1) run_job(const __grid_constant__ job<Work> j) {
    const int64_t thread = int64_t{blockIdx.x} * THREADS + threadIdx.x, row = thread / j.items;
    if (row < j.rows) j.work(row, thread - row * j.items);
}

/* A thread calls work(row, item) for each item of each row. */
template <typename Work> void for_each(device *d, int64_t rows, int64_t items, Work work) {
    job<Work> j = {rows, items, work};
    void *arguments[] = {&j};
    const dim3 blocks(static_cast<unsigned>(rsp_divide_up(rows * items, THREADS)));
    gpu_queue *q = queue_of(d);
    if (rows * items > 0)
        QUEUE(q, cudaLaunchKernel, run_job<Work>, blocks, dim3(THREADS), arguments, 0, q->stream);
}

template <typename Work> struct by_column {
    Work work;
    DEVICE void operator()(int64_t row, int64_t vector) const { work(row, vector * WIDE); }
};

/* A thread calls work(row, column) for each vector of a matrix of this shape. */
template <typename Work> void for_each_vector(device *d, const matrix &shape, Work work) {
    for_each(d, shape.rows, rsp_divide_up(shape.width, WIDE), by_column<Work>{work});
}

/* A warp calls work(row, column) for each row. A lane's further vectors are WARP_WIDTH apart. */
constexpr int64_t WARP_WIDTH = int64_t{WARP} * WIDE;
template <typename Work> void for_each_row(device *d, int64_t rows, Work work) {
    for_each(d, rows, WARP, by_column<Work>{work});
}

#endif
