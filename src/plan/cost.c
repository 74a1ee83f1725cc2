/* Predicts the seconds of forward plus backward from exact counts of pairs and keys; docs/planner.md has the
 * formulas. It uses only arithmetic that IEEE 754 defines to the bit, so every rank makes the same choice. */
#include "plan/cost.h"

#include <math.h>

#include "base/half.h"

/* The work and the traffic of one Ulysses group on the keys of another. */
typedef struct load {
    int64_t pairs, keys;
} load;

/* The slowest group's seconds in one ring step. */
typedef struct step_time {
    double computing, fetching;
} step_time;

typedef struct model {
    const rsp_mask *mask;
    const rsp_layout *layout;
    const rsp_shape *shape;
    rsp_plan_options options;
    rsp_ulysses_groups groups;
    double chunks;

    rsp_block_list blocks; /* of the group at hand */
    rsp_range_list keys;
    load *loads;     /* by the owners' group */
    int64_t *owners; /* the groups whose load is not zero */
    int64_t owner_count;
    step_time *by_distance; /* by distance */
    int64_t *keys_sent;     /* by group */
} model;

static double larger(double a, double b) { return a > b ? a : b; }

static double bandwidth_between(const model *m, rsp_range some, rsp_range others) {
    int64_t per_node = m->options.ranks_per_node;
    bool one_node = per_node == 0 || rsp_min(some.start, others.start) / per_node ==
                                         (rsp_max(some.end, others.end) - 1) / per_node;
    return one_node ? m->options.node_bandwidth : m->options.bandwidth;
}

static double most_heads(const model *m, rsp_range members) {
    return (double)rsp_divide_up(m->shape->heads, rsp_length(members));
}

/* A pair costs 2 flops for each element of seven GEMMs: two forward and five backward. */
static double seconds_per_pair(const model *m, rsp_range members) {
    return most_heads(m, members) * (double)(8 * m->shape->dim + 6 * m->shape->value_dim) / m->options.flops;
}

/* A key comes twice in its own type, and its gradient goes back in fp32. */
static double bytes_per_key(const model *m, rsp_range members) {
    int64_t heads = 0;
    for (int64_t rank = members.start; rank < members.end; rank++)
        heads = rsp_max(heads, rsp_length(rsp_kv_heads_of(&m->groups, m->shape, rank)));
    return (double)(heads * (m->shape->dim + m->shape->value_dim) * (2 * rsp_type_bytes(m->shape->type) + 4));
}

/* Q travels twice; dQ, the output and its gradient once. No computing overlaps this. */
static double all_to_all_seconds(const model *m, rsp_range members) {
    double size = (double)rsp_length(members),
           tokens = (double)rsp_tokens_of(m->layout, members) * (size - 1) / size;
    double bytes = (double)((3 * m->shape->dim + 2 * m->shape->value_dim) * rsp_type_bytes(m->shape->type));
    return tokens * most_heads(m, members) * bytes / bandwidth_between(m, members, members) +
           7 * (size - 1) * m->options.latency;
}

/* No schedule is faster than its busiest group. This is cheap, and most candidates lose on it alone. */
static rsp_status least_seconds(model *m, double *seconds) {
    *seconds = 0;
    for (int64_t group = 0; group < m->groups.count; group++) {
        rsp_range members = rsp_members(&m->groups, group);
        RSP_TRY(rsp_blocks_of(m->mask, m->layout, members, &m->blocks));
        int64_t pairs = 0;
        for (int64_t i = 0; i < m->blocks.count; i++) pairs += rsp_block_pairs(&m->blocks.items[i]);
        *seconds =
            larger(*seconds, all_to_all_seconds(m, members) + (double)pairs * seconds_per_pair(m, members));
    }
    return RSP_OK;
}

/* Adds, to each owner's load, the pairs that `block` has in `keys`; or without a block, the keys themselves.
 */
static void charge_owners(model *m, rsp_range keys, const rsp_block *block) {
    const rsp_run *runs = m->layout->by_start, *end = runs + m->layout->run_count;
    rsp_range seen_by_all = {0, 0};
    if (block && !block->bits)
        seen_by_all =
            (rsp_range){block->slice.q1 - 1 + block->slice.lo, block->slice.q0 + block->slice.hi + 1};
    for (const rsp_run *run = runs + RSP_FIRST_ABOVE(runs, end - runs, end, keys.start);
         run < end && run->start < keys.end; run++) {
        rsp_range held = rsp_intersect(keys, (rsp_range){run->start, run->end});
        int64_t owner = run->rank / (int)m->groups.size;
        load *l = &m->loads[owner];
        rsp_block part;
        if (!block) {
            if (l->keys == 0) m->owners[m->owner_count++] = owner;
            l->keys += rsp_length(held);
        } else if (held.start >= seen_by_all.start && held.end <= seen_by_all.end) {
            l->pairs += rsp_length(held) * rsp_length(rsp_query_rows(block));
        } else if (rsp_block_clip(block, RSP_ALL_ROWS, held, &part)) {
            l->pairs += rsp_block_pairs(&part);
        }
    }
}

static rsp_status survey(model *m, rsp_range members) {
    for (int64_t i = 0; i < m->owner_count; i++) m->loads[m->owners[i]] = (load){0, 0};
    m->owner_count = 0;
    RSP_TRY(rsp_blocks_of(m->mask, m->layout, members, &m->blocks));
    RSP_TRY(rsp_keys_seen(&m->blocks, &m->keys));
    for (int64_t i = 0; i < m->keys.count; i++) charge_owners(m, m->keys.items[i], NULL);
    for (int64_t i = 0; i < m->blocks.count; i++)
        charge_owners(m, rsp_key_rows(&m->blocks.items[i]), &m->blocks.items[i]);
    return RSP_OK;
}

static void add_group(model *m, int64_t group, rsp_estimate *e) {
    rsp_range members = rsp_members(&m->groups, group);
    double per_pair = seconds_per_pair(m, members), per_key = bytes_per_key(m, members);
    double local = 0, remote = 0, fetching = 0;
    int64_t keys = 0;
    for (int64_t i = 0; i < m->owner_count; i++) {
        int64_t owner = m->owners[i], own = owner == group;
        rsp_range owners = rsp_members(&m->groups, owner);
        double peers = (double)(rsp_length(owners) - own), share = peers / (double)rsp_length(owners);
        step_time t = {(double)m->loads[owner].pairs * per_pair,
                       (double)m->loads[owner].keys * share * per_key /
                               bandwidth_between(m, members, owners) +
                           3 * peers * m->chunks * m->options.latency};
        step_time *slowest =
            &m->by_distance[group >= owner ? group - owner : group - owner + m->groups.count];
        *slowest =
            (step_time){larger(slowest->computing, t.computing), larger(slowest->fetching, t.fetching)};
        *(own ? &local : &remote) += t.computing;
        fetching += t.fetching;
        if (own) continue;
        keys += m->loads[owner].keys;
        m->keys_sent[owner] += m->loads[owner].keys;
        e->gathered_keys = rsp_max(e->gathered_keys, rsp_max(keys, m->keys_sent[owner]));
    }
    double first_chunk = fetching / m->chunks;
    e->gather = larger(e->gather, larger(local, first_chunk) + larger(remote, fetching - first_chunk));
    e->ring = larger(e->ring, all_to_all_seconds(m, members));
}

static rsp_status estimate_groups(model *m, rsp_estimate *e) {
    *e = (rsp_estimate){0};
    for (int64_t group = 0; group < m->groups.count; group++) {
        RSP_TRY(survey(m, rsp_members(&m->groups, group)));
        add_group(m, group, e);
    }
    /* Each ring step's keys arrive during the ring step before, and those of a rank's own group while it
     * attends to its own keys. */
    double hiding = m->by_distance[0].computing / (double)m->groups.size;
    m->by_distance[0].computing -= hiding;
    for (int64_t i = 0; i < m->groups.count; i++) {
        if (i == 0 && m->groups.size == 1) continue;
        step_time t = m->by_distance[rsp_ring_distance(&m->groups, i)];
        e->ring += larger(hiding, t.fetching);
        hiding = t.computing;
    }
    e->ring += hiding;
    return RSP_OK;
}

rsp_status rsp_estimate_seconds(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                                const rsp_plan_options *options, double bound, rsp_estimate *estimate) {
    model m = {.mask = mask,
               .layout = layout,
               .shape = shape,
               .options = *options,
               .groups = rsp_ulysses_groups_of(layout->degree, options)};
    m.chunks = (double)rsp_chunks_for(&m.groups, layout, shape, options->key_budget, true);
    *estimate = (rsp_estimate){INFINITY, INFINITY, 0};
    double least = 0;
    rsp_status status = bound < INFINITY ? least_seconds(&m, &least) : RSP_OK;
    if (status != RSP_OK || least >= bound) goto done;
    RSP_TRY_OR_DONE(RSP_NEW(m.loads, m.groups.count));
    RSP_TRY_OR_DONE(RSP_NEW(m.owners, m.groups.count));
    RSP_TRY_OR_DONE(RSP_NEW(m.by_distance, m.groups.count));
    RSP_TRY_OR_DONE(RSP_NEW(m.keys_sent, m.groups.count));
    status = estimate_groups(&m, estimate);
done:
    free(m.blocks.items);
    free(m.keys.items);
    free(m.loads);
    free(m.owners);
    free(m.by_distance);
    free(m.keys_sent);
    return status;
}
