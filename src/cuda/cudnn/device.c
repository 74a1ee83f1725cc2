/* The executor's table under cuDNN. An attention step copies a call's rows into cuDNN's layout, runs the
 * call, and merges its 16-bit results into the plan's fp32 sums, which a last job divides. The other steps
 * are as usual. */
#include "cuda/cudnn/cudnn.h"

/* One cuDNN call on its way. */
typedef struct staging {
    const rsp_cudnn_run *run;
    const rsp_cudnn_call *call;
    void *operands[RSP_OPERANDS], *workspace;
} staging;

static staging staging_for(const rsp_cudnn_run *r, const rsp_cudnn_call *call) {
    const rsp_cudnn_shape *shape = &call->shape;
    char *space = r->gpu.workspace + rsp_staging_start(r->gpu.call->pass, r->lowered);
    staging s = {r, call, .workspace = space + rsp_staged_start(shape, RSP_CUDNN_TENSORS)};
    for (int operand = 0; operand < RSP_OPERANDS; operand++)
        if (rsp_uses(shape, operand))
            s.operands[operand] = operand < RSP_CUDNN_TENSORS ? space + rsp_staged_start(shape, operand)
                                                              : (char *)r->gpu.tables + call->tables[operand];
    return s;
}

static rsp_array staged(const staging *s, int tensor) {
    const rsp_cudnn_shape *shape = &s->call->shape;
    rsp_extent extent = rsp_extent_of(shape, tensor);
    return (rsp_array){.data = s->operands[tensor],
                       .type = tensor == RSP_CUDNN_LSE ? RSP_F32 : shape->type,
                       .tokens = rsp_rows_of(shape, rsp_has_keys(tensor)),
                       .heads = extent.sizes[1],
                       .width = extent.sizes[3],
                       .token_stride = extent.strides[2],
                       .head_stride = extent.strides[1]};
}

/* A job between a staged tensor and its rows, without the arrays of either. */
static rsp_row_job job_on(const staging *s, rsp_row_op op, int tensor) {
    const rsp_cudnn_call *call = s->call;
    bool keys = rsp_has_keys(tensor);
    return (rsp_row_job){op,
                         .lse = staged(s, RSP_CUDNN_LSE),
                         .map = rsp_map_of(s->run->gpu.tables, keys ? &call->keys : &call->queries),
                         .head_group = keys ? call->head_group : 0,
                         .head_shift = keys ? call->head_shift : 0,
                         .lse_period = call->shape.packing == RSP_RAGGED ? 0 : call->shape.queries};
}

/* Rows that already lie as cuDNN wants them stay where they are. */
static void stage(staging *s, int tensor, const rsp_array *from) {
    rsp_row_job job = job_on(s, RSP_ROWS_GATHER, tensor);
    job.to = staged(s, tensor), job.from = *from;
    void *first = rsp_array_at(from, job.map.first, 0);
    if (!job.map.links && job.map.used == job.to.tokens && from->heads == job.to.heads &&
        from->width == job.to.width && from->token_stride == job.to.token_stride &&
        from->head_stride == job.to.head_stride && (uintptr_t)first % 16 == 0)
        s->operands[tensor] = first;
    else
        rsp_gpu_rows(&s->run->gpu, job, (rsp_has_keys(tensor) ? s->call->keys : s->call->queries).filled,
                     &job.to);
}

static void run_graph(const staging *s) {
    const rsp_cudnn_run *r = s->run;
    if (r->gpu.failure->status == RSP_OK)
        rsp_gpu_keep_failure(&r->gpu,
                             rsp_cudnn_graph_run(r->cudnn->handle, s->call->plan, s->operands, s->workspace));
}

static void attend_forward(staging *s, const rsp_array *sums, const rsp_array *statistics) {
    run_graph(s);
    rsp_row_job job = job_on(s, RSP_ROWS_MERGE_SUMS, RSP_CUDNN_OUT);
    job.to = *sums, job.from = staged(s, RSP_CUDNN_OUT), job.statistics = *statistics;
    rsp_gpu_rows(&s->run->gpu, job, job.map.used, sums);
    job.op = RSP_ROWS_MERGE_STATISTICS;
    rsp_gpu_rows(&s->run->gpu, job, job.map.used, sums);
}

static void attend_backward(staging *s, const rsp_array *out, const rsp_array *d_out,
                            const rsp_array *statistics, const rsp_array gradients[3]) {
    stage(s, RSP_CUDNN_OUT, out);
    stage(s, RSP_CUDNN_D_OUT, d_out);
    rsp_row_job job = job_on(s, RSP_ROWS_GATHER_LSE, RSP_CUDNN_LSE);
    job.statistics = *statistics;
    rsp_gpu_rows(&s->run->gpu, job, s->call->queries.filled, statistics);
    run_graph(s);
    for (int i = 0; i < 3; i++) {
        job = job_on(s, RSP_ROWS_ADD, RSP_CUDNN_DQ + i);
        job.to = gradients[i], job.from = staged(s, RSP_CUDNN_DQ + i);
        rsp_gpu_rows(&s->run->gpu, job, job.map.used, &job.to);
    }
}

/* The caller's outputs where d_out is the caller's too. Otherwise stand-ins, made at the first step. */
static rsp_array outputs_for(rsp_cudnn_run *r, const rsp_array *d_out, const rsp_array *statistics) {
    rsp_array out = *d_out;
    if (r->lowered->stand_in_bytes == 0) {
        rsp_tensor own = r->gpu.call->tensors[RSP_OUT];
        out.data = own.data, out.token_stride = own.token_stride, out.head_stride = own.head_stride;
        return out;
    }
    out.data = r->gpu.workspace + rsp_stand_in_start(r->gpu.call->pass);
    if (!r->has_stand_in)
        rsp_gpu_rows(&r->gpu,
                     (rsp_row_job){RSP_ROWS_STAND_IN, .to = out, .from = *d_out, .statistics = *statistics},
                     out.tokens, &out);
    r->has_stand_in = true;
    return out;
}

static void attend(void *context, const rsp_work *work) {
    rsp_cudnn_run *r = context;
    const rsp_array *a = work->arrays;
    rsp_range calls = r->lowered->steps[work->step - work->call->pass->steps.items];
    for (int64_t i = calls.start; i < calls.end && r->gpu.failure->status == RSP_OK; i++) {
        staging s = staging_for(r, &r->lowered->calls.items[i]);
        for (int tensor = RSP_CUDNN_Q; tensor <= RSP_CUDNN_V; tensor++) stage(&s, tensor, &a[tensor]);
        if (rsp_is_backward(r->gpu.call)) {
            rsp_array out = outputs_for(r, &a[3], &a[4]);
            attend_backward(&s, &out, &a[3], &a[4], &a[5]);
        } else {
            attend_forward(&s, &a[3], &a[4]);
        }
    }
}

static void finish(void *context, const rsp_work *work) {
    const rsp_array *a = work->arrays;
    rsp_row_job job = {RSP_ROWS_FINISH, .from = a[0], .statistics = a[1], .to = a[2], .lse = a[3]};
    rsp_gpu_rows(context, job, a->tokens, a);
}

const rsp_device rsp_cudnn_device = {{
    [RSP_CLEAR] = rsp_gpu_clear,
    [RSP_PACK] = rsp_gpu_move_runs,
    [RSP_ACCUMULATE] = rsp_gpu_move_runs,
    [RSP_ATTEND] = attend,
    [RSP_FINISH] = finish,
    [RSP_PREPARE] = rsp_gpu_prepare,
}};
