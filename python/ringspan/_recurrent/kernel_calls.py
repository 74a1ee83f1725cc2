"""Arranges a rank's sections for a kernel that starts each from a state of its own.

The kernels of flash-linear-attention and mamba-ssm take sections packed in one row. Any other kernel gets
batches of sections of about equal length, padded at their ends.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan._device import to_device
from ringspan._planning.layout import indices_of
from ringspan._recurrent.steps import Section, Steps, once

Kernel = Callable[..., Any]

_takes_packed: dict[tuple[Kernel, str], bool] = {}


def takes_packed(kernel: Kernel, like: Tensor, run: Callable[[Tensor, "KernelCall"], Tensor]) -> bool:
    """Whether the kernel keeps packed sections apart. A signature does not tell, since transformers'
    functions take any argument, and pass it on, drop it or refuse it.

    `run` calls it on values that are like `like`, with a state that lasts. The trial has the real size,
    because kernels are tuned on their first call.
    """
    key = kernel, like.device.type
    if key not in _takes_packed:
        with once(like.device):
            half = max(len(like) // 2, 1)
            values = like.new_ones(1, 2 * half, *like.shape[1:])
            values[:, half:] = 0
            try:
                out = run(values, _packed([Section(0, half, None, None)] * 2, like.device))
                _takes_packed[key] = not out[:, half:].any()
            except (TypeError, ValueError):
                _takes_packed[key] = False
    return _takes_packed[key]


class KernelCall(NamedTuple):
    sections: list[Section]
    spaces: list[int]  # the rows that each takes, with its padding
    # If they are packed: their bounds, on the host and on the device, and each token's section.
    cu_seqlens_cpu: Tensor | None = None
    cu_seqlens: Tensor | None = None
    seq_idx: Tensor | None = None
    is_real: Tensor | None = None  # [sections, tokens], if there is padding

    @property
    def batch(self) -> int:
        return len(self.sections) if self.cu_seqlens is None else 1


def _packed(sections: list[Section], device: torch.device) -> KernelCall:
    lengths = [section.tokens for section in sections]
    if len(lengths) == 1:
        return KernelCall(sections, lengths)
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], device="cpu")
    numbers = torch.repeat_interleave(bounds.diff()).int()[None]
    return KernelCall(sections, lengths, bounds, to_device(bounds, device), to_device(numbers, device))


def _padded(sections: list[Section], device: torch.device) -> KernelCall:
    lengths = [section.tokens for section in sections]
    is_real = torch.arange(max(lengths), device="cpu") < torch.tensor(lengths, device="cpu")[:, None]
    has_padding = min(lengths) < max(lengths)
    return KernelCall(
        sections, [max(lengths)] * len(lengths), is_real=to_device(is_real, device) if has_padding else None
    )


class KernelCalls:
    def __init__(self, steps: Steps, is_packed: bool, chunk: int, resuming_apart: bool) -> None:
        """A kernel pads each section to whole chunks anyway, so a padded call has those with equally many."""
        groups: dict[tuple[bool, int], list[Section]] = {}
        for section in steps.sections:
            key = (
                resuming_apart and section.start is not None,
                0 if is_packed else -(-section.tokens // chunk),
            )
            groups.setdefault(key, []).append(section)
        self.calls = [(_packed if is_packed else _padded)(each, steps.device) for each in groups.values()]
        self._sizes = [sum(call.spaces) for call in self.calls]
        placed = [each for call in self.calls for each in zip(call.sections, call.spaces, strict=True)]
        self._rows = self._places = None
        if placed != [(section, section.tokens) for section in steps.sections]:
            firsts = itertools.accumulate((space for _, space in placed), initial=0)
            by_row = sorted(
                (x.row, first, first + x.tokens) for (x, _), first in zip(placed, firsts, strict=False)
            )
            places = indices_of([run for _, *run in by_row])
            rows = torch.zeros(sum(self._sizes), dtype=torch.int64, device="cpu")  # padding repeats row 0
            rows[places] = torch.arange(len(places), device="cpu")
            self._rows, self._places = steps.on_device(rows), steps.on_device(places)

    def inputs(self, *tensors: Tensor) -> Iterator[tuple[KernelCall, list[Tensor]]]:
        """From tensors of [rows, ...], each call with its own of [batch, tokens, ...]."""
        ordered = (x if self._rows is None else x.index_select(0, self._rows) for x in tensors)
        parts = (x.split_with_sizes(self._sizes) if len(self.calls) > 1 else [x] for x in ordered)
        for call, own in zip(self.calls, zip(*parts, strict=True), strict=True):
            yield call, [x.unflatten(0, (call.batch, -1)) for x in own]

    def output(self, parts: Sequence[Tensor]) -> Tensor:
        """The way back, from the calls' rows in their order."""
        joined = torch.cat(list(parts)) if len(parts) > 1 else parts[0]
        return joined if self._places is None else joined.index_select(0, self._places)
