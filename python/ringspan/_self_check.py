"""PyTorch's kernels are private and differ by release and GPU, and ours have met few GPUs. So before a
backend first serves a device, a type and a head size, it is compared with the CPU's kernels on a tiny
case."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ringspan._backends import BACKENDS, Backend
from ringspan._backends.calls import ordinary_dispatch
from ringspan._interpreter import Job, interpret
from ringspan._layer import STRATEGIES, plan_options
from ringspan._layout import Layout
from ringspan._pattern import Demand
from ringspan._peers import Peers, Transfer, Work
from ringspan._scores import Scores
from ringspan._steps import Place, Shape, plan_passes
from ringspan.mask import Mask, Slice

_TOKENS, _FOREIGN_TOKENS, _HEADS, _KV_HEADS = 278, 15, 4, 2
# Each form that lowering gives: causal, causal with more keys than queries, full, and queries that repeat.
_SLICES = [Slice(0, 40, 0, 40, hi=0), Slice(40, 70, 20, 70, hi=0), Slice(30, 100, 110, 140)]
_WINDOWS = [Slice(100, 150, 80, 140, lo=-25, hi=-3), Slice(75, 95, 10, 30, lo=-65)]
_FULL_TILE = [Slice(150, _TOKENS, 150, _TOKENS)]


class _SecondRank(Peers):
    """Of two, so that some queries meet a second stage. The first rank's keys and values are all alike."""

    rank, degree = 1, 2
    reserved_sms = 1 << 20  # so that one thread block of a persistent kernel goes from task to task

    def start(self, transfers: Sequence[Transfer]) -> list[list[Work]]:
        for transfer in transfers:
            if not transfer.sending:
                transfer.data.fill_(0.5)
        return [[] for _ in transfers]


def self_check(backend: Backend, device: torch.device, shape: Shape) -> None:
    if backend.name != "cpu":  # which the tests cover on every instruction set
        with torch.inference_mode(False), ordinary_dispatch():
            shape = shape._replace(heads=_HEADS, kv_heads=_KV_HEADS)
            _compare(backend, device, shape, torch.are_deterministic_algorithms_enabled())


@functools.cache
def _compare(backend: Backend, device: torch.device, shape: Shape, deterministic: bool) -> None:
    """`deterministic` may choose other kernels."""
    slices = _SLICES + (_WINDOWS if backend.masks >= Demand.WINDOWS else [])
    generator = torch.Generator().manual_seed(0)

    def draw(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu")

    sizes = {
        Place.Q: (_HEADS, shape.dim),
        Place.K: (_KV_HEADS, shape.dim),
        Place.V: (_KV_HEADS, shape.value_dim),
        Place.D_OUT: (_HEADS, shape.value_dim),
    }
    given = {place: draw(_TOKENS - _FOREIGN_TOKENS, *size).to(shape.dtype) for place, size in sizes.items()}
    trials = [Scores(0.7 / shape.dim**0.5)]  # not the kernels' default
    if backend.name == "cuda":  # it has a second kernel, for all the options
        slopes, bias = draw(_HEADS).abs() / 99, draw(_HEADS, _TOKENS, _TOKENS)
        trials.append(Scores(trials[0].scale, 3.0, slopes, draw(_HEADS), bias, 0.25, exact=True))
        slices += _FULL_TILE
    for scores in trials:
        expected = _attend(
            BACKENDS["cpu"], torch.device("cpu"), shape._replace(dtype=torch.float32), slices, scores, given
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
    """Forward and backward, with results on the CPU."""
    tensors = {place: x.to(device, shape.dtype) for place, x in given.items()}
    like = {Place.OUT: Place.D_OUT, Place.DQ: Place.Q, Place.DK: Place.K, Place.DV: Place.V}
    results = {place: torch.empty_like(tensors[other]) for place, other in like.items()}
    results[Place.LSE] = tensors[Place.Q].new_empty(len(given[Place.Q]), _HEADS, 1, dtype=torch.float32)
    moved: dict[str, Any] = {name: x.to(device) for name, x in vars(scores).items() if torch.is_tensor(x)}
    scores = replace(scores, **moved)
    pattern, peers = Mask.from_slices(_TOKENS, slices)._rows[0], _SecondRank()
    layout = Layout.of_runs([[(0, _FOREIGN_TOKENS)], [(_FOREIGN_TOKENS, _TOKENS)]], _TOKENS, peers.degree)
    options = plan_options(STRATEGIES.index("ring"), 0, 0, 0, 1, 1, 1, 1, scores.exact)
    workspace = torch.empty(0, dtype=torch.uint8, device=device)
    for steps in plan_passes(pattern, layout, peers.rank, shape, options):
        job = Job(steps, 0, tensors | results, workspace, scores, None, False, peers.reserved_sms)
        job = replace(job, workspace=workspace.new_empty(backend.prepare(job)))
        interpret(job, backend.start(job), peers)
    return {place: x.cpu() for place, x in results.items()}
