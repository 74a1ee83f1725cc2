"""Puts the responses to one prompt into one micro-batch, so that they can share it.

TRL deals an optimizer step's responses out by their length. For most of its losses, any other deal gives the
same gradient. Its metrics are means over its own micro-batches, so those are put together again to log them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

MicroBatch = dict[str, Any]

_LOSSES_OF_EACH_RESPONSE = {"grpo", "dapo", "dr_grpo", "cispo", "sapo", "vespo", "luspo"}


def may_regroup(trainer: Any) -> bool:
    """Whether nothing in the loss depends on which responses share a micro-batch."""
    args = trainer.args
    has_entropy_term = args.top_entropy_quantile < 1 or args.entropy_coef or args.use_adaptive_entropy
    return (
        args.loss_type in _LOSSES_OF_EACH_RESPONSE and not has_entropy_term and not trainer.aux_loss_enabled
    )


class Regrouping:
    def __init__(self, originals: Sequence[MicroBatch]) -> None:
        self._originals, self._scores = originals, list[Tensor]()
        whole = {name: _joined([batch[name] for batch in originals]) for name in originals[0]}
        self._order = whole["prompt_ids"].unique(dim=0, return_inverse=True)[1].argsort(stable=True)
        self.remaining = [
            {name: _picked(values, rows) for name, values in whole.items()}
            for rows in self._order.chunk(len(originals))
        ]

    def record(self, logprobs: Tensor, entropy: Tensor) -> None:
        """Takes those of each new micro-batch in turn."""
        self._scores.append(torch.stack([logprobs, entropy], -1).detach())

    def originals(self) -> Iterator[tuple[MicroBatch, Tensor, Tensor]]:
        """Gives TRL's micro-batches with their log-probs and entropy."""
        scores = torch.cat(self._scores)[self._order.argsort()].chunk(len(self._originals))
        for batch, own in zip(self._originals, scores, strict=True):
            logprobs, entropy = own[:, : batch["completion_ids"].size(1)].unbind(-1)
            yield batch, logprobs, entropy


def _joined(parts: list[Any]) -> Any:
    """TRL has cut each micro-batch's padding off at the right."""
    if not isinstance(parts[0], Tensor):
        return [row for part in parts for row in part]
    if parts[0].dim() < 2:
        return torch.cat(parts) if parts[0].dim() else parts[0]
    width = max(part.size(1) for part in parts)
    return torch.cat([F.pad(part, (0, width - part.size(1))) for part in parts])


def _picked(values: Any, rows: Tensor) -> Any:
    if not isinstance(values, Tensor):
        return [values[row] for row in rows.tolist()]
    return values[rows] if values.dim() else values
