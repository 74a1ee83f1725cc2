/* Gives a problem to the CUDA back end, with ranks as threads. It serves the checking device and real cards
 * alike. */
#ifndef TESTS_CARDS_H
#define TESTS_CARDS_H

#include <ringspan/cuda.h>

#include "support/solve.h"

typedef enum carrier { ONE_CARD, BY_NCCL } carrier;

/* What a rank has before it first calls the library. Its tensors are on its card. */
typedef struct stand {
    int rank;
    const problem *problem;
    const rsp_plan *plan;
    rsp_group *threads;
    cudaStream_t stream;
    ncclComm_t communicator; /* NULL on one card */
    rsp_qkv in, gradients;
    rsp_outputs outputs;
    float *lse;
    /* The scenario's to set. */
    rsp_cuda *cuda;
    rsp_cuda_plan *prepared;
} stand;

typedef rsp_status scenario(stand *s);

/* The usual scenario: it opens, attends twice in a row, synchronizes and closes. */
rsp_status attend_twice(stand *s);

/* Its parts. Closing also aborts NCCL after a failure, and returns the first. */
rsp_status stand_create(stand *s, const rsp_cuda_options *options);
rsp_status stand_open(stand *s);
rsp_status stand_attend(const stand *s);
rsp_status stand_close(stand *s, rsp_status status);

/* Free `got` either way. */
rsp_status solve_on_cards(const problem *p, carrier how, scenario *play, answer *got);

/* A drawn problem, less what the back end refuses on that card. */
problem problem_for_cards(uint64_t seed, int capability);

/* Whether it matches float64. If not, it prints why. */
bool is_right_on_cards(problem p, carrier how);

#endif
