/* cuDNN's attention in the place of our kernels, for the C library. The wheel leaves it out. */
#ifndef RSP_CUDA_CUDNN_CUDNN_H
#define RSP_CUDA_CUDNN_CUDNN_H

#include "cuda/cudnn/lowered.h"
#include "cuda/device.h"

typedef struct rsp_built {
    rsp_cudnn_shape shape;
    const rsp_cudnn_graph *plan;
    int64_t workspace_bytes;
} rsp_built;

/* A rank's handle and the kernels built so far. Zeroed, it has none. */
typedef struct rsp_cudnn {
    rsp_cudnn_handle *handle;
    RSP_LIST(rsp_built) built;
} rsp_cudnn;

/* RSP_UNSUPPORTED, naming it, for what cuDNN cannot do. Its kernels were built for `scale`. */
rsp_status rsp_cudnn_check_plan(const rsp_plan *plan, const rsp_gpu_settings *settings);
rsp_status rsp_cudnn_check_call(const rsp_call *call, float scale);

/* Builds the kernels of a lowered pass, and says how much workspace it needs in all. */
rsp_status rsp_cudnn_build(rsp_cudnn *cudnn, cudaStream_t stream, int capability, const rsp_pass *pass,
                           rsp_lowered *lowered, int64_t *workspace_bytes);
void rsp_cudnn_close(rsp_cudnn *cudnn, cudaStream_t stream, rsp_failure *failure);

/* The context of its table. */
typedef struct rsp_cudnn_run {
    rsp_gpu_run gpu;
    const rsp_cudnn *cudnn;
    const rsp_lowered *lowered;
    bool has_stand_in;
} rsp_cudnn_run;

extern const rsp_device rsp_cudnn_device;

/* The workspace has the pass's buffers, its stand-in outputs, one call's staged tensors, and cuDNN's own. */
int64_t rsp_stand_in_start(const rsp_pass *pass);
int64_t rsp_staging_start(const rsp_pass *pass, const rsp_lowered *lowered);

/* Where a staged tensor starts among them. RSP_CUDNN_TENSORS gives their end. */
int64_t rsp_staged_start(const rsp_cudnn_shape *shape, int tensor);

#endif
