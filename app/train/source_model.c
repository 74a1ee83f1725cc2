#include "train/source_model.h"

#include <libgen.h>

#include "io/file.h"
#include "io/hub.h"
#include "io/model_files.h"
#include "io/safetensors.h"

static rsp_status find_config(const model_request *wanted, bool is_file, source_model *model,
                              char path[PATH_MAX]) {
    if (!is_file) {
        RSP_TRY(hub_resolve(wanted->name, HUB_CONFIG, &model->folder));
        return path_join(path, model->folder, CONFIG_FILE);
    }
    RSP_TRY(path_format(path, "%s", wanted->name));
    RSP_TRY(string_copy(&model->folder, dirname(path)));
    return path_format(path, "%s", wanted->name);
}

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

/* The config comes first, so that a model that would be refused is not downloaded. */
static rsp_status open_here(const model_request *wanted, bool notes, source_model *model) {
    char path[PATH_MAX];
    bool is_file = wanted->is_random && path_exists(wanted->name) && !path_is_folder(wanted->name);
    RSP_TRY(find_config(wanted, is_file, model, path));
    RSP_TRY(json_read_file(path, &model->json));
    RSP_TRY(config_read(model->json, path, &model->config));
    model->own_positions = model->config.max_positions;
    RSP_TRY(rope_change_apply(wanted->rope, wanted->positions, model->json, &model->config));
    RSP_TRY(parameters_describe(&model->config, &model->parameters));
    if (!is_file) {
        free(model->folder);
        model->folder = NULL;
        RSP_TRY(hub_resolve(wanted->name, HUB_CONFIG | (wanted->is_random ? 0 : HUB_WEIGHTS) | wanted->files,
                            &model->folder));
    }
    if (wanted->is_random && !is_file) RSP_TRY(check_nothing_is_discarded(model->folder));
    if (!wanted->is_random) RSP_TRY(weights_open(model->folder, &model->stored));
    model->weights = (first_weights){&model->config, model->stored, wanted->seed};
    RSP_TRY(first_weights_check(&model->weights, &model->parameters));
    if (notes) config_print_unused(model->json, path, &model->config);
    return model->stored ? hash_weights(model) : RSP_OK;
}

/* Rank 0 goes first, so that the others find its downloads in a shared cache. */
rsp_status source_model_open(const launch *l, const model_request *wanted, source_model *model) {
    *model = (source_model){0};
    RSP_TRY(rsp_group_agree(l->group, l->leads ? open_here(wanted, true, model) : RSP_OK));
    if (!l->group) return RSP_OK;
    rsp_status status = l->leads ? RSP_OK : open_here(wanted, false, model);
    const rsp_fact facts[] = {
        {"the model's number of parameters", RSP_COUNTED, .count = model->parameters.count},
        {"the model's config.json", RSP_HASHED, .hash = status == RSP_OK ? config_hash(&model->config) : 0},
        {"the model's weights", RSP_HASHED, .hash = model->fingerprint},
    };
    return rsp_agree_on(l->group, status, facts, RSP_COUNT(facts));
}

void source_model_close(source_model *model) {
    parameters_free(&model->parameters);
    weights_close(model->stored);
    json_object_put(model->json);
    free(model->folder);
}

rsp_status source_model_check_length(const source_model *model, int64_t tokens, const char *flag) {
    int64_t most = model->config.max_positions;
    if (tokens <= most || !config_embeds_positions(&model->config)) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "a document would have %" PRId64 " positions, but this model has embeddings for %" PRId64
                    "; give %s %" PRId64,
                    tokens, most, flag, most);
}
