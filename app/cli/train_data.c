#include "cli/train_data.h"

#include <math.h>

#include "io/message.h"

/* Enough for the rounds to put rows of like work together. */
enum { EVALUATED_ROWS_PER_REPLICA = 16 };

typedef struct record_check {
    const options *given;
    record_counts *counts;
} record_check;

static rsp_status check_record(void *context, const document *record) {
    const record_check *check = context;
    const rsp_objective *objective = &check->given->objective;
    bool has_advantage = !isnan(record->advantage) && record->advantage != 0;
    if (has_advantage && !options_have(check->given, "--objective") && check->given->conventions > 1)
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
    check->counts->with_advantage += has_advantage;
    for (policy p = 0; p < POLICIES; p++) check->counts->with_logprobs[p] += record->has_logprobs[p];
    return RSP_OK;
}

static reading reading_for(const options *given, const inputs *in) {
    reading how = inputs_reading(given, in);
    how.rollouts_first = given->objective.kind != RSP_OBJECTIVE_LM;
    return how;
}

static rsp_status add_source(const options *given, inputs *in, rsp_range paths, double weight,
                             record_counts *counts) {
    corpus *data;
    reading how = reading_for(given, in);
    how.takes_lone_split = false;
    if (how.rollouts_first && given->conventions > 1) how.grouping = given->grouping;
    RSP_TRY(corpus_open(given->sources.texts + paths.start, rsp_length(paths), how, &data));
    rsp_status status = corpus_visit(data, check_record, &(record_check){given, counts});
    if (status != RSP_OK) return corpus_close(data), status;
    status = inventory_add(&in->data, data, weight);
    if (status == RSP_OK || given->source_weights.count == 0) return status;
    return RSP_FAIL(status, "--data %s: %s", given->sources.texts[paths.start], rsp_last_error());
}

rsp_status read_training_data(const options *given, inputs *in, record_counts *counts) {
    int64_t paths = given->sources.count, weighted = given->source_weights.count;
    if (weighted > 0 && weighted != paths)
        return RSP_FAIL(RSP_INVALID,
                        "there are %" PRId64 " --data-weights for %" PRId64 " --data; give one for each",
                        weighted, paths);
    in->data.packing = given->packing;
    in->data.packing.copy_prompts |= given->plan.exact;
    if (weighted == 0) RSP_TRY(add_source(given, in, (rsp_range){0, paths}, 1, counts));
    for (int64_t i = 0; i < weighted; i++)
        RSP_TRY(add_source(given, in, (rsp_range){i, i + 1}, given->source_weights.reals[i], counts));
    RSP_TRY(source_model_check_length(&in->model, in->data.longest_piece, "--seq-len"));
    return packing_summarize(&in->data, &in->packed);
}

static rsp_status check_has_target(const inventory *data) {
    packer rows;
    int64_t targets = 0;
    rsp_status status = packer_init(&rows, data);
    do {
        if (status == RSP_OK) status = packer_next_step(&rows);
        for (int64_t i = 0; status == RSP_OK && i < rows.rows.count; i++)
            targets += rows.rows.items[i].targets;
    } while (status == RSP_OK && targets == 0 && !packer_ended_pass(&rows));
    packer_free(&rows);
    return status == RSP_OK && targets == 0 ? RSP_FAIL(RSP_INVALID, "--eval-data holds no target") : status;
}

rsp_status read_evaluation_data(const options *given, const inputs *in, inventory *data) {
    corpus *opened;
    if (given->eval_data.count == 0 && (given->routine.eval_every || given->eval_seq_len))
        return RSP_FAIL(RSP_INVALID, "%s needs --eval-data",
                        given->eval_seq_len ? "--eval-seq-len" : "--eval-every");
    if (given->eval_data.count == 0) return RSP_OK;
    reading how = reading_for(given, in);
    how.split = given->split == SPLIT_ALL ? SPLIT_ALL : SPLIT_HELD_OUT, how.takes_lone_split = true;
    RSP_TRY(corpus_open(given->eval_data.texts, given->eval_data.count, how, &opened));
    data->packing = (packing){.seq_len = given->eval_seq_len,
                              .rows_per_step = (int64_t)EVALUATED_ROWS_PER_REPLICA * in->launch.dp,
                              .copy_prompts = given->packing.copy_prompts || given->plan.exact,
                              .length_flag = "--eval-seq-len"};
    RSP_TRY(inventory_for_scoring(data, opened, given->packing.seq_len));
    RSP_TRY(source_model_check_length(&in->model, data->longest_piece, "--eval-seq-len"));
    return check_has_target(data);
}

static void warn_of_rollouts(const options *given, const inputs *in, const record_counts *counts) {
    int64_t without_old = in->data.documents - counts->with_logprobs[OLD_POLICY];
    bool is_lm = given->objective.kind == RSP_OBJECTIVE_LM;
    if (!is_lm && counts->with_advantage == 0)
        message_print("warning: every advantage is 0; a group needs rewards that differ");
    if (!is_lm && without_old > 0 && given->optimizer.steps > 1)
        message_print("warning: %" PRId64
                      " of the rollouts lack old_logprobs, so their ratio is 1 at every step "
                      "and nothing is clipped",
                      without_old);
}

void warn_of_data(const options *given, const inputs *in, const record_counts *counts,
                  const inventory *evaluation) {
    const inventory *data = &in->data;
    if (data->overlong_documents > 0)
        message_print("warning: --overlong %s leaves out %" PRId64 " tokens of %" PRId64 " records",
                      given->packing.overlong == OVERLONG_DROP ? "drop" : "truncate", data->lost_tokens,
                      data->overlong_documents);
    if (given->eval_seq_len == 0 && evaluation->longest_piece > given->packing.seq_len)
        message_print("note: documents of up to %" PRId64
                      " tokens are evaluated whole; --eval-seq-len would cut them",
                      evaluation->longest_piece);
    warn_of_rollouts(given, in, counts);
}
