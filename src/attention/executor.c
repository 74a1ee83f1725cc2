#include "attention/executor.h"

typedef struct execution {
    rsp_cpu *cpu;
    const rsp_call *call;
    char *buffers[RSP_PLACES];
} execution;

rsp_status rsp_reserve_workspace(rsp_attention *attention, int64_t bytes) {
    if (attention->workspace && bytes <= attention->workspace_bytes) return RSP_OK;
    free(attention->workspace);
    attention->workspace_bytes = 0;
    RSP_TRY(RSP_NEW(attention->workspace, bytes));
    attention->workspace_bytes = bytes;
    return RSP_OK;
}

rsp_status rsp_reserve(rsp_attention *attention, const rsp_call *call) {
    const rsp_plan_summary *summary = &call->plan->summary;
    RSP_TRY(rsp_reserve_workspace(
        attention, (call->pass == &call->plan->forward ? summary->forward : summary->backward).buffer_bytes));
    return RSP_RESERVE(attention->transfers, call->pass->transfers);
}

static rsp_array resolve(const execution *e, rsp_view view) {
    rsp_tensor whole = view.place < RSP_TENSORS ? e->call->tensors[view.place]
                                                : (rsp_tensor){e->buffers[view.place] + view.offset,
                                                               view.token_stride, view.head_stride};
    rsp_array array = {whole.data, view.type,          view.tokens,      view.heads,
                       view.width, whole.token_stride, whole.head_stride};
    if (array.data) array.data = rsp_array_at(&array, view.first_token, view.first_head);
    return array;
}

static rsp_array rows_of(rsp_array array, int64_t first, int64_t count) {
    array.data = rsp_array_at(&array, first, 0);
    array.tokens = count;
    return array;
}

/* One side's rows are the step's runs, and the other's follow each other. */
static void move_runs(const execution *e, const rsp_step *step, const rsp_array *arrays) {
    rsp_cpu *cpu = e->cpu;
    bool packing = step->kind == RSP_PACK;
    for (int64_t i = step->items.start, row = 0; i < step->items.end; i++) {
        rsp_range run = e->call->pass->runs.items[i];
        rsp_array to = rows_of(arrays[0], packing ? row : run.start, rsp_length(run));
        rsp_array from = rows_of(arrays[1], packing ? run.start : row, rsp_length(run));
        (packing ? cpu->kernels->copy : cpu->kernels->add)(cpu, &to, &from);
        row += rsp_length(run);
    }
}

static void attend(const execution *e, const rsp_step *step, const rsp_array *a) {
    const rsp_plan *plan = e->call->plan;
    rsp_cpu *cpu = e->cpu;
    rsp_attend work = {e->call->pass->blocks.items + step->items.start,
                       rsp_length(step->items),
                       plan->first_head,
                       plan->shape.heads / plan->shape.kv_heads,
                       &e->call->scores,
                       a[0],
                       a[1],
                       a[2],
                       a[3],
                       a[4],
                       a[5],
                       a[6],
                       a[7]};
    (e->call->pass == &plan->forward ? cpu->kernels->attend_forward : cpu->kernels->attend_backward)(cpu,
                                                                                                     &work);
}

static execution lay_out(rsp_cpu *cpu, const rsp_call *call, char *workspace) {
    execution e = {cpu, call, {0}};
    for (int buffer = RSP_TENSORS; buffer < RSP_PLACES; workspace += call->pass->buffer_bytes[buffer++])
        e.buffers[buffer] = workspace;
    return e;
}

void rsp_compute(rsp_cpu *cpu, const rsp_call *call, char *workspace, int64_t index) {
    const execution e = lay_out(cpu, call, workspace);
    const rsp_step *step = &call->pass->steps.items[index];
    const float *sinks = call->scores.sinks;
    rsp_array a[RSP_MOST_VIEWS] = {0};
    for (int64_t i = 0; i < rsp_length(step->views); i++)
        a[i] = resolve(&e, call->pass->views.items[step->views.start + i]);

    switch (step->kind) {
    case RSP_CLEAR: cpu->kernels->clear(cpu, &a[0]); break;
    case RSP_PACK:
    case RSP_ACCUMULATE: move_runs(&e, step, a); break;
    case RSP_ATTEND: attend(&e, step, a); break;
    case RSP_FINISH:
        cpu->kernels->finish_forward(cpu, &a[0], &a[1], sinks ? sinks + call->plan->first_head : NULL, &a[2],
                                     &a[3]);
        break;
    case RSP_PREPARE:
        cpu->kernels->prepare_backward(cpu, &a[0], &a[1], &a[2], &a[3], &a[4]);
        if (call->d_sinks) cpu->kernels->sink_gradient(&a[4], sinks, call->d_sinks);
        break;
    default: break;
    }
}

static rsp_status start_transfer(rsp_attention *attention, const execution *e, const rsp_step *step) {
    rsp_view view = e->call->pass->views.items[step->views.start];
    rsp_transfer *transfer = &attention->transfers.items[step->items.start];
    void *data = resolve(e, view).data;
    int64_t bytes = rsp_length(rsp_view_bytes(view));
    return step->kind == RSP_SEND ? rsp_start_send(attention->group, transfer, step->peer, data, bytes)
                                  : rsp_start_receive(attention->group, transfer, step->peer, data, bytes);
}

rsp_status rsp_execute(rsp_attention *attention, const rsp_call *call) {
    const execution e = lay_out(attention->cpu, call, attention->workspace);
    for (int64_t index = 0; index < call->pass->steps.count; index++) {
        const rsp_step *step = &call->pass->steps.items[index];
        switch (step->kind) {
        case RSP_SEND:
        case RSP_RECEIVE: RSP_TRY(start_transfer(attention, &e, step)); break;
        case RSP_WAIT:
            RSP_TRY(rsp_wait(attention->group, &attention->transfers.items[step->items.start],
                             rsp_length(step->items)));
            break;
        default: rsp_compute(attention->cpu, call, attention->workspace, index);
        }
    }
    return RSP_OK;
}
