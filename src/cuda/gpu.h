/* A GPU, and which of our kernels it runs. */
#ifndef RSP_CUDA_GPU_H
#define RSP_CUDA_GPU_H

#include "attention/call.h"
#include "cuda/kernels/kernels.h"

typedef struct rsp_gpu {
    int number;
    int capability; /* 90 for sm_90 */
    int sms;
} rsp_gpu;

/* Both fail with RSP_UNSUPPORTED, and say why, where there is no driver or no GPU. */
rsp_status rsp_current_gpu(int *number);
rsp_status rsp_gpu_describe(int number, rsp_gpu *gpu);

/* Refuses what no kernel supports. An argument that is NULL is not checked. */
rsp_status rsp_gpu_check(int capability, const rsp_mask *mask, const rsp_shape *shape);

/* Whether our kernels have passed `make test-gpu` on this architecture, and were no slower than cuDNN's and
 * PyTorch's. Only there does `auto` prefer them. */
bool rsp_gpu_is_proven(int capability);

rsp_variant rsp_variant_for(const rsp_call *call);
const rsp_gpu_kernel *rsp_kernel_for(const rsp_gpu *gpu, const rsp_call *call, bool deterministic);

/* For the query heads of the call's plan. */
rsp_kernel_scores rsp_kernel_scores_of(const rsp_call *call);

#endif
