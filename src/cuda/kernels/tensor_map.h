/* Describes an array to TMA. */
#ifndef RSP_CUDA_KERNELS_TENSOR_MAP_H
#define RSP_CUDA_KERNELS_TENSOR_MAP_H

#include <cuda.h>

#include "cuda/kernels/kernels.h"

RSP_BEGIN_DECLARATIONS

/* In swizzled boxes of 128 bytes by one head by `rows` tokens. Does nothing if `*error` already holds one. */
void rsp_map_tensor(CUtensorMap *map, const rsp_array *array, int rows, cudaError_t *error);

RSP_END_DECLARATIONS
#endif
