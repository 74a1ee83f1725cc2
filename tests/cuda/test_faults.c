/* What the back end promises of streams, refusals and failures, on the emulator. */
#include <stdio.h>

#include "emulator/checking.h"
#include "gpu_ranks.h"
#include "support/cases.h"
#include "support/unit.h"

#define EACH_TRANSPORT(how) for (transport how = ONE_GPU; (how) <= BY_NCCL; (how)++)

/* In a scenario, where cmocka's checks cannot be used: the call must fail so. */
#define EXPECT(call, wanted, phrase)                                                                    \
    do {                                                                                                \
        if ((call) != (wanted) || !strstr(rsp_last_error(), phrase))                                    \
            return gpu_rank_close(                                                                      \
                s, RSP_FAIL(RSP_INVALID, "rank %d lacks '%s': %s", s->rank, phrase, rsp_last_error())); \
    } while (0)

/* The linker sends the library's allocations on the host here. */
void *__real_rsp_allocate(int64_t count, size_t size), *__wrap_rsp_allocate(int64_t count, size_t size);
void *__real_rsp_grow(void *items, int64_t *capacity, int64_t needed, size_t size);
void *__wrap_rsp_grow(void *items, int64_t *capacity, int64_t needed, size_t size);
void *__wrap_rsp_allocate(int64_t count, size_t size) {
    return checking_stalls++, __real_rsp_allocate(count, size);
}
void *__wrap_rsp_grow(void *items, int64_t *capacity, int64_t needed, size_t size) {
    return checking_stalls++, __real_rsp_grow(items, capacity, needed, size);
}

static problem small_problem(int degree) {
    problem p = PROBLEM(degree, 60, 23);
    p.shape = (rsp_shape){4, 2, 8, 8, RSP_F16};
    return p;
}

/* The scenario must succeed, leak nothing, and leave the right answer. */
static void play(problem p, scenario *script) {
    problem_fill(&p);
    answer want = reference_answer(&p), got;
    EACH_TRANSPORT (how) {
        checking_reset((checking_settings){.capability = 90});
        assert_ok(solve_on_gpus(&p, how, script, &got));
        assert_true(answers_agree(&p, &got, &want, usual_tolerance(p.shape.type)));
        assert_int_equal(checking_reset((checking_settings){0}), 0);
        answer_free(&got);
    }
    answer_free(&want), problem_free(&p);
}

static rsp_status attend_and_close(gpu_rank *s) {
    rsp_status status = s->prepared ? RSP_OK : rsp_cuda_prepare(s->cuda, s->plan, NULL, &s->prepared);
    if (status == RSP_OK) status = gpu_rank_attend(s);
    return gpu_rank_close(s, status == RSP_OK ? rsp_cuda_synchronize(s->cuda) : status);
}

static bool is_right_without(wait_role dropped, transport how) {
    bool right = true;
    for (int eager = 0; eager < 2 && right; eager++) {
        for (int degree = 5; degree <= 8 && right; degree++) {
            checking_reset((checking_settings){90, .eager_transfers = eager, .dropped = dropped});
            right = is_right_on_gpus(small_problem(degree), how, attend_twice);
        }
    }
    return right;
}

TEST(every_event_wait_is_needed) {
    EACH_TRANSPORT (how) {
        assert_true(is_right_without(NO_WAIT, how));
        for (wait_role role = NO_WAIT + 1; role <= (how == BY_NCCL ? TRANSFERS_FOR_KERNELS : WAIT_ROLES - 1);
             role++)
            assert_false(is_right_without(role, how));
    }
}

static rsp_status count_stalls(gpu_rank *s) {
    RSP_TRY(gpu_rank_open(s));
    int before = checking_stalls;
    RSP_TRY(gpu_rank_attend(s));
    if (before == 0 || checking_stalls != before)
        return gpu_rank_close(s, RSP_FAIL(RSP_INVALID, "a call stalled"));
    return attend_and_close(s);
}

TEST(forward_and_backward_neither_wait_nor_allocate) {
    problem p = small_problem(4);
    EACH_STRATEGY (p) play(p, count_stalls);
}

static rsp_status plan_for(const gpu_rank *s, problem p, rsp_plan **plan) {
    rsp_plan *plans[8];
    RSP_TRY(problem_plans(&p, plans));
    *plan = plans[s->rank];
    for (int rank = 0; rank < p.degree; rank++)
        if (rank != s->rank) rsp_plan_destroy(plans[rank]);
    return RSP_OK;
}

/* Prepares another problem's plan, and drops it again. */
static rsp_status try_plan(const gpu_rank *s, problem p) {
    rsp_plan *plan;
    rsp_cuda_plan *prepared;
    RSP_TRY(plan_for(s, p, &plan));
    rsp_status status = rsp_cuda_prepare(s->cuda, plan, &p.scores, &prepared);
    if (status == RSP_OK) status = rsp_cuda_plan_destroy(prepared);
    rsp_plan_destroy(plan);
    return status;
}

/* The last is larger, so the memory moves while the first plan's work is still queued. */
static rsp_status prepare_other_lengths(gpu_rank *s) {
    RSP_TRY(gpu_rank_open(s));
    int before = checking_builds;
    problem p = *s->problem;
    p.lengths[0] += 3, p.lengths[1] -= 3;
    RSP_TRY(try_plan(s, p));
    if (before == 0 || checking_builds != before)
        return gpu_rank_close(s, RSP_FAIL(RSP_INVALID, "a kernel was built again"));
    RSP_TRY(gpu_rank_attend(s));
    p.lengths[0] = 4000;
    RSP_TRY(try_plan(s, p));
    return attend_and_close(s);
}

TEST(other_lengths_in_the_same_buckets_build_no_kernel) {
    problem p = small_problem(3);
    p.plan.strategy = RSP_STRATEGY_ALLTOALL;
    play(p, prepare_other_lengths);
}

static rsp_status prepare_wrongly(gpu_rank *s) {
    rsp_cuda_options options = RSP_CUDA_DEFAULTS;
    options.timeout = s->rank == 2 ? -1 : 0;
    EXPECT(gpu_rank_create(s, &options), RSP_INVALID, "rank 2: the timeout is -1");
    options.timeout = 0, options.backend = s->rank == 1 ? "flash" : NULL;
    EXPECT(gpu_rank_create(s, &options), RSP_INVALID, "rank 1: the backend is \"flash\"");
    RSP_TRY(gpu_rank_create(s, &gpu_rank_options));
    problem p = *s->problem;
    p.lengths[0] += s->rank == 1, p.lengths[1] -= s->rank == 1;
    EXPECT(try_plan(s, p), RSP_MISMATCH, "differ in the documents' lengths");
    p = *s->problem, p.scores.softcap = s->rank == 2 ? 30 : 0;
    EXPECT(try_plan(s, p), RSP_MISMATCH, "differ in the soft cap");
    p = *s->problem, p.scores.sinks = s->rank == 2 ? p.sinks : NULL;
    EXPECT(try_plan(s, p), RSP_INVALID, "rank 2: sinks is not in the memory of GPU");
    p = *s->problem, p.shape.type = RSP_F32;
    EXPECT(try_plan(s, p), RSP_UNSUPPORTED, "not fp32");
    EXPECT(rsp_cuda_prepare(s->cuda, s->rank ? s->plan : NULL, NULL, &s->prepared), RSP_INVALID,
           "rank 0: the plan is NULL");
    return attend_and_close(s);
}

TEST(bad_inputs_fail_on_every_rank_and_leave_it_usable) { play(small_problem(3), prepare_wrongly); }

static rsp_status read_back(const gpu_rank *s, void *to, const void *from, size_t bytes) {
    bool is_read = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, s->stream) == cudaSuccess &&
                   cudaStreamSynchronize(s->stream) == cudaSuccess;
    return is_read ? RSP_OK : RSP_FAIL(RSP_SYSTEM, "the copy failed");
}

/* Each rank's last query sees keys of rank 0, and the buffers hold a good call's. */
static rsp_status call_wrongly(gpu_rank *s) {
    static uint16_t on_host[4096];
    RSP_TRY(gpu_rank_open(s));
    RSP_TRY(gpu_rank_attend(s));
    rsp_qkv in = s->in;
    if (s->rank == 0) in.k.data = on_host;
    rsp_status status = rsp_cuda_forward(s->prepared, &in, s->outputs.out, s->lse);
    if (s->rank == 0) EXPECT(status, RSP_INVALID, "k is not in the memory of GPU 0");
    EXPECT(rsp_cuda_synchronize(s->cuda), RSP_INVALID, "rank 0: k is not in the memory");
    float lse;
    int64_t last = rsp_plan_summarize(s->plan)->tokens * s->problem->shape.heads - 1;
    RSP_TRY(read_back(s, &lse, s->lse + last, sizeof lse));
    if (s->rank > 0 && !isnan(lse))
        return gpu_rank_close(s, RSP_FAIL(RSP_INVALID, "rank %d got a number", s->rank));

    EXPECT(rsp_cuda_backward_with(s->prepared, NULL, &s->in, &s->outputs, &s->gradients, s->lse), RSP_INVALID,
           "no sinks");
    EXPECT(try_plan(s, *s->problem), RSP_INVALID, "no sinks");
    return attend_and_close(s);
}

TEST(a_bad_call_on_one_rank_gives_the_others_nan_and_then_its_error) {
    problem p = small_problem(3);
    p.documents = 1;
    EACH_STRATEGY (p) play(p, call_wrongly);
}

/* The last rank's outputs are a good call's, so its backward could give finite gradients from stale ones. */
static rsp_status go_on_after_a_bad_call(gpu_rank *s) {
    RSP_TRY(gpu_rank_open(s));
    RSP_TRY(gpu_rank_attend(s));
    rsp_status forward = rsp_cuda_forward(s->prepared, s->rank == 2 ? NULL : &s->in, s->outputs.out, s->lse);
    rsp_status backward = rsp_cuda_backward(s->prepared, &s->in, &s->outputs, &s->gradients);
    EXPECT(rsp_cuda_synchronize(s->cuda), RSP_INVALID, "rank 2: q is NULL");
    uint16_t dv;
    RSP_TRY(read_back(s, &dv, s->gradients.v.data, sizeof dv));
    if (forward != backward || (s->rank == 0 && !isnan(decode_half(dv, RSP_F16))))
        return gpu_rank_close(s, RSP_FAIL(RSP_INVALID, "rank %d went on as if nothing had failed", s->rank));
    return attend_and_close(s);
}

TEST(a_rank_that_has_failed_sends_nan_until_all_know) {
    problem p = small_problem(3);
    p.documents = 1, p.layout = RSP_LAYOUT_CONTIGUOUS;
    play(p, go_on_after_a_bad_call);
}

static rsp_status call_other_plans(gpu_rank *s) {
    rsp_cuda_plan *twin;
    RSP_TRY(gpu_rank_open(s));
    RSP_TRY(rsp_cuda_prepare(s->cuda, s->plan, NULL, &twin));
    RSP_TRY(rsp_cuda_forward(s->rank == 1 ? twin : s->prepared, &s->in, s->outputs.out, s->lse));
    RSP_TRY(rsp_cuda_plan_destroy(twin));
    EXPECT(rsp_cuda_synchronize(s->cuda), RSP_MISMATCH, "ranks 0 and 1 differ in the plans");
    rsp_scores scores = RSP_SCORES_DEFAULTS;
    scores.dropout = 0.5F, scores.dropout_seed = s->rank == 2;
    RSP_TRY(rsp_cuda_forward_with(s->prepared, &scores, &s->in, s->outputs.out, s->lse));
    EXPECT(rsp_cuda_synchronize(s->cuda), RSP_MISMATCH, "ranks 0 and 2 differ in the plans, the scores");
    return attend_and_close(s);
}

TEST(ranks_that_call_different_plans_or_scores_are_told) { play(small_problem(3), call_other_plans); }

static rsp_status call_from_another_gpu(gpu_rank *s) {
    int own, after = -1;
    if (cudaGetDevice(&own) || cudaSetDevice(s->communicator ? 15 : own))
        return RSP_FAIL(RSP_SYSTEM, "no GPU");
    rsp_status status = gpu_rank_open(s);
    if (status == RSP_OK && (cudaSetDevice(15) || gpu_rank_attend(s) || cudaGetDevice(&after) || after != 15))
        status = RSP_FAIL(RSP_INVALID, "GPU %d is current: %s", after, rsp_last_error());
    status = gpu_rank_close(s, status);
    return cudaSetDevice(own) ? RSP_FAIL(RSP_SYSTEM, "no GPU") : status;
}

TEST(the_callers_current_gpu_does_not_matter_and_stays) { play(small_problem(3), call_from_another_gpu); }

static rsp_status expect_failure(problem p, transport how, scenario *script, checking_settings chosen) {
    answer got;
    problem_fill(&p);
    checking_reset(chosen);
    rsp_status status = solve_on_gpus(&p, how, script, &got);
    answer_free(&got), problem_free(&p);
    return status;
}

TEST(the_self_check_finds_a_window_that_is_off_by_one) {
    checks_itself = true;
    for (int capability = 80; capability <= 90; capability += 10) {
        problem p = small_problem(3);
        p.mask.window_left = 5;
        checking_settings wrong = {capability, .wrong_window = true};
        assert_error(expect_failure(p, BY_NCCL, attend_twice, wrong), RSP_SYSTEM, "the self-check failed");
        assert_non_null(strstr(rsp_last_error(), "windowed attention in fp16"));
    }
    checks_itself = false;
}

/* Rank 1 leaves after it has prepared: without a word, or by aborting its communicator. */
static bool leaves_silently;

static rsp_status lose_a_rank(gpu_rank *s) {
    rsp_cuda_options options = RSP_CUDA_DEFAULTS;
    options.timeout = leaves_silently && s->rank == 0 ? 3 : 0;
    rsp_status status = gpu_rank_create(s, &options);
    if (status == RSP_OK) status = rsp_cuda_prepare(s->cuda, s->plan, NULL, &s->prepared);
    if (status != RSP_OK) return gpu_rank_close(s, status);
    if (s->rank != 1) return attend_and_close(s);
    if (!leaves_silently) ncclCommAbort(s->communicator), s->communicator = NULL;
    return gpu_rank_close(s, RSP_OK);
}

TEST(a_rank_that_leaves_is_an_error_and_no_hang) {
    checking_settings usual = {.capability = 90};
    leaves_silently = false;
    assert_error(expect_failure(small_problem(2), BY_NCCL, lose_a_rank, usual), RSP_TRANSPORT,
                 "a peer has gone");
    leaves_silently = true;
    assert_error(expect_failure(small_problem(2), BY_NCCL, lose_a_rank, usual), RSP_TRANSPORT,
                 "the timeout of 3 seconds");
}

static bool is_reported;

static rsp_status arm_rank_one(gpu_rank *s) {
    checking_armed = s->rank == 1;
    rsp_status status = attend_once(s);
    checking_armed = false;
    if (s->rank == 1) is_reported = status != RSP_OK && strstr(rsp_last_error(), "a planted error");
    return status;
}

TEST(every_status_is_checked) {
    EACH_TRANSPORT (how) {
        checks_itself = how == ONE_GPU && (!gpu_rank_options.backend || full_sweep());
        int site = 1;
        for (;; site++) {
            rsp_status status = expect_failure(small_problem(3), how, arm_rank_one,
                                               (checking_settings){90, .failing_site = site});
            if (!checking_has_failed_a_call()) break;
            REQUIRE(status != RSP_OK && is_reported, "call %d: %s", site, rsp_last_error());
        }
        assert_true(site > 25);
    }
}

static bool every_other(void *context, int64_t query, int64_t key) {
    return (void)context, (query + key) % 2;
}

static rsp_status expect_refusal(problem p, int capability) {
    gpu_rank_options.backend = "cudnn";
    rsp_status status =
        expect_failure(p, ONE_GPU, attend_once, (checking_settings){.capability = capability});
    gpu_rank_options.backend = NULL;
    return status;
}

/* Under `auto` these go to our kernels. */
TEST(what_cudnn_does_not_take_is_named) {
    const char *const names[] = {"scale",   "soft cap", "ALiBi",     "sinks",      "bias",
                                 "dropout", "d_lse",    "predicate", "exact mode", "this size"};
    for (int i = 0; i < RSP_COUNT(names); i++) {
        problem p = small_problem(1);
        p.scores.scale = i == 0 ? -1 : 1, p.scores.softcap = i == 1 ? 5 : 0, p.has_alibi = i == 2,
        p.has_sinks = i == 3;
        p.has_bias = i == 4, p.scores.dropout = i == 5 ? 0.1F : 0, p.has_d_lse = i == 6;
        p.predicate = i == 7 ? every_other : NULL, p.plan.exact = i == 8, p.shape.dim = i == 9 ? 192 : 8;
        p.lse_slack = 1e-4;
        assert_error(expect_refusal(p, 80), RSP_UNSUPPORTED, names[i]);
        checking_reset((checking_settings){.capability = 80});
        assert_true(is_right_on_gpus(p, ONE_GPU, attend_once));
    }
}

TEST(what_no_kernel_takes_is_named) {
    assert_error(rsp_cuda_supports(75, NULL, NULL, NULL, NULL), RSP_UNSUPPORTED, "sm_75");
    assert_error(rsp_cuda_supports(90, NULL, &(rsp_shape){1, 1, 8, 8, RSP_F32}, NULL, NULL), RSP_UNSUPPORTED,
                 "fp32");
    assert_error(rsp_cuda_supports(90, NULL, &(rsp_shape){32, 7, 8, 8, RSP_BF16}, NULL, NULL), RSP_INVALID,
                 "32 heads over 7");
    rsp_scores scores = RSP_SCORES_DEFAULTS;
    scores.softcap = 30, scores.dropout = 0.1F;
    assert_ok(rsp_cuda_supports(86, NULL, &(rsp_shape){1, 1, 256, 256, RSP_BF16}, NULL, &scores));
}

int main(void) {
    const struct CMUnitTest under_auto[] = {
        cmocka_unit_test(every_event_wait_is_needed),
        cmocka_unit_test(other_lengths_in_the_same_buckets_build_no_kernel),
        cmocka_unit_test(the_self_check_finds_a_window_that_is_off_by_one),
        cmocka_unit_test(a_rank_that_leaves_is_an_error_and_no_hang),
        cmocka_unit_test(what_cudnn_does_not_take_is_named),
        cmocka_unit_test(what_no_kernel_takes_is_named),
    };
    const struct CMUnitTest under_both[] = {
        cmocka_unit_test(forward_and_backward_neither_wait_nor_allocate),
        cmocka_unit_test(bad_inputs_fail_on_every_rank_and_leave_it_usable),
        cmocka_unit_test(a_bad_call_on_one_rank_gives_the_others_nan_and_then_its_error),
        cmocka_unit_test(a_rank_that_has_failed_sends_nan_until_all_know),
        cmocka_unit_test(ranks_that_call_different_plans_or_scores_are_told),
        cmocka_unit_test(the_callers_current_gpu_does_not_matter_and_stays),
        cmocka_unit_test(every_status_is_checked),
    };
    checks_itself = false;
    int failed =
        cmocka_run_group_tests(under_auto, NULL, NULL) + cmocka_run_group_tests(under_both, NULL, NULL);
    gpu_rank_options.backend = "cuda";
    return failed + cmocka_run_group_tests(under_both, NULL, NULL);
}
