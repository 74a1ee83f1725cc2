"""Which rows predict which ids."""

from typing import NamedTuple

import torch
from torch import Tensor

from ringspan import _device

NO_TARGET = -100


def check_targets(targets: Tensor, vocabulary: int) -> None:
    """Targets on a GPU are checked there, by an assertion, as in PyTorch's cross-entropy."""
    if targets.is_floating_point() or targets.is_complex() or targets.dtype == torch.bool:
        raise TypeError(f"targets must be token ids, not {targets.dtype}")
    ids = targets.long()
    is_wrong = (ids != NO_TARGET) & ((ids < 0) | (ids >= vocabulary))
    problem = f"is outside the vocabulary ({vocabulary}); only -100 is skipped"
    if not _device.may_read(ids):
        torch._assert_async(~is_wrong.any(), f"a target {problem}")
    elif is_wrong.any().tolist():
        raise ValueError(f"target {int(ids[is_wrong][0])} {problem}")


class Details(NamedTuple):
    """More of each target's distribution, from the logits after the temperature. Only the first has a
    gradient."""

    mean_logprob: Tensor
    mean_logit: Tensor
    is_top: Tensor  # 1 if no id is likelier than the target
    log_sum_of_squares: Tensor  # of the probabilities


class Predictions(NamedTuple):
    """The rows to compute, with their targets, on the device of the inputs.

    If the host can read the targets, those are the rows that have one. Otherwise they are all rows, and
    `is_skipped` marks those that count for nothing.
    """

    inputs: Tensor  # the states, or without a weight the logits
    weight: Tensor | None
    temperature: float
    softcap: float  # 0 for none
    vocabulary: int
    rows: Tensor
    targets: Tensor
    chosen: Tensor | None  # the indices of these among all targets given, unless they are all
    is_skipped: Tensor | None

    @staticmethod
    def of(
        inputs: Tensor,
        weight: Tensor | None,
        targets: Tensor,
        rows: Tensor | None,
        temperature: float,
        softcap: float,
    ) -> "Predictions":
        vocabulary, device = inputs.size(1) if weight is None else weight.size(0), inputs.device
        check_targets(targets, vocabulary)
        targets, chosen, is_skipped = targets.long(), None, None
        rows = torch.arange(len(targets), device=device) if rows is None else _device.to_device(rows, device)
        if not _device.may_read(targets):
            targets, is_skipped = targets.clamp(0, vocabulary - 1), targets == NO_TARGET
        elif len(kept := (targets != NO_TARGET).nonzero().flatten()) < len(targets):
            chosen = _device.to_device(kept, device)
            rows, targets = rows[chosen], targets[kept]
        rows, targets = rows.contiguous(), _device.to_device(targets.contiguous(), device)
        return Predictions(
            inputs, weight, temperature, softcap, vocabulary, rows, targets, chosen, is_skipped
        )

    def take(self, values: Tensor) -> Tensor:
        """From a value for each target given to one for each of these rows."""
        if self.is_skipped is not None:
            return values.masked_fill(self.is_skipped, 0)
        return values.contiguous() if self.chosen is None else values[self.chosen]

    def put(self, zeros: Tensor, values: Tensor) -> None:
        """The other way."""
        if self.chosen is None:
            zeros.copy_(self.take(values))
        else:
            zeros.index_copy_(0, self.chosen, values)
