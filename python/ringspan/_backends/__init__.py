"""What each backend can do, and the choice among them. docs/pytorch.md has the same table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ringspan import _library
from ringspan._backends import cuda, flex, fused, native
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
    absence: Callable[[torch.device], str | None]  # what it lacks to run there
    masks: Demand
    dtypes: tuple[torch.dtype, ...]
    largest_dim: int
    features: frozenset[str] = frozenset()
    # Does whatever may fail before the ranks agree, and gives the bytes of the job's workspace.
    prepare: Callable[[Job], int] = lambda job: job.steps.workspace_bytes
    instructions: Callable[[torch.device], str] = str  # what gives exact mode its bits

    def lacks(self, device: torch.device, shape: Shape, demand: Demand, features: set[str]) -> list[str]:
        missing = sorted(features - self.features)
        if absence := self.absence(device):
            missing.append(absence)
        if demand > self.masks:
            missing.append("windows" if demand == Demand.WINDOWS else "masks from a mask_mod")
        if shape.dtype not in self.dtypes:
            missing.append(str(shape.dtype))
        if max(shape.dim, shape.value_dim) > self.largest_dim:
            missing.append(f"head sizes above {self.largest_dim}")
        return missing


_OFFSETS = "alibi_slopes on slices with an offset"
_REPEATS = "a deterministic backward, which torch.use_deterministic_algorithms asks for"
_SCORES = frozenset({"softcap", "alibi_slopes", "bias"})
_OURS = _SCORES | {"dropout_p", "exact mode", _OFFSETS, _REPEATS}


def _absent_unless(runs_on: Callable[[torch.device], bool]) -> Callable[[torch.device], str | None]:
    return lambda device: None if runs_on(device) else f"a kernel for {device}"


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            "cpu",
            native.start,
            _absent_unless(lambda device: device.type == "cpu"),
            Demand.PREDICATE,
            _library.TYPES,
            256,
            _OURS,
            native.prepare,
            lambda device: native.instruction_set(),
        ),
        Backend(
            "cuda",
            cuda.start,
            cuda.absence,
            Demand.PREDICATE,
            _HALVES,
            256,
            _OURS,
            cuda.prepare,
            cuda.architecture,
        ),
        Backend(
            "flash",
            lambda job: StockKernels(job, fused.flash_calls),
            _absent_unless(fused.has_flash),
            Demand.WINDOWS,
            _HALVES,
            256,
            frozenset({_REPEATS}),  # its operator reads PyTorch's switch itself
        ),
        Backend(
            "cudnn",
            lambda job: StockKernels(job, fused.cudnn_calls),
            _absent_unless(fused.has_cudnn),
            Demand.MANY_BLOCKS,
            _HALVES,
            128,
        ),
        Backend(
            "flex",
            lambda job: StockKernels(job, flex.calls),
            _absent_unless(lambda device: device.type in ("cpu", "cuda")),
            Demand.PREDICATE,
            _library.TYPES,
            256,
            _SCORES | {"score_mod", _REPEATS},
        ),
    )
}


def _candidates(device: torch.device, demand: Demand) -> list[Backend]:
    """In the order of `auto`. cuDNN is the fastest of PyTorch's on one long document, but takes a call and a
    compilation for each shape."""
    stock = ("cudnn", "flash", "flex") if demand == Demand.ONE_BLOCK else ("flash", "cudnn", "flex")
    order = ("cpu", "cuda", *stock) if cuda.is_proven(device) else ("cpu", *stock, "cuda")
    # On a GPU, an error should also say why our kernels are missing.
    return [
        BACKENDS[name] for name in order if BACKENDS[name].absence(device) is None or name == device.type
    ] or [BACKENDS["cpu"]]


def choose(
    name: str,
    device: torch.device,
    shape: Shape,
    rows: Sequence[Pattern],
    scores: Scores,
    backward: bool = False,
) -> Backend:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"backend is {name!r}, but must be one of auto, {', '.join(BACKENDS)}")
    demand, features = max(row.demand for row in rows), scores.features()
    if "alibi_slopes" in features and any(row.has_offsets for row in rows):
        features.add(_OFFSETS)
    # With warn_only, a backend that was asked for by name runs, and PyTorch's operator gives the warning.
    may_vary = name != "auto" and torch.is_deterministic_algorithms_warn_only_enabled()
    if backward and torch.are_deterministic_algorithms_enabled() and not may_vary:
        features.add(_REPEATS)
    reasons = []
    for backend in _candidates(device, demand) if name == "auto" else [BACKENDS[name]]:
        missing = backend.lacks(device, shape, demand, features)
        if not missing:
            return backend
        reasons.append(f"backend {backend.name!r} lacks {', '.join(missing)}")
    raise NotImplementedError("; ".join(reasons))
