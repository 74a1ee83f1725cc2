"""Refuses the fields of a batch that would affect training, but that ringspan cannot honour."""

from typing import Any

from ringspan._fields import UNCLEAR, Fields, could_be_a_mark, is_nested_mask, token_relation

Groups = dict[str, dict[str, Any]]  # by meaning, then by name

_READ = {
    *("input_ids", "inputs_embeds", "labels", "shift_labels", "attention_mask", "loss_mask", "masked"),
    *("lengths", "cu_seq_lens", "seq_idx", "position_ids"),
}
_FOR_A_POLICY_LOSS = "is for policy_loss, and the model's own loss would not use it"
_UNUSABLE = {
    "token_type_ids": "cannot be split",
    "media": "cannot be split for this model, which trains on text alone",
    "model_argument": "is no part of a batch; pass it to the model, if it works on a shard",
    "recipe": "is another trainer's way to say what to train; give a mask",
    "preference": "is a part of a preference pair; see shard_rollouts",
    **dict.fromkeys(("advantage", "old_logprobs", "ref_logprobs"), _FOR_A_POLICY_LOSS),
}


def refusal(name: str, cause: str) -> TypeError:
    return TypeError(
        f"{name} {cause}; tell parallelize what it is with fields={{{name!r}: MEANING}}, "
        f"or that it is harmless with fields={{{name!r}: 'ignore'}}"
    )


def only(groups: Groups, meaning: str) -> tuple[str, Any]:
    """Returns the name and value of the one field with that meaning. The value is None if there is no such
    field."""
    named = groups.get(meaning) or {meaning: None}
    if len(named) > 1:
        raise refusal(list(named)[-1], f"means the same as {next(iter(named))}")
    return next(iter(named.items()))


def plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _token_relation(value: Any, columns: int, lengths: list[int]) -> str | None:
    """Applies `token_relation` to a batch's field, which has a value for each row. That value may be padded
    like its row, or not."""
    shape = tuple(getattr(value, "shape", ()))
    if len(shape) > 1 and columns in shape[1:]:
        return "has a value for each token"
    values = plain(value) if len(shape) <= 2 else None
    if isinstance(values, (list, tuple)) and len(values) == len(lengths):
        rows = zip(map(plain, values), lengths, strict=True)
        causes = [token_relation(row, columns) or token_relation(row, length) for row, length in rows]
        return next(filter(None, causes)) if 2 * sum(map(bool, causes)) >= len(causes) else None
    return (
        token_relation(values, columns)
        or token_relation(values, len(lengths) * columns)
        or token_relation(values, sum(lengths))
    )


def check_usable(groups: Groups, fields: Fields, columns: int, lengths: list[int]) -> None:
    """`lengths` are those of the rows without their padding."""
    for meaning, cause in _UNUSABLE.items():
        for name in groups.get(meaning, ()):
            raise refusal(name, cause)
    for name, value in groups.get("unclear", {}).items():
        by_row = (
            plain(value) if isinstance(plain(value), list) and len(value) == len(lengths) else [plain(value)]
        )
        if any(map(could_be_a_mark, by_row)):
            raise refusal(name, UNCLEAR)
    unread = {name: value for meaning in groups.keys() - _READ for name, value in groups[meaning].items()}
    for name, value in fields.leaves(dict(sorted(unread.items()))):
        if "." in name and is_nested_mask(name, plain(value)):
            raise refusal(name, UNCLEAR)
        if found := _token_relation(value, columns, lengths):
            raise refusal(name, f"{found}, and would not be used")
