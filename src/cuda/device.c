/* The executor's table for a card. Attention stages a call's rows as cuDNN wants them, runs it, and folds its
 * 16-bit results into the plan's fp32 sums. Every other step is one job on rows. */
#include "attention/executor.h"
#include "cuda/card.h"

typedef struct run {
    const rsp_card *card;
    const rsp_loaded *loaded;
    const rsp_call *call;
    rsp_failure *failure;
    bool has_stand_in;
} run;

/* With every bit set, all three types are NaN. No later step writes over it. */
static void spoil_buffers(const run *r) {
    size_t bytes = (size_t)rsp_workspace_bytes(r->call->pass);
    rsp_keep(r->failure, RSP_CUDA(cudaMemsetAsync, r->card->memory, 0xff, bytes, r->card->stream));
}

static void note(const run *r, rsp_status status) {
    if (rsp_keep(r->failure, status) != RSP_OK) spoil_buffers(r);
}

/* Over so many tokens, and the heads and columns of `grid`. */
static void launch(const run *r, rsp_row_job job, int64_t tokens, const rsp_array *grid) {
    job.tokens = tokens, job.heads = (int)grid->heads;
    job.pieces = job.op >= RSP_ROWS_MERGE_STATISTICS ? 1 : (int)rsp_divide_up(grid->width, RSP_PIECE);
    if (r->failure->status == RSP_OK && tokens > 0) note(r, RSP_CUDA(rsp_launch_rows, r->card->stream, &job));
}

static const rsp_lowered_step *lowered_step(const run *r, const rsp_work *work) {
    return &r->loaded->lowered.steps[rsp_is_backward(r->call)][work->step - r->call->pass->steps.items];
}

static rsp_row_map map_of(const run *r, const rsp_lowered_rows *rows) {
    const void *links = rows->links == RSP_NO_TABLE ? NULL : r->loaded->tables + rows->links;
    return (rsp_row_map){links, rows->first, rows->used};
}

static void clear(void *context, const rsp_work *work) {
    const rsp_array *to = work->arrays;
    launch(context, (rsp_row_job){RSP_ROWS_CLEAR, .to = *to}, to->tokens, to);
}

static void move_runs(void *context, const rsp_work *work) {
    const rsp_array *a = work->arrays;
    rsp_row_map map = map_of(context, &lowered_step(context, work)->runs);
    rsp_row_op op = work->step->kind == RSP_PACK ? RSP_ROWS_GATHER : RSP_ROWS_ADD;
    launch(context, (rsp_row_job){op, .to = a[0], .from = a[1], .map = map}, map.used, &a[0]);
}

static void finish(void *context, const rsp_work *work) {
    const rsp_array *a = work->arrays;
    rsp_row_job job = {RSP_ROWS_FINISH, .from = a[0], .statistics = a[1], .to = a[2], .lse = a[3]};
    launch(context, job, a->tokens, a);
}

static void prepare(void *context, const rsp_work *work) {
    const rsp_array *a = work->arrays;
    rsp_row_job job = {RSP_ROWS_PREPARE, .to = a[0], .from = a[1], .lse = a[2], .statistics = a[4]};
    launch(context, job, a->tokens, a);
}

/* One cuDNN call on its way. */
typedef struct staging {
    const run *run;
    const rsp_fused_call *call;
    void *operands[RSP_OPERANDS], *workspace;
} staging;

static staging staging_for(const run *r, const rsp_fused_call *call) {
    const rsp_fused_shape *shape = &call->shape;
    char *room = r->card->memory + rsp_stand_in_start(r->call->pass) +
                 (shape->backward ? r->loaded->stand_in_bytes : 0);
    staging s = {r, call, .workspace = room + rsp_staged_start(shape, RSP_FUSED_TENSORS)};
    for (int operand = 0; operand < RSP_OPERANDS; operand++)
        if (rsp_uses(shape, operand))
            s.operands[operand] = operand < RSP_FUSED_TENSORS ? room + rsp_staged_start(shape, operand)
                                                              : r->loaded->tables + call->tables[operand];
    return s;
}

static rsp_array staged(const staging *s, int tensor) {
    const rsp_fused_shape *shape = &s->call->shape;
    rsp_extent extent = rsp_extent_of(shape, tensor);
    return (rsp_array){.data = s->operands[tensor],
                       .type = tensor == RSP_FUSED_LSE ? RSP_F32 : shape->type,
                       .tokens = rsp_rows_of(shape, rsp_has_keys(tensor)),
                       .heads = extent.sizes[1],
                       .width = extent.sizes[3],
                       .token_stride = extent.strides[2],
                       .head_stride = extent.strides[1]};
}

/* A job between a staged tensor and its rows, without the arrays of either. */
static rsp_row_job job_on(const staging *s, rsp_row_op op, int tensor) {
    const rsp_fused_call *call = s->call;
    bool keys = rsp_has_keys(tensor);
    return (rsp_row_job){op,
                         .lse = staged(s, RSP_FUSED_LSE),
                         .map = map_of(s->run, keys ? &call->keys : &call->queries),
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
        launch(s->run, job, (rsp_has_keys(tensor) ? s->call->keys : s->call->queries).filled, &job.to);
}

static void run_fused(const staging *s) {
    const run *r = s->run;
    if (r->failure->status == RSP_OK)
        note(r, rsp_fused_run(r->card->fused, s->call->plan, s->operands, s->workspace));
}

static void attend_forward(staging *s, const rsp_array *sums, const rsp_array *statistics) {
    run_fused(s);
    rsp_row_job job = job_on(s, RSP_ROWS_MERGE_SUMS, RSP_FUSED_OUT);
    job.to = *sums, job.from = staged(s, RSP_FUSED_OUT), job.statistics = *statistics;
    launch(s->run, job, job.map.used, sums);
    job.op = RSP_ROWS_MERGE_STATISTICS;
    launch(s->run, job, job.map.used, sums);
}

static void attend_backward(staging *s, const rsp_array *out, const rsp_array *d_out,
                            const rsp_array *statistics, const rsp_array gradients[3]) {
    stage(s, RSP_FUSED_OUT, out);
    stage(s, RSP_FUSED_D_OUT, d_out);
    rsp_row_job job = job_on(s, RSP_ROWS_GATHER_LSE, RSP_FUSED_LSE);
    job.statistics = *statistics;
    launch(s->run, job, s->call->queries.filled, statistics);
    run_fused(s);
    for (int i = 0; i < 3; i++) {
        job = job_on(s, RSP_ROWS_ADD, RSP_FUSED_DQ + i);
        job.to = gradients[i], job.from = staged(s, RSP_FUSED_DQ + i);
        launch(s->run, job, job.map.used, &job.to);
    }
}

/* The caller's outputs where d_out is the caller's too. Otherwise stand-ins, made at the first step. */
static rsp_array outputs_for(run *r, const rsp_array *d_out, const rsp_array *statistics) {
    rsp_array out = *d_out;
    if (r->loaded->stand_in_bytes == 0) {
        rsp_tensor own = r->call->tensors[RSP_OUT];
        out.data = own.data, out.token_stride = own.token_stride, out.head_stride = own.head_stride;
        return out;
    }
    out.data = r->card->memory + rsp_stand_in_start(r->call->pass);
    if (!r->has_stand_in)
        launch(r, (rsp_row_job){RSP_ROWS_STAND_IN, .to = out, .from = *d_out, .statistics = *statistics},
               out.tokens, &out);
    r->has_stand_in = true;
    return out;
}

static void attend(void *context, const rsp_work *work) {
    run *r = context;
    const rsp_array *a = work->arrays;
    rsp_range calls = lowered_step(r, work)->calls;
    for (int64_t i = calls.start; i < calls.end && r->failure->status == RSP_OK; i++) {
        staging s = staging_for(r, &r->loaded->lowered.calls.items[i]);
        for (int tensor = RSP_FUSED_Q; tensor <= RSP_FUSED_V; tensor++) stage(&s, tensor, &a[tensor]);
        if (rsp_is_backward(r->call)) {
            rsp_array out = outputs_for(r, &a[3], &a[4]);
            attend_backward(&s, &out, &a[3], &a[4], &a[5]);
        } else {
            attend_forward(&s, &a[3], &a[4]);
        }
    }
}

static const rsp_device device = {{
    [RSP_CLEAR] = clear,
    [RSP_PACK] = move_runs,
    [RSP_ACCUMULATE] = move_runs,
    [RSP_ATTEND] = attend,
    [RSP_FINISH] = finish,
    [RSP_PREPARE] = prepare,
}};

void rsp_card_run(const rsp_card *card, const rsp_loaded *loaded, rsp_group *group, const rsp_call *call,
                  rsp_failure *failure) {
    run r = {card, loaded, call, failure, false};
    if (failure->status != RSP_OK) spoil_buffers(&r);
    rsp_status status =
        rsp_execute(&(rsp_executor){&device, &r, card->memory, group, loaded->transfers}, call);
    if (status != RSP_OK) failure->status = RSP_OK; /* a broken link matters more */
    rsp_keep(failure, status);
}
