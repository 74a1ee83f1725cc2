"""What a field means, by the table in fields.txt and the user's own names. The program has the same rules."""

import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Any

UNKNOWN, IGNORE = "unknown", "ignore"
UNCLEAR = "seems to bear on the loss, but ringspan does not know how"

_TABLE = [
    (pattern, line.partition(":")[0])
    for line in files("ringspan").joinpath("fields.txt").read_text("utf-8").splitlines()
    if line[:1].isalpha()
    for pattern in line.split()[1:]
]
_MEANING_NAMED = dict(_TABLE) | {meaning: meaning for _, meaning in _TABLE}


@functools.lru_cache(4096)
def _usual_meaning(name: str) -> str:
    return next((meaning for pattern, meaning in _TABLE if fnmatchcase(name.lower(), pattern)), UNKNOWN)


class Fields:
    """`renamings` maps names, which may contain *, to the name of a known field or to "ignore".
    `media` names the fields that a vision-language model reads, which have no meaning here."""

    def __init__(self, renamings: Mapping[str, str] | None = None, media: Collection[str] = ()) -> None:
        self._renamings = dict(renamings or {})
        self._media = [name for name in media if self.renamed(name) is None]
        for name, known in self._renamings.items():
            if known not in _MEANING_NAMED:
                raise ValueError(
                    f"{name} cannot be read as {known!r}; give ignore, or a field that ringspan knows, "
                    "such as input_ids or loss_mask"
                )

    def renamed(self, name: str) -> str | None:
        fitting = (known for own, known in self._renamings.items() if own == name or fnmatchcase(name, own))
        return next(fitting, None)

    def meaning(self, name: str) -> str:
        known = IGNORE if name in self._media else self.renamed(name)
        return _usual_meaning(name) if known is None else _MEANING_NAMED[known]

    def media_of(self, record: Mapping[str, Any]) -> dict[str, Any]:
        return {name: record[name] for name in self._media if record.get(name) is not None}

    def by_meaning(self, record: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """Groups a record's fields by their meanings, without those that are None or ignored."""
        groups: dict[str, dict[str, Any]] = {}
        for name, value in record.items():
            if value is not None and (meaning := self.meaning(name)) != IGNORE:
                says_false = meaning == "label" and isinstance(value, str) and value.lower() == "false"
                groups.setdefault(meaning, {})[name] = False if says_false else value
        return groups

    def leaves(self, record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Yields every field. One inside another, or inside a list of others, gets a name such as
        "meta.mask"."""
        for key, value in record.items():
            if self.meaning(name := f"{prefix}{key}") == IGNORE:
                continue
            if not (inner := list(_mappings(value))):
                yield name, value
            for each in inner:
                yield from self.leaves(each, f"{name}.")


def _mappings(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
    elif isinstance(value, list) and value and isinstance(value[0], (Mapping, list)):
        for each in value:
            yield from _mappings(each)


def is_nested_mask(name: str, value: Any) -> bool:
    """Whether a field inside another would keep something out of the loss, if it stood at the top."""
    is_mask = "." in name and _usual_meaning(name.rpartition(".")[2]) == "loss_mask"
    return is_mask and (holds_numbers(value) or (isinstance(value, (int, float)) and value == 0))


def holds_numbers(value: Any) -> bool:
    return bool(
        isinstance(value, (list, tuple))
        and value
        and (isinstance(value[0], (int, float)) or holds_numbers(value[0]))
    )


def could_be_a_mark(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch(r"[\[01][\]\[01, ]*", value))
    return isinstance(value, bool) or (isinstance(value, (int, float)) and value == 0) or holds_numbers(value)


def token_relation(values: Any, tokens: int) -> str | None:
    """If the length or the sum of a list suggests that it describes so many tokens, returns a phrase that
    says how."""
    if isinstance(values, str) and values.startswith("[") and values.count(",") + 1 == tokens > 1:
        return "has a value for each token"
    if not isinstance(values, (list, tuple)) or not values:
        return None
    if len(values) == 1 and isinstance(values[0], (list, tuple)):
        return token_relation(values[0], tokens)
    is_numeric = isinstance(values[0], (int, float))
    if len(values) == tokens and (is_numeric or tokens > 1):
        return "has a value for each token"
    if is_numeric and 1 < len(values) == tokens - 1:
        return "has a value for each target"
    if not all(type(value) is int and value >= 0 for value in values):
        return None
    rises = all(a <= b for a, b in itertools.pairwise(values))
    divides = len(values) > 1 and (sum(values) == tokens or (rises and values[-1] == tokens))
    return "divides the tokens into parts" if divides else None
