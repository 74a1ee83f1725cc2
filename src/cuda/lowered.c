#include "cuda/lowered.h"

#include "cuda/support.h"

rsp_status rsp_add_table(rsp_lowered *lowered, int64_t bytes, int64_t *start) {
    int64_t room = rsp_round_up(bytes, 16);
    RSP_TRY(RSP_RESERVE(lowered->tables, room));
    *start = lowered->tables.count;
    memset(lowered->tables.items + *start, 0, (size_t)room);
    lowered->tables.count += room;
    return RSP_OK;
}

/* `latest` has, for each row from `first_row` on, its last staged row so far plus one. */
static void link_span(rsp_span span, int64_t first_row, int32_t *latest, rsp_row_link *links) {
    for (int64_t i = 0; i < rsp_length(span.rows); i++) {
        int64_t row = span.backwards ? span.rows.end - 1 - i : span.rows.start + i;
        int32_t staged = (int32_t)(span.at + i), before = latest[row - first_row] - 1;
        links[staged] = (rsp_row_link){(int32_t)row, -1, before < 0};
        if (before >= 0) links[before].next = staged;
        latest[row - first_row] = staged + 1;
    }
}

rsp_status rsp_lower_rows(rsp_lowered *lowered, const rsp_span_list *spans, rsp_lowered_rows *rows) {
    rsp_range reach = spans->items[0].rows;
    bool in_a_row = true;
    *rows = (rsp_lowered_rows){.links = RSP_NO_TABLE, .first = reach.start};
    for (const rsp_span *span = spans->items; span < spans->items + spans->count; span++) {
        in_a_row &= !span->backwards && span->at == rows->used && span->rows.start == rows->first + span->at;
        rows->filled = rows->used = span->at + rsp_length(span->rows);
        reach = (rsp_range){rsp_min(reach.start, span->rows.start), rsp_max(reach.end, span->rows.end)};
    }
    if (in_a_row) return RSP_OK;
    int32_t *latest;
    RSP_TRY(rsp_add_table(lowered, rows->used * (int64_t)sizeof(rsp_row_link), &rows->links));
    RSP_TRY(RSP_NEW(latest, rsp_length(reach)));
    rsp_row_link *links = (rsp_row_link *)(lowered->tables.items + rows->links);
    for (int64_t i = 0; i < rows->used; i++) links[i] = (rsp_row_link){-1, -1, false};
    for (int64_t i = 0; i < spans->count; i++) link_span(spans->items[i], reach.start, latest, links);
    free(latest);
    return RSP_OK;
}

static rsp_status lower_runs(rsp_lowered *lowered, const rsp_pass *pass, const rsp_step *step,
                             rsp_lowered_rows *rows) {
    rsp_span_list spans = {.count = rsp_length(step->items)};
    RSP_TRY(RSP_NEW(spans.items, spans.count));
    for (int64_t i = 0, at = 0; i < spans.count; at += rsp_length(spans.items[i++].rows))
        spans.items[i] = (rsp_span){pass->runs.items[step->items.start + i], at, false};
    rsp_status status = rsp_lower_rows(lowered, &spans, rows);
    free(spans.items);
    return status;
}

/* What all calls of a step have in common. */
static rsp_fused_call call_for(const rsp_plan *plan, const rsp_pass *pass, const rsp_step *step, float scale,
                               int capability) {
    const rsp_view *views = pass->views.items + step->views.start;
    rsp_shape padded = rsp_pad_heads(plan->shape, capability);
    int64_t heads = views[0].heads, kv_heads = views[1].heads,
            group = plan->shape.heads / plan->shape.kv_heads;
    bool even = kv_heads == 1 || (plan->first_head % group == 0 && heads % group == 0);
    return (rsp_fused_call){.shape = {.heads = heads,
                                      .kv_heads = even ? kv_heads : heads,
                                      .dim = padded.dim,
                                      .value_dim = padded.value_dim,
                                      .backward = pass == &plan->backward,
                                      .type = padded.type,
                                      .scale = scale},
                            .head_group = even ? 0 : (int)group,
                            .head_shift = even ? 0 : (int)(plan->first_head % group)};
}

rsp_status rsp_lower_plan(const rsp_plan *plan, float scale, int capability, rsp_lowered *lowered) {
    for (int backward = 0; backward < 2; backward++) {
        const rsp_pass *pass = backward ? &plan->backward : &plan->forward;
        RSP_TRY(RSP_NEW(lowered->steps[backward], pass->steps.count));
        for (int64_t index = 0; index < pass->steps.count; index++) {
            const rsp_step *step = &pass->steps.items[index];
            rsp_lowered_step *made = &lowered->steps[backward][index];
            if (step->kind == RSP_PACK || step->kind == RSP_ACCUMULATE)
                RSP_TRY(lower_runs(lowered, pass, step, &made->runs));
            if (step->kind != RSP_ATTEND) continue;
            rsp_fused_call like = call_for(plan, pass, step, scale, capability);
            made->calls.start = lowered->calls.count;
            RSP_TRY(rsp_lower_attention(lowered, pass, step, &like, capability));
            made->calls.end = lowered->calls.count;
        }
    }
    return RSP_OK;
}

void rsp_lowered_free(rsp_lowered *lowered) {
    free(lowered->tables.items);
    free(lowered->calls.items);
    free(lowered->steps[0]);
    free(lowered->steps[1]);
}
