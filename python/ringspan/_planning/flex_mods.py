"""Evaluates FlexAttention's `mask_mod` and `score_mod`, which are written for one pair, on many pairs at
once, and reads a `BlockMask`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention.flex_attention import BlockMask
from torch.utils._pytree import tree_leaves

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
TilePredicate = Callable[[range, range], Tensor]
"""Takes ranges of queries and keys. Returns which pairs are visible, as bools that broadcast to that
shape."""


def index_tensor(indices: range, device: torch.device | str) -> Tensor:
    return torch.arange(indices.start, indices.stop, device=device)


def tile_predicate(mask_mod: MaskMod, row: int, device: torch.device | str) -> TilePredicate:
    over_pairs = torch.vmap(torch.vmap(mask_mod, (None, None, None, 0)), (None, None, 0, None))
    batch, head = torch.tensor([row, 0], device=device)

    def visible(queries: range, keys: range) -> Tensor:
        with TransformGetItemToIndex():
            kept: Tensor = over_pairs(batch, head, index_tensor(queries, device), index_tensor(keys, device))
        if kept.dtype != torch.bool:
            raise TypeError(f"a mask_mod must return bools, not {kept.dtype}")
        return kept.reshape(len(queries), len(keys))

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


def listed_blocks(counts: Tensor | None, indices: Tensor | None, height: int, width: int) -> Tensor:
    """Converts a BlockMask's list of full blocks or of partial blocks to [batch, height, width] of bools."""
    if counts is None or indices is None:
        return torch.zeros(1, height, width, dtype=torch.bool, device="cpu")
    counts, indices = counts.cpu(), indices.cpu().long()
    used = torch.arange(indices.size(-1), device="cpu") < counts[..., None]
    listed = used.new_zeros(*counts.shape, width + 1)
    listed.scatter_(-1, torch.where(used, indices, width).clamp(max=width), True)
    listed = listed[..., :height, :width]
    if not listed.eq(listed[:, :1]).all():
        raise NotImplementedError("this BlockMask differs between heads, but all heads are under one mask")
    return listed[:, 0]


class Blocks:
    """A BlockMask as FlexAttention's kernel reads it. Every pair of a full block is visible, and the mask_mod
    decides within a partial block."""

    def __init__(self, block_mask: BlockMask) -> None:
        self.tokens, keys = block_mask.seq_lengths
        if self.tokens != keys:
            raise ValueError(
                f"this BlockMask is {self.tokens} queries by {keys} keys; make it for the whole sequence"
            )
        self.mask_mod, self.device = block_mask.mask_mod, block_mask.kv_indices.device
        self.size = block_mask.BLOCK_SIZE
        shape = [-(-self.tokens // side) for side in self.size]
        self.partial = listed_blocks(block_mask.kv_num_blocks, block_mask.kv_indices, *shape)
        full = listed_blocks(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, *shape)
        self.full = full.expand_as(self.partial)
        self.by_row = (self.tokens > 0 and reads_row(self.mask_mod, self.device)) or len(self.full) > 1

    def rectangles(self, row: int) -> list[tuple[int, int, int, int]]:
        """Covers the listed blocks with (q0, q1, k0, k1), each of only full blocks or only partial ones."""
        (tall, wide), found = self.size, []
        for listed in (self.full[row], self.partial[row] & ~self.full[row]):
            edges = torch.nn.functional.pad(listed, (1, 1)).diff().nonzero().reshape(-1, 4)
            for y, x0, _, x1 in edges.tolist():
                found.append(
                    (y * tall, min((y + 1) * tall, self.tokens), x0 * wide, min(x1 * wide, self.tokens))
                )
        return found

    def predicate(self, row: int) -> TilePredicate:
        by_mod = tile_predicate(self.mask_mod, row, self.device)

        def visible(queries: range, keys: range) -> Tensor:
            y, x = index_tensor(queries, "cpu") // self.size[0], index_tensor(keys, "cpu") // self.size[1]
            if self.full[row, y[0] : y[-1] + 1, x[0] : x[-1] + 1].all():
                return self.full.new_ones(())
            return self.full[row][y][:, x] | (self.partial[row][y][:, x] & by_mod(queries, keys).cpu())

        return visible
