/* Exact mode: right like any other forward pass, and with the same bits however the work is cut. */
#include "support/exact.h"
#include "support/solve.h"
#include "support/unit.h"

static rsp_status solve_on_cpu(const problem *p, answer *got) { return solve(p, p->degree % 2, got); }

static const case_device CPU = {solve_on_cpu, .type = RSP_F32};

TEST(no_degree_layout_strategy_budget_or_thread_count_changes_a_bit) {
    assert_int_equal(count_changed_bits(&CPU, sweep_size(30, 1500), true), 0);
}

TEST(without_it_they_do) { assert_true(count_changed_bits(&CPU, 6, false) > 0); }

TEST(a_document_has_the_same_bits_alone_and_packed) { check_alone_and_packed(&CPU, sweep_size(16, 600)); }

/* 13,001 tokens are more tiles than one step takes. */
TEST(a_causal_documents_start_does_not_depend_on_its_length) {
    if (small_sample()) skip();
    problem p = PROBLEM(1, 13001);
    p.plan.exact = true, p.threads = 2;
    problem_fill(&p);
    answer whole, start;
    assert_ok(solve(&p, false, &whole));
    for (int64_t tokens = 700; tokens < p.tokens; tokens += 12000) {
        problem shorter = p;
        shorter.degree = 3, shorter.tokens = shorter.lengths[0] = tokens;
        assert_ok(solve(&shorter, false, &start));
        assert_true(same_bits(&p, &whole, 0, &start, tokens));
        answer_free(&start);
    }
    answer_free(&whole), problem_free(&p);
}

TEST(what_it_cannot_do_is_refused) {
    problem p = PROBLEM(3, 300, 20, 20);
    p.plan.exact = true, p.plan.key_budget = 512 + 8 * 96 * 7 - 1;
    problem_fill(&p);
    assert_error(verify_problem(&p), RSP_INVALID, "too small for exact mode, which needs 5888");
    p.plan.key_budget = 0, p.mask.parents = (int64_t[]){-1, 0, 0};
    assert_error(verify_problem(&p), RSP_UNSUPPORTED, "cannot share a prompt");
    problem_free(&p);
}

static rsp_status solve_exact_on_one_rank(rsp_group *group, void *context) {
    problem p = *(const problem *)context;
    p.plan.exact = rsp_group_rank(group) == 1;
    answer got = answer_for(&p);
    rsp_status status = solve_on(group, NULL, &p, &got);
    answer_free(&got);
    return status;
}

TEST(ranks_must_agree_on_it) {
    problem p = PROBLEM(3, 30);
    problem_fill(&p);
    assert_error(rsp_run_threads(3, solve_exact_on_one_rank, &p), RSP_MISMATCH, "differ in exact mode");
    problem_free(&p);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_degree_layout_strategy_budget_or_thread_count_changes_a_bit),
        cmocka_unit_test(without_it_they_do),
        cmocka_unit_test(a_document_has_the_same_bits_alone_and_packed),
        cmocka_unit_test(a_causal_documents_start_does_not_depend_on_its_length),
        cmocka_unit_test(what_it_cannot_do_is_refused),
        cmocka_unit_test(ranks_must_agree_on_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
