"""From what collators give, or from rollouts, to one stream of documents without padding."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ringspan._head.predictions import NO_TARGET
from ringspan._library import integers
from ringspan.mask import Integers, Mask
from ringspan.rollouts import lay_out_rollouts
from ringspan.terms import ByResponse, Response

_DERIVED = ("max_length_q", "max_length_k")
FIELDS = (
    *("input_ids", "inputs_embeds", "attention_mask", "labels", "shift_labels", "position_ids"),
    *("lengths", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", *_DERIVED),
)


@dataclass
class Stream:
    """Tensors have an entry for each token and lie on the CPU, but for `tokens`."""

    tokens: Tensor  # ids or embeddings
    shape: tuple[int, ...]  # of the batch: [rows, columns]
    places: Tensor  # in the flattened batch
    lengths: list[int]
    positions: Tensor
    last_position: int  # of padding too, as the unsplit model would see it
    # With labels: a response for each document, and their ids one after the other.
    responses: list[Response] | None = None
    targets: Tensor | None = None
    loss_mask: ByResponse | None = None
    parents: list[int] | None = None  # where documents share a prompt

    @property
    def target_count(self) -> int:
        return 0 if self.targets is None else int((self.targets != NO_TARGET).sum())


def digest(*tensors: Tensor | None) -> str:
    state = hashlib.blake2b(digest_size=7)
    for tensor in tensors:
        state.update(
            b"none" if tensor is None else tensor.to("cpu", torch.int64).contiguous().numpy().tobytes()
        )
    return state.hexdigest()


def read_rollouts(
    prompts: Sequence[Integers],
    responses: Sequence[Integers],
    loss_masks: ByResponse | None,
    share_prompts: bool,
) -> Stream:
    ids, lengths, parents, placed = lay_out_rollouts(prompts, responses, share_prompts)
    if not placed:
        raise ValueError("there are no rollouts")
    positions, places = (
        Mask(lengths, parents=parents)._rows[0].positions,
        torch.arange(len(ids), device="cpu"),
    )
    targets = torch.cat([ids[start : start + length] for start, length, _ in placed])
    return Stream(
        ids,
        (1, len(ids)),
        places,
        lengths,
        positions,
        int(positions.max()),
        placed,
        targets,
        loss_masks,
        parents,
    )


def read_batch(given: dict[str, Any]) -> Stream:
    batch = {name: value for name, value in given.items() if value is not None}
    if unknown := sorted(set(batch) - set(FIELDS)):
        raise TypeError(
            f"a batch with {', '.join(unknown)} cannot be split; its fields may be {', '.join(FIELDS)}"
        )
    if ("input_ids" in batch) == ("inputs_embeds" in batch):
        raise TypeError("a batch has either input_ids or inputs_embeds")
    name, dims = ("input_ids", 2) if "input_ids" in batch else ("inputs_embeds", 3)
    tokens = torch.as_tensor(batch[name])
    tokens = tokens[None] if tokens.dim() == dims - 1 else tokens
    if tokens.dim() != dims or tokens.is_floating_point() != (dims == 3) or 0 in tokens.shape:
        raise ValueError(f"{name} is {tuple(tokens.shape)} of {tokens.dtype}, not a batch of rows of tokens")
    shape = tuple(tokens.shape[:2])
    real = _real_tokens(_field(batch, "attention_mask", shape), shape)
    positions = _field(batch, "position_ids", shape, shared=True)
    starts = _starts(batch, real, positions)
    bounds = [*starts.nonzero().flatten().tolist(), len(starts)]
    if (
        positions is None
    ):  # from each row's first column, as in transformers, and again in each later document
        columns = torch.arange(shape[1], device="cpu").expand(shape)
        again = torch.zeros_like(real).masked_scatter(real, starts) & (real.cumsum(1) > 1)
        positions = columns - (columns * again).cummax(1).values
    places = real.flatten().nonzero().flatten()
    stream = Stream(
        tokens.flatten(0, 1)[places.to(tokens.device)],
        shape,
        places,
        [end - start for start, end in itertools.pairwise(bounds)],
        positions[real],
        int(positions.max()),
    )
    _add_targets(stream, batch, real, starts)
    return stream


def _field(batch: dict[str, Any], name: str, shape: tuple[int, ...], shared: bool = False) -> Tensor | None:
    if name not in batch:
        return None
    values = torch.as_tensor(batch[name], device="cpu")
    values = values[None] if values.dim() == 1 else values
    if values.shape != shape and not (shared and values.shape == (1, shape[1])):
        raise ValueError(f"{name} is {tuple(values.shape)}, but the batch is {shape}")
    if values.is_floating_point() and name != "attention_mask":
        raise TypeError(f"{name} must be whole numbers, not {values.dtype}")
    return values.expand(shape) if values.is_floating_point() else values.long().expand(shape)


def _real_tokens(mask: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device="cpu")
    if not ((mask == 0) | (mask == 1)).all():
        raise ValueError("attention_mask must hold only 0 and 1; give packed documents as lengths")
    real = mask == 1
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    if (runs > 1).any():
        raise ValueError(f"attention_mask has padding between the tokens of row {int(runs.argmax())}")
    return real


def _starts(batch: dict[str, Any], real: Tensor, positions: Tensor | None) -> Tensor:
    """Which tokens of the stream start a document. All fields that tell of it must agree."""
    row_starts = (real & (real.cumsum(1) == 1))[real]

    def where(changes: Tensor) -> Tensor:
        return row_starts | torch.cat([changes.new_ones(1), changes])[: len(row_starts)]

    told = {name: _starts_at(name, batch[name], row_starts) for name in _BOUNDS if name in batch}
    if (documents := _field(batch, "seq_idx", tuple(real.shape))) is not None:
        told["seq_idx"] = where(documents[real].diff() != 0)
    if not told:
        return row_starts if positions is None else where(positions[real].diff() != 1)
    (first, starts), *others = told.items()
    for name, theirs in others:
        if not torch.equal(starts, theirs):
            raise ValueError(f"{first} and {name} give different documents")
    if positions is not None and (where(positions[real].diff() <= 0) & ~starts).any():
        raise ValueError(f"position_ids start again inside a document of {first}")
    return starts


_BOUNDS = ("lengths", "cu_seq_lens_q", "cu_seq_lens_k")


def _starts_at(name: str, given: Any, row_starts: Tensor) -> Tensor:
    given = given.tolist() if hasattr(given, "tolist") else given
    nested = (
        name == "lengths" and isinstance(given, (list, tuple)) and all(hasattr(x, "__iter__") for x in given)
    )
    numbers = integers(name, [x for row in given for x in row] if nested else given)
    bounds = [0, *itertools.accumulate(numbers)] if name == "lengths" else numbers
    if bounds[:1] != [0] or bounds != sorted(bounds) or bounds[-1] != len(row_starts):
        raise ValueError(
            f"{name} must cover the batch's {len(row_starts)} tokens without padding, in order, "
            f"but runs from {bounds[0] if bounds else 0} to {bounds[-1] if bounds else 0}"
        )
    starts = row_starts.new_zeros(len(row_starts) + 1)
    starts[bounds] = True
    if (row_starts & ~starts[:-1]).any():
        raise ValueError(f"{name} has a document that spans two rows")
    return starts[:-1]


def _add_targets(stream: Stream, batch: dict[str, Any], real: Tensor, starts: Tensor) -> None:
    """As in transformers, shift_labels come before labels. Of labels, a document's first is no target."""
    name = "shift_labels" if "shift_labels" in batch else "labels"
    labels = _field(batch, name, stream.shape)
    if labels is None:
        return
    if (labels[~real] != NO_TARGET).any():
        raise ValueError(f"{name} has targets on padding; set them to -100")
    firsts, is_shifted = starts.nonzero().flatten().tolist(), name == "shift_labels"
    stream.responses = [
        Response(first + 1, length - (not is_shifted), first)
        for first, length in zip(firsts, stream.lengths, strict=True)
    ]
    stream.targets = labels[real] if is_shifted else labels[real][~starts]
    stream.loss_mask = stream.targets != NO_TARGET
