/* Starts the ranks and opens the model for `train`, `score` and `verify`, and describes the inputs. */
#include "cli/commands.h"
#include "hub/locate.h"
#include "options/options.h"
#include "os/message.h"

rsp_status inputs_launch(const options *given, unsigned subcommand, inputs *in) {
    RSP_TRY(launch_start(given->dp, given->cp, given->threads, given->timeout, &in->launch));
    return settings_check_ranks(in->launch.group, given, subcommand);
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
    return source_model_open(in->launch.group, &wanted, &in->model);
}

rsp_status inputs_check_data(const inputs *in, const dataset *data, rsp_status status) {
    uint64_t hash = 0;
    for (int64_t i = 0; i < data->sources.count; i++)
        hash = rsp_hash(hash, data->sources.items[i].data->fingerprint);
    const rsp_check_item items[] = {
        {"the data's number of tokens", RSP_ITEM_INTEGER, .integer = data->tokens},
        {"the data", RSP_ITEM_HASH, .hash = hash},
    };
    return rsp_check_consistency(in->launch.group, status, items, RSP_COUNT(items));
}

read_options inputs_for_reading(const options *given, const inputs *in) {
    read_options how = options_for_reading(given);
    how.model_folder = in->model.folder, how.vocabulary = in->model.config.vocabulary;
    how.is_quiet = !is_root(in->launch.group);
    return how;
}

engine_settings inputs_for_engine(const options *given, const inputs *in) {
    const launch *l = &in->launch;
    engine_settings settings = {.source = &in->model,
                                .replicas = l->dp,
                                .rows = {options_splitting(given), .temperature = 1},
                                .kernels = {sizeof settings.kernels, l->threads, given->isa},
                                .objective = RSP_OBJECTIVE_DEFAULTS};
    if (given->plan.ranks_per_node == 0 && l->nodes) /* those of this rank's replica */
        settings.rows.splitting.plan.nodes = l->nodes + (int64_t)(rsp_group_rank(l->group) / l->cp) * l->cp;
    /* Policy losses run without dropout, since their ratio and KL compare with log-probs that were taken
     * without it. */
    settings.has_dropout = config_has_dropout(&in->model.config) && !given->no_dropout &&
                           given->objective.kind == RSP_OBJECTIVE_LM;
    settings.rows.most_row_tokens = dataset_most_row_tokens(&in->data);
    if (given->temperature > 0) settings.rows.temperature = given->temperature;
    return settings;
}

static void describe_blend(const dataset *data) {
    double total = 0;
    for (int64_t i = 0; i < data->sources.count; i++) total += data->sources.items[i].weight;
    for (int64_t i = 0; i < data->sources.count; i++)
        message_print("source %" PRId64 " has %" PRId64 " tokens, and gives %.3g%% of those trained on",
                      i + 1, data->sources.items[i].tokens, 100 * data->sources.items[i].weight / total);
}

void inputs_describe(const inputs *in) {
    const dataset *data = &in->data;
    const launch *l = &in->launch;
    packing_summary packed = in->packed;
    char rows[96] = "rows", replicas[48] = "";
    double fill = (double)packed.tokens / (double)rsp_max(packed.rows, 1) / (double)data->packing.seq_len;
    const char *weights_from = !in->model.tensors         ? " from random weights"
                               : in->model.adapter.config ? " with an adapter merged in"
                                                          : "";
    double millions = (double)in->model.parameters.count / 1e6;
    if (!dataset_blends(data))
        snprintf(rows, sizeof rows, "%s%" PRId64 " row%s per epoch,", packed.is_estimate ? "about " : "",
                 packed.rows, plural(packed.rows));
    if (l->dp > 1) snprintf(replicas, sizeof replicas, "%d replicas of ", l->dp);
    message_print("%.*fM parameters%s; %" PRId64 " tokens in %" PRId64
                  " document%s, %s %.1f%% full; %s%d rank%s of %d "
                  "thread%s%s",
                  millions < 1 ? 3 : 1, millions, weights_from, data->tokens, data->documents,
                  plural(data->documents), rows, 100 * fill, replicas, l->cp, plural(l->cp), l->threads,
                  plural(l->threads), l->group ? " over MPI" : "");
    if (dataset_blends(data))
        describe_blend(data);
    else if (!packed.is_estimate && packed.tokens < data->tokens)
        message_print("with shared prompts, the rows hold %" PRId64 " tokens", packed.tokens);
    if (data->longest_sample > in->model.config.max_positions)
        message_print("warning: positions go up to %" PRId64
                      ", past the model's max_position_embeddings of %" PRId64
                      "; see --rope-theta and --rope-scaling",
                      data->longest_sample, in->model.config.max_positions);
}

void inputs_free(inputs *in) {
    dataset_free(&in->data);
    source_model_close(&in->model);
    launch_free(&in->launch);
}
