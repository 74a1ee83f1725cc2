/* A stage is one launch of an attention kernel, and every other step one job on rows. Forward neither clears
 * nor divides in a pass of its own: a query's first launch starts its state, and its last one writes its
 * output. */
#include "cuda/device.h"

/* A launch's operands: the step's views, and in forward the output and the log-sum-exp. */
enum { Q, K, V, SUMS, D_OUT = SUMS, STATISTICS, OUT, DQ = OUT, LSE, DK = LSE, DV };

/* With every bit set, all three types are NaN. No later step writes over it. */
void rsp_gpu_fill_with_nan(const rsp_gpu_run *run) {
    size_t bytes = (size_t)rsp_workspace_bytes(run->call->pass);
    rsp_keep(run->failure, RSP_CUDA(cudaMemsetAsync, run->workspace, 0xff, bytes, run->stream));
}

void rsp_gpu_keep_failure(const rsp_gpu_run *run, rsp_status status) {
    if (rsp_keep(run->failure, status) != RSP_OK) rsp_gpu_fill_with_nan(run);
}

void rsp_gpu_rows(const rsp_gpu_run *run, rsp_row_job job, int64_t tokens, const rsp_array *grid) {
    job.tokens = tokens, job.heads = (int)grid->heads;
    job.vectors = job.op >= RSP_ROWS_MERGE_STATISTICS ? 1 : (int)rsp_divide_up(grid->width, RSP_VECTOR_WIDTH);
    if (run->failure->status == RSP_OK && tokens > 0)
        rsp_gpu_keep_failure(run, RSP_CUDA(rsp_launch_rows, run->stream, &job));
}

static const rsp_gpu_step *gpu_step(const rsp_gpu_run *run, const rsp_work *work) {
    return &run->pass->steps[work->step - run->call->pass->steps.items];
}

/* ---- The workspace: the pass's buffers, the launches' counters, the sinks' partial sums, aligned copies
 * ---- */

static int64_t counters_start(const rsp_call *call) {
    return rsp_round_up(rsp_workspace_bytes(call->pass), RSP_GPU_ALIGNMENT);
}

static int64_t partial_sums_start(const rsp_gpu_pass *pass, const rsp_call *call) {
    return counters_start(call) + rsp_round_up(pass->launch_count * (int64_t)sizeof(int), RSP_GPU_ALIGNMENT);
}

static int64_t partial_sum_count(const rsp_call *call) {
    return rsp_divide_up(call->plan->summary.tokens, RSP_TOKENS_PER_PARTIAL_SUM);
}

static int64_t copies_start(const rsp_gpu_pass *pass, const rsp_call *call) {
    int64_t bytes = partial_sum_count(call) * call->plan->shape.heads * (int64_t)sizeof(float);
    return partial_sums_start(pass, call) + rsp_round_up(bytes, RSP_GPU_ALIGNMENT);
}

static int list_operands(const rsp_gpu_pass *pass, const rsp_call *call, const rsp_launch *launch,
                         rsp_view *views) {
    rsp_range own = call->pass->steps.items[launch->steps.start].views;
    memcpy(views, call->pass->views.items + own.start, (size_t)rsp_length(own) * sizeof *views);
    if (!pass->finish) return DV + 1;
    memcpy(views + OUT, call->pass->views.items + pass->finish->views.start + 2, 2 * sizeof *views);
    return LSE + 1;
}

/* Kernels move rows in 16-byte words. An operand that does not allow that goes through a dense copy, padded
 * with zeros. This gives that copy's size, or 0 if there is none. */
static int64_t copy_bytes(const rsp_call *call, int operand, const rsp_view *view) {
    if (operand == STATISTICS || (operand == LSE && !rsp_is_backward(call))) return 0;
    bool is_tensor = view->place < RSP_TENSORS;
    rsp_tensor form =
        is_tensor ? call->tensors[view->place] : (rsp_tensor){NULL, view->token_stride, view->head_stride};
    int64_t size = rsp_type_bytes(view->type),
            start = is_tensor ? (int64_t)(uintptr_t)form.data : view->offset;
    if (view->width % RSP_VECTOR_WIDTH == 0 && form.token_stride > 0 && form.head_stride > 0 &&
        (start | form.token_stride * size | form.head_stride * size) % 16 == 0)
        return 0;
    return rsp_round_up(view->tokens * view->heads * rsp_round_up(view->width, RSP_VECTOR_WIDTH) * size,
                        RSP_GPU_ALIGNMENT);
}

int64_t rsp_gpu_workspace_bytes(const rsp_gpu_pass *pass, const rsp_call *call) {
    int64_t most = 0;
    for (int64_t i = 0; i < pass->launch_count; i++) {
        rsp_view views[RSP_MOST_VIEWS];
        int64_t bytes = 0;
        for (int operand = list_operands(pass, call, &pass->launches[i], views) - 1; operand >= 0; operand--)
            bytes += copy_bytes(call, operand, &views[operand]);
        most = rsp_max(most, bytes);
    }
    return copies_start(pass, call) + most;
}

/* ---- Attention ---- */

/* Whole groups of heads add to dK once, not once for each head, but make fewer and longer tasks. They are
 * taken where the longest is still no more than an eighth of a multiprocessor's work. */
static bool one_task_per_kv_head(const rsp_gpu_run *run, const rsp_launch *launch, int64_t kv_heads) {
    return run->settings->deterministic ||
           8 * launch->most_tiles * run->settings->gpu.sms <= launch->tiles * kv_heads;
}

static const void *table_at(const rsp_gpu_run *run, int64_t start) { return run->tables + start; }

static rsp_status launch_kernel(const rsp_gpu_run *run, const rsp_launch *launch, const rsp_array *operands) {
    const rsp_gpu_pass *pass = run->pass;
    const rsp_plan *plan = run->call->plan;
    int number = (int)(launch - pass->launches),
        *counters = (int *)(run->workspace + counters_start(run->call));
    rsp_kernel_arguments a = {.strips = table_at(run, pass->strips),
                              .bitmaps = table_at(run, pass->bitmaps),
                              .visits = table_at(run, pass->visits),
                              .launch = number,
                              .next_task = counters + number,
                              .first_head = (int)plan->first_head,
                              .heads_per_kv = (int)(plan->shape.heads / plan->shape.kv_heads),
                              .one_task_per_kv_head = one_task_per_kv_head(run, launch, operands[K].heads),
                              .scores = rsp_kernel_scores_of(run->call),
                              .q = operands[Q],
                              .k = operands[K],
                              .v = operands[V],
                              .statistics = operands[STATISTICS]};
    for (int side = 0; side < RSP_SIDES; side++) {
        a.items[side] = (const rsp_item *)table_at(run, pass->items) + launch->items[side].start;
        a.item_counts[side] = (int)rsp_length(launch->items[side]);
        a.indices[side] = (const int32_t *)table_at(run, pass->indices) + launch->first_index[side];
    }
    if (rsp_is_backward(run->call))
        a.d_out = operands[D_OUT], a.dq = operands[DQ], a.dk = operands[DK], a.dv = operands[DV];
    else
        a.sums = operands[SUMS], a.out = operands[OUT], a.lse = operands[LSE];
    if (number == 0)
        RSP_TRY(RSP_CUDA(cudaMemsetAsync, counters, 0, (size_t)pass->launch_count * sizeof *counters,
                         run->stream));
    int sms = run->settings->gpu.sms - (launch->overlaps_transfers ? run->settings->reserved_sms : 0);
    return rsp_from_cuda(pass->kernel->launch(&a, (int)rsp_max(sms, 1), run->stream), "launching attention");
}

static void copy(const rsp_gpu_run *run, const rsp_array *to, const rsp_array *from) {
    rsp_gpu_rows(run, (rsp_row_job){RSP_ROWS_GATHER, .to = *to, .from = *from, .map.used = to->tokens},
                 to->tokens, to);
}

static void attend(void *context, const rsp_work *work) {
    const rsp_gpu_run *run = context;
    const rsp_launch *launch = gpu_step(run, work)->launch;
    if (!launch) return;
    rsp_view views[RSP_MOST_VIEWS];
    rsp_array given[RSP_MOST_VIEWS] = {{0}}, aligned[RSP_MOST_VIEWS] = {{0}};
    int count = list_operands(run->pass, run->call, launch, views);
    char *space = run->workspace + copies_start(run->pass, run->call);
    for (int i = 0; i < count; i++) {
        rsp_array *array = &aligned[i];
        *array = given[i] = rsp_resolve(run->call, run->workspace, views[i]);
        int64_t bytes = copy_bytes(run->call, i, &views[i]);
        if (bytes == 0) continue;
        array->data = space, array->head_stride = array->width = rsp_round_up(array->width, RSP_VECTOR_WIDTH);
        array->token_stride = array->heads * array->width;
        copy(run, array, &given[i]);
        space += bytes;
    }
    if (run->failure->status == RSP_OK) rsp_gpu_keep_failure(run, launch_kernel(run, launch, aligned));
    for (int i = rsp_is_backward(run->call) ? DQ : SUMS; i < count; i++)
        if (aligned[i].data != given[i].data) copy(run, &given[i], &aligned[i]);
}

static void finish_unvisited(void *context, const rsp_work *work) {
    const rsp_gpu_run *run = context;
    if (!run->pass->has_unvisited_queries) return;
    const rsp_array *out = &work->arrays[2];
    rsp_row_job job = {RSP_ROWS_FINISH_UNVISITED, .to = *out, .lse = work->arrays[3],
                       .visits = table_at(run, run->pass->visits),
                       .sinks = rsp_kernel_scores_of(run->call).sinks};
    rsp_gpu_rows(run, job, out->tokens, out);
}

/* ---- The other steps ---- */

void rsp_gpu_clear(void *context, const rsp_work *work) {
    const rsp_array *to = work->arrays;
    rsp_gpu_rows(context, (rsp_row_job){RSP_ROWS_CLEAR, .to = *to}, to->tokens, to);
}

static void clear_gradients(void *context, const rsp_work *work) {
    if (rsp_is_backward(work->call)) rsp_gpu_clear(context, work);
}

void rsp_gpu_move_runs(void *context, const rsp_work *work) {
    const rsp_gpu_run *run = context;
    const rsp_array *a = work->arrays;
    rsp_row_map map = rsp_map_of(run->tables, &gpu_step(run, work)->runs);
    rsp_row_op op = work->step->kind == RSP_PACK ? RSP_ROWS_GATHER : RSP_ROWS_ADD;
    rsp_gpu_rows(run, (rsp_row_job){op, .to = a[0], .from = a[1], .map = map}, map.used, &a[0]);
}

/* Sums in two levels, so that the sum is parallel and has a fixed order. */
static void sum_sink_gradients(const rsp_gpu_run *run, const rsp_array *statistics) {
    const rsp_call *call = run->call;
    int64_t heads = statistics->heads;
    rsp_array shares = {run->workspace + partial_sums_start(run->pass, call),
                        RSP_F32,
                        partial_sum_count(call),
                        heads,
                        1,
                        heads,
                        1};
    rsp_array total = {call->d_sinks, RSP_F32, 1, heads, 1, heads, 1};
    rsp_row_job job = {RSP_ROWS_SINK_PARTIAL_SUMS, .to = shares, .statistics = *statistics,
                       .sinks = call->scores.sinks};
    rsp_gpu_rows(run, job, shares.tokens, &shares);
    rsp_gpu_rows(run, (rsp_row_job){RSP_ROWS_SUM_TOKENS, .to = total, .from = shares}, 1, &total);
}

void rsp_gpu_prepare(void *context, const rsp_work *work) {
    const rsp_array *a = work->arrays;
    rsp_row_job job = {RSP_ROWS_PREPARE, .to = a[0],    .from = a[1],
                       .lse = a[2],      .d_lse = a[3], .statistics = a[4]};
    rsp_gpu_rows(context, job, a->tokens, a);
    if (work->call->d_sinks) sum_sink_gradients(context, &a[4]);
}

const rsp_device rsp_gpu_device = {{
    [RSP_CLEAR] = clear_gradients,
    [RSP_PACK] = rsp_gpu_move_runs,
    [RSP_ACCUMULATE] = rsp_gpu_move_runs,
    [RSP_ATTEND] = attend,
    [RSP_FINISH] = finish_unvisited,
    [RSP_PREPARE] = rsp_gpu_prepare,
}};
