"""Carries a dataset's masks, marks and packed lengths through the Trainer's collator.

The Trainer withholds most such columns from its collator, and collators drop or overwrite others. So they are
read from the rows, and applied to the batch once it is collated.
"""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ringspan._batches.packed import read_batch
from ringspan._fields import UNKNOWN, Fields
from ringspan._loss.predictions import NO_TARGET

Row = Mapping[str, Any]

_REFUSAL = "ringspan_refusal"
_COLLATED = ("input_ids", "inputs_embeds", "labels", "shift_labels", "attention_mask", "position_ids")
_PACKING = ("lengths", "cu_seq_lens", "seq_idx", "position_ids")
_MASKS = ("loss_mask", "masked", "label")


@dataclass(frozen=True)
class _RowTargets:
    """The documents and targets that a dataset's row describes."""

    tokens: Tensor  # without padding
    lengths: list[int]
    wanted: Tensor  # for each token but a document's first, whether it is a target


@dataclass(frozen=True)
class ColumnKeeper:
    """A collator that wraps `collate`. It passes on the columns in `names` and those that every collator
    knows, or all columns if `names` is None."""

    collate: Callable[[list[Any]], Any]
    names: Collection[str] | None
    fields: Fields

    def _is_collated(self, name: str, value: Any) -> bool:
        """Collators take a column `label` for the labels. One that is true or false is a mark, so it is
        withheld."""
        if self.names is None:
            return True
        meaning = self.fields.meaning(name)
        return meaning in _COLLATED or (
            name in self.names and not (meaning == "label" and isinstance(value, bool))
        )

    def __call__(self, rows: list[Any]) -> Any:
        if not all(isinstance(row, Mapping) for row in rows):
            return self.collate(rows)
        withheld = {name for row in rows for name in row if not self._is_collated(name, row[name])}
        batch = self.collate([{name: row[name] for name in row if name not in withheld} for row in rows])
        if not isinstance(batch, Mapping) or any(
            "input_ids" not in self.fields.by_meaning(row) for row in rows
        ):
            return batch
        try:
            return _overlaid(dict(batch), rows, withheld, self.fields)
        except (TypeError, ValueError) as error:  # cp.shard raises it, so that all replicas do
            return {**batch, _REFUSAL: error}


def unless_refused(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    if _REFUSAL in batch:
        raise batch[_REFUSAL]
    return batch


def _read_row(
    row: Row, withheld: Collection[str], fields: Fields, reads_withheld: bool = True
) -> _RowTargets:
    """Of the fields that the collator has seen, only masks and packing are read. The rest are its
    business."""
    groups = fields.by_meaning(row)

    def first(meaning: str) -> Tensor | None:
        return torch.as_tensor(next(iter(groups[meaning].values()))) if meaning in groups else None

    ids = torch.as_tensor(next(iter(groups["input_ids"].values())))
    real = torch.ones_like(ids, dtype=torch.bool)
    if (mask := first("attention_mask")) is not None and mask.shape == ids.shape:
        real = mask > 0
    allowed, is_shifted = real, "shift_labels" in groups
    labels = first("shift_labels" if is_shifted else "labels")
    if labels is not None and labels.shape == ids.shape:
        allowed = real & (labels.roll(int(is_shifted), -1) != NO_TARGET)
    read = ("input_ids", "attention_mask", *_PACKING, *_MASKS)
    kept = {
        name: value
        for meaning, named in groups.items()
        for name, value in named.items()
        if (reads_withheld if name in withheld else meaning in read)
        and not (
            meaning == UNKNOWN and isinstance(value, (str, int, float)) and not str(value).startswith("[")
        )
        and not (meaning == "token_type_ids" and not torch.as_tensor(value).any())
    }
    # Most rows are one document with nothing else to read, and a batch may have hundreds.
    is_numbered = mask is not None and bool((mask > 1).any())
    if (
        real.any()
        and not is_numbered
        and all(fields.meaning(name) in ("input_ids", "attention_mask") for name in kept)
    ):
        return _RowTargets(ids[real], [int(real.sum())], allowed[real][1:])
    packed = read_batch({**kept, "labels": ids.where(allowed, NO_TARGET)}, fields)
    assert packed.targets is not None
    return _RowTargets(packed.tokens, packed.lengths, packed.targets != NO_TARGET)


def _bounds(lengths: list[int]) -> set[int]:
    return set(itertools.accumulate(lengths, initial=0))


def _overlaid(
    collated: dict[str, Any], rows: list[Row], withheld: set[str], fields: Fields
) -> dict[str, Any]:
    """Returns the batch with the loss mask and the document lengths that its rows describe."""
    by_row, whole = [_read_row(row, withheld, fields) for row in rows], read_batch(collated, fields)
    if not torch.equal(whole.tokens.cpu(), torch.cat([each.tokens for each in by_row])):
        bare = (_read_row(row, withheld, fields, reads_withheld=False) for row in rows)
        if any(
            a.lengths != b.lengths or not torch.equal(a.wanted, b.wanted)
            for a, b in zip(by_row, bare, strict=True)
        ):
            raise ValueError(
                "the dataset has a mask or packed lengths, but the collator changes its tokens, so they do "
                "not fit; apply them in the collator, with remove_unused_columns=False"
            )
        return collated
    bounds = _bounds([length for each in by_row for length in each.lengths])
    if any(len(each.lengths) > 1 for each in by_row) and not bounds <= _bounds(whole.lengths):
        collated = {name: value for name, value in collated.items() if fields.meaning(name) not in _PACKING}
        collated["lengths"] = [b - a for a, b in itertools.pairwise(sorted(bounds | _bounds(whole.lengths)))]
    predicted = torch.ones(len(whole.places), dtype=torch.bool, device="cpu")
    predicted[sorted(bounds)[:-1]] = False
    mask = torch.ones(whole.shape, dtype=torch.bool, device="cpu")
    mask.view(-1)[whole.places[predicted]] = torch.cat([each.wanted for each in by_row])
    if shifted := fields.by_meaning(collated).get("shift_labels"):
        return collated | {
            name: torch.as_tensor(x).where(mask.roll(-1, 1), NO_TARGET) for name, x in shifted.items()
        }
    has_targets = whole.targets is not None or any("loss_mask" in fields.by_meaning(row) for row in rows)
    return collated | {"rows_loss_mask": mask} if has_targets or not mask.all() else collated
