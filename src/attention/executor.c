#include "attention/executor.h"

rsp_array rsp_resolve(const rsp_call *call, char *workspace, rsp_view view) {
    rsp_tensor whole = view.place < RSP_TENSORS
                           ? call->tensors[view.place]
                           : (rsp_tensor){workspace + rsp_buffer_start(call->pass, view.place) + view.offset,
                                          view.token_stride, view.head_stride};
    rsp_array array = {whole.data, view.type,          view.tokens,      view.heads,
                       view.width, whole.token_stride, whole.head_stride};
    if (array.data) array.data = rsp_array_at(&array, view.first_token, view.first_head);
    return array;
}

static void compute_step(const rsp_executor *e, const rsp_call *call, const rsp_step *step) {
    if (!e->device->compute[step->kind]) return;
    rsp_work work = {.call = call, .step = step};
    for (int64_t i = 0; i < rsp_length(step->views); i++)
        work.arrays[i] = rsp_resolve(call, e->workspace, call->pass->views.items[step->views.start + i]);
    e->device->compute[step->kind](e->context, &work);
}

void rsp_compute(const rsp_executor *e, const rsp_call *call, rsp_range steps) {
    for (int64_t i = steps.start; i < steps.end; i++) compute_step(e, call, &call->pass->steps.items[i]);
}

static rsp_status start_transfer(const rsp_executor *e, const rsp_call *call, const rsp_step *step) {
    rsp_view view = call->pass->views.items[step->views.start];
    rsp_transfer *transfer = &e->transfers[step->items.start];
    void *data = rsp_resolve(call, e->workspace, view).data;
    int64_t bytes = rsp_length(rsp_view_bytes(view));
    return step->kind == RSP_SEND ? rsp_start_send(e->group, transfer, step->peer, data, bytes)
                                  : rsp_start_receive(e->group, transfer, step->peer, data, bytes);
}

rsp_status rsp_execute(const rsp_executor *e, const rsp_call *call) {
    for (int64_t index = 0; index < call->pass->steps.count; index++) {
        const rsp_step *step = &call->pass->steps.items[index];
        switch (step->kind) {
        case RSP_SEND:
        case RSP_RECEIVE: RSP_TRY(start_transfer(e, call, step)); break;
        case RSP_LAUNCH: rsp_poll(e->group); break;
        case RSP_WAIT:
            RSP_TRY(rsp_wait(e->group, &e->transfers[step->items.start], rsp_length(step->items)));
            break;
        default: compute_step(e, call, step);
        }
    }
    return RSP_OK;
}
