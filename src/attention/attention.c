/* The public calls: each checks its arguments, checks that all ranks have the same, and only then starts the
 * executor. */
#include "attention/attention.h"

#include "core/options.h"

static rsp_status set_up(rsp_attention *attention, rsp_group *group, const rsp_attention_options *given) {
    rsp_attention_options options = RSP_ATTENTION_DEFAULTS;
    RSP_TRY(rsp_take_options(&options, given, "RSP_ATTENTION_DEFAULTS"));
    if (!group) RSP_TRY(rsp_group_alone(&attention->own_group));
    attention->group = group ? group : attention->own_group;
    RSP_TRY(rsp_cpu_create(options.threads, options.isa, &attention->cpu));
    attention->cpu->poll = attention->group->transport.poll;
    attention->cpu->poll_context = attention->group->context;
    return RSP_OK;
}

rsp_status rsp_attention_create(rsp_group *group, const rsp_attention_options *options,
                                rsp_attention **attention) {
    rsp_status status = RSP_NEW(*attention, 1);
    if (status == RSP_OK) status = set_up(*attention, group, options);
    status = rsp_group_agree(group, status);
    if (status != RSP_OK) {
        rsp_attention_destroy(*attention);
        *attention = NULL;
    }
    return status;
}

void rsp_attention_destroy(rsp_attention *attention) {
    if (!attention) return;
    rsp_cpu_destroy(attention->cpu);
    rsp_group_destroy(attention->own_group);
    free(attention->workspace);
    free(attention->transfers.items);
    free(attention);
}

rsp_cpu *rsp_attention_cpu(const rsp_attention *attention) { return attention->cpu; }

rsp_status rsp_attention_reserve(rsp_attention *attention, int64_t bytes) {
    if (!attention || bytes < 0) return RSP_FAIL(RSP_INVALID, "the attention is NULL, or the bytes negative");
    if (attention->workspace && bytes <= attention->workspace_bytes) return RSP_OK;
    free(attention->workspace);
    attention->workspace_bytes = 0;
    RSP_TRY(RSP_NEW(attention->workspace, bytes));
    attention->workspace_bytes = bytes;
    return RSP_OK;
}

rsp_status rsp_reserve_pass(rsp_attention *attention, const rsp_pass *pass) {
    RSP_TRY(rsp_attention_reserve(attention, rsp_workspace_bytes(pass)));
    return RSP_RESERVE(attention->transfers, pass->transfers);
}

static rsp_status check(rsp_attention *attention, rsp_call *call, const rsp_scores *scores) {
    RSP_TRY(rsp_check_plan(call->plan, attention->group));
    RSP_TRY(rsp_take_scores(&call->scores, scores, &call->plan->shape));
    if (call->d_sinks && !call->scores.sinks)
        return RSP_FAIL(RSP_INVALID, "d_sinks is given, but the scores have no sinks");
    RSP_TRY(rsp_check_tensors(call));
    return rsp_reserve_pass(attention, call->pass);
}

static rsp_status run(rsp_attention *attention, rsp_call *call, const rsp_scores *scores) {
    if (!attention) return RSP_FAIL(RSP_INVALID, "the attention is NULL");
    rsp_status status = check(attention, call, scores);
    if (status != RSP_OK) return rsp_group_agree(attention->group, status);
    RSP_TRY(rsp_check_same_call(attention->group, call, attention->cpu->isa));
    if (call->d_sinks) memset(call->d_sinks, 0, (size_t)call->plan->shape.heads * sizeof *call->d_sinks);
    return rsp_execute(&(rsp_executor){&rsp_cpu_device, attention->cpu, attention->workspace,
                                       attention->group, attention->transfers.items},
                       call);
}

rsp_status rsp_attention_forward(rsp_attention *attention, const rsp_plan *plan, const rsp_scores *scores,
                                 const rsp_qkv *in, rsp_tensor out, float *lse) {
    rsp_call call = plan ? rsp_forward_call(plan, in, out, lse) : (rsp_call){0};
    return run(attention, &call, scores);
}

rsp_status rsp_attention_backward(rsp_attention *attention, const rsp_plan *plan, const rsp_scores *scores,
                                  const rsp_qkv *in, const rsp_outputs *outputs, const rsp_qkv *gradients,
                                  float *d_sinks) {
    rsp_call call = plan ? rsp_backward_call(plan, in, outputs, gradients) : (rsp_call){0};
    call.d_sinks = d_sinks;
    return run(attention, &call, scores);
}
