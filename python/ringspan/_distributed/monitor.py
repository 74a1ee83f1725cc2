"""Finds out, off the step's path, that ranks have made different calls.

A rank with bad input, or with a call that is new to it, starts a consistency check. Ranks whose call is a
known one do not, so they wait for its keys, and it waits for them. Nobody could tell this from a slow rank
without asking. So a thread on each rank posts the position of its log in the store a few times a second, and
compares the others' with its own. If they differ, all threads post their logs, derive the same error from
them, and abort the transfers, which wakes every rank that waits.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import TypedDict

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ringspan._distributed.call_log import FAILED, CallLog, FrozenLog, Mismatch, Position, digest_in
from ringspan._distributed.reports import explain

_LEAST_INTERVAL = 0.2  # seconds
_KEYS_PER_SECOND = 100_000  # that all ranks of the world may ask of the store; a request counts as 100
_EAGER = 10  # how many times more often a rank looks once its log is frozen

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
        """Leaves the log behind, so that no rank waits for it."""
        self._ending.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(10 * self._interval)
        if not self._thread.is_alive() and self._log.frozen is None and not self._is_settled():
            self._log.freeze()
            with contextlib.suppress(RuntimeError):
                self._post(has_left=True)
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

    def _run(self) -> None:
        log = self._log
        try:
            # It is no fault if the store has ended with a rank that was done.
            with contextlib.suppress(RuntimeError):
                while not self._ending.wait(self._interval / (_EAGER if log.frozen else 1)):
                    if not self._is_settled():
                        self._look()
            if log.frozen:
                self._abort(log.mismatch.last_common if log.mismatch else 0)
        finally:
            log.monitoring.release()

    def _look(self) -> None:
        log, own = self._log, self._post()
        posts: list[_Post] = [json.loads(text) for text in self._store.multi_get(self._keys)]
        frozen_logs = [post["frozen"] for post in posts if post["frozen"]]
        if len(frozen_logs) == len(posts):
            log.mismatch = _mismatch_in(frozen_logs)
            self._ending.set()
        elif log.frozen or any(map(self._shows_a_fault, posts)):
            log.freeze()
        elif any(post["has_left"] and post["may_hold_store"] for post in posts):
            self._ending.set()
        elif not own["is_in_call"] and all(post["position"] == own for post in posts):
            self._settled = own
        log.forget(min(post["position"]["count"] for post in posts))

    def _shows_a_fault(self, post: _Post) -> bool:
        frozen = post["frozen"]
        if frozen is not None and (not post["has_left"] or self._log.last_call_differs(frozen)):
            return True
        return self._log.contradicts(post["position"])


def _mismatch_in(frozen_logs: list[FrozenLog]) -> Mismatch:
    """Finds the first call in which any two ranks differ."""
    last_failing = max(each["last_failing"] for each in frozen_logs)
    reached = min(each["first"] + len(each["digests"]) - 1 for each in frozen_logs)
    for call in range(min(each["first"] for each in frozen_logs), last_failing + 1):
        found = {rank: digest_in(each, call) for rank, each in enumerate(frozen_logs)}
        digests = {rank: digest for rank, digest in found.items() if digest is not None}
        if len(set(digests.values())) > 1 or FAILED in digests.values():
            reports = {rank: frozen_logs[rank]["reports"][str(digest)] for rank, digest in digests.items()}
            return Mismatch(explain(reports, _NOT_KNOWN_TO_ALL), call, min(call - 1, reached), last_failing)
    return Mismatch(ValueError("ranks have made different calls"), 0, 0, last_failing)
