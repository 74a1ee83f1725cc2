/* A rank's CPU threads and its choice of instruction set. A program runs its own layers on the threads that
 * attention uses, so that two pools do not compete for the cores. One thread at a time may use an rsp_cpu. */
#ifndef RINGSPAN_CPU_H
#define RINGSPAN_CPU_H

#include <ringspan/base.h>

RSP_BEGIN_DECLARATIONS

typedef struct rsp_cpu rsp_cpu;

/* `isa` is "avx512", "avx2", "neon" or "portable". NULL takes the variable RINGSPAN_ISA, or else the best
 * that runs here. See also rsp_attention_cpu. */
RSP_API rsp_status rsp_cpu_create(int threads, const char *isa, rsp_cpu **cpu);
RSP_API void rsp_cpu_destroy(rsp_cpu *cpu);

RSP_API const char *rsp_cpu_isa(const rsp_cpu *cpu);

/* The scratch memory that an rsp_cpu with so many threads holds. */
RSP_API int64_t rsp_cpu_bytes(int threads);

/* Runs tasks 0 to count - 1 and returns when all have ended. The caller works too, as thread 0. Tasks start
 * in ascending order, so one may wait for an earlier one. */
typedef void rsp_task(void *context, int64_t task, int thread);
RSP_API void rsp_cpu_run(rsp_cpu *cpu, int64_t count, rsp_task *task, void *context);

/* Element (i, j) is data[i * row_stride + j * column_stride], and one of the strides is 1. */
typedef struct rsp_matrix {
    const float *data;
    int64_t row_stride, column_stride;
} rsp_matrix;

static inline rsp_matrix rsp_row_major(const float *data, int64_t stride) {
    rsp_matrix matrix = {data, stride, 1};
    return matrix;
}

static inline rsp_matrix rsp_transposed(const float *data, int64_t stride) {
    rsp_matrix matrix = {data, 1, stride};
    return matrix;
}

/* c[rows, columns] = a[rows, depth] b[depth, columns], or with `add`, += it. */
typedef struct rsp_gemm {
    int64_t rows, columns, depth;
    rsp_matrix a, b;
    float *c;
    int64_t c_stride;
    bool add;
} rsp_gemm;

/* A row's bits depend on no other row and not on the number of threads, which exact mode needs of a model. */
RSP_API void rsp_cpu_gemm(rsp_cpu *cpu, const rsp_gemm *gemm);

RSP_END_DECLARATIONS
#endif
