"""What a backend is given and what it must provide: `Scores`, `Kind`, `Job` and `Backend`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ringspan._native import CData, ffi, pointer_to
from ringspan._planning.flex_mods import ScoreMod
from ringspan._planning.mask import Complexity
from ringspan._planning.steps import Pass, Place, Shape

_LARGEST = torch.finfo(torch.float32).max


class Scores(NamedTuple):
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

    def checked(self, batch: int, heads: int, tokens: int) -> "Scores":
        """The result's bias is [batch, heads, tokens, tokens]."""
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
        if self.bias is None:
            return self
        whole = (batch, heads, tokens, tokens)
        if self.bias.dim() > 4 or any(
            have not in (1, want) for have, want in zip(self.bias.shape[::-1], whole[::-1], strict=False)
        ):
            raise ValueError(f"bias is {tuple(self.bias.shape)}, but must broadcast to the whole {whole}")
        return self._replace(bias=self.bias.expand(whole))

    def features(self) -> frozenset[str]:
        """The options in use that not every backend supports."""
        used = {
            "softcap": self.softcap > 0,
            "alibi_slopes": self.alibi_slopes is not None,
            "bias": self.bias is not None,
            "dropout_p": self.dropout > 0,
            "score_mod": self.score_mod is not None,
            "exact mode": self.exact,
        }
        return frozenset(filter(used.get, used))


class Switches(NamedTuple):
    """PyTorch's global settings that bear on the choice of a kernel."""

    deterministic: bool
    warn_only: bool
    flash: bool
    cudnn: bool

    @staticmethod
    def now() -> "Switches":
        return Switches(
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
            torch._C._get_flash_sdp_enabled(),
            torch._C._get_cudnn_sdp_enabled(),
        )


class Kind(NamedTuple):
    """A kind of call: all that can be known of it without its plan and its tensors."""

    backward: bool
    batch: int
    shape: Shape
    device: torch.device
    scale: float
    softcap: float
    dropout: float
    features: frozenset[str]
    switches: Switches

    @staticmethod
    def of(backward: bool, batch: int, shape: Shape, device: torch.device, scores: Scores) -> "Kind":
        numbers = scores.scale, scores.softcap, scores.dropout
        return Kind(backward, batch, shape, device, *numbers, scores.features(), Switches.now())

    def as_c_call(self, steps: Pass) -> CData:
        """An rsp_call without tensors, which is enough to choose its kernel. Of the slopes and the bias it
        says only whether they are NULL."""
        call = ffi.new("rsp_call *", (steps.plan, steps.pointer))
        scores = call.scores
        scores.scale, scores.softcap, scores.dropout = self.scale, self.softcap, self.dropout
        for name in self.features & {"alibi_slopes", "bias"}:
            setattr(scores, name, ffi.cast("float *", 1))
        return call


class Job(NamedTuple):
    """One pass over a batch. Its tensors are [batch, heads, tokens, width], and a log-sum-exp has no width.
    Their last dimension has no gaps, and in memory each row of the batch continues the tokens of the last."""

    steps: Pass
    kind: Kind
    tensors: dict[Place, Tensor]
    scores: Scores
    d_sinks: Tensor | None = None
    lse_has_gradient: bool = False  # possibly, on any rank whose queries this one computes
    reserved_sms: int = 0

    def as_c_call(self) -> CData:
        """An rsp_call that points into the job's plan and tensors. It is valid while the job lives."""
        call, scores = self.kind.as_c_call(self.steps), self.scores
        call.d_sinks, call.scores.dropout_seed = pointer_to(self.d_sinks), scores.seed
        call.scores.alibi_slopes, call.scores.sinks = (
            pointer_to(scores.alibi_slopes),
            pointer_to(scores.sinks),
        )
        if scores.bias is not None:
            call.scores.bias = pointer_to(scores.bias)
            call.bias_row_stride, *call.scores.bias_strides = scores.bias.stride()
        tensors = call.tensors
        for place, x in self.tensors.items():
            strides = x.stride()
            tensors[place] = pointer_to(x), strides[2], strides[1]
        return call

    def new_workspace(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.kind.device)


class Started(NamedTuple):
    """A job for which everything is allocated."""

    workspace: Tensor  # it starts with the pass's buffers
    compute: Callable[[range], None]  # carries out these steps, and skips transfers and waits


@dataclass(frozen=True)
class Backend:
    name: str
    # Derives from passes whatever their jobs will need. The kinds have one device. It may run on any thread.
    prepare: Callable[[Sequence[tuple[Pass, Kind]]], None]
    start: Callable[[Job], Started]
    # Returns what the backend lacks to run on a device, or None if it runs there.
    missing_support: Callable[[torch.device], str | None]
    masks: Complexity  # the most complex masks that it takes
    dtypes: tuple[torch.dtype, ...]
    largest_dim: int
    features: frozenset[str] = frozenset()
    # Names the instruction set or GPU architecture, on which the bits of exact mode depend.
    instructions: Callable[[torch.device], str] = str
    needs_output: bool = False  # whether its backward kernel takes the output in place of delta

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
