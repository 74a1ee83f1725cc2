/* Faults that users of other systems have met, as small cases with known answers, under every strategy. */
#include "support/solve.h"
#include "support/unit.h"

#define EACH_STRATEGY(p) \
    for ((p).plan.strategy = RSP_STRATEGY_RING; (p).plan.strategy <= RSP_STRATEGY_HYBRID; (p).plan.strategy++)
#define EACH_LAYOUT(p) \
    for ((p).layout = RSP_LAYOUT_CONTIGUOUS; (p).layout <= RSP_LAYOUT_BALANCED; (p).layout++)

/* With q = 0 and v[j] = j, a token's output is the mean of the indices that it sees. */
static void fill_mean_probe(problem *p) {
    problem_fill(p);
    for (int64_t i = 0; i < p->tokens * p->shape.heads; i++) p->q[i] = 0, p->d_out[i] = 1;
    for (int64_t token = 0; token < p->tokens; token++)
        for (int64_t head = 0; head < p->shape.kv_heads; head++)
            p->v[token * p->shape.kv_heads + head] = (double)token;
}

/* Every head of a result has `want[token]`. Only tokens from `first` on are looked at. */
static void expect(problem *p, size_t result, int64_t heads, int64_t first, const double *want) {
    EACH_STRATEGY (*p)
        EACH_LAYOUT (*p) {
            answer got;
            assert_ok(solve(p, true, &got));
            const double *values = *(double **)((char *)&got + result);
            for (int64_t i = first * heads; i < p->tokens * heads; i++)
                assert_near(values[i], want[i / heads - first], 2e-6 * (1 + fabs(want[i / heads - first])));
            answer_free(&got);
        }
}

static void expect_means(problem p, const double *want) {
    fill_mean_probe(&p);
    expect(&p, offsetof(answer, out), 1, 0, want);
    problem_free(&p);
}

static void expect_reference(problem *p) {
    answer want = reference_answer(p), got;
    EACH_STRATEGY (*p) {
        assert_ok(solve(p, true, &got));
        assert_true(answers_agree(p, &got, &want, usual_tolerance(p->shape.type)));
        answer_free(&got);
    }
    answer_free(&want);
}

TEST(length_need_not_divide) {
    const double want[] = {0, .5, 1, 1.5, 2, 2.5, 3};
    for (int degree = 2; degree <= 4; degree++) expect_means(PROBLEM(degree, 7), want);
    expect_means(PROBLEM(4, 3), want);
}

TEST(documents_may_be_shorter_than_the_degree_or_empty) {
    const double want[] = {0, 1, 1.5, 3, 4, 4.5, 5, 5.5, 6, 9, 9.5, 10};
    for (int degree = 4; degree <= 8; degree += 4) {
        expect_means(PROBLEM(degree, 1, 2, 1, 5, 3), want);
        expect_means(PROBLEM(degree, 0, 1, 2, 0, 1, 5, 3, 0), want);
    }
}

TEST(documents_do_not_leak) { expect_means(PROBLEM(2, 3, 5), (double[]){0, .5, 1, 3, 3.5, 4, 4.5, 5}); }

TEST(a_window_is_neither_dropped_nor_off_by_one) {
    problem p = PROBLEM(4, 8);
    p.mask.window_left = 2;
    expect_means(p, (double[]){0, .5, 1, 2, 3, 4, 5, 6});
}

TEST(layouts_do_not_assume_a_causal_mask) {
    problem p = PROBLEM(2, 8);
    p.mask.causal = false;
    fill_mean_probe(&p);
    expect(&p, offsetof(answer, out), 1, 0, (double[]){3.5, 3.5, 3.5, 3.5, 3.5, 3.5, 3.5, 3.5});
    expect(&p, offsetof(answer, dv), 1, 0, (double[]){1, 1, 1, 1, 1, 1, 1, 1});
    problem_free(&p);
}

TEST(responses_share_their_prompt) {
    problem p = PROBLEM(3, 3, 2, 2);
    p.has_parents = true, p.parents[0] = -1;
    expect_means(p, (double[]){0, .5, 1, 1.5, 2, 2, 2.8});
}

TEST(a_query_that_sees_no_key_gets_zeros) {
    problem p = PROBLEM(3, 7);
    p.has_slices = p.has_d_lse = true, p.slice_count = 1,
    p.slices[0] = (rsp_slice){0, 6, 0, 6, INT64_MIN, -1, 0};
    problem_fill(&p);
    EACH_STRATEGY (p) {
        answer got;
        assert_ok(solve(&p, true, &got));
        for (int token = 0; token < 7; token += 6)
            assert_true(got.out[token] == 0 && got.lse[token] == -INFINITY && got.dq[token] == 0);
        assert_true(got.dk[6] == 0 && got.dv[6] == 0);
        answer_free(&got);
    }
    expect_reference(&p);
    problem_free(&p);
}

TEST(extreme_scores_merge) {
    problem p = PROBLEM(2, 4);
    fill_mean_probe(&p);
    for (int i = 0; i < 4; i++) p.q[i] = 1, p.k[i] = i < 2 ? 0 : 200;
    expect(&p, offsetof(answer, out), 1, 3, (double[]){2.5});
    expect(&p, offsetof(answer, lse), 1, 3, (double[]){200.6931});
    for (int i = 0; i < 4; i++) p.k[i] = -1e5;
    expect(&p, offsetof(answer, out), 1, 0, (double[]){0, .5, 1, 1.5});
    problem_free(&p);
}

TEST(there_may_be_fewer_kv_heads_than_ranks) {
    const int cases[][3] = {{6, 2, 4}, {8, 1, 4}, {9, 3, 2}, {14, 2, 4}};
    for (int i = 0; i < RSP_COUNT(cases); i++) {
        problem p = PROBLEM(cases[i][2], 4);
        p.shape.heads = cases[i][0], p.shape.kv_heads = cases[i][1];
        fill_mean_probe(&p);
        double scale = (double)cases[i][0] / cases[i][1] / 3;
        expect(&p, offsetof(answer, dv), p.shape.kv_heads, 0,
               (double[]){6.25 * scale, 3.25 * scale, 1.75 * scale, 0.75 * scale});
        problem_free(&p);
    }
}

TEST(the_last_row_sends_gradients_to_all_three_ranks) {
    problem p = PROBLEM(3, 31);
    p.shape.dim = 5, p.layout = RSP_LAYOUT_CONTIGUOUS;
    problem_fill(&p);
    memset(p.d_out, 0, 30 * sizeof *p.d_out);
    answer got;
    assert_ok(solve(&p, false, &got));
    for (int64_t token = 0; token < 31; token++) assert_true(got.dk[token * 5] != 0);
    answer_free(&got);
    expect_reference(&p);
    problem_free(&p);
}

static double distance(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += (a[i] - b[i]) * (a[i] - b[i]);
    return sqrt(sum);
}

TEST(the_error_in_bf16_does_not_grow_with_the_degree) {
    problem p = PROBLEM(1, 512);
    p.shape = (rsp_shape){2, 1, 64, 64, RSP_BF16};
    problem_fill(&p);
    answer want = reference_answer(&p), got;
    double alone[4] = {0};
    for (p.degree = 1; p.degree <= 16; p.degree *= 2) {
        EACH_STRATEGY (p) {
            assert_ok(solve(&p, false, &got));
            int64_t count = p.tokens * 64;
            double errors[] = {distance(got.out, want.out, 2 * count), distance(got.dq, want.dq, 2 * count),
                               distance(got.dk, want.dk, count), distance(got.dv, want.dv, count)};
            if (p.degree == 1) memcpy(alone, errors, sizeof alone);
            for (int i = 0; i < 4; i++) assert_true(errors[i] > 0 && errors[i] <= 1.2 * alone[i]);
            answer_free(&got);
        }
    }
    answer_free(&want), problem_free(&p);
}

/* With v and d_out the identity, the output is the forward pass's mask and dV the backward pass's,
 * transposed. */
TEST(dropout_has_one_mask_at_every_degree_and_another_for_another_seed) {
    enum { N = 96, PAIRS = N * N };
    problem p = PROBLEM(1, N);
    p.mask.causal = false, p.shape.value_dim = N, p.scores.dropout = 0.5F;
    problem_fill(&p);
    for (int i = 0; i < PAIRS; i++) p.v[i] = p.d_out[i] = i / N == i % N, p.q[i / N] = 0;
    answer first, got;
    assert_ok(solve(&p, false, &first));
    for (p.degree = 1; p.degree <= 5; p.degree++) {
        EACH_STRATEGY (p) {
            assert_ok(solve(&p, false, &got));
            for (int i = 0; i < PAIRS; i++) {
                assert_near(got.out[i], first.out[i] != 0 ? 2.0 / N : 0, 1e-7);
                assert_near(got.dv[i % N * N + i / N], got.out[i], 1e-7);
            }
            answer_free(&got);
        }
    }
    p.plan.strategy = RSP_STRATEGY_RING, p.scores.dropout_seed++;
    assert_ok(solve(&p, false, &got));
    double kept = 0, as_other_seed = 0, as_next_key = 0, as_next_query = 0;
    for (int i = 0; i < PAIRS; i++) {
        bool is_kept = first.out[i] != 0;
        kept += is_kept, as_other_seed += is_kept == (got.out[i] != 0);
        as_next_key += is_kept == (first.out[(i + 1) % PAIRS] != 0),
            as_next_query += is_kept == (first.out[(i + N) % PAIRS] != 0);
    }
    const double shares[] = {kept, as_other_seed, as_next_key, as_next_query};
    for (int i = 0; i < 4; i++) assert_near(shares[i] / PAIRS, 0.5, 0.02);
    answer_free(&first), answer_free(&got), problem_free(&p);
}

TEST(bits_depend_on_neither_the_run_nor_the_threads_nor_the_transport) {
    problem p = PROBLEM(3, 700, 1, 333);
    p.shape = (rsp_shape){4, 1, 24, 24, RSP_F32};
    problem_fill(&p);
    size_t bytes = (size_t)p.tokens * 24 * sizeof(double);
    answer first, got;
    assert_ok(solve(&p, false, &first));
    for (p.threads = 1; p.threads <= 5; p.threads++) {
        assert_ok(solve(&p, p.threads % 2, &got));
        assert_memory_equal(got.out, first.out, 4 * bytes);
        assert_memory_equal(got.dq, first.dq, 4 * bytes);
        assert_memory_equal(got.dk, first.dk, bytes);
        assert_memory_equal(got.dv, first.dv, bytes);
        answer_free(&got);
    }
    answer_free(&first), problem_free(&p);
}

TEST(a_nan_in_a_key_is_not_swallowed) {
    problem p = PROBLEM(2, 9);
    problem_fill(&p);
    p.k[4] = NAN;
    answer got;
    assert_ok(solve(&p, false, &got));
    for (int token = 0; token < 9; token++) assert_int_equal(isnan(got.out[token]) != 0, token >= 4);
    answer_free(&got), problem_free(&p);
}

TEST(every_head_size_is_right) {
    for (int64_t dim = 256; dim >= 1; dim -= full_sweep() ? 1 : 17) {
        problem p = PROBLEM(3, 70, 31);
        p.shape = (rsp_shape){2, 1, dim, dim, RSP_F32};
        problem_fill(&p);
        expect_reference(&p);
        problem_free(&p);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(length_need_not_divide),
        cmocka_unit_test(documents_may_be_shorter_than_the_degree_or_empty),
        cmocka_unit_test(documents_do_not_leak),
        cmocka_unit_test(a_window_is_neither_dropped_nor_off_by_one),
        cmocka_unit_test(layouts_do_not_assume_a_causal_mask),
        cmocka_unit_test(responses_share_their_prompt),
        cmocka_unit_test(a_query_that_sees_no_key_gets_zeros),
        cmocka_unit_test(extreme_scores_merge),
        cmocka_unit_test(there_may_be_fewer_kv_heads_than_ranks),
        cmocka_unit_test(the_last_row_sends_gradients_to_all_three_ranks),
        cmocka_unit_test(the_error_in_bf16_does_not_grow_with_the_degree),
        cmocka_unit_test(dropout_has_one_mask_at_every_degree_and_another_for_another_seed),
        cmocka_unit_test(bits_depend_on_neither_the_run_nor_the_threads_nor_the_transport),
        cmocka_unit_test(a_nan_in_a_key_is_not_swallowed),
        cmocka_unit_test(every_head_size_is_right),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
