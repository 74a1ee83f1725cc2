"""The table of backends with what each can do, and the choice among them. docs/features.md has the same
table."""

from collections.abc import Callable, Sequence

import torch

from ringspan._backends import aten, cpu, cuda, flex
from ringspan._backends.interface import Backend, Scores
from ringspan._backends.torch_steps import TorchSteps
from ringspan._native import C_TYPES
from ringspan._planning.mask import Complexity, RowMask
from ringspan._planning.steps import Shape

_HALVES = (torch.bfloat16, torch.float16)

# Features, under the names that an error gives them.
_OFFSETS = "alibi_slopes on slices with an offset"
_DETERMINISTIC = "a deterministic backward, which torch.use_deterministic_algorithms asks for"
_SCORES = frozenset({"softcap", "alibi_slopes", "bias"})
_OF_OUR_KERNELS = _SCORES | {"dropout_p", "exact mode", _OFFSETS, _DETERMINISTIC}


def _supported_if(runs_on: Callable[[torch.device], bool]) -> Callable[[torch.device], str | None]:
    return lambda device: None if runs_on(device) else f"a kernel for {device}"


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            "cpu",
            cpu.start,
            _supported_if(lambda device: device.type == "cpu"),
            Complexity.PREDICATE,
            tuple(C_TYPES),
            256,
            _OF_OUR_KERNELS,
            cpu.prepare,
            cpu.instruction_set,
        ),
        Backend(
            "cuda",
            cuda.start,
            cuda.missing_support,
            Complexity.PREDICATE,
            _HALVES,
            256,
            _OF_OUR_KERNELS,
            cuda.prepare,
            cuda.architecture,
        ),
        Backend(
            "flash",
            lambda job: TorchSteps(job, aten.flash_calls),
            _supported_if(aten.has_flash),
            Complexity.WINDOWS,
            _HALVES,
            256,
            frozenset({_DETERMINISTIC}),  # its operator reads PyTorch's switch itself
        ),
        Backend(
            "cudnn",
            lambda job: TorchSteps(job, aten.cudnn_calls),
            _supported_if(aten.has_cudnn),
            Complexity.MANY_BLOCKS,
            _HALVES,
            128,
        ),
        Backend(
            "flex",
            lambda job: TorchSteps(job, flex.calls),
            _supported_if(lambda device: device.type in ("cpu", "cuda")),
            Complexity.PREDICATE,
            tuple(C_TYPES),
            256,
            _SCORES | {"score_mod", _DETERMINISTIC},
        ),
    )
}


def _candidates(device: torch.device, complexity: Complexity) -> list[Backend]:
    """The backends in the order in which "auto" tries them. Among PyTorch's kernels, cuDNN is the fastest on
    one long document, but it needs a call and a compilation for each shape."""
    from_pytorch = (
        ("cudnn", "flash", "flex") if complexity == Complexity.ONE_BLOCK else ("flash", "cudnn", "flex")
    )
    order = ("cpu", "cuda", *from_pytorch) if cuda.is_proven(device) else ("cpu", *from_pytorch, "cuda")
    # On a GPU, an error should also say why our kernels are missing.
    return [
        BACKENDS[name]
        for name in order
        if BACKENDS[name].missing_support(device) is None or name == device.type
    ] or [BACKENDS["cpu"]]


def choose(
    name: str,
    device: torch.device,
    shape: Shape,
    rows: Sequence[RowMask],
    scores: Scores,
    backward: bool = False,
) -> Backend:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"backend is {name!r}, but must be one of auto, {', '.join(BACKENDS)}")
    complexity, features = max(row.complexity for row in rows), scores.features()
    if "alibi_slopes" in features and any(row.has_offsets for row in rows):
        features.add(_OFFSETS)
    # With warn_only, a backend that was asked for by name runs, and PyTorch's operator gives the warning.
    may_vary = name != "auto" and torch.is_deterministic_algorithms_warn_only_enabled()
    if backward and torch.are_deterministic_algorithms_enabled() and not may_vary:
        features.add(_DETERMINISTIC)
    reasons = []
    for backend in _candidates(device, complexity) if name == "auto" else [BACKENDS[name]]:
        missing = backend.lacks(device, shape, complexity, features)
        if not missing:
            return backend
        reasons.append(f"backend {backend.name!r} lacks {', '.join(missing)}")
    raise NotImplementedError("; ".join(reasons))
