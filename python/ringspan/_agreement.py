"""Every collective call starts here. Ranks compare one word each, and only if those differ do they exchange
enough to say why. So one rank's bad input is the same error on all, and the group stays usable."""

import hashlib
import json
import struct
from collections.abc import Iterable, Sequence
from typing import NoReturn

import torch

from ringspan._peers import Peers

Facts = dict[str, object]
"""By name, causes before what follows from them. A `Hashed` value says nothing to a reader."""

_FAILED = 0
_NEWS = 5  # words beside the first. All exchanges are alike, so any one can meet a rank that refuses.
_KINDS = (NotImplementedError, TypeError, ValueError, MemoryError, torch.OutOfMemoryError, RuntimeError)


class Hashed(str):
    @staticmethod
    def of(value: object) -> "Hashed":
        return Hashed(hashlib.blake2b(repr(value).encode(), digest_size=7).hexdigest())


def agree(peers: Peers, facts: Facts, news: Sequence[int] = ()) -> list[list[int]]:
    """Raises unless all ranks have these facts. Returns every rank's `news`."""
    if peers.degree == 1:
        return [list(news)]
    digest = int(Hashed.of(facts), 16) | 1
    words = peers.gather_words([digest, *news, *[0] * (_NEWS - len(news))])
    if any(theirs[0] != digest for theirs in words):
        raise _explain(peers, facts, None)
    return [theirs[1 : 1 + len(news)] for theirs in words]


def agree_and_sum(peers: Peers, facts: Facts, values: Sequence[torch.Tensor]) -> list[float]:
    """The same exchange, which also sums some float64 scalars over the ranks, in their order."""
    everyone = agree(peers, facts, torch.stack(list(values)).view(torch.int64).tolist())
    numbers = [struct.unpack(f"{len(words)}d", struct.pack(f"{len(words)}q", *words)) for words in everyone]
    return [sum(column) for column in zip(*numbers, strict=True)]


def agree_in_turn(dimensions: Iterable[Peers], facts: Facts | Exception) -> None:
    """Along each dimension of a mesh, so that any difference, or one rank's error, reaches all of it."""
    for peers in dimensions:
        try:
            refuse(peers, facts) if isinstance(facts, Exception) else agree(peers, facts)
        except Exception as error:
            facts = error
    if isinstance(facts, Exception):
        raise facts


def refuse(peers: Peers, error: Exception) -> NoReturn:
    """What a rank whose input is bad calls in place of `agree`."""
    if peers.degree == 1:
        raise error
    peers.gather_words([_FAILED] * (1 + _NEWS))
    raise _explain(peers, {}, error) from error


def _gather_texts(peers: Peers, text: str) -> list[bytes]:
    data = text.encode()
    longest = max(length for (length,) in peers.gather_words([len(data)]))
    data = data.ljust(longest + 8 - longest % 8)
    everyone = peers.gather_words(memoryview(data).cast("q").tolist())
    return [b"".join(word.to_bytes(8, "little", signed=True) for word in words) for words in everyone]


def _explain(peers: Peers, facts: Facts, error: Exception | None) -> Exception:
    kind = next((i for i, known in enumerate(_KINDS) if isinstance(error, known)), -1)
    own = {
        "error": error and [kind, str(error)],
        "facts": {name: str(value) for name, value in facts.items()},
    }
    reports = [json.loads(text) for text in _gather_texts(peers, json.dumps(own))]
    for rank, report in enumerate(reports):
        if report["error"]:
            kind, message = report["error"]
            everywhere = all(other["error"] == report["error"] for other in reports)
            return _KINDS[kind](message if everywhere else f"rank {rank}: {message}")
    for name, value in facts.items():
        first, *others = (report["facts"].get(name) for report in reports)
        for rank, other in enumerate(others, 1):
            if other != first and isinstance(value, Hashed):
                return ValueError(f"ranks 0 and {rank} differ in {name}")
            if other != first:
                return ValueError(f"ranks differ in {name}: {first} on rank 0, {other} on rank {rank}")
    return ValueError("ranks are in different collective calls")
