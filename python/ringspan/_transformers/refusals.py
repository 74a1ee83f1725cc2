"""The models, settings and adapters that are refused at sight. trial.py finds the others by running them.

An adapter is accepted only if all its settings are known to treat each token alone.
"""

from typing import Any

from ringspan._parallelism.state import is_from_pytorch
from ringspan._transformers.anatomy import body_of, text_config


def check_model(model: Any) -> None:
    name = type(model).__name__
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    if model.get_output_embeddings() is None or not is_causal or body_of(model) is model:
        raise NotImplementedError(f"{name} is no causal language model; load it with AutoModelForCausalLM")
    if "forward" in vars(model):
        raise NotImplementedError(
            f"this {name}'s forward is not that of transformers, and would be left out; "
            "call parallelize before anything wraps it, such as Accelerate's prepare"
        )
    if base := _overridden_family(model):
        raise NotImplementedError(
            f"{name}'s forward is not that of transformers' {base.__name__}, and would be left out; "
            "compute a loss of your own from the output's logprobs or hidden_states"
        )
    check_settings(model)


def _overridden_family(model: Any) -> type | None:
    """A subclass's forward exists to do more than its base's, maybe on inputs that no trial has. A new family
    has a config of its own."""
    definers = [kind for kind in type(model).__mro__ if "forward" in vars(kind)]
    for base in definers[1:] if not definers[0].__module__.startswith("transformers.") else ():
        family = getattr(getattr(base, "config_class", None), "model_type", None)
        if base.__module__.startswith("transformers.") and family == model.config.model_type:
            return base
    return None


def check_settings(model: Any) -> None:
    """Checks the settings that may change at any time, even between batches."""
    config = text_config(model)
    if hasattr(model, "_loss_function"):
        raise NotImplementedError("the model's own loss_function needs logits; use the output's logprobs")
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
        ("layerdrop", False),  # each rank would drop other layers
    ):
        value = getattr(config, setting, None)
        if value not in (None, "vision") and bool(value) != usual:
            raise NotImplementedError(f"a model with {setting}={value} cannot be split")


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
