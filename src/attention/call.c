#include "attention/call.h"

#include <math.h>

#include "core/options.h"

static void take_qkv(rsp_tensor *to, const rsp_qkv *from) {
    if (from) to[0] = from->q, to[1] = from->k, to[2] = from->v;
}

static rsp_tensor per_head(const rsp_plan *plan, const float *values) {
    return rsp_token_major(values, plan->shape.heads, 1);
}

rsp_call rsp_forward_call(const rsp_plan *plan, const rsp_qkv *in, rsp_tensor out, float *lse) {
    rsp_call call = {plan, &plan->forward, .tensors = {[RSP_OUT] = out, [RSP_LSE] = per_head(plan, lse)}};
    take_qkv(&call.tensors[RSP_Q], in);
    return call;
}

rsp_call rsp_backward_call(const rsp_plan *plan, const rsp_qkv *in, const rsp_outputs *outputs,
                           const rsp_qkv *gradients) {
    rsp_call call = {.plan = plan, .pass = &plan->backward};
    take_qkv(&call.tensors[RSP_Q], in);
    take_qkv(&call.tensors[RSP_DQ], gradients);
    if (outputs) {
        call.tensors[RSP_OUT] = outputs->out, call.tensors[RSP_LSE] = per_head(plan, outputs->lse);
        call.tensors[RSP_D_OUT] = outputs->d_out, call.tensors[RSP_D_LSE] = per_head(plan, outputs->d_lse);
    }
    return call;
}

rsp_status rsp_take_scores(rsp_scores *scores, const rsp_scores *given, const rsp_shape *shape) {
    *scores = (rsp_scores)RSP_SCORES_DEFAULTS;
    RSP_TRY(rsp_take_options(scores, given, "RSP_SCORES_DEFAULTS"));
    if (isnan(scores->scale)) scores->scale = (float)(1 / sqrt((double)shape->dim));
    if (!isfinite(scores->scale)) return RSP_FAIL(RSP_INVALID, "the scale is infinite");
    if (!(scores->softcap >= 0 && scores->softcap < 1e30F))
        return RSP_FAIL(RSP_INVALID, "the soft cap is %g, but must be 0 (none) or positive and finite",
                        scores->softcap);
    if (!(scores->dropout >= 0 && scores->dropout < 1))
        return RSP_FAIL(RSP_INVALID, "dropout is %g, but must be in [0, 1)", scores->dropout);
    return RSP_OK;
}

rsp_status rsp_check_plan(const rsp_plan *plan, const rsp_group *group) {
    if (!plan) return RSP_FAIL(RSP_INVALID, "the plan is NULL");
    if (plan->rank != group->rank || plan->degree != group->degree)
        return RSP_FAIL(RSP_INVALID, "the plan is for rank %d of %d, but this is rank %d of %d", plan->rank,
                        plan->degree, group->rank, group->degree);
    return RSP_OK;
}

/* A result's rows must not overlap: one stride has to clear a row, and the other all that the first spans. */
static bool rows_are_apart(rsp_tensor tensor, rsp_view view) {
    int64_t token = view.tokens > 1 ? llabs(tensor.token_stride) : INT64_MAX,
            head = view.heads > 1 ? llabs(tensor.head_stride) : INT64_MAX;
    int64_t inner = rsp_min(token, head), inner_count = token < head ? view.tokens : view.heads;
    return inner >= view.width && (rsp_max(token, head) == INT64_MAX ||
                                   rsp_max(token, head) >= (inner_count - 1) * inner + view.width);
}

const char *rsp_tensor_name(rsp_place tensor) {
    static const char *const names[RSP_TENSORS] = {"q",     "k",     "v",  "out", "lse",
                                                   "d_out", "d_lse", "dq", "dk",  "dv"};
    return names[tensor];
}

rsp_status rsp_check_tensors(const rsp_call *call) {
    bool backward = rsp_is_backward(call);
    for (rsp_place place = RSP_Q; place <= (backward ? RSP_DV : RSP_LSE) && call->plan->summary.tokens > 0;
         place++) {
        rsp_tensor tensor = call->tensors[place];
        rsp_view view = rsp_tensor_view(&call->plan->shape, call->plan->summary.tokens, place);
        if (!tensor.data && place != RSP_D_LSE)
            return RSP_FAIL(RSP_INVALID, "%s is NULL", rsp_tensor_name(place));
        if ((uintptr_t)tensor.data % (uintptr_t)rsp_type_bytes(view.type))
            return RSP_FAIL(RSP_INVALID, "%s is not aligned to its type", rsp_tensor_name(place));
        if (place < (backward ? RSP_DQ : RSP_OUT)) continue;
        if (!rows_are_apart(tensor, view))
            return RSP_FAIL(RSP_INVALID, "the rows of %s overlap: its strides are %" PRId64 " and %" PRId64,
                            rsp_tensor_name(place), tensor.token_stride, tensor.head_stride);
        for (rsp_place other = RSP_Q; other < place; other++)
            if (call->tensors[other].data == tensor.data)
                return RSP_FAIL(RSP_INVALID, "%s is the same memory as %s", rsp_tensor_name(place),
                                rsp_tensor_name(other));
    }
    return RSP_OK;
}

static uint64_t hash_of_heads(const float *values, const rsp_plan *plan) {
    return values ? rsp_hash_bytes(0, values, plan->shape.heads * (int64_t)sizeof *values) : 0;
}

/* Causes come before what follows from them, since the first difference is the one reported. */
rsp_status rsp_check_same_call(rsp_group *group, const rsp_call *call, int kernels) {
    const rsp_plan *plan = call->plan;
    const rsp_scores *scores = &call->scores;
    const rsp_check_item items[] = {
        {"the direction (forward or backward)", RSP_ITEM_HASH, .hash = rsp_is_backward(call)},
        {"the number of tokens", RSP_ITEM_INTEGER, .integer = plan->mask->tokens},
        {"the number of documents", RSP_ITEM_INTEGER, .integer = plan->mask->documents.count},
        {"the documents' lengths or positions", RSP_ITEM_HASH, .hash = plan->mask->lengths_hash},
        {"the mask's number of pairs", RSP_ITEM_INTEGER, .integer = plan->mask->pairs},
        {"the mask", RSP_ITEM_HASH, .hash = plan->mask->hash},
        {"the number of heads", RSP_ITEM_INTEGER, .integer = plan->shape.heads},
        {"the number of KV heads", RSP_ITEM_INTEGER, .integer = plan->shape.kv_heads},
        {"the head size", RSP_ITEM_INTEGER, .integer = plan->shape.dim},
        {"the value heads' size", RSP_ITEM_INTEGER, .integer = plan->shape.value_dim},
        {"the type", RSP_ITEM_HASH, .hash = plan->shape.type},
        {"the key budget", RSP_ITEM_INTEGER, .integer = plan->key_budget},
        {"exact mode", RSP_ITEM_HASH, .hash = plan->exact},
        {"the instruction set, which exact mode needs alike", RSP_ITEM_HASH,
         .hash = plan->exact ? kernels : 0},
        {"the layout", RSP_ITEM_HASH, .hash = plan->layout_hash},
        {"the strategy", RSP_ITEM_HASH, .hash = plan->summary.strategy},
        {"the Ulysses degree", RSP_ITEM_INTEGER, .integer = plan->summary.ulysses_degree},
        {"the machine, from which relay takes its routes", RSP_ITEM_HASH, .hash = plan->routes_hash},
        {"the scale", RSP_ITEM_REAL, .real = scores->scale},
        {"the soft cap", RSP_ITEM_REAL, .real = scores->softcap},
        {"the ALiBi slopes", RSP_ITEM_HASH, .hash = hash_of_heads(scores->alibi_slopes, plan)},
        {"the sinks", RSP_ITEM_HASH, .hash = hash_of_heads(scores->sinks, plan)},
        {"having a bias", RSP_ITEM_HASH, .hash = scores->bias != NULL},
        {"the dropout", RSP_ITEM_REAL, .real = scores->dropout},
        {"the dropout seed", RSP_ITEM_HASH, .hash = scores->dropout > 0 ? scores->dropout_seed : 0},
    };
    return rsp_check_consistency(group, RSP_OK, items, RSP_COUNT(items));
}
