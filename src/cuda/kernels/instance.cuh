/* What a build of a kernel's source is for: the type RSP_KERNEL_TYPE (bf16 or f16), and heads of up to
 * RSP_KERNEL_DIM. nvcc builds it for a GPU, and g++ for the emulator in tests/cuda. */
#ifndef RSP_CUDA_KERNELS_INSTANCE_CUH
#define RSP_CUDA_KERNELS_INSTANCE_CUH

#include <cuda.h>
#include <cuda_runtime.h>
#include <math.h>

#include "cuda/kernels/kernels.h"

#define EXPANDED(macro, ...) macro(__VA_ARGS__)
#define AS_TEXT(word) #word
#define PTX_TYPE EXPANDED(AS_TEXT, RSP_KERNEL_TYPE)
#define THIS_INSTANCE(source) EXPANDED(RSP_INSTANCE, source, RSP_KERNEL_TYPE, RSP_KERNEL_DIM)

#ifdef __CUDACC__
#include "cuda/kernels/ptx.cuh"
#else
#include "emulated_ptx.h"
#endif

namespace {

using arguments = rsp_kernel_arguments;

constexpr int DIM = RSP_KERNEL_DIM;
constexpr float LOG2_E = 1.4426950408889634F, LN_2 = 0.6931471805599453F;

template <typename T> DEVICE T *row_of(const rsp_array &array, int token, int head) {
    return static_cast<T *>(array.data) + token * array.token_stride + head * array.head_stride;
}

template <typename Parameters>
cudaError_t launch(void (*kernel)(Parameters), Parameters parameters, int blocks, int threads,
                   int shared_bytes, cudaStream_t stream) {
    void *addresses[] = {&parameters};
    cudaError_t error =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (error != cudaSuccess) return error;
    return cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), addresses, shared_bytes, stream);
}

} // namespace

#endif
