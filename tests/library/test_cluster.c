/* Plans and layouts for several nodes, and the simulator against times worked out by hand. */
#include "plan/balance.h"
#include "plan/links.h"
#include "support/solve.h"
#include "support/unit.h"

static const rsp_shape LLAMA = {32, 8, 128, 128, RSP_BF16};
enum { KEY_BYTES = 8 * 256 * 2, FORWARD_FLOPS = 32 * 4 * 128, BACKWARD_FLOPS = 32 * 10 * 128 };

typedef struct job {
    rsp_mask *mask;
    rsp_layout *layout;
    rsp_plan_options options;
    int degree;
} job;

static job job_of(problem p, rsp_layout_kind kind, rsp_strategy strategy) {
    job j = {.options = p.plan, .degree = p.degree};
    j.options.strategy = strategy;
    assert_ok(problem_mask(&p, &j.mask));
    assert_ok(
        rsp_layout_create(kind, (const rsp_mask *[]){j.mask}, 1, p.degree, &LLAMA, &j.options, &j.layout));
    return j;
}

static void job_free(job j) { rsp_layout_destroy(j.layout), rsp_mask_destroy(j.mask); }

static rsp_status add_rank(rsp_simulator *simulator, const job *j, int rank) {
    rsp_plan *plan;
    assert_ok(rsp_plan_create(j->mask, j->layout, rank, &LLAMA, &j->options, &plan));
    rsp_status status = rsp_simulator_add(simulator, plan);
    rsp_plan_destroy(plan);
    return status;
}

static rsp_simulation simulate(job j) {
    rsp_simulator *simulator;
    rsp_simulation result;
    assert_ok(rsp_simulator_create(j.degree, &j.options, &simulator));
    for (int rank = 0; rank < j.degree; rank++) assert_ok(add_rank(simulator, &j, rank));
    assert_ok(rsp_simulate(simulator, NULL, NULL, &result));
    rsp_simulator_destroy(simulator);
    job_free(j);
    return result;
}

static rsp_plan_summary summary_of(const job *j, int rank) {
    rsp_plan_summary summary;
    assert_ok(rsp_plan_count(j->mask, j->layout, rank, &LLAMA, &j->options, &summary));
    return summary;
}

static problem on_h100s(problem p) {
    p.plan.ranks_per_node = 8, p.plan.latency = 1e-5;
    p.plan.flops = 5e14, p.plan.bandwidth = 45e9, p.plan.node_bandwidth = 3e11;
    return p;
}

TEST(a_link_is_shared_equally) {
    rsp_link link = {0};
    assert_ok(rsp_link_add(&link, 0, 4, 7));
    assert_ok(rsp_link_add(&link, 1, 1, 8));
    assert_ok(rsp_link_add(&link, 2, 5, 9));
    const double ends[] = {3.5, 7.5, 10};
    for (int i = 0; i < 3; i++) {
        assert_near(rsp_link_next_end(&link), ends[i], 1e-12);
        assert_int_equal(rsp_link_pop(&link), ((int[]){8, 7, 9})[i]);
    }
    free(link.flows.items);
}

/* Each of two ranks fetches the other's 1000 keys, for longer than it attends to its own. */
TEST(a_slow_link_is_waited_for) {
    problem p = PROBLEM(2, 2000);
    p.mask.causal = false, p.plan.flops = 1e14, p.plan.bandwidth = 1e9, p.plan.latency = 1e-3;
    double keys = 1000.0 * KEY_BYTES / 1e9, forward = 1e6 * FORWARD_FLOPS / 1e14,
           backward = 1e6 * BACKWARD_FLOPS / 1e14;
    p.plan.ranks_per_node = 1;
    rsp_simulation apart = simulate(job_of(p, RSP_LAYOUT_CONTIGUOUS, RSP_STRATEGY_RING));
    assert_near(apart.seconds, keys + forward + keys + backward + 2 * keys + 3e-3, 1e-9);
    assert_near(apart.link, 4 * keys, 1e-9);
    assert_near(apart.ideal, 2 * (forward + backward), 1e-9);

    p.plan.ranks_per_node = 2, p.plan.node_bandwidth = 1e12, p.plan.latency = 0;
    rsp_simulation together = simulate(job_of(p, RSP_LAYOUT_CONTIGUOUS, RSP_STRATEGY_RING));
    assert_near(together.seconds, apart.ideal, 1e-9);
    assert_near(together.link, 0, 0);
    assert_near(together.node_link, 4 * keys / 1000, 1e-9);
}

/* Three ranks read the same keys of rank 0, whose way out they share. Kernels take no time. */
TEST(an_owner_is_charged_for_each_reader) {
    problem p = PROBLEM(4, 4000);
    p.has_slices = true, p.slice_count = 1,
    p.slices[0] = (rsp_slice){1000, 4000, 0, 1000, INT64_MIN, INT64_MAX, 0};
    p.plan.flops = 1e30, p.plan.node_bandwidth = 1e9, p.plan.latency = 0;
    assert_near(simulate(job_of(p, RSP_LAYOUT_CONTIGUOUS, RSP_STRATEGY_ALLGATHER)).seconds,
                3 * 4 * 1000.0 * KEY_BYTES / 1e9, 1e-9);
}

TEST(plans_that_do_not_belong_together_are_refused) {
    job some = job_of(PROBLEM(2, 100), RSP_LAYOUT_ZIGZAG, RSP_STRATEGY_RING);
    job other = job_of(PROBLEM(2, 200), RSP_LAYOUT_ZIGZAG, RSP_STRATEGY_RING);
    rsp_simulator *simulator;
    rsp_simulation result;
    assert_ok(rsp_simulator_create(2, NULL, &simulator));
    assert_ok(add_rank(simulator, &some, 0));
    assert_error(add_rank(simulator, &some, 0), RSP_INVALID, "one plan for each");
    assert_error(rsp_simulate(simulator, NULL, NULL, &result), RSP_INVALID, "no plan for rank 1");
    assert_ok(add_rank(simulator, &other, 1));
    assert_error(rsp_simulate(simulator, NULL, NULL, &result), RSP_INVALID, "do not match");
    rsp_simulator_destroy(simulator);
    job_free(some), job_free(other);
}

/* Ranks 1 to 15 read rank 0's keys, so the second node's come over eight links. */
TEST(one_owners_keys_cross_once_and_over_all_links) {
    problem p = on_h100s(PROBLEM(16, 16 << 13));
    p.has_slices = true, p.slice_count = 1,
    p.slices[0] = (rsp_slice){0, 16 << 13, 0, 1 << 13, INT64_MIN, INT64_MAX, 0};
    job j = job_of(p, RSP_LAYOUT_CONTIGUOUS, RSP_STRATEGY_RELAY);
    for (int rank = 0; rank < 16; rank++) {
        rsp_plan_summary s = summary_of(&j, rank);
        assert_near(s.bytes_sent_between_nodes, 2.0 * 1024 * KEY_BYTES, 64.0 * KEY_BYTES);
        assert_near(s.bytes_received_between_nodes, 2.0 * 1024 * KEY_BYTES, 64.0 * KEY_BYTES);
    }
    job_free(j);
}

/* Only the names of the ranks differ. */
TEST(the_order_of_ranks_costs_nothing) {
    problem p = on_h100s(PROBLEM(24, 90000, 300, 9000, 41000, 4000, 17, 30000, 1000, 21000));
    int64_t nodes[24];
    for (int rank = 0; rank < 24; rank++) nodes[rank] = 100 - rank % 3;
    rsp_simulation in_order = simulate(job_of(p, RSP_LAYOUT_BALANCED, RSP_STRATEGY_RELAY));
    p.plan.nodes = nodes;
    rsp_simulation dealt = simulate(job_of(p, RSP_LAYOUT_BALANCED, RSP_STRATEGY_RELAY));
    assert_near(dealt.link, in_order.link, 0.01 * in_order.link);
    assert_near(dealt.seconds, in_order.seconds, 0.03 * in_order.seconds);
    assert_true(dealt.ideal > 0.9 * dealt.seconds);
}

/* Each document has a node's share of the tokens, and under the window of the work too. */
TEST(uneven_nodes_are_cut_apart_first) {
    problem p = PROBLEM(7, 2048, 5120);
    p.mask.window_left = 15, p.plan.nodes = (int64_t[]){4, 9, 9, 9, 4, 9, 9};
    job j = job_of(p, RSP_LAYOUT_BALANCED, RSP_STRATEGY_RING);
    for (int rank = 0; rank < 7; rank++) {
        assert_int_equal(summary_of(&j, rank).tokens, 1024);
        assert_int_equal(summary_of(&j, rank).bytes_sent_between_nodes, 0);
    }
    job_free(j);
}

TEST(short_documents_stay_whole) {
    for (uint64_t seed = 0, random = 3; seed < 50; seed++) {
        int64_t lengths[400];
        for (int i = 0; i < RSP_COUNT(lengths); i++)
            lengths[i] = between(&random, 1, one_in(&random, 3) ? 40 : 900);
        int64_t long_tokens = lengths[0] = seed % 2 ? 30000 : 0;
        job j = {.options = RSP_PLAN_DEFAULTS, .degree = (int)between(&random, 3, 9)};
        j.options.strategy = RSP_STRATEGY_RING;
        assert_ok(rsp_mask_from_documents(lengths, RSP_COUNT(lengths), NULL, &j.mask));
        assert_ok(rsp_layout_create(RSP_LAYOUT_WHOLE_DOCUMENTS, (const rsp_mask *[]){j.mask}, 1, j.degree,
                                    NULL, NULL, &j.layout));
        for (int64_t i = 1, start = long_tokens; i < RSP_COUNT(lengths); start += lengths[i++])
            assert_true(
                j.layout->by_start[RSP_FIRST_ABOVE(j.layout->by_start, j.layout->run_count, end, start)]
                    .end >= start + lengths[i]);
        for (int rank = 0; rank < j.degree; rank++) {
            assert_in_range(summary_of(&j, rank).tokens, 1, rsp_mask_tokens(j.mask) / j.degree + 64);
            assert_in_range(summary_of(&j, rank).keys_received, 0, long_tokens);
        }
        job_free(j);
    }
}

TEST(counting_gives_the_summary_of_the_plan) {
    for (uint64_t seed = 0; seed < 300; seed++) {
        problem p = problem_draw(seed);
        rsp_mask *mask;
        rsp_layout *layout;
        rsp_plan *plans[9];
        assert_ok(problem_plans(&p, plans));
        assert_ok(problem_mask(&p, &mask));
        assert_ok(problem_layout(&p, mask, &layout));
        for (int rank = 0; rank < p.degree; rank++) {
            rsp_plan_summary counted;
            assert_ok(rsp_plan_count(mask, layout, rank, &p.shape, &p.plan, &counted));
            assert_memory_equal(&counted, rsp_plan_summarize(plans[rank]), sizeof counted);
            rsp_plan_destroy(plans[rank]);
        }
        rsp_layout_destroy(layout), rsp_mask_destroy(mask);
    }
}

/* Most draws have another strategy, so these are all relayed, on links that ask for many stages. */
TEST(relayed_plans_pass_the_verifier) {
    for (uint64_t seed = 0, relayed = 0; relayed < (uint64_t)sweep_size(150, 5000); seed++) {
        problem p = problem_draw(seed);
        if (p.plan.strategy != RSP_STRATEGY_RELAY) continue;
        p.degree += (int)(relayed++ % 8);
        p.plan.key_budget *= 3;
        problem_fill(&p);
        assert_ok(verify_problem(&p));
        problem_free(&p);
    }
}

TEST(a_chain_of_parents_has_two_slices_a_document) {
    enum { DOCUMENTS = 5000, LENGTH = 3, TOKENS = DOCUMENTS * LENGTH };
    static int64_t lengths[DOCUMENTS], parents[DOCUMENTS];
    for (int i = 0; i < DOCUMENTS; i++) lengths[i] = LENGTH, parents[i] = i - 1;
    rsp_mask_options options = RSP_MASK_DEFAULTS;
    options.parents = parents;
    rsp_mask *mask;
    assert_ok(rsp_mask_from_documents(lengths, DOCUMENTS, &options, &mask));
    assert_int_equal(rsp_mask_slices(mask, 0, TOKENS, NULL, 0), 2 * DOCUMENTS - 1);
    assert_int_equal(rsp_mask_pairs(mask), TOKENS * (TOKENS + 1) / 2);
    rsp_mask_destroy(mask);
}

static bool sparse_at_first(void *context, int64_t query, int64_t key) {
    return (void)context, query >= 1024 || key % 64 == 0;
}

/* The first half has a 64th of its pairs, but all of its tiles. */
TEST(a_partial_tile_weighs_as_much_as_a_full_one) {
    problem p = PROBLEM(2, 1024, 1024);
    p.mask.causal = false, p.predicate = sparse_at_first;
    job j = job_of(p, RSP_LAYOUT_BALANCED, RSP_STRATEGY_RING);
    assert_int_equal(summary_of(&j, 0).keys_received + summary_of(&j, 1).keys_received, 0);
    job_free(j);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_link_is_shared_equally),
        cmocka_unit_test(a_slow_link_is_waited_for),
        cmocka_unit_test(an_owner_is_charged_for_each_reader),
        cmocka_unit_test(plans_that_do_not_belong_together_are_refused),
        cmocka_unit_test(one_owners_keys_cross_once_and_over_all_links),
        cmocka_unit_test(the_order_of_ranks_costs_nothing),
        cmocka_unit_test(uneven_nodes_are_cut_apart_first),
        cmocka_unit_test(short_documents_stay_whole),
        cmocka_unit_test(counting_gives_the_summary_of_the_plan),
        cmocka_unit_test(relayed_plans_pass_the_verifier),
        cmocka_unit_test(a_chain_of_parents_has_two_slices_a_document),
        cmocka_unit_test(a_partial_tile_weighs_as_much_as_a_full_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
