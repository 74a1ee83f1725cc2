"""A dataset's masks, marks and packed lengths on their way through the Trainer.

The Trainer keeps most of them from its collator, and collators drop or overwrite others. So the rows travel
beside their batch, and what they ask for is laid over its tokens when it is read.
"""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ringspan._fields import Fields
from ringspan._head.predictions import NO_TARGET
from ringspan._model.stream import Stream, read_batch

Row = Mapping[str, Any]

_KEY = "ringspan_columns"
_COLLATED = ("input_ids", "inputs_embeds", "labels", "shift_labels", "attention_mask", "position_ids")
_PACKING = ("lengths", "cu_seq_lens", "seq_idx", "position_ids")
_MASKS = ("loss_mask", "masked", "label")


@dataclass(frozen=True)
class _Rows:
    """Not a list, which the Trainer would copy to the device."""

    rows: list[Row]
    withheld: set[str]  # from the collator


@dataclass(frozen=True)
class ColumnKeeper:
    """A collator that gives `collate` the columns in `names` and those that every collator knows, or all."""

    collate: Callable[[list[Any]], Any]
    names: Collection[str] | None
    fields: Fields

    def _is_collated(self, name: str, value: Any) -> bool:
        """Collators take a `label` for the labels, and one of true or false is a mark."""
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
        has_ids = all("input_ids" in self.fields.by_meaning(row) for row in rows)
        return {**batch, _KEY: _Rows(rows, withheld)} if has_ids and isinstance(batch, Mapping) else batch


def _read_row(row: Row, withheld: Collection[str], fields: Fields, heeds_withheld: bool = True) -> Stream:
    """Its targets are the ids that it allows. What else its collator has seen is that one's business."""
    groups = fields.by_meaning(row)

    def first(meaning: str) -> Tensor | None:
        return torch.as_tensor(next(iter(groups[meaning].values()))) if meaning in groups else None

    ids = torch.as_tensor(next(iter(groups["input_ids"].values())))
    allowed = torch.ones_like(ids, dtype=torch.bool)
    if (mask := first("attention_mask")) is not None and mask.shape == ids.shape:
        allowed &= mask > 0
    is_shifted = "shift_labels" in groups
    if (
        labels := first("shift_labels" if is_shifted else "labels")
    ) is not None and labels.shape == ids.shape:
        allowed &= labels.roll(int(is_shifted), -1) != NO_TARGET
    read = ("input_ids", "attention_mask", *_PACKING, *_MASKS)
    kept = {
        name: value
        for meaning, named in groups.items()
        for name, value in named.items()
        if (heeds_withheld if name in withheld else meaning in read)
        and not (meaning == "token_type_ids" and not torch.as_tensor(value).any())
    }
    return read_batch({**kept, "labels": ids.where(allowed, NO_TARGET)}, fields)


def _bounds(lengths: list[int]) -> set[int]:
    return set(itertools.accumulate(lengths, initial=0))


def with_columns(batch: Mapping[str, Any], fields: Fields) -> Mapping[str, Any]:
    """The batch with the loss mask and the documents' lengths that its rows ask for."""
    if _KEY not in batch:
        return batch
    collated = {name: value for name, value in batch.items() if name != _KEY}
    rows, withheld = batch[_KEY].rows, batch[_KEY].withheld
    streams, whole = [_read_row(row, withheld, fields) for row in rows], read_batch(collated, fields)
    if not torch.equal(whole.tokens.cpu(), torch.cat([stream.tokens for stream in streams])):
        bare = (_read_row(row, withheld, fields, heeds_withheld=False) for row in rows)
        if any(
            (a.lengths, a.target_count) != (b.lengths, b.target_count)
            for a, b in zip(streams, bare, strict=True)
        ):
            raise ValueError(
                "the dataset has a mask or packed lengths, but the collator changes its tokens, so they do "
                "not fit; apply them in the collator, with remove_unused_columns=False"
            )
        return collated
    bounds = _bounds([length for stream in streams for length in stream.lengths])
    if any(len(stream.lengths) > 1 for stream in streams) and not bounds <= _bounds(whole.lengths):
        collated = {name: value for name, value in collated.items() if fields.meaning(name) not in _PACKING}
        collated["lengths"] = [b - a for a, b in itertools.pairwise(sorted(bounds | _bounds(whole.lengths)))]
    predicted = torch.ones(len(whole.places), dtype=torch.bool, device="cpu")
    predicted[sorted(bounds)[:-1]] = False
    mask = torch.ones(whole.shape, dtype=torch.bool, device="cpu")
    mask.view(-1)[whole.places[predicted]] = torch.cat(
        [stream.targets != NO_TARGET for stream in streams if stream.targets is not None]
    )
    if shifted := fields.by_meaning(collated).get("shift_labels"):
        return collated | {
            name: torch.as_tensor(x).where(mask.roll(-1, 1), NO_TARGET) for name, x in shifted.items()
        }
    has_targets = whole.targets is not None or any("loss_mask" in fields.by_meaning(row) for row in rows)
    return collated | {"rows_loss_mask": mask} if has_targets or not mask.all() else collated
