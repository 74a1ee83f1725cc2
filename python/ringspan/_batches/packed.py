"""Turns what a collator gives, or rollouts, into one sequence of packed documents without padding."""

import itertools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ringspan._batches.usable_fields import Groups, check_usable, only, plain, refusal
from ringspan._device import to_device
from ringspan._fields import Fields
from ringspan._loss.predictions import NO_TARGET
from ringspan._loss.rollouts import lay_out_rollouts
from ringspan._loss.terms import ByResponse, Response
from ringspan._native import integers
from ringspan._planning.mask import Integers, Mask


@dataclass
class PackedBatch:
    """A batch as one sequence. Tensors have an entry for each token, and all but `tokens` are on the CPU."""

    tokens: Tensor  # ids or embeddings
    shape: tuple[int, ...]  # of the batch: [rows, columns]
    places: Tensor  # each token's index in the flattened batch
    lengths: list[int]
    positions: Tensor
    last_position: int  # the largest, with padding, as the unsplit model would see it
    # With labels: a response for each document, and their ids one after the other.
    responses: list[Response] | None = None
    targets: Tensor | None = None
    loss_mask: ByResponse | None = None
    parents: list[int] | None = None  # where documents share a prompt
    axes: Tensor | None = None  # [3, tokens], if the batch has positions in time, height and width
    media: dict[str, Any] = field(default_factory=dict)  # the fields that are the model's own to read

    @property
    def target_count(self) -> int:
        return 0 if self.targets is None else int((self.targets != NO_TARGET).sum())

    @property
    def repeats(self) -> Tensor | None:
        """For each token, how many responses share it. None if the batch has no shared prompts."""
        if self.parents is None:
            return None
        parents, lengths = (torch.tensor(x, device="cpu") for x in (self.parents, self.lengths))
        children = torch.bincount(parents[parents >= 0], minlength=len(parents))
        return children.clamp(min=1).repeat_interleave(lengths)


def digest(*tensors: Tensor | None) -> str:
    """A checksum for each, since a cryptographic hash would take longer than planning does."""
    return " ".join(
        "none" if x is None else f"{zlib.crc32(x.to('cpu', torch.int64).contiguous().numpy().data):x}"
        for x in tensors
    )


class _RealTokens:
    """The tokens of a batch that are no padding."""

    def __init__(self, attention_mask: Tensor | None, shape: tuple[int, ...]) -> None:
        """They follow each other within a row."""
        self.mask = _without_padding(attention_mask, shape)
        if attention_mask is None:
            self.counts, self.places = [shape[1]] * shape[0], torch.arange(self.mask.numel(), device="cpu")
        else:
            self.counts, self.places = self.mask.sum(1).tolist(), self.mask.flatten().nonzero().flatten()
        self.has_padding = len(self.places) < self.mask.numel()
        firsts = itertools.accumulate(self.counts, initial=0)
        self.row_starts = torch.zeros(len(self.places), dtype=torch.bool, device="cpu")
        self.row_starts[[first for first, count in zip(firsts, self.counts, strict=False) if count]] = True

    def of(self, values: Tensor) -> Tensor:
        """Packs [rows, columns, ...]."""
        flat = values.flatten(0, 1)
        return flat.index_select(0, to_device(self.places, flat.device)) if self.has_padding else flat


def read_rollouts(
    prompts: Sequence[Integers],
    responses: Sequence[Integers],
    loss_masks: ByResponse | None,
    share_prompts: bool,
) -> PackedBatch:
    ids, lengths, parents, placed = lay_out_rollouts(prompts, responses, share_prompts)
    if not placed:
        raise ValueError("there are no rollouts")
    positions, places = (
        Mask(lengths, parents=parents)._rows[0].positions,
        torch.arange(len(ids), device="cpu"),
    )
    targets = torch.cat([ids[start : start + length] for start, length, _ in placed])
    return PackedBatch(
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


def read_batch(given: Mapping[str, Any], fields: Fields) -> PackedBatch:
    batch = fields.by_meaning(given)
    if ("input_ids" in batch) == ("inputs_embeds" in batch):
        raise TypeError("a batch has either input_ids or inputs_embeds")
    meaning, dims = ("input_ids", 2) if "input_ids" in batch else ("inputs_embeds", 3)
    name, value = only(batch, meaning)
    tokens = torch.as_tensor(value)
    tokens = tokens[None] if tokens.dim() == dims - 1 else tokens
    if tokens.dim() != dims or tokens.is_floating_point() != (dims == 3) or 0 in tokens.shape:
        raise ValueError(f"{name} is {tuple(tokens.shape)} of {tokens.dtype}, not a batch of rows of tokens")
    shape = tuple(tokens.shape[:2])
    mask = _field(*only(batch, "attention_mask"), shape)
    real = _RealTokens(mask, shape)
    check_usable(batch, fields, shape[1], real.counts)
    positions, axes = _positions(*only(batch, "position_ids"), shape)
    starts = _starts(batch, mask, real, positions)
    firsts = starts.nonzero().flatten()
    lengths = firsts.diff(append=firsts.new_tensor([len(starts)]))
    if positions is None:
        # They count from each row's first column, as in transformers, and restart in each later document.
        first_columns = real.places[firsts] % shape[1]
        origins = first_columns * real.row_starts[firsts]
        own_positions = torch.arange(len(starts), device="cpu")
        own_positions += (origins - firsts).repeat_interleave(lengths, output_size=len(starts))
        # A row's last document counts on through the padding behind it.
        is_last = real.row_starts[firsts].roll(-1)
        ends = origins + torch.where(is_last, shape[1] - first_columns, lengths)
        last_position = shape[1] - 1 if 0 in real.counts else int(ends.max()) - 1
    else:
        own_positions, last_position = real.of(positions), int(positions.max())
    packed = PackedBatch(real.of(tokens), shape, real.places, lengths.tolist(), own_positions, last_position)
    packed.axes = None if axes is None else real.of(axes.movedim(0, 2)).T
    packed.media = fields.media_of(given)
    _add_targets(packed, batch, real, starts)
    return packed


def per_token(packed: PackedBatch, name: str, given: Any) -> Tensor:
    """Packs another field of the batch's shape."""
    values = _field(name, given, packed.shape)
    assert values is not None
    return values.flatten()[packed.places]


def _positions(name: str, given: Any, shape: tuple[int, ...]) -> tuple[Tensor | None, Tensor | None]:
    """Qwen's vision-language models take three axes, or the text's positions and then those."""
    if given is None or (values := torch.as_tensor(given, device="cpu")).dim() != 3:
        return _field(name, given, shape, shared=True), None
    if len(values) not in (3, 4) or values.shape[1:] != shape:
        raise ValueError(
            f"{name} is {tuple(values.shape)}, but the batch is {shape}, with 3 or 4 axes at most"
        )
    return values[0].long() if len(values) == 4 else None, values[-3:].long()


def _field(name: str, given: Any, shape: tuple[int, ...], shared: bool = False) -> Tensor | None:
    if given is None:
        return None
    values = torch.as_tensor(given, device="cpu")
    values = values[None] if values.dim() == 1 else values
    if values.shape != shape and not (shared and values.shape == (1, shape[1])):
        raise ValueError(f"{name} is {tuple(values.shape)}, but the batch is {shape}")
    if values.is_floating_point() and (values != values.round()).any():
        raise TypeError(f"{name} must be whole numbers, not {values.dtype}")
    return values.long().expand(shape)


def _without_padding(mask: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device="cpu")
    if ((mask < 0) | (mask > shape[1])).any():
        raise ValueError("attention_mask must hold 0 for padding, and else 1 or the number of the document")
    real = mask > 0
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    if (runs > 1).any():
        raise ValueError(f"attention_mask has padding between the tokens of row {int(runs.argmax())}")
    return real


def _starts(batch: Groups, mask: Tensor | None, real: _RealTokens, positions: Tensor | None) -> Tensor:
    """Returns which of the packed tokens start a document. All fields that describe documents must agree."""
    row_starts = real.row_starts

    def where(changes: Tensor) -> Tensor:
        return row_starts | torch.cat([changes.new_ones(1), changes])[: len(row_starts)]

    starts_by_field = {
        name: _starts_at(name, meaning == "lengths", value, row_starts)
        for meaning in ("lengths", "cu_seq_lens")
        for name, value in batch.get(meaning, {}).items()
    }
    numbered = {
        name: _field(name, value, tuple(real.mask.shape)) for name, value in batch.get("seq_idx", {}).items()
    }
    if mask is not None and (mask > 1).any():
        numbered["attention_mask"] = mask
    starts_by_field |= {
        name: where(real.of(numbers).diff() != 0) for name, numbers in numbered.items() if numbers is not None
    }
    if not starts_by_field and positions is None:
        return row_starts
    if not starts_by_field and positions is not None:
        steps = real.of(positions).diff()
        if mask is None:
            return where(steps != 1)
        # Beside a mask, transformers looks for no documents. Positions that start again still show them.
        again = where(steps <= 0) & ~row_starts
        firsts = real.of(positions)[row_starts][row_starts.cumsum(0) - 1]
        is_packed = ((real.of(positions) == 0) | (real.of(positions) == firsts))[again].all()
        return row_starts | (again & is_packed)
    (first, starts), *others = starts_by_field.items()
    for name, theirs in others:
        if not torch.equal(starts, theirs):
            raise ValueError(f"{first} and {name} give different documents")
    if positions is not None and (where(real.of(positions).diff() <= 0) & ~starts).any():
        raise ValueError(f"position_ids start again inside a document of {first}")
    return starts


def _starts_at(name: str, are_lengths: bool, given: Any, row_starts: Tensor) -> Tensor:
    given = plain(given)
    nested = isinstance(given, (list, tuple)) and all(hasattr(x, "__iter__") for x in given)
    numbers = integers(
        name, [x for row in given for x in row] if nested and (are_lengths or len(given) == 1) else given
    )
    bounds = [0, *itertools.accumulate(numbers)] if are_lengths else numbers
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


def _loss_masks(batch: Groups, shape: tuple[int, ...]) -> dict[str, Tensor]:
    """Each mask is true where a token may be a target. It has a column for each token, or one for the whole
    row."""
    masks = {}
    for meaning in ("loss_mask", "masked", "label"):
        for name, given in batch.get(meaning, {}).items():
            if meaning == "label":
                verdicts = plain(given) if isinstance(plain(given), list) else [plain(given)]
                if len(verdicts) in (1, shape[0]):
                    masks[name] = torch.tensor(
                        [[str(each).lower() != "false"] for each in verdicts], device="cpu"
                    )
                continue
            if isinstance(given, list):  # a row without the field
                given = [meaning != "masked" if each is None else each for each in given]
            try:
                values = torch.as_tensor(given, device="cpu")
            except (TypeError, ValueError, RuntimeError):
                raise refusal(
                    name, "must hold 0 or 1 for each row, or for each token and its padding"
                ) from None
            if not ((values == 0) | (values == 1)).all():
                raise refusal(name, "must hold only 0 and 1, since a target has no other weight")
            if values.dim() < 2 and values.numel() in (1, shape[0]):
                masks[name] = values.reshape(-1, 1) == (meaning != "masked")
            elif (by_token := _field(name, values, shape)) is not None:
                masks[name] = by_token == (meaning != "masked")
    return masks


def _labels(batch: Groups, shape: tuple[int, ...], real: _RealTokens) -> tuple[str, Tensor | None]:
    """Returns the name of the labels, and the labels with the masks applied. If there are masks but no
    labels, the targets are taken from the ids."""
    is_shifted = "shift_labels" in batch
    name, given = only(batch, "shift_labels" if is_shifted else "labels")
    labels = _field(name, given, shape)
    for mask_name, mask in _loss_masks(batch, shape).items():
        if is_shifted and mask.shape[1] > 1:
            raise refusal(mask_name, "stands beside shift_labels, so it is unclear whether it is shifted too")
        if labels is None and (mask.shape[1] > 1 or not mask.all()):
            if (ids := _field(*only(batch, "input_ids"), shape)) is None:
                raise refusal(mask_name, "needs labels")
            labels = ids.where(real.mask, NO_TARGET)
        labels = None if labels is None else labels.where(mask, NO_TARGET)
    whole = real.counts  # a length that covers all tokens does not describe a prompt
    prompts = [
        name for name, given in batch.get("prompt_length", {}).items() if plain(given) not in (whole, *whole)
    ]
    if prompts and (labels is None or (real.of(labels)[~real.row_starts] != NO_TARGET).all()):
        raise refusal(
            prompts[0],
            "would not keep the prompt out of the loss, as labels of -100 do",
        )
    return name, labels


def _add_targets(packed: PackedBatch, batch: Groups, real: _RealTokens, starts: Tensor) -> None:
    """As in transformers, shift_labels take precedence over labels. The first label of a document is no
    target."""
    name, labels = _labels(batch, packed.shape, real)
    if labels is None:
        return
    if real.has_padding and ((labels != NO_TARGET) & ~real.mask).any():
        raise ValueError(f"{name} has targets on padding; set them to -100")
    firsts, is_shifted = itertools.accumulate(packed.lengths, initial=0), "shift_labels" in batch
    packed.responses = [
        Response(first + 1, length - (not is_shifted), first)
        for first, length in zip(firsts, packed.lengths, strict=False)
    ]
    packed.targets = (
        real.of(labels) if is_shifted else real.of(labels).index_select(0, (~starts).nonzero()[:, 0])
    )
    packed.loss_mask = packed.targets != NO_TARGET
