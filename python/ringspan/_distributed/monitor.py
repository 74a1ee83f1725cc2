"""Finds out, off the step's path, that ranks have made different calls.

A rank with bad input, or with a call that is new to it, starts a consistency check. Ranks whose call is a
known one do not, so they wait for its keys, and it waits for them. Nobody could tell this from a slow rank
without asking. So a thread on each rank posts the position of its log in the store a few times a second, and
compares the others' with its own. If they differ, all threads post their logs, derive the same error from
them, and abort the transfers, which wakes every rank that waits.
"""

import contextlib
import json
import sys
import threading
import time
from collections.abc import Callable
from typing import TypedDict

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ringspan._distributed.call_log import FAILED, CallLog, FrozenLog, Mismatch, Position, entry_of
from ringspan._distributed.reports import explain

_LEAST_INTERVAL = 0.2  # seconds
_KEYS_PER_SECOND = 100_000  # that all ranks of the world may ask of the store; a request counts as 100
_EAGER = 10  # how many times more often a rank looks once its log is frozen
_PATIENCE = 60  # seconds for which a frozen rank waits for the others to come as far

_NOT_KNOWN_TO_ALL = (
    "some ranks use a plan for the first time, while others use an equal one again; "
    "make and reuse plans alike on all ranks"
)


class _Post(TypedDict):
    position: Position
    frozen: FrozenLog | None
    has_left: bool
    may_hold_store: bool


class Monitor:
    def __init__(
        self, log: CallLog, store: Store, rank: int, degree: int, abort: Callable[[int], None]
    ) -> None:
        """`store` is for this thread alone. `abort` takes the number of the last call that may still
        finish."""
        self._log, self._store, self._abort = log, store, abort
        self._keys = [f"log/{each}" for each in range(degree)]
        self._own_key = self._keys[rank]
        self._interval = max(_LEAST_INTERVAL, dist.get_world_size() * max(degree, 100) / _KEYS_PER_SECOND)
        self._may_hold_store = dist.get_rank() == 0
        self._settled: Position | None = None  # at which all ranks were last seen, and idle
        self._last_look = 0.0
        self._ending = threading.Event()
        self._post()
        log.monitoring.acquire()
        self._thread = threading.Thread(target=self._run, name="ringspan-monitor", daemon=True)
        self._thread.start()

    def end(self) -> None:
        """Leaves the log behind, so that no rank waits for it, and compares it with those that others have
        left."""
        self._ending.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(10 * self._interval)
        if not self._thread.is_alive() and self._log.frozen is None and not self._is_settled():
            self._log.freeze()
            with contextlib.suppress(RuntimeError):
                self._post(has_left=True)
                if mismatch := _mismatch_in(self._read()):
                    _say(mismatch)
        if self._may_hold_store:  # the others need it for one more look
            time.sleep(max(self._last_look + 1.5 * self._interval - time.monotonic(), 0))

    def _is_settled(self) -> bool:
        return self._log.position() == self._settled

    def _post(self, has_left: bool = False) -> Position:
        post: _Post = {
            "position": self._log.position(),
            "frozen": self._log.frozen,
            "has_left": has_left,
            "may_hold_store": self._may_hold_store,
        }
        self._store.set(self._own_key, json.dumps(post))
        self._last_look = time.monotonic()
        return post["position"]

    def _read(self) -> list[_Post]:
        return [json.loads(text) for text in self._store.multi_get(self._keys)]

    def _run(self) -> None:
        log = self._log
        try:
            # It is no fault if the store has ended with a rank that was done.
            with contextlib.suppress(RuntimeError):
                while not log.frozen and not self._ending.wait(self._interval):
                    if not self._is_settled():
                        self._look()
                if log.frozen:
                    log.mismatch = self._find_mismatch()
        finally:
            log.monitoring.release()
        if log.frozen:
            if log.mismatch and not log.frozen["position"]["is_in_call"]:
                _say(log.mismatch)  # this rank's next call may never come
            self._abort(log.mismatch.last_common if log.mismatch else 0)

    def _look(self) -> None:
        log, own, posts = self._log, self._post(), self._read()
        if any(map(self._shows_a_fault, posts)):
            log.freeze()
        elif any(post["has_left"] and post["may_hold_store"] for post in posts):
            self._ending.set()
        elif not own["is_in_call"] and all(post["position"] == own for post in posts):
            self._settled = own
        log.forget(min(post["position"]["count"] for post in posts))

    def _shows_a_fault(self, post: _Post) -> bool:
        """A rank that lags behind a frozen one first catches up, so that both can raise from the same
        call."""
        log, frozen = self._log, post["frozen"]
        if frozen is None:
            return log.contradicts(post["position"])
        is_as_far = not post["has_left"] and log.count >= frozen["position"]["count"]
        return is_as_far or log.differs_from(frozen) or log.contradicts(frozen["position"])

    def _find_mismatch(self) -> Mismatch:
        deadline = time.monotonic() + _PATIENCE
        self._post()
        while True:
            posts = self._read()
            is_whole = all(post["frozen"] for post in posts)
            if is_whole or time.monotonic() > deadline or self._ending.wait(self._interval / _EAGER):
                break
        self._last_look = time.monotonic()
        return _mismatch_in(posts) or Mismatch(ValueError("ranks have made different calls"), 0, False)


def _mismatch_in(posts: list[_Post]) -> Mismatch | None:
    """Finds the first call in which any two frozen logs differ."""
    logs = {rank: post["frozen"] for rank, post in enumerate(posts) if post["frozen"]}
    positions = [(post["frozen"] or post)["position"] for post in posts]
    first = min(log["position"]["count"] - len(log["entries"]) + 1 for log in logs.values())
    for call in range(first, max(position["count"] for position in positions) + 1):
        digests = {rank: entry[1] for rank, log in logs.items() if (entry := entry_of(log, call))}
        if len(set(digests.values())) > 1 or FAILED in digests.values():
            reports = {rank: logs[rank]["reports"][str(digest)] for rank, digest in digests.items()}
            last_common = min(call - 1, *(position["count"] for position in positions))
            are_in_it = all(position["count"] == call and position["is_in_call"] for position in positions)
            return Mismatch(
                explain(reports, _NOT_KNOWN_TO_ALL), last_common, are_in_it and len(logs) == len(posts)
            )
    return None


def _say(mismatch: Mismatch) -> None:
    print(f"ringspan: a call of attention has failed: {mismatch.error}", file=sys.stderr, flush=True)
