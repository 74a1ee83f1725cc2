"""Finds the documents of a packed batch that have the same prompt, and keeps that prompt once."""

import dataclasses
import itertools
from collections import defaultdict

import torch

from ringspan._batches.packed import PackedBatch
from ringspan._loss.predictions import NO_TARGET
from ringspan._loss.terms import Response


def with_shared_prompts(packed: PackedBatch) -> PackedBatch:
    """A document's prompt is all before its first target. A batch with images or shifted labels stays as it
    is. Otherwise the documents come in another order, which `places` shows."""
    if packed.targets is None or len(packed.targets) == len(packed.places) or _has_images(packed):
        return packed
    ids, targets = packed.tokens.cpu(), torch.split(packed.targets, [n - 1 for n in packed.lengths])
    starts = list(itertools.accumulate(packed.lengths, initial=0))
    by_prompt = defaultdict[tuple[int, bytes], list[int]](list)
    for document, (start, own) in enumerate(zip(starts, targets, strict=False)):
        length = 1 + int(((own != NO_TARGET).cumsum(0) == 0).sum())
        prompt = torch.stack([x[start : start + length].long() for x in (ids, packed.positions)])
        by_prompt[length, prompt.numpy().tobytes()].append(document)
    if len(by_prompt) == len(targets):
        return packed
    runs: list[tuple[int, int]] = []  # of the new documents, in the old batch
    parents, responses, kept_targets, end = [], [], [], 0
    for (length, _), documents in by_prompt.items():
        parent, after, end = len(runs), end + length - 1, end + length
        runs.append((starts[documents[0]], starts[documents[0]] + length))
        parents += [-1] + [parent] * len(documents)
        for document in documents:
            runs.append((starts[document] + length, starts[document + 1]))
            kept_targets.append(targets[document][length - 1 :])
            responses.append(Response(end, len(kept_targets[-1]), after))
            end += responses[-1].length
    kept, all_targets = torch.cat([torch.arange(*run, device="cpu") for run in runs]), torch.cat(kept_targets)
    return dataclasses.replace(
        packed,
        tokens=ids[kept],
        places=packed.places[kept],
        positions=packed.positions[kept],
        lengths=[stop - start for start, stop in runs],
        parents=parents,
        responses=responses,
        targets=all_targets,
        loss_mask=all_targets != NO_TARGET,
        media={},
    )


def _has_images(packed: PackedBatch) -> bool:
    return packed.axes is not None or any(name.startswith("pixel_values") for name in packed.media)
