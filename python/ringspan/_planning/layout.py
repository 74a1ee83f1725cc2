"""Which tokens each rank holds."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan._native import CData, create, enum_choices, ffi, integer, integers, lib

Runs = Iterable[Iterable[tuple[int, int]]]

_KINDS = {
    name: kind for name, kind in enum_choices("rsp_layout_kind", "RSP_LAYOUT_").items() if name != "custom"
}
# A layout is chosen before any tensor is seen, so "auto" assumes the heads of a common model, Llama 3 8B.
_TYPICAL_SHAPE = ffi.new(
    "rsp_shape *", {"heads": 32, "kv_heads": 8, "dim": 128, "value_dim": 128, "type": lib.RSP_BF16}
)


def indices_of(runs: Sequence[Sequence[int]]) -> Tensor:
    """The indices in all of the runs [start, end), one run after the other."""
    count = sum(end - start for start, end in runs)
    starts, ends = torch.tensor(runs, dtype=torch.int64, device="cpu").view(-1, 2).T
    shifts: Tensor = (ends - (ends - starts).cumsum(0)).repeat_interleave(ends - starts, output_size=count)
    return torch.arange(count, device="cpu") + shifts


class Layout:
    """The runs of tokens that each rank holds, which the C library keeps as an rsp_layout."""

    def __init__(self, constructor: Callable[..., int], *arguments: Any) -> None:
        self.pointer = create("rsp_layout", constructor, *arguments)
        self.hash: int = self.pointer.hash
        self.runs = [self._runs_of(rank) for rank in range(self.pointer.degree)]
        self.tokens = [sum(end - start for start, end in runs) for runs in self.runs]

    @staticmethod
    def of_kind(kind: str, masks: list[CData], nodes: Sequence[int], options: CData) -> "Layout":
        """`masks` has the rsp_mask of every layer and batch row, `nodes` each rank's, and `options` is an
        rsp_plan_options."""
        if kind not in _KINDS:
            raise ValueError(
                f"layout is {kind!r}, but must be each rank's runs or one of {', '.join(_KINDS)}"
            )
        options = ffi.new("rsp_plan_options *", options[0])
        options.nodes = array = ffi.new("int64_t[]", nodes)
        options.key_budget = 0  # the budget is meant for the caller's heads, not for the typical ones
        return Layout(
            lib.rsp_layout_create, _KINDS[kind], masks, len(masks), len(array), _TYPICAL_SHAPE, options
        )

    @staticmethod
    def of_runs(runs: Runs, tokens: int, degree: int) -> "Layout":
        by_rank = [[integers(f"a run of rank {rank}", run) for run in own] for rank, own in enumerate(runs)]
        if len(by_rank) != degree or any(len(run) != 2 for own in by_rank for run in own):
            raise ValueError(f"a layout of your own is a list of (start, end) for each of the {degree} ranks")
        array = ffi.new(
            "rsp_run[]",
            [
                {"start": start, "end": end, "rank": rank}
                for rank, own in enumerate(by_rank)
                for start, end in own
            ],
        )
        return Layout(lib.rsp_layout_from_runs, integer("tokens", tokens), degree, array, len(array))

    @functools.cached_property
    def gathered_rows(self) -> Tensor:
        """Where each token lies once all shards are padded to the longest and stacked."""
        rows, longest = torch.empty(sum(self.tokens), dtype=torch.int64, device="cpu"), max(self.tokens)
        for rank, runs in enumerate(self.runs):
            rows[indices_of(runs)] = rank * longest + torch.arange(self.tokens[rank], device="cpu")
        return rows

    def _runs_of(self, rank: int) -> list[tuple[int, int]]:
        count = ffi.new("int64_t *")
        runs = lib.rsp_layout_runs(self.pointer, rank, count)
        return [(run.start, run.end) for run in runs[0 : count[0]]]
