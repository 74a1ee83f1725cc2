"""Which of PEFT's adapters can be split: those whose every setting is known to treat each token alone."""

from typing import Any

_SETTINGS = {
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
_REASONS = {
    "alora_invocation_tokens": "activated LoRA looks for these tokens in the whole sequence",
    "velora_config": "VeLoRA takes a mean over the batch's tokens",
    "monteclora_config": "MonteCLoRA draws one set of weights for the whole batch",
}


def check_adapters(model: Any) -> None:
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type not in ("LORA", "TRAINABLE_TOKENS"):
            raise NotImplementedError(
                f"of PEFT's adapters LoRA is known to be right on shards, not {adapter.peft_type}"
            )
        for name, value in vars(adapter).items():
            if value and name not in _SETTINGS and name[0] != "_" and value != _default(adapter, name):
                reason = _REASONS.get(name, "it is not among the settings known to treat each token alone")
                raise NotImplementedError(f"the adapter's {name} cannot be split, so leave it out: {reason}")


def _default(adapter: Any, name: str) -> object:
    """PEFT's own, since a subclass may switch anything on."""
    kind = next(kind for kind in type(adapter).__mro__ if kind.__module__.startswith("peft."))
    return getattr(kind, name, None)
