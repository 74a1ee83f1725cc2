"""What a rank tells the others about a call, and the error that follows when their reports differ."""

import hashlib
from collections.abc import Mapping
from typing import TypedDict

import torch

CheckItems = dict[str, object]
"""The values that must be equal on all ranks, under the names that an error gives them. An error reports the
first item that differs, so a cause should come before what follows from it."""

_ERROR_TYPES = (NotImplementedError, TypeError, ValueError, MemoryError, torch.OutOfMemoryError, RuntimeError)


class Hashed(str):
    """A hash of a long value. An error names the item that differs, but does not print such a value."""

    @staticmethod
    def of(value: object) -> "Hashed":
        return Hashed(hashlib.blake2b(repr(value).encode(), digest_size=7).hexdigest())


def digest_of(items: CheckItems) -> int:
    return int(Hashed.of(items), 16)


class Report(TypedDict):
    error: tuple[int, str] | None  # an index in _ERROR_TYPES, and the message
    items: dict[str, str]
    hashed: list[str]  # the names of the items that are not to be printed


def report_of(items: CheckItems, error: Exception | None) -> Report:
    kind = next((i for i, known in enumerate(_ERROR_TYPES) if isinstance(error, known)), -1)
    return {
        "error": None if error is None else (kind, str(error)),
        "items": {name: str(value) for name, value in items.items()},
        "hashed": [name for name, value in items.items() if isinstance(value, Hashed)],
    }


def explain(reports: Mapping[int, Report], otherwise: str) -> Exception:
    """The error for these reports, by rank. `otherwise` is its message if they show no cause."""
    for rank, report in reports.items():
        if report["error"]:
            kind, message = report["error"]
            everywhere = all(other["error"] == report["error"] for other in reports.values())
            return _ERROR_TYPES[kind](message if everywhere else f"rank {rank}: {message}")
    for first, reference in list(reports.items())[:1]:
        for name, value in reference["items"].items():
            for rank, report in reports.items():
                other = report["items"].get(name)
                if other != value and name in reference["hashed"]:
                    return ValueError(f"ranks {first} and {rank} differ in {name}")
                if other != value:
                    return ValueError(
                        f"ranks differ in {name}: {value} on rank {first}, {other} on rank {rank}"
                    )
    return ValueError(otherwise)
