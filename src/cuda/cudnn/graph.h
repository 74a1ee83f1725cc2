/* cuDNN's attention graphs behind a C interface. All of its frontend is in graph.cpp. */
#ifndef RSP_CUDA_CUDNN_GRAPH_H
#define RSP_CUDA_CUDNN_GRAPH_H

#include <cuda_runtime_api.h>

#include "cuda/cudnn/shape.h"

RSP_BEGIN_DECLARATIONS

typedef struct rsp_cudnn_handle rsp_cudnn_handle;
typedef struct rsp_cudnn_graph rsp_cudnn_graph;

/* For the current GPU. After this and the next, `cudnn` is to be destroyed also on failure. */
rsp_status rsp_cudnn_handle_create(cudaStream_t stream, int capability, rsp_cudnn_handle **cudnn);

/* For a GPU that is not here, from cuDNN's description of it in JSON. Its plans build, but cannot run. */
rsp_status rsp_cudnn_handle_describe(const char *properties, int capability, rsp_cudnn_handle **cudnn);

/* Also destroys its plans, none of which may be running. */
rsp_status rsp_cudnn_handle_destroy(rsp_cudnn_handle *cudnn);

/* Compiles a kernel, which takes about a second. */
rsp_status rsp_cudnn_graph_build(rsp_cudnn_handle *cudnn, const rsp_cudnn_shape *shape,
                                 const rsp_cudnn_graph **plan, int64_t *workspace_bytes);

/* Queues it. All pointers are aligned to 16 bytes. */
rsp_status rsp_cudnn_graph_run(rsp_cudnn_handle *cudnn, const rsp_cudnn_graph *plan,
                               void *const operands[RSP_OPERANDS], void *workspace);

RSP_END_DECLARATIONS
#endif
