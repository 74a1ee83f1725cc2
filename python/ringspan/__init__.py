"""Context-parallel attention for PyTorch: one sequence over many ranks, with the unsplit result."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ringspan.drop_in import flex_attention, scaled_dot_product_attention
    from ringspan.functional import attention
    from ringspan.head import logprobs, logprobs_from_logits
    from ringspan.mask import Mask, Slice
    from ringspan.objective import Loss, policy_loss
    from ringspan.parallel import Parallelized, parallelize
    from ringspan.plan import Machine, Plan
    from ringspan.rollouts import Rollouts, group_advantages, pack_rollouts
    from ringspan.style import ContextParallel
    from ringspan.terms import Response, Terms
    from ringspan.watchdog import watch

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
    "flex_attention",
    "group_advantages",
    "logprobs",
    "logprobs_from_logits",
    "pack_rollouts",
    "parallelize",
    "policy_loss",
    "scaled_dot_product_attention",
    "watch",
]

_MODULES = (
    "drop_in", "functional", "head", "mask", "objective", "parallel", "plan", "rollouts", "style", "terms",
    "watchdog",
)  # fmt: skip

if not TYPE_CHECKING:  # or a misspelt name would pass the type check

    def __getattr__(name: str) -> object:
        """PyTorch and the C library load at the first use of a name: `prepare` and `report` need neither."""
        if name not in __all__ and name not in _MODULES:
            raise AttributeError(f"module 'ringspan' has no attribute {name!r}")
        for module in _MODULES:
            names = vars(importlib.import_module(f"ringspan.{module}"))
            globals().update({public: names[public] for public in __all__ if public in names})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
