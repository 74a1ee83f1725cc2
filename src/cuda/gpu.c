#include "cuda/gpu.h"

#include <math.h>

#include "base/cuda_failure.h"
#include "base/dropout.h"

/* Rows have 32-bit numbers, and a call of cuDNN may stage eight times the tokens. */
static const int64_t MOST_TOKENS = (int64_t)1 << 27;

rsp_status rsp_current_gpu(int *number) {
    cudaError_t error = cudaGetDevice(number);
    if (error == cudaSuccess) return RSP_OK;
    return RSP_FAIL(RSP_UNSUPPORTED,
                    "no NVIDIA GPU can be used: CUDA %d.%d finds none, or no driver for it (%s)",
                    CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, cudaGetErrorString(error));
}

rsp_status rsp_gpu_describe(int number, rsp_gpu *gpu) {
    int major, minor, current;
    RSP_TRY(rsp_current_gpu(&current));
    RSP_TRY(RSP_CUDA(cudaDeviceGetAttribute, &major, cudaDevAttrComputeCapabilityMajor, number));
    RSP_TRY(RSP_CUDA(cudaDeviceGetAttribute, &minor, cudaDevAttrComputeCapabilityMinor, number));
    *gpu = (rsp_gpu){.number = number, .capability = 10 * major + minor};
    return RSP_CUDA(cudaDeviceGetAttribute, &gpu->sms, cudaDevAttrMultiProcessorCount, number);
}

rsp_status rsp_gpu_check(int capability, const rsp_mask *mask, const rsp_shape *shape) {
    if (capability < 80)
        return RSP_FAIL(RSP_UNSUPPORTED, "the GPU is sm_%d, but attention needs sm_80 or later", capability);
    if (mask && mask->tokens > MOST_TOKENS)
        return RSP_FAIL(RSP_UNSUPPORTED, "the mask has %" PRId64 " tokens, but a GPU takes up to 2^27",
                        mask->tokens);
    if (shape && shape->type == RSP_F32)
        return RSP_FAIL(RSP_UNSUPPORTED,
                        "attention on a GPU takes bf16 and fp16, not fp32; the CPU's kernels do");
#ifdef RSP_WITHOUT_FP16
    if (shape && shape->type == RSP_F16)
        return RSP_FAIL(RSP_UNSUPPORTED,
                        "this build has no GPU kernels for fp16; configure it with RINGSPAN_CUDA_FP16=ON");
#endif
    return RSP_OK;
}

/* Add an architecture once the kernels have passed on it, and were no slower than cuDNN's and PyTorch's. */
bool rsp_gpu_is_proven(int capability) {
    static const int proven[] = {0};
    const int *each = proven;
    while (*each && *each != capability) each++;
    return *each != 0;
}

/* A scale that is not positive counts as a modifier, because the plain kernel takes a row's maximum before it
 * applies the scale. */
static bool has_modifiers(const rsp_scores *scores) {
    return scores->alibi_slopes || scores->bias || (scores->softcap == 0 && scores->scale <= 0);
}

rsp_variant rsp_variant_for(const rsp_call *call) {
    const rsp_scores *scores = &call->scores;
    bool is_exact = call->plan->exact && !rsp_is_backward(call);
    return has_modifiers(scores) || scores->softcap > 0 || scores->dropout > 0 || is_exact ? RSP_GENERAL
                                                                                           : RSP_PLAIN;
}

#define ENTRY(source, type, size) RSP_INSTANCE(source, type, size),

/* Hopper's backward sums dQ in no fixed order, so a deterministic one is the portable kernel's. */
const rsp_gpu_kernel *rsp_kernel_for(const rsp_gpu *gpu, const rsp_call *call, bool deterministic) {
    static const rsp_gpu_kernel *const kernels[2][2][6] = {
        {{RSP_EACH_INSTANCE(ENTRY, portable_forward)}, {RSP_EACH_INSTANCE(ENTRY, portable_backward)}},
        {{RSP_EACH_INSTANCE(ENTRY, hopper_forward)}, {RSP_EACH_INSTANCE(ENTRY, hopper_backward)}}};
    const rsp_shape *shape = &call->plan->shape;
    int64_t width = rsp_max(shape->dim, shape->value_dim);
    bool backward = rsp_is_backward(call), is_hopper = gpu->capability == 90 && !(backward && deterministic);
    int instance = 3 * (shape->type == RSP_F16) + (width > 64) + (width > 128);
    return &kernels[is_hopper][backward][instance][rsp_variant_for(call)];
}

static const float *from_head(const float *values, int64_t first) { return values ? values + first : NULL; }

rsp_kernel_scores rsp_kernel_scores_of(const rsp_call *call) {
    const rsp_scores *s = &call->scores;
    int64_t head = call->plan->first_head;
    float to_log2 = (float)((s->softcap > 0 ? s->softcap : s->scale) * M_LOG2E);
    return (rsp_kernel_scores){.scale = s->scale,
                               .factor = has_modifiers(s) ? 1 : to_log2,
                               .sinks = from_head(s->sinks, head),
                               .is_capped = s->softcap > 0,
                               .cap_factor = s->softcap > 0 ? s->scale / s->softcap : 0,
                               .has_modifiers = has_modifiers(s),
                               .modifier_factor = to_log2,
                               .alibi_slopes = from_head(s->alibi_slopes, head),
                               .bias = from_head(s->bias, head * s->bias_strides[0]),
                               .bias_strides = {s->bias_strides[0], s->bias_strides[1], s->bias_strides[2]},
                               .bias_row_stride = call->bias_row_stride,
                               .row_pitch = (uint32_t)rsp_row_pitch(call),
                               .dropout_threshold = rsp_dropout_threshold(s->dropout),
                               .dropout_factor = 1 / (1 - s->dropout),
                               .dropout_seed = s->dropout_seed};
}
