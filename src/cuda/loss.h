/* The objectives' formulas on a GPU. */
#ifndef RSP_CUDA_LOSS_H
#define RSP_CUDA_LOSS_H

#include <cuda_runtime_api.h>

#include "loss/term_loss.h"

RSP_BEGIN_DECLARATIONS

/* Queues rsp_loss_of_term for each of `count` terms, of which there is one at least. */
cudaError_t rsp_launch_losses(cudaStream_t stream, const rsp_objective *objective, const rsp_term *terms,
                              int64_t count, rsp_term_loss *losses);

enum { RSP_LOSS_THREADS = 2048 };

/* rsp_loss on a rank's terms [start, end). All pointers are to the GPU. */
typedef struct rsp_loss_job {
    rsp_objective objective;
    rsp_loss_inputs inputs;
    int64_t start, end, samples;
    int rank, degree;
    const int64_t *sample_of, *sample_targets;
    const int64_t *first_terms; /* [samples + 1] */
    float *log_ratio_sums;      /* [degree, samples], for GSPO */
    float *d_logprobs, *d_entropy;
    rsp_metrics *partial_sums; /* [RSP_LOSS_THREADS] */
    rsp_metrics *sums;         /* or NULL */
} rsp_loss_job;

/* Writes this rank's row of `log_ratio_sums`. There is one sample at least. */
cudaError_t rsp_launch_log_ratio_sums(cudaStream_t stream, const rsp_loss_job *job);

/* Writes the gradients, and adds to `sums` in a fixed order. */
cudaError_t rsp_launch_objective(cudaStream_t stream, const rsp_loss_job *job);

RSP_END_DECLARATIONS
#endif
