"""Iterates over a loader, and works on each batch on another thread while the caller has the one before."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar, cast

import torch

Given = TypeVar("Given", bound=Mapping[str, Any])


class Prefetcher(Generic[Given]):
    """It can be iterated as often as the loader. `work` takes a batch, and whether gradients are enabled. Its
    errors are dropped, since `shard` finds a bad batch again and raises on all ranks."""

    def __init__(self, loader: Iterable[Given], work: Callable[[dict[str, Any], bool], None]) -> None:
        self._loader, self._work = loader, work

    def __len__(self) -> int:
        return len(cast(Sized, self._loader))

    def __iter__(self) -> Iterator[Given]:
        waiting: list[tuple[Given, Future[None]]] = []
        with ThreadPoolExecutor(1, "ringspan-planner") as thread:
            try:
                for batch in self._loader:
                    waiting.append((batch, thread.submit(self._work, dict(batch), torch.is_grad_enabled())))
                    if len(waiting) > 1:
                        yield _once_done(*waiting.pop(0))
            except Exception:
                yield from (_once_done(*each) for each in waiting)  # the loader has failed after this one
                raise
            yield from (_once_done(*each) for each in waiting)


def _once_done(batch: Given, work: Future[None]) -> Given:
    work.exception()
    return batch
