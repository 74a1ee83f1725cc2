"""PyTorch's kernels are private and differ by release and card. So before a backend first serves a device, a
type and a head size, it is compared with plain attention on a tiny case."""

import functools

import torch

from ringspan._backends import Backend
from ringspan._backends.calls import autograd, ordinary_dispatch
from ringspan._interpreter import Job, interpret
from ringspan._layer import plan_options
from ringspan._layout import Layout
from ringspan._pattern import Demand
from ringspan._peers import Peers
from ringspan._plain import plain_attention
from ringspan._scores import Scores
from ringspan._steps import Place, Shape, plan_passes
from ringspan.mask import Mask, Slice

_TOKENS = 150
# Each form that lowering gives: causal, causal with more keys than queries, full, and queries that repeat.
_SLICES = [Slice(0, 40, 0, 40, hi=0), Slice(40, 70, 20, 70, hi=0), Slice(30, 100, 110, 140)]
_WINDOWS = [Slice(100, 150, 80, 140, lo=-25, hi=-3), Slice(75, 95, 10, 30, lo=-65)]


def self_check(backend: Backend, device: torch.device, shape: Shape) -> None:
    if backend.name != "cpu":  # ours, which the tests cover on every instruction set
        with torch.inference_mode(False), ordinary_dispatch():
            _compare(backend, device, shape._replace(heads=4, kv_heads=2))


@functools.cache
def _compare(backend: Backend, device: torch.device, shape: Shape) -> None:
    slices = _SLICES + (_WINDOWS if backend.masks >= Demand.WINDOWS else [])
    generator = torch.Generator().manual_seed(0)

    def draw(heads: int, width: int) -> torch.Tensor:
        return torch.randn(_TOKENS, heads, width, generator=generator, device="cpu").to(shape.dtype)

    given = [draw(4, shape.dim), draw(2, shape.dim), draw(2, shape.value_dim), draw(4, shape.value_dim)]
    scale = 0.7 / shape.dim**0.5  # not the kernels' default
    expected = _expected(slices, scale, *given)
    computed = _computed(backend, shape, slices, scale, [x.to(device) for x in given], expected)
    for place, want in expected.items():
        got = computed[place].cpu()
        error = float((got - want).masked_fill(got == want, 0).abs().max())
        if not error <= 0.04 * float(want.nan_to_num(neginf=0).abs().max()):
            raise RuntimeError(
                f"backend {backend.name!r} fails its self-check on {device} with {shape.dtype} and PyTorch "
                f"{torch.__version__}: {place.name.lower()} is off by {error:.3g}; "
                "pass another backend=, or switch this one off in torch.backends.cuda"
            )


def _expected(
    slices: list[Slice], scale: float, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, d_out: torch.Tensor
) -> dict[Place, torch.Tensor]:
    visible = torch.zeros(_TOKENS, _TOKENS, dtype=torch.bool, device="cpu")
    for q0, q1, k0, k1, lo, hi, _ in slices:
        band = (
            torch.ones_like(visible).triu(-_TOKENS if lo is None else lo).tril(_TOKENS if hi is None else hi)
        )
        visible[q0:q1, k0:k1] |= band[q0:q1, k0:k1]
    with autograd():
        leaves = [x.double().requires_grad_() for x in (q, k, v)]
        out, lse = plain_attention(leaves[0], leaves[1], leaves[2], scale, visible)
        dq, dk, dv = torch.autograd.grad(out, leaves, d_out.double())
    return {
        Place.OUT: out.detach(),
        Place.LSE: lse.detach()[..., None],
        Place.DQ: dq,
        Place.DK: dk,
        Place.DV: dv,
    }


def _computed(
    backend: Backend,
    shape: Shape,
    slices: list[Slice],
    scale: float,
    given: list[torch.Tensor],
    like: dict[Place, torch.Tensor],
) -> dict[Place, torch.Tensor]:
    tensors = dict(zip((Place.Q, Place.K, Place.V, Place.D_OUT), given, strict=True))
    for place, x in like.items():
        tensors[place] = given[0].new_empty(
            x.shape, dtype=torch.float32 if place == Place.LSE else shape.dtype
        )
    pattern, layout = Mask.from_slices(_TOKENS, slices)._rows[0], Layout.of_runs([[(0, _TOKENS)]], _TOKENS, 1)
    for steps in plan_passes(pattern, layout, 0, shape, plan_options(0, 0, 0, 0, 1, 1, 1, 1)):
        workspace = given[0].new_empty(steps.workspace_bytes, dtype=torch.uint8)
        job = Job(steps, 0, tensors, workspace, Scores(scale), None, False)
        interpret(job, backend.start(job), Peers())
    return tensors
