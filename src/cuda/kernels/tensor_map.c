#include "cuda/kernels/tensor_map.h"

typedef __typeof__(cuTensorMapEncodeTiled) encoder;

/* The runtime finds the driver's function, so nothing links the driver's library. */
static cudaError_t find_encoder(encoder **encode) {
    static _Thread_local encoder *found;
    cudaError_t error = found ? cudaSuccess
                              : cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void **)&found,
                                                                 12000, cudaEnableDefault, NULL);
    *encode = found;
    return error == cudaSuccess && !found ? cudaErrorNotSupported : error;
}

void rsp_map_tensor(CUtensorMap *map, const rsp_array *array, int rows, cudaError_t *error) {
    encoder *encode;
    if (*error != cudaSuccess || (*error = find_encoder(&encode)) != cudaSuccess) return;
    int64_t bytes = rsp_type_bytes(array->type);
    const cuuint64_t sizes[] = {array->width, array->heads, array->tokens},
                     strides[] = {array->head_stride * bytes, array->token_stride * bytes};
    const cuuint32_t box[] = {128 / bytes, 1, rows}, steps[] = {1, 1, 1};
    if (encode(map, array->type == RSP_F32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
               3, array->data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
               CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
        *error = cudaErrorInvalidValue;
}
