"""Turns a record of any known shape into the messages that chat templates take, and says which to train."""

import json
import reprlib
from dataclasses import dataclass
from typing import Any

from ringspan._command import BadInput

Message = dict[str, Any]

_TEMPLATE_INPUTS = ("documents", "chat_template_kwargs")
FIELDS = ("messages", "conversations", "prompt", "completion", "system", "tools", *_TEMPLATE_INPUTS)

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")} | {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
# Each mark that a message may have, with the value that asks for training.
_MARKS = dict.fromkeys(("weight", "loss", "loss_mask", "loss_scale", "train", "training"), 1) | {"masked": 0}
_REFUSED = {
    "mask": "write `weight`: 0 or 1",
    "train_detail": "a turn is trained whole or not at all, so write `weight`: 0 or 1",
    "function_call": "write `tool_calls`",
}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None
    trained: dict[int, bool]  # for each of the assistant's messages, by its index


def parse_chat(record: Any) -> Chat:
    if not isinstance(record, dict):
        raise BadInput(
            f'a record must be an object such as {{"messages": [...]}}, not {reprlib.repr(record)}'
        )
    for field in _TEMPLATE_INPUTS:
        if record.get(field):
            raise BadInput(
                f"`{field}` is not passed to the template; remove it, or set it in --chat-template"
            )
    context, rest = _turns(record)
    messages, trained = [], {}
    for index, turn in enumerate(context + rest):
        try:
            message = _message(turn)
            wanted = _wanted(turn, message["role"])
            if wanted and index < len(context):
                raise BadInput("a part of `prompt` is marked for training; move it to `completion`")
        except BadInput as error:
            raise BadInput(f"message {index + 1}: {error}") from None
        messages.append(message)
        if message["role"] == "assistant":
            trained[index] = index >= len(context) and wanted is not False
    if not any(trained.values()):
        cause = (
            "none of the assistant's turns is to be trained" if trained else "the chat has no assistant turn"
        )
        raise BadInput(f"{cause}, so there is nothing to learn; remove the chat")
    if (system := record.get("system")) and messages[0] != {"role": "system", "content": system}:
        if not isinstance(system, str) or messages[0]["role"] == "system":
            raise BadInput("`system` must be a string, in a chat without a system message; keep one of them")
        messages.insert(0, {"role": "system", "content": system})
        trained = {index + 1: wanted for index, wanted in trained.items()}
    return Chat(messages, _objects("tools", record.get("tools") or []) or None, trained)


def _turns(record: dict[str, Any]) -> tuple[list[Message], list[Message]]:
    """Those that are only context, and the rest."""
    for field in ("messages", "conversations"):
        if record.get(field) is not None:
            if record.get("completion") is not None and record.get("prompt") is None:
                raise BadInput(f"`completion` stands beside `{field}`; rename `{field}` to `prompt`")
            return [], _objects(field, record[field])
    if record.get("prompt") is None or record.get("completion") is None:
        found = reprlib.repr([name for name, value in record.items() if value is not None])
        raise BadInput(
            f"a chat needs `messages`, `conversations`, or `prompt` and `completion`, but this has {found}"
        )
    prompt, completion = (
        [{"role": role, "content": record[field]}]
        if isinstance(record[field], str)
        else _objects(field, record[field])
        for field, role in (("prompt", "user"), ("completion", "assistant"))
    )
    return prompt, completion


def decoded(value: Any) -> Any:
    """Tables often hold nested values as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _objects(field: str, value: Any) -> list[dict[str, Any]]:
    items = decoded(value)
    if isinstance(items, list):
        items = [decoded(item) for item in items]
        if all(isinstance(item, dict) for item in items):
            return items
    raise BadInput(f"`{field}` must be a list of objects, not {reprlib.repr(value)}")


def _message(turn: Message) -> Message:
    message = {name: value for name, value in turn.items() if value is not None and name not in _MARKS}
    for name, way_out in _REFUSED.items():
        if name in message:
            raise BadInput(f"`{name}` is not supported; {way_out}")
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise BadInput(f"the role {reprlib.repr(role)} is unknown; use system, user, assistant or tool")
    message["role"] = _ROLES[role.lower()]
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if role.lower() == "function_call":
        calls = decoded(message.pop("content", None))
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if calls := _objects("tool_calls", message.pop("tool_calls", None) or []):
        message["tool_calls"] = calls
        if not all(isinstance(_function_of(call), dict) and _function_of(call).get("name") for call in calls):
            raise BadInput('a tool call must be as {"function": {"name": ..., "arguments": ...}}')
        if "content" not in message:
            return message
    content = message.get("content")
    is_result = message["role"] in ("tool", "ipython") and content is not None  # which may be any value
    if not (isinstance(content, str) or is_text_parts(content) or is_result):
        raise BadInput(
            '`content` must be a string or a list of {"type": "text", "text": ...}, '
            f"not {reprlib.repr(content)}"
        )
    return message


def _function_of(call: dict[str, Any]) -> Any:
    return call.get("function") or call


def is_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    )


def _wanted(turn: Message, role: str) -> bool | None:
    """Whether the message's marks ask for training, if it has any."""
    wishes = set()
    for name, training in _MARKS.items():
        if (value := turn.get(name)) is None:
            continue
        if value not in (0, 1):
            raise BadInput(f"`{name}` is {reprlib.repr(value)}, but labels carry no weights; write 0 or 1")
        if value == training and role != "assistant":
            raise BadInput(f"`{name}` asks to train a {role} turn, but only the assistant's are; remove it")
        wishes.add(bool(value == training))
    if len(wishes) > 1:
        raise BadInput("its marks disagree on whether to train it; keep one of them")
    return wishes.pop() if wishes else None
