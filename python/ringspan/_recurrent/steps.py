"""A rank's steps for a convolution or a recurrence, as the C planner made them. See src/plan/recurrence.h."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ringspan._device import is_capturing, to_device
from ringspan._native import CData, create, lib
from ringspan._planning.layer import LayerPlan
from ringspan._recurrent.routes import Route, Side

Derived = TypeVar("Derived")


class Section(NamedTuple):
    """What one of this rank's runs holds of one document."""

    row: int
    tokens: int
    start: int | None  # if it resumes from another section: its place in the table of starting states
    end: int | None  # if another continues it: its place in the table of final states


@contextmanager
def once(device: torch.device) -> Iterator[None]:
    """Surrounds work whose result later calls reuse. Selective checkpointing must not record it, since its
    recomputation would lack it."""
    if is_capturing(device):
        raise RuntimeError("make this call once with the same plan before you capture it in a CUDA graph")
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


class Steps:
    def __init__(self, layer: LayerPlan, batch: int, history: int, heads: int, device: torch.device) -> None:
        mask, layout = layer.for_batch(batch)
        arguments = mask.pointer, layout, layer.comm.rank, history, heads
        made = create(
            "rsp_recurrence", lib.rsp_py_recurrence_create, *arguments, destroy=lib.rsp_py_recurrence_destroy
        )
        self.device, self.history, self.heads, self.has_cuts = device, history, heads, bool(made.has_cuts)
        starts, ends = itertools.count(), itertools.count()
        sections = [
            Section(
                x.row,
                x.tokens,
                next(starts) if x.previous >= 0 else None,
                next(ends) if x.is_continued else None,
            )
            for x in _items(made.sections)
        ]
        self.sections = sorted(sections) or [Section(0, 1, None, None)]
        """By row. A shard without tokens is given one, so that its parameters get gradients like any."""
        self.resuming, self.continued = next(starts), next(ends)
        self.halo = self._route(made.halo, batch * layer.layout.tokens[layer.comm.rank])
        self.ends = self._route(made.ends, self.continued * heads)
        self.transitions = self._route(made.transitions, self.continued * heads)
        self.starts = self._route(made.starts, made.ends.rows)
        self.scan = [(step.to, getattr(step, "from"), step.rows) for step in _items(made.scan)]
        self._derived: dict[Hashable, Any] = {}

    @staticmethod
    def of(layer: LayerPlan, batch: int, history: int, heads: int, device: torch.device) -> "Steps":
        key = batch, history, heads, device
        if key not in layer.recurrences:
            with once(device):
                layer.recurrences[key] = Steps(layer, *key)
        steps: Steps = layer.recurrences[key]
        return steps

    def derived(self, make: Callable[..., Derived], *arguments: Hashable) -> Derived:
        """`make(self, *arguments)`, which is made once for all layers."""
        key = make, arguments
        if key not in self._derived:
            with once(self.device):
                self._derived[key] = make(self, *arguments)
        made: Derived = self._derived[key]
        return made

    def on_device(self, values: list[int] | Tensor) -> Tensor:
        return to_device(torch.as_tensor(values, dtype=torch.int64, device="cpu"), self.device)

    def _route(self, made: CData, source_rows: int) -> Route:
        sent, received = (
            Side.of([(x.peer, x.row, x.rows) for x in _items(moves)], self.device)
            for moves in (made.sends, made.receives)
        )
        return Route(sent, received, source_rows, made.rows)


def _items(c_list: CData) -> list[CData]:
    return list(c_list.items[0 : c_list.count]) if c_list.count else []
