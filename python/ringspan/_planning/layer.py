"""What an operator needs to know of a plan. It gets that through a handle."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from ringspan._distributed.communicator import Communicator
from ringspan._distributed.consistency import raise_on_all_ranks
from ringspan._distributed.nodes import Nodes
from ringspan._distributed.reports import CheckItems, Hashed, digest_of
from ringspan._handles import held_by
from ringspan._native import CData, create, enum_choices, ffi, lib
from ringspan._planning.layout import Layout
from ringspan._planning.mask import Mask, RowMask
from ringspan._planning.steps import Pass, Shape, plan_passes

STRATEGIES = enum_choices("rsp_strategy", "RSP_STRATEGY_")
_STRATEGY_NAMES = {strategy: name for name, strategy in STRATEGIES.items()}


class LayerSource(ABC):
    """Gives the LayerPlan for a call. Some sources need the length of every shard for that, so all ranks must
    ask together."""

    comm: Communicator
    forward_calls = 0  # counts a model's attention calls, also inside a compiled graph

    @abstractmethod
    def layer_for(self, own_tokens: int) -> "LayerPlan": ...


@dataclass(eq=False)
class LayerPlan(LayerSource):
    """One layer's mask on a layout. It caches what its calls have needed so far."""

    mask: Mask
    layout: Layout
    comm: Communicator
    options: CData  # an rsp_plan_options, without its nodes
    stated_nodes: Nodes  # the caller's, or a guess
    finds_nodes: bool  # whether the group's own replace those, once they are known
    reserved_sms: int | None = None  # overrides the communicator's
    passes: dict[tuple[int, Shape, bool, Nodes], tuple[Pass, Pass]] = field(default_factory=dict, init=False)
    # The kinds of call that this plan and those before it have had, and what is ready for each of them. See
    # _attention/prepared.py.
    requests: dict[Any, None] = field(default_factory=dict, init=False)
    prepared: dict[Any, Any] = field(default_factory=dict, init=False)
    recurrences: dict[Any, Any] = field(default_factory=dict, init=False)  # see _recurrent/steps.py
    # Whether each rank takes its dropout seeds from its own generator. None until the first call with
    # dropout.
    uses_own_seeds: bool | None = field(default=None, init=False)

    def layer_for(self, own_tokens: int) -> "LayerPlan":
        return self

    @property
    def nodes(self) -> Nodes:
        return (self.finds_nodes and self.comm.nodes) or self.stated_nodes

    def for_batch(self, batch: int) -> tuple[RowMask, CData]:
        """The mask and the rsp_layout of so many rows as one sequence. See src/plan/batch.h."""
        rows, layout = self.mask._rows, self.layout.pointer
        if self.mask._by_row and batch != len(rows):
            raise ValueError(
                f"the batch has {batch} rows, but the mask is made row by row and has {len(rows)}; "
                "a mask_mod that reads its batch index needs the batch size"
            )
        if batch <= 1:
            return rows[0], layout
        mask = RowMask(lib.rsp_py_mask_of_batch, [row.pointer for row in rows] * (batch // len(rows)), batch)
        return mask, create("rsp_layout", lib.rsp_py_layout_of_batch, layout, mask.pointer)

    def pass_for(self, batch: int, shape: Shape, backward: bool, exact: bool = False) -> Pass:
        """One pass serves all rows of a batch."""
        key = (batch, shape, exact, self.nodes)
        if key not in self.passes:
            options, nodes = ffi.new("rsp_plan_options *", self.options[0]), ffi.new("int64_t[]", key[-1])
            options.exact, options.nodes = exact, nodes
            self.passes[key] = plan_passes(*self.for_batch(batch), self.comm.rank, shape, options)
        return self.passes[key][backward]

    @functools.cached_property
    def digest(self) -> int:
        return digest_of(self.check_items)

    @functools.cached_property
    def check_items(self) -> CheckItems:
        rows, options = self.mask._rows, self.options
        machine = (
            self.stated_nodes,
            self.finds_nodes,
            options.flops,
            options.bandwidth,
            options.node_bandwidth,
            options.latency,
        )
        return {
            "the number of tokens": self.mask.tokens,
            "the number of documents": sum(row.documents for row in rows),
            "the documents' lengths or positions": Hashed.of([row.lengths_hash for row in rows]),
            "the mask's number of pairs": self.mask.pairs,
            "the mask": Hashed.of([row.hash for row in rows]),
            "the strategy": _STRATEGY_NAMES[options.strategy],
            "the Ulysses degree": options.ulysses_degree,
            "the key budget": options.key_budget,
            "the machine": Hashed.of(machine),
            "the layout": Hashed.of(self.layout.hash),
        }


def source_of(handle: Tensor) -> LayerSource:
    return cast(LayerSource, held_by(handle))


def fail(handle: Tensor, kind: type[Exception], message: str) -> NoReturn:
    """Raises on all ranks of the handle's group. It is for bad arguments that are found outside the operator,
    in code that torch.compile may be tracing."""
    if torch.compiler.is_compiling():
        torch._dynamo.graph_break(msg=message)  # under fullgraph, this is the error that shows
    raise _raise_on_all_ranks(handle, kind, message)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _raise_on_all_ranks(handle: Tensor, kind: type[Exception], message: str) -> Exception:
    raise_on_all_ranks(source_of(handle).comm, kind(message))
