/* Chooses a strategy: lists the candidates that the options allow, and takes the cheapest. */
#include "plan/choice.h"

#include <math.h>

#include "plan/cost.h"
#include "plan/exact_order.h"

/* Without a budget, `auto` cuts an allgather into chunks of at most so many shards of keys. */
enum { MOST_GATHERED_SHARDS = 16 };

/* To plan a relay, a rank finds the keys of each other rank of its node, so `auto` tries it on nodes up to
 * this size. */
enum { MOST_RELAYING_RANKS = 128 };

/* Unless it is given, the Ulysses degree divides the degree and leaves every rank a head. */
rsp_status rsp_list_candidates(const rsp_plan_options *options, const rsp_nodes *nodes, int64_t heads,
                               rsp_candidate_list *list) {
    rsp_strategy strategy = options->strategy;
    int degree = (int)nodes->degree, ulysses_degree = options->ulysses_degree;
    if (strategy == RSP_STRATEGY_RING || strategy == RSP_STRATEGY_ALLGATHER || strategy == RSP_STRATEGY_RELAY)
        return RSP_PUSH(*list, (rsp_candidate){strategy, 1});
    if (strategy == RSP_STRATEGY_ALLTOALL) return RSP_PUSH(*list, (rsp_candidate){strategy, degree});
    if (ulysses_degree > 0) return RSP_PUSH(*list, (rsp_candidate){RSP_STRATEGY_HYBRID, ulysses_degree});
    bool is_auto = strategy == RSP_STRATEGY_AUTO;
    if (is_auto) RSP_TRY(RSP_PUSH(*list, (rsp_candidate){RSP_STRATEGY_RING, 1}));
    if (is_auto && degree > 2) RSP_TRY(RSP_PUSH(*list, (rsp_candidate){RSP_STRATEGY_ALLGATHER, 1}));
    if (is_auto && degree > 2 && nodes->largest <= MOST_RELAYING_RANKS)
        RSP_TRY(RSP_PUSH(*list, (rsp_candidate){RSP_STRATEGY_RELAY, 1}));
    for (ulysses_degree = 2; ulysses_degree < degree && ulysses_degree <= heads; ulysses_degree++)
        if (degree % ulysses_degree == 0)
            RSP_TRY(RSP_PUSH(*list, (rsp_candidate){RSP_STRATEGY_HYBRID, ulysses_degree}));
    if (is_auto)
        return degree > 1 && degree <= heads ? RSP_PUSH(*list, (rsp_candidate){RSP_STRATEGY_ALLTOALL, degree})
                                             : RSP_OK;
    /* If the caller asks for `hybrid` and the degree has no such divisor, the last group is smaller. */
    return list->count ? RSP_OK
                       : RSP_PUSH(*list, (rsp_candidate){RSP_STRATEGY_HYBRID,
                                                         (int)rsp_min(rsp_min(degree, heads), 2)});
}

static int64_t gathering_budget(const rsp_ulysses_groups *groups, const rsp_layout *layout,
                                const rsp_shape *shape, int64_t keys) {
    int64_t chunks = rsp_divide_up(keys, MOST_GATHERED_SHARDS * rsp_max(layout->largest_shard, 1));
    return chunks > 1 ? rsp_budget_for(groups, shape, rsp_divide_up(layout->largest_shard, chunks)) : 0;
}

/* Each chunk has messages of its own, and goes through the rank's slices and runs. */
static int64_t most_chunks(const rsp_mask *mask, const rsp_layout *layout) {
    return rsp_min(RSP_MAX_MESSAGES / rsp_max(layout->degree - 1, 1),
                   RSP_MAX_WORK / rsp_max(mask->blocks.count + layout->run_count, 1));
}

static rsp_status choose(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                         const rsp_nodes *nodes, rsp_cost_model *model, const rsp_candidate_list *candidates,
                         double bound, rsp_plan_options *best, double *seconds) {
    const rsp_plan_options asked = *best;
    int64_t least_budget = INT64_MAX, chunks = most_chunks(mask, layout);
    int64_t fewest_tokens = rsp_max(rsp_divide_up(layout->largest_shard, chunks), 1); /* in a message */
    rsp_estimate estimate = {0};
    for (int64_t i = 0; i < candidates->count; i++) {
        rsp_plan_options trial = asked;
        trial.strategy = candidates->items[i].strategy;
        trial.ulysses_degree = candidates->items[i].ulysses_degree;
        rsp_ulysses_groups groups = rsp_ulysses_groups_of(nodes, &trial);
        int64_t needed = layout->degree > 1 ? rsp_budget_for(&groups, shape, fewest_tokens) : 0;
        if (asked.exact && groups.relayed) needed = rsp_max(needed, rsp_least_exact_budget(&groups, shape));
        least_budget = rsp_min(least_budget, needed);
        if (asked.key_budget > 0 && asked.key_budget < needed) continue;
        if (!seconds && candidates->count == 1) {
            *best = trial;
            break;
        }
        /* The ring is estimated just before the all-gather, and that estimate counts the keys. */
        if (trial.strategy == RSP_STRATEGY_ALLGATHER && asked.strategy == RSP_STRATEGY_AUTO &&
            asked.key_budget == 0)
            trial.key_budget = gathering_budget(&groups, layout, shape, estimate.gathered_keys);
        if (trial.key_budget > 0 && trial.key_budget < needed) continue;
        RSP_TRY(rsp_estimate_seconds(model, &trial, bound, &estimate));
        if (estimate.seconds >= bound) continue;
        *best = trial;
        bound = estimate.seconds * RSP_CLEARLY_LESS;
        if (seconds) *seconds = estimate.seconds;
    }
    if (asked.key_budget == 0 || asked.key_budget >= least_budget) return RSP_OK;
    return RSP_FAIL(
        RSP_INVALID,
        "a key budget of %" PRId64 " bytes is too small: these heads at this degree need %" PRId64 "%s",
        asked.key_budget, least_budget, fewest_tokens > 1 ? ", to stay within the limit on chunks" : "");
}

rsp_status rsp_choose_strategy(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                               rsp_plan_options *options, double bound, double *seconds) {
    if (seconds) *seconds = INFINITY;
    rsp_candidate_list candidates = {0};
    rsp_nodes *nodes;
    rsp_cost_model *model = NULL;
    rsp_status status;
    RSP_TRY_OR_DONE(rsp_nodes_find(options, layout->degree, &nodes));
    RSP_TRY_OR_DONE(rsp_cost_model_create(mask, layout, shape, nodes, &model));
    RSP_TRY_OR_DONE(rsp_list_candidates(options, nodes, shape->heads, &candidates));
    status = choose(mask, layout, shape, nodes, model, &candidates, bound, options, seconds);
done:
    free(candidates.items);
    rsp_cost_model_destroy(model);
    free(nodes);
    return status;
}

rsp_status rsp_predict(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                       rsp_plan_options *options, double *seconds) {
    rsp_plan_options chosen;
    RSP_TRY(rsp_take_all_inputs(mask, layout, shape, options, &chosen));
    RSP_TRY(rsp_choose_strategy(mask, layout, shape, &chosen, INFINITY, seconds));
    rsp_return_options(options, &chosen);
    return RSP_OK;
}

rsp_status rsp_count_chunks(const rsp_layout *layout, const rsp_shape *shape, const rsp_plan_options *options,
                            int64_t *chunks) {
    rsp_plan_options chosen;
    if (!layout) return RSP_FAIL(RSP_INVALID, "the layout is NULL");
    RSP_TRY(rsp_take_plan_inputs(shape, options, layout->degree, &chosen));
    if (chosen.ulysses_degree == 0)
        return RSP_FAIL(RSP_INVALID, "the options have not been through rsp_predict");
    rsp_nodes *nodes;
    RSP_TRY(rsp_nodes_find(&chosen, layout->degree, &nodes));
    rsp_ulysses_groups groups = rsp_ulysses_groups_of(nodes, &chosen);
    *chunks = rsp_chunks_for(&groups, layout, shape, chosen.key_budget, true);
    free(nodes);
    return RSP_OK;
}
