"""Packs prompts and responses into one sequence, and turns rewards into advantages. Nothing here knows of
ranks."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan._loss.terms import Response
from ringspan._native import integers
from ringspan._planning.mask import Integers, Mask


class Rollouts(NamedTuple):
    input_ids: Tensor
    mask: Mask
    responses: list[Response]  # in the order given


def pack_rollouts(
    prompts: Sequence[Integers], responses: Sequence[Integers], share_prompts: bool = True, **settings: Any
) -> Rollouts:
    """Packs each prompt with its response, as token ids. `settings` are those of `Mask`.

    Args:
        share_prompts: equal prompts are held once. Exact mode needs False.
    """
    ids, lengths, parents, placed = lay_out_rollouts(prompts, responses, share_prompts)
    return Rollouts(ids, Mask(lengths, parents=parents, **settings), placed)


def lay_out_rollouts(
    prompts: Sequence[Integers], responses: Sequence[Integers], share_prompts: bool
) -> tuple[Tensor, list[int], list[int], list[Response]]:
    """Returns the ids, the documents' lengths and parents, and the responses."""
    if len(prompts) != len(responses):
        raise ValueError(
            f"{len(prompts)} prompts for {len(responses)} responses; give each response its prompt"
        )
    ids: list[int] = []
    lengths: list[int] = []
    parents: list[int] = []
    placed = []
    held: dict[tuple[int, ...], tuple[int, int]] = {}  # a prompt's document, and its last token
    for i, pair in enumerate(zip(prompts, responses, strict=True)):
        prompt, response = tuple(integers(f"prompts[{i}]", pair[0])), integers(f"responses[{i}]", pair[1])
        if not prompt:
            raise ValueError(f"prompts[{i}] is empty, so no token predicts its response's first")
        if not share_prompts or prompt not in held:
            ids += prompt
            held[prompt] = len(lengths), len(ids) - 1
            lengths.append(len(prompt))
            parents.append(-1)
        placed.append(Response(len(ids), len(response), held[prompt][1]))
        ids += response
        if share_prompts:
            lengths.append(len(response))
            parents.append(held[prompt][0])
        else:
            lengths[-1] += len(response)
    return torch.tensor(ids, dtype=torch.int64), lengths, parents, placed


def group_advantages(rewards: Tensor | Sequence[float], groups: Tensor | Iterable[Hashable]) -> Tensor:
    """(reward - its group's mean) / (its standard deviation with n - 1, + 1e-6), and 0 in a group of one.

    Args:
        groups: a name for each reward's group.
    """
    values = torch.as_tensor(rewards, dtype=torch.float64)
    names = groups.tolist() if isinstance(groups, Tensor) else list(groups)
    if values.shape != (len(names),):
        raise ValueError(f"rewards is {tuple(values.shape)}, but groups has {len(names)} names")
    if not values.isfinite().all():
        raise ValueError(f"rewards[{int((~values.isfinite()).nonzero()[0])}] is not finite")
    members: dict[Hashable, list[int]] = {}
    for i, name in enumerate(names):
        members.setdefault(name.item() if isinstance(name, Tensor) else name, []).append(i)
    advantages = torch.zeros_like(values)
    for group in (group for group in members.values() if len(group) > 1):
        above = values[group] - values[group[0]]  # so that equal rewards give exactly 0
        advantages[group] = (above - above.mean()) / (above.std() + 1e-6)
    return advantages.float()
