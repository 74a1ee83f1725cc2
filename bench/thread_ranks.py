"""Ranks as threads of one process, with copies between them. NCCL refuses two ranks on one GPU, and this
lets one GPU run every strategy. All threads use one stream, so the GPU works in the host's order."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor

from ringspan._backends.flex import FlexCall
from ringspan._distributed.communicator import Communicator, Transfer, Work

Result = TypeVar("Result")
Channels = list[list["queue.SimpleQueue[Any]"]]
PATIENCE = 240  # seconds


class ThreadCommunicator(Communicator):
    """A batch of transfers ends before the next starts, as under NCCL: what would hang there hangs here."""

    def __init__(self, rank: int, sent: Channels, taken: Channels, on_gpus: bool) -> None:
        self.rank, self.degree, self.members = rank, len(sent), tuple(range(len(sent)))
        self.sent, self.taken, self.on_gpus = sent, taken, on_gpus

    def _take(self, channels: Channels, peer: int) -> Any:
        item = channels[peer][self.rank].get(timeout=PATIENCE)
        if isinstance(item, BaseException):
            raise ConnectionError(f"rank {peer} failed: {item!r}")
        return item

    def start(self, transfers: Sequence[Transfer], tag: int) -> Sequence[Work]:
        for _, peer, data in (each for each in transfers if each.sending):
            self.sent[self.rank][peer].put(data)
        for _, peer, data in (each for each in transfers if not each.sending):
            data.copy_(self._take(self.sent, peer))
            self.taken[self.rank][peer].put(None)
        for _, peer, _ in (each for each in transfers if each.sending):
            self._take(self.taken, peer)
        return []

    def _exchange(self, item: Any) -> list[Any]:
        for channel in self.sent[self.rank]:
            channel.put(item)
        return [self._take(self.sent, peer) for peer in range(self.degree)]

    def all_gather(self, data: Tensor) -> Tensor:
        return torch.stack(self._exchange(data))

    def all_gather_ints(self, words: Sequence[int]) -> list[list[int]]:
        return self._exchange(list(words))


_flex_lock = threading.RLock()


def _in_turn(method: Callable[..., Any]) -> Callable[..., Any]:
    """A call of flex may compile, and meanwhile PyTorch refuses to run compiled code on other threads."""

    def call(*arguments: Any) -> Any:
        with _flex_lock:
            return method(*arguments)

    return call


def on_threads(degree: int, work: Callable[[Any], Result], on_gpus: bool = False) -> list[Result]:
    """Calls `work(group)` on each rank."""
    sent: Channels = [[queue.SimpleQueue() for _ in range(degree)] for _ in range(degree)]
    taken: Channels = [[queue.SimpleQueue() for _ in range(degree)] for _ in range(degree)]

    def run(rank: int) -> Result:
        try:
            # Or else one thread would run every rank's backward, one after the other.
            with torch.autograd.set_multithreading_enabled(False):
                return work(ThreadCommunicator(rank, sent, taken, on_gpus))
        except BaseException as error:
            for channel in (*sent[rank], *taken[rank]):
                channel.put(error)
            raise

    with (
        mock.patch.multiple(
            FlexCall, forward=_in_turn(FlexCall.forward), backward=_in_turn(FlexCall.backward)
        ),
        ThreadPoolExecutor(degree) as threads,
    ):
        futures = [threads.submit(run, rank) for rank in range(degree)]
    futures_by_cause = sorted(futures, key=lambda future: isinstance(future.exception(), ConnectionError))
    for future in futures_by_cause:
        future.result()
    return [future.result() for future in futures]
