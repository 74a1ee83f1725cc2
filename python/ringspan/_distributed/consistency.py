"""The consistency check, in which ranks compare their arguments.

The ranks exchange a hash of them. Only if the hashes differ do they exchange enough to say why. So one rank's
bad input raises the same error on all ranks, nothing hangs, and the group stays usable. The same
message names each rank's node, so finding the nodes takes no collective of its own.
"""

import json
import struct
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import NoReturn

from torch import Tensor

from ringspan import _device
from ringspan._distributed.call_log import COMPARING, Call
from ringspan._distributed.communicator import Communicator
from ringspan._distributed.nodes import node_name
from ringspan._distributed.reports import CheckItems, Hashed, explain

_FAILED = 0  # sent in place of the hash by a rank whose input is bad
# Every check sends the same number of integers, so that a rank with bad input can answer any of them.
_PAYLOAD_LENGTH = 5


def check_consistency(comm: Communicator, items: CheckItems, payload: Sequence[int] = ()) -> list[list[int]]:
    """Collective: raises unless all ranks pass equal items. The same message carries a payload of a few
    integers, which may differ. Returns every rank's payload."""
    if comm.degree == 1:
        return [list(payload)]
    return [message[: len(payload)] for message in _compare(comm, Call(COMPARING, (items,)), payload)]


def check_and_sum(comm: Communicator, items: CheckItems, values: Tensor) -> Tensor:
    """Collective: a consistency check, and the sums of a few values in float64. On a CPU they are its
    payload, and are added in rank order. On a GPU they stay there."""
    if not _device.may_read(values):
        check_consistency(comm, items)
        return comm.all_reduce(values.clone())
    as_floats, as_ints = struct.Struct(f"{len(values)}d"), struct.Struct(f"{len(values)}q")
    payloads = check_consistency(comm, items, as_ints.unpack(as_floats.pack(*values.tolist())))
    by_rank = [as_floats.unpack(as_ints.pack(*payload)) for payload in payloads]
    return values.new_tensor([sum(column) for column in zip(*by_rank, strict=True)])


def check_across_mesh(dimensions: Iterable[Communicator], outcome: CheckItems | Exception) -> None:
    """Collective: checks along each dimension of a mesh in turn, so that a difference or one rank's error
    reaches all of the mesh. A rank that has failed passes its error in place of the items."""
    for comm in dimensions:
        try:
            if isinstance(outcome, Exception):
                raise_on_all_ranks(comm, outcome)
            check_consistency(comm, outcome)
        except Exception as error:
            outcome = error
    if isinstance(outcome, Exception):
        raise outcome


def raise_on_all_ranks(comm: Communicator, error: Exception) -> NoReturn:
    """A rank whose input is bad calls this in place of the call that the others make. They raise too."""
    if comm.degree > 1:
        _compare(comm, Call(COMPARING, (), error), ())
    raise error


def _compare(comm: Communicator, call: Call, payload: Sequence[int]) -> list[list[int]]:
    """The hash also covers the calls since the last check, so no difference in those gets past this one."""
    log = comm.log
    with nullcontext() if log is None else log.recording(call):
        history = log and log.history
        digest = _FAILED if call.error else int(Hashed.of((call.items, history)), 16) | 1
        messages = comm.all_gather_ints(
            [digest, node_name(), *payload, *[0] * (_PAYLOAD_LENGTH - len(payload))]
        )
        comm.learn_nodes([message[1] for message in messages])
        error = None
        if call.error or any(message[0] != digest for message in messages):
            texts = _all_gather_text(comm, json.dumps([history, call.report()]))
            histories, reports = zip(*map(json.loads, texts), strict=True)
            if log is not None and len(set(histories)) > 1:
                log.freeze()
                log.raise_mismatch()
            error = explain(dict(enumerate(reports)), "ranks are in different collective calls")
        if log is not None:
            log.forget()
        if error is not None:
            raise error from call.error
    return [message[2:] for message in messages]


def _all_gather_text(comm: Communicator, text: str) -> list[bytes]:
    data = text.encode()
    longest = max(length for (length,) in comm.all_gather_ints([len(data)]))
    words = struct.Struct(f"{longest // 8 + 1}q")
    return [words.pack(*theirs) for theirs in comm.all_gather_ints(words.unpack(data.ljust(words.size)))]
