"""Context-parallel attention for PyTorch: one sequence over many ranks, with the unsplit result."""

import importlib
from typing import TYPE_CHECKING

from ringspan import _pickles

if TYPE_CHECKING:
    from ringspan._attention.functional import attention
    from ringspan._attention.prepared import plan_ahead
    from ringspan._distributed.watchdog import watch
    from ringspan._drop_in.functions import flex_attention, scaled_dot_product_attention
    from ringspan._drop_in.style import ContextParallel
    from ringspan._loss.logprobs import logprobs, logprobs_from_logits
    from ringspan._loss.objective import Loss, policy_loss
    from ringspan._loss.rollouts import Rollouts, group_advantages, pack_rollouts
    from ringspan._loss.terms import Response, Terms
    from ringspan._planning.machine import Machine
    from ringspan._planning.mask import Mask, Slice
    from ringspan._planning.plan import Plan
    from ringspan._recurrent.functional import causal_conv1d, gated_delta_rule, mamba2_scan
    from ringspan._transformers.parallelize import Parallelized, parallelize

__version__ = "0.1.0"

__all__ = [
    "ContextParallel",
    "Loss",
    "Machine",
    "Mask",
    "Parallelized",
    "Plan",
    "Response",
    "Rollouts",
    "Slice",
    "Terms",
    "attention",
    "causal_conv1d",
    "flex_attention",
    "gated_delta_rule",
    "group_advantages",
    "logprobs",
    "logprobs_from_logits",
    "mamba2_scan",
    "pack_rollouts",
    "parallelize",
    "plan_ahead",
    "policy_loss",
    "scaled_dot_product_attention",
    "watch",
]

_MODULES = (
    "_attention.functional",
    "_attention.prepared",
    "_distributed.watchdog",
    "_drop_in.functions",
    "_drop_in.style",
    "_loss.logprobs",
    "_loss.objective",
    "_loss.rollouts",
    "_loss.terms",
    "_planning.machine",
    "_planning.mask",
    "_planning.plan",
    "_recurrent.functional",
    "_transformers.parallelize",
)

_pickles.register_former_modules()

if not TYPE_CHECKING:  # or a misspelt name would pass the type check

    def __getattr__(name: str) -> object:
        """PyTorch and the C library load at the first use of a name, since `prepare` and `report` need
        neither. All names load together, so that torch.compile never has to trace this function."""
        if name not in __all__:
            raise AttributeError(f"module 'ringspan' has no attribute {name!r}")
        for module in _MODULES:
            names = vars(importlib.import_module(f"ringspan.{module}"))
            globals().update({public: names[public] for public in __all__ if public in names})
        for stored in ("Loss", "Machine", "Response", "Slice"):  # so that pickles name no private module
            globals()[stored].__module__ = __name__
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
