"""The fields of a record or a message that say whether to train it, and those that cannot be honoured."""

import reprlib
from collections.abc import Mapping
from typing import Any

from ringspan._command import BadInput
from ringspan._fields import (
    UNCLEAR,
    UNKNOWN,
    Fields,
    could_be_a_mark,
    holds_numbers,
    is_nested_mask,
    token_relation,
)

MARKS = {"loss_mask": 1, "label": 1, "masked": 0}  # each meaning, with the value that asks for training

_STRUCTURE = ("content", "value", "tool_calls", "function", "arguments")  # whose keys are text
_BAD = ("rejected", "bad", "undesirable", "incorrect", "wrong")
_OF_TOKENS = ("labels", "shift_labels", "lengths", "cu_seq_lens", "seq_idx")
_UNUSABLE = {
    "template_input": "is not passed to the template, which would have to set it itself",
    "preference": "is a part of a preference pair, and only a chat that ends with `chosen` is trained",
    "recipe": "is another trainer's way to say what to train; give each answer a `weight`",
    "media": "is no text, and only text is trained",
}


def refusal(name: str, cause: str) -> BadInput:
    return BadInput(
        f"`{name}` {cause}; say what it is with --field {name}=MEANING, "
        f"or that it is harmless with --field {name}=ignore"
    )


def training_marks(holder: Mapping[str, Any], fields: Fields) -> dict[str, bool]:
    """Returns, for each mark of a record or message, whether it asks for training. Any other field that could
    affect training is refused."""
    found = {}
    for meaning, named in fields.by_meaning(holder).items():
        for name, value in named.items():
            if meaning in MARKS and not (meaning == "label" and isinstance(value, (str, list, dict))):
                if value not in (0, 1):
                    raise refusal(name, f"is {reprlib.repr(value)}, not 0 or 1, and labels carry no weights")
                found[name] = bool(value == MARKS[meaning])
            elif meaning in _UNUSABLE and (value or value is False):
                raise refusal(name, _UNUSABLE[meaning])
            elif meaning in _OF_TOKENS and holds_numbers(value):
                raise refusal(name, "describes tokens, which a chat does not have yet")
            elif meaning == "unclear" and could_be_a_mark(value):
                raise refusal(name, UNCLEAR)
    metadata = fields.by_meaning(holder).get(UNKNOWN, {})
    for name, value in fields.leaves({name: metadata[name] for name in metadata if name not in _STRUCTURE}):
        if is_nested_mask(name, value):
            raise refusal(name, UNCLEAR)
    return found


def is_wanted(record: Mapping[str, Any], fields: Fields) -> bool:
    """A record's `label` may be a class. One that could also be a verdict on its answer is refused."""
    classes = {
        name: value
        for name, value in fields.by_meaning(record).get("label", {}).items()
        if not isinstance(value, bool)
    }
    for name, value in classes.items():
        if value in (0, -1) or str(value).lower() in _BAD:
            raise refusal(name, f"is {value!r}, which may be a class or mark a bad answer")
    return all(
        training_marks({name: record[name] for name in record if name not in classes}, fields).values()
    )


def check_shapes(record: Mapping[str, Any], fields: Fields, roles: list[str], tokens: int) -> None:
    """Of the record's other fields, a list of numbers may be a mask under a name that nobody knows yet."""
    turns = {len(roles), len(roles) - roles.count("system"), roles.count("assistant")}
    read = (
        "input_ids",
        "attention_mask",
        "position_ids",
        "token_type_ids",
        "messages",
        "prompt",
        "completion",
        "tools",
    )
    for name, values in fields.leaves(
        {name: record[name] for name in record if fields.meaning(name) not in read}
    ):
        if not holds_numbers(values):
            continue
        if len(values) in turns and 0 in values and all(value in (0, 1) for value in values):
            raise refusal(name, "has a 0 or 1 for each message, where the messages' own `weight` is read")
        if cause := token_relation(values, tokens):
            raise refusal(name, f"{cause}, and would not be used")
