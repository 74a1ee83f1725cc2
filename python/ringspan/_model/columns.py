"""A dataset's columns that the Trainer keeps from its collator, such as a mask or packed lengths.

Collators cannot pad what they do not know. So such columns travel beside the batch, row by row, and are laid
over its tokens when it is read.
"""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ringspan._fields import IGNORE, Fields
from ringspan._head.predictions import NO_TARGET
from ringspan._model.stream import Stream, read_batch

_KEY = "ringspan_columns"
_COLLATED = ("input_ids", "inputs_embeds", "labels", "shift_labels", "attention_mask", "position_ids")
_PACKING = ("lengths", "cu_seq_lens", "seq_idx", "position_ids")


@dataclass(frozen=True)
class _Rows:
    """Not a list, which the Trainer would copy to the device."""

    rows: list[Mapping[str, Any]]


@dataclass(frozen=True)
class ColumnKeeper:
    """A collator that gives `collate` only the columns in `names`, and those that every collator knows."""

    collate: Callable[[list[Any]], Any]
    names: Collection[str]
    fields: Fields

    def __call__(self, rows: list[Any]) -> Any:
        if not all(isinstance(row, Mapping) for row in rows):
            return self.collate(rows)
        meanings = {name: self.fields.meaning(name) for row in rows for name in row}
        kept = {name for name, meaning in meanings.items() if name in self.names or meaning in _COLLATED}
        batch = self.collate([{name: row[name] for name in row if name in kept} for row in rows])
        others = {name for name, meaning in meanings.items() if name not in kept and meaning != IGNORE}
        if "input_ids" not in meanings.values() or all(
            isinstance(row.get(name), (str, type(None))) for row in rows for name in others
        ):
            return batch
        return {**batch, _KEY: _Rows(rows)}


def _read_row(row: Mapping[str, Any], fields: Fields) -> Stream:
    groups = fields.by_meaning(row)
    if "labels" in groups or "shift_labels" in groups:
        return read_batch(row, fields)
    ids, real = (
        torch.as_tensor(next(iter(groups.get(each, {"": 1}).values())))
        for each in ("input_ids", "attention_mask")
    )
    return read_batch({**row, "labels": ids.where(real > 0, NO_TARGET)}, fields)


def _starts(lengths: list[int]) -> set[int]:
    return set(itertools.accumulate(lengths, initial=0))


def with_columns(batch: Mapping[str, Any], fields: Fields) -> Mapping[str, Any]:
    """The batch with a loss mask and the documents' lengths that its rows ask for."""
    if _KEY not in batch:
        return batch
    collated = {name: value for name, value in batch.items() if name != _KEY}
    rows = batch[_KEY].rows
    streams = [_read_row(row, fields) for row in rows]
    bare = [
        _read_row({name: row[name] for name in row if fields.meaning(name) in _COLLATED}, fields)
        for row in rows
    ]
    if all(
        (a.lengths, a.target_count) == (b.lengths, b.target_count) for a, b in zip(streams, bare, strict=True)
    ):
        return collated
    whole = read_batch(collated, fields)
    if not torch.equal(whole.tokens.cpu(), torch.cat([stream.tokens for stream in streams])):
        raise ValueError(
            "the dataset has a mask or packed lengths, but the collator changes its tokens, so they do not "
            "fit the batch; give the collator those columns with remove_unused_columns=False"
        )
    lengths = [length for stream in streams for length in stream.lengths]
    if any(len(stream.lengths) > 1 for stream in streams):
        collated = {name: value for name, value in collated.items() if fields.meaning(name) not in _PACKING}
        collated["lengths"] = [
            b - a for a, b in itertools.pairwise(sorted(_starts(lengths) | _starts(whole.lengths)))
        ]
    if any("shift_labels" in fields.by_meaning(row) for row in rows):
        return collated
    predicted = torch.ones(len(whole.places), dtype=torch.bool, device="cpu")
    predicted[sorted(_starts(lengths))[:-1]] = False
    wanted = torch.cat([stream.targets != NO_TARGET for stream in streams if stream.targets is not None])
    mask = torch.zeros(whole.shape, dtype=torch.bool, device="cpu")
    mask.view(-1)[whole.places[predicted]] = wanted
    return collated | {"loss_mask": mask}
