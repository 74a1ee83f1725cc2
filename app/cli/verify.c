/* ringspan verify: one row of random tokens in uneven documents, split and unsplit. */
#include <math.h>

#include "cli/options.h"

#include "io/message.h"
#include "train/source_model.h"

#define TOLERANCE 1e-3 /* rounding in fp32 stays far below it, and a wrong mask or sum far above */

enum { DOCUMENTS = 4 };

typedef struct check {
    learner_settings settings;
    dataset data;
    row_source rows;
} check;

static rsp_status make_row(check *c, int64_t tokens, int64_t seed) {
    for (int64_t i = 0; i < tokens; i++) {
        int32_t id = (int32_t)(rsp_hash(rsp_hash(0, (uint64_t)seed), (uint64_t)i) %
                               (uint64_t)c->settings.config->vocabulary);
        RSP_TRY(RSP_PUSH(c->data.ids, id));
        RSP_TRY(RSP_PUSH(c->data.labels, id));
    }
    const int64_t cuts[DOCUMENTS + 1] = {0, tokens / 7, tokens / 7 + 1, tokens - tokens / 5, tokens};
    for (int i = 0; i < DOCUMENTS; i++)
        RSP_TRY(RSP_PUSH(c->data.documents, (document){cuts[i + 1] - cuts[i], cuts[i], .eldest = i}));
    c->settings.most_row_tokens = tokens;
    return rows_init(&c->rows, &c->data, (packing){.seq_len = tokens, .in_order = true});
}

static rsp_status learn(learner *l, rsp_group *group, const learner_settings *settings, const check *c,
                        step_result *result) {
    RSP_TRY(learner_init(l, group, settings, NULL));
    RSP_TRY(learner_step(l, &c->data, c->rows.rows, 1, result));
    return learner_share(l, true);
}

/* The largest difference in a tensor's gradient, as a share of its largest element. */
static double difference_in(const named_tensor *tensor, const parameters *split, const parameters *whole) {
    const float *a = split->units.items[tensor->unit].gradients + tensor->offset,
                *b = whole->units.items[tensor->unit].gradients + tensor->offset;
    double difference = 0, largest = 0;
    for (int64_t i = 0; i < tensor->count; i++) {
        if (!isfinite(a[i]) || !isfinite(b[i])) return INFINITY;
        difference = fmax(difference, fabs((double)a[i] - b[i]));
        largest = fmax(largest, fabs((double)b[i]));
    }
    return difference > 0 ? difference / largest : 0;
}

static rsp_status compare(const learner *split, const learner *whole, double split_loss, double whole_loss) {
    const named_tensor *worst = whole->parameters.tensors.items;
    double most = 0, in_loss = fabs(split_loss - whole_loss);
    for (int64_t i = 0; i < whole->parameters.tensors.count; i++) {
        double difference =
            difference_in(&whole->parameters.tensors.items[i], &split->parameters, &whole->parameters);
        if (difference > most) most = difference, worst = &whole->parameters.tensors.items[i];
    }
    const rsp_plan_summary *plan = rsp_plan_summarize(split->sharder.plan);
    printf("loss at degree 1: %.7f\nloss at degree %d: %.7f (%s)\n", whole_loss, split->group->degree,
           split_loss, STRATEGY_NAMES[plan->strategy]);
    printf("difference in the loss: %.2e\n", in_loss);
    printf("largest difference in a gradient: %.2e of its tensor's largest element (%s)\n", most,
           worst->name);
    if (most <= TOLERANCE && in_loss <= TOLERANCE * fabs(whole_loss)) return puts("ok"), RSP_OK;
    return RSP_FAIL(RSP_SYSTEM, "the split run differs from the unsplit one by more than %g", TOLERANCE);
}

static rsp_status compare_with_unsplit(const check *c, const learner *split, double split_loss) {
    learner_settings settings = c->settings;
    settings.splitting = (splitting){RSP_LAYOUT_CONTIGUOUS, RSP_PLAN_DEFAULTS};
    rsp_group *alone;
    RSP_TRY(rsp_group_alone(&alone));
    learner whole;
    step_result result;
    rsp_status status = learn(&whole, alone, &settings, c, &result);
    if (status == RSP_OK) status = compare(split, &whole, split_loss, result.metrics.loss);
    learner_free(&whole);
    rsp_group_destroy(alone);
    return status;
}

static rsp_status verify_rank(rsp_group *group, void *context) {
    const check *c = context;
    learner split;
    step_result result;
    rsp_status status = learn(&split, group, &c->settings, c, &result);
    if (status == RSP_OK)
        status = rsp_group_agree(
            group, group->rank == 0 ? compare_with_unsplit(c, &split, result.metrics.loss) : RSP_OK);
    learner_free(&split);
    return status;
}

/* There is no optimizer, but rank 0 also holds the unsplit model. */
static rsp_status check_memory(const launch *l, const source_model *model, learner_settings *settings) {
    memory_plan plan;
    memory_plan_make(l, model->parameter_count, RECOMPUTE_OFF, 0, settings, &plan);
    int64_t unsplit = plan.parts[MODEL_STATE] + plan.parts[LOSS_CHUNK] +
                      activations_bytes(&model->config, settings->most_row_tokens, KEEP_ALL);
    int64_t needed = plan.total - plan.parts[OPTIMIZER_STATE] + unsplit / l->ranks_here;
    if (needed <= plan.allowed) return RSP_OK;
    char texts[2][BYTES_TEXT];
    return RSP_FAIL(RSP_INVALID,
                    "verify holds the model on each rank and once more unsplit, so a rank needs %s, but has "
                    "%s (%s); lower --cp or --tokens",
                    bytes_as_text((double)needed, texts[0]), bytes_as_text((double)plan.allowed, texts[1]),
                    plan.limit);
}

rsp_status run_verify(const options *given) {
    launch l;
    source_model model = {0};
    check c = {0};
    rsp_status status;
    RSP_TRY_OR_DONE(launch_start(given->cp, given->threads, &l));
    if (l.degree == 1)
        RSP_TRY_OR_DONE(
            RSP_FAIL(RSP_INVALID, "verify compares a split run with an unsplit one: give --cp 2 or more"));
    RSP_TRY_OR_DONE(source_model_open(&l, given->model, 0, &model));
    c.settings = options_learner(given, &l);
    c.settings.config = &model.config, c.settings.weights = model.weights;

    RSP_TRY_OR_DONE(rsp_group_agree(l.group, make_row(&c, given->tokens, given->packing.seed)));
    RSP_TRY_OR_DONE(rsp_group_agree(l.group, learner_check(&c.settings, l.degree)));
    RSP_TRY_OR_DONE(rsp_group_agree(l.group, check_memory(&l, &model, &c.settings)));
    status = launch_run(&l, verify_rank, &c);
done:
    rows_free(&c.rows);
    dataset_free(&c.data);
    source_model_close(&model);
    launch_free(&l);
    return status;
}
