"""Sorts a batch's fields by their meanings. One that bears on training and cannot be honoured is refused."""

from collections.abc import Mapping
from typing import Any

from ringspan._fields import UNKNOWN, Fields, could_be_a_mark, likeness

Groups = dict[str, dict[str, Any]]  # by meaning, then by name

_FOR_A_POLICY_LOSS = "is for policy_loss, and the model's own loss would not use it"
_UNUSABLE = {
    "token_type_ids": "cannot be split",
    "media": "cannot be split, since only text is",
    "model_argument": "is no part of a batch; pass it to the model, if it works on a shard",
    "preference": "is a part of a preference pair; see shard_rollouts",
    **dict.fromkeys(("advantage", "old_logprobs", "ref_logprobs"), _FOR_A_POLICY_LOSS),
}


def refusal(name: str, cause: str) -> TypeError:
    return TypeError(
        f"{name} {cause}; tell parallelize what it is with fields={{{name!r}: MEANING}}, "
        f"or that it is harmless with fields={{{name!r}: 'ignore'}}"
    )


def only(groups: Groups, meaning: str) -> tuple[str, Any]:
    """The name and value of the field with that meaning. Its value is None if there is none."""
    named = groups.get(meaning) or {meaning: None}
    if len(named) > 1:
        raise refusal(list(named)[-1], f"means the same as {next(iter(named))}")
    return next(iter(named.items()))


def plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _likeness(value: Any, rows: int, columns: int) -> str | None:
    """A batch's fields have a value for each row, so it is those that are looked at."""
    shape = tuple(getattr(value, "shape", ()))
    if len(shape) > 1 and columns in shape[1:]:
        return "has a value for each token"
    values = plain(value) if len(shape) <= 2 else None
    if not isinstance(values, (list, tuple)):
        return None
    if len(values) == rows and all(isinstance(plain(row), (list, tuple)) for row in values):
        causes = [likeness(plain(row), columns) for row in values]
        return causes[0] if all(causes) else None
    return None if len(values) == rows else likeness(values, rows * columns)


def check_usable(groups: Groups, fields: Fields, rows: int, columns: int) -> None:
    for meaning, cause in _UNUSABLE.items():
        for name in groups.get(meaning, ()):
            raise refusal(name, cause)
    for name, value in groups.get("unclear", {}).items():
        by_row = plain(value) if isinstance(plain(value), list) and len(value) == rows else [plain(value)]
        if any(map(could_be_a_mark, by_row)):
            raise refusal(name, "seems to bear on the loss, but ringspan does not know how")
    others: Mapping[str, Any] = {
        name: value
        for meaning in (UNKNOWN, "unclear", "label")
        for name, value in groups.get(meaning, {}).items()
    }
    for name, value in fields.leaves(others):
        if found := _likeness(value, rows, columns):
            raise refusal(name, f"{found}, and would not be used")
