"""Which tokens each rank holds."""

import ctypes
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan import _library
from ringspan._library import Owned, array, c, integer, integers
from ringspan._pattern import Pattern

KINDS = ("auto", "contiguous", "zigzag", "zigzag-documents", "balanced")
Runs = Iterable[Iterable[tuple[int, int]]]

# A layout comes before any tensor, so "auto" weighs the heads of a common model: Llama 3 8B's.
_TYPICAL_SHAPE = _library.Shape(32, 8, 128, 128, _library.TYPES.index(torch.bfloat16))


def indices_of(runs: Sequence[Sequence[int]]) -> Tensor:
    """The numbers in some [start, end), one run after the other."""
    count = sum(end - start for start, end in runs)
    starts, ends = torch.tensor(runs, dtype=torch.int64, device="cpu").view(-1, 2).T
    shifts: Tensor = (ends - (ends - starts).cumsum(0)).repeat_interleave(ends - starts, output_size=count)
    return torch.arange(count, device="cpu") + shifts


class Layout(Owned):
    def __init__(self, degree: int, create: Any, *arguments: Any) -> None:
        super().__init__(c.rsp_layout_destroy, create, *arguments)
        self.hash: int = c.rsp_py_layout_hash(self)
        self.runs = [self._runs_of(rank) for rank in range(degree)]
        self.tokens = [sum(end - start for start, end in runs) for runs in self.runs]

    @staticmethod
    def of_kind(kind: str, patterns: Sequence[Pattern], degree: int, options: Any) -> "Layout":
        if kind not in KINDS:
            raise ValueError(f"layout is {kind!r}, but must be each rank's runs or one of {', '.join(KINDS)}")
        masks = array(ctypes.c_void_p, [pattern.address for pattern in patterns])
        options = type(options).from_buffer_copy(options)
        options.key_budget = 0  # it is meant for the caller's heads
        costs = ctypes.byref(_TYPICAL_SHAPE), ctypes.byref(options)
        return Layout(degree, c.rsp_layout_create, KINDS.index(kind), masks, len(masks), degree, *costs)

    @staticmethod
    def of_runs(runs: Runs, tokens: int, degree: int) -> "Layout":
        by_rank = [[integers(f"a run of rank {rank}", run) for run in own] for rank, own in enumerate(runs)]
        if len(by_rank) != degree or any(len(run) != 2 for own in by_rank for run in own):
            raise ValueError(f"a layout of your own is a list of (start, end) for each of the {degree} ranks")
        made = array(
            _library.Run, [_library.Run(*run, rank) for rank, own in enumerate(by_rank) for run in own]
        )
        return Layout(degree, c.rsp_layout_from_runs, integer("tokens", tokens), degree, made, len(made))

    @functools.cached_property
    def gathered_rows(self) -> Tensor:
        """Where each token lies once all shards are padded to the longest and stacked."""
        rows, longest = torch.empty(sum(self.tokens), dtype=torch.int64, device="cpu"), max(self.tokens)
        for rank, runs in enumerate(self.runs):
            rows[indices_of(runs)] = rank * longest + torch.arange(self.tokens[rank], device="cpu")
        return rows

    def _runs_of(self, rank: int) -> list[tuple[int, int]]:
        count = ctypes.c_int64()
        runs = c.rsp_layout_runs(self, rank, ctypes.byref(count))
        return [(runs[i].start, runs[i].end) for i in range(count.value)]
