/* Predicts the seconds of forward plus backward from exact counts of pairs and keys; docs/planning.md has the
 * formulas. It uses only arithmetic that IEEE 754 defines to the bit, so every rank makes the same choice. */
#include "plan/cost.h"

#include <math.h>

#include "base/half.h"

/* Without a budget, `auto` cuts an allgather into rounds of at most so many shards of keys. */
enum { MOST_GATHERED_SHARDS = 16 };

/* What one team has to do with the keys of another. */
typedef struct load {
    int64_t pairs, keys;
} load;

/* The slowest team's seconds on one turn of the ring. */
typedef struct turn {
    double computing, fetching;
} turn;

typedef struct model {
    const rsp_mask *mask;
    const rsp_layout *layout;
    const rsp_shape *shape;
    rsp_plan_options options;
    rsp_teams teams;
    double rounds;

    rsp_block_list blocks; /* of the team at hand */
    rsp_range_list keys;
    load *loads;     /* by the owners' team */
    int64_t *owners; /* the teams whose load is not zero */
    int64_t owner_count;
    turn *turns;        /* by distance */
    int64_t *keys_sent; /* by team */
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

/* A pair costs 2 flops for each element of seven products: two forward and five backward. */
static double seconds_per_pair(const model *m, rsp_range members) {
    return most_heads(m, members) * (double)(8 * m->shape->dim + 6 * m->shape->value_dim) / m->options.flops;
}

/* A key comes twice in its own type, and its gradient goes back in fp32. */
static double bytes_per_key(const model *m, rsp_range members) {
    int64_t heads = 0;
    for (int64_t rank = members.start; rank < members.end; rank++)
        heads = rsp_max(heads, rsp_length(rsp_kv_heads_of(&m->teams, m->shape, rank)));
    return (double)(heads * (m->shape->dim + m->shape->value_dim) * (2 * rsp_type_bytes(m->shape->type) + 4));
}

/* Q travels twice; dQ, the output and its gradient once. Nothing hides this. */
static double trade_seconds(const model *m, rsp_range members) {
    double size = (double)rsp_length(members),
           tokens = (double)rsp_tokens_of(m->layout, members) * (size - 1) / size;
    double bytes = (double)((3 * m->shape->dim + 2 * m->shape->value_dim) * rsp_type_bytes(m->shape->type));
    return tokens * most_heads(m, members) * bytes / bandwidth_between(m, members, members) +
           7 * (size - 1) * m->options.latency;
}

/* No schedule is faster than its busiest team. This is cheap, and most candidates lose on it alone. */
static rsp_status least_seconds(model *m, double *seconds) {
    *seconds = 0;
    for (int64_t team = 0; team < m->teams.count; team++) {
        rsp_range members = rsp_members(&m->teams, team);
        RSP_TRY(rsp_blocks_of(m->mask, m->layout, members, &m->blocks));
        int64_t pairs = 0;
        for (int64_t i = 0; i < m->blocks.count; i++) pairs += rsp_block_pairs(&m->blocks.items[i]);
        *seconds = larger(*seconds, trade_seconds(m, members) + (double)pairs * seconds_per_pair(m, members));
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
        int64_t owner = run->rank / (int)m->teams.size;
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

/* The seconds of the ring over the teams, and of gathering from all at once, with the most keys that a rank
 * then sends or receives. */
typedef struct estimate {
    double ring, gather;
    int64_t gathered_keys;
} estimate;

static void add_team(model *m, int64_t team, estimate *e) {
    rsp_range members = rsp_members(&m->teams, team);
    double per_pair = seconds_per_pair(m, members), per_key = bytes_per_key(m, members);
    double local = 0, remote = 0, fetching = 0;
    int64_t keys = 0;
    for (int64_t i = 0; i < m->owner_count; i++) {
        int64_t owner = m->owners[i], own = owner == team;
        rsp_range owners = rsp_members(&m->teams, owner);
        double peers = (double)(rsp_length(owners) - own), share = peers / (double)rsp_length(owners);
        turn t = {(double)m->loads[owner].pairs * per_pair,
                  (double)m->loads[owner].keys * share * per_key / bandwidth_between(m, members, owners) +
                      3 * peers * m->rounds * m->options.latency};
        turn *slowest = &m->turns[team >= owner ? team - owner : team - owner + m->teams.count];
        *slowest = (turn){larger(slowest->computing, t.computing), larger(slowest->fetching, t.fetching)};
        *(own ? &local : &remote) += t.computing;
        fetching += t.fetching;
        if (own) continue;
        keys += m->loads[owner].keys;
        m->keys_sent[owner] += m->loads[owner].keys;
        e->gathered_keys = rsp_max(e->gathered_keys, rsp_max(keys, m->keys_sent[owner]));
    }
    double first_round = fetching / m->rounds;
    e->gather = larger(e->gather, larger(local, first_round) + larger(remote, fetching - first_round));
    e->ring = larger(e->ring, trade_seconds(m, members));
}

static rsp_status estimate_teams(model *m, estimate *e) {
    *e = (estimate){0};
    memset(m->keys_sent, 0, (size_t)m->teams.count * sizeof *m->keys_sent);
    memset(m->turns, 0, (size_t)m->teams.count * sizeof *m->turns);
    for (int64_t team = 0; team < m->teams.count; team++) {
        RSP_TRY(survey(m, rsp_members(&m->teams, team)));
        add_team(m, team, e);
    }
    /* Each turn's keys arrive during the turn before, and the team's own during the work on a rank's own. */
    double hiding = m->turns[0].computing / (double)m->teams.size;
    m->turns[0].computing -= hiding;
    for (int64_t i = 0; i < m->teams.count; i++) {
        if (i == 0 && m->teams.size == 1) continue;
        turn t = m->turns[rsp_distance_on(&m->teams, i)];
        e->ring += larger(hiding, t.fetching);
        hiding = t.computing;
    }
    e->ring += hiding;
    return RSP_OK;
}

typedef struct candidate {
    rsp_strategy strategy;
    int team;
} candidate;
typedef RSP_LIST(candidate) candidate_list;

/* Left open, a team's size divides the degree and leaves every member a head. */
static rsp_status list_candidates(const rsp_plan_options *options, int degree, int64_t heads,
                                  candidate_list *list) {
    rsp_strategy strategy = options->strategy;
    int team = options->ulysses_degree;
    if (strategy == RSP_STRATEGY_RING || strategy == RSP_STRATEGY_ALLGATHER)
        return RSP_PUSH(*list, (candidate){strategy, 1});
    if (strategy == RSP_STRATEGY_ALLTOALL) return RSP_PUSH(*list, (candidate){strategy, degree});
    if (team > 0) return RSP_PUSH(*list, (candidate){RSP_STRATEGY_HYBRID, team});
    bool is_auto = strategy == RSP_STRATEGY_AUTO;
    if (is_auto) RSP_TRY(RSP_PUSH(*list, (candidate){RSP_STRATEGY_RING, 1}));
    if (is_auto && degree > 2) RSP_TRY(RSP_PUSH(*list, (candidate){RSP_STRATEGY_ALLGATHER, 1}));
    for (team = 2; team < degree && team <= heads; team++)
        if (degree % team == 0) RSP_TRY(RSP_PUSH(*list, (candidate){RSP_STRATEGY_HYBRID, team}));
    if (is_auto)
        return degree > 1 && degree <= heads ? RSP_PUSH(*list, (candidate){RSP_STRATEGY_ALLTOALL, degree})
                                             : RSP_OK;
    /* Asked for by name where the degree has no such divisor, a hybrid has a short last team. */
    return list->count
               ? RSP_OK
               : RSP_PUSH(*list, (candidate){RSP_STRATEGY_HYBRID, (int)rsp_min(rsp_min(degree, heads), 2)});
}

static int64_t gathering_budget(const model *m, int64_t keys) {
    int64_t shard = m->layout->largest_shard,
            rounds = rsp_divide_up(keys, MOST_GATHERED_SHARDS * rsp_max(shard, 1));
    return rounds > 1 ? rsp_budget_for(&m->teams, m->shape, rsp_divide_up(shard, rounds)) : 0;
}

static rsp_status choose(model *m, const candidate_list *candidates, double bound, rsp_plan_options *best,
                         double *seconds) {
    bool is_auto = best->strategy == RSP_STRATEGY_AUTO, any_fits = false;
    int64_t budget = best->key_budget, least_budget = INT64_MAX;
    double best_seconds = INFINITY;
    estimate e = {0};
    for (int64_t i = 0, estimated_team = 0, estimated_rounds = 0; i < candidates->count; i++) {
        m->options.strategy = candidates->items[i].strategy;
        m->options.ulysses_degree = candidates->items[i].team;
        m->teams = rsp_teams_of(m->layout->degree, &m->options);
        /* The ring comes just before, and its estimate has the keys. */
        m->options.key_budget =
            is_auto && m->teams.all_at_once && budget == 0 ? gathering_budget(m, e.gathered_keys) : budget;
        int64_t rounds = rsp_rounds(&m->teams, m->layout, m->shape, m->options.key_budget, true);
        least_budget = rsp_min(least_budget, rsp_budget_for(&m->teams, m->shape, 1));
        if (rounds == 0) continue;
        any_fits = true;
        if (!seconds && candidates->count == 1) return *best = m->options, RSP_OK;

        if (estimated_team != m->teams.size || estimated_rounds != rounds) {
            double least = 0;
            if (bound < INFINITY) RSP_TRY(least_seconds(m, &least));
            if (least >= bound) continue;
            m->rounds = (double)rounds;
            RSP_TRY(estimate_teams(m, &e));
            estimated_team = m->teams.size, estimated_rounds = rounds;
        }
        double predicted = m->teams.all_at_once ? e.gather : e.ring;
        if (predicted < bound)
            *best = m->options, best_seconds = predicted, bound = predicted * RSP_CLEARLY_LESS;
    }
    if (seconds) *seconds = best_seconds;
    return any_fits ? RSP_OK
                    : RSP_FAIL(RSP_INVALID,
                               "a key budget of %" PRId64
                               " bytes is too small: these heads at this degree need %" PRId64,
                               budget, least_budget);
}

rsp_status rsp_choose_strategy(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                               rsp_plan_options *options, double bound, double *seconds) {
    model m = {.mask = mask, .layout = layout, .shape = shape, .options = *options};
    candidate_list candidates = {0};
    rsp_status status;
    RSP_TRY_OR_DONE(list_candidates(options, layout->degree, shape->heads, &candidates));
    RSP_TRY_OR_DONE(RSP_NEW(m.loads, layout->degree));
    RSP_TRY_OR_DONE(RSP_NEW(m.owners, layout->degree));
    RSP_TRY_OR_DONE(RSP_NEW(m.turns, layout->degree));
    RSP_TRY_OR_DONE(RSP_NEW(m.keys_sent, layout->degree));
    status = choose(&m, &candidates, bound, options, seconds);
done:
    free(candidates.items);
    free(m.blocks.items);
    free(m.keys.items);
    free(m.loads);
    free(m.owners);
    free(m.turns);
    free(m.keys_sent);
    return status;
}

rsp_status rsp_predict(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                       rsp_plan_options *options, double *seconds) {
    rsp_plan_options chosen;
    RSP_TRY(rsp_take_all_inputs(mask, layout, shape, options, &chosen));
    RSP_TRY(rsp_choose_strategy(mask, layout, shape, &chosen, INFINITY, seconds));
    if (options) memcpy(&options->strategy, &chosen.strategy, options->size - sizeof options->size);
    return RSP_OK;
}
