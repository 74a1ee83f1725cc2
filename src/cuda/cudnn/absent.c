/* Stands in for graph.cpp in the program, which uses only our kernels. */
#include "base/status.h"
#include "cuda/cudnn/graph.h"

static rsp_status refuse(void) { return RSP_FAIL(RSP_UNSUPPORTED, "this build has no cuDNN"); }

rsp_status rsp_cudnn_handle_create(cudaStream_t stream, int capability, rsp_cudnn_handle **cudnn) {
    return (void)stream, (void)capability, *cudnn = NULL, refuse();
}

rsp_status rsp_cudnn_handle_destroy(rsp_cudnn_handle *cudnn) { return cudnn ? refuse() : RSP_OK; }

rsp_status rsp_cudnn_graph_build(rsp_cudnn_handle *cudnn, const rsp_cudnn_shape *shape,
                                 const rsp_cudnn_graph **plan, int64_t *workspace_bytes) {
    return (void)cudnn, (void)shape, *plan = NULL, *workspace_bytes = 0, refuse();
}

rsp_status rsp_cudnn_graph_run(rsp_cudnn_handle *cudnn, const rsp_cudnn_graph *plan,
                               void *const operands[RSP_OPERANDS], void *workspace) {
    return (void)cudnn, (void)plan, (void)operands, (void)workspace, refuse();
}
