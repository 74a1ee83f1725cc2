"""Mends the FSDP2 that Accelerate sets up for a trainer."""

import dataclasses
import os
from typing import Any

from accelerate import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.fsdp import FSDPModule


def set_up(trainer: Any) -> None:
    state = trainer.accelerator.state
    # Accelerate would use DDP on CPUs, without a word.
    if state.distributed_type == DistributedType.MULTI_CPU and _is_asked_for():
        plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args or {})
        if state.mixed_precision != "no":
            plugin.set_mixed_precision(state.mixed_precision)
        state.distributed_type, state.fsdp_plugin, trainer.is_fsdp_enabled = (
            DistributedType.FSDP,
            plugin,
            True,
        )
        PartialState().distributed_type = DistributedType.FSDP
    # The head's output is log-probs, which must not be rounded to 16 bits.
    if trainer.accelerator.is_fsdp2 and (policy := state.fsdp_plugin.mixed_precision_policy) is not None:
        state.fsdp_plugin.mixed_precision_policy = dataclasses.replace(policy, output_dtype=None)


def _is_asked_for() -> bool:
    """Accelerate sets this variable for the Trainer's own arguments too."""
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def saves_shards(trainer: Any) -> bool:
    plugin = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
    return plugin is not None and "FULL_STATE_DICT" not in str(plugin.state_dict_type)


def reshard(reference: nn.Module | None) -> None:
    """A reference model has no backward pass to free what FSDP has kept for one."""
    for module in () if reference is None else reference.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
