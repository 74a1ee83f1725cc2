"""Attention as PyTorch operators, which autograd, checkpointing and torch.compile take as they are."""

from typing import Any

import torch
from torch import Tensor

from ringspan import _call
from ringspan._layer import source_of
from ringspan._scores import Scores, default_scale
from ringspan._steps import Place

_OPTIONS = (
    "Tensor handle, Tensor? sinks, Tensor? alibi_slopes, Tensor? bias, Tensor? seed, float? scale, "
    "float softcap, float dropout, str backend, bool must_be_causal, bool exact"
)


def run(
    tensors: tuple[Tensor | None, ...], options: tuple[Any, ...], score_mod: Any = None
) -> tuple[Tensor, ...]:
    handle, sinks, alibi_slopes, bias, seed, scale, softcap, dropout, backend, must_be_causal, exact = options
    given = {place: x for place, x in zip(Place, tensors, strict=False) if x is not None}
    scale = default_scale(given[Place.Q].size(3)) if scale is None else scale
    scores = Scores(
        scale, softcap, alibi_slopes, sinks, bias, dropout, 0 if seed is None else int(seed), score_mod, exact
    )
    return _call.run(source_of(handle), _call.Settings(scores, backend, must_be_causal), given)


@torch.library.custom_op(
    "ringspan::attention",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)",
)
def forward(*arguments: Any) -> tuple[Tensor, ...]:
    return run(arguments[:3], arguments[3:])


@torch.library.custom_op(
    "ringspan::attention_backward",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, {_OPTIONS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)
def backward(*arguments: Any) -> tuple[Tensor, ...]:
    return run(arguments[:7], arguments[7:])


forward.register_fake(lambda q, k, v, *others: _call.forward_results(q, v))
backward.register_fake(lambda q, k, v, *others: _call.backward_results(q, k, v))


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3], *output, *inputs[4:8])
    ctx.handle, ctx.numbers = inputs[3], inputs[8:]


def differentiate(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, operator: Any = backward
) -> tuple[Any, ...]:
    q, k, v, out, lse, sinks, *constants = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    dq, dk, dv, d_sinks = operator(
        q, k, v, out, lse, d_out, d_lse, ctx.handle, sinks, *constants, *ctx.numbers
    )
    return dq, dk, dv, None, None if sinks is None else d_sinks.sum(0), *[None] * (3 + len(ctx.numbers))


forward.register_autograd(differentiate, setup_context=save)
