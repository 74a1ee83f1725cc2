"""Context-parallel attention for PyTorch: one sequence over many ranks, with the unsplit result."""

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
]
