/* Implements `ringspan train`. Every rank reads and checks all the inputs before anything is written. */
#include <math.h>

#include "checkpoint/run_folder.h"
#include "checkpoint/stop_tokens.h"
#include "cli/commands.h"
#include "options/options.h"
#include "os/message.h"
#include "train/training.h"

/* Enough rows that those of similar work can be put in the same micro-batch. */
enum { EVALUATED_ROWS_PER_REPLICA = 16 };

typedef struct job {
    options *given; /* it also gets the settings that are inherited from a checkpoint */
    inputs in;
    training run;
    int64_t with_advantage, with_logprobs[POLICIES]; /* how many records have what a policy loss reads */
} job;

/* The data */

static rsp_status check_record(void *context, const document *record) {
    job *j = context;
    const rsp_objective *objective = &j->given->objective;
    bool has_advantage = !isnan(record->advantage) && record->advantage != 0;
    if (has_advantage && !options_have(j->given, "--objective") && j->given->conventions > 1)
        return DOCUMENT_FAIL(record,
                             "this rollout has a reward or an advantage; give --objective grpo or gspo to "
                             "learn from it, or --objective lm to imitate good and bad responses alike");
    if (objective->kind != RSP_OBJECTIVE_LM && record->prompt == 0)
        return DOCUMENT_FAIL(record,
                             "grpo and gspo train on rollouts, which have prompt_ids and response_ids");
    if (objective->kind != RSP_OBJECTIVE_LM && isnan(record->advantage))
        return DOCUMENT_FAIL(record, "this rollout needs an advantage, or a reward and a group");
    if (objective->kl_coef > 0 && !record->has_logprobs[REF_POLICY])
        return DOCUMENT_FAIL(record,
                             "--kl-coef needs rollouts with ref_logprobs; ringspan score --add writes them");
    j->with_advantage += has_advantage;
    for (policy p = 0; p < POLICIES; p++) j->with_logprobs[p] += record->has_logprobs[p];
    return RSP_OK;
}

static read_options options_for_data(const options *given, const inputs *in) {
    read_options how = inputs_for_reading(given, in);
    how.rollouts_first = given->objective.kind != RSP_OBJECTIVE_LM;
    return how;
}

static rsp_status add_source(job *j, rsp_range paths, double weight) {
    const options *given = j->given;
    corpus *data;
    read_options how = options_for_data(given, &j->in);
    how.takes_lone_split = false;
    if (how.rollouts_first && given->conventions > 1) how.grouping = given->grouping;
    RSP_TRY(corpus_open(given->sources.texts + paths.start, rsp_length(paths), how, &data));
    rsp_status status = corpus_visit(data, check_record, j);
    if (status != RSP_OK) return corpus_close(data), status;
    status = dataset_add(&j->in.data, data, weight);
    if (status == RSP_OK || given->source_weights.count == 0) return status;
    return RSP_FAIL(status, "--data %s: %s", given->sources.texts[paths.start], rsp_last_error());
}

static rsp_status read_training_data(job *j, const options *given, inputs *in) {
    int64_t paths = given->sources.count, weighted = given->source_weights.count;
    if (weighted > 0 && weighted != paths)
        return RSP_FAIL(RSP_INVALID,
                        "there are %" PRId64 " --data-weights for %" PRId64 " --data; give one for each",
                        weighted, paths);
    in->data.packing = given->packing;
    in->data.packing.copy_prompts |= given->plan.exact;
    if (weighted == 0) RSP_TRY(add_source(j, (rsp_range){0, paths}, 1));
    for (int64_t i = 0; i < weighted; i++)
        RSP_TRY(add_source(j, (rsp_range){i, i + 1}, given->source_weights.reals[i]));
    RSP_TRY(source_model_check_length(&in->model, in->data.longest_sample, "--seq-len"));
    return packing_summarize(&in->data, &in->packed);
}

static rsp_status check_has_target(const dataset *data) {
    packer rows;
    int64_t targets = 0;
    rsp_status status = packer_init(&rows, data);
    do {
        if (status == RSP_OK) status = packer_next_step(&rows);
        for (int64_t i = 0; status == RSP_OK && i < rows.rows.count; i++)
            targets += rows.rows.items[i].targets;
    } while (status == RSP_OK && targets == 0 && !packer_ended_epoch(&rows));
    packer_free(&rows);
    return status == RSP_OK && targets == 0 ? RSP_FAIL(RSP_INVALID, "--eval-data holds no target") : status;
}

static rsp_status read_evaluation_data(const options *given, const inputs *in, dataset *data) {
    corpus *opened;
    if (given->eval_data.count == 0 && (given->eval_every || given->eval_seq_len))
        return RSP_FAIL(RSP_INVALID, "%s needs --eval-data",
                        given->eval_seq_len ? "--eval-seq-len" : "--eval-every");
    if (given->eval_data.count == 0) return RSP_OK;
    read_options how = options_for_data(given, in);
    how.split = given->split == SPLIT_ALL ? SPLIT_ALL : SPLIT_HELD_OUT, how.takes_lone_split = true;
    RSP_TRY(corpus_open(given->eval_data.texts, given->eval_data.count, how, &opened));
    data->packing = (packing){.seq_len = given->eval_seq_len,
                              .rows_per_step = (int64_t)EVALUATED_ROWS_PER_REPLICA * in->launch.dp,
                              .copy_prompts = given->packing.copy_prompts || given->plan.exact,
                              .length_flag = "--eval-seq-len"};
    RSP_TRY(dataset_for_scoring(data, opened, given->packing.seq_len));
    RSP_TRY(source_model_check_length(&in->model, data->longest_sample, "--eval-seq-len"));
    return check_has_target(data);
}

/* Before the run */

static rsp_status find_start(job *j) {
    options resolved = *j->given;
    resolved.cp = j->in.launch.cp;
    RSP_TRY(settings_make(&resolved, TRAIN, &j->run.folder.settings));
    return j->given->resume ? run_folder_examine(&j->run.folder) : RSP_OK;
}

static rsp_status read_inputs(job *j) {
    inputs *in = &j->in;
    run_folder *folder = &j->run.folder;
    RSP_TRY(inputs_launch(j->given, TRAIN, in));
    rsp_group *group = in->launch.group;
    RSP_TRY(ON_ROOT(group, run_folder_check(folder)));
    RSP_TRY(settings_inherit(group, folder->start.settings, j->given));
    RSP_TRY(inputs_open_model(j->given, TRAIN, in));
    RSP_TRY(inputs_check_data(in, &in->data, read_training_data(j, j->given, in)));
    RSP_TRY(inputs_check_data(in, &j->run.eval_data, read_evaluation_data(j->given, in, &j->run.eval_data)));
    RSP_TRY(ON_ROOT(group, find_start(j)));
    RSP_TRY(ON_ROOT(group, side_files_prepare(&in->model, &in->data, &folder->side_files)));
    if (!group) return RSP_OK;
    RSP_TRY(rsp_broadcast(group, &folder->only_converts, sizeof folder->only_converts));
    RSP_TRY(rsp_broadcast(group, &folder->start.step, sizeof folder->start.step));
    return rsp_broadcast(group, &folder->is_finished, sizeof folder->is_finished);
}

static void configure(const job *j, training *run) {
    run->has_ref_logprobs = j->with_logprobs[REF_POLICY] == j->in.data.documents;
    run->engine = inputs_for_engine(j->given, &j->in);
    run->engine.objective = j->given->objective;
    run->engine.objective.size = sizeof run->engine.objective;
    run->engine.skips_initial_weights = run->folder.start.step > 0 || run->folder.only_converts;
    run->eval_rows = run->engine.rows;
    run->eval_rows.activations.keep = KEEP_NOTHING;
    run->eval_rows.most_row_tokens = dataset_most_row_tokens(&run->eval_data);
}

/* Warns about things that the run will do, but that the user probably did not intend. */
static void warn(const job *j) {
    const options *given = j->given;
    const dataset *data = &j->in.data;
    const activation_plan *chosen = &j->run.engine.rows.activations;
    if (chosen->keep == KEEP_FOR_RECOMPUTING && given->recompute == IF_NEEDED && given->offload != ALWAYS)
        message_print("note: recomputing activations in backward, since the run would not fit otherwise");
    if (chosen->offloaded_layers > 0 && given->offload == IF_NEEDED)
        message_print("note: offloading %" PRId64
                      " layer%s to the host, since the run would not fit otherwise",
                      chosen->offloaded_layers, plural(chosen->offloaded_layers));
    if (given->device == DEVICE_CUDA && chosen->tile_tokens < GPU_TILE_TOKENS)
        message_print("note: the MLP takes %" PRId64
                      " tokens at a time, since the run would not fit otherwise; that changes its rounding",
                      chosen->tile_tokens);
    if (given->optimizer.warmup_steps >= given->optimizer.steps)
        message_print("warning: the run ends within its warm-up, so the rate never reaches --lr");
    if (given->packing.rows_per_step < given->dp)
        message_print("warning: --global-batch-size is %" PRId64 ", so %" PRId64 " of the %" PRId64
                      " replicas get no row",
                      given->packing.rows_per_step, given->dp - given->packing.rows_per_step, given->dp);
    if (data->overlong_documents > 0)
        message_print("warning: --overlong %s leaves out %" PRId64 " tokens of %" PRId64 " records",
                      given->packing.overlong == OVERLONG_DROP ? "drop" : "truncate", data->lost_tokens,
                      data->overlong_documents);
    if (given->eval_seq_len == 0 && j->run.eval_data.longest_sample > given->packing.seq_len)
        message_print("note: documents of up to %" PRId64
                      " tokens are evaluated whole; --eval-seq-len would cut them",
                      j->run.eval_data.longest_sample);
    if (given->objective.kind == RSP_OBJECTIVE_LM) return;
    if (j->with_advantage == 0)
        message_print("warning: every advantage is 0; a group needs rewards that differ");
    if (j->with_logprobs[OLD_POLICY] < data->documents && given->optimizer.steps > 1)
        message_print("warning: %" PRId64
                      " of the rollouts lack old_logprobs, so their ratio is 1 at every step "
                      "and nothing is clipped",
                      data->documents - j->with_logprobs[OLD_POLICY]);
}

static rsp_status train(job *j) {
    const options *given = j->given;
    const launch *l = &j->in.launch;
    training *run = &j->run;
    RSP_TRY(read_inputs(j));
    if (run->folder.is_finished)
        return given->dry_run ? RSP_OK : ON_ROOT(l->group, run_folder_remove_temporaries(given->out));
    configure(j, run);
    /* A dry run for other GPUs is about rows of --seq-len, also if the data at hand is shorter. */
    if (given->machine != THIS_MACHINE) run->engine.rows.most_row_tokens = given->packing.seq_len;
    RSP_TRY(rsp_group_agree(l->group, engine_check(&run->engine, l->cp)));

    memory_plan memory = {&run->engine,      run->eval_data.sources.count > 0 ? &run->eval_rows : NULL,
                          given->recompute,  given->offload,
                          given->max_memory, .order_bytes = packer_order_bytes(&j->in.data)};
    RSP_TRY(rsp_group_agree(l->group, memory_plan_make(&memory, l)));
    if (given->dry_run && is_root(l->group)) memory_plan_print(&memory, l);
    RSP_TRY(rsp_group_agree(l->group, memory_plan_check(&memory, l)));
    if (is_root(l->group)) inputs_describe(&j->in), warn(j);
    if (given->dry_run) return RSP_OK;
    RSP_TRY(ON_ROOT(l->group, run_folder_claim(&run->folder)));
    return launch_run(l, train_rank, run);
}

rsp_status run_train(options *given) {
    job j = {given, .run = {given, .folder = {given, &j.in.model, .data = &j.in.data}}};
    rsp_status status = train(&j);
    run_folder_free(&j.run.folder);
    dataset_free(&j.run.eval_data);
    inputs_free(&j.in);
    return status;
}
