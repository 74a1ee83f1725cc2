"""What the C planner made for one rank, mask and head shape, read into Python. See src/plan/steps.h."""

import ctypes
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan import _library
from ringspan._layout import Layout
from ringspan._library import Owned, c
from ringspan._pattern import Pattern


class Place(IntEnum):
    """The caller's tensors. Higher numbers are buffers."""

    Q, K, V, OUT, LSE, D_OUT, D_LSE, DQ, DK, DV = range(_library.TENSORS)


class Kind(IntEnum):
    CLEAR, PACK, ACCUMULATE, SEND, RECEIVE, LAUNCH, WAIT, ATTEND, FINISH, PREPARE = range(10)


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    dtype: torch.dtype


class Step(NamedTuple):
    number: int
    kind: Kind
    peer: int
    views: list[Any]  # of the C library's type
    items: range


class Tile(NamedTuple):
    queries: tuple[int, int]
    keys: tuple[int, int]
    window: tuple[int, int]


class Grid(NamedTuple):
    """See rsp_grid in src/plan/lower.h. `bitmaps` is [bitmap, key, query // 32] of int32."""

    cells: Tensor
    bitmaps: Tensor
    query_indices: Tensor
    key_indices: Tensor


CELL, EMPTY_CELL, FULL_CELL = 128, 0, 1


class Pass:
    """One direction's steps."""

    def __init__(self, plan: Owned, pattern: Pattern, shape: Shape, backward: bool) -> None:
        self.plan, self.pattern, self.shape, self.backward = plan, pattern, shape, backward
        self.first_head: int = c.rsp_py_first_head(plan)
        self.pointer = c.rsp_py_pass(plan, backward)
        made = self.pointer.contents
        self.steps = [
            Step(
                number,
                Kind(step.kind),
                step.peer,
                made.views.items[step.views.start : step.views.end],
                range(step.items.start, step.items.end),
            )
            for number, step in enumerate(made.steps.items[: made.steps.count])
        ]
        self.buffer_starts = [sum(made.buffer_bytes[:place]) for place in range(_library.PLACES)]
        self.workspace_bytes: int = sum(made.buffer_bytes)
        self.prepared: dict[object, Any] = {}  # what backends derive from the steps

    def buffer_view(self, workspace: Tensor, view: Any) -> Tensor:
        """[tokens, heads, width] in the pass's buffers."""
        typed = workspace.view(_library.TYPES[view.type])
        first = (self.buffer_starts[view.place] + view.offset) // typed.itemsize
        first += view.first_token * view.token_stride + view.first_head * view.head_stride
        return typed.as_strided(
            (view.tokens, view.heads, view.width), (view.token_stride, view.head_stride, 1), first
        )

    def runs(self, step: Step) -> list[tuple[int, int]]:
        return [
            (run.start, run.end)
            for run in self.pointer.contents.runs.items[step.items.start : step.items.stop]
        ]

    def tiles(self, step: Step, ragged: bool) -> list[Tile]:
        tiles = _library.TileList()
        try:
            _library.check(c.rsp_py_tiles(self.pointer, step.number, ragged, ctypes.byref(tiles)))
            return [
                Tile((t.queries.start, t.queries.end), (t.keys.start, t.keys.end), (t.left, t.right))
                for t in tiles.items[: tiles.count]
            ]
        finally:
            c.rsp_py_tiles_free(ctypes.byref(tiles))

    def grid(self, step: Step) -> Grid:
        grid = _library.Grid()
        try:
            _library.check(c.rsp_py_grid(self.pointer, step.number, ctypes.byref(grid)))
            bitmaps = grid.bitmaps.count * 64 // CELL**2
            return Grid(
                _library.copy_of(grid.cells, torch.int32, grid.height, grid.width),
                _library.copy_of(grid.bitmaps.items, torch.int32, bitmaps, CELL, CELL // 32),
                _library.copy_of(grid.query_indices, torch.int64, step.views[0].tokens).int(),
                _library.copy_of(grid.key_indices, torch.int64, step.views[1].tokens).int(),
            )
        finally:
            c.rsp_py_grid_free(ctypes.byref(grid))


def plan_passes(pattern: Pattern, layout: Layout, rank: int, shape: Shape, options: Any) -> tuple[Pass, Pass]:
    """Forward and backward."""
    native = _library.Shape(*shape[:4], _library.TYPES.index(shape.dtype))
    plan = Owned(
        c.rsp_plan_destroy,
        c.rsp_plan_create,
        pattern,
        layout,
        rank,
        ctypes.byref(native),
        ctypes.byref(options),
    )
    return Pass(plan, pattern, shape, False), Pass(plan, pattern, shape, True)
