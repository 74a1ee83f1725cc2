/* The cost model behind both kinds of `auto`, and behind the number of relay's stages. */
#ifndef RSP_PLAN_COST_H
#define RSP_PLAN_COST_H

#include "plan/ulysses.h"

/* For one head. A pair costs 2 flops for each element of seven GEMMs: two forward and five backward. */
static inline double rsp_pair_flops(const rsp_shape *shape, bool backward) {
    return (double)(backward ? 6 * shape->dim + 4 * shape->value_dim : 2 * (shape->dim + shape->value_dim));
}

/* The most keys that any node needs from the others, in all and for each of its links; and that any rank
 * needs. */
typedef struct rsp_crossing {
    int64_t of_a_node, of_a_link, of_a_rank;
} rsp_crossing;

static inline void rsp_crossing_add(rsp_crossing *most, int64_t keys, int64_t ranks) {
    most->of_a_node = rsp_max(most->of_a_node, keys);
    most->of_a_link = rsp_max(most->of_a_link, rsp_divide_up(keys, ranks));
}

/* Relay cuts each owner's keys into chunks, and serves the nodes in turns: a stage for each chunk and turn. A
 * key budget may ask for more chunks. */
typedef struct rsp_relay_stages {
    int64_t chunks, turns;
    int64_t hop_pairs; /* a rank computes about so many during a stage's hop */
} rsp_relay_stages;

rsp_relay_stages rsp_choose_relay_stages(rsp_crossing crossing, const rsp_layout *layout,
                                         const rsp_shape *shape, const rsp_plan_options *options,
                                         const rsp_nodes *nodes);

typedef struct rsp_estimate {
    double seconds;
    int64_t gathered_keys; /* the most that a rank sends or receives in all */
} rsp_estimate;

/* Holds the counts of one mask on one layout, so that strategies with the same Ulysses degree share them. */
typedef struct rsp_cost_model rsp_cost_model;

/* `*model` is to be destroyed after a failure too. It borrows the arguments. */
rsp_status rsp_cost_model_create(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                                 const rsp_nodes *nodes, rsp_cost_model **model);
void rsp_cost_model_destroy(rsp_cost_model *model);

/* `options` has a strategy, a Ulysses degree, and a budget that can be kept. An estimate that is sure to be
 * at least `bound` is cut short and given as infinite. */
rsp_status rsp_estimate_seconds(rsp_cost_model *model, const rsp_plan_options *options, double bound,
                                rsp_estimate *estimate);

#endif
