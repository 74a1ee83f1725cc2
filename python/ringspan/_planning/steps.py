"""A plan's steps, as the C planner made them for one rank, mask and head shape. See src/plan/steps.h."""

import functools
import itertools
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan._native import C_TYPES, CData, check, copy_of, create, ffi, lib
from ringspan._planning.mask import RowMask

CELL: int = lib.RSP_CELL
EMPTY_CELL: int = lib.RSP_EMPTY_CELL
FULL_CELL: int = lib.RSP_FULL_CELL

_DTYPES = {c_type: dtype for dtype, c_type in C_TYPES.items()}


class Place(IntEnum):
    """The caller's tensors. A view with any other place is of a buffer in the workspace."""

    Q = lib.RSP_Q
    K = lib.RSP_K
    V = lib.RSP_V
    OUT = lib.RSP_OUT
    LSE = lib.RSP_LSE
    D_OUT = lib.RSP_D_OUT
    D_LSE = lib.RSP_D_LSE
    DQ = lib.RSP_DQ
    DK = lib.RSP_DK
    DV = lib.RSP_DV


class StepKind(IntEnum):
    CLEAR = lib.RSP_CLEAR
    PACK = lib.RSP_PACK
    ACCUMULATE = lib.RSP_ACCUMULATE
    SEND = lib.RSP_SEND
    RECEIVE = lib.RSP_RECEIVE
    LAUNCH = lib.RSP_LAUNCH
    WAIT = lib.RSP_WAIT
    ATTEND = lib.RSP_ATTEND
    FINISH = lib.RSP_FINISH
    PREPARE = lib.RSP_PREPARE


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    dtype: torch.dtype


class Step(NamedTuple):
    number: int
    kind: StepKind
    views: list[CData]  # each an rsp_view
    items: range


class Message(NamedTuple):
    """The elements [start, end) of the workspace, seen as `dtype`."""

    sending: bool
    peer: int
    dtype: torch.dtype
    start: int
    end: int


class Phase(NamedTuple):
    """Wait for some exchanges, carry out the device's steps among `steps`, and start the next exchange if
    there are messages. Exchanges are numbered as they start."""

    waits: list[int]
    steps: range
    messages: list[Message]


class Tile(NamedTuple):
    """Rows of queries and keys under one FlashAttention window. See rsp_tile in src/plan/lower.h."""

    queries: tuple[int, int]
    keys: tuple[int, int]
    window: tuple[int, int]


class Grid(NamedTuple):
    """See rsp_grid in src/plan/lower.h. `bitmaps` is [bitmap, key, query // 32] of int32."""

    cells: Tensor
    bitmaps: Tensor
    query_indices: Tensor
    key_indices: Tensor


class Pass:
    """The steps of one direction, forward or backward. Their views point into the plan, which this keeps
    alive."""

    def __init__(self, plan: CData, shape: Shape, mask: RowMask, backward: bool) -> None:
        self.plan, self.shape, self.mask, self.backward = plan, shape, mask, backward
        self.first_head: int = plan.first_head
        self.pointer = ffi.addressof(plan, "backward" if backward else "forward")
        self.buffer_starts = list(itertools.accumulate(self.pointer.buffer_bytes, initial=0))
        self.workspace_bytes: int = self.buffer_starts[-1]
        self.phases = self._phases()
        self.message_types = {message.dtype for phase in self.phases for message in phase.messages}
        self.prepared: dict[object, Any] = {}  # a cache of what backends derive from the steps

    @functools.cached_property
    def steps(self) -> list[Step]:
        made = self.pointer
        views = list(made.views.items[0 : made.views.count])
        return [
            Step(
                number,
                StepKind(step.kind),
                views[step.views.start : step.views.end],
                range(step.items.start, step.items.end),
            )
            for number, step in enumerate(made.steps.items[0 : made.steps.count])
        ]

    def _phases(self) -> list[Phase]:
        """Like NCCL, this takes an exchange as a whole, so only the first wait for any of its transfers
        counts."""
        phases: list[Phase] = []
        exchange_of: list[int] = []  # by transfer
        waits: list[int] = []
        messages: list[Message] = []
        awaited: set[int] = set()
        steps, exchanges = range(0), 0
        for number, step in enumerate(self.pointer.steps.items[0 : self.pointer.steps.count]):
            kind = step.kind
            if kind in (StepKind.SEND, StepKind.RECEIVE):
                messages.append(self._message(step))
                exchange_of.append(exchanges)
            elif kind == StepKind.LAUNCH:
                phases.append(Phase(waits, steps, messages))
                waits, steps, messages, exchanges = [], range(0), [], exchanges + 1
            elif kind != StepKind.WAIT:
                steps = range(steps.start if steps else number, number + 1)
            elif new := set(exchange_of[step.items.start : step.items.end]) - awaited:
                if steps:
                    phases.append(Phase(waits, steps, []))
                    waits, steps = [], range(0)
                waits += sorted(new)
                awaited |= new
        return [*phases, Phase(waits, steps, [])]

    def _message(self, step: CData) -> Message:
        """What is sent has no gaps."""
        view = self.pointer.views.items[step.views.start]
        start = self._first_element(view)
        end = start + view.tokens * view.token_stride
        return Message(step.kind == StepKind.SEND, step.peer, _DTYPES[view.type], start, end)

    def _first_element(self, view: CData) -> int:
        first = (self.buffer_starts[view.place] + view.offset) // _DTYPES[view.type].itemsize
        return int(first + view.first_token * view.token_stride + view.first_head * view.head_stride)

    def buffer_view(self, workspace: Tensor, view: CData) -> Tensor:
        """The view of one of the pass's buffers, as [tokens, heads, width]."""
        sizes, strides = (view.tokens, view.heads, view.width), (view.token_stride, view.head_stride, 1)
        return workspace.view(_DTYPES[view.type]).as_strided(sizes, strides, self._first_element(view))

    def runs(self, step: Step) -> list[tuple[int, int]]:
        """The runs of rows that a PACK or ACCUMULATE step moves."""
        return [(run.start, run.end) for run in self.pointer.runs.items[step.items.start : step.items.stop]]

    def tiles(self, step: Step, ragged: bool) -> list[Tile]:
        """An ATTEND step as tiles. For a kernel that takes no `ragged` input, causal tiles are square."""
        tiles, tiling = ffi.new("rsp_tile_list *"), lib.RSP_RAGGED_TILES if ragged else lib.RSP_SQUARE_TILES
        try:
            check(lib.rsp_py_tiles(self.pointer, step.number, tiling, tiles))
            return [
                Tile(
                    (t.queries.start, t.queries.end),
                    (t.keys.start, t.keys.end),
                    (t.window.left, t.window.right),
                )
                for t in tiles.items[0 : tiles.count]
            ]
        finally:
            lib.rsp_py_tiles_free(tiles)

    def grid(self, step: Step) -> Grid:
        """An ATTEND step as a grid of bitmaps."""
        grid = ffi.new("rsp_grid *")
        try:
            check(lib.rsp_py_grid(self.pointer, step.number, grid))
            bitmaps = grid.bitmaps.count // lib.RSP_CELL_WORDS
            return Grid(
                copy_of(grid.cells, torch.int32, grid.height, grid.width),
                copy_of(grid.bitmaps.items, torch.int32, bitmaps, CELL, CELL // 32),
                copy_of(grid.query_indices, torch.int64, step.views[0].tokens).int(),
                copy_of(grid.key_indices, torch.int64, step.views[1].tokens).int(),
            )
        finally:
            lib.rsp_py_grid_free(grid)


def plan_passes(mask: RowMask, layout: CData, rank: int, shape: Shape, options: CData) -> tuple[Pass, Pass]:
    """Runs the C planner. Returns the forward pass and the backward pass."""
    c_shape = ffi.new("rsp_shape *", (*shape[:4], C_TYPES[shape.dtype]))
    plan = create("rsp_plan", lib.rsp_plan_create, mask.pointer, layout, rank, c_shape, options)
    return Pass(plan, shape, mask, False), Pass(plan, shape, mask, True)
