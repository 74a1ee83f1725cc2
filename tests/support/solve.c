#include "support/solve.h"

#include "attention/attention.h"
#include "support/numbers.h"

static local local_for(memory_order order, rsp_type type, int64_t tokens, int64_t heads, int64_t width) {
    int64_t bytes = tokens * (heads + 1) * (width + 3) * 4;
    void *data = memset(zeros(bytes, 1), 0xff, (size_t)bytes);
    rsp_tensor forms[] = {rsp_token_major(data, heads, width),
                          rsp_head_major(data, tokens, width),
                          {data, (heads + 1) * (width + 3), width + 3}};
    return (local){forms[order], type, tokens, heads, width, bytes};
}

static int64_t index_of(const local *l, int64_t i) {
    return i / l->width / l->heads * l->tensor.token_stride +
           i / l->width % l->heads * l->tensor.head_stride + i % l->width;
}

static rsp_status scatter(const rsp_layout *layout, int rank, const double *whole, const local *to) {
    int64_t row = to->heads * to->width;
    double *shard = zeros(to->tokens * row, sizeof *shard);
    rsp_status status = rsp_shard(layout, rank, whole, row * (int64_t)sizeof *shard, shard);
    for (int64_t i = 0; i < to->tokens * row; i++) {
        if (to->type == RSP_F32)
            ((float *)to->tensor.data)[index_of(to, i)] = (float)shard[i];
        else
            ((uint16_t *)to->tensor.data)[index_of(to, i)] = encode_half(shard[i], to->type);
    }
    free(shard);
    return status;
}

static rsp_status gather(rsp_group *group, const rsp_layout *layout, const local *from, double *whole) {
    int64_t row = from->heads * from->width;
    double *shard = zeros(from->tokens * row, sizeof *shard);
    for (int64_t i = 0; i < from->tokens * row; i++)
        shard[i] = from->type == RSP_F32
                       ? ((float *)from->tensor.data)[index_of(from, i)]
                       : decode_half(((uint16_t *)from->tensor.data)[index_of(from, i)], from->type);
    rsp_status status = rsp_unshard(group, layout, shard, row * (int64_t)sizeof *shard, whole);
    free(shard);
    return status;
}

/* Fills the working memory with NaN, and starts the count of bytes. */
static rsp_status start_checking(checker *checking, rsp_attention *attention, const rsp_pass *pass) {
    if (!checking) return RSP_OK;
    RSP_TRY(rsp_reserve_pass(attention, pass));
    checking->workspace = memset(attention->workspace, 0xff, (size_t)attention->workspace_bytes);
    checking->workspace_bytes = attention->workspace_bytes;
    checking->bytes_sent = 0;
    return RSP_OK;
}

/* Beside the plan's bytes, a call sends one word for each other rank to compare inputs. */
static rsp_status end_checking(checker *checking, int degree, const rsp_pass_summary *planned) {
    if (!checking) return RSP_OK;
    checking->workspace_bytes = 0;
    if (checking->bytes_sent == planned->bytes_sent + 8 * (int64_t)(degree - 1)) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%" PRId64 " bytes were sent, but the plan has %" PRId64,
                    checking->bytes_sent, planned->bytes_sent);
}

static rsp_status attend_with(rsp_attention *attention, checker *checking, const problem *p,
                              const rsp_plan *plan, const local *t, float *d_sinks) {
    rsp_qkv in = {t[RSP_Q].tensor, t[RSP_K].tensor, t[RSP_V].tensor},
            gradients = {t[RSP_DQ].tensor, t[RSP_DK].tensor, t[RSP_DV].tensor};
    rsp_outputs outputs = {t[RSP_OUT].tensor, t[RSP_D_OUT].tensor, t[RSP_LSE].tensor.data,
                           p->d_lse ? t[RSP_D_LSE].tensor.data : NULL};
    RSP_TRY(start_checking(checking, attention, &plan->forward));
    RSP_TRY(rsp_attention_forward(attention, plan, &p->scores, &in, outputs.out, t[RSP_LSE].tensor.data));
    RSP_TRY(end_checking(checking, p->degree, &rsp_plan_summarize(plan)->forward));
    RSP_TRY(start_checking(checking, attention, &plan->backward));
    RSP_TRY(rsp_attention_backward(attention, plan, &p->scores, &in, &outputs, &gradients,
                                   p->has_sinks ? d_sinks : NULL));
    return end_checking(checking, p->degree, &rsp_plan_summarize(plan)->backward);
}

static rsp_status attend_on_cpu(void *checking, rsp_group *group, const problem *p, const rsp_plan *plan,
                                const local *t, float *d_sinks) {
    rsp_attention *attention;
    RSP_TRY(rsp_attention_create(
        group, &(rsp_attention_options){sizeof(rsp_attention_options), p->threads, p->isa}, &attention));
    rsp_status status = attend_with(attention, checking, p, plan, t, d_sinks);
    rsp_attention_destroy(attention);
    return status;
}

static rsp_status solve_planned(rsp_group *group, attend_function *attend, void *context, const problem *p,
                                const rsp_layout *layout, const rsp_plan *plan, answer *got) {
    const double *inputs[RSP_TENSORS] = {p->q, p->k, p->v, [RSP_D_OUT] = p->d_out, p->d_lse};
    double *results[RSP_TENSORS] = {[RSP_OUT] = got->out, got->lse, [RSP_DQ] = got->dq, got->dk, got->dv};
    rsp_shape s = p->shape;
    const int64_t heads[] = {s.heads, s.kv_heads, s.kv_heads, s.heads,    s.heads,
                             s.heads, s.heads,    s.heads,    s.kv_heads, s.kv_heads};
    const int64_t widths[] = {s.dim,       s.dim, s.value_dim, s.value_dim, 1,
                              s.value_dim, 1,     s.dim,       s.dim,       s.value_dim};
    int rank = rsp_group_rank(group);
    local t[RSP_TENSORS];
    for (int i = 0; i < RSP_TENSORS; i++) {
        bool is_lse = i == RSP_LSE || i == RSP_D_LSE;
        t[i] = local_for(is_lse ? TOKEN_MAJOR : p->order, is_lse ? RSP_F32 : s.type,
                         rsp_layout_tokens(layout, rank), heads[i], widths[i]);
    }
    float d_sinks[MOST_HEADS] = {0};
    rsp_status status;
    for (int i = 0; i < RSP_TENSORS; i++)
        if (inputs[i]) RSP_TRY_OR_DONE(scatter(layout, rank, inputs[i], &t[i]));
    RSP_TRY_OR_DONE(attend(context, group, p, plan, t, d_sinks));
    for (int i = 0; i < RSP_TENSORS; i++)
        if (results[i]) RSP_TRY_OR_DONE(gather(group, layout, &t[i], results[i]));
    for (int64_t head = 0; head < s.heads && p->has_sinks; head++) {
        got->d_sinks[head] = d_sinks[head];
        RSP_TRY_OR_DONE(rsp_all_reduce(group, &got->d_sinks[head], 1));
    }
done:
    for (int i = 0; i < RSP_TENSORS; i++) free(t[i].tensor.data);
    return status;
}

rsp_status solve_by(rsp_group *group, attend_function *attend, void *context, const problem *p, answer *got) {
    rsp_mask *mask = NULL;
    rsp_layout *layout = NULL;
    rsp_plan *plan = NULL;
    rsp_status status = problem_mask(p, &mask);
    if (status == RSP_OK) status = problem_layout(p, mask, &layout);
    if (status == RSP_OK)
        status = rsp_plan_create(mask, layout, rsp_group_rank(group), &p->shape, &p->plan, &plan);
    rsp_mask_destroy(mask); /* a plan outlives it */
    status = rsp_group_agree(group, status);
    if (status == RSP_OK && plan) status = solve_planned(group, attend, context, p, layout, plan, got);
    rsp_plan_destroy(plan);
    rsp_layout_destroy(layout);
    return status;
}

rsp_status solve_on(rsp_group *group, checker *checking, const problem *p, answer *got) {
    return solve_by(group, attend_on_cpu, checking, p, got);
}

typedef struct shared {
    const problem *problem;
    checked_world *world;
    answer *got;
} shared;

static rsp_status solve_as_thread(rsp_group *threads, void *context) {
    const shared *s = context;
    int rank = rsp_group_rank(threads);
    checker checking = {.world = s->world, .rank = rank};
    rsp_group *checked = NULL;
    if (s->world)
        RSP_TRY(rsp_group_create(&checking_transport, &checking, rank, s->problem->degree, &checked));
    answer spare = answer_for(s->problem);
    rsp_status status = solve_on(checked ? checked : threads, checked ? &checking : NULL, s->problem,
                                 rank == 0 ? s->got : &spare);
    if (checked && status != RSP_OK) checking_transport.abort(&checking, "");
    answer_free(&spare);
    rsp_group_destroy(checked);
    return status;
}

rsp_status solve(const problem *p, bool checking, answer *got) {
    *got = answer_for(p);
    shared s = {p, checking ? checked_world_create() : NULL, got};
    rsp_status status = rsp_run_threads(p->degree, solve_as_thread, &s);
    if (s.world) checked_world_destroy(s.world);
    return status;
}
