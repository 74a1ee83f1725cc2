"""Which models can be split. A model may mix tokens anywhere, and nothing tells of it but a wrong loss. So
only families that the tests compare with their unsplit run are taken."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ringspan._model.adapters import check_adapters


class Logits(NamedTuple):
    """What a family's forward does behind its head: softcap * tanh(scale * logits / softcap)."""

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
    _check_layers(model)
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


def _check_layers(model: Any) -> None:
    others = sorted(set(getattr(model.config, "layer_types", None) or ()) - _LAYER_TYPES)
    others += sorted({type(x).__name__ for x in model.modules() if isinstance(x, _MIX_TOKENS)})
    if others or getattr(model, "_is_stateful", False):
        names = ", ".join(others) or "recurrent ones"
        raise NotImplementedError(f"{type(model).__name__} has layers that are wrong on a shard: {names}")


def check_settings(model: Any) -> None:
    """Those that may change at any time."""
    config = model.config
    if hasattr(model, "_loss_function"):
        raise NotImplementedError("the model's own loss_function needs logits; use the output's logprobs")
    if getattr(config, "output_router_logits", False):
        raise NotImplementedError(ROUTER_LOSS)
    _check_layers(model)
    check_adapters(model)
    for hook in model.get_output_embeddings()._forward_hooks.values():
        if not is_pytorchs(hook):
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


def is_pytorchs(function: Any) -> bool:
    return str(getattr(getattr(function, "func", function), "__module__", "")).startswith("torch.")


def layer_windows(config: Any) -> list[int | None]:
    """What the layout should expect of each layer. Each layer's own mask has the last word."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None)
    return [window if kind == "sliding_attention" else None for kind in kinds] if kinds else [window]


def rope_reads_the_length(config: Any) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [each.get("rope_type", "") for each in (rope, *rope.values()) if isinstance(each, dict)]
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)
