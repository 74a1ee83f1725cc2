/* The executor's table for the CPU: each kind of step as calls of the kernels. */
#include "attention/attention.h"

static void clear(void *context, const rsp_work *work) {
    rsp_cpu *cpu = context;
    cpu->kernels->clear(cpu, &work->arrays[0]);
}

/* One side's rows are the step's runs, and the other's follow each other. */
static void move_runs(void *context, const rsp_work *work) {
    rsp_cpu *cpu = context;
    bool packing = work->step->kind == RSP_PACK;
    for (int64_t i = work->step->items.start, row = 0; i < work->step->items.end; i++) {
        rsp_range run = work->call->pass->runs.items[i];
        rsp_array to = rsp_array_rows(work->arrays[0], packing ? row : run.start, rsp_length(run));
        rsp_array from = rsp_array_rows(work->arrays[1], packing ? run.start : row, rsp_length(run));
        (packing ? cpu->kernels->copy : cpu->kernels->add)(cpu, &to, &from);
        row += rsp_length(run);
    }
}

static void attend(void *context, const rsp_work *work) {
    enum { Q, K, V, OUT, STATISTICS, DQ, DK, DV };
    rsp_cpu *cpu = context;
    const rsp_call *call = work->call;
    const rsp_shape *shape = &call->plan->shape;
    const rsp_array *a = work->arrays;
    rsp_attend batch = {.blocks = call->pass->blocks.items + work->step->items.start,
                        .block_count = rsp_length(work->step->items),
                        .first_head = call->plan->first_head,
                        .heads_per_kv = shape->heads / shape->kv_heads,
                        .scores = &call->scores,
                        .row_pitch = rsp_row_pitch(call),
                        .bias_row_stride = call->bias_row_stride,
                        .q = a[Q],
                        .k = a[K],
                        .v = a[V],
                        .out = a[OUT],
                        .statistics = a[STATISTICS],
                        .dq = a[DQ],
                        .dk = a[DK],
                        .dv = a[DV]};
    (rsp_is_backward(call) ? cpu->kernels->attend_backward : cpu->kernels->attend_forward)(cpu, &batch);
}

static void finish(void *context, const rsp_work *work) {
    rsp_cpu *cpu = context;
    const rsp_array *a = work->arrays;
    const float *sinks = work->call->scores.sinks;
    cpu->kernels->finish_forward(cpu, &a[0], &a[1], sinks ? sinks + work->call->plan->first_head : NULL,
                                 &a[2], &a[3]);
}

static void prepare(void *context, const rsp_work *work) {
    rsp_cpu *cpu = context;
    const rsp_array *a = work->arrays;
    cpu->kernels->prepare_backward(cpu, &a[0], &a[1], &a[2], &a[3], &a[4]);
    if (work->call->d_sinks)
        cpu->kernels->sink_gradient(&a[4], work->call->scores.sinks, work->call->d_sinks);
}

const rsp_device rsp_cpu_device = {{
    [RSP_CLEAR] = clear,
    [RSP_PACK] = move_runs,
    [RSP_ACCUMULATE] = move_runs,
    [RSP_ATTEND] = attend,
    [RSP_FINISH] = finish,
    [RSP_PREPARE] = prepare,
}};
