"""Messages between the ranks of a process group, with errors that name a rank that is lost."""

import contextlib
import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ringspan._distributed.communicator import Transfer, Work


def _lost(peers: Sequence[int], error: RuntimeError) -> RuntimeError:
    """Names the lost ranks, since gloo's error gives an address at most. If there are several, some may have
    ended only because they lost another."""
    names = " and ".join(f"rank {peer}" for peer in peers)
    return type(error)(f"rank {dist.get_rank()} has lost {names} (ended, or not answering): {error}")


class _Message(NamedTuple):
    work: Any
    peer: int  # a global rank
    timeout: timedelta

    def wait(self) -> None:
        try:
            self.work.wait(self.timeout)
        except RuntimeError as error:
            raise _lost([self.peer], error) from error


def start_each(
    group: dist.ProcessGroup,
    members: Sequence[int],
    transfers: Sequence[Transfer],
    tag: int,
    timeout: timedelta,
) -> Sequence[Work]:
    """`members` are the group's global ranks. A timeout of 0 is the backend's own."""
    messages, errors = [], {}
    for sending, peer, data in transfers:
        try:
            work = (group.send if sending else group.recv)([data], peer, tag)
            messages.append(_Message(work, members[peer], timeout))
        except RuntimeError as error:
            errors[members[peer]] = error
    if errors:
        raise _lost(sorted(errors), errors[min(errors)])
    return messages


def start_together(group: dist.ProcessGroup, transfers: Sequence[Transfer]) -> Sequence[Work]:
    """One NCCL group call, as in `batch_isend_irecv`, which takes only a group that PyTorch has registered.
    The transfers follow what the current stream has queued, on a stream of their own. Waiting for them only
    queues an event."""
    device = transfers[0].data.device
    group._start_coalescing(device)
    try:
        for sending, peer, data in transfers:
            (group.send if sending else group.recv)([data], peer, 0)
    finally:  # a group call that stays open would swallow this thread's calls on other communicators
        work = group._end_coalescing(device)
    return [work]


class StoreGather:
    """An all-gather through the store, for hosts whose only other link is between their GPUs."""

    def __init__(self, store: Any, rank: int, members: Sequence[int]) -> None:
        self._store, self._rank, self._members = store, rank, members
        self._number = 0

    def __call__(self, values: Sequence[int], timeout: timedelta) -> list[list[int]]:
        store, (lines, count, done) = self._store, self._keys(self._number)
        store.append(lines, json.dumps([self._rank, list(values)]) + "\n")
        if store.add(count, 1) == len(self._members):
            store.set(done, "")
        failure = RuntimeError("the wait was ended")
        try:
            store.wait([done], timeout)
        except dist.DistStoreError as error:
            failure = error
        found = dict(map(json.loads, store.get(lines).splitlines()))
        if missing := [member for rank, member in enumerate(self._members) if rank not in found]:
            raise _lost(missing, failure)
        if self._rank == 0:  # every rank has come here, so none still reads the last one's keys
            for key in self._keys(self._number - 1):
                store.delete_key(key)
        self._number += 1
        return [found[rank] for rank in range(len(found))]

    def interrupt(self, store: Store) -> None:
        """From another thread, with that thread's client of the same store."""
        with contextlib.suppress(RuntimeError):
            store.set(self._keys(self._number)[2], "")

    @staticmethod
    def _keys(number: int) -> list[str]:
        return [f"gather/{number}/{name}" for name in ("lines", "count", "done")]
