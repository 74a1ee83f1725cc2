"""An adapter for FlexAttention, on the grid that C lowers a stage to. It serves any mask and any score_mod.

PyTorch has no flex backward on a CPU. There the same grid and functions run as plain attention, on a few
cells at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ringspan._backends.interface import Job
from ringspan._backends.kernel_calls import KernelCall, Rows, pad_head_dim
from ringspan._backends.reference import plain_attention
from ringspan._device import to_device
from ringspan._planning.flex_mods import ScoreMod, index_tensor, modify_scores, tile_predicate
from ringspan._planning.steps import CELL, EMPTY_CELL, FULL_CELL, Grid, Pass, Step

_CELLS_PER_DENSE_CALL = 16  # all from one row of the grid
# Below 128 queries PyTorch would pick its kernel for decoding. That puts a KV head's query heads into one
# tile, and does not compile where they are more rows than a cell.
_KERNEL: Any = {"BACKEND": "TRITON"}


class Stage:
    """The mask_mod and score_mod of one stage. The kernel passes them indices of the stage's rows and of this
    rank's heads, which they translate to a row of the batch, and to indices of the whole sequence and of all
    heads."""

    def __init__(self, steps: Pass, step: Step, device: torch.device) -> None:
        grid = steps.grid(step)
        self.cells = grid.cells
        self.grid = Grid(*(to_device(x, device) for x in grid))
        self.positions = [to_device(steps.mask.positions[indices].int(), device) for indices in grid[2:]]
        pitch = steps.mask.pointer.row_pitch or max(steps.mask.tokens, 1)  # see src/plan/batch.h
        self.rows = to_device(grid.query_indices // pitch, device)
        self.tokens = [to_device(indices % pitch, device) for indices in grid[2:]]
        cells, bitmaps = self.grid[:2]

        def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
            word = bitmaps[cells[q // CELL, k // CELL], k % CELL, q % CELL // 32]
            return (word >> (q % 32)) & 1 == 1

        self.mask_mod = mask_mod

    def score_mod(self, job: Job) -> ScoreMod | None:
        scores, (queries, keys), (query_positions, key_positions) = job.scores, self.tokens, self.positions
        if not scores.features():
            return None
        # These are tensors, so that another value causes no recompilation.
        rows, first_head = self.rows, queries.new_full((), job.steps.first_head)
        cap = queries.new_full((), scores.softcap, dtype=torch.float32) if scores.softcap else None
        slopes, bias, theirs = scores.alibi_slopes, scores.bias, scores.score_mod

        def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
            head = h + first_head
            if cap is not None:
                score = cap * torch.tanh(score / cap)
            if slopes is not None:
                score = score - slopes[head] * (key_positions[k] - query_positions[q]).abs()
            if bias is not None:
                score = score + bias[rows[q], head, queries[q], keys[k]]
            return score if theirs is None else theirs(score, rows[q], head, queries[q], keys[k])

        return score_mod

    def block_mask(self) -> BlockMask:
        lists: list[Any] = []
        for listed in (self.grid.cells > FULL_CELL, self.grid.cells == FULL_CELL):
            flags = listed[None, None].int()
            lists += [flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()]
        lengths = len(self.grid.query_indices), len(self.grid.key_indices)
        return BlockMask.from_kv_blocks(
            *lists[:4], BLOCK_SIZE=CELL, mask_mod=self.mask_mod, seq_lengths=lengths
        )  # type: ignore[misc]


@functools.cache
def compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention, fullgraph=True)


class FlexCall(KernelCall):
    def __init__(self, stage: Stage, device: torch.device) -> None:
        self.stage, self.block_mask = stage, stage.block_mask()
        self.queries, self.keys = (Rows([(0, length)], device) for length in self.block_mask.seq_lengths)

    def forward(self, job: Job, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        # Each set of score options, types and grad modes is a graph of its own.
        with torch._dynamo.config.patch(recompile_limit=256):
            out, aux = compiled()(
                *(pad_head_dim(x, max(x.size(-1), 16))[None].transpose(1, 2) for x in (q, k, v)),
                self.stage.score_mod(job),
                self.block_mask,
                job.scores.scale,
                enable_gqa=True,
                kernel_options=_KERNEL,
                return_aux=AuxRequest(lse=True),
            )
        return out[0].transpose(0, 1)[..., : v.size(-1)], aux.lse[0].T


class DenseCall(KernelCall):
    def __init__(self, stage: Stage, queries: range, keys: range, device: torch.device) -> None:
        self.stage, self.ranges = stage, (queries, keys)
        self.queries, self.keys = (Rows([(rows.start, rows.stop)], device) for rows in self.ranges)

    def forward(self, job: Job, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        mod = self.stage.score_mod(job)
        indices = [index_tensor(rows, q.device).int() for rows in (range(q.size(1)), *self.ranges)]
        visible = tile_predicate(self.stage.mask_mod, 0, q.device)(*self.ranges)
        return plain_attention(
            q, k, v, job.scores.scale, visible, mod and (lambda scores: modify_scores(mod, scores, *indices))
        )


def calls(steps: Pass, step: Step, device: torch.device) -> list[KernelCall]:
    stage = Stage(steps, step, device)
    if device.type == "cuda":
        return [FlexCall(stage, device)]
    queries, keys = range(step.views[0].tokens), range(step.views[1].tokens)
    dense_calls: list[KernelCall] = []
    for y, row in enumerate(stage.cells):
        used = (row != EMPTY_CELL).nonzero().flatten().tolist()
        while used:
            near = [x for x in used[:_CELLS_PER_DENSE_CALL] if x < used[0] + _CELLS_PER_DENSE_CALL]
            rows = queries[y * CELL : (y + 1) * CELL], keys[near[0] * CELL : (near[-1] + 1) * CELL]
            dense_calls.append(DenseCall(stage, *rows, device))
            used = used[len(near) :]
    return dense_calls
