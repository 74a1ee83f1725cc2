/* Opens the model that a run starts from, and reads or draws its initial weights. */
#include "model/source_model.h"

#include <libgen.h>
#include <math.h>

#include "formats/model_folder.h"
#include "hub/locate.h"
#include "launch/launch.h"
#include "model/architectures.h"
#include "os/message.h"

/* Stored weights */

/* A model that was saved without its head lacks the body's prefix. */
static const stored_tensor *find(const weights *stored, const architecture *a, const named_tensor *tensor) {
    const stored_tensor *found = weights_find(stored, tensor->name);
    if (found) return found;
    return weights_find(stored, tensor->slot == HEAD ? USUAL_HEAD ".weight" : tensor->name + strlen(a->body));
}

/* Old files store RoPE's frequencies and the causal mask. */
static bool is_buffer(const char *name) {
    static const char *const PARTS[] = {"rotary_emb.", ".attn.bias", ".attention.bias", ".masked_bias"};
    for (int64_t i = 0; i < RSP_COUNT(PARTS); i++)
        if (strstr(name, PARTS[i])) return true;
    return false;
}

/* If the head and the embedding are tied, the file may have either. */
static rsp_status find_all(source_model *model, bool is_tied, bool *is_used) {
    const architecture *a = model->config.architecture;
    const weights *stored = &model->stored;
    const stored_tensor *first = stored->tensors.items;
    parameters *all = &model->parameters;
    for (int64_t i = 0; i < all->tensors.count; i++) {
        named_tensor *tensor = &all->tensors.items[i];
        const stored_tensor *found = find(stored, a, tensor);
        if (!found && is_tied && (tensor->slot == EMBEDDING || tensor->slot == HEAD))
            found = find(stored, a, &all->tensors.items[all->tensors.count - 1 - i]);
        if (!found)
            return RSP_FAIL(RSP_INVALID, "%s: the weights lack %s, which config.json calls for", first->path,
                            tensor->name);
        RSP_TRY(stored_check_shape(found, tensor->shape));
        model->tensors[i].stored = found, tensor->stored_type = found->type;
        is_used[found - first] = true;
    }
    for (int64_t i = 0; i < stored->tensors.count; i++)
        if (!is_used[i] && !is_buffer(first[i].name))
            return RSP_FAIL(RSP_INVALID,
                            "%s: the tensor %.200s has no place in the model that config.json describes",
                            first[i].path, first[i].name);
    return RSP_OK;
}

static rsp_status compare(const adapted_tensor *a, const adapted_tensor *b, bool *are_equal) {
    enum { CHUNK = 4096 };
    *are_equal = true;
    if (a->stored == b->stored && a->rank == 0 && b->rank == 0) return RSP_OK;
    for (int64_t first = 0; *are_equal && first < a->stored->elements; first += CHUNK) {
        float left[CHUNK], right[CHUNK];
        rsp_range part = {first, rsp_min(first + CHUNK, a->stored->elements)};
        RSP_TRY(adapted_read(a, part, left));
        RSP_TRY(adapted_read(b, part, right));
        for (int64_t i = 0; i < rsp_length(part); i++) *are_equal &= left[i] == right[i];
    }
    return RSP_OK;
}

/* Fails unless the stored weights are exactly the tensors that the config describes. As in transformers, a
 * head that differs from the embedding is not tied to it, whatever the config says. The head is the last
 * tensor, so the others keep their places either way. */
static rsp_status match_tensors(source_model *model) {
    model_config *config = &model->config;
    bool is_tied = config->tied_head, *is_used;
    config->tied_head = false;
    RSP_TRY(parameters_describe(config, &model->parameters));
    RSP_TRY(RSP_NEW(model->tensors, model->parameters.tensors.count));
    model->tensor_count = model->parameters.tensors.count;
    RSP_TRY(RSP_NEW(is_used, model->stored.tensors.count));
    rsp_status status = find_all(model, is_tied, is_used);
    free(is_used);
    RSP_TRY(status);
    if (model->adapter.config)
        RSP_TRY(adapter_apply(&model->adapter, config, &model->parameters, model->tensors));
    if (is_tied)
        RSP_TRY(compare(&model->tensors[0], &model->tensors[model->tensor_count - 1], &config->tied_head));
    if (config->tied_head) parameters_drop_head(&model->parameters);
    return RSP_OK;
}

/* Random weights */

/* The Box-Muller transform makes two neighbouring values from one hash. */
static void draw_normal(uint64_t key, double deviation, rsp_range part, float *values) {
    for (int64_t even = part.start / 2 * 2; even < part.end; even += 2) {
        uint64_t bits = rsp_hash(key, (uint64_t)even);
        double radius = deviation * sqrt(-2 * log(((double)(bits >> 32) + 0.5) * 0x1p-32));
        double angle = 2 * M_PI * (uint32_t)bits * 0x1p-32;
        if (even >= part.start) values[even - part.start] = (float)(radius * cos(angle));
        if (even + 1 < part.end) values[even + 1 - part.start] = (float)(radius * sin(angle));
    }
}

/* Values have the distribution that transformers uses, and depend only on the seed, the tensor's name and
 * their index. */
static void draw(const source_model *from, const named_tensor *tensor, rsp_range part, float *values) {
    const model_config *c = &from->config;
    if (tensor->shape.dims == 1) {
        for (int64_t i = 0; i < rsp_length(part); i++) values[i] = tensor->is_bias ? 0 : 1;
        return;
    }
    bool shrinks =
        c->architecture->scales_residual_init && (tensor->slot == ATTENTION_OUT || tensor->slot == DOWN);
    uint64_t key =
        rsp_hash_bytes(rsp_hash(0, (uint64_t)from->seed), tensor->name, (int64_t)strlen(tensor->name));
    draw_normal(key, c->initial_deviation / (shrinks ? sqrt(2 * (double)c->layers) : 1), part, values);
    rsp_range pad =
        rsp_intersect(part, (rsp_range){c->pad_token * c->hidden, (c->pad_token + 1) * c->hidden});
    for (int64_t i = pad.start; tensor->slot == EMBEDDING && i < pad.end; i++) values[i - part.start] = 0;
}

rsp_status source_model_read(const source_model *from, const named_tensor *tensor, rsp_range part,
                             float *values) {
    if (from->tensors)
        return adapted_read(&from->tensors[tensor - from->parameters.tensors.items], part, values);
    draw(from, tensor, part, values);
    return RSP_OK;
}

/* Opening */

static rsp_status hash_weights(source_model *model) {
    enum { HASHED_VALUES = 4096 };
    for (int64_t i = 0; i < model->parameters.tensors.count; i++) {
        const named_tensor *tensor = &model->parameters.tensors.items[i];
        float values[HASHED_VALUES];
        int64_t count = rsp_min(tensor->count, HASHED_VALUES);
        RSP_TRY(source_model_read(model, tensor, (rsp_range){0, count}, values));
        model->fingerprint = rsp_hash_bytes(model->fingerprint, values, count * (int64_t)sizeof *values);
    }
    return RSP_OK;
}

/* Refuses random weights for a folder that has trained ones, since the flag is easily carried over from the
 * run that wrote them. */
static rsp_status check_nothing_is_discarded(const char *folder) {
    safetensors_file file;
    const char *path = PATH_IN(folder, WEIGHTS_FILE);
    if (!path_exists(path)) return RSP_OK;
    rsp_status status = safetensors_open(path, &file);
    int64_t step = status == RSP_OK ? safetensors_step(&file) : 0;
    safetensors_close(&file);
    if (step == 0) return only_lack_of_memory(status);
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

static rsp_status load_weights(const model_location *at, bool notes, source_model *model) {
    const char *name;
    bool was_tied = model->config.tied_head;
    RSP_TRY(weights_name_read(model->config_json, &name));
    RSP_TRY(name ? weights_open_file(PATH_IN(at->base, name), &model->stored)
                 : weights_open(at->base, &model->stored));
    if (at->adapter) RSP_TRY(adapter_open_weights(at->adapter, &model->adapter));
    RSP_TRY(match_tensors(model));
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
    RSP_TRY(path_format(path, "%s", PATH_IN(at->base, CONFIG_FILE)));
    RSP_TRY(read_config(wanted, path, model));
    if (at->adapter) RSP_TRY(adapter_read_config(at->adapter, &model->adapter));
    RSP_TRY(model_fetch_rest(at));
    if (!wanted->is_random) return load_weights(at, notes, model);
    return wanted->will_train ? check_nothing_is_discarded(at->base) : RSP_OK;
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
    RSP_TRY(string_copy(&model->folder, dirname(PATH("%s", wanted->name))));
    RSP_TRY(string_copy(&model->base_folder, model->folder));
    RSP_TRY(path_format(path, "%s", wanted->name));
    return read_config(wanted, path, model);
}

static rsp_status open_here(const model_request *wanted, bool notes, source_model *model) {
    char config_path[PATH_MAX];
    bool is_file = wanted->is_random && path_exists(wanted->name) && !path_is_folder(wanted->name);
    RSP_TRY(is_file ? open_config_file(wanted, config_path, model)
                    : open_named(wanted, notes, config_path, model));
    double deviation = model->config.initial_deviation;
    if (wanted->is_random && !(deviation > 0 && isfinite(deviation)))
        return RSP_FAIL(RSP_INVALID, "initializer_range is %g; it must be a positive number", deviation);
    if (wanted->is_random) RSP_TRY(parameters_describe(&model->config, &model->parameters));
    json_remove(model->config_json, WEIGHTS_SETTING); /* saved weights have the usual name */
    if (notes) config_print_unused(model->config_json, config_path, &model->config);
    return RSP_OK;
}

/* Rank 0 goes first, so that the others find its downloads in a shared cache. */
rsp_status source_model_open(rsp_group *group, const model_request *wanted, source_model *model) {
    *model = (source_model){.seed = wanted->seed};
    RSP_TRY(ON_ROOT(group, open_here(wanted, true, model)));
    if (!group) return RSP_OK;
    rsp_status status = is_root(group) ? RSP_OK : open_here(wanted, false, model);
    const rsp_check_item items[] = {
        {"the model's number of parameters", RSP_ITEM_INTEGER, .integer = model->parameters.count},
        {"the model's config.json", RSP_ITEM_HASH,
         .hash = status == RSP_OK ? config_hash(&model->config) : 0},
        {"the model's weights", RSP_ITEM_HASH, .hash = model->fingerprint},
    };
    return rsp_check_consistency(group, status, items, RSP_COUNT(items));
}

void source_model_close(source_model *model) {
    parameters_free(&model->parameters);
    for (int64_t i = 0; i < model->tensor_count; i++) adapted_free(&model->tensors[i]);
    free(model->tensors);
    adapter_close(&model->adapter);
    weights_close(&model->stored);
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
