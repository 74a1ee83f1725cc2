/* ringspan train: reads and checks everything, on every rank, before anything is written. */
#include <math.h>

#include "cli/inputs.h"
#include "io/file.h"
#include "io/hub.h"
#include "io/message.h"
#include "train/log.h"
#include "train/loop.h"

static bool holds(const char *outer, const char *inner) {
    size_t length = strlen(outer);
    return strncmp(outer, inner, length) == 0 && (inner[length] == '\0' || inner[length] == '/');
}

/* Found out now, a path that cannot be written costs no training. */
static rsp_status check_outputs(const options *given) {
    enum { OUTPUTS = 4 };
    char metrics[PATH_MAX], model[PATH_MAX], resolved[OUTPUTS][PATH_MAX];
    RSP_TRY(path_join(metrics, given->out, METRICS_FILE));
    RSP_TRY(path_join(model, given->out, MODEL_FOLDER));
    const char *const paths[OUTPUTS] = {metrics, model, given->trace, given->save_gradients};
    for (int i = 0; i < OUTPUTS; i++) {
        if (!paths[i]) continue;
        RSP_TRY(path_check_new(paths[i], resolved[i]));
        for (int j = 0; j < i; j++)
            if (paths[j] && (holds(resolved[i], resolved[j]) || holds(resolved[j], resolved[i])))
                return RSP_FAIL(RSP_INVALID, "%s would be in the way of %s; choose another name", paths[i],
                                paths[j]);
    }
    return RSP_OK;
}

static rsp_status check_record(const rsp_objective *objective, const document *record) {
    if (objective->kind != RSP_OBJECTIVE_LM && record->prompt == 0)
        return DOCUMENT_FAIL(record,
                             "grpo and gspo train on rollouts, which have prompt_ids and response_ids");
    if (objective->kind != RSP_OBJECTIVE_LM && isnan(record->advantage))
        return DOCUMENT_FAIL(record, "this rollout needs an advantage, or a reward and a group");
    if (objective->kl_coef > 0 && !record->has_logprobs[REF_POLICY])
        return DOCUMENT_FAIL(record,
                             "--kl-coef needs rollouts with ref_logprobs; ringspan score --add writes them");
    return RSP_OK;
}

static rsp_status read_rows(const options *given, inputs *in) {
    RSP_TRY(inputs_read_data(in, given->data,
                             (reading){.rollouts_first = given->objective.kind != RSP_OBJECTIVE_LM}));
    for (int64_t i = 0; i < in->data.documents.count; i++)
        RSP_TRY(check_record(&given->objective, &in->data.documents.items[i]));
    packing how = given->packing;
    how.copy_prompts |= given->plan.exact;
    return rows_init(&in->rows, &in->data, how);
}

/* The loss compares its own settings. */
static rsp_status agree_on_run(const options *given, const inputs *in) {
    const optimizer_settings *o = &given->optimizer;
    const rsp_fact facts[] = {
        {"--global-batch-size", RSP_COUNTED, .count = given->packing.rows_per_step},
        {"--seed", RSP_COUNTED, .count = given->packing.seed},
        {"--no-shuffle", RSP_HASHED, .hash = given->packing.in_order},
        {"--objective", RSP_HASHED, .hash = given->objective.kind},
        {"--steps", RSP_COUNTED, .count = o->steps},
        {"--lr", RSP_MEASURED, .measure = o->lr},
        {"--schedule", RSP_HASHED, .hash = o->schedule},
        {"--warmup-steps", RSP_COUNTED, .count = o->warmup_steps},
        {"--beta1", RSP_MEASURED, .measure = o->beta1},
        {"--beta2", RSP_MEASURED, .measure = o->beta2},
        {"--eps", RSP_MEASURED, .measure = o->epsilon},
        {"--weight-decay", RSP_MEASURED, .measure = o->weight_decay},
        {"--max-grad-norm", RSP_MEASURED, .measure = o->max_gradient_norm},
        {"--save-gradients", RSP_HASHED, .hash = given->save_gradients != NULL},
        {"--trace", RSP_HASHED, .hash = given->trace != NULL},
        {"--dry-run", RSP_HASHED, .hash = given->dry_run},
    };
    return rsp_agree_on(in->launch.group, RSP_OK, facts, RSP_COUNT(facts));
}

/* What a policy loss would do with these rollouts, but their maker hardly meant. */
static void warn_of_rollouts(const options *given, const inputs *in) {
    int64_t with_advantage = 0, without_old = 0;
    for (int64_t i = 0; i < in->data.documents.count; i++) {
        const document *record = &in->data.documents.items[i];
        with_advantage += !isnan(record->advantage) && record->advantage != 0;
        without_old += !record->has_logprobs[OLD_POLICY];
    }
    bool is_lm = given->objective.kind == RSP_OBJECTIVE_LM;
    if (is_lm && with_advantage > 0)
        message_print(
            "warning: --objective lm imitates every response, whatever its reward; see --objective grpo");
    if (!is_lm && with_advantage == 0)
        message_print("warning: every advantage is 0; a group needs rewards that differ");
    if (!is_lm && without_old > 0 && given->optimizer.steps > 1)
        message_print("warning: %" PRId64
                      " of the rollouts lack old_logprobs, so their ratio is 1 at every step "
                      "and nothing is clipped",
                      without_old);
}

static void describe(const options *given, const inputs *in, bool recompute) {
    const row_source *rows = &in->rows;
    inputs_describe(in);
    if (recompute && given->recompute == RECOMPUTE_AUTO)
        message_print("note: recomputing activations in backward, since the run would not fit otherwise");
    if (rows->overlong_documents > 0)
        message_print("warning: --overlong %s leaves out %" PRId64 " tokens of %" PRId64 " records",
                      given->packing.overlong == OVERLONG_DROP ? "drop" : "truncate", rows->lost_tokens,
                      rows->overlong_documents);
    if (given->optimizer.warmup_steps >= given->optimizer.steps)
        message_print("warning: the run ends within its warm-up, so the rate never reaches --lr");
    warn_of_rollouts(given, in);
}

static rsp_status train(const options *given, inputs *in) {
    const launch *l = &in->launch;
    RSP_TRY(launch_start(given->cp, given->threads, &in->launch));
    RSP_TRY(rsp_group_agree(l->group, l->leads ? check_outputs(given) : RSP_OK));
    RSP_TRY(source_model_open(l, given->model, HUB_TOKENIZER, &in->model));
    RSP_TRY(inputs_agree(given, in, read_rows(given, in)));
    RSP_TRY(agree_on_run(given, in));

    training run = {inputs_learner(given, in),
                    given->optimizer,
                    in->rows.packing,
                    &in->data,
                    in->model.folder,
                    given->out,
                    given->save_type - 1,
                    given->save_gradients,
                    given->trace};
    run.learner.objective = given->objective;
    run.learner.objective.size = sizeof run.learner.objective;
    RSP_TRY(rsp_group_agree(l->group, learner_check(&run.learner, l->degree)));

    memory_plan memory;
    memory_plan_make(l, in->model.parameter_count, given->recompute, given->max_memory, &run.learner,
                     &memory);
    if (given->dry_run && l->leads) memory_plan_print(&memory, l, &run.learner);
    RSP_TRY(rsp_group_agree(l->group, memory_plan_check(&memory, l, &run.learner, given->recompute)));
    if (l->leads) describe(given, in, run.learner.keep == KEEP_FOR_RECOMPUTING);
    if (given->dry_run) return RSP_OK;
    return launch_run(l, train_rank, &run);
}

rsp_status run_train(const options *given) {
    inputs in = {0};
    rsp_status status = train(given, &in);
    inputs_free(&in);
    return status;
}
