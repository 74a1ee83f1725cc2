#include "plan/routes.h"

/* What a rank knows of each rank of its node. */
typedef struct neighbour {
    rsp_range_list seen;       /* of other ranks' keys */
    rsp_kv_range_list crossed; /* in the stage at hand: what it holds after the crossing, with rows there */
    int64_t crossed_tokens;
} neighbour;

struct rsp_router {
    rsp_planner *planner;
    const rsp_nodes *nodes;
    int64_t node, size, local_rank; /* this rank's */
    neighbour *neighbours;
    rsp_kv_request *exported; /* by reading node, then by the owner's local rank in this node */
    rsp_kv_request *imported; /* by owner: what the other ranks of this node see */
    rsp_crossing crossing;

    /* The line of keys between two nodes, owner behind owner. By local rank, an owner's start at `starts`. */
    int64_t from, to;
    rsp_kv_range_list line;
    int64_t *starts;
};

static rsp_status survey_node(rsp_router *r, const rsp_mask *mask, int64_t node, rsp_block_list *blocks,
                              rsp_range_list *seen) {
    const rsp_layout *layout = r->planner->layout;
    rsp_kv_range_list *ranges = &r->planner->needs.ranges;
    int64_t size = rsp_node_size(r->nodes, node);
    RSP_TRY(rsp_blocks_of_node(mask, layout, r->nodes, node, blocks));
    RSP_TRY(rsp_keys_seen(blocks, seen));
    for (int64_t i = 0; i < r->size; i++)
        RSP_TRY(rsp_make_request(layout, rsp_node_rank(r->nodes, r->node, i), seen, ranges,
                                 &r->exported[node * r->size + i]));

    int64_t keys = rsp_count_keys(seen);
    for (int64_t i = 0, kept = ranges->count; i < size; i++, ranges->count = kept) {
        rsp_kv_request at_home;
        RSP_TRY(rsp_make_request(layout, rsp_node_rank(r->nodes, node, i), seen, ranges, &at_home));
        keys -= at_home.tokens;
    }
    rsp_crossing_add(&r->crossing, keys, size);
    return RSP_OK;
}

static rsp_status add_keys_of_others(const rsp_layout *layout, int64_t rank, const rsp_range_list *seen,
                                     rsp_range_list *keys) {
    const rsp_run *runs = layout->by_start;
    for (int64_t i = 0; i < seen->count; i++)
        for (int64_t j = RSP_FIRST_ABOVE(runs, layout->run_count, end, seen->items[i].start);
             j < layout->run_count && runs[j].start < seen->items[i].end; j++)
            if (runs[j].rank != rank)
                RSP_TRY(rsp_add_keys(keys,
                                     rsp_intersect(seen->items[i], (rsp_range){runs[j].start, runs[j].end})));
    return RSP_OK;
}

static rsp_status survey(rsp_router *r, const rsp_mask *mask, rsp_block_list *blocks, rsp_range_list *seen) {
    const rsp_layout *layout = r->planner->layout;
    RSP_TRY(RSP_NEW(r->neighbours, r->size));
    RSP_TRY(RSP_NEW(r->exported, r->nodes->count * r->size));
    RSP_TRY(RSP_NEW(r->imported, r->nodes->degree));
    RSP_TRY(RSP_NEW(r->starts, r->nodes->largest + 1));
    for (int64_t node = 0; node < r->nodes->count; node++) RSP_TRY(survey_node(r, mask, node, blocks, seen));
    for (int64_t i = 0; i < r->size; i++) {
        int64_t rank = rsp_node_rank(r->nodes, r->node, i);
        if (rank == r->planner->rank) r->local_rank = i;
        RSP_TRY(rsp_blocks_of(mask, layout, (rsp_range){rank, rank + 1}, blocks));
        RSP_TRY(rsp_keys_seen(blocks, seen));
        RSP_TRY(add_keys_of_others(layout, rank, seen, &r->neighbours[i].seen));
    }
    seen->count = 0;
    for (const neighbour *n = r->neighbours; n < r->neighbours + r->size; n++)
        for (int64_t i = 0; i < n->seen.count; i++) RSP_TRY(rsp_add_keys(seen, n->seen.items[i]));
    RSP_TRY(rsp_merge_keys(seen));
    for (int64_t owner = 0; owner < layout->degree; owner++)
        RSP_TRY(rsp_make_request(layout, owner, seen, &r->planner->needs.ranges, &r->imported[owner]));
    return RSP_OK;
}

rsp_status rsp_router_create(rsp_planner *planner, const rsp_mask *mask, rsp_router **router) {
    const rsp_nodes *nodes = planner->groups.nodes;
    int64_t node = nodes->of[planner->rank];
    RSP_TRY(RSP_NEW(*router, 1));
    **router = (rsp_router){planner, nodes, node, .size = rsp_node_size(nodes, node)};
    (*router)->crossing.of_a_rank = rsp_max(planner->needs.most_seen - planner->layout->largest_shard, 0);
    rsp_block_list blocks = {0};
    rsp_range_list seen = {0};
    rsp_status status = survey(*router, mask, &blocks, &seen);
    free(blocks.items);
    free(seen.items);
    return status;
}

void rsp_router_destroy(rsp_router *router) {
    if (!router) return;
    for (int64_t i = 0; router->neighbours && i < router->size; i++) {
        free(router->neighbours[i].seen.items);
        free(router->neighbours[i].crossed.items);
    }
    free(router->neighbours);
    free(router->exported);
    free(router->imported);
    free(router->line.items);
    free(router->starts);
    free(router);
}

rsp_crossing rsp_router_crossing(const rsp_router *router) { return router->crossing; }

/* Owners start at different chunks, a golden ratio apart. Otherwise a rank that sees only the first run of
 * each would have all of its work in the first stages. */
static int64_t chunk_of(const rsp_planner *p, int64_t owner, int64_t chunk) {
    return p->order ? chunk
                    : (chunk + ((int64_t)(uint32_t)(owner * 0x9e3779b9) * p->chunks >> 32)) % p->chunks;
}

/* Lines up a chunk of the keys that node `to` sees of node `from`. One of them is this rank's. */
static rsp_status line_up(rsp_router *r, int64_t from, int64_t to, int64_t chunk) {
    r->from = from, r->to = to, r->line.count = 0;
    for (int64_t i = 0, counted = 0; i < rsp_node_size(r->nodes, from); i++) {
        int64_t owner = rsp_node_rank(r->nodes, from, i);
        rsp_kv_request request = to == r->node ? r->imported[owner] : r->exported[to * r->size + i];
        RSP_TRY(rsp_list_chunk(r->planner, request, chunk_of(r->planner, owner, chunk), &r->line));
        for (r->starts[i + 1] = r->starts[i]; counted < r->line.count; counted++)
            r->starts[i + 1] += rsp_length(r->line.items[counted].keys);
    }
    return RSP_OK;
}

/* The stretch of the line that a rank holds before a hop, by its local rank. */
static rsp_range held_before(const rsp_router *r, rsp_hop_kind hop, int64_t local_rank) {
    if (hop == RSP_SPREAD || r->from == r->to)
        return (rsp_range){r->starts[local_rank], r->starts[local_rank + 1]};
    int64_t tokens = r->starts[rsp_node_size(r->nodes, r->from)];
    int64_t ranks = rsp_node_size(r->nodes, hop == RSP_CROSS ? r->from : r->to);
    return (rsp_range){rsp_cut(tokens, ranks, local_rank), rsp_cut(tokens, ranks, local_rank + 1)};
}

static rsp_status add_leg(rsp_leg_list *legs, int64_t *total, int64_t peer, int64_t tokens) {
    *total += tokens;
    return tokens > 0 ? RSP_PUSH(*legs, (rsp_leg){peer, tokens}) : RSP_OK;
}

/* In the first two hops, a rank sends each peer what it holds before the hop and the peer holds after it. */
static rsp_status add_legs_out(const rsp_router *r, rsp_hop_kind kind, int64_t node, rsp_hop *hop) {
    rsp_range own = held_before(r, kind, r->local_rank);
    for (int64_t i = 0; rsp_length(own) > 0 && i < rsp_node_size(r->nodes, node); i++)
        RSP_TRY(add_leg(&hop->out, &hop->tokens_out, rsp_node_rank(r->nodes, node, i),
                        rsp_length(rsp_intersect(own, held_before(r, kind + 1, i)))));
    return RSP_OK;
}

static rsp_status add_legs_in(const rsp_router *r, rsp_hop_kind kind, rsp_hop *hop) {
    rsp_range own = held_before(r, kind + 1, r->local_rank);
    for (int64_t i = 0; rsp_length(own) > 0 && i < rsp_node_size(r->nodes, r->from); i++)
        RSP_TRY(add_leg(&hop->in, &hop->tokens_in, rsp_node_rank(r->nodes, r->from, i),
                        rsp_length(rsp_intersect(own, held_before(r, kind, i)))));
    return RSP_OK;
}

/* Adds rows to the selection at the end of the pass's runs. */
static rsp_status select_rows(rsp_pass *pass, rsp_selection *selection, int64_t row, int64_t tokens) {
    selection->tokens += tokens;
    if (rsp_length(selection->runs) > 0 && pass->runs.items[pass->runs.count - 1].end == row) {
        pass->runs.items[pass->runs.count - 1].end += tokens;
        return RSP_OK;
    }
    selection->runs.end++;
    return RSP_PUSH(pass->runs, (rsp_range){row, row + tokens});
}

static rsp_selection empty_selection(const rsp_pass *pass) {
    return (rsp_selection){{pass->runs.count, pass->runs.count}, 0};
}

static rsp_status add_export(rsp_router *r, int64_t to, int64_t chunk, rsp_route *route) {
    RSP_TRY(line_up(r, r->node, to, chunk));
    rsp_selection own = empty_selection(r->planner->pass);
    for (int64_t i = 0, at = 0; at < r->starts[r->local_rank + 1]; at += rsp_length(r->line.items[i++].keys))
        if (at >= r->starts[r->local_rank])
            RSP_TRY(
                select_rows(r->planner->pass, &own, r->line.items[i].row, rsp_length(r->line.items[i].keys)));
    if (own.tokens > 0) RSP_TRY(RSP_PUSH(route->hops[RSP_SPREAD].sources, own));
    RSP_TRY(add_legs_out(r, RSP_SPREAD, r->node, &route->hops[RSP_SPREAD]));
    RSP_TRY(add_legs_in(r, RSP_SPREAD, &route->hops[RSP_SPREAD]));
    return add_legs_out(r, RSP_CROSS, to, &route->hops[RSP_CROSS]);
}

/* Also notes which of this node's ranks gets each key. */
static rsp_status add_import(rsp_router *r, int64_t from, int64_t chunk, rsp_route *route) {
    RSP_TRY(line_up(r, from, r->node, chunk));
    for (int64_t i = 0, at = 0, holder = 0; i < r->line.count; i++) {
        for (rsp_range keys = r->line.items[i].keys; rsp_length(keys) > 0;) {
            while (held_before(r, RSP_DELIVER, holder).end <= at) holder++;
            int64_t tokens = rsp_min(rsp_length(keys), held_before(r, RSP_DELIVER, holder).end - at);
            neighbour *n = &r->neighbours[holder];
            RSP_TRY(
                RSP_PUSH(n->crossed, (rsp_kv_range){{keys.start, keys.start + tokens}, n->crossed_tokens}));
            n->crossed_tokens += tokens, keys.start += tokens, at += tokens;
        }
    }
    return add_legs_in(r, RSP_CROSS, &route->hops[RSP_CROSS]);
}

/* Replaces the line by what `reader` sees of the keys that have crossed to `holder`. */
static rsp_status line_up_delivery(rsp_router *r, int64_t holder, int64_t reader) {
    const rsp_kv_range_list *crossed = &r->neighbours[holder].crossed;
    r->line.count = 0;
    for (int64_t i = 0; i < crossed->count; i++)
        RSP_TRY(rsp_list_seen(crossed->items[i], &r->neighbours[reader].seen, &r->line));
    return RSP_OK;
}

static rsp_status add_delivery(rsp_router *r, int64_t local_peer, rsp_route *route) {
    rsp_hop *hop = &route->hops[RSP_DELIVER];
    int64_t peer = rsp_node_rank(r->nodes, r->node, local_peer), tokens = 0;
    rsp_selection theirs = empty_selection(r->planner->pass);
    RSP_TRY(line_up_delivery(r, r->local_rank, local_peer));
    for (int64_t i = 0; i < r->line.count; i++)
        RSP_TRY(
            select_rows(r->planner->pass, &theirs, r->line.items[i].row, rsp_length(r->line.items[i].keys)));
    if (theirs.tokens > 0) RSP_TRY(RSP_PUSH(hop->sources, theirs));
    RSP_TRY(add_leg(&hop->out, &hop->tokens_out, peer, theirs.tokens));

    RSP_TRY(line_up_delivery(r, local_peer, r->local_rank));
    for (int64_t i = 0; i < r->line.count; tokens += rsp_length(r->line.items[i++].keys))
        RSP_TRY(RSP_PUSH(route->ranges, (rsp_kv_range){r->line.items[i].keys, hop->tokens_in + tokens}));
    return add_leg(&hop->in, &hop->tokens_in, peer, tokens);
}

/* A chunk takes a stage for each turn. A turn serves the pairs of nodes whose distance leaves its remainder.
 */
rsp_status rsp_route_find(rsp_router *router, int64_t stage, rsp_route *route) {
    int64_t turns = router->planner->turns, chunk = stage / turns, nodes = router->nodes->count;
    route->ranges.count = 0;
    for (rsp_hop *hop = route->hops; hop < route->hops + RSP_HOPS; hop++)
        hop->out.count = hop->in.count = hop->sources.count = hop->tokens_out = hop->tokens_in = 0;
    for (neighbour *n = router->neighbours; n < router->neighbours + router->size; n++)
        n->crossed.count = n->crossed_tokens = 0;
    for (int64_t distance = stage % turns; distance < nodes; distance += turns) {
        RSP_TRY(add_export(router, (router->node + distance) % nodes, chunk, route));
        RSP_TRY(add_import(router, (router->node + nodes - distance) % nodes, chunk, route));
    }
    for (int64_t peer = 0; peer < router->size; peer++) RSP_TRY(add_delivery(router, peer, route));
    return RSP_OK;
}

void rsp_route_free(rsp_route *route) {
    for (rsp_hop *hop = route->hops; hop < route->hops + RSP_HOPS; hop++) {
        free(hop->out.items);
        free(hop->in.items);
        free(hop->sources.items);
    }
    free(route->ranges.items);
}
