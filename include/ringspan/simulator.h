/* Plays all ranks' plans against a model of a cluster, to predict a time that cannot be measured here.
 *
 * Each rank has one queue of kernels, and four links: in and out, inside its node and between nodes. Its
 * exchanges run one after the other, as NCCL's do. A transfer starts `latency` after its exchange runs at
 * both ends, and shares each of its two links equally with the other transfers there. Attention takes its
 * flops over `flops`, and other kernels take no time. */
#ifndef RINGSPAN_SIMULATOR_H
#define RINGSPAN_SIMULATOR_H

#include <ringspan/plan.h>

RSP_BEGIN_DECLARATIONS

typedef struct rsp_simulator rsp_simulator;

/* All are seconds of forward plus backward. */
typedef struct rsp_simulation {
    double seconds;
    double ideal;           /* with free transfers and perfect balance */
    double computing;       /* of the busiest rank */
    double link, node_link; /* for which the busiest link is in use: between nodes, and inside one */
} rsp_simulation;

/* A kernel or an exchange. Backward starts when the last rank has ended forward. */
typedef struct rsp_activity {
    int rank;
    bool is_backward, is_exchange;
    double start, end;
} rsp_activity;
typedef void rsp_activity_callback(void *context, const rsp_activity *activity);

/* `options` describes the machine, and may be NULL. */
RSP_API rsp_status rsp_simulator_create(int degree, const rsp_plan_options *options,
                                        rsp_simulator **simulator);
RSP_API void rsp_simulator_destroy(rsp_simulator *simulator);

/* Copies what it needs of one rank's plan. Threads may add different ranks at once. Gives RSP_UNSUPPORTED if
 * the plan has more than its share of RSP_MAX_SIMULATED_TRANSFERS. */
RSP_API rsp_status rsp_simulator_add(rsp_simulator *simulator, const rsp_plan *plan);

/* Needs every rank's plan. `on_activity` may be NULL. */
RSP_API rsp_status rsp_simulate(rsp_simulator *simulator, rsp_activity_callback *on_activity, void *context,
                                rsp_simulation *result);

RSP_END_DECLARATIONS
#endif
