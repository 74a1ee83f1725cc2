/* Every strategy is one scheme with two numbers.
 *
 * Ranks form teams of U consecutive ranks; the last may be smaller. A team pools its queries and shares out
 * the heads. Each member then fetches, straight from their owners, the keys that the team's queries see, for
 * its own KV heads. A stage brings keys from one team, or from all teams at once.
 *
 *   ring: U = 1      hybrid: any U      alltoall: U = P      allgather: U = 1, all at once */
#ifndef RSP_PLAN_TEAM_H
#define RSP_PLAN_TEAM_H

#include "plan/layout.h"

typedef struct rsp_teams {
    int64_t degree, size, count;
    bool all_at_once;
} rsp_teams;

/* `chosen` has its strategy and its Ulysses degree. */
static inline rsp_teams rsp_teams_of(int degree, const rsp_plan_options *chosen) {
    return (rsp_teams){degree, chosen->ulysses_degree, rsp_divide_up(degree, chosen->ulysses_degree),
                       chosen->strategy == RSP_STRATEGY_ALLGATHER};
}

static inline rsp_range rsp_members(const rsp_teams *teams, int64_t team) {
    return (rsp_range){team * teams->size, rsp_min((team + 1) * teams->size, teams->degree)};
}

/* The heads that a rank computes: none for some ranks of a team that is larger than the head count. */
static inline rsp_range rsp_heads_of(const rsp_teams *teams, const rsp_shape *shape, int64_t rank) {
    int64_t members = rsp_length(rsp_members(teams, rank / teams->size)), place = rank % teams->size;
    return (rsp_range){rsp_cut(shape->heads, members, place), rsp_cut(shape->heads, members, place + 1)};
}

static inline rsp_range rsp_kv_heads_of(const rsp_teams *teams, const rsp_shape *shape, int64_t rank) {
    rsp_range heads = rsp_heads_of(teams, shape, rank);
    int64_t per_kv = shape->heads / shape->kv_heads;
    return rsp_length(heads) ? (rsp_range){heads.start / per_kv, rsp_divide_up(heads.end, per_kv)}
                             : (rsp_range){0, 0};
}

/* On turn t a team reads from the team so far before it: 0, 1, -1, 2, -2 and so on, neighbours first. */
static inline int64_t rsp_distance_on(const rsp_teams *teams, int64_t turn) {
    return turn % 2 ? (turn + 1) / 2 : (teams->count - turn / 2) % teams->count;
}

/* The elements of a key with its value, on the rank with the most KV heads. */
int64_t rsp_most_key_elements(const rsp_teams *teams, const rsp_shape *shape);

/* What a budget loses to rounding its buffers up. */
enum { RSP_ALIGNMENT_SLACK = 8 * RSP_CACHE_LINE };

/* Into how many rounds a turn's keys are cut to keep the budget; 0 if no number is enough. */
int64_t rsp_rounds(const rsp_teams *teams, const rsp_layout *layout, const rsp_shape *shape, int64_t budget,
                   bool backward);

/* The budget under which backward takes so many tokens from each peer in a round. */
int64_t rsp_budget_for(const rsp_teams *teams, const rsp_shape *shape, int64_t tokens);

/* Replaces `blocks` by the part of the mask whose queries these ranks hold. Query rows run through the ranks'
 * shards one after the other, and key rows are still indices. */
rsp_status rsp_blocks_of(const rsp_mask *mask, const rsp_layout *layout, rsp_range ranks,
                         rsp_block_list *blocks);

/* Replaces `keys` by exactly the keys that some query of the blocks sees, ascending and apart. */
rsp_status rsp_keys_seen(const rsp_block_list *blocks, rsp_range_list *keys);

#endif
