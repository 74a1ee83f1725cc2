/* Which ranks share a node. Nodes are numbered in the order of their lowest ranks. */
#ifndef RSP_PLAN_NODES_H
#define RSP_PLAN_NODES_H

#include <ringspan/plan.h>

#include "base/range.h"

typedef struct rsp_nodes {
    int64_t degree, count;
    int64_t smallest, largest; /* the ranks of one */
    int64_t *of;               /* by rank: its node */
    int64_t *ranks;            /* node by node, each one's ascending */
    int64_t *first;            /* [count + 1]: where a node starts in `ranks` */
    int64_t storage[];
} rsp_nodes;

/* The result is to be freed. */
rsp_status rsp_nodes_find(const rsp_plan_options *options, int degree, rsp_nodes **nodes);

static inline int64_t rsp_node_size(const rsp_nodes *nodes, int64_t node) {
    return nodes->first[node + 1] - nodes->first[node];
}

static inline int64_t rsp_node_rank(const rsp_nodes *nodes, int64_t node, int64_t local_rank) {
    return nodes->ranks[nodes->first[node] + local_rank];
}

#endif
