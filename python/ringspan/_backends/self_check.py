"""Compares a backend with the CPU kernels on a tiny case, before it first serves a device, dtype and head
size.

PyTorch's kernels are private and differ between releases and GPUs, and ours are new to most GPUs.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan._backends.executor import execute
from ringspan._backends.interface import Backend, Job, Kind, Scores
from ringspan._backends.kernel_calls import ordinary_dispatch
from ringspan._distributed.communicator import Communicator, Transfer, Work
from ringspan._planning.mask import Complexity, Mask, Slice
from ringspan._planning.plan import Plan
from ringspan._planning.steps import Place, Shape

_TOKENS, _FOREIGN_TOKENS, _HEADS, _KV_HEADS = 278, 15, 4, 2
# These give each form of tile: causal, causal with more keys than queries, full, and with repeated queries.
_SLICES = [Slice(0, 40, 0, 40, hi=0), Slice(40, 70, 20, 70, hi=0), Slice(30, 100, 110, 140)]
_WINDOWS = [Slice(100, 150, 80, 140, lo=-25, hi=-3), Slice(75, 95, 10, 30, lo=-65)]
_FULL_TILE = [Slice(150, _TOKENS, 150, _TOKENS)]


class _SecondRank(Communicator):
    """Plays the second of two ranks, so that some queries have a second stage. Every key and value that it
    receives is 0.5."""

    rank, degree = 1, 2
    reserved_sms = 1 << 20  # so that one thread block of a persistent kernel goes from task to task

    def start(self, transfers: Sequence[Transfer], tag: int) -> Sequence[Work]:
        for transfer in transfers:
            if not transfer.sending:
                transfer.data.fill_(0.5)
        return []


def self_check(backend: Backend, reference: Backend, device: torch.device, shape: Shape) -> None:
    """`reference` is the CPU backend, which the tests cover on every instruction set."""
    if backend is not reference:
        with torch.inference_mode(False), ordinary_dispatch():
            shape = shape._replace(heads=_HEADS, kv_heads=_KV_HEADS)
            _compare(backend, reference, device, shape, torch.are_deterministic_algorithms_enabled())


@functools.cache
def _compare(
    backend: Backend, reference: Backend, device: torch.device, shape: Shape, deterministic: bool
) -> None:
    """`deterministic` is a part of the cache's key, since it may select other kernels."""
    slices = _SLICES + (_WINDOWS if backend.masks >= Complexity.WINDOWS else [])
    generator = torch.Generator().manual_seed(0)

    def draw(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu")

    sizes = {
        Place.Q: (_HEADS, shape.dim),
        Place.K: (_KV_HEADS, shape.dim),
        Place.V: (_KV_HEADS, shape.value_dim),
        Place.D_OUT: (_HEADS, shape.value_dim),
    }
    given = {
        place: draw(1, _TOKENS - _FOREIGN_TOKENS, *size).to(shape.dtype).transpose(1, 2)
        for place, size in sizes.items()
    }
    trials = [Scores(0.7 / shape.dim**0.5)]  # not the kernels' default
    if backend.name == "cuda":  # it has a second kernel, for all the options
        slopes, bias = draw(_HEADS).abs() / 99, draw(1, _HEADS, _TOKENS, _TOKENS)
        trials.append(Scores(trials[0].scale, 3.0, slopes, draw(_HEADS), bias, 0.25, exact=True))
        slices += _FULL_TILE
    for scores in trials:
        expected = _attend(
            reference, torch.device("cpu"), shape._replace(dtype=torch.float32), slices, scores, given
        )
        for place, got in _attend(backend, device, shape, slices, scores, given).items():
            want = expected[place]
            error = float((got - want).masked_fill(got == want, 0).abs().max())
            if not error <= 0.04 * float(want.nan_to_num(neginf=0).abs().max()):
                switch = ", or switch this one off in torch.backends.cuda" * (
                    backend.name in ("cudnn", "flash")
                )
                raise RuntimeError(
                    f"backend {backend.name!r} fails its self-check on {device} with {shape.dtype} and "
                    f"PyTorch {torch.__version__}: {place.name.lower()} is off by {error:.3g}; "
                    f"pass another backend={switch}"
                )


def _attend(
    backend: Backend,
    device: torch.device,
    shape: Shape,
    slices: list[Slice],
    scores: Scores,
    given: dict[Place, Tensor],
) -> dict[Place, Tensor]:
    """Runs forward and backward, and returns the results on the CPU."""
    tensors = {place: x.to(device, shape.dtype) for place, x in given.items()}
    like = {Place.OUT: Place.D_OUT, Place.DQ: Place.Q, Place.DK: Place.K, Place.DV: Place.V}
    results = {place: torch.empty_like(tensors[other]) for place, other in like.items()}
    results[Place.LSE] = tensors[Place.Q].new_empty(given[Place.Q].shape[:3], dtype=torch.float32)
    moved: dict[str, Any] = {name: x.to(device) for name, x in scores._asdict().items() if torch.is_tensor(x)}
    scores = scores._replace(**moved)
    runs, comm = [[(0, _FOREIGN_TOKENS)], [(_FOREIGN_TOKENS, _TOKENS)]], _SecondRank()
    layer = Plan(Mask.from_slices(_TOKENS, slices), comm, "ring", runs)._layer  # type: ignore[arg-type]
    for backward in (False, True):
        steps, kind = (
            layer.pass_for(1, shape, backward, scores.exact),
            Kind.of(backward, 1, shape, device, scores),
        )
        backend.prepare([(steps, kind)])
        job = Job(steps, kind, tensors | results, scores, reserved_sms=comm.reserved_sms)
        execute(steps, backend.start(job), comm, 0)
    return {place: x.cpu() for place, x in results.items()}
