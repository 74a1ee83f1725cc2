"""The options that shape a call's scores."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ringspan._agreement import Facts, Hashed
from ringspan._mods import ScoreMod

_LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Scores:
    """Tensors are fp32, and lie with the queries."""

    scale: float
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    bias: Tensor | None = None
    dropout: float = 0.0
    seed: int = 0
    score_mod: ScoreMod | None = None
    exact: bool = False

    def check(self, batch: int, heads: int, tokens: int) -> None:
        if not abs(self.scale) <= _LARGEST:
            raise ValueError(f"scale is {self.scale}, but must be finite")
        if not 0 <= self.softcap < 1e30:
            raise ValueError(f"softcap is {self.softcap}, but must be None or positive and finite")
        if not 0 <= self.dropout < 1 - 2**-25:
            raise ValueError(f"dropout_p is {self.dropout}, but must be in [0, 1)")
        for name, values in (("alibi_slopes", self.alibi_slopes), ("sinks", self.sinks)):
            if values is not None and values.shape != (heads,):
                raise ValueError(
                    f"{name} is {tuple(values.shape)}, but must have one number a head: ({heads},)"
                )
        whole = (batch, heads, tokens, tokens)
        if self.bias is not None and (
            self.bias.dim() > 4
            or any(
                have not in (1, want) for have, want in zip(self.bias.shape[::-1], whole[::-1], strict=False)
            )
        ):
            raise ValueError(f"bias is {tuple(self.bias.shape)}, but must broadcast to the whole {whole}")

    def of_row(self, row: int, batch: int, heads: int, tokens: int) -> "Scores":
        """With a bias of [heads, tokens, tokens]."""
        return (
            self
            if self.bias is None
            else replace(self, bias=self.bias.expand(batch, heads, tokens, tokens)[row])
        )

    def seeded(self, seed: int, row: int) -> "Scores":
        """Each row has dropout of its own."""
        return replace(self, seed=int(Hashed.of((seed, row)), 16)) if self.dropout else self

    def features(self) -> set[str]:
        """Those that not every backend has."""
        used = {
            "softcap": self.softcap > 0,
            "alibi_slopes": self.alibi_slopes is not None,
            "bias": self.bias is not None,
            "dropout_p": self.dropout > 0,
            "score_mod": self.score_mod is not None,
            "exact mode": self.exact,
        }
        return {name for name, is_used in used.items() if is_used}

    def facts(self) -> Facts:
        return {
            "the scale": self.scale,
            "the soft cap": self.softcap,
            "the ALiBi slopes": _digest(self.alibi_slopes),
            "the sinks": _digest(self.sinks),
            "the dropout": self.dropout,
            "exact mode": self.exact,
            "having a bias": self.bias is not None,
            "having a score_mod": self.score_mod is not None,
        }


def default_scale(dim: int) -> float:
    return 1 / math.sqrt(max(dim, 1))


def _digest(values: Tensor | None) -> Hashed:
    """Values on a GPU are not read, since the host would have to wait for them."""
    return Hashed.of(values.tolist() if values is not None and values.is_cpu else values is None)
