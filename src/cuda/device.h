/* The executor's table for a GPU. It needs the CUDA runtime alone, only queues work, and owns nothing: a call
 * brings its stream, its tables and its workspace. */
#ifndef RSP_CUDA_DEVICE_H
#define RSP_CUDA_DEVICE_H

#include "attention/executor.h"
#include "base/cuda_failure.h"
#include "cuda/pass.h"

enum { RSP_GPU_ALIGNMENT = 256 };

/* How a rank uses its GPU. */
typedef struct rsp_gpu_settings {
    rsp_gpu gpu;
    int reserved_sms; /* what a persistent kernel leaves to NCCL while transfers are under way */
    bool deterministic;
} rsp_gpu_settings;

/* The table's context, for one call. */
typedef struct rsp_gpu_run {
    const rsp_gpu_settings *settings;
    const rsp_call *call;
    const rsp_gpu_pass *pass;
    const char *tables; /* the pass's, on the GPU */
    char *workspace;
    cudaStream_t stream;
    rsp_failure *failure; /* from which on only the transfers go on, with NaN */
} rsp_gpu_run;

extern const rsp_device rsp_gpu_device;

/* The pass's buffers, and the device's own memory behind them. Of the call's tensors it reads no more than
 * how they are aligned. */
int64_t rsp_gpu_workspace_bytes(const rsp_gpu_pass *pass, const rsp_call *call);

/* The rest is for a table with other attention kernels. */

/* Fills the pass's buffers with NaN. */
void rsp_gpu_fill_with_nan(const rsp_gpu_run *run);

/* Keeps a failure, and fills the buffers with NaN. */
void rsp_gpu_keep_failure(const rsp_gpu_run *run, rsp_status status);

/* Queues a job over so many tokens, and the heads and columns of `grid`. */
void rsp_gpu_rows(const rsp_gpu_run *run, rsp_row_job job, int64_t tokens, const rsp_array *grid);

void rsp_gpu_clear(void *context, const rsp_work *work);
void rsp_gpu_move_runs(void *context, const rsp_work *work);
void rsp_gpu_prepare(void *context, const rsp_work *work);

#endif
