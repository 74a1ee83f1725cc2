#include <cuda_runtime.h>

#include "cuda/loss.h"
#include "loss/formulas.h"

namespace {

constexpr int THREADS = 128;

struct loss_job {
    rsp_objective objective;
    const rsp_term *terms;
    int64_t count;
    rsp_term_loss *losses;
};

__global__ void __launch_bounds__(THREADS) compute_losses(const __grid_constant__ loss_job job) {
    const int64_t term = int64_t{blockIdx.x} * THREADS + threadIdx.x;
    if (term < job.count) job.losses[term] = rsp_loss_of_term(&job.objective, job.terms[term]);
}

} // namespace

cudaError_t rsp_launch_losses(cudaStream_t stream, const rsp_objective *objective, const rsp_term *terms,
                              int64_t count, rsp_term_loss *losses) {
    loss_job job = {*objective, terms, count, losses};
    void *arguments[] = {&job};
    const auto blocks = static_cast<unsigned>(rsp_divide_up(count, THREADS));
    return cudaLaunchKernel(compute_losses, dim3(blocks), dim3(THREADS), arguments, 0, stream);
}
