"""Forms micro-batches of equal work from the documents' lengths."""

import functools
import heapq
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.utils.data import Sampler

from ringspan._native import integer, integers
from ringspan._parallelism.replicas import NAME_REPLICAS, Replicas

# A layer's matrix products take about 72 hidden^2 flops for a token, and its attention 14 hidden for a pair.
_PAIRS_FOR_A_TOKEN_AND_CHANNEL = 5


def document_work(hidden: int, windows: Sequence[int | None], length: int) -> int:
    """In pairs, over layers with these sliding windows."""
    seen = [min(window or length, length) for window in windows]
    pairs = sum(keys * length - keys * (keys - 1) // 2 for keys in seen)
    return pairs + len(windows) * length * hidden * _PAIRS_FOR_A_TOKEN_AND_CHANNEL


class BalancedBatchSampler(Sampler[list[int]]):
    """See `Parallelized.batch_sampler`. It looks for the replicas only when it is first used, since DDP or
    FSDP may wrap the model after it is made."""

    def __init__(
        self,
        lengths: Sequence[int],
        work: Callable[[int], int],
        find_replicas: Callable[[], Replicas],
        batch_size: int,
        accumulation_steps: int,
        max_tokens: int | None,
        shuffle: bool,
        seed: int,
    ) -> None:
        self.lengths = integers("lengths", lengths)
        counts = {"batch_size": batch_size, "accumulation_steps": accumulation_steps}
        for name, count in (counts if max_tokens is None else {**counts, "max_tokens": max_tokens}).items():
            if integer(name, count) < 1:
                raise ValueError(f"{name} is {count}, but must be at least 1")
        for index, length in enumerate(self.lengths):
            if length < 0:
                raise ValueError(f"document {index} has length {length}")
            if max_tokens is not None and length > max_tokens:
                raise ValueError(f"document {index} has {length} tokens, over max_tokens of {max_tokens}")
        self.batch_size, self.accumulation_steps, self.max_tokens = batch_size, accumulation_steps, max_tokens
        self.shuffle, self.seed, self.epoch = shuffle, integer("seed", seed), 0
        self._work, self._find_replicas = functools.cache(work), functools.cache(find_replicas)

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch for a new order, as with `DistributedSampler`."""
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self._step_starts()) * self.accumulation_steps

    def __iter__(self) -> Iterator[list[int]]:
        replicas, starts, order = self._find_replicas(), self._step_starts(), list(range(len(self.lengths)))
        if replicas.index is None:
            raise ValueError(f"cp.batch_sampler cannot number groups that form no mesh; {NAME_REPLICAS}")
        if self.shuffle:
            generator = torch.Generator().manual_seed(self.seed + self.epoch)
            order = torch.randperm(len(order), generator=generator, device="cpu").tolist()
        # Replicas wait for each other in every micro-batch, so rows of like work run together.
        rows = (
            row
            for start, end in zip(starts, [*starts[1:], len(order)], strict=True)
            for row in self._deal(order[start:end], replicas.degree * self.accumulation_steps)[
                replicas.index :: replicas.degree
            ]
        )
        return rows if self.max_tokens is None else iter(list(rows))  # a step that does not fit fails now

    def _step_starts(self) -> range:
        """Documents at the end that are too few to give every micro-batch one join the step before."""
        rows = self._find_replicas().degree * self.accumulation_steps
        if len(self.lengths) < rows:
            raise ValueError(f"{len(self.lengths)} documents are too few for a step of {rows} micro-batches")
        return range(0, len(self.lengths) - rows + 1, rows * self.batch_size)

    def _deal(self, documents: list[int], count: int) -> list[list[int]]:
        """From the longest down, each to the row with the least work that has room. The heaviest row comes
        first."""
        rows: list[list[int]] = [[] for _ in range(count)]
        loads = [(0, 0, 0, row) for row in range(count)]  # a heap of work, documents, tokens and row
        for document in sorted(documents, key=lambda index: -self.lengths[index]):
            length, full = self.lengths[document], []
            while loads and self.max_tokens is not None and loads[0][2] + length > self.max_tokens:
                full.append(heapq.heappop(loads))
            if not loads:
                total = sum(self.lengths[index] for index in documents)
                raise ValueError(
                    f"a step's {total} tokens cannot be dealt evenly into {count} "
                    f"micro-batches of {self.max_tokens}; use more accumulation_steps of a lower batch_size"
                )
            work, held, tokens, row = loads[0]
            rows[row].append(document)
            heapq.heapreplace(loads, (work + self._work(length), held + 1, tokens + length, row))
            for load in full:
                heapq.heappush(loads, load)
        return [rows[row] for *_, row in sorted(loads, reverse=True)]
