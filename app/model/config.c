#include "model/config.h"

#include "io/file.h"
#include "io/message.h"
#include "io/model_files.h"
#include "model/settings.h"

enum { MOST_LAYERS = 1 << 12, MOST_WIDTH = 1 << 24 };

typedef struct architecture {
    const char *model_type, *class_name;
    model_config defaults; /* transformers' */
} architecture;

static const architecture ARCHITECTURES[] = {
    {"llama",
     "LlamaForCausalLM",
     {.layers = 32,
      .hidden = 4096,
      .intermediate = 11008,
      .vocabulary = 32000,
      .heads = 32,
      .max_positions = 2048,
      .norm_epsilon = 1e-6}},
};

/* Settings that are read, here or in rope.c. */
static const char *const READ[] = {"model_type",
                                   "architectures",
                                   "num_hidden_layers",
                                   "hidden_size",
                                   "intermediate_size",
                                   "vocab_size",
                                   "num_attention_heads",
                                   "num_key_value_heads",
                                   "head_dim",
                                   "max_position_embeddings",
                                   "pad_token_id",
                                   "rms_norm_eps",
                                   "tie_word_embeddings",
                                   "attention_bias",
                                   "mlp_bias",
                                   "rope_theta",
                                   "rope_scaling",
                                   "rope_parameters",
                                   "original_max_position_embeddings",
                                   "use_sliding_window",
                                   NULL};

/* Settings that change nothing in training. */
static const char *const HARMLESS[] = {"_name_or_path",
                                       "_attn_implementation_autoset",
                                       "bos_token_id",
                                       "eos_token_id",
                                       "dtype",
                                       "torch_dtype",
                                       "initializer_range",
                                       "is_llama_config",
                                       "pretraining_tp",
                                       "transformers_version",
                                       "transformers.js_config",
                                       "use_cache",
                                       NULL};

/* Settings that must be absent, null, or have the one value that the decoder computes. */
static const struct {
    const char *name, *value;
} FIXED[] = {
    {"hidden_act", "\"silu\""},
    {"attention_dropout", "0"},
    {"partial_rotary_factor", "1"},
    {"rope_interleaved", "false"},
    {"is_causal", "true"},
    {"sliding_window", "null"},
    {"attn_logit_softcapping", "null"},
    {"final_logit_softcapping", "null"},
    {"quantization_config", "null"},
    {"auto_map", "null"},
    {"num_local_experts", "null"},
};

static rsp_status find_architecture(json_object *root, const architecture **found) {
    json_object *type = json_get(root, "model_type"), *classes = json_get(root, "architectures");
    if (!type) return RSP_FAIL(RSP_INVALID, "there is no model_type; is this a transformers model?");
    for (*found = ARCHITECTURES; *found < ARCHITECTURES + RSP_COUNT(ARCHITECTURES); ++*found) {
        if (!json_is_text(type, (*found)->model_type)) continue;
        if (!json_at(classes, 0) || json_is_text(json_at(classes, 0), (*found)->class_name)) return RSP_OK;
        return RSP_FAIL(RSP_UNSUPPORTED, "the architecture %.80s is not supported; of this type, only %s is",
                        json_show(json_at(classes, 0)), (*found)->class_name);
    }
    return RSP_FAIL(RSP_UNSUPPORTED,
                    "the architecture (model_type) %.80s is not supported; only \"llama\" is",
                    json_show(type));
}

static rsp_status check_fixed(json_object *root, const char *name, bool *is_fixed) {
    json_object *value = json_get(root, name);
    for (int64_t i = 0; i < RSP_COUNT(FIXED); i++) {
        if (strcmp(name, FIXED[i].name) != 0) continue;
        *is_fixed = true;
        char *end;
        double number, wanted = strtod(FIXED[i].value, &end);
        if (!value || strcmp(json_show(value), FIXED[i].value) == 0 ||
            (!*end && json_as_real(value, &number) && number == wanted))
            return RSP_OK;
        return RSP_FAIL(RSP_UNSUPPORTED, "the setting %s is %.80s, but only %s is supported", name,
                        json_show(value), FIXED[i].value);
    }
    return RSP_OK;
}

static rsp_status check_other_settings(json_object *root, const char *path, bool notes) {
    bool windowed = true;
    RSP_TRY(setting_switch(root, "use_sliding_window", &windowed));
    if (!windowed) json_object_object_del(root, "sliding_window");
    for (int noting = 0; noting <= notes; noting++) {
        json_object_object_foreach (root, name, value) {
            bool known = !value || is_among(name, READ) || is_among(name, HARMLESS);
            RSP_TRY(check_fixed(root, name, &known));
            if (noting && !known)
                message_print("note: %s: the setting %.80s is unknown, and is not used", path, name);
        }
    }
    return RSP_OK;
}

static rsp_status read_heads(json_object *root, model_config *c) {
    RSP_TRY(setting_integer(root, "num_attention_heads", 1, 1 << 16, &c->heads));
    c->kv_heads = c->heads;
    c->head_dim = c->hidden / c->heads;
    RSP_TRY(setting_integer(root, "num_key_value_heads", 1, c->heads, &c->kv_heads));
    RSP_TRY(setting_integer(root, "head_dim", 1, MOST_WIDTH, &c->head_dim));
    if (c->heads % c->kv_heads != 0)
        return RSP_FAIL(RSP_INVALID,
                        "num_key_value_heads (%" PRId64 ") does not divide num_attention_heads (%" PRId64 ")",
                        c->kv_heads, c->heads);
    if (c->head_dim < 2 || c->head_dim > RSP_MAX_HEAD_DIM || c->head_dim % 2 != 0)
        return RSP_FAIL(RSP_UNSUPPORTED, "head_dim is %" PRId64 "; it must be even, and 2 to %d", c->head_dim,
                        RSP_MAX_HEAD_DIM);
    return RSP_OK;
}

static rsp_status read_settings(json_object *root, model_config *c) {
    const architecture *row;
    RSP_TRY(find_architecture(root, &row));
    *c = row->defaults;
    RSP_TRY(setting_integer(root, "num_hidden_layers", 1, MOST_LAYERS, &c->layers));
    RSP_TRY(setting_integer(root, "hidden_size", 1, MOST_WIDTH, &c->hidden));
    RSP_TRY(setting_integer(root, "intermediate_size", 1, MOST_WIDTH, &c->intermediate));
    RSP_TRY(setting_integer(root, "vocab_size", 1, MOST_WIDTH, &c->vocabulary));
    RSP_TRY(setting_integer(root, "max_position_embeddings", 1, INT64_MAX, &c->max_positions));
    RSP_TRY(setting_positive(root, "rms_norm_eps", &c->norm_epsilon));
    RSP_TRY(setting_switch(root, "tie_word_embeddings", &c->tied_head));
    RSP_TRY(setting_switch(root, "attention_bias", &c->attention_bias));
    RSP_TRY(setting_switch(root, "mlp_bias", &c->mlp_bias));
    RSP_TRY(read_heads(root, c));
    /* A negative id counts from the end, as in PyTorch. */
    RSP_TRY(setting_integer(root, "pad_token_id", -c->vocabulary, c->vocabulary - 1, &c->pad_token));
    c->pad_token = json_get(root, "pad_token_id") ? (c->pad_token + c->vocabulary) % c->vocabulary : -1;
    return rope_read(root, c->head_dim, c->max_positions, &c->rope);
}

static rsp_status read_shape(json_object *root, model_config *c) {
    if (!json_get(root, "hidden_size") || !json_get(root, "num_attention_heads"))
        return RSP_FAIL(
            RSP_UNSUPPORTED,
            "there is no hidden_size or num_attention_heads; give --heads, --kv-heads and --head-dim");
    RSP_TRY(setting_integer(root, "hidden_size", 1, MOST_WIDTH, &c->hidden));
    return read_heads(root, c);
}

static rsp_status read_file(const char *folder, bool whole, bool notes, model_config *config) {
    char path[PATH_MAX];
    json_object *root;
    RSP_TRY(path_join(path, folder, CONFIG_FILE));
    RSP_TRY(json_read_file(path, &root));
    rsp_status status = whole ? read_settings(root, config) : read_shape(root, config);
    if (status == RSP_OK && whole) status = check_other_settings(root, path, notes);
    json_object_put(root);
    return status == RSP_OK ? RSP_OK : RSP_FAIL(status, "%s: %s", path, rsp_last_error());
}

rsp_status config_read(const char *folder, bool notes, model_config *config) {
    return read_file(folder, true, notes, config);
}

rsp_status config_read_shape(const char *folder, rsp_shape *shape) {
    model_config config = {.heads = 1};
    RSP_TRY(read_file(folder, false, false, &config));
    *shape = config_shape(&config);
    return RSP_OK;
}
