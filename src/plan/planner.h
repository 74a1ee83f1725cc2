/* What the three parts of the planner share: plan.c puts a pass together, stages.c moves the keys, and
 * all_to_all.c moves a Ulysses group's queries. */
#ifndef RSP_PLAN_PLANNER_H
#define RSP_PLAN_PLANNER_H

#include "plan/exact_order.h"

typedef struct rsp_planner {
    const rsp_layout *layout;
    const rsp_shape *shape;
    rsp_ulysses_groups groups;
    int rank;
    rsp_range members, heads, kv_heads; /* of this rank's group, and what it computes */
    rsp_needs needs;

    rsp_pass *pass;
    bool backward;
    int64_t chunks;
    const rsp_exact_order *order; /* NULL unless this pass is exact */
} rsp_planner;

static inline rsp_view rsp_own(const rsp_planner *planner, rsp_place tensor) {
    return rsp_tensor_view(planner->shape, rsp_layout_tokens(planner->layout, planner->rank), tensor);
}

/* What the stages attend with. The first four have the group's tokens and this rank's heads; dk and dv have
 * this rank's tokens and all KV heads. Forward has no gradients. */
typedef struct rsp_operands {
    rsp_view q, out, statistics, dq;
    rsp_view dk, dv;
} rsp_operands;

/* Brings in every key that the group sees, attends to it, and in backward returns its gradient to the owner.
 * `pending` are transfers that must end before the first key is attended to. */
rsp_status rsp_add_stages(rsp_planner *planner, const rsp_operands *operands, rsp_range pending);

/* Starts the all-to-all from [own tokens, all heads] to [the group's tokens, own heads]. The caller waits. */
rsp_status rsp_add_all_to_all_in(rsp_planner *planner, rsp_view own, rsp_view *gathered);

/* A place for results with the group's tokens and own heads, and the all-to-all that brings them to `own`. */
rsp_view rsp_gathered_result(rsp_planner *planner, rsp_view own, rsp_type type);
rsp_status rsp_add_all_to_all_out(rsp_planner *planner, rsp_view gathered, rsp_view own);

#endif
