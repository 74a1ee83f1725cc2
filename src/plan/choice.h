/* From the caller's options to settled ones: inputs.c checks them, and choice.c fills in what they leave
 * open. */
#ifndef RSP_PLAN_CHOICE_H
#define RSP_PLAN_CHOICE_H

#include "plan/ulysses.h"

rsp_status rsp_check_shape(const rsp_shape *shape);

/* A later candidate wins only below this share of the best time so far: the simpler choice takes a tie. */
#define RSP_CLEARLY_LESS 0.995

/* Lays `given` over the defaults, and checks the result. */
rsp_status rsp_take_plan_options(const rsp_plan_options *given, int degree, rsp_plan_options *options);

/* The same, and checks the shape. */
rsp_status rsp_take_plan_inputs(const rsp_shape *shape, const rsp_plan_options *given, int degree,
                                rsp_plan_options *options);

/* The same, and that the mask and the layout go together. */
rsp_status rsp_take_all_inputs(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                               const rsp_plan_options *given, rsp_plan_options *options);

typedef struct rsp_candidate {
    rsp_strategy strategy;
    int ulysses_degree;
} rsp_candidate;
typedef RSP_LIST(rsp_candidate) rsp_candidate_list;

/* Appends every strategy and Ulysses degree that the options leave open. */
rsp_status rsp_list_candidates(const rsp_plan_options *options, const rsp_nodes *nodes, int64_t heads,
                               rsp_candidate_list *list);

/* Copies settled options back into the caller's, which may be NULL or of an older size. */
static inline void rsp_return_options(rsp_plan_options *given, const rsp_plan_options *settled) {
    if (given) memcpy(&given->strategy, &settled->strategy, given->size - sizeof given->size);
}

/* Fills in the strategy, the Ulysses degree and maybe a budget. If no candidate takes less than `bound`,
 * `*seconds` is infinite and `options` unchanged. If `seconds` is NULL, a lone candidate is taken without an
 * estimate. */
rsp_status rsp_choose_strategy(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                               rsp_plan_options *options, double bound, double *seconds);

#endif
