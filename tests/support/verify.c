/* The verifier reads finished steps and the mask, and nothing of how the planner came to them. */
#include "support/verify.h"

typedef struct transfer {
    const rsp_step *step;
    rsp_view view;
    struct transfer *partner;
    int64_t exchange_end; /* the first transfer of the next exchange */
    bool in_flight, done;
} transfer;

typedef struct rank_state {
    const rsp_plan *plan;
    const rsp_pass *pass;
    transfer *transfers;
    int64_t next_step;
    int64_t launched, finished; /* so many transfers are in exchanges that are */
} rank_state;

static bool is_transfer(const rsp_step *step) { return step->kind == RSP_SEND || step->kind == RSP_RECEIVE; }

static bool writes(const rsp_step *step, int64_t view) {
    switch (step->kind) {
    case RSP_SEND: return false;
    case RSP_ATTEND: return view >= (rsp_length(step->views) == RSP_MOST_VIEWS ? 5 : 3);
    case RSP_FINISH: return view >= 2;
    case RSP_PREPARE: return view == 4;
    default: return view == 0;
    }
}

static rsp_status check_view(const rank_state *r, int64_t index, int64_t view_index, rsp_range flying) {
    const rsp_step *step = &r->pass->steps.items[index];
    rsp_view view = r->pass->views.items[step->views.start + view_index];
    if (view.place < RSP_TENSORS)
        return is_transfer(step)
                   ? RSP_FAIL(RSP_INVALID, "step %" PRId64 " transfers a tensor, not a buffer", index)
                   : RSP_OK;
    rsp_range bytes = rsp_view_bytes(view);
    if (bytes.start < 0 || bytes.end > r->pass->buffer_bytes[view.place])
        return RSP_FAIL(RSP_INVALID, "step %" PRId64 " reaches outside its buffer", index);
    for (int64_t i = flying.start; i < flying.end; i++) {
        const transfer *t = &r->transfers[i];
        if (!t->in_flight || t->view.place != view.place ||
            rsp_length(rsp_intersect(bytes, rsp_view_bytes(t->view))) == 0)
            continue;
        if (t->step->kind == RSP_RECEIVE || writes(step, view_index))
            return RSP_FAIL(RSP_INVALID,
                            "step %" PRId64 " touches a buffer while transfer %" PRId64 " uses it", index, i);
    }
    return RSP_OK;
}

/* Also lists the rank's transfers. */
static rsp_status check_buffers(rank_state *r) {
    RSP_TRY(RSP_NEW(r->transfers, r->pass->transfers));
    rsp_range flying = {0, 0};
    int64_t launched = 0;
    for (int64_t index = 0; index < r->pass->steps.count; index++) {
        const rsp_step *step = &r->pass->steps.items[index];
        for (int64_t view = 0; view < rsp_length(step->views); view++)
            RSP_TRY(check_view(r, index, view, flying));
        if (is_transfer(step)) {
            if (step->items.start != flying.end || flying.end == r->pass->transfers || step->peer < 0 ||
                step->peer >= r->plan->degree)
                return RSP_FAIL(RSP_INVALID, "step %" PRId64 " has a wrong transfer number or peer", index);
            r->transfers[flying.end++] =
                (transfer){step, r->pass->views.items[step->views.start], .in_flight = true};
        }
        if (step->kind == RSP_LAUNCH && (step->items.start != launched || step->items.end != flying.end))
            return RSP_FAIL(RSP_INVALID, "step %" PRId64 " launches other transfers than the new ones",
                            index);
        while (step->kind == RSP_LAUNCH && launched < flying.end)
            r->transfers[launched++].exchange_end = flying.end;
        for (int64_t i = step->items.start; step->kind == RSP_WAIT && i < step->items.end; i++) {
            if (i >= launched || !r->transfers[i].in_flight)
                return RSP_FAIL(RSP_INVALID,
                                "step %" PRId64 " waits for transfer %" PRId64 ", which is not in flight",
                                index, i);
            r->transfers[i].in_flight = false;
        }
        while (flying.start < flying.end && !r->transfers[flying.start].in_flight) flying.start++;
    }
    return flying.start == r->pass->transfers
               ? RSP_OK
               : RSP_FAIL(RSP_INVALID, "transfer %" PRId64 " is never waited for", flying.start);
}

/* Pairs each of a rank's sends with the peer's first free receive from it. */
static rsp_status match_sends(rank_state *ranks, int rank) {
    for (int64_t i = 0; i < ranks[rank].pass->transfers; i++) {
        transfer *send = &ranks[rank].transfers[i];
        if (send->step->kind != RSP_SEND) continue;
        const rank_state *peer = &ranks[send->step->peer];
        for (int64_t j = 0; j < peer->pass->transfers && !send->partner; j++) {
            transfer *receive = &peer->transfers[j];
            if (receive->partner || receive->step->kind != RSP_RECEIVE || receive->step->peer != rank)
                continue;
            rsp_view a = send->view, b = receive->view;
            if (a.type != b.type || a.tokens != b.tokens || a.heads != b.heads || a.width != b.width)
                return RSP_FAIL(RSP_INVALID,
                                "transfer %" PRId64 " has another shape than its receive on rank %d", i,
                                send->step->peer);
            send->partner = receive, receive->partner = send;
        }
    }
    return RSP_OK;
}

/* The transfers of a rank's oldest exchange that is launched and not finished. */
static rsp_range running(const rank_state *r) {
    return (rsp_range){r->finished,
                       r->finished < r->launched ? r->transfers[r->finished].exchange_end : r->finished};
}

/* The strictest transport: a transfer moves only while its exchange is the running one on both sides. */
static bool move_transfers(rank_state *ranks, rank_state *r) {
    rsp_range own = running(r);
    bool moved = false, all_done = rsp_length(own) > 0;
    for (transfer *t = r->transfers + own.start; t < r->transfers + own.end; all_done &= t++->done) {
        const rank_state *peer = &ranks[t->step->peer];
        if (t->done || !t->partner || t->partner - peer->transfers >= running(peer).end) continue;
        t->done = t->partner->done = moved = true;
    }
    if (all_done) r->finished = own.end;
    return moved || all_done;
}

static bool take_steps(rank_state *r) {
    int64_t before = r->next_step;
    for (; r->next_step < r->pass->steps.count; r->next_step++) {
        const rsp_step *step = &r->pass->steps.items[r->next_step];
        if (step->kind == RSP_LAUNCH) r->launched = step->items.end;
        if (step->kind == RSP_WAIT && step->items.end > r->finished) break;
    }
    return r->next_step > before;
}

static rsp_status on_rank(int rank, rsp_status status) {
    return status == RSP_OK ? RSP_OK : RSP_FAIL(status, "rank %d: %s", rank, rsp_last_error());
}

static rsp_status check_transfers(rank_state *ranks, int degree) {
    for (int rank = 0; rank < degree; rank++) RSP_TRY(on_rank(rank, check_buffers(&ranks[rank])));
    for (int rank = 0; rank < degree; rank++) RSP_TRY(on_rank(rank, match_sends(ranks, rank)));
    for (bool moved = true; moved;) {
        moved = false;
        for (int rank = 0; rank < degree; rank++) {
            moved |= take_steps(&ranks[rank]);
            moved |= move_transfers(ranks, &ranks[rank]);
        }
    }
    for (int rank = 0; rank < degree; rank++)
        if (ranks[rank].next_step < ranks[rank].pass->steps.count)
            return RSP_FAIL(RSP_INVALID, "rank %d waits for ever at step %" PRId64, rank,
                            ranks[rank].next_step);
    return RSP_OK;
}

static int64_t pairs_in_mask(const rsp_mask *mask, const rsp_block *block) {
    rsp_range near = rsp_blocks_near(mask->blocks.items, mask->blocks.count, rsp_query_rows(block));
    int64_t pairs = 0;
    for (int64_t i = near.start; i < near.end; i++) {
        rsp_block both;
        if (rsp_block_within(&mask->blocks.items[i], block->slice, &both) &&
            both.slice.offset == block->slice.offset)
            pairs += rsp_block_pairs(&both);
    }
    return pairs;
}

/* Collects the blocks that are computed for a head, and the first later head for which they may be others. */
static rsp_status collect_blocks(const rank_state *r, int64_t head, rsp_block_list *blocks,
                                 int64_t *next_head) {
    for (int64_t index = 0; index < r->pass->steps.count; index++) {
        const rsp_step *step = &r->pass->steps.items[index];
        if (step->kind != RSP_ATTEND) continue;
        rsp_range heads = {r->plan->first_head,
                           r->plan->first_head + r->pass->views.items[step->views.start].heads};
        if (heads.end > head) *next_head = rsp_min(*next_head, heads.start > head ? heads.start : heads.end);
        for (int64_t i = step->items.start; heads.start <= head && head < heads.end && i < step->items.end;
             i++) {
            rsp_block block = r->pass->blocks.items[i];
            block.q_row = block.slice.q0, block.k_row = block.slice.k0;
            RSP_TRY(RSP_PUSH(*blocks, block));
        }
    }
    return RSP_OK;
}

/* Blocks that lie in the mask, share no pair and have as many pairs as it has, are the mask. */
static rsp_status check_pairs(const rank_state *ranks, int degree, rsp_block_list *blocks) {
    const rsp_mask *mask = ranks[0].plan->mask;
    for (int64_t head = 0, next_head; head < ranks[0].plan->shape.heads; head = next_head) {
        next_head = ranks[0].plan->shape.heads;
        blocks->count = 0;
        for (int rank = 0; rank < degree; rank++)
            RSP_TRY(collect_blocks(&ranks[rank], head, blocks, &next_head));
        rsp_blocks_sort(blocks->items, blocks->count);
        RSP_TRY(rsp_check_disjoint(blocks->items, blocks->count));
        int64_t pairs = 0;
        for (int64_t i = 0; i < blocks->count; i++) {
            const rsp_block *block = &blocks->items[i];
            if (pairs_in_mask(mask, block) != rsp_block_pairs(block))
                return RSP_FAIL(RSP_INVALID,
                                "a block at query %" PRId64 " and key %" PRId64 " leaves the mask",
                                block->slice.q0, block->slice.k0);
            pairs += rsp_block_pairs(block);
        }
        if (pairs != mask->pairs)
            return RSP_FAIL(RSP_INVALID,
                            "head %" PRId64 " computes %" PRId64 " of the mask's %" PRId64 " pairs", head,
                            pairs, mask->pairs);
    }
    return RSP_OK;
}

/* In the shapes that the kernels have, in turn. */
static rsp_status check_work_lists(const rsp_pass *pass, bool backward) {
    static const rsp_tile_shape shapes[2][2][RSP_SIDES] = {{{{128, 96}}, {{64, 48}}},
                                                           {{{0}, {128, 128}}, {{64, 32}, {64, 64}}}};
    rsp_work_lists lists = {0};
    rsp_status status = rsp_work_lists_create(pass, shapes[backward][pass->blocks.count % 2], &lists);
    if (status == RSP_OK) status = rsp_verify_work_lists(pass, &lists);
    rsp_work_lists_free(&lists);
    return status;
}

static rsp_status check_lowering(const rsp_pass *pass, bool backward) {
    RSP_TRY(check_work_lists(pass, backward));
    for (int64_t index = 0; index < pass->steps.count; index++) {
        const rsp_step *step = &pass->steps.items[index];
        if (step->kind != RSP_ATTEND) continue;
        const rsp_view *views = pass->views.items + step->views.start;
        RSP_TRY(rsp_verify_lowering(pass->blocks.items + step->items.start, rsp_length(step->items),
                                    views[0].tokens, views[1].tokens));
    }
    return RSP_OK;
}

static rsp_status verify_pass(const rsp_plan *const *plans, int degree, bool backward) {
    rank_state *ranks;
    rsp_block_list blocks = {0};
    RSP_TRY(RSP_NEW(ranks, degree));
    for (int rank = 0; rank < degree; rank++)
        ranks[rank] = (rank_state){.plan = plans[rank],
                                   .pass = backward ? &plans[rank]->backward : &plans[rank]->forward};
    rsp_status status = check_transfers(ranks, degree);
    if (status == RSP_OK) status = check_pairs(ranks, degree, &blocks);
    for (int rank = 0; rank < degree && status == RSP_OK; rank++)
        status = on_rank(rank, check_lowering(ranks[rank].pass, backward));
    for (int rank = 0; rank < degree; rank++) free(ranks[rank].transfers);
    free(ranks);
    free(blocks.items);
    return status == RSP_OK ? RSP_OK
                            : RSP_FAIL(status, "the %s plan is wrong: %s", backward ? "backward" : "forward",
                                       rsp_last_error());
}

rsp_status rsp_plan_verify(const rsp_plan *const *plans, int degree) {
    if (!plans || degree < 1) return RSP_FAIL(RSP_INVALID, "there are no plans to verify");
    for (int rank = 0; rank < degree; rank++)
        if (!plans[rank] || plans[rank]->rank != rank || plans[rank]->degree != degree)
            return RSP_FAIL(RSP_INVALID, "plans[%d] is not the plan of rank %d of %d", rank, rank, degree);
    RSP_TRY(verify_pass(plans, degree, false));
    return verify_pass(plans, degree, true);
}
