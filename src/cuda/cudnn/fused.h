/* cuDNN's fused attention behind a C interface. All of its frontend is in fused.cpp. */
#ifndef RSP_CUDA_CUDNN_FUSED_H
#define RSP_CUDA_CUDNN_FUSED_H

#include <cuda_runtime_api.h>

#include "cuda/cudnn/shape.h"

RSP_BEGIN_DECLARATIONS

typedef struct rsp_fused rsp_fused;
typedef struct rsp_fused_plan rsp_fused_plan;

/* For the current card. After this and the next, `fused` is to be destroyed also on failure. */
rsp_status rsp_fused_create(cudaStream_t stream, int capability, rsp_fused **fused);

/* For a card that is not here, from cuDNN's description of it in JSON. Its plans build, but cannot run. */
rsp_status rsp_fused_describe(const char *card, int capability, rsp_fused **fused);

/* Also destroys its plans, none of which may be running. */
rsp_status rsp_fused_destroy(rsp_fused *fused);

/* Compiles a kernel, which takes about a second. */
rsp_status rsp_fused_build(rsp_fused *fused, const rsp_fused_shape *shape, const rsp_fused_plan **plan,
                           int64_t *workspace_bytes);

/* Queues it. All pointers are aligned to 16 bytes. */
rsp_status rsp_fused_run(rsp_fused *fused, const rsp_fused_plan *plan, void *const operands[RSP_OPERANDS],
                         void *workspace);

RSP_END_DECLARATIONS
#endif
