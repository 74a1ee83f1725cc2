"""What a backend is given and what it must provide: `Scores`, `Job` and `Backend`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ringspan._native import CData, ffi, pointer_to
from ringspan._planning.flex_mods import ScoreMod
from ringspan._planning.mask import Complexity
from ringspan._planning.steps import Pass, Place, Shape, Step

_LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Scores:
    """The options that shape a call's scores. Tensors are in fp32, on the device of the queries."""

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
        """The scores of one batch row, whose bias is [heads, tokens, tokens]."""
        return (
            self
            if self.bias is None
            else replace(self, bias=self.bias.expand(batch, heads, tokens, tokens)[row])
        )

    def features(self) -> set[str]:
        """The options in use that not every backend supports."""
        used = {
            "softcap": self.softcap > 0,
            "alibi_slopes": self.alibi_slopes is not None,
            "bias": self.bias is not None,
            "dropout_p": self.dropout > 0,
            "score_mod": self.score_mod is not None,
            "exact mode": self.exact,
        }
        return {name for name, is_used in used.items() if is_used}


@dataclass(frozen=True)
class Job:
    """One pass over one row of the batch."""

    steps: Pass
    row: int
    tensors: dict[Place, Tensor]  # each [tokens, heads, width]
    workspace: Tensor
    scores: Scores
    d_sinks: Tensor | None
    lse_has_gradient: bool  # on any rank
    reserved_sms: int = 0

    @property
    def device(self) -> torch.device:
        return self.workspace.device

    def as_c_call(self) -> CData:
        """An rsp_call that points into the job's plan and tensors. It is valid while the job lives."""
        call, scores = (
            ffi.new("rsp_call *", {"plan": self.steps.plan, "pass": self.steps.pointer}),
            self.scores,
        )
        call.d_sinks = pointer_to(self.d_sinks)
        call.scores = {
            "size": ffi.sizeof("rsp_scores"),
            "scale": scores.scale,
            "softcap": scores.softcap,
            "alibi_slopes": pointer_to(scores.alibi_slopes),
            "sinks": pointer_to(scores.sinks),
            "bias": pointer_to(scores.bias),
            "bias_strides": () if scores.bias is None else scores.bias.stride(),
            "dropout": scores.dropout,
            "dropout_seed": scores.seed,
        }
        for place, x in self.tensors.items():
            call.tensors[place] = {
                "data": pointer_to(x),
                "token_stride": x.stride(0),
                "head_stride": x.stride(1),
            }
        return call


Compute = Callable[[Step], None]
"""Carries out one step of a job. It is given every step that is neither a transfer nor a wait."""


@dataclass(frozen=True)
class Backend:
    name: str
    start: Callable[[Job], Compute]
    # Returns what the backend lacks to run on a device, or None if it runs there.
    missing_support: Callable[[torch.device], str | None]
    masks: Complexity  # the most complex masks that it takes
    dtypes: tuple[torch.dtype, ...]
    largest_dim: int
    features: frozenset[str] = frozenset()
    # Does everything that may fail, before the consistency check. Returns the bytes of the job's workspace.
    prepare: Callable[[Job], int] = lambda job: job.steps.workspace_bytes
    # Names the instruction set or GPU architecture, on which the bits of exact mode depend.
    instructions: Callable[[torch.device], str] = str

    def lacks(
        self, device: torch.device, shape: Shape, complexity: Complexity, features: set[str]
    ) -> list[str]:
        """Everything that keeps it from serving such a call, in words for an error."""
        missing = sorted(features - self.features)
        if unsupported := self.missing_support(device):
            missing.append(unsupported)
        if complexity > self.masks:
            missing.append("windows" if complexity == Complexity.WINDOWS else "masks from a mask_mod")
        if shape.dtype not in self.dtypes:
            missing.append(str(shape.dtype))
        if max(shape.dim, shape.value_dim) > self.largest_dim:
            missing.append(f"head sizes above {self.largest_dim}")
        return missing
