#include "cuda/pass.h"

static rsp_status lower_runs(rsp_tables *tables, const rsp_pass *pass, const rsp_step *step,
                             rsp_lowered_rows *rows) {
    rsp_span_list spans = {.count = rsp_length(step->items)};
    RSP_TRY(RSP_NEW(spans.items, spans.count));
    for (int64_t i = 0, at = 0; i < spans.count; at += rsp_length(spans.items[i++].rows))
        spans.items[i] = (rsp_span){pass->runs.items[step->items.start + i], at, false};
    rsp_status status = rsp_lower_rows(tables, &spans, rows);
    free(spans.items);
    return status;
}

#define ADD_LIST(made, lists, name)                    \
    rsp_add_table(&(made)->tables, (lists).name.items, \
                  (lists).name.count *(int64_t)sizeof *(lists).name.items, &(made)->name)

static rsp_status add_work_lists(const rsp_pass *pass, rsp_gpu_pass *made) {
    rsp_work_lists lists = {0};
    rsp_status status;
    RSP_TRY_OR_DONE(rsp_work_lists_create(pass, made->kernel->shapes, &lists));
    RSP_TRY_OR_DONE(ADD_LIST(made, lists, items));
    RSP_TRY_OR_DONE(ADD_LIST(made, lists, strips));
    RSP_TRY_OR_DONE(ADD_LIST(made, lists, bitmaps));
    RSP_TRY_OR_DONE(ADD_LIST(made, lists, indices));
    RSP_TRY_OR_DONE(ADD_LIST(made, lists, visits));
    made->has_unvisited_queries = lists.has_unvisited_queries;
    made->launches = lists.launches.items, made->launch_count = lists.launches.count;
    lists.launches.items = NULL;
    for (int64_t i = 0; i < made->launch_count; i++)
        made->steps[made->launches[i].steps.start].launch = &made->launches[i];
done:
    rsp_work_lists_free(&lists);
    return status;
}

rsp_status rsp_gpu_pass_create(const rsp_pass *pass, const rsp_gpu_kernel *kernel, rsp_gpu_pass *made) {
    made->kernel = kernel;
    RSP_TRY(RSP_NEW(made->steps, pass->steps.count));
    for (int64_t i = 0; i < pass->steps.count; i++) {
        const rsp_step *step = &pass->steps.items[i];
        if (step->kind == RSP_FINISH) made->finish = step;
        if (step->kind == RSP_PACK || step->kind == RSP_ACCUMULATE)
            RSP_TRY(lower_runs(&made->tables, pass, step, &made->steps[i].runs));
    }
    return kernel ? add_work_lists(pass, made) : RSP_OK;
}

void rsp_gpu_pass_free(rsp_gpu_pass *pass) {
    free(pass->steps);
    free(pass->tables.items);
    free(pass->launches);
}
