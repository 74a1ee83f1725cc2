/* Exact mode's order of keys.
 *
 * A document's keys are cut into tiles from its start, and every query accumulates them in the order of their
 * bit-reversed numbers: 0, 4, 2, 6, 1, 5, 3, 7. That depends on nothing but positions, and any stretch of it
 * is spread over the document, and so over the ranks. All documents' orders are merged evenly into one, which
 * is cut into chunks that keep the key budget. Where the cuts fall changes no query's order. */
#ifndef RSP_PLAN_EXACT_ORDER_H
#define RSP_PLAN_EXACT_ORDER_H

#include "plan/needs.h"
#include "plan/steps.h"

typedef struct rsp_key_tile {
    rsp_range keys;
    int64_t fold; /* its place if documents come one after the other, each in its order */
    int64_t chunk;
} rsp_key_tile;

typedef struct rsp_exact_order {
    RSP_LIST(rsp_key_tile) tiles; /* ascending */
    int64_t chunks;
} rsp_exact_order;

int64_t rsp_least_exact_budget(const rsp_ulysses_groups *groups, const rsp_shape *shape);

/* `order` starts zeroed. Free its tiles, also after a failure. */
rsp_status rsp_exact_order_find(const rsp_mask *mask, const rsp_layout *layout,
                                const rsp_ulysses_groups *groups, const rsp_shape *shape, int64_t budget,
                                rsp_exact_order *order);

/* Appends what a chunk has of a request. No range spans two tiles. */
rsp_status rsp_exact_chunk(const rsp_exact_order *order, const rsp_needs *needs, rsp_kv_request request,
                           int64_t chunk, rsp_kv_range_list *ranges);

/* Adds the step that copies a chunk's ranges from `arrived` to a new view, `ordered`, and moves the ranges
 * with them. Each key gets its own place in its tile. Replaces `tiles` by each tile's rows there. */
rsp_status rsp_add_ordering(rsp_pass *pass, const rsp_exact_order *order, rsp_view arrived, rsp_view *ordered,
                            rsp_kv_range_list *ranges, rsp_range_list *tiles);

#endif
