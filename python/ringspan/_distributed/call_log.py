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

    first: int  # the number of the first call in `digests`; calls count from 1
    digests: list[int]
    reports: dict[str, Report]  # by digest
    last_failing: int  # the first call at which this rank can raise


def digest_in(frozen: FrozenLog, call: int) -> int | None:
    place = call - frozen["first"]
    return frozen["digests"][place] if 0 <= place < len(frozen["digests"]) else None


class Mismatch(NamedTuple):
    error: Exception
    call: int  # in which the ranks first differed
    last_common: int  # the last call that all ranks have made alike
    last_failing: int  # all calls up to this one raise, so that every rank raises and all stay in step


class CallLog:
    def __init__(self) -> None:
        self._plans: weakref.WeakSet[object] = weakref.WeakSet()
        self._kinds: dict[int, None] = {}  # by digest, the oldest first
        self._lock = threading.Lock()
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
        error, call = self.mismatch[:2]
        raise type(error)(f"{error} (in an earlier call)" if call < self.count else str(error))

    @property
    def has_ended(self) -> bool:
        """Whether all calls that have to raise have done so."""
        return self.mismatch is not None and self.count >= self.mismatch.last_failing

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

    def last_call_differs(self, other: FrozenLog) -> bool:
        with self._lock:
            return bool(self._entries) and digest_in(other, self.count) not in (
                None,
                self._entries[-1][1].digest,
            )

    def freeze(self) -> None:
        """From here on, no call is carried out."""
        with self._lock:
            calls = [call for _, call in self._entries]
            self.frozen = self.frozen or {
                "first": self.count - len(calls) + 1,
                "digests": [call.digest for call in calls],
                "reports": {str(digest): x.report() for digest, x in {x.digest: x for x in calls}.items()},
                "last_failing": self.count + (not self._is_in_call),
            }
