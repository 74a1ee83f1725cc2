"""Which models and adapters can be split.

A model may mix tokens anywhere in its code, and only a wrong loss would show it. So a family is accepted only
if the tests compare it with its unsplit run, and an adapter only if all its settings treat each token alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ringspan._parallelism.state import is_from_pytorch


class Logits(NamedTuple):
    """What a family's forward does to the logits: softcap * tanh(scale * logits / softcap)."""

    scale: float = 1.0
    softcap: float | None = None


def _capped(config: Any) -> Logits:
    return Logits(softcap=config.final_logit_softcapping)


FAMILIES: dict[str, Callable[[Any], Logits]] = {
    **dict.fromkeys(
        (
            *("llama", "mistral", "ministral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
            *("olmo", "olmo2", "olmo3", "olmoe", "gpt_neox", "gpt2", "gpt_oss", "gemma", "phi", "phi3"),
            *("smollm3", "starcoder2", "glm4", "deepseek_v3"),
        ),
        lambda config: Logits(),
    ),
    "gemma2": _capped,
    "gemma3_text": _capped,
    "granite": lambda config: Logits(scale=1 / config.logits_scaling),
    "cohere": lambda config: Logits(scale=config.logit_scale),
}

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_MIX_TOKENS = nn.Conv1d, nn.RNNBase, nn.MultiheadAttention, nn.modules.batchnorm._NormBase


def check_model(model: Any) -> None:
    name, config = type(model).__name__, model.config
    check_layers(model)
    if config.model_type not in FAMILIES:
        raise NotImplementedError(
            f"{name} is of the family {config.model_type!r}, which is not known to be right on shards; "
            f"those are {', '.join(sorted(FAMILIES))}"
        )
    if model.get_output_embeddings() is None or model.base_model is model or not model.can_generate():
        raise NotImplementedError(f"{name} is no causal language model; load it with AutoModelForCausalLM")
    if not type(model).forward.__module__.startswith("transformers.models.") or "forward" in vars(model):
        raise NotImplementedError(
            f"this {name}'s forward is not that of transformers, and would be left out; "
            "call parallelize before anything wraps it, such as Accelerate's prepare"
        )
    check_settings(model)


def check_layers(model: Any) -> None:
    others = sorted(set(getattr(model.config, "layer_types", None) or ()) - _LAYER_TYPES)
    others += sorted({type(x).__name__ for x in model.modules() if isinstance(x, _MIX_TOKENS)})
    if others or getattr(model, "_is_stateful", False):
        names = ", ".join(others) or "recurrent ones"
        raise NotImplementedError(f"{type(model).__name__} has layers that are wrong on a shard: {names}")


def check_settings(model: Any) -> None:
    """Checks the settings that may change at any time, even between batches."""
    config = model.config
    if hasattr(model, "_loss_function"):
        raise NotImplementedError("the model's own loss_function needs logits; use the output's logprobs")
    if getattr(config, "output_router_logits", False):
        raise NotImplementedError(ROUTER_LOSS)
    _check_adapters(model)
    for hook in model.get_output_embeddings()._forward_hooks.values():
        if not is_from_pytorch(hook):
            raise NotImplementedError(
                "a forward hook on the model's head would get log-probs in place of logits"
            )
    for setting, usual in (
        ("is_causal", True),
        ("use_bidirectional_attention", False),
        ("add_cross_attention", False),
        ("output_attentions", False),
    ):
        value = getattr(config, setting, None)
        if value is not None and bool(value) != usual:
            raise NotImplementedError(f"a model with {setting}={value} cannot be split")


ROUTER_LOSS = (
    "output_router_logits asks for a router's balance loss, which is wrong on a shard; switch it off"
)


def layer_windows(config: Any) -> list[int | None]:
    """The sliding window that the layout should expect of each layer. The window that a layer really gets
    comes from the mask that the model makes for it."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None)
    return [window if kind == "sliding_attention" else None for kind in kinds] if kinds else [window]


def rope_reads_the_length(config: Any) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [each.get("rope_type", "") for each in (rope, *rope.values()) if isinstance(each, dict)]
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)


_SAFE_ADAPTER_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "fan_in_fan_out", "ensure_weight_tying"),
    # What is trained
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *(
        "bias",
        "lora_bias",
        "modules_to_save",
        "trainable_token_indices",
        "token_indices",
        "layer_replication",
    ),
    # Sizes and scales
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout"),
    # First weights
    *("init_lora_weights", "init_weights", "loftq_config", "eva_config", "corda_config", "astra_config"),
    "lora_ga_config",
    # Variants
    *("use_dora", "use_bdlora", "use_qalora", "qalora_group_size", "arrow_config", "kasa_config"),
}
_UNSAFE_ADAPTER_SETTINGS = {
    "alora_invocation_tokens": "activated LoRA looks for these tokens in the whole sequence",
    "velora_config": "VeLoRA takes a mean over the batch's tokens",
    "monteclora_config": "MonteCLoRA draws one set of weights for the whole batch",
}


def _check_adapters(model: Any) -> None:
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type not in ("LORA", "TRAINABLE_TOKENS"):
            raise NotImplementedError(
                f"of PEFT's adapters LoRA is known to be right on shards, not {adapter.peft_type}"
            )
        for name, value in vars(adapter).items():
            if (
                value
                and name not in _SAFE_ADAPTER_SETTINGS
                and name[0] != "_"
                and value != _default(adapter, name)
            ):
                reason = _UNSAFE_ADAPTER_SETTINGS.get(
                    name, "it is not among the settings known to treat each token alone"
                )
                raise NotImplementedError(f"the adapter's {name} cannot be split, so leave it out: {reason}")


def _default(adapter: Any, name: str) -> object:
    """The default in PEFT's own class, since a subclass may switch anything on."""
    kind = next(kind for kind in type(adapter).__mro__ if kind.__module__.startswith("peft."))
    return getattr(kind, name, None)
