"""A trainer's loss as a value for each term, under label smoothing or a `compute_loss_func`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput

from ringspan._loss.predictions import NO_TARGET, Details
from ringspan._transformers.sharder import Batch

LossFunction = Callable[..., Tensor]


class TokenLosses:
    """The loss is the sum of its values over all ranks, divided by the count of targets."""

    def __init__(self, smoothing: float, function: LossFunction | None, count: Any) -> None:
        """`count` is the function's `num_items_in_batch`, which may be None."""
        self.smoothing, self.function, self.count = smoothing, function, count

    def ask(self, batch: Batch, vocabulary: int) -> None:
        """Has the model compute what `of` needs for this batch."""
        assert batch.terms is not None
        shard, targets = batch.shard, batch.terms._targets
        if self.function is None:
            shard.extras = shard.extras._replace(details=True)
            return
        is_mean = _takes_a_mean(
            self.function, self.count is not None, vocabulary, batch["position_ids"].device
        )
        score = functools.partial(self._score, self.count or targets, targets if is_mean else None)
        shard.extras = shard.extras._replace(score=score)

    def of(self, output: Any) -> Tensor:
        if self.function is not None:
            scores: Tensor = output.extras[-1]
            return scores
        return -torch.lerp(output.logprobs, Details(*output.extras).mean_logprob, self.smoothing)

    def _score(self, count: Any, mean_over: int | None, logits: Tensor, targets: Tensor) -> Tensor:
        if len(targets) == 0:
            return logits.sum(1)
        assert self.function is not None
        loss: Tensor = self.function(*_as_one_row(logits, targets), num_items_in_batch=self.count)
        return torch.mul(loss, count / (mean_over or len(targets))).to(logits.dtype).expand(len(targets))


def _as_one_row(logits: Tensor, targets: Tensor) -> tuple[CausalLMOutput, Tensor]:
    """The function shifts its labels, so these start and end with a token that does not count."""
    row = torch.cat([logits, logits[:1].detach()])
    return CausalLMOutput(logits=row[None]), torch.cat([targets.new_full((1,), NO_TARGET), targets])[None]


@functools.lru_cache(16)
def _takes_a_mean(function: LossFunction, has_count: bool, vocabulary: int, device: torch.device) -> bool:
    """Tries the function on random logits. Its result for a padded batch must be the sum, or else the mean,
    of what it gives for the targets in any other order and grouping."""
    generator, count = (
        torch.Generator().manual_seed(0),
        torch.tensor(50.0, device=device) if has_count else None,
    )
    logits = (3 * torch.randn(2, 9, vocabulary, generator=generator, device="cpu")).to(device)
    labels = torch.randint(vocabulary, (2, 9), generator=generator, device="cpu").to(device)
    labels[0, :3] = labels[1, 5:] = NO_TARGET
    kept = labels[:, 1:] != NO_TARGET
    rows, targets = logits[:, :-1][kept].flip(0), labels[:, 1:][kept].flip(0)
    refusal = (
        "compute_loss_func gets a chunk of targets at a time, so it must shift its labels, read only the "
        "output's logits, and be a sum or a mean over the targets that treats each alone"
    )
    try:
        whole = function(CausalLMOutput(logits=logits), labels, num_items_in_batch=count)
        first, rest = (
            function(*_as_one_row(rows[part], targets[part]), num_items_in_batch=count)
            for part in (slice(3), slice(3, None))
        )
    except Exception as error:
        raise NotImplementedError(f"{refusal}: {error!r}") from error
    if torch.isclose(whole, first + rest, rtol=1e-4):
        return False
    if torch.isclose(whole, (3 * first + (len(rows) - 3) * rest) / len(rows), rtol=1e-4):
        return True
    raise NotImplementedError(refusal)
