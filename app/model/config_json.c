/* Reads config.json by the tables of its architecture, and refuses what the decoder would compute wrongly. */
#include "model/config_json.h"

#include "base/integer.h"
#include "formats/json.h"
#include "formats/model_folder.h"
#include "model/architectures.h"
#include "os/file.h"
#include "os/message.h"

enum { MOST_WIDTH = 1 << 24, SETTING_LISTS = 4 };

static rsp_status find_architecture(json *root, const architecture **found) {
    json *type = json_get(root, "model_type"), *classes = json_get(root, "architectures");
    if (!type) return RSP_FAIL(RSP_INVALID, "there is no model_type; is this a transformers model?");
    for (*found = ARCHITECTURES; (*found)->model_type; ++*found) {
        if (!json_is_text(type, (*found)->model_type)) continue;
        if (!json_at(classes, 0) || json_is_text(json_at(classes, 0), (*found)->class_name)) return RSP_OK;
        return RSP_FAIL(RSP_UNSUPPORTED, "the architecture %.80s is not supported; of this type, only %s is",
                        json_show(json_at(classes, 0)), (*found)->class_name);
    }
    rsp_set_error("the architecture (model_type) %.80s is not supported; these are:", json_show(type));
    for (const architecture *row = ARCHITECTURES; row->model_type; row++)
        rsp_set_error("%s %s", rsp_last_error(), row->model_type);
    return RSP_UNSUPPORTED;
}

/* An architecture's own lists, and then the common one. Each has at least its last row. */
static const setting_row *setting_list(const architecture *a, int list) {
    static const setting_row NONE = {0};
    return list == SETTING_LISTS - 1 ? COMMON_SETTINGS : a->settings[list] ? a->settings[list] : &NONE;
}

/* One setting */

static rsp_status check_fixed(json *value, const setting_row *row) {
    if (!value || strcmp(json_show(value), row->value) == 0) return RSP_OK;
    return RSP_FAIL(RSP_UNSUPPORTED, "the setting %s is %.80s, but only %s is supported%s%s", row->name,
                    json_show(value), row->value, row->way_out ? "; " : "", row->way_out ? row->way_out : "");
}

static rsp_status read_activation(json *value, const char *name, activation *kind) {
    static const char *const WITH_TANH[] = {"gelu_new", "gelu_fast", "gelu_pytorch_tanh", NULL};
    if (!value) return RSP_OK;
    *kind = json_is_text(value, "gelu") ? GELU : GELU_TANH;
    if (*kind == GELU || (json_as_text(value).bytes && string_is_among(json_as_text(value).bytes, WITH_TANH)))
        return RSP_OK;
    return RSP_FAIL(RSP_UNSUPPORTED,
                    "the setting %s is %.80s; gelu, gelu_new, gelu_fast and gelu_pytorch_tanh are supported",
                    name, json_show(value));
}

static rsp_status read_probability(json *value, const setting_row *row, float *field) {
    double probability = strtod(row->value, NULL);
    if (value && !(json_as_real(value, &probability) && probability >= 0 && (float)probability < 1))
        return RSP_FAIL(RSP_INVALID, "%s is %.60s; it must be at least 0 and below 1", row->name,
                        json_show(value));
    *field = (float)probability;
    return RSP_OK;
}

static rsp_status read_setting(json *root, const setting_row *row, model_config *c) {
    void *field = (char *)c + row->field;
    json *value = json_get(root, row->name);
    bool is_null = !value && json_has(root, row->name);
    bool is_length = field == &c->max_positions || field == &c->window;
    int64_t most = is_length ? INT64_MAX : field == &c->layers ? MOST_LAYERS : MOST_WIDTH;
    if (is_null && row->kind == SETTING_OPTIONAL_SIZE) *(int64_t *)field = 0;
    if (field == &c->window && !c->uses_window) return RSP_OK;
    switch (row->kind) {
    case SETTING_SIZE:
    case SETTING_OPTIONAL_SIZE: return json_read_integer(root, row->name, 1, most, field);
    case SETTING_INDEX: return json_read_integer(root, row->name, 0, most, field);
    case SETTING_POSITIVE: return json_read_positive(root, row->name, field);
    case SETTING_SWITCH: return json_read_boolean(root, row->name, field);
    case SETTING_ACTIVATION: return read_activation(value, row->name, field);
    case SETTING_DROPOUT: return read_probability(value, row, field);
    case SETTING_FIXED: return check_fixed(value, row);
    default: return RSP_OK;
    }
}

/* Settings that depend on others */

static rsp_status complete_heads(model_config *c) {
    if (c->kv_heads == 0) c->kv_heads = c->heads;
    if (c->head_dim == 0) c->head_dim = c->hidden / c->heads;
    if (c->heads > 1 << 16)
        return RSP_FAIL(RSP_UNSUPPORTED, "there are %" PRId64 " attention heads; the most is 65536",
                        c->heads);
    if (c->heads % c->kv_heads != 0)
        return RSP_FAIL(RSP_INVALID,
                        "num_key_value_heads (%" PRId64 ") does not divide num_attention_heads (%" PRId64 ")",
                        c->kv_heads, c->heads);
    if (c->head_dim < 1 || c->head_dim > RSP_MAX_HEAD_DIM)
        return RSP_FAIL(RSP_UNSUPPORTED, "head_dim is %" PRId64 "; it must be 1 to %d", c->head_dim,
                        RSP_MAX_HEAD_DIM);
    return RSP_OK;
}

static rsp_status read_masks(json *root, model_config *c) {
    json *types = json_get(root, "layer_types");
    if (!c->uses_window) c->window = 0;
    if (c->window > 0 && !c->architecture->has_windows)
        return RSP_FAIL(RSP_UNSUPPORTED, "the setting sliding_window is %" PRId64 ", but a %s has no window",
                        c->window, c->architecture->class_name);
    if (types && json_length(types) != c->layers)
        return RSP_FAIL(RSP_INVALID,
                        "layer_types must be a list with a type for each of the %" PRId64 " layers",
                        c->layers);
    for (int64_t layer = 0; layer < c->layers; layer++) {
        json *type = json_at(types, layer);
        bool windowed = c->window > 0 &&
                        (types ? json_is_text(type, "sliding_attention") : layer >= c->first_windowed_layer);
        if (types && !windowed && !json_is_text(type, "full_attention"))
            return RSP_FAIL(RSP_UNSUPPORTED,
                            "layer_types[%" PRId64 "] is %.60s; full_attention is supported, and "
                            "sliding_attention with a sliding_window that is switched on",
                            layer, json_show(type));
        c->mask_of_layer[layer] = windowed ? MASK_WINDOW : MASK_CAUSAL;
    }
    return RSP_OK;
}

/* A negative id counts from the end, as in PyTorch. */
static rsp_status read_pad_token(json *root, model_config *c) {
    json *given = json_get(root, "pad_token_id");
    if (!c->architecture->has_pad_token || !json_has(root, "pad_token_id")) return RSP_OK;
    RSP_TRY(json_read_integer(root, "pad_token_id", -c->vocabulary, c->vocabulary - 1, &c->pad_token));
    c->pad_token = given ? (c->pad_token + c->vocabulary) % c->vocabulary : -1;
    return RSP_OK;
}

static rsp_status read_settings(json *root, model_config *c) {
    const architecture *a;
    RSP_TRY(find_architecture(root, &a));
    *c = a->defaults;
    c->architecture = a;
    for (int list = 0; list < SETTING_LISTS; list++)
        for (const setting_row *row = setting_list(a, list); row->name; row++)
            RSP_TRY(read_setting(root, row, c));
    if (c->intermediate == 0) c->intermediate = 4 * c->hidden;
    if (!json_as_real(json_get(root, "initializer_range"), &c->initial_deviation))
        c->initial_deviation = 0.02;
    RSP_TRY(complete_heads(c));
    if (c->layer_norm && c->heads * c->head_dim != c->hidden)
        return RSP_FAIL(RSP_INVALID,
                        "the %" PRId64 " heads do not divide the hidden size, %" PRId64
                        ", into parts of head_dim, %" PRId64,
                        c->heads, c->hidden, c->head_dim);
    RSP_TRY(read_masks(root, c));
    RSP_TRY(read_pad_token(root, c));
    if (a->rope) return rope_read(root, a->rope, c->head_dim, c->max_positions, &c->rope);
    if (c->max_positions <= MOST_WIDTH) return RSP_OK;
    return RSP_FAIL(RSP_UNSUPPORTED, "%" PRId64 " positions are too many for an embedding", c->max_positions);
}

rsp_status config_read(json *root, const char *path, model_config *config) {
    return error_in(path, read_settings(root, config));
}

/* What is not used */

static bool is_known(const architecture *a, const char *name) {
    for (int list = 0; list < SETTING_LISTS; list++)
        for (const setting_row *row = setting_list(a, list); row->name; row++)
            if (row->names ? string_is_among(name, row->names) : strcmp(row->name, name) == 0) return true;
    return false;
}

void config_print_unused(json *root, const char *path, const model_config *config) {
    JSON_EACH (root, member) {
        if (member.value && !is_known(config->architecture, member.key))
            message_print("note: %s: the setting %.80s is unknown, and is not used", path, member.key);
    }
}

/* Other questions */

static rsp_status read_shape(json *root, model_config *c) {
    RSP_TRY(json_read_integer(root, "n_embd", 1, MOST_WIDTH, &c->hidden));
    RSP_TRY(json_read_integer(root, "n_head", 1, MOST_WIDTH, &c->heads));
    RSP_TRY(json_read_integer(root, "hidden_size", 1, MOST_WIDTH, &c->hidden));
    RSP_TRY(json_read_integer(root, "num_attention_heads", 1, MOST_WIDTH, &c->heads));
    if (c->hidden == 0 || c->heads == 0)
        return RSP_FAIL(
            RSP_UNSUPPORTED,
            "there is no hidden_size or num_attention_heads; give --heads, --kv-heads and --head-dim");
    RSP_TRY(json_read_integer(root, "num_key_value_heads", 1, c->heads, &c->kv_heads));
    RSP_TRY(json_read_integer(root, "head_dim", 1, MOST_WIDTH, &c->head_dim));
    return complete_heads(c);
}

rsp_status config_read_shape(const char *folder, rsp_shape *shape) {
    json *root;
    model_config config = {0};
    const char *path = PATH_IN(folder, CONFIG_FILE);
    RSP_TRY(json_read_file(path, &root));
    rsp_status status = read_shape(root, &config);
    json_free(root);
    *shape = config_shape(&config, RSP_F32);
    return error_in(path, status);
}

/* Real numbers are hashed in single precision, since two C libraries may differ in pow's last bit. */
uint64_t config_hash(const model_config *c) {
    const int64_t integers[] = {c->architecture - ARCHITECTURES,
                                c->layers,
                                c->hidden,
                                c->intermediate,
                                c->vocabulary,
                                c->heads,
                                c->kv_heads,
                                c->head_dim,
                                c->pad_token,
                                c->tied_head,
                                c->attention_bias,
                                c->mlp_bias,
                                c->parallel_residual,
                                c->activation,
                                c->scales_by_head_dim,
                                c->scales_by_layer,
                                c->window,
                                config_embeds_positions(c) ? c->max_positions : 0};
    float reals[2 + RSP_COUNT(c->rope.per_position)] = {(float)c->norm_epsilon, (float)c->rope.amplitude};
    for (int64_t i = 0; i < c->rope.count; i++) reals[2 + i] = (float)c->rope.per_position[i];
    uint64_t hash = rsp_hash_bytes(rsp_hash_bytes(0, integers, sizeof integers), reals, sizeof reals);
    hash = rsp_hash_bytes(hash, c->dropout, sizeof c->dropout);
    return rsp_hash_bytes(hash, c->mask_of_layer, c->layers);
}
