/* Gives a problem to the CUDA back end, with ranks as threads. It serves the emulator and real GPUs
 * alike. */
#ifndef TESTS_GPU_RANKS_H
#define TESTS_GPU_RANKS_H

#include <ringspan/cuda.h>

#include "support/solve.h"

typedef enum transport { ONE_GPU, BY_NCCL } transport;

/* What a rank has before it first calls the library. Its tensors are on its GPU. */
typedef struct gpu_rank {
    int rank;
    const problem *problem;
    const rsp_plan *plan;
    rsp_group *threads;
    cudaStream_t stream;
    ncclComm_t communicator; /* NULL on one GPU */
    rsp_qkv in, gradients;
    rsp_outputs outputs;
    float *lse, *d_sinks;
    rsp_scores scores; /* the problem's */
    /* The scenario's to set. */
    rsp_cuda *cuda;
    rsp_cuda_plan *prepared;
} gpu_rank;

/* Each problem gets new ranks, whose self-checks would take most of the time. Unless this is set, they have
 * none. */
extern bool checks_itself;

/* What gpu_rank_open creates ranks with. */
extern rsp_cuda_options gpu_rank_options;

typedef rsp_status scenario(gpu_rank *s);

/* The usual scenarios: they open, attend once or twice in a row, synchronize and close. */
rsp_status attend_once(gpu_rank *s);
rsp_status attend_twice(gpu_rank *s);

/* Its parts. Closing also aborts NCCL after a failure, and returns the first. */
rsp_status gpu_rank_create(gpu_rank *s, const rsp_cuda_options *options);
rsp_status gpu_rank_open(gpu_rank *s);
rsp_status gpu_rank_attend(const gpu_rank *s);
rsp_status gpu_rank_close(gpu_rank *s, rsp_status status);

/* Free `got` either way. */
rsp_status solve_on_gpus(const problem *p, transport how, scenario *play, answer *got);

/* A drawn problem in 16 bits, and the same less what cuDNN refuses on that GPU. */
problem problem_for_our_kernels(uint64_t seed);
problem problem_for_cudnn(uint64_t seed, int capability);

/* Whether it matches float64. If not, it prints why. */
bool is_right_on_gpus(problem p, transport how, scenario *play);

#endif
