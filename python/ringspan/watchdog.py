"""Ends a job in which a process has stopped or lost its network, however long a step may take.

Each rank counts up a key in the process group's store, and watches the count of the rank before it. One
thread talks to the store and another judges, since the store itself may be what has stopped.
"""

import contextlib
import itertools
import multiprocessing.util
import os
import threading
import time
from typing import Any, cast

import torch.distributed as dist

_BEATS_IN_A_TIMEOUT = 10
_calls = itertools.count()


def watch(timeout: float = 300) -> None:
    """Collective, on the default group. From here until the first rank exits, a process that is silent for
    `timeout` seconds is named on standard error by another, which exits at once with status 1. The launcher
    ends the rest. A process that computes, waits or sleeps is not silent."""
    if not 1 <= timeout < float("inf"):
        raise ValueError(f"the timeout is {timeout}, but must be a number of seconds from 1 up")
    if not dist.is_initialized():
        raise RuntimeError("ringspan.watch needs torch.distributed.init_process_group first")
    if dist.get_world_size() > 1:
        _Watchdog(timeout).start()


class _Watchdog:
    def __init__(self, timeout: float) -> None:
        self.timeout, self.interval = timeout, min(timeout / _BEATS_IN_A_TIMEOUT, 2)
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.previous = (self.rank - 1) % self.ranks
        self.original = dist.distributed_c10d._get_default_store()  # held, since it may be the server
        self.store = cast(Any, self.original).clone()  # or it would queue behind the caller's waits
        self.prefix = f"ringspan/watch/{next(_calls)}"
        self.silent_beats = 0  # counted, not timed, so that a job may be suspended as a whole
        self.asks_store = False
        self.ending = threading.Event()
        self.talker = threading.Thread(target=self.talk, name="ringspan-beats", daemon=True)

    def start(self) -> None:
        if self.rank == 0:  # torchrun's store outlasts a restart
            self.store.set(f"{self.prefix}/ended", "0")
        dist.barrier()
        self.talker.start()
        threading.Thread(target=self.judge, name="ringspan-watchdog", daemon=True).start()
        # Unlike atexit's, this also runs in a forked child of multiprocessing.
        multiprocessing.util.Finalize(None, self.end, exitpriority=0)

    def count(self, key: object, more: int = 0) -> int:
        return int(self.store.add(f"{self.prefix}/{key}", more))

    def talk(self) -> None:
        # An error means that the store's process has died, which its peers and launcher see themselves.
        with contextlib.suppress(RuntimeError):
            self.beat()
            self.ending.set()
            self.count("ended", 1)
            # Rank 0 may take the store with it, so it gives the others time to stop using that.
            deadline = time.monotonic() + 2 * self.interval
            while self.rank == 0 and self.count("ended") < self.ranks and time.monotonic() < deadline:
                time.sleep(0.02)
        self.ending.set()

    def beat(self) -> None:
        seen = None
        while not self.ending.is_set():
            self.asks_store = True
            self.count(self.rank, 1)
            theirs, ended = self.count(self.previous), self.count("ended")
            self.asks_store = False
            if ended:
                return
            if theirs != seen:
                seen, self.silent_beats = theirs, 0
            self.ending.wait(self.interval)

    def judge(self) -> None:
        stuck_beats = 0
        while self.silent_beats * self.interval <= self.timeout:
            if self.ending.wait(self.interval):
                return
            self.silent_beats += 1
            stuck_beats = stuck_beats + 1 if self.asks_store else 0
        store_is_stuck = 2 * stuck_beats > self.silent_beats
        who = "the store, which rank 0 or its launcher holds," if store_is_stuck else f"rank {self.previous}"
        said = f"{who} has given no sign of life for {self.timeout:g} seconds, so rank {self.rank} ends"
        os.write(2, f"ringspan: {said}\n".encode())
        os._exit(1)

    def end(self) -> None:
        self.ending.set()
        self.talker.join(self.timeout)
