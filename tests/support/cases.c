#include "support/cases.h"

#include "support/unit.h"

#define EACH_LAYOUT(p) \
    for ((p).layout = RSP_LAYOUT_CONTIGUOUS; (p).layout <= RSP_LAYOUT_BALANCED; (p).layout++)

static const case_device *device;

static void fill(problem *p) {
    p->shape.type = device->type, p->lse_slack = device->lse_slack;
    problem_fill(p);
}

/* With q = 0 and v[j] = j, a token's output is the mean of the indices that it sees. */
static void fill_mean_probe(problem *p) {
    fill(p);
    for (int64_t i = 0; i < p->tokens * p->shape.heads; i++) p->q[i] = 0, p->d_out[i] = 1;
    for (int64_t token = 0; token < p->tokens; token++)
        for (int64_t head = 0; head < p->shape.kv_heads; head++)
            p->v[token * p->shape.kv_heads + head] = (double)token;
}

/* Every head of a result has `want[token]`. Only tokens from `first` on are looked at. */
static void expect(problem *p, size_t result, int64_t heads, int64_t first, const double *want) {
    double unit = result == offsetof(answer, lse) ? 2e-6 + device->lse_slack : device->unit;
    EACH_STRATEGY (*p)
        EACH_LAYOUT (*p) {
            if (device->is_sampled && (int)p->layout != (int)p->plan.strategy) continue;
            answer got;
            assert_ok(device->solve(p, &got));
            const double *values = *(double **)((char *)&got + result);
            for (int64_t i = first * heads; i < p->tokens * heads; i++)
                assert_near(values[i], want[i / heads - first], unit * (1 + fabs(want[i / heads - first])));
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
        assert_ok(device->solve(p, &got));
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
    p.has_slices = true, p.has_d_lse = device->takes_d_lse, p.slice_count = 1,
    p.slices[0] = (rsp_slice){0, 6, 0, 6, INT64_MIN, -1, 0};
    fill(&p);
    EACH_STRATEGY (p) {
        answer got;
        assert_ok(device->solve(&p, &got));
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

/* A kernel that scores its padding as 0 overflows here in backward. cuDNN has, at 64 keys past a multiple of
 * 128. */
TEST(very_low_scores_give_finite_gradients) {
    problem p = PROBLEM(1, 192, 64);
    p.mask.causal = false;
    fill_mean_probe(&p);
    for (int i = 0; i < 256; i++) p.q[i] = 1, p.k[i] = -120;
    for (; p.degree <= 4; p.degree += 3) {
        answer got;
        assert_ok(device->solve(&p, &got));
        for (int i = 0; i < 256; i++) {
            assert_true(isfinite(got.dq[i]) && isfinite(got.dk[i]));
            assert_near(got.dv[i], 1, 1e-4 + 2 * device->unit);
        }
        answer_free(&got);
    }
    problem_free(&p);
}

TEST(there_may_be_fewer_kv_heads_than_ranks) {
    const int cases[][3] = {{6, 2, 4}, {8, 1, 4}, {9, 3, 2}, {14, 2, 4}};
    for (int i = 0; i < (device->is_sampled ? 1 : RSP_COUNT(cases)); i++) {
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
    fill(&p);
    memset(p.d_out, 0, 30 * sizeof *p.d_out);
    answer got;
    assert_ok(device->solve(&p, &got));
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
    for (p.degree = 1; p.degree <= 16; p.degree *= device->is_sampled ? 16 : 2) {
        EACH_STRATEGY (p) {
            if (device->is_sampled && p.plan.strategy != RSP_STRATEGY_RING) continue;
            assert_ok(device->solve(&p, &got));
            int64_t count = p.tokens * 64;
            double errors[] = {distance(got.out, want.out, 2 * count), distance(got.dq, want.dq, 2 * count),
                               distance(got.dk, want.dk, count), distance(got.dv, want.dv, count)};
            if (p.degree == 1) memcpy(alone, errors, sizeof alone);
            for (int i = 0; i < 4; i++)
                assert_true(errors[i] > 0 && errors[i] <= device->bf16_growth * alone[i]);
            answer_free(&got);
        }
    }
    answer_free(&want), problem_free(&p);
}

TEST(a_nan_in_a_key_is_not_swallowed) {
    problem p = PROBLEM(2, 9);
    fill(&p);
    p.k[4] = NAN;
    answer got;
    assert_ok(device->solve(&p, &got));
    for (int token = 0; token < 9; token++) assert_int_equal(isnan(got.out[token]) != 0, token >= 4);
    answer_free(&got), problem_free(&p);
}

int run_cases(const case_device *chosen) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(length_need_not_divide),
        cmocka_unit_test(documents_may_be_shorter_than_the_degree_or_empty),
        cmocka_unit_test(documents_do_not_leak),
        cmocka_unit_test(a_window_is_neither_dropped_nor_off_by_one),
        cmocka_unit_test(layouts_do_not_assume_a_causal_mask),
        cmocka_unit_test(responses_share_their_prompt),
        cmocka_unit_test(a_query_that_sees_no_key_gets_zeros),
        cmocka_unit_test(extreme_scores_merge),
        cmocka_unit_test(very_low_scores_give_finite_gradients),
        cmocka_unit_test(there_may_be_fewer_kv_heads_than_ranks),
        cmocka_unit_test(the_last_row_sends_gradients_to_all_three_ranks),
        cmocka_unit_test(the_error_in_bf16_does_not_grow_with_the_degree),
        cmocka_unit_test(a_nan_in_a_key_is_not_swallowed),
    };
    device = chosen;
    return cmocka_run_group_tests_name("cases", tests, NULL, NULL);
}
