/* Each of the library's allocations and threads fails in turn, on one rank. That must be an error that says
 * so, and no crash or hang. The build with AddressSanitizer also finds leaks. */
#include <errno.h>
#include <pthread.h>

#include "plan/recurrence.h"
#include "support/solve.h"
#include "support/unit.h"

enum { VICTIM = 1, TOKENS = 9, HIDDEN = 4, VOCABULARY = 5 };

/* On an armed thread, counts down to the one that fails. */
static _Thread_local bool armed;
static int64_t left;

static bool is_refused(void) { return armed && --left == 0; }

__typeof__(posix_memalign) __real_posix_memalign, __wrap_posix_memalign;
__typeof__(realloc) __real_realloc, __wrap_realloc;
__typeof__(pthread_create) __real_pthread_create, __wrap_pthread_create;

int __wrap_posix_memalign(void **memory, size_t alignment, size_t bytes) {
    return is_refused() ? ENOMEM : __real_posix_memalign(memory, alignment, bytes);
}

void *__wrap_realloc(void *memory, size_t bytes) {
    return is_refused() ? NULL : __real_realloc(memory, bytes);
}

int __wrap_pthread_create(pthread_t *restrict thread, const pthread_attr_t *restrict attributes,
                          void *(*body)(void *), void *restrict argument) {
    return is_refused() ? ENOMEM : __real_pthread_create(thread, attributes, body, argument);
}

typedef struct trial {
    rsp_status (*work)(rsp_group *group, const problem *p);
    const problem *problem;
    bool arms_the_caller; /* which starts the ranks, and is rank 0 */
} trial;

static rsp_status run_rank(rsp_group *group, void *context) {
    const trial *t = context;
    if (!t->arms_the_caller) armed = rsp_group_rank(group) == VICTIM;
    return t->work(group, t->problem);
}

static void fail_each_in_turn(trial t) {
    for (int64_t turn = 1;; turn++) {
        left = turn, armed = t.arms_the_caller;
        rsp_status status = rsp_run_threads(t.problem->degree, run_rank, &t);
        armed = false;
        if (left > 0) {
            assert_ok(status);
            assert_true(turn > 5);
            return;
        }
        REQUIRE(status != RSP_OK && strstr(rsp_last_error(), "memory"),
                "allocation %" PRId64 ": status %d, %s", turn, status, rsp_last_error());
    }
}

static rsp_status attend(rsp_group *group, const problem *p) {
    answer got = answer_for(p);
    rsp_status status = solve_on(group, NULL, p, &got);
    answer_free(&got);
    return status;
}

static bool scattered(void *context, int64_t query, int64_t key) { return (void)context, (query + key) % 3; }

TEST(in_masks_layouts_plans_and_attention) {
    for (int kind = RSP_LAYOUT_AUTO; kind <= RSP_LAYOUT_CUSTOM; kind++) {
        problem p = PROBLEM(3, 40, 7, 19);
        p.layout = (rsp_layout_kind)kind, p.plan.strategy = (rsp_strategy)(kind % 5), p.shape.heads = 3;
        p.plan.exact = kind == 1, p.predicate = kind == 2 ? scattered : NULL, p.threads = kind == 3 ? 3 : 1;
        p.has_parents = kind == 4, p.parents[0] = -1, p.mask.window_left = kind % 2 ? 11 : -1;
        if (kind == 5)
            p.has_slices = true, p.documents = p.slice_count = 1,
            p.slices[0] = (rsp_slice){0, 40, 0, 40, -9, 0, 0};
        problem_fill(&p);
        fail_each_in_turn((trial){attend, &p, false});
        problem_free(&p);
    }
}

static rsp_status verify(rsp_group *group, const problem *p) {
    return rsp_group_rank(group) == 0 ? verify_problem(p) : RSP_OK;
}

TEST(in_starting_ranks_and_in_the_verifier) {
    problem p = PROBLEM(3, 30, 7);
    problem_fill(&p);
    fail_each_in_turn((trial){verify, &p, true});
    problem_free(&p);
}

static rsp_status plan_a_recurrence(rsp_group *group, const problem *p) {
    const rsp_mask_options shared = {sizeof shared, true, -1, -1, .parents = (int64_t[]){-1, 0, 0},
                                     .chunk = 7};
    rsp_plan_options options = RSP_PLAN_DEFAULTS;
    options.recurrent_layers = 3;
    rsp_mask *mask;
    rsp_layout *layout = NULL;
    rsp_recurrence *steps = NULL;
    rsp_status status;
    RSP_TRY(rsp_mask_from_documents(p->lengths, p->documents, &shared, &mask));
    RSP_TRY_OR_DONE(rsp_layout_create(RSP_LAYOUT_AUTO, (const rsp_mask *[]){mask}, 1, p->degree, &p->shape,
                                      &options, &layout));
    status = rsp_recurrence_create(mask, layout, rsp_group_rank(group), 3, 4, &steps);
done:
    rsp_recurrence_destroy(steps), rsp_layout_destroy(layout), rsp_mask_destroy(mask);
    return status;
}

TEST(in_the_steps_of_recurrent_layers) {
    problem p = PROBLEM(3, 40, 7, 19);
    fail_each_in_turn((trial){plan_a_recurrence, &p, false});
}

static rsp_status predict(const rsp_terms *terms, float *logprobs) {
    static const float states[TOKENS * HIDDEN], weight[VOCABULARY * HIDDEN];
    static const int64_t targets[TOKENS];
    float d_states[TOKENS * HIDDEN] = {0}, d_weight[VOCABULARY * HIDDEN] = {0};
    const rsp_terms_summary *summary = rsp_terms_summarize(terms);
    rsp_predictions in = RSP_PREDICTIONS_DEFAULTS;
    in.tokens = TOKENS, in.vocabulary = VOCABULARY, in.hidden = HIDDEN, in.states = states,
    in.weight = weight;
    in.count = summary->count, in.rows = summary->row_of, in.targets = targets;
    rsp_head *head;
    RSP_TRY(rsp_head_create(NULL, &head));
    rsp_status status = rsp_logprobs_forward(head, &in, logprobs, NULL);
    if (status == RSP_OK)
        status =
            rsp_logprobs_backward(head, &in, logprobs, NULL, &(rsp_head_gradients){d_states, d_weight, NULL});
    rsp_head_destroy(head);
    return status;
}

static rsp_status take_losses(rsp_group *group, const problem *p) {
    const rsp_run runs[] = {{0, 3, 0}, {3, 6, 1}, {6, TOKENS, 2}};
    const rsp_response responses[] = {{2, 3, 1}, {5, 4, 1}};
    float logprobs[TOKENS] = {0}, spare[TOKENS], advantages[] = {1, -1};
    rsp_objective objective = RSP_OBJECTIVE_DEFAULTS;
    rsp_metrics metrics;
    rsp_layout *layout;
    rsp_terms *terms = NULL;
    rsp_status status;
    objective.kind = RSP_OBJECTIVE_GSPO;
    RSP_TRY(rsp_layout_from_runs(TOKENS, p->degree, runs, 3, &layout));
    RSP_TRY_OR_DONE(rsp_terms_create(layout, rsp_group_rank(group), responses, 2, NULL, &terms));
    RSP_TRY_OR_DONE(predict(terms, logprobs));
    RSP_TRY_OR_DONE(rsp_loss(group, terms, &objective, &(rsp_loss_inputs){logprobs, .advantages = advantages},
                             spare, NULL, &metrics));
    RSP_TRY_OR_DONE(rsp_sample_sums(group, terms, logprobs, spare));
    RSP_TRY_OR_DONE(rsp_reduce(group, terms, RSP_REDUCE_SAMPLE, 0, logprobs, spare, &metrics.loss));
    RSP_TRY_OR_DONE(rsp_whiten(group, logprobs, rsp_terms_summarize(terms)->count));
    status = rsp_terms_unshard(group, terms, logprobs, sizeof *logprobs, spare);
done:
    rsp_terms_destroy(terms), rsp_layout_destroy(layout);
    return status;
}

TEST(in_logprobs_and_losses) {
    problem p = PROBLEM(3, TOKENS);
    fail_each_in_turn((trial){take_losses, &p, false});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(in_masks_layouts_plans_and_attention),
        cmocka_unit_test(in_starting_ranks_and_in_the_verifier),
        cmocka_unit_test(in_the_steps_of_recurrent_layers),
        cmocka_unit_test(in_logprobs_and_losses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
