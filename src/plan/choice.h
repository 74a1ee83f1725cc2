/* From the caller's options to settled ones: inputs.c checks them, and choice.c fills in what they leave
 * open. */
#ifndef RSP_PLAN_CHOICE_H
#define RSP_PLAN_CHOICE_H

#include "plan/team.h"

RSP_SHARED rsp_status rsp_check_shape(const rsp_shape *shape);

/* A later candidate wins only below this share of the best time so far: the simpler choice takes a tie. */
#define RSP_CLEARLY_LESS 0.995

/* Checks the shape, and lays `given` over the defaults and checks those. */
rsp_status rsp_take_plan_inputs(const rsp_shape *shape, const rsp_plan_options *given, int degree,
                                rsp_plan_options *options);

/* The same, and that the mask and the layout go together. */
rsp_status rsp_take_all_inputs(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                               const rsp_plan_options *given, rsp_plan_options *options);

/* Fills in the strategy, the Ulysses degree and maybe a budget. If no candidate takes less than `bound`,
 * `*seconds` is infinite and `options` unchanged. If `seconds` is NULL, a lone candidate is taken without an
 * estimate. */
rsp_status rsp_choose_strategy(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                               rsp_plan_options *options, double bound, double *seconds);

#endif
