"""Attention with a score_mod. No operator can take a function, so this goes to autograd directly."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringspan import _captures, _operators
from ringspan._agreement import refuse
from ringspan._layer import source_of
from ringspan._mods import ScoreMod


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, score_mod: ScoreMod, captures: _captures.Captures, *arguments: Any
    ) -> tuple[Tensor, ...]:
        output = _operators.run(arguments[:3], arguments[3:], score_mod)
        _operators.save(ctx, arguments, output)
        ctx.score_mod, ctx.captures, ctx.device = score_mod, captures, output[0].device
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        if _captures.of_score_mod(ctx.score_mod, ctx.device).seen != ctx.captures.seen:
            error = RuntimeError(
                "something that this score_mod reads has changed between forward and backward"
            )
            refuse(source_of(ctx.handle).peers, error)

        def operator(*arguments: Any) -> tuple[Tensor, ...]:
            return _operators.run(arguments[:7], arguments[7:], ctx.score_mod)

        return None, None, *_operators.differentiate(ctx, d_out, d_lse, operator)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def with_score_mod(score_mod: ScoreMod, *arguments: Tensor) -> Any:
    """`arguments` are the operator's."""
    q, handle = arguments[0], arguments[3]
    try:
        score_mod = _captures.with_own_variables(score_mod)
        captures = _captures.of_score_mod(score_mod, q.device)
        if not isinstance(captures.result, Tensor):
            raise TypeError("a score_mod must return a tensor")
        if captures.result.requires_grad:
            raise NotImplementedError(
                "this score_mod reads a tensor that needs a gradient, and cannot give it one; detach it, or "
                "see ringspan.attention's own scale, softcap, alibi_slopes, bias and (learned) sinks"
            )
    except Exception as error:
        refuse(source_of(handle).peers, error)
    return _Attention.apply(score_mod, captures, *arguments)  # type: ignore[no-untyped-call]
