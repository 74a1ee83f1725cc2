"""One row's mask in the C library."""

import functools
from collections.abc import Callable
from ctypes import byref
from enum import IntEnum
from typing import Any

import torch

from ringspan._library import MaskFacts, Owned, TableMaker, c

Table = Callable[[range, range], torch.Tensor]
"""Says which of some keys each of some queries may see, as bools that broadcast to [queries, keys]."""


class Demand(IntEnum):
    """What a mask asks of a kernel."""

    ONE_BLOCK, MANY_BLOCKS, WINDOWS, PREDICATE = range(4)


class Pattern(Owned):
    def __init__(self, create: Any, *arguments: Any) -> None:
        super().__init__(c.rsp_mask_destroy, create, *arguments)
        facts = MaskFacts()
        c.rsp_py_mask_facts(self, byref(facts))
        self.tokens: int = c.rsp_mask_tokens(self)
        self.pairs: int = c.rsp_mask_pairs(self)
        self.documents: int = facts.documents
        self.lengths_hash: int = facts.lengths_hash
        self.hash: int = facts.hash
        self.causal: bool = facts.causal
        self.demand = Demand(facts.demand)
        self.has_offsets = False  # of the caller's own, which positions do not tell

    @functools.cached_property
    def positions(self) -> torch.Tensor:
        positions = torch.empty(self.tokens, dtype=torch.int64, device="cpu")
        c.rsp_mask_positions(self, positions.data_ptr())
        return positions

    def filter(self, table: Table) -> "Pattern":
        """ctypes swallows a callback's exception, so it is carried out by hand."""
        kept = torch.empty(0)
        failures: list[BaseException] = []

        def make(q0: int, q1: int, k0: int, k1: int) -> int | None:
            nonlocal kept
            try:
                kept = table(range(q0, q1), range(k0, k1)).cpu().expand(q1 - q0, k1 - k0).contiguous()
                return kept.data_ptr()
            except BaseException as error:
                failures.append(error)
                return None

        try:
            pattern = Pattern(c.rsp_py_mask_filter, self, TableMaker(make))
        except ValueError:
            if failures:
                raise failures.pop() from None
            raise
        pattern.has_offsets, pattern.positions = self.has_offsets, self.positions
        return pattern
