/* The GPU device, for the Python package. A wheel that was built without nvcc lacks these. PyTorch owns the
 * stream and all of the GPU's memory. */
#include "cuda/device.h"

/* Python is the only caller, and reads no prototypes. */
#pragma GCC diagnostic ignored "-Wmissing-prototypes"

/* The emulator takes tensors in the host's memory. */
RSP_API bool rsp_py_gpu_is_emulated(void) {
#ifdef RSP_EMULATED_GPU
    return true;
#else
    return false;
#endif
}

RSP_API rsp_status rsp_py_gpu_describe(int number, rsp_gpu *gpu) {
    RSP_TRY(rsp_gpu_describe(number, gpu));
    return rsp_gpu_check(gpu->capability, NULL, NULL);
}

RSP_API bool rsp_py_gpu_is_proven(const rsp_gpu *gpu) { return rsp_gpu_is_proven(gpu->capability); }

RSP_API const rsp_gpu_kernel *rsp_py_gpu_kernel(const rsp_gpu_settings *settings, const rsp_call *call) {
    return rsp_kernel_for(&settings->gpu, call, settings->deterministic);
}

RSP_API void rsp_py_gpu_pass_destroy(rsp_gpu_pass *pass) {
    if (pass) rsp_gpu_pass_free(pass);
    free(pass);
}

RSP_API rsp_status rsp_py_gpu_pass_create(const rsp_gpu_settings *settings, const rsp_call *call,
                                          rsp_gpu_pass **pass) {
    RSP_TRY(rsp_gpu_check(settings->gpu.capability, call->plan->mask, &call->plan->shape));
    RSP_TRY(RSP_NEW(*pass, 1));
    rsp_status status = rsp_gpu_pass_create(call->pass, rsp_py_gpu_kernel(settings, call), *pass);
    if (status != RSP_OK) rsp_py_gpu_pass_destroy(*pass);
    return status;
}

RSP_API const rsp_tables *rsp_py_gpu_tables(const rsp_gpu_pass *pass) { return &pass->tables; }

RSP_API int64_t rsp_py_gpu_workspace_bytes(const rsp_gpu_pass *pass, const rsp_call *call) {
    return rsp_gpu_workspace_bytes(pass, call);
}

/* This library has a CUDA runtime of its own, which must be told the GPU. The caller has made it PyTorch's
 * current one. */
RSP_API rsp_status rsp_py_gpu_compute(const rsp_gpu_settings *settings, const rsp_call *call,
                                      const rsp_gpu_pass *pass, const char *tables, char *workspace,
                                      cudaStream_t stream, int64_t step) {
    RSP_TRY(RSP_CUDA(cudaSetDevice, settings->gpu.number));
    rsp_failure failure = {0};
    rsp_gpu_run run = {settings, call, pass, tables, workspace, stream, &failure};
    rsp_executor executor = {.device = &rsp_gpu_device, .context = &run, .workspace = workspace};
    rsp_compute(&executor, call, &call->pass->steps.items[step]);
    return rsp_recall(&failure);
}
