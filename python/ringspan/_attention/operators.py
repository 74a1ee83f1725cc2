"""Attention as PyTorch operators, which autograd, checkpointing and torch.compile can use as they are.

Every public way to attend ends in `attend`, which turns its arguments into those of the forward operator.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor

from ringspan._attention import call
from ringspan._attention.captures import Captures, of_score_mod, with_own_variables
from ringspan._backends.interface import Scores
from ringspan._device import to_device
from ringspan._distributed.consistency import raise_on_all_ranks
from ringspan._planning.flex_mods import ScoreMod
from ringspan._planning.layer import fail, source_of
from ringspan._planning.steps import Place

PerHead = Tensor | Sequence[float]

_PLACES = tuple(Place)
_OPTIONS = (
    "Tensor handle, Tensor? sinks, Tensor? alibi_slopes, Tensor? bias, Tensor? seed, float? scale, "
    "float softcap, float dropout, str backend, bool must_be_causal, bool exact, bool returns_lse"
)


def check_tensors(handle: Tensor, q: Tensor, k: Tensor, v: Tensor, packed: bool) -> None:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        fail(handle, TypeError, "q, k and v must be tensors")
    if isinstance(q, DTensor) or isinstance(k, DTensor) or isinstance(v, DTensor):
        fail(handle, TypeError, "q, k and v must be plain tensors; pass a DTensor's to_local()")
    if not q.dim() == k.dim() == v.dim() or q.dim() not in ((3, 4) if packed else (4,)):
        forms = "[batch, heads, tokens, dim]" + (" or [tokens, heads, dim]" if packed else "")
        fail(
            handle, ValueError, f"q, k and v have {q.dim()}, {k.dim()} and {v.dim()} dimensions, not {forms}"
        )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    handle: Tensor,
    scale: float | None,
    softcap: float | None = None,
    alibi_slopes: PerHead | None = None,
    sinks: PerHead | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    backend: str = "auto",
    must_be_causal: bool = False,
    score_mod: ScoreMod | None = None,
    exact: bool = False,
    returns_lse: bool = False,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp. torch.compile traces this function, so it must read nothing
    that changes from batch to batch."""
    for name, number in (("scale", scale), ("softcap", softcap), ("dropout_p", dropout_p)):
        if not (number is None or isinstance(number, (int, float))):
            fail(handle, TypeError, f"{name} must be a number, not {type(number).__name__}")
    if not isinstance(backend, str):
        fail(handle, TypeError, f"backend must be a name, not {type(backend).__name__}")
    if q.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(q.device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    arguments = (
        *(q, k, v, handle),
        _as_fp32(handle, "sinks", sinks, q, constant=False),
        _as_fp32(handle, "alibi_slopes", alibi_slopes, q, constant=True),
        _as_fp32(handle, "bias", bias, q, constant=True),
        torch.randint(1 << 62, (1,), device="cpu") if dropout_p and seed is None else seed,
        *(
            scale,
            softcap or 0.0,
            dropout_p or 0.0,
            backend,
            bool(must_be_causal),
            bool(exact),
            bool(returns_lse),
        ),
    )
    out, lse = _forward(*arguments) if score_mod is None else _with_score_mod(score_mod, *arguments)
    return out, lse.contiguous() if returns_lse else lse


def _as_fp32(handle: Tensor, name: str, values: PerHead | None, q: Tensor, constant: bool) -> Tensor | None:
    if values is None:
        return None
    if isinstance(values, (list, tuple)) and all(isinstance(value, (int, float)) for value in values):
        values = torch.tensor(values, dtype=torch.float32, device="cpu")
    if not isinstance(values, Tensor) or not values.is_floating_point():
        fail(handle, TypeError, f"{name} must be a tensor of floats")
    if constant and values.requires_grad and torch.is_grad_enabled():
        fail(handle, NotImplementedError, f"{name} gets no gradient here; detach it if it is a constant")
    return (
        values.to(q.device, torch.float32)
        if name == "bias"
        else to_device(values.float().contiguous(), q.device)
    )


def _run(
    tensors: tuple[Tensor | None, ...], options: tuple[Any, ...], score_mod: Any = None
) -> tuple[Tensor, ...]:
    handle, sinks, alibi_slopes, bias, seed, scale, softcap, dropout, backend, causal, exact, returns_lse = (
        options
    )
    given = {place: x for place, x in zip(_PLACES, tensors, strict=False) if x is not None}
    scale = 1 / math.sqrt(max(given[Place.Q].size(3), 1)) if scale is None else scale
    scores = Scores(
        scale, softcap, alibi_slopes, sinks, bias, dropout, 0 if seed is None else int(seed), score_mod, exact
    )
    return call.run(source_of(handle), call.Settings(scores, backend, causal, returns_lse), given)


@torch.library.custom_op(
    "ringspan::attention",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)",
)
def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    return _run(arguments[:3], arguments[3:])


@torch.library.custom_op(
    "ringspan::attention_backward",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)
def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    return _run(arguments[:7], arguments[7:])


_forward.register_fake(lambda q, k, v, *others: call.forward_results(q, v))
_backward.register_fake(
    lambda q, k, v, *others: call.backward_results(q, k, v, has_sinks=others[5] is not None)
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3], *output, *inputs[4:8])
    ctx.handle, ctx.numbers = inputs[3], inputs[8:]


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, operator: Any = _backward
) -> tuple[Any, ...]:
    q, k, v, out, lse, sinks, *constants = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    dq, dk, dv, d_sinks = operator(
        q, k, v, out, lse, d_out, d_lse, ctx.handle, sinks, *constants, *ctx.numbers
    )
    return dq, dk, dv, None, None if sinks is None else d_sinks, *[None] * (3 + len(ctx.numbers))


_forward.register_autograd(_differentiate, setup_context=_save)


class _WithScoreMod(torch.autograd.Function):
    """No operator can take a function, so attention with a score_mod is an autograd function instead."""

    @staticmethod
    def forward(ctx: Any, score_mod: ScoreMod, captures: Captures, *arguments: Any) -> tuple[Tensor, ...]:
        output = _run(arguments[:3], arguments[3:], score_mod)
        _save(ctx, arguments, output)
        ctx.score_mod, ctx.captures, ctx.device = score_mod, captures, output[0].device
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        if of_score_mod(ctx.score_mod, ctx.device).seen != ctx.captures.seen:
            error = RuntimeError(
                "something that this score_mod reads has changed between forward and backward"
            )
            raise_on_all_ranks(source_of(ctx.handle).comm, error)

        def operator(*arguments: Any) -> tuple[Tensor, ...]:
            return _run(arguments[:7], arguments[7:], ctx.score_mod)

        return None, None, *_differentiate(ctx, d_out, d_lse, operator)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_score_mod(score_mod: ScoreMod, *arguments: Tensor) -> Any:
    """`arguments` are those of the forward operator."""
    q, handle = arguments[0], arguments[3]
    try:
        score_mod = with_own_variables(score_mod)
        captures = of_score_mod(score_mod, q.device)
        if not isinstance(captures.result, Tensor):
            raise TypeError("a score_mod must return a tensor")
        if captures.result.requires_grad:
            raise NotImplementedError(
                "this score_mod reads a tensor that needs a gradient, and cannot give it one; detach it, or "
                "see ringspan.attention's own scale, softcap, alibi_slopes, bias and (learned) sinks"
            )
    except Exception as error:
        raise_on_all_ranks(source_of(handle).comm, error)
    return _WithScoreMod.apply(score_mod, captures, *arguments)  # type: ignore[no-untyped-call]
