#include "cli/inputs.h"

#include "cli/settings.h"
#include "io/hub.h"
#include "io/message.h"

rsp_status inputs_launch(const options *given, unsigned subcommand, inputs *in) {
    RSP_TRY(launch_start(given->dp, given->cp, given->threads, given->timeout, &in->launch));
    return settings_agree(in->launch.group, given, subcommand);
}

rsp_status inputs_open_model(const options *given, unsigned subcommand, inputs *in) {
    model_request wanted = {.name = given->model,
                            .files = subcommand == VERIFY ? 0 : HUB_TOKENIZER | HUB_TEMPLATES,
                            .is_random = given->random_init,
                            .no_adapter = given->no_adapter,
                            .seed = given->packing.seed,
                            .rope = given->rope,
                            .positions = given->packing.seq_len};
    wanted.rope.counts_from_scaled = given->conventions == 1;
    return source_model_open(&in->launch, &wanted, &in->model);
}

rsp_status inputs_agree_on_data(const inputs *in, const inventory *data, rsp_status status) {
    uint64_t hash = 0;
    for (int64_t i = 0; i < data->sources.count; i++)
        hash = rsp_hash(hash, corpus_fingerprint(data->sources.items[i].data));
    const rsp_check_item items[] = {
        {"the data's number of tokens", RSP_ITEM_INTEGER, .integer = data->tokens},
        {"the data", RSP_ITEM_HASH, .hash = hash},
    };
    return rsp_check_consistency(in->launch.group, status, items, RSP_COUNT(items));
}

reading inputs_reading(const options *given, const inputs *in) {
    reading how = options_reading(given);
    how.model_folder = in->model.folder, how.vocabulary = in->model.config.vocabulary;
    how.is_quiet = !in->launch.leads;
    return how;
}

learner_settings inputs_learner(const options *given, const inputs *in) {
    learner_settings settings = options_learner(given, &in->launch);
    settings.config = &in->model.config, settings.parameters = &in->model.parameters;
    /* A policy's ratio and KL compare with log-probs that were taken without dropout. */
    settings.drops = config_has_dropout(settings.config) && !given->no_dropout &&
                     given->objective.kind == RSP_OBJECTIVE_LM;
    settings.weights = &in->model.weights;
    settings.rows.most_row_tokens = inventory_most_row_tokens(&in->data);
    if (given->temperature > 0) settings.rows.temperature = given->temperature;
    return settings;
}

static const char *plural(int64_t count) { return count == 1 ? "" : "s"; }

static void describe_blend(const inventory *data) {
    double total = 0;
    for (int64_t i = 0; i < data->sources.count; i++) total += data->sources.items[i].weight;
    for (int64_t i = 0; i < data->sources.count; i++)
        message_print("source %" PRId64 " has %" PRId64 " tokens, and gives %.3g%% of those trained on",
                      i + 1, data->sources.items[i].tokens, 100 * data->sources.items[i].weight / total);
}

void inputs_describe(const inputs *in) {
    const inventory *data = &in->data;
    const launch *l = &in->launch;
    packing_summary packed = in->packed;
    char rows[96] = "rows", replicas[48] = "";
    double fill = (double)packed.tokens / (double)rsp_max(packed.rows, 1) / (double)data->packing.seq_len;
    const char *weights_from = !in->model.stored          ? " from random weights"
                               : in->model.adapter.stored ? " with an adapter merged in"
                                                          : "";
    double millions = (double)in->model.parameters.count / 1e6;
    if (!inventory_blends(data))
        snprintf(rows, sizeof rows, "%s%" PRId64 " row%s a pass,", packed.is_estimate ? "about " : "",
                 packed.rows, plural(packed.rows));
    if (l->dp > 1) snprintf(replicas, sizeof replicas, "%d replicas of ", l->dp);
    message_print("%.*fM parameters%s; %" PRId64 " tokens in %" PRId64
                  " document%s, %s %.1f%% full; %s%d rank%s of %d "
                  "thread%s%s",
                  millions < 1 ? 3 : 1, millions, weights_from, data->tokens, data->documents,
                  plural(data->documents), rows, 100 * fill, replicas, l->cp, plural(l->cp), l->threads,
                  plural(l->threads), l->group ? " over MPI" : "");
    if (inventory_blends(data))
        describe_blend(data);
    else if (!packed.is_estimate && packed.tokens < data->tokens)
        message_print("with shared prompts, the rows hold %" PRId64 " tokens", packed.tokens);
    if (data->longest_piece > in->model.config.max_positions)
        message_print("warning: positions go up to %" PRId64
                      ", past the model's max_position_embeddings of %" PRId64
                      "; see --rope-theta and --rope-scaling",
                      data->longest_piece, in->model.config.max_positions);
}

void inputs_free(inputs *in) {
    inventory_free(&in->data);
    source_model_close(&in->model);
    launch_free(&in->launch);
}
