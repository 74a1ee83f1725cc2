/* Exact mode: right like any other forward pass, and with the same bits however the work is cut. */
#include "support/solve.h"
#include "support/unit.h"

/* A drawn problem, several tiles long where the mask can be stretched. */
static problem draw_exact(uint64_t seed) {
    problem p = problem_draw(seed);
    int64_t tokens = 0;
    for (int64_t i = 0; i < p.documents; i++) tokens += p.lengths[i];
    for (int64_t i = 0; i < p.documents && !p.has_slices && tokens < 150; i++) p.lengths[i] *= 4;
    p.shape.dim = p.shape.dim % 20 + 1, p.shape.value_dim = p.shape.value_dim % 20 + 1;
    p.has_parents = false, p.plan.exact = true, p.plan.key_budget = 0;
    return p;
}

/* Takes all that must not matter from another draw. The budget is none, the least, or a little more. */
static void split_otherwise(problem *p, uint64_t seed) {
    problem other = problem_draw(seed);
    p->degree = other.degree, p->threads = other.threads, p->layout = other.layout, p->order = other.order;
    p->plan = other.plan, p->plan.exact = true;
    int64_t key =
        p->shape.kv_heads * (p->shape.dim + p->shape.value_dim) * (p->shape.type == RSP_F32 ? 4 : 2);
    p->plan.key_budget = seed % 3 ? 512 + key * (96 * (2 * p->degree + 1) + (seed % 3 == 2) * 700) : 0;
}

static bool same_bits(const problem *p, const answer *a, int64_t first, const answer *b, int64_t tokens) {
    int64_t heads = p->shape.heads, row = heads * p->shape.value_dim;
    return memcmp(a->out + first * row, b->out, (size_t)(tokens * row) * sizeof *a->out) == 0 &&
           memcmp(a->lse + first * heads, b->lse, (size_t)(tokens * heads) * sizeof *a->lse) == 0;
}

/* How many of some drawn problems change a bit when they are split in two other ways. */
static int count_changed(uint64_t problems, bool exact) {
    int changed = 0;
    for (uint64_t seed = 0; seed < problems; seed++) {
        problem p = draw_exact(seed);
        p.plan.exact = exact;
        problem_fill(&p);
        answer want = reference_answer(&p), first, again;
        assert_ok(solve(&p, false, &first));
        assert_true(answers_agree(&p, &first, &want, usual_tolerance(p.shape.type)));
        for (uint64_t way = 1; way <= 2; way++) {
            split_otherwise(&p, 1000003 * way + seed);
            p.plan.exact = exact;
            assert_ok(verify_problem(&p));
            assert_ok(solve(&p, way == 1, &again));
            if (!same_bits(&p, &first, 0, &again, p.tokens) && changed++ == 0 && exact) problem_print(&p);
            answer_free(&again);
        }
        answer_free(&want), answer_free(&first), problem_free(&p);
    }
    return changed;
}

TEST(no_degree_layout_strategy_budget_or_thread_count_changes_a_bit) {
    assert_int_equal(count_changed(full_sweep() ? 1500 : 60, true), 0);
}

TEST(without_it_they_do) { assert_true(count_changed(6, false) > 0); }

TEST(a_document_has_the_same_bits_alone_and_packed) {
    for (uint64_t seed = 0; seed < (full_sweep() ? 600 : 30); seed++) {
        problem p = draw_exact(seed);
        p.scores.dropout = 0, p.has_bias = false, p.predicate = NULL; /* these read global indices */
        problem_fill(&p);
        answer packed, got;
        assert_ok(solve(&p, false, &packed));
        problem alone = p;
        for (int64_t i = 0, first = 0; i < p.documents && !p.has_slices; first += p.lengths[i++]) {
            rsp_shape s = p.shape;
            alone.documents = 1, alone.tokens = alone.lengths[0] = p.lengths[i];
            alone.mask.prefixes = p.has_prefixes ? &p.prefixes[i] : NULL;
            alone.q = p.q + first * s.heads * s.dim, alone.k = p.k + first * s.kv_heads * s.dim;
            alone.v = p.v + first * s.kv_heads * s.value_dim;
            split_otherwise(&alone, seed + (uint64_t)i);
            assert_ok(solve(&alone, false, &got));
            REQUIRE(same_bits(&p, &packed, first, &got, alone.tokens), "seed %d", (int)seed);
            answer_free(&got);
        }
        answer_free(&packed), problem_free(&p);
    }
}

/* 13,001 tokens are more tiles than one step takes. */
TEST(a_causal_documents_start_does_not_depend_on_its_length) {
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
