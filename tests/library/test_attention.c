/* The table of cases on the CPU, and what only its kernels promise. */
#include "support/cases.h"
#include "support/solve.h"
#include "support/unit.h"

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

TEST(every_head_size_is_right) {
    for (int64_t dim = 256; dim >= 1; dim -= full_sweep() ? 1 : 17) {
        problem p = PROBLEM(3, 70, 31);
        p.shape = (rsp_shape){2, 1, dim, dim, RSP_F32};
        problem_fill(&p);
        answer want = reference_answer(&p), got;
        EACH_STRATEGY (p) {
            assert_ok(solve(&p, true, &got));
            assert_true(answers_agree(&p, &got, &want, usual_tolerance(RSP_F32)));
            answer_free(&got);
        }
        answer_free(&want);
        problem_free(&p);
    }
}

static rsp_status solve_checking(const problem *p, answer *got) { return solve(p, true, got); }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dropout_has_one_mask_at_every_degree_and_another_for_another_seed),
        cmocka_unit_test(bits_depend_on_neither_the_run_nor_the_threads_nor_the_transport),
        cmocka_unit_test(every_head_size_is_right),
    };
    const case_device cpu = {solve_checking,      RSP_F32,
                             .unit = 2e-6,        .bf16_growth = 1.2,
                             .takes_d_lse = true, .is_sampled = small_sample()};
    return run_cases(&cpu) + cmocka_run_group_tests(tests, NULL, NULL);
}
