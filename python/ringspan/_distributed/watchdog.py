"""Ends a job in which a process has stopped or lost its network, however long a step may take.

Each rank sends heartbeats by counting up a key in the process group's store, and watches the count of the
rank before it. One thread talks to the store and another keeps the time, since the store itself may have
stopped.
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
        self.original = dist.distributed_c10d._get_default_store()  # kept alive, as it may be the server
        self.store = cast(Any, self.original).clone()  # so as not to queue behind the caller's waits
        self.prefix = f"ringspan/watch/{next(_calls)}"
        self.missed_beats = 0  # counted, not timed, so that a job may be suspended as a whole
        self.waits_for_store = False
        self.ending = threading.Event()
        self.heartbeat_thread = threading.Thread(
            target=self.run_heartbeats, name="ringspan-beats", daemon=True
        )

    def start(self) -> None:
        if self.rank == 0:  # torchrun's store outlasts a restart
            self.store.set(f"{self.prefix}/ended", "0")
        dist.barrier()
        self.heartbeat_thread.start()
        threading.Thread(target=self.exit_on_timeout, name="ringspan-watchdog", daemon=True).start()
        # Unlike a handler of atexit, this also runs in a forked child of multiprocessing.
        multiprocessing.util.Finalize(None, self.end, exitpriority=0)

    def count(self, key: object, more: int = 0) -> int:
        return int(self.store.add(f"{self.prefix}/{key}", more))

    def run_heartbeats(self) -> None:
        # An error means that the store's process has died, which its peers and launcher see themselves.
        with contextlib.suppress(RuntimeError):
            self.exchange_heartbeats()
            self.ending.set()
            self.count("ended", 1)
            # Rank 0 may take the store with it, so it gives the others time to stop using that.
            deadline = time.monotonic() + 2 * self.interval
            while self.rank == 0 and self.count("ended") < self.ranks and time.monotonic() < deadline:
                time.sleep(0.02)
        self.ending.set()

    def exchange_heartbeats(self) -> None:
        seen = None
        while not self.ending.is_set():
            self.waits_for_store = True
            self.count(self.rank, 1)
            theirs, ended = self.count(self.previous), self.count("ended")
            self.waits_for_store = False
            if ended:
                return
            if theirs != seen:
                seen, self.missed_beats = theirs, 0
            self.ending.wait(self.interval)

    def exit_on_timeout(self) -> None:
        stuck_beats = 0
        while self.missed_beats * self.interval <= self.timeout:
            if self.ending.wait(self.interval):
                return
            self.missed_beats += 1
            stuck_beats = stuck_beats + 1 if self.waits_for_store else 0
        store_is_stuck = 2 * stuck_beats > self.missed_beats
        who = "the store, which rank 0 or its launcher holds," if store_is_stuck else f"rank {self.previous}"
        said = f"{who} has given no sign of life for {self.timeout:g} seconds, so rank {self.rank} ends"
        os.write(2, f"ringspan: {said}\n".encode())
        os._exit(1)

    def end(self) -> None:
        self.ending.set()
        self.heartbeat_thread.join(self.timeout)
