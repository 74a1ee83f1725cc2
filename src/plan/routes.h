/* The routes of the relay strategy. A stage's keys go from one node to another in three hops:
 *
 *   spread    The owners line up the keys that the other node sees, and hand each rank of their own node an
 *             equal stretch of that line.
 *   cross     The line goes over all links between the two nodes, and each rank there gets an equal stretch.
 *   deliver   That rank gives each rank of its node the keys that it sees.
 *
 * Keys that stay in their node make the first two hops inside their owner. Gradients take the way back. Every
 * rank derives its part of the routes from the mask, so no list is ever sent. */
#ifndef RSP_PLAN_ROUTES_H
#define RSP_PLAN_ROUTES_H

#include "plan/planner.h"

typedef struct rsp_leg {
    int64_t peer, tokens; /* the peer may be the rank itself */
} rsp_leg;
typedef RSP_LIST(rsp_leg) rsp_leg_list;

/* Runs of rows in the pass's list, with no row twice, so that one step can add up their gradients. */
typedef struct rsp_selection {
    rsp_range runs;
    int64_t tokens;
} rsp_selection;

/* What goes out lies in one buffer, leg behind leg, and what comes in lies in another. */
typedef struct rsp_hop {
    rsp_leg_list out, in;
    int64_t tokens_out, tokens_in;
    /* Where the rows that go out are from: spread's from the rank's shard, and deliver's from what has
     * crossed. What spread brought in crosses as it is. */
    RSP_LIST(rsp_selection) sources;
} rsp_hop;

typedef enum rsp_hop_kind { RSP_SPREAD, RSP_CROSS, RSP_DELIVER, RSP_HOPS } rsp_hop_kind;

typedef struct rsp_route {
    rsp_hop hops[RSP_HOPS];
    rsp_kv_range_list ranges; /* the keys that are delivered to this rank */
} rsp_route;

typedef struct rsp_router rsp_router;

/* `*router` is to be destroyed after a failure too. */
rsp_status rsp_router_create(rsp_planner *planner, const rsp_mask *mask, rsp_router **router);
void rsp_router_destroy(rsp_router *router);

rsp_crossing rsp_router_crossing(const rsp_router *router);

/* Replaces `route`, which starts zeroed, by a stage's. Adds its runs to the planner's pass. */
rsp_status rsp_route_find(rsp_router *router, int64_t stage, rsp_route *route);
void rsp_route_free(rsp_route *route);

#endif
