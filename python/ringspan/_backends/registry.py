"""The table of backends with what each can do, and the choice among them. docs/features.md has the same
table."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from ringspan._backends import aten, cpu, cuda, flex, torch_steps
from ringspan._backends.interface import Backend, Kind
from ringspan._backends.torch_steps import Lowering
from ringspan._gpu import missing_support
from ringspan._native import C_TYPES
from ringspan._planning.mask import Complexity, RowMask

_HALVES = (torch.bfloat16, torch.float16)

# Features, under the names that an error gives them.
_OFFSETS = "alibi_slopes on slices with an offset"
_DETERMINISTIC = "a deterministic backward, which torch.use_deterministic_algorithms asks for"
_SCORES = frozenset({"softcap", "alibi_slopes", "bias"})
_OF_OUR_KERNELS = _SCORES | {"dropout_p", "exact mode", _OFFSETS, _DETERMINISTIC}


def _supported_if(runs_on: Callable[[torch.device], bool]) -> Callable[[torch.device], str | None]:
    return lambda device: None if runs_on(device) else f"a kernel for {device}"


def _of_pytorch(
    name: str,
    lower: Lowering,
    runs_on: Callable[[torch.device], bool],
    masks: Complexity,
    dtypes: tuple[torch.dtype, ...],
    largest_dim: int,
    features: frozenset[str] = frozenset(),
) -> Backend:
    functions = partial(torch_steps.prepare, lower), partial(torch_steps.start, lower), _supported_if(runs_on)
    return Backend(name, *functions, masks, dtypes, largest_dim, features, needs_output=name != "flex")


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            "cpu",
            cpu.prepare,
            cpu.start,
            _supported_if(lambda device: device.type == "cpu"),
            masks=Complexity.PREDICATE,
            dtypes=tuple(C_TYPES),
            largest_dim=256,
            features=_OF_OUR_KERNELS,
            instructions=cpu.instruction_set,
        ),
        Backend(
            "cuda",
            cuda.prepare,
            cuda.start,
            missing_support,
            masks=Complexity.PREDICATE,
            dtypes=_HALVES,
            largest_dim=256,
            features=_OF_OUR_KERNELS,
            instructions=cuda.architecture,
        ),
        _of_pytorch(
            "flash",
            aten.flash_calls,
            aten.has_flash,
            masks=Complexity.WINDOWS,
            dtypes=_HALVES,
            largest_dim=256,
            features=frozenset({_DETERMINISTIC}),  # its operator reads PyTorch's switch itself
        ),
        _of_pytorch(
            "cudnn",
            aten.cudnn_calls,
            aten.has_cudnn,
            masks=Complexity.MANY_BLOCKS,
            dtypes=_HALVES,
            largest_dim=128,
        ),
        _of_pytorch(
            "flex",
            flex.calls,
            lambda device: device.type in ("cpu", "cuda"),
            masks=Complexity.PREDICATE,
            dtypes=tuple(C_TYPES),
            largest_dim=256,
            features=_SCORES | {"score_mod", _DETERMINISTIC},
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


def choose(name: str, kind: Kind, rows: Sequence[RowMask]) -> Backend:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"backend is {name!r}, but must be one of auto, {', '.join(BACKENDS)}")
    complexity, features = max(row.complexity for row in rows), set(kind.features)
    if "alibi_slopes" in features and any(row.has_offsets for row in rows):
        features.add(_OFFSETS)
    # With warn_only, a backend that was asked for by name runs, and PyTorch's operator gives the warning.
    may_vary = name != "auto" and kind.switches.warn_only
    if kind.backward and kind.switches.deterministic and not may_vary:
        features.add(_DETERMINISTIC)
    reasons = []
    for backend in _candidates(kind.device, complexity) if name == "auto" else [BACKENDS[name]]:
        missing = backend.lacks(kind.device, kind.shape, complexity, features)
        if not missing:
            return backend
        reasons.append(f"backend {backend.name!r} lacks {', '.join(missing)}")
    raise NotImplementedError("; ".join(reasons))
