/* Checks what a plan is made from. */
#include <math.h>
#include <ringspan/tensor.h>

#include "core/options.h"
#include "plan/choice.h"

enum { MAX_HEADS = 1 << 16 };

rsp_status rsp_check_shape(const rsp_shape *shape) {
    if (!shape) return RSP_FAIL(RSP_INVALID, "the shape is NULL");
    if (shape->heads < 1 || shape->heads > MAX_HEADS || shape->kv_heads < 1 ||
        shape->heads % shape->kv_heads != 0)
        return RSP_FAIL(RSP_INVALID,
                        "%" PRId64 " heads over %" PRId64
                        " KV heads: both must be 1 to %d, and the second must divide the first",
                        shape->heads, shape->kv_heads, MAX_HEADS);
    if (shape->dim < 1 || shape->dim > RSP_MAX_HEAD_DIM || shape->value_dim < 1 ||
        shape->value_dim > RSP_MAX_HEAD_DIM)
        return RSP_FAIL(RSP_INVALID, "head sizes %" PRId64 " (keys) and %" PRId64 " (values) must be 1 to %d",
                        shape->dim, shape->value_dim, RSP_MAX_HEAD_DIM);
    if ((unsigned)shape->type > RSP_F16) return RSP_FAIL(RSP_INVALID, "%d is not a type", (int)shape->type);
    return RSP_OK;
}

static bool is_rate(double value) { return value >= 1 && isfinite(value); }

rsp_status rsp_take_plan_options(const rsp_plan_options *given, int degree, rsp_plan_options *options) {
    *options = (rsp_plan_options)RSP_PLAN_DEFAULTS;
    RSP_TRY(rsp_take_options(options, given, "RSP_PLAN_DEFAULTS"));
    rsp_strategy strategy = options->strategy;
    int ulysses_degree = options->ulysses_degree, implied = strategy == RSP_STRATEGY_ALLTOALL ? degree : 1;
    if ((unsigned)strategy > RSP_STRATEGY_RELAY)
        return RSP_FAIL(RSP_INVALID, "%d is not a strategy", (int)strategy);
    if (ulysses_degree < 0 || ulysses_degree > degree)
        return RSP_FAIL(RSP_INVALID, "the Ulysses degree is %d, but must be 1 to the degree, %d",
                        ulysses_degree, degree);
    if (ulysses_degree != 0 && ulysses_degree != implied && strategy != RSP_STRATEGY_HYBRID &&
        strategy != RSP_STRATEGY_AUTO)
        return RSP_FAIL(RSP_INVALID, "a Ulysses degree of %d needs the hybrid strategy", ulysses_degree);
    if (options->key_budget < 0 || options->ranks_per_node < 0)
        return RSP_FAIL(RSP_INVALID, "the key budget and the ranks per node cannot be negative");
    if (options->recurrent_layers < 0) return RSP_FAIL(RSP_INVALID, "recurrent_layers cannot be negative");
    if (!is_rate(options->flops) || !is_rate(options->bandwidth) || !is_rate(options->node_bandwidth) ||
        !(options->latency >= 0 && options->latency <= 1e6))
        return RSP_FAIL(RSP_INVALID,
                        "flops and bandwidths must be finite and at least 1, and latency 0 to 1e6 seconds");
    return RSP_OK;
}

rsp_status rsp_take_plan_inputs(const rsp_shape *shape, const rsp_plan_options *given, int degree,
                                rsp_plan_options *options) {
    RSP_TRY(rsp_check_shape(shape));
    return rsp_take_plan_options(given, degree, options);
}

rsp_status rsp_take_all_inputs(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                               const rsp_plan_options *given, rsp_plan_options *options) {
    if (!mask || !layout) return RSP_FAIL(RSP_INVALID, "the %s is NULL", mask ? "layout" : "mask");
    if (mask->tokens != layout->tokens)
        return RSP_FAIL(RSP_INVALID, "the mask has %" PRId64 " tokens, but the layout %" PRId64, mask->tokens,
                        layout->tokens);
    RSP_TRY(rsp_check_owners(mask, layout->degree));
    return rsp_take_plan_inputs(shape, given, layout->degree, options);
}
