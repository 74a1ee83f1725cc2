/* Collectives, and what happens when ranks differ or fail. A rank reports through its status, since the
 * checks of cmocka may run only on its own thread. */
#include "base/integer.h"
#include "comm/group.h"
#include "support/solve.h"
#include "support/unit.h"

static float term_of(int rank, int64_t index) {
    return (float)normal(&(uint64_t){(uint64_t)(index * 64 + rank)});
}

static rsp_status sum_and_share(rsp_group *group, void *context) {
    enum { MOST = 1001, SCRATCH = 40 };
    int64_t count = *(const int64_t *)context;
    float data[MOST], scratch[SCRATCH];
    double total = group->rank;
    for (int64_t i = 0; i < count; i++) data[i] = term_of(group->rank, i);
    RSP_TRY(rsp_reduce_scatter(group, data, count, scratch, SCRATCH));
    RSP_TRY(rsp_all_gather(group, data, count, sizeof *data));
    RSP_TRY(rsp_all_reduce(group, &total, 1));
    for (int64_t i = 0; i < count; i++) {
        float want = 0;
        for (int rank = 0; rank < group->degree; rank++) want += term_of(rank, i);
        if (data[i] != want)
            return RSP_FAIL(RSP_INVALID, "element %" PRId64 " is wrong on rank %d of %d", i, group->rank,
                            group->degree);
    }
    return 2 * total == group->degree * (group->degree - 1) ? RSP_OK
                                                            : RSP_FAIL(RSP_INVALID, "the total is wrong");
}

TEST(collectives_sum_in_rank_order) {
    int64_t counts[] = {0, 1, 5, 1001};
    for (int degree = 1; degree <= 9; degree++)
        for (int i = 0; i < RSP_COUNT(counts); i++)
            assert_ok(rsp_run_threads(degree, sum_and_share, &counts[i]));
}

typedef struct mismatch {
    problem usual, odd; /* the odd one is rank 1's */
    rsp_status status;
    const char *phrase;
} mismatch;

/* Every rank gets the error, and the group then still works. */
static rsp_status differ_then_work(rsp_group *group, void *context) {
    const mismatch *q = context;
    const problem *own = group->rank == 1 ? &q->odd : &q->usual;
    answer got = answer_for(own);
    rsp_status status = solve_on(group, NULL, own, &got);
    answer_free(&got);
    if (status != q->status || !strstr(rsp_last_error(), q->phrase))
        return RSP_FAIL(RSP_SYSTEM, "not '%s' but: %s", q->phrase, rsp_last_error());
    got = answer_for(&q->usual);
    status = solve_on(group, NULL, &q->usual, &got);
    answer_free(&got);
    return status;
}

static void expect_mismatch(problem odd, rsp_status status, const char *phrase) {
    mismatch q = {PROBLEM(3, 3, 5), odd, status, phrase};
    problem_fill(&q.usual), problem_fill(&q.odd);
    assert_ok(rsp_run_threads(3, differ_then_work, &q));
    problem_free(&q.usual), problem_free(&q.odd);
}

#define WITH(change, status, phrase)        \
    do {                                    \
        problem p = PROBLEM(3, 3, 5);       \
        (change);                           \
        expect_mismatch(p, status, phrase); \
    } while (0)

TEST(ranks_that_differ_are_told_in_what) {
    expect_mismatch(PROBLEM(3, 4, 4), RSP_MISMATCH, "ranks 0 and 1 differ in the documents' lengths");
    expect_mismatch(PROBLEM(3, 4, 5), RSP_MISMATCH, "number of tokens: 8 on rank 0, 9 on rank 1");
    WITH(p.mask.window_left = 1, RSP_MISMATCH, "number of pairs: 21 on rank 0, 14 on rank 1");
    WITH(p.shape.heads = 2, RSP_MISMATCH, "number of heads");
    WITH(p.shape.type = RSP_BF16, RSP_MISMATCH, "the type");
    WITH(p.layout = RSP_LAYOUT_CONTIGUOUS, RSP_MISMATCH, "the layout");
    WITH(p.plan.strategy = RSP_STRATEGY_ALLTOALL, RSP_MISMATCH, "the strategy");
    WITH(p.plan.key_budget = 1 << 20, RSP_MISMATCH, "the key budget");
    WITH(p.scores.scale = 0.5F, RSP_MISMATCH, "the scale: 1 on rank 0, 0.5 on rank 1");
    WITH(p.has_sinks = true, RSP_MISMATCH, "the sinks");
}

TEST(one_ranks_bad_input_is_every_ranks_error) {
    WITH(p.mask.window_left = -7, RSP_INVALID, "rank 1: the window (-7, -1)");
    WITH(p.scores.dropout = 1, RSP_INVALID, "rank 1: dropout is 1");
    WITH(p.degree = 4, RSP_INVALID, "rank 1: the plan is for rank 1 of 4");
    WITH(p.isa = "mmx", RSP_UNSUPPORTED, "rank 1: no kernels for 'mmx'");
    WITH(p.threads = 0, RSP_INVALID, "rank 1: a rank takes 1 to");
}

TEST(tensors_that_would_be_misread_are_refused) {
    problem p = PROBLEM(1, 4);
    p.shape.heads = 2;
    rsp_plan *plan;
    rsp_attention *attention;
    assert_ok(problem_plans(&p, &plan));
    assert_ok(rsp_attention_create(NULL, NULL, &attention));
    float q[8] = {0}, out[9], lse[8];
    rsp_qkv in = {rsp_token_major(q, 2, 1), rsp_token_major(q, 1, 1), rsp_token_major(q, 1, 1)};
    assert_ok(rsp_attention_forward(attention, plan, NULL, &in, rsp_head_major(out, 4, 1), lse));
    assert_error(rsp_attention_forward(attention, plan, NULL, &in, rsp_token_major(out, 2, 1), NULL),
                 RSP_INVALID, "lse is NULL");
    assert_error(rsp_attention_forward(attention, plan, NULL, &in, rsp_token_major(out, 1, 1), lse),
                 RSP_INVALID, "rows of out overlap");
    assert_error(rsp_attention_forward(attention, plan, NULL, &in, in.q, lse), RSP_INVALID,
                 "out is the same memory as q");
    assert_error(
        rsp_attention_forward(attention, plan, NULL, &in, rsp_token_major((char *)out + 1, 2, 1), lse),
        RSP_INVALID, "aligned");
    assert_error(rsp_attention_backward(attention, plan, NULL, &in, NULL, NULL, NULL), RSP_INVALID,
                 "out is NULL");
    rsp_attention_destroy(attention);
    rsp_plan_destroy(plan);
}

static rsp_status leave_early(rsp_group *group, void *context) {
    if (group->rank == 2)
        return *(rsp_status *)context == RSP_OK ? RSP_OK : RSP_FAIL(RSP_SYSTEM, "the disk is full");
    return rsp_group_agree(group, RSP_OK);
}

TEST(nobody_waits_for_a_rank_that_has_ended) {
    assert_error(rsp_run_threads(5, leave_early, &(rsp_status){RSP_SYSTEM}), RSP_SYSTEM, "the disk is full");
    assert_error(rsp_run_threads(5, leave_early, &(rsp_status){RSP_OK}), RSP_TRANSPORT, "rank 2 ended");
}

typedef struct outage {
    const problem *problem;
    checked_world *world;
    int64_t failing_send;
} outage;

static rsp_status solve_with_outage(rsp_group *threads, void *context) {
    const outage *o = context;
    checker checking = {
        .world = o->world, .rank = threads->rank, .fail_in = threads->rank == 1 ? o->failing_send : 0};
    rsp_group *group;
    RSP_TRY(rsp_group_create(&checking_transport, &checking, threads->rank, threads->degree, &group));
    answer got = answer_for(o->problem);
    rsp_status status = solve_on(group, &checking, o->problem, &got);
    answer_free(&got);
    rsp_group_destroy(group);
    return status == RSP_TRANSPORT && strstr(rsp_last_error(), "code 42")
               ? RSP_OK
               : RSP_FAIL(RSP_SYSTEM, "status %d: %s", status, rsp_last_error());
}

TEST(a_failed_transfer_ends_the_call_on_every_rank) {
    problem p = PROBLEM(3, 40);
    problem_fill(&p);
    for (int64_t send = 1; send <= 16; send++) {
        outage o = {&p, checked_world_create(), send};
        assert_ok(rsp_run_threads(3, solve_with_outage, &o));
        checked_world_destroy(o.world);
    }
    problem_free(&p);
}

/* Ranks 2 to 4 of five, reached through ranks 1 to 4. There are more values than one exchange carries. */
static rsp_status sum_in_a_part(rsp_group *group, void *context) {
    (void)context;
    enum { VALUES = 2 * RSP_MOST_SUMS + 1 };
    rsp_group *outer = NULL, *inner = NULL;
    if (group->rank < 2)
        return rsp_group_part(group, 2, 3, &outer) == RSP_INVALID
                   ? RSP_OK
                   : RSP_FAIL(RSP_SYSTEM, "an outsider joined");
    double values[VALUES];
    for (int i = 0; i < VALUES; i++) values[i] = i * group->rank;
    rsp_status status;
    RSP_TRY_OR_DONE(rsp_group_part(group, 1, 4, &outer));
    RSP_TRY_OR_DONE(rsp_group_part(outer, 1, 3, &inner));
    RSP_TRY_OR_DONE(rsp_all_reduce(inner, values, VALUES));
    for (int i = 0; i < VALUES; i++)
        if (values[i] != i * (2 + 3 + 4)) status = RSP_FAIL(RSP_SYSTEM, "value %d is %g", i, values[i]);
done:
    rsp_group_destroy(inner), rsp_group_destroy(outer);
    return status;
}

TEST(a_part_of_a_part_sums_its_own_ranks) { assert_ok(rsp_run_threads(5, sum_in_a_part, NULL)); }

static rsp_status send_past_the_last(rsp_group *group, void *context) {
    rsp_transfer transfer;
    if (group->rank == 1) return rsp_start_send(group, &transfer, 3, context, 1);
    return rsp_group_agree(group, RSP_OK);
}

TEST(a_transfer_with_no_such_rank_ends_every_rank) {
    assert_true(rsp_run_threads(3, send_past_the_last, &(char){0}) != RSP_OK);
    assert_non_null(strstr(rsp_last_error(), "rank 1 of 3 cannot exchange 1 bytes with rank 3"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(collectives_sum_in_rank_order),
        cmocka_unit_test(ranks_that_differ_are_told_in_what),
        cmocka_unit_test(one_ranks_bad_input_is_every_ranks_error),
        cmocka_unit_test(tensors_that_would_be_misread_are_refused),
        cmocka_unit_test(nobody_waits_for_a_rank_that_has_ended),
        cmocka_unit_test(a_failed_transfer_ends_the_call_on_every_rank),
        cmocka_unit_test(a_part_of_a_part_sums_its_own_ranks),
        cmocka_unit_test(a_transfer_with_no_such_rank_ends_every_rank),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
