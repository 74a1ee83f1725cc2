"""What an attention call needs to know of a plan, and how that gets into an operator."""

import ctypes
import itertools
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ringspan import _library
from ringspan._agreement import Facts, Hashed
from ringspan._layout import Layout
from ringspan._pattern import Pattern
from ringspan._peers import Peers
from ringspan._steps import Pass, Shape, plan_passes
from ringspan.mask import Mask

STRATEGIES = ("auto", "ring", "allgather", "alltoall", "hybrid")


class Source(ABC):
    """Gives the layer for a call. All ranks ask together."""

    peers: Peers
    forward_calls = 0  # by which a model's layers are counted, also inside a compiled graph

    @abstractmethod
    def layer_for(self, own_tokens: int) -> "Layer": ...


@dataclass(eq=False)
class Layer(Source):
    """A mask on a layout, with its steps for each head shape so far."""

    mask: Mask
    layout: Layout
    peers: Peers
    options: Any
    reserved_sms: int | None = None  # in place of what the peers ask for
    passes: dict[tuple[Pattern, Shape, bool], tuple[Pass, Pass]] = field(default_factory=dict)

    def layer_for(self, own_tokens: int) -> "Layer":
        return self

    def passes_for(self, batch: int, shape: Shape, backward: bool, exact: bool = False) -> list[Pass]:
        """One for each row of the batch."""
        rows = self.mask._rows
        if self.mask._by_row and batch != len(rows):
            raise ValueError(
                f"the batch has {batch} rows, but the mask is made row by row and has {len(rows)}; "
                "a mask_mod that reads its batch index needs the batch size"
            )
        for row in rows:
            if (row, shape, exact) not in self.passes:
                options = _library.PlanOptions.from_buffer_copy(self.options)
                options.exact = exact
                self.passes[row, shape, exact] = plan_passes(
                    row, self.layout, self.peers.rank, shape, options
                )
        return [self.passes[rows[i % len(rows)], shape, exact][backward] for i in range(batch)]

    def facts(self) -> Facts:
        rows, options = self.mask._rows, self.options
        return {
            "the number of tokens": self.mask.tokens,
            "the number of documents": sum(row.documents for row in rows),
            "the documents' lengths or positions": Hashed.of([row.lengths_hash for row in rows]),
            "the mask's number of pairs": self.mask.pairs,
            "the mask": Hashed.of([row.hash for row in rows]),
            "the strategy": STRATEGIES[options.strategy],
            "the Ulysses degree": options.ulysses_degree,
            "the key budget": options.key_budget,
            "the machine": Hashed.of(bytes(options)[_library.PlanOptions.ranks_per_node.offset :]),
            "the layout": Hashed.of(self.layout.hash),
        }


def plan_options(*fields: float) -> Any:
    return _library.PlanOptions(ctypes.sizeof(_library.PlanOptions), *fields)


# Operators take tensors, and torch.compile does not look inside those. So a source travels as a handle, a
# tensor with its number. The table owns nothing: the handle's storage does, which an autograd graph keeps.
_sources: "weakref.WeakValueDictionary[int, Source]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def handle_of(source: Source) -> Tensor:
    number = next(_numbers)
    _sources[number] = source
    with torch.inference_mode(False):
        handle = torch.tensor([number], device="cpu")
    handle.untyped_storage().__dict__["source"] = source
    return handle


def source_of(handle: Tensor) -> Source:
    source = _sources.get(int(handle))
    if source is None:
        raise RuntimeError(
            "this call's plan is gone; under hooks that copy saved tensors, keep it until backward"
        )
    return source
