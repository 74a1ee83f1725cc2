/* The objectives' formulas on a GPU. */
#ifndef RSP_CUDA_LOSS_H
#define RSP_CUDA_LOSS_H

#include <cuda_runtime_api.h>

#include "loss/term_loss.h"

RSP_BEGIN_DECLARATIONS

/* Queues rsp_loss_of_term for each of `count` terms, of which there is one at least. */
cudaError_t rsp_launch_losses(cudaStream_t stream, const rsp_objective *objective, const rsp_term *terms,
                              int64_t count, rsp_term_loss *losses);

RSP_END_DECLARATIONS
#endif
