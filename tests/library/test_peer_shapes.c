/* The shapes at which TransformerEngine and PyTorch test their context parallelism, at their tolerances. */
#include "support/solve.h"
#include "support/unit.h"

static void expect_within(problem *p, tolerance allowed, int64_t strategies) {
    problem_fill(p);
    answer want = reference_answer(p), got;
    for (int64_t i = 0; i < strategies; i++) {
        p->plan.strategy = (rsp_strategy)(RSP_STRATEGY_RING + (p->seed + (uint64_t)i) % 4);
        assert_ok(solve(p, false, &got));
        assert_true(answers_agree(p, &got, &want, allowed));
        answer_free(&got);
    }
    answer_free(&want), problem_free(p);
}

/* Its tolerance is 2.5e-2, absolute plus relative, and ours is 1.6e-2. Only dq and dk come near that: as in
 * every flash kernel, backward starts from the output rounded to bf16. The sample has each head count, size
 * and mask at least once, and the full sweep every combination. */
TEST(transformer_engine_in_bf16) {
    const int64_t heads[][2] = {{12, 12}, {12, 2}, {32, 4}, {64, 8}},
                  sizes[][2] = {{256, 256}, {192, 128}, {128, 128}, {64, 64}};
    const struct {
        int64_t left, right;
        bool causal, bias, sinks;
    } masks[] = {{-1, -1, true, false, false},    {-1, -1, false, false, false}, {512, 0, true, false, false},
                 {512, 512, false, false, false}, {128, 0, true, false, true},   {-1, -1, true, true, false},
                 {-1, -1, false, true, true}};
    for (int i = 0; i < 16 * RSP_COUNT(masks); i++) {
        int mask = i / 16, head = i % 4, size = i / 4 % 4;
        if (!full_sweep() && (head != (mask + 2) % 4 || size != (masks[mask].left == 512 ? 3 : head)))
            continue;
        problem p = PROBLEM(i % 3 + 2, masks[mask].left == 512 ? 601 : 203);
        p.seed = (uint64_t)i + (uint64_t)mask;
        p.shape = (rsp_shape){heads[head][0], heads[head][1], sizes[size][0], sizes[size][1], RSP_BF16};
        p.mask.causal = masks[mask].causal, p.mask.window_left = masks[mask].left,
        p.mask.window_right = masks[mask].right;
        p.has_bias = masks[mask].bias, p.has_sinks = masks[mask].sinks;
        expect_within(&p, (tolerance){1.6e-2, 1.6e-2, 0}, full_sweep() ? 2 : 1);
    }
}

TEST(pytorch_in_fp32_on_1024_tokens_a_rank) {
    for (int i = 0; i < (full_sweep() ? 4 : 1); i++) {
        int degree = i < 2 ? 3 : 2;
        problem p = PROBLEM(degree, 1024 * (int64_t)degree);
        p.shape = (rsp_shape){8, 8, 32, 32, RSP_F32}, p.mask.causal = i % 2 == 0;
        expect_within(&p, (tolerance){2e-6, 1e-5, 0}, 4);
    }
}

TEST(pytorch_in_fp32_on_28_documents) {
    for (uint64_t seed = 0, random = 0; seed < (full_sweep() ? 5 : 1); seed++) {
        problem p = problem_of(2 + (int)(seed + 1) % 3, NULL, 0);
        p.documents = 28, p.seed = seed, p.shape = (rsp_shape){8, 8, 32, 32, RSP_F32},
        p.layout = RSP_LAYOUT_BALANCED;
        for (int64_t i = 0, left = 2048; i < 28; left -= p.lengths[i++])
            p.lengths[i] = i == 27 ? left : between(&random, 1, 2 * left / (28 - i) - 1);
        expect_within(&p, (tolerance){2e-6, 1e-5, 0}, 4);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(transformer_engine_in_bf16),
        cmocka_unit_test(pytorch_in_fp32_on_1024_tokens_a_rank),
        cmocka_unit_test(pytorch_in_fp32_on_28_documents),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
