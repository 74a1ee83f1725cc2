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

/* Collective: forward and backward on this rank's shard. Every rank gets the whole answer in `got`.
 * With a checker, also fails if the bytes sent are not the plan's. */
rsp_status solve_on(rsp_group *group, checker *checking, const problem *p, answer *got);

/* The same with ranks as threads, over their own transport or the checking one. Free `got` either way. */
rsp_status solve(const problem *p, bool checking, answer *got);

#endif
