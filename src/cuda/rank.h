/* Inside an rsp_cuda: what the public calls of attention and of the objectives share. */
#ifndef RSP_CUDA_RANK_H
#define RSP_CUDA_RANK_H

#include "cuda/context.h"
#include "cuda/transport/transport.h"

struct rsp_cuda {
    int number; /* of the GPU */
    rsp_backend backend;
    rsp_gpu_transport transport;
    rsp_group *hosts; /* for consistency checks */
    rsp_gpu_context context;
    int64_t prepared; /* how many plans have been */
    /* Since the ranks last compared them: the calls made, and the first that failed. */
    int64_t calls;
    uint64_t history;
    rsp_failure failure;
};

/* Each public call makes the rank's GPU the current one, and puts the caller's back. */
static inline rsp_status enter(int gpu, int *callers) {
    *callers = gpu;
    RSP_TRY(rsp_current_gpu(callers));
    return *callers == gpu ? RSP_OK : RSP_CUDA(cudaSetDevice, gpu);
}

static inline rsp_status leave(int gpu, int callers, rsp_status status) {
    if (callers == gpu) return status;
    cudaError_t error = cudaSetDevice(callers);
    return status != RSP_OK ? status : rsp_from_cuda(error, "cudaSetDevice");
}

/* A kernel that met the host's memory would end the process's use of the GPU. */
static inline rsp_status check_place(const rsp_cuda *cuda, const void *data, const char *name) {
    struct cudaPointerAttributes memory;
    if (!data) return RSP_OK;
    RSP_TRY(RSP_CUDA(cudaPointerGetAttributes, &memory, data));
    if (memory.type == cudaMemoryTypeManaged ||
        (memory.type == cudaMemoryTypeDevice && memory.device == cuda->number))
        return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s is not in the memory of GPU %d", name, cuda->number);
}

#endif
