"""The settings of transformers' Trainer that cannot be honoured."""

from collections.abc import Mapping
from typing import Any


def refused_settings(trainer: Any) -> dict[str, object]:
    """By name, with a value that is true if the trainer has the setting."""
    args, accelerator = trainer.args, trainer.accelerator
    layout, is_distributed = getattr(accelerator, "parallelism_config", None), args.world_size > 1
    return {
        "model_init": trainer.model is None,
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP 1 (set its version to 2)": trainer.is_fsdp_enabled and not accelerator.is_fsdp2,
        "tensor, context or sequence parallelism in parallelism_config": (
            layout is not None and layout.total_size > layout.dp_replicate_size * layout.dp_shard_size
        ),
        "several GPUs in one process": args.n_gpu > 1,
        "dispatch_batches": accelerator.dispatch_batches,
        "batch_rebalance": getattr(args, "train_sampling_strategy", None) == "batch_rebalance",
        "average_tokens_across_devices=False": is_distributed and not args.average_tokens_across_devices,
        "auto_find_batch_size": args.auto_find_batch_size,
        "use_liger_kernel's loss (set fused_linear_cross_entropy=False in liger_kernel_config)": (
            args.use_liger_kernel and (args.liger_kernel_config or {}).get("fused_linear_cross_entropy", True)
        ),
        "debug='underflow_overflow', which hooks the model's head": "underflow_overflow" in args.debug,
        f"optim={args.optim.value!r}, which updates weights before the ranks sum their gradients": (
            is_distributed and (args.optim in ("lomo", "adalomo") or args.optim.value.endswith("layerwise"))
        ),
    }


def refuse(trainer: Any, settings: Mapping[str, object]) -> None:
    for name, is_set in settings.items():
        if is_set:
            raise NotImplementedError(f"ringspan's {type(trainer).__name__} cannot be used with {name}")
