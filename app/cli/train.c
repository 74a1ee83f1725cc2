/* ringspan train: reads and checks everything, on every rank, before anything is written. */
#include "cli/options.h"
#include "io/file.h"
#include "io/hub.h"
#include "io/message.h"
#include "train/log.h"
#include "train/loop.h"
#include "train/source_model.h"

typedef struct inputs {
    launch launch;
    source_model model;
    dataset data;
    row_source rows; /* of the first pass */
} inputs;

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

static rsp_status read_rows(const options *given, inputs *in) {
    RSP_TRY(dataset_read(given->data, in->model.folder, in->model.config.vocabulary, &in->data));
    return rows_init(&in->rows, &in->data, given->packing);
}

static uint64_t hash_data(const inputs *in) {
    int64_t bytes = in->data.ids.count * (int64_t)sizeof(int32_t);
    uint64_t hash =
        rsp_hash_bytes(rsp_hash_bytes(0, in->data.ids.items, bytes), in->data.labels.items, bytes);
    return rsp_hash_bytes(hash, in->rows.pieces.items, in->rows.pieces.count * (int64_t)sizeof(rsp_range));
}

/* A launcher can give its ranks different flags, and their machines different files. */
static rsp_status agree_on_run(const options *given, const inputs *in, rsp_status status) {
    if (!in->launch.group) return status;
    const optimizer_settings *o = &given->optimizer;
    const rsp_fact facts[] = {
        {"--seq-len", RSP_COUNTED, .count = given->packing.seq_len},
        {"the data's number of tokens", RSP_COUNTED, .count = in->rows.tokens},
        {"the data", RSP_HASHED, .hash = status == RSP_OK ? hash_data(in) : 0},
        {"--global-batch-size", RSP_COUNTED, .count = given->packing.rows_per_step},
        {"--seed", RSP_COUNTED, .count = given->packing.seed},
        {"--no-shuffle", RSP_HASHED, .hash = given->packing.in_order},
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
    return rsp_agree_on(in->launch.group, status, facts, RSP_COUNT(facts));
}

static const char *plural(int64_t count) { return count == 1 ? "" : "s"; }

static void describe(const options *given, const inputs *in, bool recompute) {
    const row_source *rows = &in->rows;
    const launch *l = &in->launch;
    int64_t documents = in->data.documents.count;
    message_print("%.1fM parameters; %" PRId64 " tokens in %" PRId64 " document%s, %" PRId64
                  " row%s a pass; %d rank%s of %d thread%s%s",
                  (double)in->model.parameter_count / 1e6, rows->tokens, documents, plural(documents),
                  rows->row_count, plural(rows->row_count), l->degree, plural(l->degree), l->threads,
                  plural(l->threads), l->group ? " over MPI" : "");
    if (recompute && given->recompute == RECOMPUTE_AUTO)
        message_print("note: recomputing activations in backward, since the run would not fit otherwise");
    if (rows->overlong_documents > 0)
        message_print("warning: --overlong %s leaves out %" PRId64 " tokens of %" PRId64 " records",
                      given->packing.overlong == OVERLONG_DROP ? "drop" : "truncate", rows->lost_tokens,
                      rows->overlong_documents);
    if (given->optimizer.warmup_steps >= given->optimizer.steps)
        message_print("warning: the run ends within its warm-up, so the rate never reaches --lr");
    if (rows->longest_piece > in->model.config.max_positions)
        message_print("warning: positions go up to %" PRId64
                      ", past the model's max_position_embeddings of %" PRId64,
                      rows->longest_piece, in->model.config.max_positions);
}

static rsp_status train(const options *given, inputs *in) {
    const launch *l = &in->launch;
    RSP_TRY(launch_start(given->cp, given->threads, &in->launch));
    RSP_TRY(rsp_group_agree(l->group, l->leads ? check_outputs(given) : RSP_OK));
    RSP_TRY(source_model_open(l, given->model, HUB_TOKENIZER, &in->model));
    RSP_TRY(agree_on_run(given, in, read_rows(given, in)));

    training run = {options_learner(given, l),
                    given->optimizer,
                    given->packing,
                    &in->data,
                    in->model.folder,
                    given->out,
                    given->save_type - 1,
                    given->save_gradients,
                    given->trace};
    run.learner.config = &in->model.config;
    run.learner.weights = in->model.weights;
    run.learner.most_row_tokens = rows_most_tokens(&in->rows);
    RSP_TRY(rsp_group_agree(l->group, learner_check(&run.learner, l->degree)));

    memory_plan memory;
    memory_plan_make(l, in->model.parameter_count, given->recompute, given->max_memory, &run.learner,
                     &memory);
    if (given->dry_run && l->leads) memory_plan_print(&memory, l, &run.learner);
    RSP_TRY(rsp_group_agree(l->group, memory_plan_check(&memory, l, &run.learner, given->recompute)));
    if (l->leads) describe(given, in, run.learner.recompute);
    if (given->dry_run) return RSP_OK;
    return launch_run(l, train_rank, &run);
}

rsp_status run_train(const options *given) {
    inputs in = {0};
    rsp_status status = train(given, &in);
    rows_free(&in.rows);
    dataset_free(&in.data);
    source_model_close(&in.model);
    launch_free(&in.launch);
    return status;
}
