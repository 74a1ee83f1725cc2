"""Which rows predict which ids."""

from typing import NamedTuple

import torch
from torch import Tensor

NO_TARGET = -100


def check_targets(targets: Tensor, vocabulary: int) -> None:
    if targets.is_floating_point() or targets.is_complex() or targets.dtype == torch.bool:
        raise TypeError(f"targets must be token ids, not {targets.dtype}")
    ids = targets.long()
    wrong = ids[(ids != NO_TARGET) & ((ids < 0) | (ids >= vocabulary))]
    if len(wrong):
        raise ValueError(
            f"target {int(wrong[0])} is outside the vocabulary ({vocabulary}); only -100 is skipped"
        )


class Predictions(NamedTuple):
    """The rows that have a target, with those targets."""

    inputs: Tensor  # the states, or without a weight the logits
    weight: Tensor | None
    temperature: float
    softcap: float  # 0 for none
    vocabulary: int
    chosen: Tensor  # the indices of these among all targets given
    rows: Tensor
    targets: Tensor

    @staticmethod
    def of(
        inputs: Tensor,
        weight: Tensor | None,
        targets: Tensor,
        rows: Tensor | None,
        temperature: float,
        softcap: float,
    ) -> "Predictions":
        vocabulary = inputs.size(1) if weight is None else weight.size(0)
        check_targets(targets, vocabulary)
        chosen = (targets.long() != NO_TARGET).nonzero().flatten()
        rows = chosen if rows is None else rows[chosen]
        return Predictions(
            inputs, weight, temperature, softcap, vocabulary, chosen, rows, targets[chosen].long()
        )
