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

__global__ void __launch_bounds__(THREADS) sum_log_ratios(const __grid_constant__ rsp_loss_job job) {
    const int64_t sample = int64_t{blockIdx.x} * THREADS + threadIdx.x;
    if (sample >= job.samples) return;
    double sum = 0;
    for (int64_t term = job.first_terms[sample]; term < job.first_terms[sample + 1]; term++)
        sum += rsp_term_at(&job.inputs, term, sample).log_ratio;
    job.log_ratio_sums[job.rank * job.samples + sample] = static_cast<float>(sum);
}

__global__ void __launch_bounds__(THREADS) add_terms(const __grid_constant__ rsp_loss_job job) {
    const rsp_objective *o = &job.objective;
    const int64_t thread = int64_t{blockIdx.x} * THREADS + threadIdx.x;
    rsp_metrics sums = {};
    for (int64_t term = job.start + thread; term < job.end; term += RSP_LOSS_THREADS) {
        const int64_t sample = job.sample_of[term], targets = job.sample_targets[sample];
        const double weight = rsp_term_weight(o->reduction, o->step_count, targets);
        double slope = rsp_add_term(o, &job.inputs, term, sample, weight, &sums);
        if (o->kind == RSP_OBJECTIVE_GSPO) {
            double log_ratio = 0;
            for (int rank = 0; rank < job.degree; rank++)
                log_ratio += job.log_ratio_sums[rank * job.samples + sample];
            slope += rsp_add_sample(o, log_ratio / static_cast<double>(targets),
                                    job.inputs.advantages[sample], 1, weight, &sums);
        }
        if (job.d_logprobs) job.d_logprobs[term] = static_cast<float>(slope);
        if (job.d_entropy) job.d_entropy[term] = static_cast<float>(-weight * o->entropy_coef);
    }
    sums.loss = rsp_total_loss(o, &sums);
    job.partial_sums[thread] = sums;
}

/* A thread for each metric. */
__global__ void __launch_bounds__(THREADS) add_partial_sums(const __grid_constant__ rsp_loss_job job) {
    constexpr unsigned METRICS = sizeof(rsp_metrics) / sizeof(double);
    if (threadIdx.x >= METRICS) return;
    double sum = 0;
    for (int thread = 0; thread < RSP_LOSS_THREADS; thread++)
        sum += reinterpret_cast<const double *>(job.partial_sums + thread)[threadIdx.x];
    reinterpret_cast<double *>(job.sums)[threadIdx.x] += sum;
}

template <typename Job>
cudaError_t launch(void (*kernel)(Job), Job job, int64_t threads, cudaStream_t stream) {
    void *arguments[] = {&job};
    const auto blocks = static_cast<unsigned>(rsp_divide_up(threads, THREADS));
    return cudaLaunchKernel(kernel, dim3(blocks), dim3(THREADS), arguments, 0, stream);
}

} // namespace

cudaError_t rsp_launch_losses(cudaStream_t stream, const rsp_objective *objective, const rsp_term *terms,
                              int64_t count, rsp_term_loss *losses) {
    return launch(compute_losses, loss_job{*objective, terms, count, losses}, count, stream);
}

cudaError_t rsp_launch_log_ratio_sums(cudaStream_t stream, const rsp_loss_job *job) {
    return launch(sum_log_ratios, *job, job->samples, stream);
}

cudaError_t rsp_launch_objective(cudaStream_t stream, const rsp_loss_job *job) {
    const cudaError_t error = launch(add_terms, *job, RSP_LOSS_THREADS, stream);
    return error != cudaSuccess || !job->sums ? error : launch(add_partial_sums, *job, 1, stream);
}
