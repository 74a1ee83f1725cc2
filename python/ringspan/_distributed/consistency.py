"""The consistency check with which every collective call starts.

The ranks exchange a hash of their arguments. Only if the hashes differ do they exchange enough to say why. So
one rank's bad input raises the same error on all ranks, nothing hangs, and the group stays usable.
"""

import hashlib
import json
import struct
from collections.abc import Iterable, Sequence
from typing import NoReturn

import torch

from ringspan._distributed.communicator import Communicator

CheckItems = dict[str, object]
"""The values that must be equal on all ranks, under the names that an error gives them. An error reports the
first item that differs, so a cause should come before what follows from it."""

_FAILED = 0  # sent in place of the hash by a rank whose input is bad
# Every check sends the same number of integers, so that a rank with bad input can answer any of them.
_PAYLOAD_LENGTH = 5
_ERROR_TYPES = (NotImplementedError, TypeError, ValueError, MemoryError, torch.OutOfMemoryError, RuntimeError)


class Hashed(str):
    """A hash of a long value. An error names the item that differs, but does not print such a value."""

    @staticmethod
    def of(value: object) -> "Hashed":
        return Hashed(hashlib.blake2b(repr(value).encode(), digest_size=7).hexdigest())


def check_consistency(comm: Communicator, items: CheckItems, payload: Sequence[int] = ()) -> list[list[int]]:
    """Collective: raises unless all ranks pass equal items. The same message carries a payload of a few
    integers, which may differ. Returns every rank's payload."""
    if comm.degree == 1:
        return [list(payload)]
    digest = int(Hashed.of(items), 16) | 1
    messages = comm.all_gather_ints([digest, *payload, *[0] * (_PAYLOAD_LENGTH - len(payload))])
    if any(message[0] != digest for message in messages):
        raise _explain(comm, items, None)
    return [message[1 : 1 + len(payload)] for message in messages]


def check_and_sum(comm: Communicator, items: CheckItems, values: Sequence[float]) -> list[float]:
    """Collective: a consistency check whose payload is floats. Returns their sums, added in rank order."""
    as_floats, as_ints = struct.Struct(f"{len(values)}d"), struct.Struct(f"{len(values)}q")
    payloads = check_consistency(comm, items, as_ints.unpack(as_floats.pack(*values)))
    by_rank = [as_floats.unpack(as_ints.pack(*payload)) for payload in payloads]
    return [sum(column) for column in zip(*by_rank, strict=True)]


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
    """A rank whose input is bad calls this in place of the check. The other ranks raise from their check."""
    if comm.degree == 1:
        raise error
    comm.all_gather_ints([_FAILED] * (1 + _PAYLOAD_LENGTH))
    raise _explain(comm, {}, error) from error


def _all_gather_text(comm: Communicator, text: str) -> list[bytes]:
    data = text.encode()
    longest = max(length for (length,) in comm.all_gather_ints([len(data)]))
    words = struct.Struct(f"{longest // 8 + 1}q")
    return [words.pack(*theirs) for theirs in comm.all_gather_ints(words.unpack(data.ljust(words.size)))]


def _explain(comm: Communicator, items: CheckItems, error: Exception | None) -> Exception:
    """Collective: makes the error for a check that has failed."""
    kind = next((i for i, known in enumerate(_ERROR_TYPES) if isinstance(error, known)), -1)
    own = {
        "error": error and [kind, str(error)],
        "items": {name: str(value) for name, value in items.items()},
    }
    reports = [json.loads(text) for text in _all_gather_text(comm, json.dumps(own))]
    for rank, report in enumerate(reports):
        if report["error"]:
            kind, message = report["error"]
            everywhere = all(other["error"] == report["error"] for other in reports)
            return _ERROR_TYPES[kind](message if everywhere else f"rank {rank}: {message}")
    for name, value in items.items():
        first, *others = (report["items"].get(name) for report in reports)
        for rank, other in enumerate(others, 1):
            if other != first and isinstance(value, Hashed):
                return ValueError(f"ranks 0 and {rank} differ in {name}")
            if other != first:
                return ValueError(f"ranks differ in {name}: {first} on rank 0, {other} on rank {rank}")
    return ValueError("ranks are in different collective calls")
