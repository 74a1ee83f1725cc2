/* The C library beside float64 on real GPUs: by NCCL where there is one for each rank, and else on one GPU.
 *
 *     test_on_gpu cuda|cudnn cases       the table of cases
 *     test_on_gpu cuda|cudnn COUNT       so many drawn problems, and for our kernels some in exact mode */
#include <stdio.h>

#include "cuda/gpu.h"
#include "gpu_ranks.h"
#include "support/exact.h"
#include "support/unit.h"

static int gpus;

static transport transport_for(const problem *p) { return p->degree <= gpus ? BY_NCCL : ONE_GPU; }

static rsp_status solve_here(const problem *p, answer *got) {
    static int turn;
    checks_itself = turn++ % 50 == 0;
    return solve_on_gpus(p, transport_for(p), attend_twice, got);
}

int main(int argc, char **argv) {
    if (argc != 3) return fprintf(stderr, "usage: test_on_gpu cuda|cudnn cases|COUNT\n"), 2;
    rsp_gpu gpu;
    if (rsp_gpu_describe(0, &gpu) != RSP_OK || cudaGetDeviceCount(&gpus) != cudaSuccess)
        return fprintf(stderr, "%s\n", rsp_last_error()), 1;
    gpu_rank_options.backend = argv[1];
    bool is_ours = strcmp(argv[1], "cuda") == 0;
    case_device device = {
        solve_here, RSP_BF16, 8e-3, 1e-4, .bf16_growth = is_ours ? 1.2 : 1.6, .takes_d_lse = is_ours};
    if (strcmp(argv[2], "cases") == 0) return run_cases(&device);
    int count = (int)strtol(argv[2], NULL, 10), failed = 0;
    for (int seed = 0; seed < count; seed++) {
        problem p = is_ours ? problem_for_our_kernels(seed) : problem_for_cudnn(seed, gpu.capability);
        checks_itself = !is_ours || seed % 8 == 0;
        gpu_rank_options.deterministic = is_ours && seed % 4 == 3;
        failed += !is_right_on_gpus(p, transport_for(&p), attend_twice);
    }
    device.lse_slack = 5e-3;
    if (is_ours) failed += count_changed_bits(&device, (uint64_t)count / 8, true);
    printf("%d drawn problems, %d failed\n", count, failed);
    return failed > 0 || count < 1;
}
