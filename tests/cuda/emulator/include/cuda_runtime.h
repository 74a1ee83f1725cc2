/* What nvcc gives every CUDA source, so that g++ builds ours unchanged. */
#ifndef EMULATED_CUDA_RUNTIME_H
#define EMULATED_CUDA_RUNTIME_H

#include <math.h>
#include <string.h>

#include "emulator/launch.h"

#define __global__
#define __host__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct dim3 {
    unsigned x, y;
    constexpr explicit dim3(unsigned across = 1, unsigned down = 1) : x(across), y(down) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

inline float2 make_float2(float x, float y) { return {x, y}; }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
template <typename T> T __ldg(const T *from) { return *from; }
inline int atomicAdd(int *to, int x) { return (*to += x) - x; }
inline void atomicMax(unsigned long long *to, unsigned long long x) { *to = x > *to ? x : *to; }
inline void sincospif(float x, float *sine, float *cosine) {
    *sine = static_cast<float>(sin(M_PI * x)), *cosine = static_cast<float>(cos(M_PI * x));
}

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

template <typename Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters), cudaFuncAttribute /* attribute */, int bytes) {
    return allow_shared_memory(reinterpret_cast<any_function *>(kernel), bytes);
}

template <typename Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters), dim3 grid, dim3 block, void **parameters,
                             size_t shared_bytes, cudaStream_t stream) {
    static_assert(sizeof(Parameters) <= sizeof(kernel_launch::parameters));
    kernel_launch launch = {reinterpret_cast<any_function *>(kernel),
                            [](const kernel_launch *own) {
                                reinterpret_cast<void (*)(Parameters)>(own->kernel)(
                                    *reinterpret_cast<const Parameters *>(own->parameters));
                            },
                            grid.x,
                            block.x,
                            block.y,
                            shared_bytes,
                            0,
                            {}};
    memcpy(launch.parameters, parameters[0], sizeof(Parameters));
    return queue_kernel(&launch, stream);
}

#endif
