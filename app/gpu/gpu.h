/* Declares a GPU's device, which computes in bf16, for the files that fill in its table. */
#ifndef APP_GPU_GPU_H
#define APP_GPU_GPU_H

#include <cublasLt.h>
#include <ringspan/cuda.h>

#include "gpu/queue.h"
#include "launch/watchdog.h"

typedef struct gpu_device {
    gpu_queue queue;
    const device_settings *settings;
    cublasLtHandle_t cublas;
    char *chunk; /* of the head */
    int64_t chunk_rows;

    cudaStream_t copies; /* to and from the host */
    void *on_host;
    cudaEvent_t ready; /* for each ordering of two streams that needs no event of its own */

    /* With a GPU each, the ranks have NCCL, and FSDP's exchanges run on a stream of their own. Ranks that
     * share GPUs have `copier` instead. Attention has a communicator too, so that its transfers do not queue
     * behind these. */
    ncclComm_t all_ranks, replica;
    cudaStream_t exchanges;
    cudaEvent_t exchanged[DEVICE_EXCHANGES];
    rsp_cuda *copier;
    _Atomic bool is_connecting;

    rsp_cuda *attention;
    rsp_cuda_plan *plans[DEVICE_PLANS];
    rsp_cuda_terms *terms;

    /* The monitor's: what it saw last, and for how long that has been the same. */
    watchdog monitor;
    int64_t passed;
    double clock, silence, since_failure;
} gpu_device;

static inline gpu_device *gpu_of(device *d) { return (gpu_device *)d; }

/* gemm.c */
rsp_status gpu_start_cublas(gpu_device *gpu);
void gpu_gemm(device *d, matrix out, matrix a, matrix b, matrix addend, const void *bias);

/* head.c */
rsp_status gpu_reserve_head(device *d, int64_t hidden, int64_t vocabulary, int64_t targets);
rsp_status gpu_head(device *d, const head_work *work, const rsp_fused_loss *loss);

/* ranks.c. The first is collective. If the ranks have lost contact, the second ends NCCL's kernels. */
rsp_status gpu_connect(gpu_device *gpu);
void gpu_disconnect(gpu_device *gpu, bool is_broken);
rsp_status gpu_start_exchange(device *d, const exchange *e);
rsp_status gpu_finish_exchange(device *d, const exchange *e);
rsp_status gpu_finish(device *d);

/* monitor.c. It ends the process if the rank's GPU, or its thread, gets nowhere for the timeout. Once a rank
 * has reported a failure, the GPUs of the process's other ranks get only a few seconds. */
rsp_status monitor_start(gpu_device *gpu);
void monitor_report_failure(const char *cause);

/* libraries.c loads these only when they are needed. */
rsp_status cublas_load(void);
rsp_status nccl_load(void);

#endif
