/* The back end under cuDNN beside float64, on the emulator: the table of cases and drawn problems, on each
 * kind of GPU, by both transports, and with transfers as late and as early as events allow. */
#include "emulator/checking.h"
#include "gpu_ranks.h"
#include "support/cases.h"
#include "support/unit.h"

static const int CAPABILITIES[] = {80, 90, 100};

/* Every 12 turns go through all combinations. */
static transport set_turn(uint64_t turn) {
    checking_settings chosen = {CAPABILITIES[turn % 3], .eager_transfers = turn / 2 % 2,
                                .non_blocking = turn % 5 == 0};
    assert_int_equal(checking_reset(chosen), 0);
    checks_itself = turn < 12 || turn % 31 == 0;
    return turn % 2 ? BY_NCCL : ONE_GPU;
}

static rsp_status solve_in_turn(const problem *p, answer *got) {
    static uint64_t turn;
    return solve_on_gpus(p, set_turn(turn++), attend_twice, got);
}

TEST(drawn_problems_match_float64) {
    for (uint64_t seed = 0; seed < (full_sweep() ? 4 * RINGSPAN_SWEEP : RINGSPAN_SWEEP / 10); seed++) {
        transport how = set_turn(seed);
        assert_true(is_right_on_gpus(problem_for_cudnn(seed, CAPABILITIES[seed % 3]), how, attend_twice));
    }
}

/* Drawn lengths seldom fill a bucket, and only those that do are read where they lie. */
TEST(rows_that_fill_their_bucket_match_float64) {
    for (uint64_t turn = 0; turn < 12; turn++) {
        problem p = turn < 6 ? PROBLEM(1 + (int)turn % 2, 128, 128, 128, 128) : PROBLEM(4, 512);
        p.shape = (rsp_shape){4, 2, 16, 16, RSP_F16}, p.order = turn == 11 ? HEAD_MAJOR : TOKEN_MAJOR;
        p.layout = RSP_LAYOUT_CONTIGUOUS, p.plan.strategy = (rsp_strategy)(RSP_STRATEGY_RING + turn % 4);
        assert_true(is_right_on_gpus(p, set_turn(turn), attend_twice));
    }
}

TEST(many_tiles_that_share_rows_match_float64) {
    for (uint64_t turn = 0; turn < 2; turn++) {
        problem p = PROBLEM(3, 701);
        p.shape = (rsp_shape){2, 1, 8, 8, RSP_F16}, p.mask.block = 3, p.mask.window_left = 200,
        p.mask.sink_tokens = 2;
        assert_true(is_right_on_gpus(p, set_turn(turn), attend_twice));
    }
}

TEST(tiny_gradients_survive_the_all_to_all) {
    problem p = PROBLEM(3, 41);
    p.shape = (rsp_shape){3, 3, 8, 8, RSP_BF16}, p.plan.strategy = RSP_STRATEGY_ALLTOALL;
    problem_fill(&p);
    for (int i = 0; i < 41 * 3 * 8; i++) p.d_out[i] *= i < 8 ? 0 : 0x1p-90;
    answer want = reference_answer(&p), got;
    assert_ok(solve_on_gpus(&p, set_turn(1), attend_twice, &got));
    assert_true(answers_agree(&p, &got, &want, (tolerance){.of_largest = 2e-2}));
    answer_free(&got), answer_free(&want), problem_free(&p);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(drawn_problems_match_float64),
        cmocka_unit_test(rows_that_fill_their_bucket_match_float64),
        cmocka_unit_test(many_tiles_that_share_rows_match_float64),
        cmocka_unit_test(tiny_gradients_survive_the_all_to_all),
    };
    gpu_rank_options.backend = "cudnn";
    int failed = run_cases(&(case_device){solve_in_turn, RSP_BF16, .unit = 8e-3, .bf16_growth = 1.6,
                                          .is_sampled = !full_sweep()});
    return failed + cmocka_run_group_tests(tests, NULL, NULL) + checking_reset((checking_settings){0});
}
