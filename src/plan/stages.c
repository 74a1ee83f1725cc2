/* The stages of a pass. Stage 0 attends to the rank's own keys, and each later one to keys that it fetches.
 * All ranks number the stages alike and start their transfers in that order, so sends and receives
 * match without tags, and no rank can deadlock.
 *
 * In exact mode stage 0 is empty. Each later one is a chunk of the exact order, with keys from all owners,
 * the rank's own among them. */
#include "plan/planner.h"

/* Keys and values travel as one array, [tokens, KV heads, dim + value_dim], and so do their gradients. */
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
    const rsp_operands *operands;
    int64_t last;          /* the last stage that fetches */
    stage stages[4];       /* stage s is at s % 4: from the one after the current to two before it */
    rsp_kv_range_list own; /* of the rank's keys, to be packed */
    rsp_range_list tiles;  /* in exact mode, of the stage that is attended to */
} stage_builder;

static stage *stage_at(stage_builder *s, int64_t index) { return &s->stages[(index + 4) % 4]; }

static rsp_view key_part(const stage_builder *s, rsp_view both) {
    return both.width = s->planner->shape->dim, both;
}

static rsp_view value_part(const stage_builder *s, rsp_view both) {
    both.offset += s->planner->shape->dim * rsp_type_bytes(both.type);
    return both.width = s->planner->shape->value_dim, both;
}

static rsp_view take_both(stage_builder *s, int buffer, int64_t *used, rsp_type type, int64_t tokens,
                          int64_t heads) {
    return rsp_take_view(s->pass, (rsp_place)buffer, used, type, tokens, heads,
                         s->planner->shape->dim + s->planner->shape->value_dim);
}

/* Ring step 0 fetches from the rank's own group, so a group of one rank skips it. */
static int64_t first_ring_step(const rsp_ulysses_groups *groups) { return groups->size == 1; }

static rsp_range ring_steps_of(const rsp_planner *p, int64_t index) {
    if (p->order) return (rsp_range){first_ring_step(&p->groups), p->groups.count};
    int64_t ring_step = first_ring_step(&p->groups) + (index - 1) / p->chunks;
    return (rsp_range){ring_step, p->groups.all_at_once ? p->groups.count : ring_step + 1};
}

static rsp_status add_chunk(const rsp_planner *p, rsp_kv_request request, int64_t chunk,
                            rsp_kv_range_list *ranges) {
    return p->order ? rsp_exact_chunk(p->order, &p->needs, request, chunk, ranges)
                    : rsp_request_chunk(&p->needs, request, p->chunks, chunk, ranges);
}

/* Lists a chunk of a request for this rank's keys in `s->own`, and adds its rows to the pass. */
static rsp_status list_own(stage_builder *s, rsp_kv_request request, int64_t chunk, rsp_range *runs,
                           int64_t *tokens) {
    s->own.count = *tokens = 0;
    RSP_TRY(add_chunk(s->planner, request, chunk, &s->own));
    *runs = (rsp_range){s->pass->runs.count, s->pass->runs.count + s->own.count};
    for (int64_t i = 0; i < s->own.count; i++) {
        rsp_kv_range range = s->own.items[i];
        RSP_TRY(RSP_PUSH(s->pass->runs, (rsp_range){range.row, range.row + rsp_length(range.keys)}));
        *tokens += rsp_length(range.keys);
    }
    return RSP_OK;
}

static rsp_status add_pack(stage_builder *s, rsp_view to, rsp_range kv_heads, rsp_range runs) {
    rsp_view keys[] = {key_part(s, to), rsp_view_heads(rsp_own(s->planner, RSP_K), kv_heads)};
    rsp_view values[] = {value_part(s, to), rsp_view_heads(rsp_own(s->planner, RSP_V), kv_heads)};
    RSP_TRY(rsp_add_step(s->pass, RSP_PACK, keys, 2, runs));
    return rsp_add_step(s->pass, RSP_PACK, values, 2, runs);
}

static rsp_status list_incoming(stage_builder *s, stage *st, rsp_range owners, int64_t chunk,
                                int64_t *tokens) {
    const rsp_planner *p = s->planner;
    for (int64_t owner = owners.start; owner < owners.end && rsp_length(p->heads) > 0; owner++) {
        if (owner == p->rank) continue;
        int64_t first_range = st->ranges.count, first_row = *tokens;
        RSP_TRY(add_chunk(p, p->needs.incoming[owner], chunk, &st->ranges));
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
    RSP_TRY(list_own(s, p->needs.outgoing[group], chunk, &runs, &tokens));
    for (int64_t reader = readers.start; reader < readers.end && tokens > 0; reader++) {
        if (reader == p->rank) continue;
        int64_t heads = rsp_length(rsp_kv_heads_of(&p->groups, p->shape, reader));
        rsp_view view = take_both(s, RSP_KEYS_OUT + st->parity, used, p->shape->type, tokens, heads);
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
    st->keys =
        take_both(s, RSP_KEYS_IN + st->parity, &used_in, p->shape->type, tokens, rsp_length(p->kv_heads));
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
        RSP_TRY(add_pack(s, to.view, rsp_kv_heads_of(&p->groups, p->shape, to.peer), to.runs));
        RSP_TRY(rsp_add_transfer(s->pass, RSP_SEND, to.peer, to.view));
    }
    st->sends.end = s->pass->transfers;
    return rsp_add_launch(s->pass, st->receives.start);
}

static rsp_status add_attend(stage_builder *s, int64_t index) {
    const rsp_planner *p = s->planner;
    const rsp_operands *o = s->operands;
    stage *st = stage_at(s, index);
    rsp_view k = rsp_view_heads(rsp_own(p, RSP_K), p->kv_heads), dk = rsp_view_heads(o->dk, p->kv_heads);
    rsp_view v = rsp_view_heads(rsp_own(p, RSP_V), p->kv_heads), dv = rsp_view_heads(o->dv, p->kv_heads);
    RSP_TRY(rsp_add_wait(s->pass, st->receives));
    RSP_TRY(rsp_add_wait(s->pass, stage_at(s, index - 2)->gradient_sends));
    if (st->in.count > 0) k = key_part(s, st->keys), v = value_part(s, st->keys);
    if (st->in.count > 0 && p->backward) {
        int64_t used = 0;
        st->gradients = take_both(s, RSP_GRADIENTS_OUT + st->parity, &used, RSP_F32, k.tokens, k.heads);
        dk = key_part(s, st->gradients), dv = value_part(s, st->gradients);
        RSP_TRY(rsp_add_clear(s->pass, st->gradients));
    }
    rsp_range blocks = {s->pass->blocks.count, 0};
    RSP_TRY(rsp_blocks_over(&p->needs, &st->ranges, &s->pass->blocks));
    blocks.end = s->pass->blocks.count;
    rsp_view views[] = {o->q, k, v, o->out, o->statistics, o->dq, dk, dv};
    return rsp_length(blocks) ? rsp_add_step(s->pass, RSP_ATTEND, views, p->backward ? 8 : 5, blocks)
                              : RSP_OK;
}

/* Puts the chunk's own keys behind those that arrived, and all into their order. */
static rsp_status add_assembly(stage_builder *s, stage *st, int64_t chunk, rsp_view *ordered) {
    const rsp_planner *p = s->planner;
    rsp_range runs;
    int64_t own, tokens = st->keys.tokens, used_in = 0;
    RSP_TRY(list_own(s, p->needs.incoming[p->rank], chunk, &runs, &own));
    for (int64_t i = 0; i < s->own.count; tokens += rsp_length(s->own.items[i++].keys))
        RSP_TRY(RSP_PUSH(st->ranges, (rsp_kv_range){s->own.items[i].keys, tokens}));
    rsp_view all = take_both(s, st->keys.place, &used_in, st->keys.type, tokens, st->keys.heads);
    RSP_TRY(add_pack(s, rsp_view_tokens(all, tokens - own, own), p->kv_heads, runs));
    return rsp_add_ordering(s->pass, p->order, all, ordered, &st->ranges, &s->tiles);
}

/* The kernel searches all of a step's blocks for each tile, so a step gets only so many. */
static rsp_status add_attend_in_order(stage_builder *s, int64_t index) {
    enum { MOST_STEP_TILES = 128 };
    stage *st = stage_at(s, index);
    if (index == 0 || index > s->last || st->keys.heads == 0) return RSP_OK;
    rsp_view keys;
    RSP_TRY(rsp_add_wait(s->pass, st->receives));
    RSP_TRY(add_assembly(s, st, index - 1, &keys));
    const rsp_operands *o = s->operands;
    const rsp_view views[] = {o->q, key_part(s, keys), value_part(s, keys), o->out, o->statistics};
    for (int64_t first = 0, done = 0; first < s->tiles.count; first += MOST_STEP_TILES) {
        int64_t end_row = s->tiles.items[rsp_min(first + MOST_STEP_TILES, s->tiles.count) - 1].end;
        rsp_kv_range_list ranges = {.items = st->ranges.items + done};
        while (done < st->ranges.count && st->ranges.items[done].row < end_row) done++, ranges.count++;
        rsp_range blocks = {s->pass->blocks.count, 0};
        RSP_TRY(rsp_blocks_over(&s->planner->needs, &ranges, &s->pass->blocks));
        blocks.end = s->pass->blocks.count;
        for (int64_t i = blocks.start; i < blocks.end; i++) {
            rsp_block *block = &s->pass->blocks.items[i];
            block->tile = s->tiles.items[RSP_FIRST_ABOVE(s->tiles.items, s->tiles.count, end, block->k_row)];
        }
        if (rsp_length(blocks)) RSP_TRY(rsp_add_step(s->pass, RSP_ATTEND, views, RSP_COUNT(views), blocks));
    }
    return RSP_OK;
}

/* From here on, a message's view is that of its gradients. */
static rsp_status add_return(stage_builder *s, int64_t index) {
    stage *st = stage_at(s, index);
    st->gradient_receives.start = s->pass->transfers;
    for (int64_t i = 0, used = 0; i < st->out.count; i++) {
        message *to = &st->out.items[i];
        to->view =
            take_both(s, RSP_GRADIENTS_IN + st->parity, &used, RSP_F32, to->view.tokens, to->view.heads);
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
        rsp_view keys[] = {rsp_view_heads(s->operands->dk, heads), key_part(s, to.view)};
        rsp_view values[] = {rsp_view_heads(s->operands->dv, heads), value_part(s, to.view)};
        RSP_TRY(rsp_add_step(s->pass, RSP_ACCUMULATE, keys, 2, to.runs));
        RSP_TRY(rsp_add_step(s->pass, RSP_ACCUMULATE, values, 2, to.runs));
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

rsp_status rsp_add_stages(rsp_planner *planner, const rsp_operands *operands, rsp_range pending) {
    int64_t ring_steps = planner->groups.count - first_ring_step(&planner->groups);
    stage_builder s = {.planner = planner, .pass = planner->pass, .operands = operands};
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
    free(s.own.items);
    free(s.tiles.items);
    return status;
}
