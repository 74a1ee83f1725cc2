/* Every strategy is the same scheme with different settings.
 *
 * Ranks form Ulysses groups of U consecutive ranks; the last group may be smaller. An all-to-all gives each
 * member all of the group's queries for its share of the heads. Each member then fetches the keys that those
 * queries see, for its own KV heads, straight from the ranks that own them. It fetches from one group in each
 * ring step, or from all groups at once.
 *
 *   ring: U = 1      hybrid: any U      alltoall: U = degree      allgather: U = 1, all at once
 *
 * relay has U = 1 too, but its keys take the routes of routes.h. */
#ifndef RSP_PLAN_ULYSSES_H
#define RSP_PLAN_ULYSSES_H

#include "plan/layout.h"
#include "plan/nodes.h"

typedef struct rsp_ulysses_groups {
    int64_t degree, size, count;
    bool all_at_once, relayed;
    const rsp_nodes *nodes;
} rsp_ulysses_groups;

/* `chosen` has its strategy and its Ulysses degree. */
static inline rsp_ulysses_groups rsp_ulysses_groups_of(const rsp_nodes *nodes,
                                                       const rsp_plan_options *chosen) {
    bool is_relay = chosen->strategy == RSP_STRATEGY_RELAY;
    return (rsp_ulysses_groups){.degree = nodes->degree,
                                .size = chosen->ulysses_degree,
                                .count = rsp_divide_up(nodes->degree, chosen->ulysses_degree),
                                .all_at_once = is_relay || chosen->strategy == RSP_STRATEGY_ALLGATHER,
                                .relayed = is_relay && nodes->degree > 1,
                                .nodes = nodes};
}

static inline rsp_range rsp_members(const rsp_ulysses_groups *groups, int64_t group) {
    return (rsp_range){group * groups->size, rsp_min((group + 1) * groups->size, groups->degree)};
}

/* The heads that a rank computes: none for some ranks of a group that is larger than the head count. */
static inline rsp_range rsp_heads_of(const rsp_ulysses_groups *groups, const rsp_shape *shape, int64_t rank) {
    int64_t members = rsp_length(rsp_members(groups, rank / groups->size)), place = rank % groups->size;
    return (rsp_range){rsp_cut(shape->heads, members, place), rsp_cut(shape->heads, members, place + 1)};
}

static inline rsp_range rsp_kv_heads_of(const rsp_ulysses_groups *groups, const rsp_shape *shape,
                                        int64_t rank) {
    rsp_range heads = rsp_heads_of(groups, shape, rank);
    int64_t per_kv = shape->heads / shape->kv_heads;
    return rsp_length(heads) ? (rsp_range){heads.start / per_kv, rsp_divide_up(heads.end, per_kv)}
                             : (rsp_range){0, 0};
}

/* In each ring step a group fetches from the group so many places before it: 0, 1, -1, 2, -2 and so on,
 * neighbours first. */
static inline int64_t rsp_ring_distance(const rsp_ulysses_groups *groups, int64_t ring_step) {
    return ring_step % 2 ? (ring_step + 1) / 2 : (groups->count - ring_step / 2) % groups->count;
}

/* The elements of one key and its value, on the rank with the most KV heads. */
int64_t rsp_most_key_elements(const rsp_ulysses_groups *groups, const rsp_shape *shape);

/* The most keys that a rank holds for others in one exchange, if each owner has one key in a chunk. */
int64_t rsp_most_keys_out(const rsp_ulysses_groups *groups);

/* The bytes that a budget loses when its buffers are rounded up to cache lines. */
enum { RSP_ALIGNMENT_SLACK = 8 * RSP_CACHE_LINE };

/* Into how many chunks a ring step's keys are cut to keep the budget; 0 if no number is enough. */
int64_t rsp_chunks_for(const rsp_ulysses_groups *groups, const rsp_layout *layout, const rsp_shape *shape,
                       int64_t budget, bool backward);

/* The budget under which backward takes so many tokens from each peer in a chunk. */
int64_t rsp_budget_for(const rsp_ulysses_groups *groups, const rsp_shape *shape, int64_t tokens);

/* Replaces `blocks` by the part of the mask whose queries these ranks hold. Query rows run through the ranks'
 * shards one after the other, and key rows are still indices. */
rsp_status rsp_blocks_of(const rsp_mask *mask, const rsp_layout *layout, rsp_range ranks,
                         rsp_block_list *blocks);

/* The same for a node's ranks, where query rows start anew with each. */
rsp_status rsp_blocks_of_node(const rsp_mask *mask, const rsp_layout *layout, const rsp_nodes *nodes,
                              int64_t node, rsp_block_list *blocks);

/* Replaces `keys` by exactly the keys that some query of the blocks sees, as sorted, disjoint ranges. */
rsp_status rsp_keys_seen(const rsp_block_list *blocks, rsp_range_list *keys);

static inline int64_t rsp_count_keys(const rsp_range_list *keys) {
    int64_t count = 0;
    for (int64_t i = 0; i < keys->count; i++) count += rsp_length(keys->items[i]);
    return count;
}

/* Appends keys, which join the last range if they touch it; and makes a list sorted and disjoint. */
rsp_status rsp_add_keys(rsp_range_list *keys, rsp_range more);
rsp_status rsp_merge_keys(rsp_range_list *keys);

#endif
