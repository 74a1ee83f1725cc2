"""Evaluates FlexAttention's `mask_mod` and `score_mod`, which are written for one pair, on many pairs at
once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.utils._pytree import tree_leaves

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
TilePredicate = Callable[[range, range], Tensor]
"""Takes ranges of queries and keys. Returns which pairs are visible, as bools that broadcast to that
shape."""


def index_tensor(indices: range, device: torch.device | str) -> Tensor:
    return torch.arange(indices.start, indices.stop, device=device)


def visible_pairs(mask_mod: MaskMod, row: int, queries: Tensor, keys: Tensor) -> Tensor:
    """Takes the indices of several tiles, as [tiles, queries] and [tiles, keys]. Returns [tiles, queries,
    keys]."""
    over_pairs = torch.vmap(torch.vmap(mask_mod, (None, None, None, 0)), (None, None, 0, None))
    batch, head = torch.tensor([row, 0], device=queries.device)
    with TransformGetItemToIndex():
        kept: Tensor = torch.vmap(over_pairs, (None, None, 0, 0))(batch, head, queries, keys)
    if kept.dtype != torch.bool:
        raise TypeError(f"a mask_mod must return bools, not {kept.dtype}")
    return kept.reshape(*queries.shape, keys.size(1))


def tile_predicate(mask_mod: MaskMod, row: int, device: torch.device | str) -> TilePredicate:
    def visible(queries: range, keys: range) -> Tensor:
        return visible_pairs(
            mask_mod, row, index_tensor(queries, device)[None], index_tensor(keys, device)[None]
        )[0]

    return visible


class _Watched(Tensor):
    """An index that notes whether its value is used. and_masks and or_masks only borrow its device."""

    is_read = False

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (Tensor.new_ones, Tensor.new_zeros) and function.__name__ != "__get__":
            for argument in tree_leaves((args, kwargs)):
                if isinstance(argument, _Watched):
                    argument.is_read = True
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def reads_row(mask_mod: MaskMod, device: torch.device | str) -> bool:
    """Whether the mask_mod reads the batch index. One that reads the head's index is refused."""
    zero = torch.zeros((), dtype=torch.int64, device=device)
    row, head = zero.as_subclass(_Watched), zero.as_subclass(_Watched)
    if not isinstance(mask_mod(row, head, zero, zero), Tensor):
        raise TypeError("a mask_mod must return a tensor of bools")
    if head.is_read:
        raise NotImplementedError(
            "this mask_mod reads the head's index, but all heads of a call are under one mask; "
            "give Plan a mask for each kind of head, and attend once for each"
        )
    return row.is_read


def modify_scores(
    score_mod: ScoreMod, scores: Tensor, heads: Tensor, queries: Tensor, keys: Tensor
) -> Tensor:
    """Applies the score_mod to `scores`, which is [heads, queries, keys] of batch row 0."""
    mod = torch.vmap(score_mod, (0, None, None, None, 0))
    mod = torch.vmap(torch.vmap(mod, (0, None, None, 0, None)), (0, None, 0, None, None))
    with TransformGetItemToIndex():
        modified: Tensor = mod(scores, heads.new_zeros(()), heads, queries, keys)
    return modified.to(scores.dtype)
