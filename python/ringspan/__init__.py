"""Context-parallel attention for PyTorch: one sequence over many ranks, with the unsplit result."""

from ringspan.drop_in import flex_attention, scaled_dot_product_attention
from ringspan.functional import attention
from ringspan.mask import Mask, Slice
from ringspan.plan import Machine, Plan
from ringspan.style import ContextParallel

__version__ = "0.1.0"

__all__ = [
    "ContextParallel",
    "Machine",
    "Mask",
    "Plan",
    "Slice",
    "attention",
    "flex_attention",
    "scaled_dot_product_attention",
]
