"""A tiny config for any family of transformers, made by cutting down its default one, setting by setting."""

import contextlib
import re

from transformers import AutoConfig, PreTrainedConfig

LAYERS = 4
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": 97,
    r"hidden_size|d_model|n_embd|emb_dim|word_embed_proj_dim": 32,
    r"(input_|output_)?embedding_size|embedding_dim": 32,
    r"lru_width|out_hidden_size": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*": 24,
    r"n_inner|d_inner|dff|d_ff|hidden_size_per_layer_input": 24,
    r"num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers": LAYERS,
    r"(swa_)?num_attention_heads|n_heads?|num_heads|.*coder_attention_heads|linear_num_(value_)?heads": 4,
    r"(swa_)?num_(global_)?key_value_heads|kv_n_heads|num_kv_heads": 2,
    r"linear_num_key_heads|index_n(um)?_heads": 2,
    r"(.*_)?head_dim|kv_channels|d_kv|.*_lora_rank|rotary_dim|.*state_size|mamba_d_state|laurel_rank": 8,
    r"mamba_(n|num)_heads": 8,
    r"mamba_d_head": 8,
    r"mamba_d_ssm": 64,
    r"(mamba_)?n_groups": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|num_kv_shared_layers": 1,
    r"sliding_window(_size)?|attention_window_size|window_size": 7,
    r"(attention_|mamba_)?chunk_size|floor_scale": 16,
    r"index_topk": 30,
}
DERIVED = {"qk_head_dim", "attention_hidden_size", "attention_head_dim", "mamba_headdim", "per_layer_config"}


def _spread(values):
    """Some of each kind, ending in the last layer's."""
    kinds = [x for i, x in enumerate(values) if x not in values[:i] and x != values[-1]] + [values[-1]]
    return (kinds * LAYERS)[-LAYERS:]


def _cut_down(config):
    layers, settings = getattr(config, "num_hidden_layers", None), {}
    for name, value in config.to_dict().items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(inner := vars(config).get(name), PreTrainedConfig):
            settings[name] = _cut_down(inner) | ({"model_type": inner.model_type} if inner.model_type else {})
        elif name in DERIVED:
            continue
        elif size and type(value) is int and value > 0:
            settings[name] = min(value, size)
        elif isinstance(value, list) and len(value) == layers:
            settings[name] = _spread(value) if not size else [size] * LAYERS
        elif name.endswith(("token_id", "token_index")) and isinstance(value, (int, list)):
            settings[name] = 1 if "pad" in name or "os_" in name else 96
        elif re.search("dropout|pdrop|jitter|layerdrop", name) and isinstance(value, float):
            settings[name] = 0.0
        elif name == "is_decoder":
            settings[name] = True
    if "qk_rope_head_dim" in settings and "num_key_value_heads" in settings:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    return settings


def tiny_config(family, **given):
    settings = {}
    with contextlib.suppress(Exception):  # some have no default
        settings = _cut_down(AutoConfig.for_model(family))
    for name, value in given.items():
        settings[name] = settings.get(name, {}) | value if name.endswith("_config") else value
    return AutoConfig.for_model(family, **settings)
