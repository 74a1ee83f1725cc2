"""What trial.py has found out about a model's class and config."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

_MIX_TOKENS = nn.Conv1d, nn.RNNBase, nn.MultiheadAttention, nn.modules.batchnorm._NormBase


class Logits(NamedTuple):
    """The model's logits are `softcap * tanh(scale * head(before * hidden) / softcap)`."""

    scale: float = 1.0
    softcap: float | None = None
    before: float = 1.0


class Findings(NamedTuple):
    logits: Logits = Logits()
    calls: Mapping[type, int] = {}  # of our operators, that a module of each class makes itself
    mixers: frozenset[tuple[type, str]] = frozenset()  # the modules that `mixers_in` may find
    drops_keywords: bool = False  # see carrier.py
    has_balance_loss: bool = False  # under `output_router_logits`
    router_refusal: str | None = None

    def calls_of(self, layer: nn.Module) -> int:
        return sum(
            next((self.calls[x] for x in type(part).__mro__ if x in self.calls), 0)
            for part in layer.modules()
        )


def mixers_in(
    module: nn.Module, known: frozenset[tuple[type, str]] = frozenset()
) -> dict[tuple[type, str], str]:
    """PyTorch's own modules that mix tokens: their classes' names, by their parent's class and their name
    there. It passes over those that are known, and what wraps them."""
    found: dict[tuple[type, str], str] = {}
    for name, child in module.named_children():
        if not any((kind, name) in known for kind in type(module).__mro__):
            found |= (
                {(type(module), name): type(child).__name__}
                if isinstance(child, _MIX_TOKENS)
                else mixers_in(child, known)
            )
    return found
