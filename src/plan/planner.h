/* What the parts of the planner share. plan.c puts a pass together. stages.c moves keys straight from their
 * owners, and relay.c through other ranks. Both take their steps on keys from key_steps.c. all_to_all.c moves
 * a Ulysses group's queries. */
#ifndef RSP_PLAN_PLANNER_H
#define RSP_PLAN_PLANNER_H

#include "plan/cost.h"
#include "plan/exact_order.h"

/* What the stages attend with. The first four have the group's tokens and this rank's heads; dk and dv have
 * this rank's tokens and all KV heads. Forward has no gradients. */
typedef struct rsp_operands {
    rsp_view q, out, statistics, dq;
    rsp_view dk, dv;
} rsp_operands;

typedef struct rsp_planner {
    const rsp_layout *layout;
    const rsp_shape *shape;
    rsp_ulysses_groups groups;
    int rank;
    rsp_range members, heads, kv_heads; /* of this rank's group, and what it computes */
    rsp_needs needs;
    struct rsp_router *router; /* NULL unless keys are relayed */
    int64_t hop_pairs;         /* then, see rsp_relay_stages */

    rsp_pass *pass;
    bool backward;
    rsp_operands operands;
    int64_t chunks, turns;        /* see rsp_relay_stages for the turns */
    const rsp_exact_order *order; /* NULL unless this pass is exact */
    rsp_range_list tiles;         /* then, of the stage that is attended to */
    rsp_kv_range_list own;        /* from rsp_list_own */
} rsp_planner;

static inline rsp_view rsp_own(const rsp_planner *planner, rsp_place tensor) {
    return rsp_tensor_view(planner->shape, rsp_layout_tokens(planner->layout, planner->rank), tensor);
}

/* Both bring in every key that the group sees, attend to it, and in backward return its gradient to the
 * owner. `pending` are transfers that must end before the first key is attended to. */
rsp_status rsp_add_stages(rsp_planner *planner, rsp_range pending);
rsp_status rsp_add_relayed_stages(rsp_planner *planner);

/* Appends the ranges of a request that are in one of this pass's chunks. */
static inline rsp_status rsp_list_chunk(const rsp_planner *p, rsp_kv_request request, int64_t chunk,
                                        rsp_kv_range_list *ranges) {
    return p->order ? rsp_exact_chunk(p->order, &p->needs, request, chunk, ranges)
                    : rsp_request_chunk(&p->needs, request, p->chunks, chunk, ranges);
}

/* Keys and values travel as one array, [tokens, KV heads, dim + value_dim], and so do their gradients. */
static inline rsp_view rsp_take_keys(const rsp_planner *p, int64_t buffer, int64_t *used, rsp_type type,
                                     int64_t tokens, int64_t heads) {
    return rsp_take_view(p->pass, (rsp_place)buffer, used, type, tokens, heads,
                         p->shape->dim + p->shape->value_dim);
}

/* Lists a chunk of a request for this rank's keys in `own`, and adds its rows to the pass's runs. */
rsp_status rsp_list_own(rsp_planner *planner, rsp_kv_request request, int64_t chunk, rsp_range *runs,
                        int64_t *tokens);

/* From runs of the rank's own keys and values to such an array, and from one to their gradients. */
rsp_status rsp_add_pack_own(rsp_planner *planner, rsp_view to, rsp_range kv_heads, rsp_range runs);
rsp_status rsp_add_accumulate_own(rsp_planner *planner, rsp_view from, rsp_range kv_heads, rsp_range runs);

/* These attend to ranges of keys, which they reorder: in the rank's own tensors, in a buffer, or in exact
 * mode in a buffer to which the rank adds its own keys of the chunk. In backward, a buffer's gradients get
 * one of the same shape. */
rsp_status rsp_add_attend_own(rsp_planner *planner, rsp_kv_range_list *ranges);
rsp_status rsp_add_attend_buffer(rsp_planner *planner, rsp_view keys, rsp_kv_range_list *ranges,
                                 int64_t parity, rsp_view *gradients);
rsp_status rsp_add_attend_in_order(rsp_planner *planner, rsp_view keys, rsp_kv_range_list *ranges,
                                   int64_t chunk);

/* Starts the all-to-all from [own tokens, all heads] to [the group's tokens, own heads]. The caller waits. */
rsp_status rsp_add_all_to_all_in(rsp_planner *planner, rsp_view own, rsp_view *gathered);

/* A place for results with the group's tokens and own heads, and the all-to-all that brings them to `own`. */
rsp_view rsp_gathered_result(rsp_planner *planner, rsp_view own, rsp_type type);
rsp_status rsp_add_all_to_all_out(rsp_planner *planner, rsp_view gathered, rsp_view own);

#endif
