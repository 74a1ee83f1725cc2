/* The CPU kernels, and what a rank needs to run them: threads, scratch memory and an instruction set.
 * No kernel allocates or fails, and none gives other bits with another number of threads. */
#ifndef RSP_KERNEL_KERNEL_H
#define RSP_KERNEL_KERNEL_H

#include <ringspan/cpu.h>
#include <ringspan/tensor.h>

#include "core/array.h"
#include "core/block.h"
#include "kernel/pool.h"

/* One batch of keys for a rank's queries. Both directions add to what earlier batches left, from zeros. */
typedef struct rsp_attend {
    const rsp_block *blocks; /* disjoint, and sorted by rsp_blocks_sort */
    int64_t block_count;
    int64_t first_head; /* the model's index of q's head 0; the arrays of keys start at that head's KV head */
    int64_t heads_per_kv;               /* in the whole model */
    const rsp_scores *scores;           /* with the scale filled in */
    int64_t row_pitch, bias_row_stride; /* as in rsp_call */
    rsp_array q, k, v;
    /* Forward: the fp32 output before division, and [maximum in units of log 2, sum] for each query and head.
     * Backward: the output's gradient, and [log-sum-exp, delta], which prepare_backward makes. */
    rsp_array out, statistics;
    rsp_array dq, dk, dv; /* fp32 */
} rsp_attend;

/* Of a row of logits, with u = (logit - maximum) / temperature. */
typedef struct rsp_softmax {
    double temperature;
    float maximum;
    double sum, mean; /* of exp(u), and of u under the softmax */
} rsp_softmax;

typedef struct rsp_kernels {
    void (*gemm)(rsp_cpu *cpu, const rsp_gemm *gemm);
    void (*attend_forward)(rsp_cpu *cpu, const rsp_attend *attend);
    void (*attend_backward)(rsp_cpu *cpu, const rsp_attend *attend);
    /* Ends the forward pass: divides `sums` into `out`, which may be the same array. */
    void (*finish_forward)(rsp_cpu *cpu, const rsp_array *sums, const rsp_array *statistics,
                           const float *sinks, const rsp_array *out, const rsp_array *lse);
    /* delta = out . d_out - d_lse, where d_lse may have no data. */
    void (*prepare_backward)(rsp_cpu *cpu, const rsp_array *out, const rsp_array *d_out, const rsp_array *lse,
                             const rsp_array *d_lse, const rsp_array *statistics);
    /* From those statistics, on the calling thread. */
    void (*sink_gradient)(const rsp_array *statistics, const float *sinks, float *d_sinks);
    /* to = from, in the same type or from fp32; to += from, in fp32; to = 0. */
    void (*copy)(rsp_cpu *cpu, const rsp_array *to, const rsp_array *from);
    void (*add)(rsp_cpu *cpu, const rsp_array *to, const rsp_array *from);
    void (*clear)(rsp_cpu *cpu, const rsp_array *to);
    /* Both on the calling thread. Backward may be in place, and leaves out the target's own d_logprob / T. */
    rsp_softmax (*softmax_forward)(const float *logits, int64_t count, double temperature);
    void (*softmax_backward)(float *d_logits, const float *logits, int64_t count, const rsp_softmax *row,
                             double d_logprob, double d_entropy);
} rsp_kernels;

enum { RSP_SCRATCH_FLOATS = 1 << 19 }; /* for each thread */

/* How far a thread has come in the backward pass; see simd/backward.h. */
typedef struct rsp_progress {
    _Alignas(64) _Atomic int64_t task;
    _Atomic int64_t key_row;
} rsp_progress;

struct rsp_cpu {
    int isa; /* an index in the build's list, RSP_EACH_ISA */
    const rsp_kernels *kernels;
    rsp_pool *pool;
    float *scratch;
    rsp_progress *progress;
    /* If set, attention and GEMMs call it on the calling thread now and then, so that transfers move
     * meanwhile. */
    void (*poll)(void *context);
    void *poll_context;
};

/* The build's instruction sets, best first, whether this processor has them or not. NULL after the last. */
const char *rsp_isa_name(int isa);

static inline float *rsp_cpu_scratch(const rsp_cpu *cpu, int thread) {
    return cpu->scratch + (int64_t)thread * RSP_SCRATCH_FLOATS;
}

#endif
