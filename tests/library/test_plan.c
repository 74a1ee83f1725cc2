/* Masks, layouts and plans, without running any. */
#include "plan/steps.h"
#include "support/solve.h"
#include "support/unit.h"
#include "support/verify.h"

static const rsp_shape LLAMA = {32, 8, 128, 128, RSP_BF16};

static rsp_mask *mask_of(problem p) {
    rsp_mask *mask;
    assert_ok(problem_mask(&p, &mask));
    return mask;
}

static rsp_layout *layout_of(rsp_layout_kind kind, const rsp_mask *mask, int degree) {
    rsp_layout *layout;
    assert_ok(rsp_layout_create(kind, &mask, 1, degree, &LLAMA, NULL, &layout));
    return layout;
}

static rsp_plan_summary summary_of(const rsp_mask *mask, const rsp_layout *layout, int rank,
                                   rsp_strategy strategy, int64_t budget) {
    rsp_plan_options options = RSP_PLAN_DEFAULTS;
    options.strategy = strategy, options.key_budget = budget;
    rsp_plan *plan;
    assert_ok(rsp_plan_create(mask, layout, rank, &LLAMA, &options, &plan));
    rsp_plan_summary summary = *rsp_plan_summarize(plan);
    rsp_plan_destroy(plan);
    return summary;
}

static void expect_pairs(problem p, rsp_layout_kind kind, int64_t first, int64_t second) {
    rsp_mask *mask = mask_of(p);
    rsp_layout *layout = layout_of(kind, mask, 2);
    assert_int_equal(summary_of(mask, layout, 0, RSP_STRATEGY_RING, 0).pairs, first);
    assert_int_equal(summary_of(mask, layout, 1, RSP_STRATEGY_RING, 0).pairs, second);
    rsp_layout_destroy(layout), rsp_mask_destroy(mask);
}

TEST(work_is_balanced_token_by_token) {
    expect_pairs(PROBLEM(2, 4, 12), RSP_LAYOUT_CONTIGUOUS, 20, 68);
    expect_pairs(PROBLEM(2, 4, 12), RSP_LAYOUT_ZIGZAG_DOCUMENTS, 44, 44);
    expect_pairs(PROBLEM(2, 4, 12), RSP_LAYOUT_BALANCED, 44, 44);
}

TEST(counts_do_not_wrap) {
    expect_pairs(PROBLEM(2, 65536), RSP_LAYOUT_ZIGZAG, 2147516416 / 2, 2147516416 / 2);
    int64_t half = ((int64_t)1 << 60) + ((int64_t)1 << 29);
    expect_pairs(PROBLEM(2, (int64_t)1 << 31), RSP_LAYOUT_ZIGZAG, half, half);
}

TEST(positions_restart_in_documents_and_go_on_from_a_prompt) {
    int64_t whole[8], own[4];
    rsp_mask *mask = mask_of(PROBLEM(2, 4, 4));
    rsp_layout *layout = layout_of(RSP_LAYOUT_ZIGZAG_DOCUMENTS, mask, 2);
    rsp_mask_positions(mask, whole);
    assert_ok(rsp_shard(layout, 0, whole, sizeof *whole, own));
    assert_memory_equal(own, ((int64_t[]){0, 3, 0, 3}), sizeof own);
    assert_ok(rsp_shard(layout, 0, (int64_t[]){0, 1, 2, 3, 4, 5, 6, 7}, sizeof *whole, own));
    assert_memory_equal(own, ((int64_t[]){0, 3, 4, 7}), sizeof own);
    rsp_layout_destroy(layout), rsp_mask_destroy(mask);

    problem shared = PROBLEM(1, 3, 2, 2);
    shared.mask.parents = (int64_t[]){-1, 0, 0};
    mask = mask_of(shared);
    rsp_mask_positions(mask, whole);
    assert_memory_equal(whole, ((int64_t[]){0, 1, 2, 3, 4, 3, 4}), 7 * sizeof *whole);
    rsp_mask_destroy(mask);
}

TEST(built_in_layouts_share_the_tokens_evenly) {
    for (uint64_t seed = 0, random = 5; seed < 200; seed++) {
        problem p = problem_of((int)between(&random, 1, 70), NULL, 0);
        p.documents = between(&random, 1, MOST_DOCUMENTS);
        for (int64_t i = 0; i < p.documents; i++)
            p.lengths[i] = between(&random, 0, one_in(&random, 9) ? 20000 : 5);
        rsp_mask *mask = mask_of(p);
        for (rsp_layout_kind kind = RSP_LAYOUT_CONTIGUOUS; kind <= RSP_LAYOUT_BALANCED; kind++) {
            rsp_layout *layout = layout_of(kind, mask, p.degree);
            for (int rank = 0; rank < p.degree; rank++)
                assert_near(rsp_layout_tokens(layout, rank), (double)rsp_mask_tokens(mask) / p.degree,
                            kind == RSP_LAYOUT_BALANCED ? 8 : 1);
            rsp_layout_destroy(layout);
        }
        rsp_mask_destroy(mask);
    }
}

/* Three windowed layers and a causal one: a layout for either mask alone would not do. */
TEST(one_layout_weighs_all_of_a_models_masks) {
    problem p = PROBLEM(5, 30000, 700, 9000, 12);
    rsp_mask *causal = mask_of(p);
    p.mask.window_left = 4095;
    rsp_mask *window = mask_of(p);
    double mean = (double)(3 * rsp_mask_pairs(window) + rsp_mask_pairs(causal)) / 5;
    for (int64_t masks = 3; masks <= 4; masks++) {
        rsp_layout *layout;
        assert_ok(rsp_layout_create(RSP_LAYOUT_BALANCED, (const rsp_mask *[]){window, window, window, causal},
                                    masks, 5, NULL, NULL, &layout));
        int64_t busiest = 0;
        for (int rank = 0; rank < 5; rank++)
            busiest = rsp_max(busiest, 3 * summary_of(window, layout, rank, RSP_STRATEGY_RING, 0).pairs +
                                           summary_of(causal, layout, rank, RSP_STRATEGY_RING, 0).pairs);
        assert_int_equal((double)busiest <= 1.021 * mean, masks == 4);
        rsp_layout_destroy(layout);
    }
    rsp_mask_destroy(causal), rsp_mask_destroy(window);
}

TEST(a_budget_is_kept_and_costs_no_more_bytes) {
    rsp_mask *mask = mask_of(PROBLEM(8, 65536));
    rsp_layout *layout = layout_of(RSP_LAYOUT_ZIGZAG, mask, 8);
    for (rsp_strategy strategy = RSP_STRATEGY_RING; strategy <= RSP_STRATEGY_HYBRID; strategy++) {
        rsp_plan_summary unlimited = summary_of(mask, layout, 3, strategy, 0),
                         limited = summary_of(mask, layout, 3, strategy, 8 << 20);
        assert_true(unlimited.backward.key_buffer_bytes > 64 << 20);
        assert_in_range(limited.forward.key_buffer_bytes, 4 << 20, 8 << 20);
        assert_in_range(limited.backward.key_buffer_bytes, 4 << 20, 8 << 20);
        assert_int_equal(limited.backward.bytes_sent, unlimited.backward.bytes_sent);
    }
    rsp_layout_destroy(layout), rsp_mask_destroy(mask);
}

/* Between the start of a stage's receive and the wait for it, the rank attends. */
TEST(every_transfer_of_a_ring_overlaps_computation) {
    problem p = PROBLEM(5, 1000);
    rsp_plan *plans[5];
    assert_ok(problem_plans(&p, plans));
    for (int i = 0; i < 10; i++) {
        const rsp_pass *pass = i % 2 ? &plans[i / 2]->backward : &plans[i / 2]->forward;
        int64_t started = 0, covered = 0;
        for (const rsp_step *step = pass->steps.items; step < pass->steps.items + pass->steps.count; step++) {
            if (step->kind == RSP_SEND || step->kind == RSP_RECEIVE) started++;
            if (step->kind == RSP_ATTEND) covered = started;
            if (step->kind == RSP_WAIT) assert_true(step->items.end <= covered);
        }
        assert_int_equal(started, i % 2 ? 16 : 8);
    }
    for (int rank = 0; rank < 5; rank++) rsp_plan_destroy(plans[rank]);
}

TEST(auto_follows_the_mask_and_the_links) {
    problem p = PROBLEM(32, 1 << 19);
    rsp_mask *causal = mask_of(p);
    p.mask.window_left = 1023;
    rsp_mask *window = mask_of(p);
    rsp_layout *zigzag = layout_of(RSP_LAYOUT_AUTO, causal, 32),
               *contiguous = layout_of(RSP_LAYOUT_AUTO, window, 32);
    assert_int_equal(rsp_layout_kind_of(zigzag), RSP_LAYOUT_ZIGZAG);
    assert_int_equal(summary_of(causal, zigzag, 0, RSP_STRATEGY_AUTO, 0).strategy, RSP_STRATEGY_RING);
    assert_true(summary_of(window, contiguous, 9, RSP_STRATEGY_AUTO, 0).keys_received <= 2046);

    rsp_plan_options fast = RSP_PLAN_DEFAULTS, slow;
    fast.flops = 4e14, fast.bandwidth = 2e9, fast.node_bandwidth = 4e11;
    slow = fast, slow.ranks_per_node = 8;
    double on_one_node, on_four;
    assert_ok(rsp_predict(causal, zigzag, &LLAMA, &fast, &on_one_node));
    assert_ok(rsp_predict(causal, zigzag, &LLAMA, &slow, &on_four));
    assert_int_equal(fast.strategy, RSP_STRATEGY_RING);
    assert_near(on_one_node, (double)rsp_mask_pairs(causal) * 32 * 14 * 128 / 32 / 4e14, 1e-4);
    assert_int_equal(slow.strategy, RSP_STRATEGY_RELAY);
    rsp_layout_destroy(zigzag), rsp_layout_destroy(contiguous), rsp_mask_destroy(causal),
        rsp_mask_destroy(window);
}

TEST(auto_gathers_uneven_documents_in_chunks_of_bounded_memory) {
    rsp_mask *mask = mask_of(PROBLEM(64, 200000, 300, 9000, 70000, 4000, 150000, 17, 30000, 1000, 60000));
    rsp_layout *layout = layout_of(RSP_LAYOUT_BALANCED, mask, 64);
    int64_t shard_bytes = rsp_layout_tokens(layout, 0) * 8 * 256 * 2, most_keys = 0;
    for (int rank = 0; rank < 64; rank++) {
        rsp_plan_summary summary = summary_of(mask, layout, rank, RSP_STRATEGY_AUTO, 0);
        assert_int_equal(summary.strategy, RSP_STRATEGY_ALLGATHER);
        assert_true(summary.backward.key_buffer_bytes <= (shard_bytes + 2 * shard_bytes) * 4 * 16);
        most_keys = rsp_max(most_keys, summary.keys_received);
    }
    assert_true(most_keys > 16 * rsp_layout_tokens(layout, 0));
    rsp_layout_destroy(layout), rsp_mask_destroy(mask);
}

static bool counting(void *context, int64_t query, int64_t key) {
    return ++*(int64_t *)context, key >= 128 && (query < 256 || key != 130);
}

TEST(a_predicate_is_asked_once_and_only_partial_tiles_keep_bits) {
    rsp_mask *base = mask_of(PROBLEM(1, 320)), *mask;
    int64_t calls = 0;
    assert_ok(rsp_mask_filter(base, counting, &calls, &mask));
    assert_int_equal(calls, 320 * 321 / 2);
    assert_int_equal(rsp_mask_pairs(mask), 192 * 193 / 2 - 64);
    assert_int_equal(mask->words.count, 64);
    rsp_mask_destroy(base), rsp_mask_destroy(mask);
}

static rsp_step *nth(rsp_pass *pass, rsp_step_kind kind, int n) {
    rsp_step *step = pass->steps.items;
    while (step->kind != kind || n-- > 0) step++;
    return step;
}

TEST(the_verifier_finds_what_is_planted) {
    const char *const phrases[] = {"of the mask's", "leaves the mask", "overlap",           "while transfer",
                                   "another shape", "waits for ever",  "outside its buffer"};
    for (int fault = 0; fault < RSP_COUNT(phrases); fault++) {
        problem p = PROBLEM(4, 50, 31);
        rsp_plan *plans[4];
        assert_ok(problem_plans(&p, plans));
        assert_ok(rsp_plan_verify((const rsp_plan *const *)plans, 4));
        rsp_pass *pass = &plans[1]->backward;
        rsp_step *wait = nth(pass, RSP_WAIT, 0), *send = nth(pass, RSP_SEND, 0);
        switch (fault) {
        case 0: nth(pass, RSP_ATTEND, 0)->items.end--; break;
        case 1: pass->blocks.items[0].slice.hi++; break;
        case 2: nth(pass, RSP_ATTEND, 1)->items.start--; break;
        case 3: wait->items.end = wait->items.start; break;
        case 4: pass->views.items[send->views.start].tokens--; break;
        case 5: send->peer = 1; break;
        default: pass->buffer_bytes[RSP_KEYS_IN + 1] = 0;
        }
        rsp_status status = rsp_plan_verify((const rsp_plan *const *)plans, 4);
        assert_error(status, RSP_INVALID,
                     fault == 5 && strstr(rsp_last_error(), phrases[4]) ? phrases[4] : phrases[fault]);
        for (int rank = 0; rank < 4; rank++) rsp_plan_destroy(plans[rank]);
    }
}

/* Both ranks receive in one exchange and send in the next. MPI would not mind, but NCCL would hang. */
TEST(the_verifier_finds_exchanges_that_wait_for_each_other) {
    problem p = PROBLEM(2, 50);
    rsp_plan *plans[2];
    assert_ok(problem_plans(&p, plans));
    for (int rank = 0; rank < 2; rank++) {
        rsp_pass *pass = &plans[rank]->forward;
        nth(pass, RSP_LAUNCH, 0)->items.start = 1;
        *nth(pass, RSP_PACK, 0) = (rsp_step){.kind = RSP_LAUNCH, .items = {0, 1}};
    }
    assert_error(rsp_plan_verify((const rsp_plan *const *)plans, 2), RSP_INVALID, "waits for ever");
    rsp_plan_destroy(plans[0]), rsp_plan_destroy(plans[1]);
}

TEST(bad_masks_are_refused) {
    rsp_mask *mask;
    rsp_mask_options options = RSP_MASK_DEFAULTS;
    const int64_t lengths[] = {3, 4};
    assert_error(rsp_mask_from_documents((int64_t[]){3, -1}, 2, NULL, &mask), RSP_INVALID,
                 "document 1 has length -1");
    assert_null(mask);
    assert_error(rsp_mask_from_documents((int64_t[]){3, INT64_MAX}, 2, NULL, &mask), RSP_INVALID,
                 "more than");
    assert_error(rsp_mask_from_documents(lengths, 2, &(rsp_mask_options){0}, &mask), RSP_INVALID,
                 "RSP_MASK_DEFAULTS");
    options.prefixes = (int64_t[]){0, 5};
    assert_error(rsp_mask_from_documents(lengths, 2, &options, &mask), RSP_INVALID, "prefix of 5");
    options.prefixes = NULL, options.parents = (int64_t[]){1, -1};
    assert_error(rsp_mask_from_documents(lengths, 2, &options, &mask), RSP_INVALID, "not an earlier one");
    options.window_left = -2;
    assert_error(rsp_mask_from_documents(lengths, 2, &options, &mask), RSP_INVALID, "window (-2, -1)");
    rsp_slice slices[] = {{0, 8, 0, 8, INT64_MIN, 0, 0}, {4, 8, 6, 9, 0, INT64_MAX, 0}};
    assert_error(rsp_mask_from_slices(8, slices, 2, &mask), RSP_INVALID, "slice 1");
    assert_error(rsp_mask_from_slices(9, slices, 2, &mask), RSP_INVALID,
                 "overlap: two hold query 6 with key 6");
}

TEST(bad_layouts_and_plans_are_refused) {
    rsp_mask *mask = mask_of(PROBLEM(2, 8)), *longer = mask_of(PROBLEM(2, 9));
    rsp_layout *layout;
    rsp_plan *plan;
    assert_error(rsp_layout_from_runs(8, 2, (rsp_run[]){{0, 5, 0}, {4, 8, 1}}, 2, &layout), RSP_INVALID,
                 "two runs hold token 4");
    assert_error(rsp_layout_from_runs(8, 2, (rsp_run[]){{0, 3, 0}, {4, 8, 1}}, 2, &layout), RSP_INVALID,
                 "no run holds token 3");
    assert_error(rsp_layout_from_runs(8, 2, (rsp_run[]){{0, 8, 2}}, 1, &layout), RSP_INVALID, "on rank 2");
    assert_error(
        rsp_layout_create(RSP_LAYOUT_BALANCED, (const rsp_mask *[]){mask, longer}, 2, 2, NULL, NULL, &layout),
        RSP_INVALID, "9 tokens");
    layout = layout_of(RSP_LAYOUT_ZIGZAG, mask, 2);
    assert_error(rsp_plan_create(longer, layout, 0, &LLAMA, NULL, &plan), RSP_INVALID, "9 tokens");
    assert_error(rsp_plan_create(mask, layout, 2, &LLAMA, NULL, &plan), RSP_INVALID, "no rank 2");
    assert_error(rsp_plan_create(mask, layout, 0, &(rsp_shape){6, 4, 8, 8, RSP_F32}, NULL, &plan),
                 RSP_INVALID, "6 heads over 4");
    assert_error(rsp_plan_create(mask, layout, 0, &(rsp_shape){1, 1, 257, 8, RSP_F32}, NULL, &plan),
                 RSP_INVALID, "257");
    rsp_plan_options options = RSP_PLAN_DEFAULTS;
    options.key_budget = 1000;
    assert_error(rsp_plan_create(mask, layout, 0, &LLAMA, &options, &plan), RSP_INVALID,
                 "1000 bytes is too small");
    options.strategy = RSP_STRATEGY_RING, options.ulysses_degree = 2;
    assert_error(rsp_plan_create(mask, layout, 0, &LLAMA, &options, &plan), RSP_INVALID, "needs the hybrid");
    rsp_layout_destroy(layout), rsp_mask_destroy(mask), rsp_mask_destroy(longer);
}

static int64_t largest_shard(rsp_plan *const *plans, int degree) {
    int64_t tokens = 0;
    for (int rank = 0; rank < degree; rank++)
        tokens = rsp_max(tokens, rsp_plan_summarize(plans[rank])->tokens);
    return tokens;
}

/* The layout is fixed first, since `auto` may choose another under the budget. */
TEST(no_plan_needs_more_than_the_bound) {
    for (uint64_t seed = 0, random = 1; seed < (uint64_t)sweep_size(2000, 20000); seed++) {
        problem p = problem_draw(seed);
        for (int64_t i = 0; i < p.documents; i++)
            p.lengths[i] *= p.has_slices || p.predicate ? 1 : between(&random, 1, 40);
        p.layout = p.layout == RSP_LAYOUT_AUTO ? RSP_LAYOUT_BALANCED : p.layout;
        p.plan.exact = seed % 3 == 0, p.has_parents &= !p.plan.exact, p.plan.key_budget = 0;
        rsp_plan *plans[9];
        assert_ok(problem_plans(&p, plans));
        int64_t tokens = largest_shard(plans, p.degree), bytes;
        for (int rank = 0; rank < p.degree; rank++) rsp_plan_destroy(plans[rank]);
        assert_ok(rsp_workspace_bound(&p.shape, p.degree, tokens, &p.plan, &bytes));
        p.plan.key_budget = p.plan.key_budget * between(&random, 1 + p.plan.exact, 9) / 2;
        assert_ok(rsp_workspace_bound(&p.shape, p.degree, tokens, &p.plan, &bytes));
        assert_ok(problem_plans(&p, plans));
        for (int rank = 0; rank < p.degree; rank++) {
            const rsp_plan_summary *s = rsp_plan_summarize(plans[rank]);
            assert_in_range(rsp_max(s->forward.buffer_bytes, s->backward.buffer_bytes), 0, bytes);
            rsp_plan_destroy(plans[rank]);
        }
    }
}

TEST(a_masks_slices_are_cut_to_the_queries) {
    rsp_mask *mask;
    rsp_slice slices[2] = {{0}, {.q0 = -1}};
    assert_ok(rsp_mask_from_documents((int64_t[]){5, 3, 7}, 3, NULL, &mask));
    assert_int_equal(rsp_mask_slices(mask, 0, INT64_MAX, NULL, 0), 3);
    assert_int_equal(rsp_mask_slices(mask, 6, 9, slices, 1), 2);
    assert_memory_equal(slices, ((int64_t[]){6, 8, 5, 8, -2, 0}), 6 * sizeof(int64_t));
    assert_int_equal(slices[1].q0, -1);
    rsp_mask_destroy(mask);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(work_is_balanced_token_by_token),
        cmocka_unit_test(counts_do_not_wrap),
        cmocka_unit_test(positions_restart_in_documents_and_go_on_from_a_prompt),
        cmocka_unit_test(built_in_layouts_share_the_tokens_evenly),
        cmocka_unit_test(one_layout_weighs_all_of_a_models_masks),
        cmocka_unit_test(a_budget_is_kept_and_costs_no_more_bytes),
        cmocka_unit_test(every_transfer_of_a_ring_overlaps_computation),
        cmocka_unit_test(auto_follows_the_mask_and_the_links),
        cmocka_unit_test(auto_gathers_uneven_documents_in_chunks_of_bounded_memory),
        cmocka_unit_test(a_predicate_is_asked_once_and_only_partial_tiles_keep_bits),
        cmocka_unit_test(the_verifier_finds_what_is_planted),
        cmocka_unit_test(the_verifier_finds_exchanges_that_wait_for_each_other),
        cmocka_unit_test(bad_masks_are_refused),
        cmocka_unit_test(bad_layouts_and_plans_are_refused),
        cmocka_unit_test(no_plan_needs_more_than_the_bound),
        cmocka_unit_test(a_masks_slices_are_cut_to_the_queries),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
