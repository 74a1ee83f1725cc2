/* A wrong number from a kernel would train a model wrongly in silence. So each kind is tried before its first
 * use. */
#ifndef RSP_CUDA_SELF_CHECK_H
#define RSP_CUDA_SELF_CHECK_H

#include "cuda/context.h"
#include "cuda/transport/transport.h"

/* For each kind of kernel in `pass` that is new to the GPU, runs a tiny case forward and backward beside the
 * CPU's. */
rsp_status rsp_self_check(rsp_gpu_context *context, rsp_gpu_transport *transport, const rsp_call *call,
                          const rsp_loaded_pass *pass);

#endif
