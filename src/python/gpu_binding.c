/* The GPU device, for the Python package. */
#include "cuda/device.h"
#include "cuda/loss.h"
#include "python/binding.h"

bool rsp_py_gpu_is_emulated(void) {
#ifdef RSP_EMULATED_GPU
    return true;
#else
    return false;
#endif
}

rsp_status rsp_py_gpu_create(int number, rsp_gpu **gpu) {
    rsp_gpu described;
    RSP_TRY(rsp_gpu_describe(number, &described));
    RSP_TRY(rsp_gpu_check(described.capability, NULL, NULL));
    RSP_TRY(RSP_NEW(*gpu, 1));
    **gpu = described;
    return RSP_OK;
}

void rsp_py_gpu_destroy(rsp_gpu *gpu) { free(gpu); }

int rsp_py_gpu_capability(const rsp_gpu *gpu) { return gpu->capability; }

bool rsp_py_gpu_is_proven(int capability) { return rsp_gpu_is_proven(capability); }

static const rsp_gpu_kernel *kernel_of(const rsp_py_gpu_call *call) {
    return rsp_kernel_for(call->gpu, call->call, call->deterministic);
}

uintptr_t rsp_py_gpu_kernel(const rsp_py_gpu_call *call) { return (uintptr_t)kernel_of(call); }

void rsp_py_gpu_pass_destroy(rsp_gpu_pass *pass) {
    if (pass) rsp_gpu_pass_free(pass);
    free(pass);
}

rsp_status rsp_py_gpu_pass_create(const rsp_py_gpu_call *call, rsp_gpu_pass **pass) {
    const rsp_plan *plan = call->call->plan;
    RSP_TRY(rsp_gpu_check(call->gpu->capability, plan->mask, &plan->shape));
    RSP_TRY(RSP_NEW(*pass, 1));
    rsp_status status = rsp_gpu_pass_create(call->call->pass, kernel_of(call), *pass);
    if (status != RSP_OK) rsp_py_gpu_pass_destroy(*pass);
    return status;
}

const char *rsp_py_gpu_tables(const rsp_gpu_pass *pass, int64_t *bytes) {
    *bytes = pass->tables.count;
    return pass->tables.items;
}

int64_t rsp_py_gpu_workspace_bytes(const rsp_py_gpu_call *call, const rsp_gpu_pass *pass) {
    return rsp_gpu_workspace_bytes(pass, call->call);
}

rsp_status rsp_py_gpu_compute(const rsp_py_gpu_call *call, const rsp_gpu_pass *pass, const char *tables,
                              char *workspace, void *stream, int64_t start, int64_t end) {
    /* This library has a CUDA runtime of its own, which does not know PyTorch's current GPU. */
    RSP_TRY(RSP_CUDA(cudaSetDevice, call->gpu->number));
    rsp_gpu_settings settings = {*call->gpu, call->reserved_sms, call->deterministic};
    rsp_failure failure = {0};
    rsp_gpu_run run = {&settings, call->call, pass, tables, workspace, stream, &failure};
    rsp_executor executor = {.device = &rsp_gpu_device, .context = &run, .workspace = workspace};
    rsp_compute(&executor, call->call, (rsp_range){start, end});
    return rsp_recall(&failure);
}

rsp_status rsp_py_gpu_losses(const rsp_gpu *gpu, void *stream, const rsp_objective *objective,
                             const rsp_term *terms, int64_t count, rsp_term_loss *losses) {
    RSP_TRY(RSP_CUDA(cudaSetDevice, gpu->number));
    return count > 0 ? RSP_CUDA(rsp_launch_losses, stream, objective, terms, count, losses) : RSP_OK;
}
