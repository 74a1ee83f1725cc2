"""Reads FlexAttention's `BlockMask`."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ringspan._planning.flex_mods import TilePredicate, index_tensor, reads_row, tile_predicate, visible_pairs

_MOST_PAIRS_AT_ONCE = 1 << 21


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
        partial = listed_blocks(block_mask.kv_num_blocks, block_mask.kv_indices, *shape)
        full = listed_blocks(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, *shape)
        self.full, self.partial = full.expand_as(partial), partial & ~full
        self.by_row = (self.tokens > 0 and reads_row(self.mask_mod, self.device)) or len(self.full) > 1

    def rectangles(self, listed: Tensor) -> list[tuple[int, int, int, int]]:
        """Covers one batch row's full blocks, or its partial ones, with (q0, q1, k0, k1)."""
        tall, wide = self.size
        edges = torch.nn.functional.pad(listed, (1, 1)).diff().nonzero().reshape(-1, 4)
        return [
            (y * tall, min((y + 1) * tall, self.tokens), x0 * wide, min(x1 * wide, self.tokens))
            for y, x0, _, x1 in edges.tolist()
        ]

    def predicate(self, row: int) -> TilePredicate:
        """For any tile, listed or not."""
        by_mod = tile_predicate(self.mask_mod, row, self.device)

        def visible(queries: range, keys: range) -> Tensor:
            y, x = index_tensor(queries, "cpu") // self.size[0], index_tensor(keys, "cpu") // self.size[1]
            if self.full[row, y[0] : y[-1] + 1, x[0] : x[-1] + 1].all():
                return self.full.new_ones(())
            return self.full[row][y][:, x] | (self.partial[row][y][:, x] & by_mod(queries, keys).cpu())

        return visible


class PartialBlocks:
    """The predicate inside one batch row's partial blocks. A call of the mask_mod costs more than a block's
    pairs do, so it evaluates the next blocks along with those that it is asked about."""

    def __init__(self, blocks: Blocks, row: int) -> None:
        self.blocks, self.row = blocks, row
        self.places = blocks.partial[row].nonzero()
        self.number_of = {(y, x): number for number, (y, x) in enumerate(self.places.tolist())}
        self.at_once = _MOST_PAIRS_AT_ONCE // (blocks.size[0] * blocks.size[1])
        self.first, self.evaluated = 0, self.places[:0]

    def __call__(self, queries: range, keys: range) -> Tensor:
        tall, wide = self.blocks.size
        (y, top), (x, left) = divmod(queries.start, tall), divmod(keys.start, wide)
        first, count = self.number_of[y, x], (keys.stop - 1) // wide + 1 - x
        if 2 * count > self.at_once:
            return tile_predicate(self.blocks.mask_mod, self.row, self.blocks.device)(queries, keys)
        if not self.first <= first <= self.first + len(self.evaluated) - count:
            self._evaluate_from(first)
        rows = self.evaluated[first - self.first : first - self.first + count, top : top + len(queries)]
        return rows.transpose(0, 1).flatten(1)[:, left : left + len(keys)]

    def _evaluate_from(self, first: int) -> None:
        blocks, places = self.blocks, self.places[first : first + self.at_once]
        queries, keys = (
            (starts[:, None] * side + torch.arange(side, device="cpu"))
            .clamp(max=blocks.tokens - 1)
            .to(blocks.device)
            for starts, side in zip(places.T, blocks.size, strict=True)
        )
        self.first, self.evaluated = first, visible_pairs(blocks.mask_mod, self.row, queries, keys).cpu()
