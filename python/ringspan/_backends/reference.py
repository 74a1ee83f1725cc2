"""Attention by its formula, with the whole score matrix. It serves small tiles, and checks of the kernels."""

from collections.abc import Callable

import torch
from torch import Tensor


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    visible: Tensor | None = None,
    modify: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes [tokens, heads, dim], and gives the output and the log-sum-exp in fp32 or better.

    `visible` is [queries, keys], and `modify` works on [heads, queries, keys].
    """
    q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    scores = modify(scores) if modify else scores
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    top = scores.detach().amax(-1, keepdim=True)
    empty = top == -torch.inf
    weights = (scores - top.masked_fill(empty, 0)).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(empty, 1)
    return torch.einsum("hqk,khd->qhd", weights / total, v), (top + total.log()).squeeze(-1).T
