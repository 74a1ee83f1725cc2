/* The layouts that give all ranks equal tokens and equal work. */
#ifndef RSP_PLAN_BALANCE_H
#define RSP_PLAN_BALANCE_H

#include "plan/layout.h"
#include "plan/nodes.h"

/* A model's distinct masks, each with the number of layers that use it. */
typedef struct rsp_weighted_mask {
    const rsp_mask *mask;
    int64_t layers;
} rsp_weighted_mask;

/* Tokens behind the masks' own, with even work, that can be cut anywhere at no cost. */
typedef struct rsp_pool {
    int64_t tokens;
    double work;
} rsp_pool;

/* Appends the runs of the balanced layout, ascending for each rank. */
rsp_status rsp_balance(const rsp_weighted_mask *masks, int64_t mask_count, rsp_pool pool,
                       const rsp_nodes *nodes, rsp_run_list *runs);

/* The same, with the first mask's short documents left whole where that gives a rank at most `extra_tokens`
 * more. */
rsp_status rsp_balance_whole_documents(const rsp_weighted_mask *masks, int64_t mask_count,
                                       const rsp_nodes *nodes, int64_t extra_tokens, rsp_run_list *runs);

#endif
