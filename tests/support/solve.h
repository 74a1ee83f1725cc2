/* Gives a problem to the library. */
#ifndef TESTS_SOLVE_H
#define TESTS_SOLVE_H

#include "support/checking_transport.h"
#include "support/problem.h"

rsp_status problem_mask(const problem *p, rsp_mask **mask);
rsp_status problem_layout(const problem *p, const rsp_mask *mask, rsp_layout **layout);

/* All ranks' plans, into `plans[degree]`. */
rsp_status problem_plans(const problem *p, rsp_plan **plans);

/* Runs the verifier, and holds the plans' counts against the mask's definition and the budget. */
rsp_status verify_problem(const problem *p);

/* One of a rank's tensors, in the problem's order of memory, with NaN wherever nothing was put. */
typedef struct local {
    rsp_tensor tensor;
    rsp_type type;
    int64_t tokens, heads, width, bytes;
} local;

/* Forward and backward on a rank's tensors, which are in the order of rsp_place. */
typedef rsp_status attend_function(void *context, rsp_group *group, const problem *p, const rsp_plan *plan,
                                   const local *tensors, float *d_sinks);

/* Collective: plans, shards and attends. Every rank gets the whole answer in `got`. */
rsp_status solve_by(rsp_group *group, attend_function *attend, void *context, const problem *p, answer *got);

/* The same on the CPU. With a checker, also fails if the bytes sent are not the plan's. */
rsp_status solve_on(rsp_group *group, checker *checking, const problem *p, answer *got);

/* The same with ranks as threads, over their own transport or the checking one. Free `got` either way. */
rsp_status solve(const problem *p, bool checking, answer *got);

#endif
