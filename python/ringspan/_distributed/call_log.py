"""A rank's record of its collective calls on one group.

Ranks compare a plan and a kind of call once, and then only write each call down. `Monitor` compares these
logs in the background, and reports through this class if they differ.
"""

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn, TypedDict

from ringspan._distributed.reports import CheckItems, Report, report_of

COMPARING = 0  # the digest of every consistency check, which finds the differences within itself
FAILED = 1  # that of a call in which this rank's own work has failed

_MOST_KINDS = 1024
_SPARE_ENTRIES = 256  # kept of the calls that all ranks have passed, for a rank that has yet to compare them
_OUT_OF_STEP = " (some ranks have gone past that call, so ringspan cannot use this process group again)"


class Call(NamedTuple):
    digest: int
    items: tuple[CheckItems, ...]  # in parts, which only an error needs joined
    error: Exception | None = None

    def joined_items(self) -> CheckItems:
        return {name: value for part in self.items for name, value in part.items()}

    def report(self) -> Report:
        return report_of(self.joined_items(), self.error)


class Position(TypedDict):
    """How far a rank has come."""

    count: int
    history: int  # a hash of all its calls
    is_in_call: bool


class FrozenLog(TypedDict):
    """A log as it was when its rank stopped making calls."""

    position: Position
    entries: list[tuple[int, int]]  # the history and the digest of each of its latest calls
    reports: dict[str, Report]  # by digest


def entry_of(frozen: FrozenLog, call: int) -> tuple[int, int] | None:
    """Calls count from 1."""
    back = frozen["position"]["count"] - call
    return frozen["entries"][-1 - back] if 0 <= back < len(frozen["entries"]) else None


class Mismatch(NamedTuple):
    error: Exception
    last_common: int  # the last call that all ranks have made alike
    # Whether all ranks raise it from the same call. If not, a caller that catches it skips other calls on
    # each rank, and nothing could tell which of their later calls belong together.
    is_in_step: bool


class CallLog:
    def __init__(self) -> None:
        self._plans: weakref.WeakSet[object] = weakref.WeakSet()
        self._kinds: dict[int, None] = {}  # by digest, the oldest first
        self._lock = threading.RLock()
        self._entries: deque[tuple[int, Call]] = deque()  # each with the history up to it
        self.count = self.history = 0
        self._is_in_call = False
        self.frozen: FrozenLog | None = None
        self.mismatch: Mismatch | None = None
        self.monitoring = threading.Lock()  # held for as long as a monitor may still find a mismatch

    # What the ranks have compared

    def has_agreed(self, plan: object, kind: int) -> bool:
        return kind in self._kinds and plan in self._plans

    def agree_on_plan(self, plan: object) -> None:
        self._plans.add(plan)

    def agree_on_kind(self, kind: int) -> None:
        self._kinds[kind] = None
        if len(self._kinds) > _MOST_KINDS:
            del self._kinds[next(iter(self._kinds))]

    # For the thread that makes the calls

    @contextmanager
    def recording(self, call: Call) -> Iterator[None]:
        """Surrounds a call. Once the ranks are known to differ, it raises that, and not what follows from
        it."""
        with self._lock:
            self.count, self.history = self.count + 1, hash((self.history, call.digest))
            self._entries.append((self.history, call))
            self._is_in_call = True
        try:
            if self.frozen is None:
                yield
        finally:
            with self._lock:
                self._is_in_call = False
            if self.frozen is not None:
                self.raise_mismatch()

    def fail(self, error: Exception) -> NoReturn:
        """Inside a call that this rank cannot finish: raises the error on all ranks."""
        with self._lock:
            self._entries[-1] = self.history, Call(FAILED, (), error)
        self.freeze()
        self.raise_mismatch()

    def raise_mismatch(self) -> NoReturn:
        with self.monitoring:
            if self.mismatch is None:
                raise RuntimeError("a call has failed, and the ranks cannot reach each other to say why")
        error = self.mismatch.error
        raise type(error)(str(error) if self.mismatch.is_in_step else f"{error}{_OUT_OF_STEP}")

    @property
    def may_start_anew(self) -> bool:
        return self.mismatch is not None and self.mismatch.is_in_step and not self._is_in_call

    def forget(self, passed: int | None = None) -> None:
        """Drops the calls that all ranks have passed: those up to this count, or by default all."""
        with self._lock:
            while len(self._entries) > (0 if passed is None else self.count - passed + _SPARE_ENTRIES):
                self._entries.popleft()

    # For the monitor

    def position(self) -> Position:
        with self._lock:
            return {"count": self.count, "history": self.history, "is_in_call": self._is_in_call}

    def contradicts(self, other: Position) -> bool:
        """A rank that is further on has to find that out itself."""
        with self._lock:
            back = self.count - other["count"]
            return 0 <= back < len(self._entries) and self._entries[-1 - back][0] != other["history"]

    def differs_from(self, other: FrozenLog) -> bool:
        with self._lock:
            entry = entry_of(other, self.count)
            return entry is not None and entry[0] != self.history

    def freeze(self) -> None:
        """From here on, no call is carried out."""
        with self._lock:
            distinct = {call.digest: call for _, call in self._entries}
            self.frozen = self.frozen or {
                "position": self.position(),
                "entries": [(history, call.digest) for history, call in self._entries],
                "reports": {str(digest): call.report() for digest, call in distinct.items()},
            }
