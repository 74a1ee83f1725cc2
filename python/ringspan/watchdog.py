"""Ends a job in which a process has stopped or lost its network, however long a step may take.

Each rank counts up a key in the process group's store, and watches the count of the rank before it. One
thread talks to the store and another judges, since the store itself may be what has stopped.
"""

import atexit
import itertools
import os
import threading
import time

import torch.distributed as dist

_BEATS_IN_A_TIMEOUT = 10
_calls = itertools.count()


def watch(timeout: float = 300) -> None:
    """Every rank calls this once, after `init_process_group`. Until the process exits, it then does so at
    once, with status 1 and the other's rank on standard error, if a process is silent for `timeout` seconds.
    The launcher ends the rest. A process that computes, waits or sleeps is not silent."""
    if not 1 <= timeout < float("inf"):
        raise ValueError(f"the timeout is {timeout}, but must be a number of seconds from 1 up")
    if not dist.is_initialized():
        raise RuntimeError("ringspan.watch needs torch.distributed.init_process_group first")
    if dist.get_world_size() > 1:
        _Watchdog(timeout).start()


class _Watchdog:
    def __init__(self, timeout: float) -> None:
        self.timeout, self.interval = timeout, min(timeout / _BEATS_IN_A_TIMEOUT, 5)
        self.rank = dist.get_rank()
        self.previous = (self.rank - 1) % dist.get_world_size()
        # A connection of its own, or it would queue behind the caller's waits.
        self.store = dist.distributed_c10d._get_default_store().clone()
        self.prefix = f"ringspan/watch/{next(_calls)}"
        self.silent_beats = 0  # counted, not timed, so that a job may be suspended as a whole
        self.asks_store = False
        self.leaving, self.released = threading.Event(), threading.Event()
        self.talker = threading.Thread(target=self.talk, name="ringspan-beats", daemon=True)

    def start(self) -> None:
        self.talker.start()
        threading.Thread(target=self.judge, name="ringspan-watchdog", daemon=True).start()
        atexit.register(self.leave)

    def count(self, rank: int, more: int) -> int:
        return int(self.store.add(f"{self.prefix}/{rank}", more))

    def talk(self) -> None:
        """A count below 0 is a rank that has left."""
        seen = 0
        try:
            while not self.leaving.is_set():
                self.asks_store = True
                self.count(self.rank, 1)
                theirs = self.count(self.previous, 0)
                self.asks_store = False
                if theirs != seen or theirs < 0:
                    seen, self.silent_beats = theirs, 0
                self.leaving.wait(self.interval)
            self.count(self.rank, -(1 << 60))
        except RuntimeError:
            self.released.set()  # the store's process has ended, which its peers and launcher see themselves

    def judge(self) -> None:
        stuck_beats = 0
        while self.silent_beats * self.interval <= self.timeout:
            time.sleep(self.interval)
            if self.released.is_set() or self.leaving.is_set():
                return
            self.silent_beats += 1
            stuck_beats = stuck_beats + 1 if self.asks_store else 0
        store_is_stuck = 2 * stuck_beats > self.silent_beats
        who = "the store, which rank 0 or its launcher holds," if store_is_stuck else f"rank {self.previous}"
        said = f"{who} has given no sign of life for {self.timeout:g} seconds, so rank {self.rank} ends"
        os.write(2, f"ringspan: {said}\n".encode())
        os._exit(1)

    def leave(self) -> None:
        self.leaving.set()
        self.talker.join(self.timeout)
