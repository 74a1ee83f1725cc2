"""Copies rows of tables between ranks, along routes that all of them have worked out alike."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan._device import made_current, to_device
from ringspan._distributed.call_log import Call
from ringspan._distributed.communicator import Communicator, Transfer
from ringspan._distributed.consistency import check_consistency
from ringspan._distributed.reports import CheckItems, digest_of
from ringspan._handles import handle_of, held_by
from ringspan._planning.layer import LayerPlan
from ringspan._planning.layout import indices_of

Move = tuple[int, int, int]  # a peer, the first row and the number of rows, as in rsp_move


class Side(NamedTuple):
    """The rows of a table that are sent, or those that are received, peer by peer."""

    rows: Tensor
    counts: dict[int, int]  # by peer

    @staticmethod
    def of(moves: Iterable[Move], device: torch.device) -> "Side":
        by_peer, counts = sorted(moves, key=lambda move: move[0]), dict[int, int]()
        for peer, _, count in by_peer:
            counts[peer] = counts.get(peer, 0) + count
        return Side(to_device(indices_of([(row, row + count) for _, row, count in by_peer]), device), counts)


class Route(NamedTuple):
    sent: Side
    received: Side
    source_rows: int
    target_rows: int

    def reversed(self) -> "Route":
        """The way of the gradients."""
        return Route(self.received, self.sent, self.target_rows, self.source_rows)


class Collective:
    """A kind of call on a plan, which all ranks make together."""

    def __init__(self, layer: LayerPlan, name: str, items: CheckItems, device: torch.device) -> None:
        """Collective: the ranks compare their plans and `items`, unless they have done so before."""
        self.comm: Communicator = layer.comm
        self._name, self._items = name, (layer.check_items, items)
        kind, log = digest_of({"the call": name} | items), layer.comm.log
        self._digest = hash((layer.digest, kind))
        if self.comm.degree > 1 and not (log is not None and log.has_agreed(layer, kind)):
            check_consistency(self.comm, self._call(0).joined_items())
            self.comm.open(device)
            if log is not None:
                log.agree_on_plan(layer)
                log.agree_on_kind(kind)

    def _call(self, number: int) -> Call:
        direction = "backward" if number < 0 else "forward"
        return Call(
            hash((self._digest, 2 * number)), ({"the call": f"{self._name}'s {direction}"}, *self._items)
        )

    def exchange(self, number: int, *jobs: tuple[Route, Tensor]) -> list[Tensor]:
        """Collective: sends each table along its route, all at once. Rows that arrive at one place are added.
        `number` tells the call's exchanges apart, and is negative in backward."""
        comm, call, transfers, arrivals = self.comm, self._call(number), [], []
        for route, table in jobs:
            arrivals.append(table.new_empty(len(route.received.rows), *table.shape[1:]))
            sent = _by_peer(route.sent, table.index_select(0, route.sent.rows).contiguous())
            received = _by_peer(route.received, arrivals[-1])
            if comm.rank in sent:
                received.pop(comm.rank).copy_(sent.pop(comm.rank))
            transfers += [Transfer(False, *each) for each in received.items()]
            transfers += [Transfer(True, *each) for each in sent.items()]
        with (
            made_current(arrivals[0].device),
            nullcontext() if (log := comm.log) is None else log.recording(call),
        ):
            for work in comm.start(transfers, call.digest) if transfers else ():
                work.wait()
        if transfers:
            comm.put_nan_if_aborted([rows.flatten(1)[None, None] for rows in arrivals])
        return [
            rows.new_zeros(route.target_rows, *rows.shape[1:]).index_add_(0, route.received.rows, rows)
            for (route, _), rows in zip(jobs, arrivals, strict=True)
        ]


def _by_peer(side: Side, rows: Tensor) -> dict[int, Tensor]:
    return dict(zip(side.counts, rows.split_with_sizes(list(side.counts.values())), strict=True))


class _Sending:
    def __init__(self, collective: Collective, route: Route) -> None:
        self.collective, self.route = collective, route


def send_rows(collective: Collective, route: Route, table: Tensor) -> Tensor:
    """Collective and differentiable. Every rank's loss has to depend on the result, even if that is empty."""
    arrived: Tensor = _send_rows(table, handle_of(_Sending(collective, route)), False)
    return arrived


@torch.library.custom_op("ringspan::send_rows", mutates_args=())
def _send_rows(table: Tensor, handle: Tensor, backward: bool) -> Tensor:
    sending: _Sending = held_by(handle)
    route = sending.route.reversed() if backward else sending.route
    return sending.collective.exchange(-1 if backward else 1, (route, table))[0]


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    """Checkpointing recomputes up to the last tensor that is saved. With one saved here, and read in
    backward, all ranks repeat the exchange, and do so before they reverse it."""
    ctx.handle = inputs[1]
    ctx.save_for_backward(output.new_empty(0))


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    _ = ctx.saved_tensors
    return _send_rows(gradient, ctx.handle, True), None, None


_send_rows.register_autograd(_backward, setup_context=_save)
