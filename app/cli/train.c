/* ringspan train: reads and checks everything, on every rank, before anything is written. */
#include "cli/run_folder.h"
#include "cli/settings.h"
#include "cli/train_data.h"
#include "io/message.h"
#include "train/loop.h"
#include "train/rewind.h"
#include "train/stop_tokens.h"

typedef struct job {
    options *given; /* with what a checkpoint hands down */
    inputs in;
    model_description description;
    record_counts counts;
    inventory eval_data;
    json *settings;
    run_folder folder;
} job;

static rsp_status find_start(job *j) {
    options resolved = *j->given;
    resolved.cp = j->in.launch.cp;
    RSP_TRY(settings_make(&resolved, TRAIN, &j->settings));
    return j->given->resume ? run_folder_examine(&j->folder, j->given, j->settings, &j->in) : RSP_OK;
}

static rsp_status find_chat_template(const inventory *data, const char **template) {
    *template = NULL;
    for (int64_t i = 0; i < data->sources.count; i++) {
        const char *own = corpus_chat_template(data->sources.items[i].data);
        if (own && *template && strcmp(own, *template) != 0)
            return RSP_FAIL(RSP_INVALID,
                            "the --data were prepared with different chat templates, and a model has "
                            "one; --field chat_template=ignore keeps the model's own");
        if (own) *template = own;
    }
    return RSP_OK;
}

/* The saved model has the length, the stop tokens and the template that it is trained with. */
static rsp_status describe_model(job *j) {
    source_model *model = &j->in.model;
    const inventory *data = &j->in.data;
    const char *template;
    RSP_TRY(rope_lengthen(data->longest_piece, model->config_json, &model->config));
    RSP_TRY(description_read(model->folder, model->base_folder, model->config_json, &j->description));
    RSP_TRY(description_set_length(&j->description, model->own_positions,
                                   rsp_max(model->config.max_positions, data->longest_piece),
                                   data->longest_piece));
    RSP_TRY(add_stop_tokens(&j->description, data, model->config.vocabulary));
    RSP_TRY(find_chat_template(data, &template));
    return template ? description_set_chat_template(&j->description, template) : RSP_OK;
}

static rsp_status read_inputs(job *j) {
    const options *given = j->given;
    const launch *l = &j->in.launch;
    RSP_TRY(inputs_launch(given, TRAIN, &j->in));
    RSP_TRY(rsp_group_agree(l->group, l->leads ? run_folder_check(&j->folder, given) : RSP_OK));
    RSP_TRY(settings_inherit(l->group, j->folder.start.settings, j->given));
    RSP_TRY(inputs_open_model(given, TRAIN, &j->in));
    RSP_TRY(inputs_agree_on_data(&j->in, &j->in.data, read_training_data(given, &j->in, &j->counts)));
    RSP_TRY(inputs_agree_on_data(&j->in, &j->eval_data, read_evaluation_data(given, &j->in, &j->eval_data)));
    RSP_TRY(rsp_group_agree(l->group, l->leads ? find_start(j) : RSP_OK));
    RSP_TRY(rsp_group_agree(l->group, l->leads ? describe_model(j) : RSP_OK));
    if (!l->group) return RSP_OK;
    RSP_TRY(rsp_broadcast(l->group, &j->folder.only_converts, sizeof j->folder.only_converts));
    RSP_TRY(rsp_broadcast(l->group, &j->folder.start.step, sizeof j->folder.start.step));
    return rsp_broadcast(l->group, &j->folder.is_finished, sizeof j->folder.is_finished);
}

static training make_training(const job *j) {
    const options *given = j->given;
    training run = {.source = &j->in.model,
                    .learner = inputs_learner(given, &j->in),
                    .optimizer = given->optimizer,
                    .data = &j->in.data,
                    .eval_data = j->eval_data.sources.count > 0 ? &j->eval_data : NULL,
                    .routine = given->routine,
                    .has_ref_logprobs = j->counts.with_logprobs[REF_POLICY] == j->in.data.documents,
                    .out = given->out,
                    .save_type = given->save_type - 1,
                    .gradients_path = given->save_gradients ? j->folder.gradients : NULL,
                    .trace_path = given->trace ? j->folder.trace : NULL,
                    .resumes = given->resume,
                    .start = &j->folder.start,
                    .had_settings = j->folder.had_settings,
                    .only_converts = j->folder.only_converts,
                    .description = &j->description,
                    .settings = j->settings};
    run.learner.objective = given->objective;
    run.learner.objective.size = sizeof run.learner.objective;
    if (run.start->step > 0 || run.only_converts) run.learner.weights = NULL;
    run.eval_rows = run.learner.rows;
    run.eval_rows.keep = KEEP_NOTHING,
    run.eval_rows.most_row_tokens = inventory_most_row_tokens(&j->eval_data);
    return run;
}

static void describe(const job *j, const training *run) {
    const options *given = j->given;
    inputs_describe(&j->in);
    if (run->learner.rows.keep == KEEP_FOR_RECOMPUTING && given->recompute == RECOMPUTE_AUTO)
        message_print("note: recomputing activations in backward, since the run would not fit otherwise");
    if (given->optimizer.warmup_steps >= given->optimizer.steps)
        message_print("warning: the run ends within its warm-up, so the rate never reaches --lr");
    if (given->packing.rows_per_step < given->dp)
        message_print("warning: --global-batch-size is %" PRId64 ", so %" PRId64 " of the %" PRId64
                      " replicas get no row",
                      given->packing.rows_per_step, given->dp - given->packing.rows_per_step, given->dp);
    warn_of_data(given, &j->in, &j->counts, &j->eval_data);
}

static rsp_status train(job *j) {
    const options *given = j->given;
    const launch *l = &j->in.launch;
    RSP_TRY(read_inputs(j));
    if (j->folder.is_finished)
        return rsp_group_agree(l->group,
                               l->leads && !given->dry_run ? remove_run_drafts(given->out) : RSP_OK);
    training run = make_training(j);
    RSP_TRY(rsp_group_agree(l->group, learner_check(&run.learner, l->cp)));

    memory_plan memory = {&run.learner, run.eval_data ? &run.eval_rows : NULL, given->recompute,
                          given->max_memory, .order_bytes = packer_order_bytes(run.data)};
    memory_plan_make(&memory, l);
    if (given->dry_run && l->leads) memory_plan_print(&memory, l);
    RSP_TRY(rsp_group_agree(l->group, memory_plan_check(&memory, l)));
    if (l->leads) describe(j, &run);
    if (given->dry_run) return RSP_OK;
    RSP_TRY(rsp_group_agree(l->group, l->leads ? run_folder_claim(&j->folder, given) : RSP_OK));
    return launch_run(l, train_rank, &run);
}

rsp_status run_train(options *given) {
    job j = {.given = given};
    rsp_status status = train(&j);
    run_folder_free(&j.folder);
    description_free(&j.description);
    json_free(j.settings);
    inventory_free(&j.eval_data);
    inputs_free(&j.in);
    return status;
}
