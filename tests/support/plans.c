/* A problem's mask, layout and plans. */
#include "base/status.h"
#include "support/numbers.h"
#include "support/solve.h"
#include "support/verify.h"

enum { MOST_RANKS = 16 };

rsp_status problem_mask(const problem *p, rsp_mask **mask) {
    RSP_TRY(p->has_slices ? rsp_mask_from_slices(p->lengths[0], p->slices, p->slice_count, mask)
                          : rsp_mask_from_documents(p->lengths, p->documents, &p->mask, mask));
    if (!p->predicate) return RSP_OK;
    rsp_mask *base = *mask;
    rsp_status status = rsp_mask_filter(base, p->predicate, NULL, mask);
    rsp_mask_destroy(base);
    return status;
}

/* The caller's own layout is random runs in random order, so some ranks hold nothing. */
rsp_status problem_layout(const problem *p, const rsp_mask *mask, rsp_layout **layout) {
    if (p->layout != RSP_LAYOUT_CUSTOM)
        return rsp_layout_create(p->layout, &mask, 1, p->degree, &p->shape, &p->plan, layout);
    rsp_run runs[MOST_RUNS] = {{0}};
    uint64_t random = p->seed;
    int64_t count = between(&random, 1, MOST_RUNS / 4), tokens = rsp_mask_tokens(mask);
    for (int64_t i = 0, start = 0; i < count; i++) {
        int64_t end = i + 1 == count ? tokens : between(&random, start, (start + tokens) / 2),
                slot = between(&random, 0, i);
        runs[i] = runs[slot];
        runs[slot] = (rsp_run){start, end, (int)between(&random, 0, p->degree - 1)};
        start = end;
    }
    return rsp_layout_from_runs(tokens, p->degree, runs, count, layout);
}

static int owner_of(const rsp_layout *layout, int64_t token) {
    for (int rank = 0;; rank++) {
        int64_t count;
        const rsp_run *runs = rsp_layout_runs(layout, rank, &count);
        for (int64_t i = 0; i < count; i++)
            if (runs[i].start <= token && token < runs[i].end) return rank;
    }
}

/* A rank gets exactly the keys that some query of its group sees. */
static rsp_status check_counts(const problem *p, const int *owners, int rank,
                               const rsp_plan_summary *summary) {
    int ulysses_degree = summary->ulysses_degree;
    int64_t pairs = 0, keys = 0, budget = p->plan.key_budget;
    for (int64_t key = 0; key < p->tokens && summary->heads > 0; key++) {
        int64_t before = pairs;
        for (int64_t query = 0; query < p->tokens; query++)
            pairs += owners[query] / ulysses_degree == rank / ulysses_degree && reference_sees(p, query, key);
        keys += pairs > before && owners[key] != rank;
    }
    if (summary->pairs != pairs || summary->keys_received != keys)
        return RSP_FAIL(RSP_INVALID,
                        "rank %d has %" PRId64 " pairs and %" PRId64 " keys, not %" PRId64 " and %" PRId64,
                        rank, summary->pairs, summary->keys_received, pairs, keys);
    if (ulysses_degree == 1 && summary->strategy != RSP_STRATEGY_RELAY &&
        summary->forward.bytes_received != keys * p->shape.kv_heads * (p->shape.dim + p->shape.value_dim) *
                                               (p->shape.type == RSP_F32 ? 4 : 2))
        return RSP_FAIL(RSP_INVALID, "rank %d receives other bytes than its keys in their own type", rank);
    if (budget > 0 &&
        (summary->forward.key_buffer_bytes > budget || summary->backward.key_buffer_bytes > budget))
        return RSP_FAIL(RSP_INVALID, "rank %d breaks the budget", rank);
    return RSP_OK;
}

static int64_t node_of(const problem *p, int rank) {
    return p->plan.nodes ? p->plan.nodes[rank] : p->plan.ranks_per_node ? rank / p->plan.ranks_per_node : 0;
}

/* A key crosses once in each pass for every other node that sees it, and its gradient once. */
static rsp_status check_crossings(const problem *p, const int *owners, rsp_plan *const *plans) {
    int64_t crossings = 0, sent = 0, received = 0;
    for (int64_t key = 0; key < p->tokens; key++) {
        bool has_key[MOST_RANKS] = {0}; /* by a node's first rank */
        for (int64_t query = 0; query < p->tokens; query++) {
            int first = 0;
            while (node_of(p, first) != node_of(p, owners[query])) first++;
            if (has_key[first] || node_of(p, first) == node_of(p, owners[key]) ||
                !reference_sees(p, query, key))
                continue;
            has_key[first] = true, crossings++;
        }
    }
    for (int rank = 0; rank < p->degree; rank++) {
        sent += rsp_plan_summarize(plans[rank])->bytes_sent_between_nodes;
        received += rsp_plan_summarize(plans[rank])->bytes_received_between_nodes;
    }
    int64_t want = crossings * p->shape.kv_heads * (p->shape.dim + p->shape.value_dim) *
                   (p->shape.type == RSP_F32 ? 12 : 8);
    if (sent == want && received == want) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%" PRId64 " bytes leave nodes and %" PRId64 " enter, not %" PRId64, sent,
                    received, want);
}

static rsp_status make_plans(const problem *p, rsp_plan **plans, int *owners) {
    rsp_mask *mask = NULL;
    rsp_layout *layout = NULL;
    rsp_status status;
    RSP_TRY_OR_DONE(problem_mask(p, &mask));
    RSP_TRY_OR_DONE(problem_layout(p, mask, &layout));
    for (int rank = 0; rank < p->degree; rank++)
        RSP_TRY_OR_DONE(rsp_plan_create(mask, layout, rank, &p->shape, &p->plan, &plans[rank]));
    for (int64_t token = 0; owners && token < p->tokens; token++) owners[token] = owner_of(layout, token);
done:
    rsp_layout_destroy(layout);
    rsp_mask_destroy(mask);
    return status;
}

rsp_status problem_plans(const problem *p, rsp_plan **plans) { return make_plans(p, plans, NULL); }

rsp_status verify_problem(const problem *p) {
    rsp_plan *plans[MOST_RANKS] = {0};
    int *owners = zeros(p->tokens, sizeof *owners);
    rsp_status status;
    RSP_TRY_OR_DONE(make_plans(p, plans, owners));
    RSP_TRY_OR_DONE(rsp_plan_verify((const rsp_plan *const *)plans, p->degree));
    for (int rank = 0; rank < p->degree; rank++)
        RSP_TRY_OR_DONE(check_counts(p, owners, rank, rsp_plan_summarize(plans[rank])));
    if (rsp_plan_summarize(plans[0])->strategy == RSP_STRATEGY_RELAY)
        status = check_crossings(p, owners, plans);
done:
    for (int rank = 0; rank < p->degree; rank++) rsp_plan_destroy(plans[rank]);
    free(owners);
    return status;
}
