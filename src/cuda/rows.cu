/* A thread for each item of a job on rows. */
#include <cuda_runtime.h>

#include "cuda/rows.h"

namespace {

constexpr int THREADS = 256, WARP = 32;
constexpr int64_t MOST_BLOCKS = 1 << 16;

/* x runs along a token's items, which are neighbours in memory, and y along tokens. */
template <rsp_row_op OP>
__global__ void __launch_bounds__(THREADS) do_items(const __grid_constant__ rsp_row_job job) {
    const int items = job.heads * job.vectors;
    const int64_t stride = int64_t{gridDim.x} * blockDim.y;
    for (int64_t token = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; token < job.tokens; token += stride)
        for (int item = static_cast<int>(threadIdx.x); item < items; item += static_cast<int>(blockDim.x))
            rsp_do_item(OP, &job, token, item);
}

template <int OP = 0> auto kernel_for(rsp_row_op op) -> void (*)(rsp_row_job) {
    if constexpr (OP + 1 < RSP_ROW_OPS) {
        if (op != OP) return kernel_for<OP + 1>(op);
    }
    return do_items<static_cast<rsp_row_op>(OP)>;
}

} // namespace

cudaError_t rsp_launch_rows(cudaStream_t stream, const rsp_row_job *job) {
    const int items = job->heads * job->vectors;
    const int across = items < WARP ? items : static_cast<int>(rsp_min(THREADS, rsp_round_up(items, WARP)));
    const int down = THREADS / across;
    const auto blocks = static_cast<unsigned>(rsp_min(rsp_divide_up(job->tokens, down), MOST_BLOCKS));
    void *arguments[] = {const_cast<rsp_row_job *>(job)};
    return cudaLaunchKernel(kernel_for(job->op), dim3(blocks), dim3(across, down), arguments, 0, stream);
}
