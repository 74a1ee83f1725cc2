#include "cuda/support.h"

#include <ringspan/cuda.h>

#include "attention/call.h"
#include "base/options.h"
#include "cuda/failure.h"
#include "plan/choice.h"
#include "plan/lower.h"

/* Staged rows have 32-bit numbers, and a call may stage eight times the tokens. */
static const int64_t MOST_TOKENS = (int64_t)1 << 27;

rsp_status rsp_current_card(int *card) {
    cudaError_t error = cudaGetDevice(card);
    if (error == cudaSuccess) return RSP_OK;
    return RSP_FAIL(RSP_UNSUPPORTED,
                    "no NVIDIA GPU can be used: CUDA %d.%d finds no card, or no driver for it (%s)",
                    CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, cudaGetErrorString(error));
}

rsp_status rsp_capability_of(int card, int *capability) {
    int major, minor;
    RSP_TRY(RSP_CUDA(cudaDeviceGetAttribute, &major, cudaDevAttrComputeCapabilityMajor, card));
    RSP_TRY(RSP_CUDA(cudaDeviceGetAttribute, &minor, cudaDevAttrComputeCapabilityMinor, card));
    *capability = 10 * major + minor;
    return RSP_OK;
}

static rsp_status refuse(const char *what) {
    return RSP_FAIL(RSP_UNSUPPORTED, "the CUDA back end does not take %s; the CPU's kernels do", what);
}

static rsp_status check_shape(const rsp_shape *shape, int capability) {
    RSP_TRY(rsp_check_shape(shape));
    if (shape->type == RSP_F32) return refuse("fp32, only bf16 and fp16");
    int most = capability / 10 == 9 ? 256 : 128;
    if (rsp_max(shape->dim, shape->value_dim) <= most ||
        (capability / 10 == 10 && shape->dim <= 192 && shape->value_dim <= 128))
        return RSP_OK;
    return RSP_FAIL(RSP_UNSUPPORTED,
                    "the head sizes are %" PRId64 " and %" PRId64
                    ", but cuDNN's backward on sm_%d takes up to %d",
                    shape->dim, shape->value_dim, capability, most);
}

static rsp_status check_scores(const rsp_scores *given) {
    rsp_scores scores;
    RSP_TRY(rsp_take_scores(&scores, given, &(rsp_shape){.dim = 1}));
    if (scores.scale <= 0) return refuse("a scale that is not positive");
    if (scores.softcap > 0) return refuse("a soft cap");
    if (scores.alibi_slopes) return refuse("ALiBi");
    if (scores.sinks) return refuse("sinks");
    if (scores.bias) return refuse("a bias");
    return scores.dropout > 0 ? refuse("dropout") : RSP_OK;
}

rsp_status rsp_cuda_supports(int capability, const rsp_mask *mask, const rsp_shape *shape,
                             const rsp_plan_options *options, const rsp_scores *scores) {
    if (capability == 0) {
        int card;
        RSP_TRY(rsp_current_card(&card));
        RSP_TRY(rsp_capability_of(card, &capability));
    }
    if (capability < 80)
        return RSP_FAIL(RSP_UNSUPPORTED, "the card is sm_%d, but cuDNN's attention needs sm_80 or later",
                        capability);
    if (mask && rsp_demand_of(mask->blocks.items, mask->blocks.count) == RSP_PREDICATE)
        return refuse("a mask with a predicate");
    if (mask && mask->tokens > MOST_TOKENS) return refuse("more than 2^27 tokens");
    if (shape) RSP_TRY(check_shape(shape, capability));
    rsp_plan_options taken = RSP_PLAN_DEFAULTS;
    RSP_TRY(rsp_take_options(&taken, options, "RSP_PLAN_DEFAULTS"));
    return taken.exact ? refuse("exact mode") : check_scores(scores);
}
