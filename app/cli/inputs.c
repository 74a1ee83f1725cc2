/* Starts the ranks and opens the model for `train`, `score` and `verify`, and describes the inputs. */
#include "cli/commands.h"
#include "device/devices.h"
#include "hub/locate.h"
#include "options/options.h"
#include "os/message.h"

/* What CUDA reports as free on each, once it has started. */
static gpu_placement named_gpu(machine which) {
    static const struct {
        const char *name;
        int64_t mebibytes;
    } GPUS[] = {[MACHINE_H100] = {"an H100", 80400},
                [MACHINE_H200] = {"an H200", 142500},
                [MACHINE_B200] = {"a B200", 181000},
                [MACHINE_A100] = {"an A100 of 80 GB", 80400},
                [MACHINE_A100_40GB] = {"an A100 of 40 GB", 39800}};
    gpu_placement named = {.count = 1, .ranks_each = 1, .free_bytes = GPUS[which].mebibytes << 20};
    snprintf(named.name, sizeof named.name, "%s", GPUS[which].name);
    return named;
}

static rsp_status check_device(const options *given) {
    if (given->machine != THIS_MACHINE && !given->dry_run)
        return RSP_FAIL(RSP_INVALID,
                        "--machine is for --dry-run; to train on this machine's GPUs, give --device cuda");
    if (given->device == DEVICE_CUDA && given->plan.exact)
        return RSP_FAIL(RSP_UNSUPPORTED,
                        "--exact needs --device cpu: a GPU's GEMMs round by the number of their rows");
    if (given->offload == ALWAYS && (given->device == DEVICE_CPU || given->recompute == NEVER))
        return RSP_FAIL(RSP_INVALID, "--offload on needs --device cuda, and recomputation");
    return RSP_OK;
}

static rsp_status find_device(const options *given, inputs *in) {
    const launch *l = &in->launch;
    in->device =
        (device_settings){given->device, l->threads, given->isa, .timeout = l->timeout, given->deterministic};
    RSP_TRY(rsp_group_agree(l->group, check_device(given)));
    if (given->device == DEVICE_CPU) {
        if (is_root(l->group) && !options_have(given, "--device") && gpu_is_present())
            message_print("note: this machine has a GPU, which --device cuda would use");
        return RSP_OK;
    }
    if (given->machine != THIS_MACHINE) return in->device.gpus = named_gpu(given->machine), RSP_OK;
    rsp_status status = gpu_place(l, &in->device.gpus);
    if (status != RSP_UNSUPPORTED || !given->dry_run) return status;
    return RSP_FAIL(status, "%s; a dry run needs none with --machine h100", rsp_last_error());
}

rsp_status inputs_launch(const options *given, unsigned subcommand, inputs *in) {
    RSP_TRY(launch_start(given->dp, given->cp, given->threads, given->timeout, &in->launch));
    RSP_TRY(settings_check_ranks(in->launch.group, given, subcommand));
    return find_device(given, in);
}

rsp_status inputs_open_model(const options *given, unsigned subcommand, inputs *in) {
    model_request wanted = {.name = given->model,
                            .files = subcommand == VERIFY ? 0 : HUB_TOKENIZER | HUB_TEMPLATES,
                            .is_random = given->random_init,
                            .no_adapter = given->no_adapter,
                            .will_train = subcommand == TRAIN,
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
                                .device = in->device,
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
    const gpu_placement *gpus = &in->device.gpus;
    const char *each =
        in->device.kind == DEVICE_CPU ? FORMAT(32, "of %d thread%s", l->threads, plural(l->threads))
        : gpus->ranks_each == 1
            ? FORMAT(128, "with a GPU each (%s)", gpus->name)
            : FORMAT(128, "sharing %d GPU%s (%s)", gpus->count, plural(gpus->count), gpus->name);
    if (l->dp > 1) snprintf(replicas, sizeof replicas, "%d replicas of ", l->dp);
    message_print(
        "%.*fM parameters%s; %" PRId64 " tokens in %" PRId64 " document%s, %s %.1f%% full; %s%d rank%s %s%s",
        millions < 1 ? 3 : 1, millions, weights_from, data->tokens, data->documents, plural(data->documents),
        rows, 100 * fill, replicas, l->cp, plural(l->cp), each, l->group ? " over MPI" : "");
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
