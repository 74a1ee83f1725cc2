"""The operator that puts shards together again."""

from typing import Any

import torch
from torch import Tensor

from ringspan._agreement import Hashed, agree, refuse
from ringspan._layer import source_of


@torch.library.custom_op("ringspan::unshard", mutates_args=())
def _unshard(shard: Tensor, dim: int, indices: Tensor, gathered_rows: Tensor, handle: Tensor) -> Tensor:
    layer = source_of(handle).layer_for(len(indices))
    try:
        layer.peers.check_device(shard.device)
        if not -shard.dim() <= dim < shard.dim() or shard.size(dim) != len(indices):
            raise ValueError(
                f"this rank holds {len(indices)} tokens, which is not dimension {dim} of {tuple(shard.shape)}"
            )
        rows = shard.movedim(dim, 0)
        padded = rows.new_zeros(max(layer.layout.tokens), *rows.shape[1:])
        padded[: len(rows)] = rows
    except Exception as error:
        refuse(layer.peers, error)
    facts = {
        "the call": "unshard",
        "the number of tokens": layer.mask.tokens,
        "the layout": Hashed.of(layer.layout.hash),
        "the other dimensions": tuple(rows.shape[1:]),
        "the type": shard.dtype,
    }
    agree(layer.peers, facts)
    if padded.numel() > 0:  # as bytes, since no backend sends every type
        padded = (
            layer.peers.gather(padded.flatten().view(torch.uint8)).view(shard.dtype).view(-1, *rows.shape[1:])
        )
    else:
        padded = padded.new_empty(layer.peers.degree * len(padded), *rows.shape[1:])
    return padded.movedim(0, dim).index_select(dim, gathered_rows.to(shard.device)).contiguous()


@_unshard.register_fake
def _(shard: Tensor, dim: int, indices: Tensor, gathered_rows: Tensor, handle: Tensor) -> Tensor:
    shape = list(shard.shape)
    shape[dim] = gathered_rows.size(0)
    return shard.new_empty(shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dim, ctx.indices = inputs[1:3]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return gradient.index_select(ctx.dim, ctx.indices.to(gradient.device)), None, None, None, None


_unshard.register_autograd(_backward, setup_context=_save)


def unshard(shard: Tensor, dim: int, indices: Tensor, gathered_rows: Tensor, handle: Tensor) -> Tensor:
    if not isinstance(shard, Tensor) or not isinstance(dim, int):
        refuse(source_of(handle).peers, TypeError("unshard takes a tensor and a whole number"))
    whole: Tensor = _unshard(shard, dim, indices, gathered_rows, handle)
    return whole
