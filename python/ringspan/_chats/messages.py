"""Turns a record of any known shape into the messages that chat templates take, and says which to train."""

import json
import re
import reprlib
from dataclasses import dataclass
from typing import Any

from ringspan._chats.marks import MARKS, is_wanted, training_marks
from ringspan._command import BadInput
from ringspan._fields import IGNORE, Fields

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")} | {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_REFUSED = {
    "mask": "write `weight`: 0 or 1",
    "train_detail": "a turn is trained whole or not at all, so write `weight`: 0 or 1",
    "function_call": "write `tool_calls`",
}
# Meanings of fields whose text has to be in the rendered chat.
_CONTENT = ("messages", "prompt", "completion", "system", "tools", "reasoning", "response", "context")
_MESSAGE_STRUCTURE = ("role", "content", "tool_calls", "name")
_IDEOGRAPH = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")  # and letters of other scripts without spaces
_PROSE_WORDS = 8  # a message's field of unknown name is taken for content if it has so many


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None
    trained: dict[int, bool]  # for each of the assistant's messages, by its index
    content_fields: dict[str, str]  # the messages' further fields that hold content, with their meanings
    extras: dict[str, Any]  # the record's further fields that hold content


def parse_chat(record: Any, fields: Fields) -> Chat | None:
    """None if the record's own marks leave it out."""
    if not isinstance(record, dict):
        raise BadInput(
            f'a record must be an object such as {{"messages": [...]}}, not {reprlib.repr(record)}'
        )
    if not is_wanted(record, fields):
        return None
    unused = fields.by_meaning(record)
    context, rest = _turns(unused, record)
    messages, trained = [], {}
    for index, turn in enumerate(context + rest):
        try:
            message = _message(turn, fields)
            wanted = _wanted(turn, message["role"], fields)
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
    if (system := _take(unused, "system")[1]) and messages[0] != {"role": "system", "content": system}:
        if not isinstance(system, str) or messages[0]["role"] == "system":
            raise BadInput("`system` must be a string, in a chat without a system message; keep one of them")
        messages.insert(0, {"role": "system", "content": system})
        trained = {index + 1: wanted for index, wanted in trained.items()}
    tools = _objects("tools", _take(unused, "tools")[1] or []) or None
    lost = (*_CONTENT, *(() if messages[-1]["role"] == "assistant" else ("answer", "text")))
    extras = {name: value for meaning in lost for name, value in unused.get(meaning, {}).items()}
    extras = {name: value for name, value in extras.items() if isinstance(value, (str, list, dict))}
    return Chat(messages, tools, trained, _content_fields(messages, fields), extras)


def _take(unused: dict[str, dict[str, Any]], meaning: str) -> tuple[str, Any]:
    """Of several fields with one meaning, the one that is named for it comes first."""
    named = unused.get(meaning, {})
    name = meaning if meaning in named else next(iter(named), meaning)
    return name, named.pop(name, None)


def _turns(unused: dict[str, dict[str, Any]], record: dict[str, Any]) -> tuple[list[Message], list[Message]]:
    """Returns the turns that are only context, and the rest."""
    if "messages" in unused:
        field, turns = _take(unused, "messages")
        if "completion" in unused and "prompt" not in unused:
            raise BadInput(f"`completion` stands beside `{field}`; give --field {field}=prompt")
        return [], _objects(field, turns)
    if "prompt" not in unused or "completion" not in unused:
        found = reprlib.repr([name for name, value in record.items() if value is not None])
        raise BadInput(
            f"a chat needs `messages`, `conversations`, or `prompt` and `completion`, but this has {found}; "
            "--field NAME=prompt and the like take them from other fields"
        )
    halves = [(*_take(unused, "prompt"), "user"), (*_take(unused, "completion"), "assistant")]
    prompt, completion = (
        [{"role": role, "content": value}] if isinstance(value, str) else _objects(field, value)
        for field, value, role in halves
    )
    return prompt, completion


def _content_fields(messages: list[Message], fields: Fields) -> dict[str, str]:
    return {
        name: meaning
        for message in messages
        for name, value in message.items()
        if name not in _MESSAGE_STRUCTURE and (meaning := fields.meaning(name)) != IGNORE
        if meaning in (*_CONTENT, "answer", "text") or _reads_as_content(value)
    }


def _reads_as_content(value: Any) -> bool:
    """Prose, a list of it, or a call. Two ideographs count as a word."""
    if isinstance(value, list):
        return any(map(_reads_as_content, value))
    if isinstance(value, dict):
        return "arguments" in value or "function" in value
    return isinstance(value, str) and len(value.split()) + len(_IDEOGRAPH.findall(value)) // 2 >= _PROSE_WORDS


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


def _message(turn: Message, fields: Fields) -> Message:
    message = {
        name if (known := fields.renamed(name)) in (None, IGNORE) else str(known): value
        for name, value in turn.items()
        if value is not None and fields.meaning(name) not in MARKS
    }
    for name, way_out in _REFUSED.items():
        if name in message and fields.meaning(name) != IGNORE:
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
        if not all(isinstance(function_of(call), dict) and function_of(call).get("name") for call in calls):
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


def function_of(call: dict[str, Any]) -> Any:
    return call.get("function") or call


def is_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    )


def _wanted(turn: Message, role: str, fields: Fields) -> bool | None:
    """Whether the message's marks ask for training, if it has any."""
    found = training_marks(turn, fields)
    for name in found:
        if found[name] and role != "assistant":
            raise BadInput(f"`{name}` asks to train a {role} turn, but only the assistant's are; remove it")
    if len(set(found.values())) > 1:
        raise BadInput("its marks disagree on whether to train it; keep one of them")
    wanted = next(iter(found.values()), None)
    lists = turn.get("content"), decoded(turn.get("tool_calls"))
    for part in (each for parts in lists if isinstance(parts, list) for each in parts):
        if (
            role == "assistant"
            and isinstance(part, dict)
            and (wanted is False) in training_marks(part, fields).values()
        ):
            raise BadInput("a part of it has a mark of its own, but a turn is trained whole or not at all")
    return wanted
