/* Terms, reductions and objectives on known cases, and what they send. tests/program/test_objectives.py
 * compares them with PyTorch. */
#include "support/checking_transport.h"
#include "support/unit.h"

enum { MOST_RANKS = 8, MOST_SAMPLES = 40, MOST_ENTRIES = 40000 };

/* Responses back to back behind one token, on a contiguous layout. Arrays are by entry. */
typedef struct batch {
    int degree;
    int64_t samples, lengths[MOST_SAMPLES];
    const bool *mask;
    const float *logprobs, *old, *ref, *term_advantages, *advantages;
    rsp_objective objective;
    rsp_status (*work)(struct batch *b, rsp_group *group, const rsp_terms *terms, float *own);
    /* Results. */
    float by_entry[MOST_RANKS][MOST_ENTRIES];
    rsp_metrics metrics[MOST_RANKS];
    checker checkers[MOST_RANKS];
} batch;

static const float *shard_of(const rsp_terms *terms, const float *by_entry, float *own) {
    return by_entry && rsp_terms_shard(terms, by_entry, sizeof *own, own) == RSP_OK ? own : NULL;
}

/* `own` has the log-probs, and room for four more arrays. Leaves the gradient there. */
static rsp_status take_loss(batch *b, rsp_group *group, const rsp_terms *terms, float *own) {
    float *more = own + MOST_ENTRIES, *d_logprobs = more + 3 * (int64_t)MOST_ENTRIES;
    rsp_loss_inputs in = {.logprobs = own,
                          .old_logprobs = shard_of(terms, b->old, more),
                          .ref_logprobs = shard_of(terms, b->ref, more + MOST_ENTRIES),
                          .advantages = b->advantages,
                          .term_advantages =
                              shard_of(terms, b->term_advantages, more + 2 * (int64_t)MOST_ENTRIES)};
    RSP_TRY(rsp_loss(group, terms, &b->objective, &in, d_logprobs, NULL, &b->metrics[rsp_group_rank(group)]));
    memcpy(own, d_logprobs, MOST_ENTRIES * sizeof *own);
    return RSP_OK;
}

static rsp_status make_terms(const batch *b, int rank, rsp_terms **terms) {
    rsp_response responses[MOST_SAMPLES];
    rsp_run runs[MOST_RANKS];
    int64_t tokens = 0;
    for (int64_t i = 0; i < b->samples; tokens += b->lengths[i++])
        responses[i] = (rsp_response){tokens + 1, b->lengths[i], tokens};
    for (int i = 0; i < b->degree; i++)
        runs[i] = (rsp_run){tokens * i / b->degree, tokens * (i + 1) / b->degree, i};
    rsp_layout *layout;
    RSP_TRY(rsp_layout_from_runs(tokens, b->degree, runs, b->degree, &layout));
    rsp_status status = rsp_terms_create(layout, rank, responses, b->samples, b->mask, terms);
    rsp_layout_destroy(layout);
    return status;
}

static rsp_status run_rank(rsp_group *threads, void *context) {
    batch *b = context;
    int rank = rsp_group_rank(threads);
    rsp_group *counted = NULL;
    rsp_terms *terms = NULL;
    float *own = zeros(5 * (int64_t)MOST_ENTRIES, sizeof *own);
    rsp_status status;
    RSP_TRY_OR_DONE(rsp_group_create(&checking_transport, &b->checkers[rank], rank, b->degree, &counted));
    RSP_TRY_OR_DONE(make_terms(b, rank, &terms));
    shard_of(terms, b->logprobs, own);
    RSP_TRY_OR_DONE(b->work(b, counted, terms, own));
    status = rsp_terms_unshard(threads, terms, own, sizeof *own, b->by_entry[rank]);
done:
    rsp_terms_destroy(terms), rsp_group_destroy(counted), free(own);
    return status;
}

static rsp_status run(batch *b) {
    checked_world *world = checked_world_create();
    for (int rank = 0; rank < b->degree; rank++) b->checkers[rank] = (checker){.world = world, .rank = rank};
    rsp_status status = rsp_run_threads(b->degree, run_rank, b);
    checked_world_destroy(world);
    return status;
}

static batch *batch_of(int degree, rsp_objective_kind kind, int64_t first, int64_t second,
                       const float *logprobs) {
    static batch b;
    b = (batch){degree,
                1 + (second > 0),
                {first, second},
                .logprobs = logprobs,
                .objective = RSP_OBJECTIVE_DEFAULTS,
                .work = take_loss};
    b.objective.kind = kind;
    return &b;
}

#define FLOATS(...) ((const float[]){__VA_ARGS__})
#define EXPECT(b, total, ...) expect(b, total, FLOATS(__VA_ARGS__), RSP_COUNT(FLOATS(__VA_ARGS__)))

static void expect(batch *b, double total, const float *by_entry, int64_t count) {
    assert_ok(run(b));
    for (int rank = 0; rank < b->degree; rank++) {
        assert_near(b->metrics[rank].loss, total, 1e-6);
        for (int64_t i = 0; i < count; i++) assert_near(b->by_entry[rank][i], by_entry[i], 1e-5);
    }
}

static rsp_status reduce(batch *b, rsp_group *group, const rsp_terms *terms, float *own) {
    return rsp_reduce(group, terms, b->objective.reduction, b->objective.step_count, own, own,
                      &b->metrics[rsp_group_rank(group)].loss);
}

TEST(the_mean_is_no_mean_of_means) {
    batch *b = batch_of(2, RSP_OBJECTIVE_LM, 4, 4, FLOATS(1, NAN, NAN, NAN, 3, 3, 3, NAN));
    b->mask = (bool[]){1, 0, 0, 0, 1, 1, 1, 0}, b->work = reduce;
    EXPECT(b, 2.5, 0.25F, 0, 0, 0, 0.25F, 0.25F, 0.25F, 0);
    b->samples = 1, b->objective.step_count = 4; /* the first of two micro-batches */
    EXPECT(b, 0.25, 0.25F, 0, 0, 0);
    b->objective.reduction = RSP_REDUCE_SAMPLE, b->objective.step_count = 0, b->samples = 2;
    b->mask = (bool[]){0, 0, 0, 0, 1, 1, 1, 0}; /* a fully masked sample counts */
    EXPECT(b, 1.5, 0, 0, 0, 0, 1 / 6.0F, 1 / 6.0F, 1 / 6.0F, 0);
}

/* Hidden size 1, states 1, a head of zeros. A rank's share goes behind its entries. */
static rsp_status learn_head(batch *b, rsp_group *group, const rsp_terms *terms, float *own) {
    const rsp_terms_summary *s = rsp_terms_summarize(terms);
    const float states[8] = {1, 1, 1, 1, 1, 1, 1, 1}, weight[16] = {0};
    const int64_t targets[8] = {3, 3, 3, 3, 3, 3, 3, 3};
    rsp_predictions p = {sizeof p, 8, 16, 1, states, weight, NULL, 1, s->count, s->row_of, targets};
    rsp_head_gradients gradients = {.weight = b->by_entry[rsp_group_rank(group)] + 8};
    rsp_head *head;
    RSP_TRY(rsp_head_create(NULL, &head));
    rsp_status status = rsp_logprobs_forward(head, &p, own, NULL);
    if (status == RSP_OK) status = take_loss(b, group, terms, own);
    if (status == RSP_OK) status = rsp_logprobs_backward(head, &p, own, NULL, &gradients);
    rsp_head_destroy(head);
    return status;
}

TEST(the_gradient_is_not_off_by_the_degree) {
    for (int degree = 1; degree <= 8; degree++) {
        batch *b = batch_of(degree, RSP_OBJECTIVE_LM, 8, 0, NULL);
        b->work = learn_head;
        EXPECT(b, 2.772589, -0.125F);
        for (int id = 0; id < 16; id++) {
            double sum = 0;
            for (int rank = 0; rank < degree; rank++) sum += b->by_entry[rank][8 + id];
            assert_near(sum, id == 3 ? -0.9375 : 0.0625, 1e-6);
        }
    }
}

TEST(a_masked_term_is_skipped) {
    batch *b = batch_of(2, RSP_OBJECTIVE_GRPO, 3, 0, FLOATS(-1, -1e10F, -1));
    b->ref = FLOATS(-1.5F, 0, NAN), b->mask = (bool[]){1, 0, 0}, b->advantages = FLOATS(0),
    b->objective.kl_coef = 1;
    EXPECT(b, 0.106531, 0.393469F, 0, 0);
    b->mask = (bool[]){0, 0, 0};
    EXPECT(b, 0, 0, 0, 0);
    b->mask = (bool[]){1, 0, 1};
    assert_error(run(b), RSP_INVALID, "rank 1: ref_logprobs has nan on an unmasked token of sample 0");
}

TEST(both_reductions_of_the_clipped_loss) {
    batch *b =
        batch_of(2, RSP_OBJECTIVE_GRPO, 3, 2, FLOATS(logf(1.5F), logf(0.5F), 0, logf(1.5F), logf(0.5F)));
    b->old = FLOATS(0, 0, 0, 0, 0), b->advantages = FLOATS(1, -1);
    EXPECT(b, -0.08, 0, -0.1F, -0.2F, 0.3F, 0);
    b->objective.reduction = RSP_REDUCE_SAMPLE;
    EXPECT(b, 0.125, 0, -0.5F / 6, -1 / 6.0F, 1.5F / 4, 0);
}

TEST(advantages_by_term_and_ratios_that_overflow) {
    batch *b = batch_of(3, RSP_OBJECTIVE_GRPO, 4, 0, FLOATS(0, 0, 0, 0));
    b->old = FLOATS(-1e9F, -1e9F, -1e9F, 0), b->term_advantages = FLOATS(1, 0, -1, 2),
    b->objective.dual_clip = 3;
    EXPECT(b, (-1.2 + 3 - 2) / 4, 0, 0, 0, -0.5F);
    b->objective.kind = RSP_OBJECTIVE_GSPO;
    assert_error(run(b), RSP_INVALID, "gspo needs advantages by sample");
}

TEST(the_sequence_ratio_spans_the_ranks) {
    batch *b = batch_of(2, RSP_OBJECTIVE_GSPO, 4, 0, FLOATS(0.4F, 0, 0, 0));
    b->old = FLOATS(0, 0, 0, 0), b->advantages = FLOATS(-1);
    EXPECT(b, 1.105171, 1.105171F / 4, 1.105171F / 4, 1.105171F / 4, 1.105171F / 4);
}

static rsp_status whiten(batch *b, rsp_group *group, const rsp_terms *terms, float *own) {
    float sums[2];
    RSP_TRY(rsp_sample_sums(group, terms, own, sums));
    b->metrics[rsp_group_rank(group)].loss = 100 * sums[0] + sums[1];
    return rsp_whiten(group, own, rsp_terms_summarize(terms)->count);
}

TEST(sums_and_whitening_span_the_ranks) {
    for (int degree = 2; degree <= 5; degree += 3) {
        batch *b = batch_of(degree, RSP_OBJECTIVE_LM, 3, 1, FLOATS(1, 2, 3, 4));
        b->work = whiten;
        EXPECT(b, 604, -1.161895F, -0.387298F, 0.387298F, 1.161895F);
    }
}

/* An all-reduce moves each float to its slice's rank and back. */
TEST(the_loss_sends_the_same_few_bytes_at_any_length) {
    static const float nothing[MOST_ENTRIES];
    for (rsp_objective_kind kind = RSP_OBJECTIVE_LM; kind <= RSP_OBJECTIVE_GSPO; kind++) {
        for (int64_t length = 1; length <= 1000; length *= 1000) {
            batch *b = batch_of(5, kind, 0, 0, nothing);
            b->samples = MOST_SAMPLES, b->old = b->ref = nothing, b->objective.kl_coef = 1;
            b->advantages = kind == RSP_OBJECTIVE_LM ? NULL : nothing;
            for (int i = 0; i < MOST_SAMPLES; i++) b->lengths[i] = length;
            assert_ok(run(b));
            int64_t sent = 0, for_samples = kind == RSP_OBJECTIVE_GSPO ? 2 * MOST_SAMPLES * 4 : 0;
            for (int rank = 0; rank < 5; rank++) sent += b->checkers[rank].bytes_sent;
            assert_int_equal(sent, (5 - 1) * (5 * (int64_t)56 + for_samples));
        }
    }
}

static rsp_status disagree(batch *b, rsp_group *group, const rsp_terms *terms, float *own) {
    rsp_objective objective = b->objective;
    if (rsp_group_rank(group) == 2) objective.kind = RSP_OBJECTIVE_GSPO;
    rsp_loss_inputs in = {.logprobs = own, .advantages = b->advantages};
    rsp_status status = rsp_loss(group, terms, &objective, &in, NULL, NULL, NULL);
    if (status != RSP_MISMATCH || !strstr(rsp_last_error(), "ranks 0 and 2 differ in the objective"))
        return RSP_FAIL(RSP_INVALID, "not refused: %s", rsp_last_error());
    in.old_logprobs = rsp_group_rank(group) == 2 ? own : NULL;
    if (rsp_loss(group, terms, &b->objective, &in, NULL, NULL, NULL) != RSP_MISMATCH)
        return RSP_FAIL(RSP_INVALID, "old log-probs on one rank were not refused");
    return take_loss(b, group, terms, own);
}

TEST(ranks_that_disagree_all_fail_and_can_go_on) {
    batch *b = batch_of(3, RSP_OBJECTIVE_GRPO, 2, 0, FLOATS(-1, -2));
    b->advantages = FLOATS(1), b->work = disagree;
    EXPECT(b, -1, -0.5F, -0.5F);
}

TEST(a_shared_prompts_last_token_has_two_terms_in_any_order_of_runs) {
    rsp_layout *layout;
    rsp_terms *terms;
    assert_ok(rsp_layout_from_runs(7, 2, (rsp_run[]){{5, 7, 0}, {0, 3, 0}, {3, 5, 1}}, 3, &layout));
    assert_ok(rsp_terms_create(layout, 0, (rsp_response[]){{3, 2, 2}, {5, 2, 2}}, 2, NULL, &terms));
    const rsp_terms_summary *s = rsp_terms_summarize(terms);
    assert_true(s->count == 3 && s->targets == 4);
    assert_memory_equal(s->row_of, ((int64_t[]){4, 4, 0}), 3 * sizeof(int64_t));
    assert_memory_equal(s->entry_of, ((int64_t[]){0, 2, 3}), 3 * sizeof(int64_t));
    assert_error(rsp_sample_sums(NULL, terms, FLOATS(0, 0, 0), (float[2]){0}), RSP_INVALID,
                 "for rank 0 of 2");
    rsp_terms_destroy(terms);
    assert_error(rsp_terms_create(layout, 0, &(rsp_response){0, 2, -1}, 1, NULL, &terms), RSP_INVALID,
                 "needs a prompt");
    assert_error(rsp_terms_create(layout, 0, &(rsp_response){5, 4, 4}, 1, NULL, &terms), RSP_INVALID,
                 "sequence has 7");
    rsp_layout_destroy(layout);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_mean_is_no_mean_of_means),
        cmocka_unit_test(the_gradient_is_not_off_by_the_degree),
        cmocka_unit_test(a_masked_term_is_skipped),
        cmocka_unit_test(both_reductions_of_the_clipped_loss),
        cmocka_unit_test(advantages_by_term_and_ratios_that_overflow),
        cmocka_unit_test(the_sequence_ratio_spans_the_ranks),
        cmocka_unit_test(sums_and_whitening_span_the_ranks),
        cmocka_unit_test(the_loss_sends_the_same_few_bytes_at_any_length),
        cmocka_unit_test(ranks_that_disagree_all_fail_and_can_go_on),
        cmocka_unit_test(a_shared_prompts_last_token_has_two_terms_in_any_order_of_runs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
