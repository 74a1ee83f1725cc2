/* The stages of a pass in which keys come straight from their owners. Stage 0 attends to the rank's own keys,
 * and each later one to keys that it fetches. All ranks number the stages alike and start their transfers in
 * that order, so sends and receives match without tags, and no rank can deadlock.
 *
 * In exact mode stage 0 is empty. Each later one is a chunk of the exact order, with keys from all owners,
 * the rank's own among them. */
#include "plan/planner.h"

typedef struct message {
    int64_t peer;
    rsp_view view;  /* in the stage's buffer of keys; their gradients get one of the same shape */
    rsp_range runs; /* if it goes out: its rows in this rank's shard, in the pass's list */
} message;
typedef RSP_LIST(message) message_list;

typedef struct stage {
    int parity;
    message_list out, in;
    rsp_view keys, gradients; /* all that comes in, and all that goes back */
    rsp_kv_range_list ranges; /* the keys to attend to */
    rsp_range receives, sends, gradient_receives, gradient_sends;
} stage;

typedef struct stage_builder {
    rsp_planner *planner;
    rsp_pass *pass;
    int64_t last;    /* the last stage that fetches */
    stage stages[4]; /* stage s is at s % 4: from the one after the current to two before it */
} stage_builder;

static stage *stage_at(stage_builder *s, int64_t index) { return &s->stages[(index + 4) % 4]; }

/* Ring step 0 fetches from the rank's own group, so a group of one rank skips it. */
static int64_t first_ring_step(const rsp_ulysses_groups *groups) { return groups->size == 1; }

static rsp_range ring_steps_of(const rsp_planner *p, int64_t index) {
    if (p->order) return (rsp_range){first_ring_step(&p->groups), p->groups.count};
    int64_t ring_step = first_ring_step(&p->groups) + (index - 1) / p->chunks;
    return (rsp_range){ring_step, p->groups.all_at_once ? p->groups.count : ring_step + 1};
}

static rsp_status list_incoming(stage_builder *s, stage *st, rsp_range owners, int64_t chunk,
                                int64_t *tokens) {
    const rsp_planner *p = s->planner;
    for (int64_t owner = owners.start; owner < owners.end && rsp_length(p->heads) > 0; owner++) {
        if (owner == p->rank) continue;
        int64_t first_range = st->ranges.count, first_row = *tokens;
        RSP_TRY(rsp_list_chunk(p, p->needs.incoming[owner], chunk, &st->ranges));
        for (int64_t i = first_range; i < st->ranges.count; i++) {
            st->ranges.items[i].row = *tokens;
            *tokens += rsp_length(st->ranges.items[i].keys);
        }
        if (*tokens > first_row)
            RSP_TRY(RSP_PUSH(
                st->in,
                (message){.peer = owner, .view = {.first_token = first_row, .tokens = *tokens - first_row}}));
    }
    return RSP_OK;
}

static rsp_status list_outgoing(stage_builder *s, stage *st, int64_t group, int64_t chunk, int64_t *used) {
    const rsp_planner *p = s->planner;
    rsp_range runs, readers = rsp_members(&p->groups, group);
    int64_t tokens;
    RSP_TRY(rsp_list_own(s->planner, p->needs.outgoing[group], chunk, &runs, &tokens));
    for (int64_t reader = readers.start; reader < readers.end && tokens > 0; reader++) {
        if (reader == p->rank) continue;
        int64_t heads = rsp_length(rsp_kv_heads_of(&p->groups, p->shape, reader));
        rsp_view view =
            rsp_take_keys(s->planner, RSP_KEYS_OUT + st->parity, used, p->shape->type, tokens, heads);
        RSP_TRY(RSP_PUSH(st->out, (message){reader, view, runs}));
    }
    return RSP_OK;
}

/* Works out what a stage holds, and adds no step. Backward keeps half of the rank's own keys for after the
 * last fetch, so that it also computes while the last gradients travel. */
static rsp_status open_stage(stage_builder *s, int64_t index) {
    const rsp_planner *p = s->planner;
    stage *st = stage_at(s, index);
    *st = (stage){.parity = (int)(index % 2), .out = st->out, .in = st->in, .ranges = st->ranges};
    st->out.count = st->in.count = st->ranges.count = 0;
    if (index == 0 || index > s->last) {
        if (p->order) return RSP_OK;
        int64_t parts = p->backward && s->last > 0 ? 2 : 1, part = index == 0 ? 0 : index - s->last;
        return part < parts
                   ? rsp_request_chunk(&p->needs, p->needs.incoming[p->rank], parts, part, &st->ranges)
                   : RSP_OK;
    }
    int64_t group = p->rank / p->groups.size, groups = p->groups.count, chunk = (index - 1) % p->chunks;
    int64_t tokens = 0, used_out = 0, used_in = 0;
    rsp_range ring_steps = ring_steps_of(p, index);
    for (int64_t ring_step = ring_steps.start; ring_step < ring_steps.end; ring_step++) {
        int64_t distance = rsp_ring_distance(&p->groups, ring_step);
        RSP_TRY(list_incoming(s, st, rsp_members(&p->groups, (group - distance + groups) % groups), chunk,
                              &tokens));
        RSP_TRY(list_outgoing(s, st, (group + distance) % groups, chunk, &used_out));
    }
    st->keys = rsp_take_keys(s->planner, RSP_KEYS_IN + st->parity, &used_in, p->shape->type, tokens,
                             rsp_length(p->kv_heads));
    return RSP_OK;
}

/* Starts a transfer with each owner, of its rows of `all`. */
static rsp_status add_owner_transfers(stage_builder *s, const stage *st, rsp_step_kind kind, rsp_view all,
                                      rsp_range *transfers) {
    transfers->start = s->pass->transfers;
    for (int64_t i = 0; i < st->in.count; i++) {
        message from = st->in.items[i];
        RSP_TRY(rsp_add_transfer(s->pass, kind, from.peer,
                                 rsp_view_tokens(all, from.view.first_token, from.view.tokens)));
    }
    transfers->end = s->pass->transfers;
    return RSP_OK;
}

static rsp_status add_fetch(stage_builder *s, int64_t index) {
    const rsp_planner *p = s->planner;
    RSP_TRY(open_stage(s, index));
    stage *st = stage_at(s, index);
    RSP_TRY(rsp_add_wait(s->pass, stage_at(s, index - 2)->sends));
    RSP_TRY(add_owner_transfers(s, st, RSP_RECEIVE, st->keys, &st->receives));
    st->sends.start = s->pass->transfers;
    for (int64_t i = 0; i < st->out.count; i++) {
        message to = st->out.items[i];
        RSP_TRY(
            rsp_add_pack_own(s->planner, to.view, rsp_kv_heads_of(&p->groups, p->shape, to.peer), to.runs));
        RSP_TRY(rsp_add_transfer(s->pass, RSP_SEND, to.peer, to.view));
    }
    st->sends.end = s->pass->transfers;
    return rsp_add_launch(s->pass, st->receives.start);
}

static rsp_status add_attend(stage_builder *s, int64_t index) {
    stage *st = stage_at(s, index);
    RSP_TRY(rsp_add_wait(s->pass, st->receives));
    RSP_TRY(rsp_add_wait(s->pass, stage_at(s, index - 2)->gradient_sends));
    return st->in.count > 0
               ? rsp_add_attend_buffer(s->planner, st->keys, &st->ranges, st->parity, &st->gradients)
               : rsp_add_attend_own(s->planner, &st->ranges);
}

static rsp_status add_attend_in_order(stage_builder *s, int64_t index) {
    stage *st = stage_at(s, index);
    if (index == 0 || index > s->last || st->keys.heads == 0) return RSP_OK;
    RSP_TRY(rsp_add_wait(s->pass, st->receives));
    return rsp_add_attend_in_order(s->planner, st->keys, &st->ranges, index - 1);
}

/* From here on, a message's view is that of its gradients. */
static rsp_status add_return(stage_builder *s, int64_t index) {
    stage *st = stage_at(s, index);
    st->gradient_receives.start = s->pass->transfers;
    for (int64_t i = 0, used = 0; i < st->out.count; i++) {
        message *to = &st->out.items[i];
        to->view = rsp_take_keys(s->planner, RSP_GRADIENTS_IN + st->parity, &used, RSP_F32, to->view.tokens,
                                 to->view.heads);
        RSP_TRY(rsp_add_transfer(s->pass, RSP_RECEIVE, to->peer, to->view));
    }
    st->gradient_receives.end = s->pass->transfers;
    RSP_TRY(add_owner_transfers(s, st, RSP_SEND, st->gradients, &st->gradient_sends));
    return rsp_add_launch(s->pass, st->gradient_receives.start);
}

static rsp_status add_accumulate(stage_builder *s, int64_t index) {
    const stage *st = stage_at(s, index);
    RSP_TRY(rsp_add_wait(s->pass, st->gradient_receives));
    for (int64_t i = 0; i < st->out.count; i++) {
        message to = st->out.items[i];
        rsp_range heads = rsp_kv_heads_of(&s->planner->groups, s->planner->shape, to.peer);
        RSP_TRY(rsp_add_accumulate_own(s->planner, to.view, heads, to.runs));
    }
    return RSP_OK;
}

/* Each stage starts the next stage's fetch and then attends to its own keys. In backward it also returns
 * their gradients, and adds up those that came back for the stage before. Two stages past the last fetch,
 * every transfer has been waited for. */
static rsp_status add_all(stage_builder *s, rsp_range pending) {
    RSP_TRY(open_stage(s, 0));
    for (int64_t index = 0; index <= s->last + 2; index++) {
        if (index < s->last) {
            RSP_TRY(add_fetch(s, index + 1));
        } else {
            RSP_TRY(open_stage(s, index + 1));
        }
        if (index == 0) RSP_TRY(rsp_add_wait(s->pass, pending));
        RSP_TRY(s->planner->order ? add_attend_in_order(s, index) : add_attend(s, index));
        if (index >= s->last) RSP_TRY(rsp_add_wait(s->pass, stage_at(s, index - 1)->sends));
        if (!s->planner->backward) continue;
        RSP_TRY(add_return(s, index));
        RSP_TRY(add_accumulate(s, index - 1));
    }
    return RSP_OK;
}

rsp_status rsp_add_stages(rsp_planner *planner, rsp_range pending) {
    int64_t ring_steps = planner->groups.count - first_ring_step(&planner->groups);
    stage_builder s = {.planner = planner, .pass = planner->pass};
    s.last = (planner->order                ? 1
              : planner->groups.all_at_once ? rsp_min(ring_steps, 1)
                                            : ring_steps) *
             planner->chunks;
    rsp_status status = add_all(&s, pending);
    for (int i = 0; i < RSP_COUNT(s.stages); i++) {
        free(s.stages[i].out.items);
        free(s.stages[i].in.items);
        free(s.stages[i].ranges.items);
    }
    return status;
}
