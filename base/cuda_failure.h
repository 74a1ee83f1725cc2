/* CUDA's statuses as ours, and failures that have to wait until someone can be told. */
#ifndef RSP_BASE_CUDA_FAILURE_H
#define RSP_BASE_CUDA_FAILURE_H

#include <cuda_runtime_api.h>
#include <stdio.h>

#include "base/status.h"

static inline rsp_status rsp_from_cuda(cudaError_t error, const char *function) {
    if (error == cudaSuccess) return RSP_OK;
    return RSP_FAIL(error == cudaErrorMemoryAllocation ? RSP_NO_MEMORY : RSP_SYSTEM, "%s failed: %s",
                    function, cudaGetErrorString(error));
}

/* RSP_TRY(RSP_CUDA(cudaEventRecord, event, stream)); */
#define RSP_CUDA(function, ...) rsp_from_cuda(function(__VA_ARGS__), #function)

/* Zeroed, it holds none. */
typedef struct rsp_failure {
    rsp_status status;
    char error[RSP_ERROR_BYTES];
} rsp_failure;

/* Keeps the first. Returns `status`. */
static inline rsp_status rsp_keep(rsp_failure *failure, rsp_status status) {
    if (status != RSP_OK && failure->status == RSP_OK) {
        failure->status = status;
        snprintf(failure->error, sizeof failure->error, "%s", rsp_last_error());
    }
    return status;
}

static inline rsp_status rsp_recall(const rsp_failure *failure) {
    return failure->status == RSP_OK ? RSP_OK : RSP_FAIL(failure->status, "%s", failure->error);
}

#endif
