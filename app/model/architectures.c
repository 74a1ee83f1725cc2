/* Lists the supported architectures. A new one is a row in ARCHITECTURES, with the tables that it names. */
#include "model/architectures.h"

#define READ(name, kind, member) \
    { name, kind, .field = offsetof(model_config, member) }
#define SIZE(name, member) READ(name, SETTING_SIZE, member)
#define OPTIONAL_SIZE(name, member) READ(name, SETTING_OPTIONAL_SIZE, member)
#define POSITIVE(name, member) READ(name, SETTING_POSITIVE, member)
#define SWITCH(name, member) READ(name, SETTING_SWITCH, member)
#define FIXED(name, only) \
    { name, SETTING_FIXED, .value = (only) }
#define REFUSED(name, advice) \
    { name, SETTING_FIXED, .value = "null", .way_out = (advice) }
#define DROPOUT(name, site, usual) \
    { name, SETTING_DROPOUT, offsetof(model_config, dropout[site]), .value = (usual) }
#define KNOWN(...)                                                              \
    {                                                                           \
        "", SETTING_KNOWN, .names = (const char *const[]) { __VA_ARGS__, NULL } \
    }

/* Settings */

const setting_row COMMON_SETTINGS[] = {
    SIZE("num_hidden_layers", layers),
    SIZE("hidden_size", hidden),
    SIZE("vocab_size", vocabulary),
    SIZE("num_attention_heads", heads),
    SIZE("max_position_embeddings", max_positions),
    SWITCH("tie_word_embeddings", tied_head),
    OPTIONAL_SIZE("sliding_window", window),
    FIXED("rope_interleaved", "false"),
    FIXED("is_causal", "true"),
    FIXED("add_cross_attention", "false"),
    FIXED("attn_logit_softcapping", "null"),
    FIXED("final_logit_softcapping", "null"),
    REFUSED("quantization_config",
            "use the model from before it was quantized, or dequantize it with transformers"),
    REFUSED(
        "auto_map",
        "the model's own code cannot be run; remove the setting if transformers' class computes the same"),
    FIXED("num_local_experts", "null"),
    FIXED("per_layer_config", "{}"),
    FIXED("configuration_files", "[]"),
    KNOWN("transformers_weights", "tokenizer_class", "model_type", "architectures", "initializer_range",
          "layer_types", "pad_token_id", "bos_token_id", "eos_token_id", "_name_or_path", "_num_labels",
          "id2label", "label2id", "_attn_implementation_autoset", "dtype", "torch_dtype", "is_decoder",
          "is_llama_config", "pretraining_tp", "transformers_version", "transformers.js_config", "use_cache"),
    {0},
};

static const setting_row WITH_ROPE[] = {
    SIZE("intermediate_size", intermediate),
    DROPOUT("attention_dropout", DROP_ATTENTION, "0"),
    KNOWN("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor",
          "original_max_position_embeddings"),
    {0},
};

static const setting_row LIKE_LLAMA[] = {
    OPTIONAL_SIZE("num_key_value_heads", kv_heads),
    OPTIONAL_SIZE("head_dim", head_dim),
    POSITIVE("rms_norm_eps", norm_epsilon),
    FIXED("hidden_act", "\"silu\""),
    {0},
};

static const setting_row LLAMA[] = {
    SWITCH("attention_bias", attention_bias),
    SWITCH("mlp_bias", mlp_bias),
    SWITCH("use_sliding_window", uses_window),
    {0},
};

static const setting_row QWEN3[] = {
    SWITCH("attention_bias", attention_bias),
    SWITCH("use_sliding_window", uses_window),
    READ("max_window_layers", SETTING_INDEX, first_windowed_layer),
    {0},
};

static const setting_row QWEN2[] = {
    SWITCH("use_sliding_window", uses_window),
    READ("max_window_layers", SETTING_INDEX, first_windowed_layer),
    FIXED("use_mrope", "false"),
    {0},
};

static const setting_row OLMO2[] = {SWITCH("attention_bias", attention_bias), {0}};

static const setting_row GPT_NEOX[] = {
    POSITIVE("layer_norm_eps", norm_epsilon),
    SWITCH("attention_bias", attention_bias),
    OPTIONAL_SIZE("head_dim", head_dim),
    SWITCH("use_parallel_residual", parallel_residual),
    READ("hidden_act", SETTING_ACTIVATION, activation),
    DROPOUT("hidden_dropout", DROP_EMBEDDING, "0"),
    DROPOUT("hidden_dropout", DROP_ATTENTION_OUT, "0"),
    DROPOUT("hidden_dropout", DROP_MLP_OUT, "0"),
    KNOWN("rotary_emb_base", "rotary_pct", "classifier_dropout"),
    {0},
};

static const setting_row GPT2[] = {
    SIZE("n_layer", layers),
    SIZE("n_embd", hidden),
    SIZE("n_head", heads),
    SIZE("n_positions", max_positions),
    OPTIONAL_SIZE("n_inner", intermediate),
    POSITIVE("layer_norm_epsilon", norm_epsilon),
    SWITCH("scale_attn_weights", scales_by_head_dim),
    SWITCH("scale_attn_by_inverse_layer_idx", scales_by_layer),
    READ("activation_function", SETTING_ACTIVATION, activation),
    DROPOUT("attn_pdrop", DROP_ATTENTION, "0.1"),
    DROPOUT("embd_pdrop", DROP_EMBEDDING, "0.1"),
    DROPOUT("resid_pdrop", DROP_ATTENTION_OUT, "0.1"),
    DROPOUT("resid_pdrop", DROP_MLP_OUT, "0.1"),
    KNOWN("n_ctx", "reorder_and_upcast_attn", "summary_type", "summary_use_proj", "summary_activation",
          "summary_proj_to_labels", "summary_first_dropout", "task_specific_params"),
    {0},
};

static const rope_spelling USUAL_ROPE = {"rope_theta", NULL, 1},
                           NEOX_ROPE = {"rotary_emb_base", "rotary_pct", 0.25};

/* Modules */

static const module_row LLAMA_MODULES[] = {
    {"embed_tokens", EMBEDDING, VOCABULARY, HIDDEN},
    {"self_attn.q_proj", QKV, QUERIES, HIDDEN},
    {"self_attn.k_proj", QKV, KEYS, HIDDEN},
    {"self_attn.v_proj", QKV, KEYS, HIDDEN},
    {"self_attn.o_proj", ATTENTION_OUT, HIDDEN, QUERIES},
    {"mlp.gate_proj", UP, INNER, HIDDEN},
    {"mlp.up_proj", UP, INNER, HIDDEN},
    {"mlp.down_proj", DOWN, HIDDEN, INNER},
    {"norm", FINAL_NORM, HIDDEN, NO_WIDTH},
    {0},
};

static const module_row LLAMA_NORMS[] = {
    {"input_layernorm", ATTENTION_NORM, HIDDEN, NO_WIDTH},
    {"post_attention_layernorm", MLP_NORM, HIDDEN, NO_WIDTH},
    {0},
};

static const module_row QWEN3_NORMS[] = {
    {"input_layernorm", ATTENTION_NORM, HIDDEN, NO_WIDTH},
    {"self_attn.q_norm", QUERY_NORM, HEAD_DIM, NO_WIDTH},
    {"self_attn.k_norm", KEY_NORM, HEAD_DIM, NO_WIDTH},
    {"post_attention_layernorm", MLP_NORM, HIDDEN, NO_WIDTH},
    {0},
};

static const module_row OLMO2_NORMS[] = {
    {"self_attn.q_norm", QUERY_NORM, QUERIES, NO_WIDTH},
    {"self_attn.k_norm", KEY_NORM, KEYS, NO_WIDTH},
    {"post_attention_layernorm", ATTENTION_NORM, HIDDEN, NO_WIDTH},
    {"post_feedforward_layernorm", MLP_NORM, HIDDEN, NO_WIDTH},
    {0},
};

static const module_row GPT_NEOX_MODULES[] = {
    {"embed_in", EMBEDDING, VOCABULARY, HIDDEN},
    {"attention.query_key_value", QKV, ALL_HEADS, HIDDEN},
    {"attention.dense", ATTENTION_OUT, HIDDEN, QUERIES},
    {"mlp.dense_h_to_4h", UP, INNER, HIDDEN},
    {"mlp.dense_4h_to_h", DOWN, HIDDEN, INNER},
    {"final_layer_norm", FINAL_NORM, HIDDEN, NO_WIDTH},
    {0},
};

static const module_row GPT2_MODULES[] = {
    {"wte", EMBEDDING, VOCABULARY, HIDDEN},
    {"wpe", POSITION_EMBEDDING, POSITIONS, HIDDEN},
    {"ln_1", ATTENTION_NORM, HIDDEN, NO_WIDTH},
    {"attn.c_attn", QKV, ALL_HEADS, HIDDEN},
    {"attn.c_proj", ATTENTION_OUT, HIDDEN, QUERIES},
    {"ln_2", MLP_NORM, HIDDEN, NO_WIDTH},
    {"mlp.c_fc", UP, INNER, HIDDEN},
    {"mlp.c_proj", DOWN, HIDDEN, INNER},
    {"ln_f", FINAL_NORM, HIDDEN, NO_WIDTH},
    {0},
};

/* Architectures */

#define SIZES(layers_, hidden_, intermediate_, heads_, kv_heads_, vocabulary_, positions_)        \
    .layers = (layers_), .hidden = (hidden_), .intermediate = (intermediate_), .heads = (heads_), \
    .kv_heads = (kv_heads_), .vocabulary = (vocabulary_), .max_positions = (positions_),          \
    .scales_by_head_dim = true

#define NAMED_AS_LLAMA \
    .rope = &USUAL_ROPE, .has_pad_token = true, .body = "model.", .layers = "layers.", .head = "lm_head"

const architecture ARCHITECTURES[] = {
    {"llama",
     "LlamaForCausalLM",
     {SIZES(32, 4096, 11008, 32, 0, 32000, 2048), .norm_epsilon = 1e-6, .pad_token = -1, .uses_window = true},
     {WITH_ROPE, LIKE_LLAMA, LLAMA},
     NAMED_AS_LLAMA,
     .modules = {LLAMA_MODULES, LLAMA_NORMS}},

    {"mistral",
     "MistralForCausalLM",
     {SIZES(32, 4096, 14336, 32, 8, 32000, 131072), .norm_epsilon = 1e-6, .pad_token = -1, .window = 4096,
      .uses_window = true},
     {WITH_ROPE, LIKE_LLAMA},
     NAMED_AS_LLAMA,
     .modules = {LLAMA_MODULES, LLAMA_NORMS},
     .has_windows = true},

    {"qwen2",
     "Qwen2ForCausalLM",
     {SIZES(32, 4096, 22016, 32, 32, 151936, 32768), .norm_epsilon = 1e-6, .pad_token = -1, .qkv_bias = true,
      .window = 4096, .first_windowed_layer = 28},
     {WITH_ROPE, LIKE_LLAMA, QWEN2},
     NAMED_AS_LLAMA,
     .modules = {LLAMA_MODULES, LLAMA_NORMS},
     .has_windows = true},

    {"qwen3",
     "Qwen3ForCausalLM",
     {SIZES(32, 4096, 22016, 32, 32, 151936, 32768), .head_dim = 128, .norm_epsilon = 1e-6, .pad_token = -1,
      .qk_norm = QK_NORM_BY_HEAD, .window = 4096, .first_windowed_layer = 28},
     {WITH_ROPE, LIKE_LLAMA, QWEN3},
     NAMED_AS_LLAMA,
     .modules = {LLAMA_MODULES, QWEN3_NORMS},
     .has_windows = true},

    {"olmo2",
     "Olmo2ForCausalLM",
     {SIZES(32, 4096, 11008, 32, 0, 50304, 2048), .norm_epsilon = 1e-5, .pad_token = 1, .norms_after = true,
      .qk_norm = QK_NORM_WHOLE, .uses_window = true},
     {WITH_ROPE, LIKE_LLAMA, OLMO2},
     NAMED_AS_LLAMA,
     .modules = {LLAMA_MODULES, OLMO2_NORMS}},

    {"gpt_neox",
     "GPTNeoXForCausalLM",
     {SIZES(44, 6144, 24576, 64, 0, 50432, 2048), .norm_epsilon = 1e-5, .pad_token = -1,
      .attention_bias = true, .mlp_bias = true, .layer_norm = true, .parallel_residual = true,
      .activation = GELU, .uses_window = true},
     {WITH_ROPE, GPT_NEOX},
     &NEOX_ROPE,
     .body = "gpt_neox.",
     .layers = "layers.",
     .head = "embed_out",
     .modules = {GPT_NEOX_MODULES, LLAMA_NORMS},
     .interleaves_qkv = true},

    {"gpt2",
     "GPT2LMHeadModel",
     {SIZES(12, 768, 0, 12, 0, 50257, 1024), .norm_epsilon = 1e-5, .pad_token = -1, .tied_head = true,
      .attention_bias = true, .mlp_bias = true, .layer_norm = true, .activation = GELU_TANH,
      .uses_window = true},
     {GPT2},
     .body = "transformer.",
     .layers = "h.",
     .head = "lm_head",
     .modules = {GPT2_MODULES},
     .stores_transposed = true,
     .scales_residual_init = true},
    {0},
};
