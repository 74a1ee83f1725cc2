/* Our kernels under the emulator, through the C library and beside float64.
 *
 *     test_kernels 80|90 */
#include <cuda.h>

#include "cuda/kernels/kernels.h"
#include "emulator/checking.h"
#include "gpu_ranks.h"
#include "support/exact.h"
#include "support/unit.h"

static int capability;

/* Turns go through both transports, and transfers as late and as early as events allow. */
static transport next_turn(void) {
    static int turn;
    turn++;
    assert_int_equal(checking_reset((checking_settings){capability, .eager_transfers = turn / 2 % 2}), 0);
    return turn % 2 ? BY_NCCL : ONE_GPU;
}

static rsp_status solve_in_turn(const problem *p, answer *got) {
    return solve_on_gpus(p, next_turn(), attend_once, got);
}

/* In place of the problem's degree, which may be up to 16. */
static rsp_status solve_on_one_rank_or_three(const problem *p, answer *got) {
    static int turn;
    problem smaller = *p;
    smaller.degree = p->degree == 1 || ++turn % 3 == 0 ? 1 : 3;
    return solve_in_turn(&smaller, got);
}

static const case_device DEVICE = {solve_in_turn, RSP_BF16,           8e-3,
                                   1e-5,          .bf16_growth = 1.2, .takes_d_lse = true};

static bool is_right(problem p) { return is_right_on_gpus(p, next_turn(), attend_once); }

TEST(drawn_problems_match_float64) {
    for (uint64_t seed = 0; seed < (full_sweep() ? 4 * RINGSPAN_SWEEP : RINGSPAN_SWEEP / 10); seed++) {
        problem p = problem_for_our_kernels(seed + 1000 * (uint64_t)capability);
        if (!full_sweep() || seed % 2) p.degree = seed % 4 ? 3 : 1, p.plan.ulysses_degree = 0;
        p.lse_slack = 1e-5;
        assert_true(is_right(p));
    }
}

static bool in_squares(void *context, int64_t query, int64_t key) {
    return (void)context, query / 50 != key / 70 + 2;
}

/* Long enough for full tiles, and for strips of several. */
TEST(each_kernel_matches_float64) {
    for (int kernel = 0; kernel < 12; kernel++) {
        if (!full_sweep() && kernel % 4 != 1 && kernel % 4 != 2)
            continue; /* one type for each size and variant */
        problem p = PROBLEM(kernel % 4 == 1 ? 3 : 1, 397, 30);
        int64_t size = 64 << kernel / 4;
        p.shape =
            (rsp_shape){2, 1, size, kernel % 3 ? size : size / 2 + 8, kernel / 2 % 2 ? RSP_BF16 : RSP_F16};
        p.layout = RSP_LAYOUT_CONTIGUOUS, p.order = (memory_order)(kernel % 2), p.lse_slack = 1e-5;
        p.has_sinks = p.has_d_lse = true;
        if (kernel % 2) {
            p.scores.softcap = 4, p.scores.dropout = 0.2F, p.has_alibi = p.has_bias = true;
            p.predicate = in_squares;
        }
        assert_true(is_right(p));
    }
}

TEST(exact_mode_has_the_same_bits_however_the_work_is_split) {
    assert_int_equal(count_changed_bits(&DEVICE, full_sweep() ? 100 : 2, true), 0);
    check_alone_and_packed(&DEVICE, full_sweep() ? 40 : 1);
}

static void expect_the_bits_of_one_rank(problem p, int degree) {
    p.plan.exact = true, p.layout = RSP_LAYOUT_CONTIGUOUS;
    problem_fill(&p);
    answer alone, split;
    assert_ok(solve_in_turn(&p, &alone));
    p.degree = degree;
    assert_ok(solve_in_turn(&p, &split));
    assert_true(same_bits(&p, &alone, 0, &split, p.tokens));
    answer_free(&alone), answer_free(&split), problem_free(&p);
}

/* Rank 2 gets the sinks and the window's start, which lie in one tile, and not the keys between them. */
TEST(exact_mode_keeps_a_key_in_its_column_when_its_neighbours_stay_away) {
    problem p = PROBLEM(1, 120);
    p.shape = (rsp_shape){2, 1, 16, 16, RSP_F16}, p.mask.window_left = 42, p.mask.sink_tokens = 5;
    expect_the_bits_of_one_rank(p, 3);
}

static bool not_in_the_middle(void *context, int64_t query, int64_t key) {
    return (void)context, (void)key, query / 3 != 1;
}

/* On one rank the middle queries lie in an item, and on three no launch has them. */
TEST(exact_mode_gives_a_query_without_keys_one_log_sum_exp) {
    problem p = PROBLEM(1, 9);
    p.shape = (rsp_shape){24, 1, 8, 8, RSP_F16}, p.has_sinks = true, p.predicate = not_in_the_middle;
    expect_the_bits_of_one_rank(p, 3);
}

static bool gradients_repeat(bool deterministic) {
    problem p = PROBLEM(1, 400);
    p.shape = (rsp_shape){4, 1, 64, 64, RSP_F16};
    problem_fill(&p);
    answer want = reference_answer(&p), got[2];
    gpu_rank_options.deterministic = deterministic;
    for (int i = 0; i < 2; i++) assert_ok(solve_in_turn(&p, &got[i]));
    gpu_rank_options.deterministic = false;
    assert_true(answers_agree(&p, got, &want, usual_tolerance(RSP_F16)));
    size_t bytes = (size_t)p.tokens * 64 * sizeof(double);
    bool repeat = !memcmp(got[0].dq, got[1].dq, 4 * bytes) && !memcmp(got[0].dk, got[1].dk, bytes) &&
                  !memcmp(got[0].dv, got[1].dv, bytes);
    answer_free(&want), answer_free(&got[0]), answer_free(&got[1]), problem_free(&p);
    return repeat;
}

TEST(a_deterministic_backward_repeats_and_the_usual_one_need_not) {
    assert_true(gradients_repeat(true));
    assert_false(gradients_repeat(false));
}

/* The calling rank's launches: of attention, by their thread blocks, and of all else. */
static _Thread_local struct {
    unsigned blocks[8];
    int attention, others;
} launched;

static void note_launch(kernel_launch *launch) {
    if (launch->shared_bytes == 0) launched.others++;
    if (launch->shared_bytes > 0) launched.blocks[launched.attention++ % 8] = launch->blocks;
}

/* Each of two peers gets keys and values packed. */
static rsp_status count_launches(gpu_rank *s) {
    RSP_TRY(gpu_rank_open(s));
    rsp_status status = rsp_cuda_forward(s->prepared, &s->in, s->outputs.out, s->lse);
    int degree = s->problem->degree;
    if (launched.attention != degree || launched.others != 2 * (degree - 1))
        status = RSP_FAIL(RSP_INVALID, "%d launches of attention and %d others", launched.attention,
                          launched.others);
    for (int stage = 0; stage < degree && capability == 90; stage++) {
        unsigned room = s->communicator && stage + 1 < degree ? (unsigned)gpu_rank_options.reserved_sms : 0;
        if (launched.blocks[stage] != EMULATED_SMS - room)
            status = RSP_FAIL(RSP_INVALID, "stage %d has %u thread blocks", stage, launched.blocks[stage]);
    }
    memset(&launched, 0, sizeof launched);
    return gpu_rank_close(s, status == RSP_OK ? rsp_cuda_synchronize(s->cuda) : status);
}

TEST(a_stage_is_one_launch_and_leaves_room_only_for_nccl) {
    for (int turn = 0; turn < 3; turn++) {
        problem p = PROBLEM(turn ? 3 : 1, 40, 7, 33);
        p.shape = (rsp_shape){12, 4, 8, 8, RSP_BF16}, p.layout = RSP_LAYOUT_ZIGZAG_DOCUMENTS;
        p.mask.window_left = 20, p.mask.sink_tokens = 2, p.scores.softcap = 5, p.has_sinks = true;
        problem_fill(&p);
        answer got;
        checking_reset((checking_settings){capability, .on_launch = note_launch});
        assert_ok(solve_on_gpus(&p, turn == 2 ? BY_NCCL : ONE_GPU, count_launches, &got));
        answer_free(&got), problem_free(&p);
    }
}

/* The plan is prepared with no scores, so under `auto` for cuDNN. */
static rsp_status bring_scores_with_each_call(gpu_rank *s) {
    RSP_TRY(gpu_rank_create(s, NULL));
    rsp_status status = rsp_cuda_prepare(s->cuda, s->plan, NULL, &s->prepared);
    if (status == RSP_OK)
        status = rsp_cuda_forward_with(s->prepared, &s->scores, &s->in, s->outputs.out, s->lse);
    if (status == RSP_OK)
        status =
            rsp_cuda_backward_with(s->prepared, &s->scores, &s->in, &s->outputs, &s->gradients, s->d_sinks);
    return gpu_rank_close(s, status == RSP_OK ? rsp_cuda_synchronize(s->cuda) : status);
}

TEST(a_layer_may_bring_its_own_scores) {
    problem p = PROBLEM(3, 290, 11);
    p.shape = (rsp_shape){2, 1, 8, 8, RSP_F16}, p.scores.dropout = 0.3F, p.scores.dropout_seed = 7,
    p.has_sinks = true;
    p.lse_slack = 1e-5;
    assert_true(is_right_on_gpus(p, next_turn(), bring_scores_with_each_call));
}

/* They come last among an attention kernel's parameters, behind Hopper's maps. */
static rsp_kernel_arguments *arguments_of(kernel_launch *launch, bool backward) {
    size_t maps = capability != 90 ? 0 : backward ? 5 : 3;
    return (rsp_kernel_arguments *)((char *)launch->parameters + maps * sizeof(CUtensorMap));
}

static _Atomic int launches_with_whole_groups;

/* Under all-to-all, a rank's first two launches are forward's. */
static void count_whole_groups(kernel_launch *launch) {
    if (launch->shared_bytes > 0 && launched.attention++ >= 2)
        launches_with_whole_groups += arguments_of(launch, true)->one_task_per_kv_head;
}

/* The middle rank has a part of each of two groups. */
TEST(with_many_short_tasks_backward_keeps_groups_of_heads_whole) {
    if (!full_sweep() && capability != 90) skip();
    for (int size = 8; size <= 136; size += 64) {
        problem p = PROBLEM(3, 70, 70, 70, 70, 70, 70, 70, 70, 70, 70, 70, 70);
        p.shape = (rsp_shape){6, 2, size, 8, RSP_F16}, p.plan.strategy = RSP_STRATEGY_ALLTOALL;
        p.layout = RSP_LAYOUT_CONTIGUOUS, p.scores.dropout = size == 72 ? 0.2F : 0, p.lse_slack = 1e-5;
        checking_reset((checking_settings){capability, .sms = 1, .on_launch = count_whole_groups});
        memset(&launched, 0, sizeof launched), launches_with_whole_groups = 0;
        assert_true(is_right_on_gpus(p, ONE_GPU, attend_once));
        assert_true(launches_with_whole_groups > 0);
    }
}

static void spoil_the_scale(kernel_launch *launch) {
    if (launch->shared_bytes > 0 && launched.attention++ == 0)
        arguments_of(launch, false)->scores.factor *= 1.2F;
}

TEST(the_self_check_stops_a_wrong_kernel_and_passes_a_right_one) {
    checks_itself = true;
    for (int general = 0; general < 2; general++) {
        problem p = PROBLEM(1, 9);
        p.shape.type = RSP_BF16, p.shape.dim = 16, p.scores.softcap = general ? 30 : 0, p.lse_slack = 1e-5;
        assert_true(is_right(p));
        problem_fill(&p);
        answer got;
        checking_reset((checking_settings){capability, .on_launch = spoil_the_scale});
        memset(&launched, 0, sizeof launched);
        assert_error(solve_on_gpus(&p, ONE_GPU, attend_once, &got), RSP_SYSTEM,
                     general ? "ringspan's general attention" : "ringspan's plain attention");
        checking_reset((checking_settings){0});
        answer_free(&got), problem_free(&p);
    }
    checks_itself = false;
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(drawn_problems_match_float64),
        cmocka_unit_test(each_kernel_matches_float64),
        cmocka_unit_test(exact_mode_has_the_same_bits_however_the_work_is_split),
        cmocka_unit_test(exact_mode_keeps_a_key_in_its_column_when_its_neighbours_stay_away),
        cmocka_unit_test(exact_mode_gives_a_query_without_keys_one_log_sum_exp),
        cmocka_unit_test(a_deterministic_backward_repeats_and_the_usual_one_need_not),
        cmocka_unit_test(a_stage_is_one_launch_and_leaves_room_only_for_nccl),
        cmocka_unit_test(a_layer_may_bring_its_own_scores),
        cmocka_unit_test(with_many_short_tasks_backward_keeps_groups_of_heads_whole),
        cmocka_unit_test(the_self_check_stops_a_wrong_kernel_and_passes_a_right_one),
    };
    capability = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 90;
    gpu_rank_options.backend = "cuda", checks_itself = false;
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    case_device sampled = DEVICE;
    sampled.solve = solve_on_one_rank_or_three, sampled.is_sampled = true;
    return failed + run_cases(full_sweep() ? &DEVICE : &sampled) + checking_reset((checking_settings){0});
}
