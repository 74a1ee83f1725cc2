/* What a rank of the C library keeps on its GPU: its plans' tables, cuDNN's kernels, and working memory.
 * Memory is allocated and freed in the stream's order, so neither waits for the GPU. */
#ifndef RSP_CUDA_CONTEXT_H
#define RSP_CUDA_CONTEXT_H

#include "cuda/cudnn/cudnn.h"

typedef struct rsp_gpu_context {
    rsp_gpu_settings settings;
    cudaStream_t stream, uploads;
    cudaEvent_t uploaded;
    rsp_cudnn cudnn;
    RSP_LIST(uint64_t) checked; /* the kinds of kernel that have passed the self-check */
    char *memory;               /* the workspace, which grows to the largest pass so far */
    int64_t memory_bytes;
} rsp_gpu_context;

typedef enum rsp_backend { RSP_BACKEND_CUDA, RSP_BACKEND_CUDNN, RSP_BACKEND_AUTO } rsp_backend;

typedef struct rsp_loaded_pass {
    bool is_loaded;
    rsp_gpu_pass pass;
    char *tables; /* on the GPU */
    /* Under cuDNN. */
    rsp_lowered lowered;
    int64_t workspace_bytes;
} rsp_loaded_pass;

/* A plan, with what its calls have needed so far. */
typedef struct rsp_loaded {
    rsp_loaded_pass
        passes[2][RSP_VARIANTS + 1]; /* by direction; for our kernels by variant, and then for cuDNN */
    rsp_transfer *transfers;
} rsp_loaded;

/* It starts zeroed but for its settings, and is to be closed also after a failure, which closing adds to
 * `failure`. */
rsp_status rsp_gpu_context_open(rsp_gpu_context *context, int number, cudaStream_t stream);
void rsp_gpu_context_close(rsp_gpu_context *context, rsp_failure *failure);

/* Grows the workspace. */
rsp_status rsp_gpu_context_reserve(rsp_gpu_context *context, int64_t bytes);

/* Allocates `room` bytes for the stream's later work, of which the first `bytes` are a copy of `data`. Free
 * them on the stream, also after a failure. */
rsp_status rsp_gpu_context_upload(const rsp_gpu_context *context, const void *data, int64_t bytes,
                                  int64_t room, char **on_gpu);

/* Makes, builds and allocates whatever the call needs and does not have yet. `loaded` starts zeroed, and is
 * to be unloaded also after a failure. */
rsp_status rsp_gpu_context_load(rsp_gpu_context *context, rsp_loaded *loaded, const rsp_call *call,
                                rsp_backend backend, const rsp_loaded_pass **pass);
void rsp_gpu_context_unload(const rsp_gpu_context *context, rsp_loaded *loaded, rsp_failure *failure);

/* Queues a pass. If `failure` holds one, or gets one on the way, only the transfers go on, with NaN. They
 * need no `pass`. */
void rsp_gpu_context_run(const rsp_gpu_context *context, const rsp_loaded *loaded,
                         const rsp_loaded_pass *pass, rsp_group *group, const rsp_call *call,
                         rsp_failure *failure);

#endif
