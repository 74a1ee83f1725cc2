#include "cuda/cudnn/lowered.h"

#include "cuda/cudnn/support.h"

/* What all calls of a step have in common. */
static rsp_cudnn_call call_for(const rsp_plan *plan, const rsp_pass *pass, const rsp_step *step, float scale,
                               int capability) {
    const rsp_view *views = pass->views.items + step->views.start;
    rsp_shape padded = rsp_pad_heads(plan->shape, capability);
    int64_t heads = views[0].heads, kv_heads = views[1].heads,
            group = plan->shape.heads / plan->shape.kv_heads;
    bool even = kv_heads == 1 || (plan->first_head % group == 0 && heads % group == 0);
    return (rsp_cudnn_call){.shape = {.heads = heads,
                                      .kv_heads = even ? kv_heads : heads,
                                      .dim = padded.dim,
                                      .value_dim = padded.value_dim,
                                      .backward = pass == &plan->backward,
                                      .type = padded.type,
                                      .scale = scale},
                            .head_group = even ? 0 : (int)group,
                            .head_shift = even ? 0 : (int)(plan->first_head % group)};
}

rsp_status rsp_lower_pass(const rsp_plan *plan, const rsp_pass *pass, float scale, int capability,
                          rsp_tables *tables, rsp_lowered *lowered) {
    lowered->tables = tables;
    RSP_TRY(RSP_NEW(lowered->steps, pass->steps.count));
    for (int64_t index = 0; index < pass->steps.count; index++) {
        const rsp_step *step = &pass->steps.items[index];
        if (step->kind != RSP_ATTEND) continue;
        rsp_cudnn_call like = call_for(plan, pass, step, scale, capability);
        lowered->steps[index].start = lowered->calls.count;
        RSP_TRY(rsp_lower_attention(lowered, pass, step, &like, capability));
        lowered->steps[index].end = lowered->calls.count;
        rsp_view d_out = pass->views.items[step->views.start + 3];
        if (like.shape.backward && d_out.place != RSP_D_OUT)
            lowered->stand_in_bytes = rsp_length(rsp_view_bytes(d_out));
    }
    return RSP_OK;
}

void rsp_lowered_free(rsp_lowered *lowered) {
    free(lowered->calls.items);
    free(lowered->steps);
}
