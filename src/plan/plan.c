/* A rank's plan: what comes before and after the stages in each direction. */
#include <math.h>

#include "plan/choice.h"
#include "plan/routes.h"

static rsp_status add_stages(rsp_planner *p, rsp_operands operands) {
    p->operands = operands;
    return p->router ? rsp_add_relayed_stages(p) : rsp_add_stages(p, (rsp_range){0, p->pass->transfers});
}

static rsp_status add_forward(rsp_planner *p) {
    rsp_view out = rsp_own(p, RSP_OUT), lse = rsp_own(p, RSP_LSE);
    rsp_operands o = {0};
    RSP_TRY(rsp_add_all_to_all_in(p, rsp_own(p, RSP_Q), &o.q));
    o.out = rsp_gathered_result(p, out, RSP_F32);
    o.statistics = rsp_take_scratch(p->pass, RSP_F32, o.q.tokens, o.q.heads, 2);
    RSP_TRY(rsp_add_clear(p->pass, o.out));
    RSP_TRY(rsp_add_clear(p->pass, o.statistics));

    RSP_TRY(add_stages(p, o));

    rsp_view gathered_out = out.type == RSP_F32 ? o.out : rsp_gathered_result(p, out, out.type);
    rsp_view gathered_lse = rsp_gathered_result(p, lse, RSP_F32);
    RSP_TRY(rsp_add_step(p->pass, RSP_FINISH, (rsp_view[]){o.out, o.statistics, gathered_out, gathered_lse},
                         4, (rsp_range){0, 0}));
    RSP_TRY(rsp_add_all_to_all_out(p, gathered_out, out));
    return rsp_add_all_to_all_out(p, gathered_lse, lse);
}

/* Gradients are summed in fp32: in the caller's tensor if it is that. */
static rsp_view sums_for(rsp_planner *p, rsp_view own) {
    return own.type == RSP_F32 ? own : rsp_take_scratch(p->pass, RSP_F32, own.tokens, own.heads, own.width);
}

static rsp_status add_backward(rsp_planner *p) {
    rsp_view d_out = rsp_own(p, RSP_D_OUT), dq = rsp_own(p, RSP_DQ);
    rsp_view dk = rsp_own(p, RSP_DK), dv = rsp_own(p, RSP_DV);
    rsp_view statistics = rsp_take_scratch(p->pass, RSP_F32, d_out.tokens, d_out.heads, 2);
    rsp_view prepared[] = {rsp_own(p, RSP_OUT), d_out, rsp_own(p, RSP_LSE), rsp_own(p, RSP_D_LSE),
                           statistics};
    RSP_TRY(rsp_add_step(p->pass, RSP_PREPARE, prepared, RSP_COUNT(prepared), (rsp_range){0, 0}));

    rsp_operands o;
    RSP_TRY(rsp_add_all_to_all_in(p, rsp_own(p, RSP_Q), &o.q));
    RSP_TRY(rsp_add_all_to_all_in(p, d_out, &o.out));
    RSP_TRY(rsp_add_all_to_all_in(p, statistics, &o.statistics));
    o.dq = rsp_gathered_result(p, dq, RSP_F32);
    o.dk = sums_for(p, dk);
    o.dv = sums_for(p, dv);
    RSP_TRY(rsp_add_clear(p->pass, o.dq));
    RSP_TRY(rsp_add_clear(p->pass, o.dk));
    RSP_TRY(rsp_add_clear(p->pass, o.dv));

    RSP_TRY(add_stages(p, o));

    RSP_TRY(rsp_add_all_to_all_out(p, o.dq, dq));
    RSP_TRY(rsp_add_copy(p->pass, dk, o.dk));
    return rsp_add_copy(p->pass, dv, o.dv);
}

static rsp_status add_pass(rsp_planner *p, rsp_plan_summary *both) {
    rsp_pass *pass = p->pass;
    rsp_pass_summary *summary = p->backward ? &both->backward : &both->forward;
    RSP_TRY(RSP_NEW(pass->bytes_by_peer, p->layout->degree));
    rsp_status status = p->backward ? add_backward(p) : add_forward(p);
    for (int peer = 0; peer < p->layout->degree; peer++) {
        int64_t received = pass->bytes_by_peer[peer][false], sent = pass->bytes_by_peer[peer][true];
        summary->bytes_received += received, summary->bytes_sent += sent;
        if (p->groups.nodes->of[peer] != p->groups.nodes->of[p->rank])
            both->bytes_received_between_nodes += received, both->bytes_sent_between_nodes += sent;
    }
    free(pass->bytes_by_peer);
    pass->bytes_by_peer = NULL;
    summary->key_buffer_bytes = rsp_buffer_start(pass, RSP_SCRATCH);
    summary->buffer_bytes = rsp_workspace_bytes(pass);
    return status;
}

static void summarize(const rsp_planner *p, const rsp_plan_options *options, rsp_plan *plan) {
    rsp_plan_summary *summary = &plan->summary;
    summary->strategy = options->strategy, summary->ulysses_degree = options->ulysses_degree;
    summary->tokens = rsp_layout_tokens(p->layout, p->rank), summary->heads = rsp_length(p->heads);
    int64_t first_row = rsp_tokens_of(p->layout, (rsp_range){p->members.start, p->rank});
    for (int64_t i = 0; i < p->needs.blocks.count; i++) {
        const rsp_block *block = &p->needs.blocks.items[i];
        int64_t pairs = rsp_block_pairs(block);
        if (summary->heads > 0) summary->pairs += pairs;
        if (block->q_row >= first_row && block->q_row < first_row + summary->tokens)
            summary->own_pairs += pairs;
    }
    if (summary->heads == 0) return;
    for (int owner = 0; owner < plan->degree; owner++)
        summary->keys_received += owner == p->rank ? 0 : p->needs.incoming[owner].tokens;
}

static uint64_t hash_of_routes(const rsp_nodes *nodes, rsp_relay_stages stages) {
    uint64_t hash = rsp_hash(rsp_hash(0, (uint64_t)stages.chunks), (uint64_t)stages.turns);
    for (int64_t rank = 0; rank < nodes->degree; rank++) hash = rsp_hash(hash, (uint64_t)nodes->of[rank]);
    return hash;
}

static rsp_status fill(rsp_plan *plan, rsp_planner *p, const rsp_plan_options *options,
                       rsp_exact_order *order) {
    p->members = rsp_members(&p->groups, p->rank / p->groups.size);
    p->heads = rsp_heads_of(&p->groups, p->shape, p->rank);
    p->kv_heads = rsp_kv_heads_of(&p->groups, p->shape, p->rank);
    plan->first_head = p->heads.start;
    RSP_TRY(rsp_needs_find(plan->mask, p->layout, &p->groups, p->rank, &p->needs));
    if (options->exact)
        RSP_TRY(
            rsp_exact_order_find(plan->mask, p->layout, &p->groups, p->shape, options->key_budget, order));
    rsp_relay_stages stages = {1, 1, 0};
    if (p->groups.relayed) {
        RSP_TRY(rsp_router_create(p, plan->mask, &p->router));
        stages = rsp_choose_relay_stages(rsp_router_crossing(p->router), p->layout, p->shape, options,
                                         p->groups.nodes);
        p->hop_pairs = stages.hop_pairs;
        plan->routes_hash = hash_of_routes(p->groups.nodes, stages);
    }
    for (int backward = 0; backward < 2; backward++) {
        p->pass = backward ? &plan->backward : &plan->forward;
        p->backward = backward;
        p->order = options->exact && !backward ? order : NULL;
        int64_t fewest = rsp_chunks_for(&p->groups, p->layout, p->shape, options->key_budget, backward);
        p->chunks = p->order ? order->chunks : rsp_max(stages.chunks, fewest);
        p->turns = p->order ? 1 : stages.turns;
        RSP_TRY(add_pass(p, &plan->summary));
    }
    summarize(p, options, plan);
    return RSP_OK;
}

static rsp_status create(const rsp_mask *mask, const rsp_layout *layout, int rank, const rsp_shape *shape,
                         const rsp_plan_options *options, bool is_only_counted, rsp_plan **plan) {
    *plan = NULL;
    rsp_plan_options chosen;
    RSP_TRY(rsp_take_all_inputs(mask, layout, shape, options, &chosen));
    if (rank < 0 || rank >= layout->degree)
        return RSP_FAIL(RSP_INVALID, "a layout of degree %d has no rank %d", layout->degree, rank);
    RSP_TRY(rsp_choose_strategy(mask, layout, shape, &chosen, INFINITY, NULL));
    RSP_TRY(RSP_NEW(*plan, 1));
    **plan = (rsp_plan){.mask = rsp_mask_share(mask),
                        .layout_hash = layout->hash,
                        .rank = rank,
                        .degree = layout->degree,
                        .shape = *shape,
                        .key_budget = chosen.key_budget,
                        .exact = chosen.exact,
                        .forward.is_only_counted = is_only_counted,
                        .backward.is_only_counted = is_only_counted};
    rsp_nodes *nodes;
    rsp_status status = rsp_nodes_find(&chosen, layout->degree, &nodes);
    if (status == RSP_OK) {
        rsp_planner planner = {
            .layout = layout, .shape = shape, .groups = rsp_ulysses_groups_of(nodes, &chosen), .rank = rank};
        rsp_exact_order order = {0};
        status = fill(*plan, &planner, &chosen, &order);
        free(order.tiles.items);
        free(planner.tiles.items);
        free(planner.own.items);
        rsp_router_destroy(planner.router);
        rsp_needs_free(&planner.needs);
    }
    free(nodes);
    if (status != RSP_OK) {
        rsp_plan_destroy(*plan);
        *plan = NULL;
    }
    return status;
}

rsp_status rsp_plan_create(const rsp_mask *mask, const rsp_layout *layout, int rank, const rsp_shape *shape,
                           const rsp_plan_options *options, rsp_plan **plan) {
    return create(mask, layout, rank, shape, options, false, plan);
}

rsp_status rsp_plan_count(const rsp_mask *mask, const rsp_layout *layout, int rank, const rsp_shape *shape,
                          const rsp_plan_options *options, rsp_plan_summary *summary) {
    rsp_plan *plan;
    RSP_TRY(create(mask, layout, rank, shape, options, true, &plan));
    *summary = plan->summary;
    rsp_plan_destroy(plan);
    return RSP_OK;
}

void rsp_plan_destroy(rsp_plan *plan) {
    if (!plan) return;
    rsp_mask_destroy(plan->mask);
    rsp_pass_free(&plan->forward);
    rsp_pass_free(&plan->backward);
    free(plan);
}

const rsp_plan_summary *rsp_plan_summarize(const rsp_plan *plan) { return &plan->summary; }
