#include "plan/steps.h"

rsp_view rsp_tensor_view(const rsp_shape *shape, int64_t tokens, rsp_place tensor) {
    rsp_view view = {.place = tensor,
                     .type = shape->type,
                     .tokens = tokens,
                     .heads = shape->heads,
                     .width = shape->value_dim};
    if (tensor == RSP_K || tensor == RSP_V || tensor == RSP_DK || tensor == RSP_DV)
        view.heads = shape->kv_heads;
    if (tensor == RSP_Q || tensor == RSP_K || tensor == RSP_DQ || tensor == RSP_DK) view.width = shape->dim;
    if (tensor == RSP_LSE || tensor == RSP_D_LSE) view.type = RSP_F32, view.width = 1;
    return view;
}

static bool is_empty(rsp_view view) { return view.tokens == 0 || view.heads == 0; }

rsp_status rsp_add_step(rsp_pass *pass, rsp_step_kind kind, const rsp_view *views, int64_t view_count,
                        rsp_range items) {
    if (pass->is_only_counted || (view_count > 0 && is_empty(views[0]))) return RSP_OK;
    rsp_range taken = {pass->views.count, pass->views.count + view_count};
    for (int64_t i = 0; i < view_count; i++) RSP_TRY(RSP_PUSH(pass->views, views[i]));
    return RSP_PUSH(pass->steps, (rsp_step){.kind = kind, .views = taken, .items = items});
}

rsp_status rsp_add_clear(rsp_pass *pass, rsp_view to) {
    return rsp_add_step(pass, RSP_CLEAR, &to, 1, (rsp_range){0, 0});
}

rsp_status rsp_add_copy(rsp_pass *pass, rsp_view to, rsp_view from) {
    if (to.place == from.place && to.place < RSP_TENSORS) return RSP_OK; /* computed where it belongs */
    RSP_TRY(RSP_PUSH(pass->runs, (rsp_range){0, from.tokens}));
    return rsp_add_step(pass, RSP_PACK, (rsp_view[]){to, from}, 2,
                        (rsp_range){pass->runs.count - 1, pass->runs.count});
}

rsp_status rsp_add_transfer(rsp_pass *pass, rsp_step_kind kind, int64_t peer, rsp_view view) {
    if (is_empty(view)) return RSP_OK;
    RSP_TRY(rsp_add_step(pass, kind, &view, 1, (rsp_range){pass->transfers, pass->transfers + 1}));
    if (!pass->is_only_counted) pass->steps.items[pass->steps.count - 1].peer = (int)peer;
    pass->bytes_by_peer[peer][kind == RSP_SEND] += rsp_length(rsp_view_bytes(view));
    pass->transfers++;
    return RSP_OK;
}

rsp_status rsp_add_launch(rsp_pass *pass, int64_t first_transfer) {
    rsp_range transfers = {first_transfer, pass->transfers};
    return rsp_length(transfers) ? rsp_add_step(pass, RSP_LAUNCH, NULL, 0, transfers) : RSP_OK;
}

rsp_status rsp_add_wait(rsp_pass *pass, rsp_range transfers) {
    return rsp_length(transfers) ? rsp_add_step(pass, RSP_WAIT, NULL, 0, transfers) : RSP_OK;
}

rsp_view rsp_take_view(rsp_pass *pass, rsp_place buffer, int64_t *used, rsp_type type, int64_t tokens,
                       int64_t heads, int64_t width) {
    rsp_view view = {buffer,
                     type,
                     tokens,
                     heads,
                     width,
                     .offset = *used,
                     .token_stride = heads * width,
                     .head_stride = width};
    *used = rsp_view_bytes(view).end;
    pass->buffer_bytes[buffer] = rsp_max(pass->buffer_bytes[buffer], rsp_round_up(*used, RSP_CACHE_LINE));
    return view;
}

rsp_view rsp_take_scratch(rsp_pass *pass, rsp_type type, int64_t tokens, int64_t heads, int64_t width) {
    int64_t used = pass->buffer_bytes[RSP_SCRATCH];
    return rsp_take_view(pass, RSP_SCRATCH, &used, type, tokens, heads, width);
}

void rsp_pass_free(rsp_pass *pass) {
    free(pass->steps.items);
    free(pass->views.items);
    free(pass->runs.items);
    free(pass->blocks.items);
}
