"""The balance loss of a mixture of experts, as transformers has it from the Switch Transformer.

Over all layers and tokens, it is the number of experts times the sum, over the experts, of the share of the
tokens that chose one times its mean probability. The first has no gradient. So once that is summed over the
ranks, the loss is a sum over tokens like any other.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan._handles import held_by
from ringspan._transformers.anatomy import text_config


class BalanceLoss(NamedTuple):
    share: Tensor
    whole: Tensor  # with the gradient of the share


def setting(model: Any, name: str) -> Any:
    """Most families copy these from the config when they are made."""
    return getattr(model, name) if hasattr(model, name) else getattr(text_config(model), name)


def balance_loss(
    logits: Sequence[Tensor], top_k: int, ranks: Tensor, repeats: Tensor | None = None
) -> BalanceLoss:
    """Collective. Each layer's `logits` are [tokens, experts]. `ranks` is a handle of those that sum, and
    `repeats` says how often each token counts."""
    tokens, experts = logits[0].shape
    repeats = (logits[0].new_ones(tokens, dtype=torch.int64) if repeats is None else repeats)[:, None]
    choices, probabilities = (logits[0].new_zeros(experts, dtype=torch.float64) for _ in range(2))
    for layer in logits:
        weights = layer.softmax(-1)
        chosen = weights.topk(top_k).indices.flatten()
        choices = choices + chosen.new_zeros(experts).scatter_add(
            0, chosen, repeats.expand(-1, top_k).flatten()
        )
        probabilities = probabilities + (weights.float() * repeats).sum(0)
    all_choices, all_probabilities = _sum_over(torch.stack([choices, probabilities.detach()]), ranks)
    factors = experts * all_choices / (all_choices.sum() / top_k).clamp(min=1).square()
    share = (factors * probabilities).sum().float()
    return BalanceLoss(share, (factors * all_probabilities).sum().float() + (share - share.detach()))


@torch.library.custom_op("ringspan::sum_over", mutates_args=())
def _sum_over(x: Tensor, ranks: Tensor) -> Tensor:
    total: Tensor = held_by(ranks).all_reduce(x.clone())
    return total


_sum_over.register_fake(lambda x, ranks: torch.empty_like(x))
