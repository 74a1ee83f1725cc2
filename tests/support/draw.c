/* Random problems. */
#include "support/numbers.h"
#include "support/problem.h"

static bool scattered(void *context, int64_t query, int64_t key) {
    return (void)context, (query * 7 + key * key) % 5 < 2;
}
static bool dilated(void *context, int64_t query, int64_t key) {
    return (void)context, key % 3 == 0 && query % 11 != 0;
}
static bool checkered(void *context, int64_t query, int64_t key) {
    return (void)context, (query / 128 + key / 100) % 2 == 0;
}

/* Disjoint by construction: bands of queries, each cut once by keys or along a diagonal. */
static void draw_slices(problem *p, uint64_t *random, int64_t tokens) {
    p->has_slices = true, p->documents = 1, p->lengths[0] = tokens;
    for (int64_t q0 = 0, q1; q0 < tokens && p->slice_count + 2 <= MOST_SLICES; q0 = q1) {
        q1 = between(random, q0 + 1, tokens);
        int64_t k0 = between(random, 0, tokens), k1 = between(random, k0, tokens),
                diagonal = between(random, k0 - q1, k1 - q0);
        rsp_slice first = {
            q0, q1, k0, k1, diagonal - between(random, 0, tokens), diagonal, between(random, -5, 5)};
        rsp_slice second = one_in(random, 2) ? (rsp_slice){q0, q1, 0, tokens, diagonal + 1, INT64_MAX, 0}
                                             : (rsp_slice){q0, q1, 0, k0, INT64_MIN, INT64_MAX, 0};
        if (!one_in(random, 4)) p->slices[p->slice_count++] = second;
        if (!one_in(random, 4)) p->slices[p->slice_count++] = first;
    }
}

static void draw_documents(problem *p, uint64_t *random, int64_t tokens) {
    p->documents = one_in(random, 3) ? 1 : between(random, 2, 12);
    p->mask.causal = !one_in(random, 4);
    p->has_prefixes = p->mask.causal && one_in(random, 4);
    p->has_parents = one_in(random, 4);
    for (int64_t i = 0, left = tokens; i < p->documents; left -= p->lengths[i++]) {
        p->lengths[i] = i + 1 == p->documents
                            ? left
                            : between(random, 0, one_in(random, 3) && left > 2 ? 2 : left * 2 / 3);
        p->prefixes[i] = between(random, 0, p->lengths[i]);
        p->parents[i] = between(random, -1, i - 1);
    }
    if (one_in(random, 3)) p->mask.window_left = between(random, 0, tokens / 2);
    if (one_in(random, 4)) p->mask.window_right = between(random, 0, tokens / 4);
    if (one_in(random, 2)) p->mask.sink_tokens = between(random, 1, 9);
    if (p->mask.causal && one_in(random, 4)) p->mask.block = between(random, 1, 70);
}

static void draw_shape(problem *p, uint64_t *random) {
    int64_t widest = one_in(random, 8) ? 256 : 40;
    p->shape.kv_heads = between(random, 1, widest > 40 ? 1 : 3);
    p->shape.heads = p->shape.kv_heads * between(random, 1, 3);
    p->shape.dim = between(random, 1, widest);
    p->shape.value_dim = one_in(random, 2) ? p->shape.dim : between(random, 1, widest);
    p->shape.type = one_in(random, 2) ? RSP_F32 : (rsp_type)between(random, RSP_BF16, RSP_F16);
    p->order = (memory_order)between(random, 0, MEMORY_ORDERS - 1);
}

static void draw_scores(problem *p, uint64_t *random) {
    if (one_in(random, 4))
        p->scores.scale = (float)((2 * uniform(random) - 0.5) / sqrt((double)p->shape.dim));
    if (one_in(random, 4)) p->scores.softcap = one_in(random, 2) ? 50 : 1.5F;
    if (one_in(random, 4)) p->scores.dropout = (float)(0.6 * uniform(random));
    p->scores.dropout_seed = *random;
    p->has_alibi = one_in(random, 4);
    p->has_bias = one_in(random, 4);
    p->has_sinks = one_in(random, 4);
    p->has_d_lse = one_in(random, 3);
}

/* Even, uneven or interleaved, on links that are slow enough for several stages. */
static void draw_nodes(problem *p, uint64_t *random) {
    static const int64_t scattered_nodes[] = {7, -2, 7, 7, 40, -2, 7, 3, 40, -2,
                                              3, 7,  7, 3, -2, 40, 7, 3, 3,  7};
    if (one_in(random, 2)) p->plan.nodes = scattered_nodes + between(random, 0, 4);
    p->plan.ranks_per_node = between(random, 1, 4);
    if (one_in(random, 2)) p->plan.bandwidth = 1e6;
    p->plan.key_budget *= 6;
}

problem problem_draw(uint64_t seed) {
    static rsp_predicate *const predicates[] = {scattered, dilated, checkered};
    uint64_t state = seed, *random = &state;
    problem p = problem_of((int)between(random, 1, 9), NULL, 0);
    p.seed = seed;
    int64_t tokens = between(random, 0, one_in(random, 5) ? 9 : one_in(random, 5) ? 450 : 150);
    (one_in(random, 6) ? draw_slices : draw_documents)(&p, random, tokens);
    if (one_in(random, 5)) p.predicate = predicates[between(random, 0, 2)];
    draw_shape(&p, random);
    draw_scores(&p, random);

    p.threads = (int)between(random, 1, 3);
    p.layout = (rsp_layout_kind)between(random, RSP_LAYOUT_AUTO, RSP_LAYOUT_CUSTOM);
    p.plan.strategy = (rsp_strategy)between(random, RSP_STRATEGY_AUTO, RSP_STRATEGY_RELAY);
    if (p.plan.strategy == RSP_STRATEGY_HYBRID) p.plan.ulysses_degree = (int)between(random, 0, p.degree);
    p.plan.ranks_per_node = between(random, 0, 4);
    p.plan.latency = one_in(random, 2) ? 0 : 1e-6;
    /* Room for 1 to 30 tokens from each of 8 peers: see "The key budget" in docs/planning.md. */
    int64_t per_token = p.shape.kv_heads * (p.shape.dim + p.shape.value_dim) * 8 * 4 * 8;
    if (one_in(random, 3))
        p.plan.key_budget = 512 + per_token * (one_in(random, 2) ? 1 : between(random, 1, 30));
    if (p.plan.strategy == RSP_STRATEGY_RELAY) draw_nodes(&p, random);
    return p;
}
