"""What each backend can do, and the choice among them. docs/pytorch.md has the same table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ringspan import _library
from ringspan._backends import flex, fused, native
from ringspan._backends.stock import StockKernels
from ringspan._interpreter import Compute, Job
from ringspan._pattern import Demand, Pattern
from ringspan._scores import Scores
from ringspan._steps import Shape

_HALVES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Backend:
    name: str
    start: Callable[[Job], Compute]
    runs_on: Callable[[torch.device], bool]
    masks: Demand
    dtypes: tuple[torch.dtype, ...]
    largest_dim: int
    features: frozenset[str] = frozenset()
    reserve: Callable[[], object] = lambda: None  # whatever may fail, before the ranks agree

    def lacks(self, device: torch.device, shape: Shape, demand: Demand, features: set[str]) -> list[str]:
        missing = sorted(features - self.features)
        if not self.runs_on(device):
            missing.append(f"a kernel for {device}")
        if demand > self.masks:
            missing.append("windows" if demand == Demand.WINDOWS else "masks from a mask_mod")
        if shape.dtype not in self.dtypes:
            missing.append(str(shape.dtype))
        if max(shape.dim, shape.value_dim) > self.largest_dim:
            missing.append(f"head sizes above {self.largest_dim}")
        return missing


_OFFSETS = "alibi_slopes on slices with an offset"
_SCORES = frozenset({"softcap", "alibi_slopes", "bias"})

BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            "cpu",
            native.start,
            lambda device: device.type == "cpu",
            Demand.PREDICATE,
            _library.TYPES,
            256,
            _SCORES | {"dropout_p", "exact mode", _OFFSETS},
            native.workers,
        ),
        Backend(
            "flash",
            lambda job: StockKernels(job, fused.flash_calls),
            fused.has_flash,
            Demand.WINDOWS,
            _HALVES,
            256,
        ),
        Backend(
            "cudnn",
            lambda job: StockKernels(job, fused.cudnn_calls),
            fused.has_cudnn,
            Demand.MANY_BLOCKS,
            _HALVES,
            128,
        ),
        Backend(
            "flex",
            lambda job: StockKernels(job, flex.calls),
            lambda device: device.type in ("cpu", "cuda"),
            Demand.PREDICATE,
            _library.TYPES,
            256,
            _SCORES | {"score_mod"},
        ),
    )
}


def choose(name: str, device: torch.device, shape: Shape, rows: Sequence[Pattern], scores: Scores) -> Backend:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"backend is {name!r}, but must be one of auto, {', '.join(BACKENDS)}")
    demand, features = max(row.demand for row in rows), scores.features()
    if "alibi_slopes" in features and any(row.has_offsets for row in rows):
        features.add(_OFFSETS)
    # cuDNN is the fastest on one long document, but takes a call and a compilation for each shape.
    order = ("cpu", "cudnn", "flash", "flex") if demand == Demand.ONE_BLOCK else tuple(BACKENDS)
    candidates = (
        [BACKENDS[each] for each in order if BACKENDS[each].runs_on(device)] if name == "auto" else []
    )
    reasons = []
    for backend in candidates or [BACKENDS["cpu" if name == "auto" else name]]:
        missing = backend.lacks(device, shape, demand, features)
        if not missing:
            return backend
        reasons.append(f"backend {backend.name!r} lacks {', '.join(missing)}")
    raise NotImplementedError("; ".join(reasons))
