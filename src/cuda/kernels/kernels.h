/* Our attention kernels, as the C code calls them. docs/gpu-kernels.md explains them. */
#ifndef RSP_CUDA_KERNELS_KERNELS_H
#define RSP_CUDA_KERNELS_KERNELS_H

#include <cuda_runtime_api.h>

#include "core/array.h"
#include "plan/work_item.h"

RSP_BEGIN_DECLARATIONS

/* rsp_scores in the form that costs a kernel least. Plain kernels read the first three alone. */
typedef struct rsp_kernel_scores {
    float scale;
    float factor;       /* converts a score to units of log 2, after any cap and modifiers */
    const float *sinks; /* like the slopes and the bias, from the first head of this rank on */
    bool is_capped;
    float cap_factor; /* before the tanh */
    /* The score modifiers, ALiBi and the bias, are added in units of log 2. `modifier_factor` converts a
     * score to those units first, and `factor` is then 1. */
    bool has_modifiers;
    float modifier_factor;
    const float *alibi_slopes, *bias;
    int64_t bias_strides[3], bias_row_stride;
    uint32_t row_pitch; /* as in rsp_call */
    uint32_t dropout_threshold;
    float dropout_factor;
    uint64_t dropout_seed;
} rsp_kernel_scores;

/* One launch. All pointers are to the GPU's memory. Apart from `statistics` and `lse`, an array's address,
 * strides and width are positive multiples of 16 bytes. */
typedef struct rsp_kernel_arguments {
    /* The work list. */
    const rsp_item *items[RSP_SIDES];
    int item_counts[RSP_SIDES];
    const int32_t *indices[RSP_SIDES];
    const rsp_strip *strips;
    const rsp_bitmap_row *bitmaps;
    const rsp_visits *visits;
    int launch;     /* its number in the pass */
    int *next_task; /* a counter at zero */

    int first_head, heads_per_kv;
    /* An item of keys is one task for all of a KV head's query heads, so no two tasks add to one dK. */
    bool one_task_per_kv_head;
    rsp_kernel_scores scores;

    rsp_array q, k, v, statistics;
    rsp_array sums, out, lse;    /* forward. A query's last launch writes the last two */
    rsp_array d_out, dq, dk, dv; /* backward */
} rsp_kernel_arguments;

typedef struct rsp_gpu_kernel {
    rsp_tile_shape shapes[RSP_SIDES];
    /* A persistent kernel takes no more than `sms` multiprocessors. */
    cudaError_t (*launch)(const rsp_kernel_arguments *arguments, int sms, cudaStream_t stream);
} rsp_gpu_kernel;

/* The general variant has all the score options, and exact mode. */
typedef enum rsp_variant { RSP_PLAIN, RSP_GENERAL, RSP_VARIANTS } rsp_variant;

/* Each source is compiled for every type and head size. Narrower heads load as if padded with zeros. */
#define RSP_EACH_SIZE(X, source, type) X(source, type, 64) X(source, type, 128) X(source, type, 256)
#ifdef RSP_WITHOUT_FP16
#define RSP_EACH_INSTANCE(X, source) RSP_EACH_SIZE(X, source, bf16)
#else
#define RSP_EACH_INSTANCE(X, source) RSP_EACH_SIZE(X, source, bf16) RSP_EACH_SIZE(X, source, f16)
#endif
#define RSP_INSTANCE(source, type, size) rsp_##source##_##type##_##size
#define RSP_DECLARE_INSTANCE(source, type, size) \
    extern const rsp_gpu_kernel RSP_INSTANCE(source, type, size)[RSP_VARIANTS];

RSP_EACH_INSTANCE(RSP_DECLARE_INSTANCE, hopper_forward)
RSP_EACH_INSTANCE(RSP_DECLARE_INSTANCE, hopper_backward)
RSP_EACH_INSTANCE(RSP_DECLARE_INSTANCE, portable_forward)
RSP_EACH_INSTANCE(RSP_DECLARE_INSTANCE, portable_backward)

RSP_END_DECLARATIONS
#endif
