/* Faults that users of other systems have met, as small cases with known answers, under every strategy. */
#ifndef TESTS_CASES_H
#define TESTS_CASES_H

#include "support/problem.h"

#define EACH_STRATEGY(p)                                                     \
    for ((p).plan.ranks_per_node = 2, (p).plan.strategy = RSP_STRATEGY_RING; \
         (p).plan.strategy <= RSP_STRATEGY_RELAY; (p).plan.strategy++)

typedef struct case_device {
    rsp_status (*solve)(const problem *p, answer *got);
    rsp_type type;
    double unit, lse_slack; /* a result is within unit (1 + |want|) */
    double bf16_growth;     /* of the error, from one rank to any number */
    bool takes_d_lse;
    bool is_sampled; /* for a slow device: fewer layouts, degrees and head counts */
} case_device;

/* Returns how many failed. */
int run_cases(const case_device *chosen);

#endif
