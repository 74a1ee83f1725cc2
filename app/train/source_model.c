#include "train/source_model.h"

#include <libgen.h>

#include "io/message.h"
#include "io/model_files.h"
#include "io/model_location.h"

static rsp_status hash_weights(source_model *model) {
    enum { SAMPLE = 4096 };
    for (int64_t i = 0; i < model->parameters.tensors.count; i++) {
        const named_tensor *tensor = &model->parameters.tensors.items[i];
        float sample[SAMPLE];
        int64_t count = rsp_min(tensor->count, SAMPLE);
        RSP_TRY(first_weights_read(&model->weights, tensor, (rsp_range){0, count}, sample));
        model->fingerprint = rsp_hash_bytes(model->fingerprint, sample, count * (int64_t)sizeof *sample);
    }
    return RSP_OK;
}

/* The flag is easily carried over from the run that wrote them. */
static rsp_status check_nothing_is_discarded(const char *folder) {
    char path[PATH_MAX];
    safetensors_file file;
    RSP_TRY(path_join(path, folder, WEIGHTS_FILE));
    if (!path_exists(path)) return RSP_OK;
    int64_t step = safetensors_open(path, &file) == RSP_OK ? safetensors_step(&file) : 0;
    safetensors_close(&file);
    if (step == 0) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "--init random would discard the weights in %s, which are from step %" PRId64
                    " of a run; give --init pretrained to go on from them, or its " CONFIG_FILE " as --model",
                    folder, step);
}

static rsp_status read_config(const model_request *wanted, const char *path, source_model *model) {
    RSP_TRY(json_read_file(path, &model->config_json));
    RSP_TRY(config_read(model->config_json, path, &model->config));
    model->own_positions = model->config.max_positions;
    return rope_change_apply(wanted->rope, wanted->positions, model->config_json, &model->config);
}

static rsp_status open_stored(source_model *model) {
    const char *name;
    char path[PATH_MAX];
    RSP_TRY(weights_name_read(model->config_json, &name));
    if (!name) return weights_open(model->base_folder, &model->stored);
    RSP_TRY(path_join(path, model->base_folder, name));
    return weights_open_file(path, &model->stored);
}

static rsp_status load_weights(const model_location *at, bool notes, source_model *model) {
    bool was_tied = model->config.tied_head;
    RSP_TRY(open_stored(model));
    if (at->adapter) RSP_TRY(adapter_open_weights(at->adapter, &model->adapter));
    RSP_TRY(first_weights_stored(&model->weights, &model->config, model->stored,
                                 at->adapter ? &model->adapter : NULL, &model->parameters));
    if (was_tied && !model->config.tied_head) {
        if (notes) message_print("note: the head differs from the embedding, so they are not tied");
        RSP_TRY(json_set(model->config_json, "tie_word_embeddings", json_new_boolean(false)));
    }
    return hash_weights(model);
}

/* The configs come first, so that the weights of a model that would be refused are not downloaded. */
static rsp_status open_located(const model_request *wanted, model_location *at, bool notes,
                               char path[PATH_MAX], source_model *model) {
    RSP_TRY(string_copy(&model->folder, at->tokenizer));
    RSP_TRY(string_copy(&model->base_folder, at->base));
    RSP_TRY(path_join(path, at->base, CONFIG_FILE));
    RSP_TRY(read_config(wanted, path, model));
    if (at->adapter) RSP_TRY(adapter_read_config(at->adapter, &model->adapter));
    RSP_TRY(model_fetch_rest(at));
    return wanted->is_random ? check_nothing_is_discarded(at->base) : load_weights(at, notes, model);
}

static rsp_status open_named(const model_request *wanted, bool notes, char path[PATH_MAX],
                             source_model *model) {
    int files = HUB_CONFIG | wanted->files;
    if (!wanted->is_random) files |= wanted->no_adapter ? HUB_WEIGHTS : HUB_WEIGHTS | HUB_ADAPTER;
    model_location at;
    rsp_status status = model_locate(wanted->name, files, &at);
    if (status == RSP_OK) status = open_located(wanted, &at, notes, path, model);
    model_location_free(&at);
    return status;
}

static rsp_status open_config_file(const model_request *wanted, char path[PATH_MAX], source_model *model) {
    RSP_TRY(path_format(path, "%s", wanted->name));
    RSP_TRY(string_copy(&model->folder, dirname(path)));
    RSP_TRY(string_copy(&model->base_folder, model->folder));
    RSP_TRY(path_format(path, "%s", wanted->name));
    return read_config(wanted, path, model);
}

static rsp_status open_here(const model_request *wanted, bool notes, source_model *model) {
    char config_path[PATH_MAX];
    bool is_file = wanted->is_random && path_exists(wanted->name) && !path_is_folder(wanted->name);
    RSP_TRY(is_file ? open_config_file(wanted, config_path, model)
                    : open_named(wanted, notes, config_path, model));
    if (wanted->is_random)
        RSP_TRY(first_weights_random(&model->weights, &model->config, wanted->seed, &model->parameters));
    json_remove(model->config_json, WEIGHTS_SETTING); /* saved weights have the usual name */
    if (notes) config_print_unused(model->config_json, config_path, &model->config);
    return RSP_OK;
}

/* Rank 0 goes first, so that the others find its downloads in a shared cache. */
rsp_status source_model_open(const launch *l, const model_request *wanted, source_model *model) {
    *model = (source_model){0};
    RSP_TRY(rsp_group_agree(l->group, l->leads ? open_here(wanted, true, model) : RSP_OK));
    if (!l->group) return RSP_OK;
    rsp_status status = l->leads ? RSP_OK : open_here(wanted, false, model);
    const rsp_check_item items[] = {
        {"the model's number of parameters", RSP_ITEM_INTEGER, .integer = model->parameters.count},
        {"the model's config.json", RSP_ITEM_HASH,
         .hash = status == RSP_OK ? config_hash(&model->config) : 0},
        {"the model's weights", RSP_ITEM_HASH, .hash = model->fingerprint},
    };
    return rsp_check_consistency(l->group, status, items, RSP_COUNT(items));
}

void source_model_close(source_model *model) {
    parameters_free(&model->parameters);
    first_weights_free(&model->weights);
    adapter_close(&model->adapter);
    weights_close(model->stored);
    json_free(model->config_json);
    free(model->folder);
    free(model->base_folder);
}

rsp_status source_model_check_length(const source_model *model, int64_t tokens, const char *flag) {
    int64_t most = model->config.max_positions;
    if (tokens <= most || !config_embeds_positions(&model->config)) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "a document would have %" PRId64 " positions, but this model has embeddings for %" PRId64
                    "; give %s %" PRId64,
                    tokens, most, flag, most);
}
