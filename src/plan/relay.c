/* The stages of a relayed pass, as a pipeline. In each round a rank waits for the last exchange, starts the
 * next, and attends meanwhile. An exchange carries one hop of each of several stages, so the links inside the
 * nodes and between them are busy together. Stage s goes through these rounds:
 *
 *   s spread    s + 1 cross    s + 2 deliver    s + 3 attend
 *
 * Its gradients go back over the same hops in rounds s + 4 to s + 6, and are added up after the first and the
 * last of them. */
#include "plan/pacing.h"
#include "plan/routes.h"

enum { ATTEND_ROUND = RSP_HOPS, LAST_ROUND = 2 * RSP_HOPS + 1, LIVE_STAGES };

/* The two buffers of a hop: at the end where keys go out, and at the end where they come in. */
typedef struct ends {
    rsp_view out, in;
} ends;

typedef struct stage {
    rsp_route route;
    ends keys[RSP_HOPS], gradients[RSP_HOPS];
} stage;

typedef struct relay {
    rsp_planner *planner;
    int64_t stage_count, round;
    stage stages[LIVE_STAGES];
    rsp_pacer pacer;
    /* What is on its way lies in one of two buffers by the round's parity, and is read for the last time in
     * the exchange after. These are the bytes that the round has taken. */
    int64_t key_bytes, gradient_bytes;
} relay;

/* The stage that is so many rounds old, or NULL. */
static stage *stage_aged(relay *r, int64_t rounds) {
    int64_t index = r->round - rounds;
    return index >= 0 && index < r->stage_count ? &r->stages[index % LIVE_STAGES] : NULL;
}

static rsp_view take(relay *r, rsp_place pair, int64_t *used, rsp_type type, int64_t tokens) {
    return rsp_take_keys(r->planner, pair + r->round % 2, used, type, tokens, r->planner->shape->kv_heads);
}

static rsp_view take_keys(relay *r, int64_t tokens) {
    return take(r, RSP_KEYS_OUT, &r->key_bytes, r->planner->shape->type, tokens);
}

static rsp_view take_gradients(relay *r, int64_t tokens) {
    return take(r, RSP_GRADIENTS_IN, &r->gradient_bytes, RSP_F32, tokens);
}

/* Sends the rows of `from` and receives those of `to`, leg by leg. A leg to the rank itself is a copy. */
static rsp_status add_legs(relay *r, const rsp_leg_list *out, rsp_view from, const rsp_leg_list *in,
                           rsp_view to) {
    rsp_pass *pass = r->planner->pass;
    int64_t rank = r->planner->rank, next_in = 0, next_row = 0;
    for (int64_t i = 0, row = 0; i < in->count; row += in->items[i++].tokens)
        if (in->items[i].peer != rank)
            RSP_TRY(rsp_add_transfer(pass, RSP_RECEIVE, in->items[i].peer,
                                     rsp_view_tokens(to, row, in->items[i].tokens)));
    for (int64_t i = 0, row = 0; i < out->count; row += out->items[i++].tokens) {
        rsp_view rows = rsp_view_tokens(from, row, out->items[i].tokens);
        if (out->items[i].peer != rank) {
            RSP_TRY(rsp_add_transfer(pass, RSP_SEND, out->items[i].peer, rows));
            continue;
        }
        while (in->items[next_in].peer != rank) next_row += in->items[next_in++].tokens;
        RSP_TRY(rsp_add_copy(pass, rsp_view_tokens(to, next_row, rows.tokens), rows));
        next_row += in->items[next_in++].tokens;
    }
    return RSP_OK;
}

/* A hop's selections follow each other in the pass's runs, so one step packs them all. */
static rsp_status add_pack(relay *r, stage *st, rsp_hop_kind kind) {
    const rsp_hop *hop = &st->route.hops[kind];
    rsp_view packed = st->keys[kind].out = take_keys(r, hop->tokens_out);
    if (hop->sources.count == 0) return RSP_OK;
    rsp_range runs = {hop->sources.items[0].runs.start, hop->sources.items[hop->sources.count - 1].runs.end};
    if (kind == RSP_SPREAD) return rsp_add_pack_own(r->planner, packed, r->planner->kv_heads, runs);
    return rsp_add_step(r->planner->pass, RSP_PACK, (rsp_view[]){packed, st->keys[RSP_CROSS].in}, 2, runs);
}

static rsp_status add_keys(relay *r, stage *st, rsp_hop_kind kind) {
    const rsp_hop *hop = &st->route.hops[kind];
    ends *keys = &st->keys[kind];
    if (kind == RSP_CROSS)
        keys->out = st->keys[RSP_SPREAD].in;
    else
        RSP_TRY(add_pack(r, st, kind));
    keys->in = kind == RSP_DELIVER ? take(r, RSP_KEYS_IN, &(int64_t){0}, keys->out.type, hop->tokens_in)
                                   : take_keys(r, hop->tokens_in);
    return add_legs(r, &hop->out, keys->out, &hop->in, keys->in);
}

static rsp_status add_gradients(relay *r, stage *st, rsp_hop_kind kind) {
    const rsp_hop *hop = &st->route.hops[kind];
    ends *gradients = &st->gradients[kind];
    if (kind == RSP_SPREAD) gradients->in = st->gradients[RSP_CROSS].out;
    gradients->out = take_gradients(r, hop->tokens_out);
    return add_legs(r, &hop->in, gradients->in, &hop->out, gradients->out);
}

/* Adds the gradients that have come back over a hop to those of the rows that it packed. */
static rsp_status add_sums(relay *r, stage *st, rsp_hop_kind kind) {
    const rsp_hop *hop = &st->route.hops[kind];
    rsp_pass *pass = r->planner->pass;
    rsp_view *crossed = &st->gradients[RSP_CROSS].in;
    if (kind == RSP_DELIVER) {
        *crossed = take_gradients(r, st->route.hops[RSP_CROSS].tokens_in);
        RSP_TRY(rsp_add_clear(pass, *crossed));
    }
    for (int64_t i = 0, row = 0; i < hop->sources.count; row += hop->sources.items[i++].tokens) {
        rsp_selection source = hop->sources.items[i];
        rsp_view rows = rsp_view_tokens(st->gradients[kind].out, row, source.tokens);
        RSP_TRY(kind == RSP_DELIVER
                    ? rsp_add_step(pass, RSP_ACCUMULATE, (rsp_view[]){*crossed, rows}, 2, source.runs)
                    : rsp_add_accumulate_own(r->planner, rows, r->planner->kv_heads, source.runs));
    }
    return RSP_OK;
}

static rsp_status add_exchange(relay *r) {
    rsp_planner *p = r->planner;
    int64_t first_transfer = p->pass->transfers;
    r->key_bytes = r->gradient_bytes = 0;
    stage *st = stage_aged(r, 0);
    if (st) RSP_TRY(rsp_route_find(p->router, r->round, &st->route));
    for (rsp_hop_kind hop = RSP_SPREAD; p->backward && hop < RSP_HOPS; hop++) {
        st = stage_aged(r, LAST_ROUND - hop);
        if (st && hop != RSP_CROSS) RSP_TRY(add_sums(r, st, hop));
    }
    for (rsp_hop_kind hop = RSP_SPREAD; hop < RSP_HOPS; hop++) {
        st = stage_aged(r, hop);
        if (st) RSP_TRY(add_keys(r, st, hop));
        st = stage_aged(r, LAST_ROUND - 1 - hop);
        if (st && p->backward) RSP_TRY(add_gradients(r, st, hop));
    }
    return rsp_add_launch(p->pass, first_transfer);
}

/* The pace gives each stage the same work. A round in which the pipeline fills or drains gets what would hide
 * a hop. */
static rsp_status add_own_keys(relay *r) {
    int64_t all = r->pacer.all_pairs, idle_rounds = ATTEND_ROUND + (r->planner->backward ? RSP_HOPS : 0);
    int64_t stages = rsp_clamp(r->round + 1 - ATTEND_ROUND, 0, r->stage_count), idle = r->round + 1 - stages;
    if (idle >= idle_rounds && stages == r->stage_count) return rsp_pacer_catch_up(&r->pacer, all, 0);
    int64_t in_idle = rsp_min(r->planner->hop_pairs, all / (r->stage_count + idle_rounds));
    int64_t in_stage = (all - idle_rounds * in_idle) / r->stage_count;
    int64_t kept = rsp_min(in_idle, rsp_own_pairs(&r->pacer) / idle_rounds) *
                   (idle_rounds - rsp_max(idle, ATTEND_ROUND));
    return rsp_pacer_catch_up(&r->pacer, idle * in_idle + stages * in_stage, kept);
}

static rsp_status add_attention(relay *r) {
    rsp_planner *p = r->planner;
    stage *st = stage_aged(r, ATTEND_ROUND);
    if (p->order)
        return st ? rsp_add_attend_in_order(p, st->keys[RSP_DELIVER].in, &st->route.ranges,
                                            r->round - ATTEND_ROUND)
                  : RSP_OK;
    if (st)
        RSP_TRY(rsp_add_attend_buffer(p, st->keys[RSP_DELIVER].in, &st->route.ranges, r->round % 2,
                                      &st->gradients[RSP_DELIVER].in));
    return add_own_keys(r);
}

static rsp_status add_rounds(relay *r) {
    rsp_planner *p = r->planner;
    RSP_TRY(rsp_pacer_init(&r->pacer, p));
    for (int64_t awaited = 0; r->round < r->stage_count + (p->backward ? LAST_ROUND : ATTEND_ROUND);
         r->round++) {
        RSP_TRY(rsp_add_wait(p->pass, (rsp_range){awaited, p->pass->transfers}));
        awaited = p->pass->transfers;
        RSP_TRY(add_exchange(r));
        RSP_TRY(add_attention(r));
    }
    return RSP_OK;
}

rsp_status rsp_add_relayed_stages(rsp_planner *planner) {
    relay r = {.planner = planner, .stage_count = planner->chunks * planner->turns};
    rsp_status status = add_rounds(&r);
    for (int i = 0; i < LIVE_STAGES; i++) rsp_route_free(&r.stages[i].route);
    return status;
}
