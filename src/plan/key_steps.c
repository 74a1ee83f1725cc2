/* The steps that read keys and values or write their gradients, however those travel. */
#include "plan/planner.h"

static rsp_view key_part(const rsp_planner *p, rsp_view both) { return both.width = p->shape->dim, both; }

static rsp_view value_part(const rsp_planner *p, rsp_view both) {
    both.offset += p->shape->dim * rsp_type_bytes(both.type);
    return both.width = p->shape->value_dim, both;
}

rsp_status rsp_list_own(rsp_planner *p, rsp_kv_request request, int64_t chunk, rsp_range *runs,
                        int64_t *tokens) {
    p->own.count = *tokens = 0;
    RSP_TRY(rsp_list_chunk(p, request, chunk, &p->own));
    *runs = (rsp_range){p->pass->runs.count, p->pass->runs.count + p->own.count};
    for (int64_t i = 0; i < p->own.count; i++) {
        rsp_kv_range range = p->own.items[i];
        RSP_TRY(RSP_PUSH(p->pass->runs, (rsp_range){range.row, range.row + rsp_length(range.keys)}));
        *tokens += rsp_length(range.keys);
    }
    return RSP_OK;
}

rsp_status rsp_add_pack_own(rsp_planner *p, rsp_view to, rsp_range kv_heads, rsp_range runs) {
    if (p->pass->is_only_counted) return RSP_OK;
    rsp_view keys[] = {key_part(p, to), rsp_view_heads(rsp_own(p, RSP_K), kv_heads)};
    rsp_view values[] = {value_part(p, to), rsp_view_heads(rsp_own(p, RSP_V), kv_heads)};
    RSP_TRY(rsp_add_step(p->pass, RSP_PACK, keys, 2, runs));
    return rsp_add_step(p->pass, RSP_PACK, values, 2, runs);
}

rsp_status rsp_add_accumulate_own(rsp_planner *p, rsp_view from, rsp_range kv_heads, rsp_range runs) {
    if (p->pass->is_only_counted) return RSP_OK;
    rsp_view keys[] = {rsp_view_heads(p->operands.dk, kv_heads), key_part(p, from)};
    rsp_view values[] = {rsp_view_heads(p->operands.dv, kv_heads), value_part(p, from)};
    RSP_TRY(rsp_add_step(p->pass, RSP_ACCUMULATE, keys, 2, runs));
    return rsp_add_step(p->pass, RSP_ACCUMULATE, values, 2, runs);
}

/* Adds the blocks over these ranges to the pass, and gives their place there. */
static rsp_status add_blocks(rsp_planner *p, rsp_kv_range_list *ranges, rsp_range *blocks) {
    blocks->start = p->pass->blocks.count;
    if (!p->pass->is_only_counted) RSP_TRY(rsp_blocks_over(&p->needs, ranges, &p->pass->blocks));
    blocks->end = p->pass->blocks.count;
    return RSP_OK;
}

static rsp_status add_attend(rsp_planner *p, rsp_view k, rsp_view v, rsp_view dk, rsp_view dv,
                             rsp_range blocks) {
    const rsp_operands *o = &p->operands;
    const rsp_view views[] = {o->q, k, v, o->out, o->statistics, o->dq, dk, dv};
    return rsp_length(blocks) ? rsp_add_step(p->pass, RSP_ATTEND, views, p->backward ? 8 : 5, blocks)
                              : RSP_OK;
}

rsp_status rsp_add_attend_own(rsp_planner *p, rsp_kv_range_list *ranges) {
    rsp_range blocks, heads = p->kv_heads;
    RSP_TRY(add_blocks(p, ranges, &blocks));
    return add_attend(p, rsp_view_heads(rsp_own(p, RSP_K), heads), rsp_view_heads(rsp_own(p, RSP_V), heads),
                      rsp_view_heads(p->operands.dk, heads), rsp_view_heads(p->operands.dv, heads), blocks);
}

rsp_status rsp_add_attend_buffer(rsp_planner *p, rsp_view keys, rsp_kv_range_list *ranges, int64_t parity,
                                 rsp_view *gradients) {
    rsp_range blocks;
    *gradients = rsp_take_keys(p, RSP_GRADIENTS_OUT + parity, &(int64_t){0}, RSP_F32,
                               p->backward ? keys.tokens : 0, keys.heads);
    RSP_TRY(rsp_add_clear(p->pass, *gradients));
    RSP_TRY(add_blocks(p, ranges, &blocks));
    return add_attend(p, key_part(p, keys), value_part(p, keys), key_part(p, *gradients),
                      value_part(p, *gradients), blocks);
}

/* Puts the chunk's own keys behind those that have arrived. */
static rsp_status add_own_chunk(rsp_planner *p, int64_t chunk, rsp_view *keys, rsp_kv_range_list *ranges) {
    rsp_range runs;
    int64_t own, tokens = keys->tokens;
    RSP_TRY(rsp_list_own(p, p->needs.incoming[p->rank], chunk, &runs, &own));
    for (int64_t i = 0; i < p->own.count; tokens += rsp_length(p->own.items[i++].keys))
        RSP_TRY(RSP_PUSH(*ranges, (rsp_kv_range){p->own.items[i].keys, tokens}));
    *keys = rsp_take_keys(p, keys->place, &(int64_t){0}, keys->type, tokens, keys->heads);
    return rsp_add_pack_own(p, rsp_view_tokens(*keys, tokens - own, own), p->kv_heads, runs);
}

/* The kernel searches all of a step's blocks for each tile, so a step gets only so many. */
rsp_status rsp_add_attend_in_order(rsp_planner *p, rsp_view keys, rsp_kv_range_list *ranges, int64_t chunk) {
    enum { MOST_STEP_TILES = 128 };
    rsp_view ordered, none = {0};
    RSP_TRY(add_own_chunk(p, chunk, &keys, ranges));
    RSP_TRY(rsp_add_ordering(p->pass, p->order, keys, &ordered, ranges, &p->tiles));
    for (int64_t first = 0, done = 0; first < p->tiles.count; first += MOST_STEP_TILES) {
        int64_t end_row = p->tiles.items[rsp_min(first + MOST_STEP_TILES, p->tiles.count) - 1].end;
        rsp_kv_range_list some = {.items = ranges->items + done};
        while (done < ranges->count && ranges->items[done].row < end_row) done++, some.count++;
        rsp_range blocks;
        RSP_TRY(add_blocks(p, &some, &blocks));
        for (int64_t i = blocks.start; i < blocks.end; i++) {
            rsp_block *block = &p->pass->blocks.items[i];
            block->tile = p->tiles.items[RSP_FIRST_ABOVE(p->tiles.items, p->tiles.count, end, block->k_row)];
        }
        RSP_TRY(add_attend(p, key_part(p, ordered), value_part(p, ordered), none, none, blocks));
    }
    return RSP_OK;
}
