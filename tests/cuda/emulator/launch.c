/* Launches, with the limits of the smallest GPU of each architecture, and the driver's tensor maps. */
#include "emulator/launch.h"

#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "emulator/streams.h"

enum { SHARED_BYTES_UNASKED = 48 << 10, MOST_THREADS = 1024 };

static _Thread_local any_function *allowed_kernel;
static _Thread_local size_t allowed_bytes;

cudaError_t allow_shared_memory(any_function *kernel, int bytes) {
    MAY_FAIL(cudaErrorUnknown);
    allowed_kernel = kernel, allowed_bytes = (size_t)bytes;
    return bytes <= (emulated_capability() == 90 ? 227 : 99) << 10 ? cudaSuccess : cudaErrorInvalidValue;
}

static bool attempt_kernel(void *launch, bool force) {
    (void)force;
    const char *fault = sticky_error ? NULL : run_kernel(launch);
    if (fault)
        fprintf(stderr, "the emulator found a fault in a kernel: %s\n", fault),
            sticky_error = cudaErrorLaunchFailure;
    return true;
}

cudaError_t queue_kernel(kernel_launch *launch, cudaStream_t stream) {
    MAY_FAIL(cudaErrorUnknown);
    unsigned threads = launch->threads_across * launch->threads_down;
    if (launch->blocks < 1 || launch->blocks > INT32_MAX || threads < 1 || threads > MOST_THREADS)
        return cudaErrorInvalidConfiguration;
    if (launch->shared_bytes > (launch->kernel == allowed_kernel ? allowed_bytes : SHARED_BYTES_UNASKED))
        return cudaErrorInvalidValue;
    launch->capability = emulated_capability();
    if (settings.on_launch) settings.on_launch(launch);
    if (getenv("RINGSPAN_EMULATOR_SKIPS_KERNELS")) return cudaSuccess; /* to time the host alone */
    return submit(stream, attempt_kernel, launch, sizeof *launch);
}

/* It refuses what the driver's manual does, and all forms but the one that the emulator knows. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, int type, cuuint32_t rank, void *data,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, int interleave, int swizzle, int promotion,
                                int fill) {
    (void)promotion;
    bool is_valid = rank == 3 && (uintptr_t)data % 16 == 0 && box[0] * type == 128 && box[1] == 1 &&
                    box[2] - 1 < 256 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
                    swizzle == CU_TENSOR_MAP_SWIZZLE_128B && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
    *map = (CUtensorMap){data, .box_rows = box[2]};
    for (int i = 0; i < 3; i++) {
        map->sizes[i] = (int64_t)sizes[i], map->strides[i] = i > 0 ? (int64_t)strides[i - 1] : type;
        is_valid &= sizes[i] - 1 <= UINT32_MAX && steps[i] == 1 &&
                    (i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] >> 40 == 0));
    }
    return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, void *found) {
    (void)found;
    bool is_known =
        strcmp(name, "cuTensorMapEncodeTiled") == 0 && version >= 12000 && flags == cudaEnableDefault;
    *function = is_known ? (void *)cuTensorMapEncodeTiled : NULL;
    return cudaSuccess;
}
