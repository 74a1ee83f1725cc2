"""Checks a rendered chat against the whole record, since templates silently drop what they do not know.

A part that is dropped whole is found by rendering the chat with a probe in each part's place. A part that is
cut is found by looking for its words, in order: templates trim, quote and escape, but leave those alone. Only
the reasoning of earlier turns may be missing, as that is how many models are meant to see a chat.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from ringspan._chats.marks import refusal
from ringspan._chats.messages import Chat, Message, decoded, function_of, is_text_parts
from ringspan._chats.template import PROBE, WAY_OUT, Template, with_calls
from ringspan._command import BadInput

_REASONING_END = r"</[\w:]*(?:think|thought|reason)\w*>|\[/THINK\]|<channel\|>"
# Data may leave the opening tag to the template. A closing one between two spaces is then only spoken of.
_REASONING = re.compile(
    rf"\A(?:\s*[<\[].*(?:{_REASONING_END})|.*(?:(?<! )(?:{_REASONING_END})|(?:{_REASONING_END})(?! )))",
    re.DOTALL | re.IGNORECASE,
)
_REASONING_TAG = re.compile(_REASONING_END.replace("/", "/?"), re.IGNORECASE)
_STRUCTURE = ("role", "from", "type", "id")


def _content_fields(chat: Chat, message: Message, is_earlier: bool) -> list[str]:
    """The message's fields, beside `content` and `tool_calls`, that the template has to write."""
    return [
        name
        for name, meaning in chat.content_fields.items()
        if message.get(name)
        and message[name] != message.get("content")
        and not (is_earlier and meaning == "reasoning")
    ]


# Whole parts


def left_out(template: Template, chat: Chat) -> list[str]:
    """A phrase for each part of a message that the template does not write."""
    parts: list[str] = []
    last = max(chat.trained)

    def probed(index: int, message: Message) -> Message:
        def probe(what: str) -> str:
            parts.append(f"message {index + 1}: the template leaves out its {what}")
            return f"{PROBE}{len(parts) - 1}E"

        content, turn = message.get("content"), f"{message['role']} turn"
        if "tool_calls" in message:
            message = with_calls(message, lambda call: {**call, "name": probe("tool calls, or one of them")})
            turn = "text beside the tool calls"
            if (
                isinstance(content, str)
                and not (_REASONING.sub("", content) if index < last else content).strip()
            ):
                content = None
        if content and is_text_parts(content):
            message = {**message, "content": [{**part, "text": probe(turn)} for part in content]}
        elif content or "tool_calls" not in message:
            message = {
                **message,
                "content": [{"type": "text", "text": probe(turn)}] if content == [] else probe(turn),
            }
        # Servers give one text under two names, of which a template reads one.
        texts = {name: message[name] for name in _content_fields(chat, message, index < last)}
        probes = {text: name for name, text in texts.items() if isinstance(text, str) and text.strip()}
        probes = {
            text: probe(f"`{name}` (if that is harmless, give --field {name}=ignore)")
            for text, name in probes.items()
        }
        return message | {
            name: probes.get(text, text) for name, text in texts.items() if isinstance(text, str)
        }

    text = template.render([probed(*each) for each in enumerate(chat.messages)], chat.tools)
    written = set(re.findall(rf"{PROBE}(\d+)E", text))
    return [part for number, part in enumerate(parts) if str(number) not in written]


def check_parts(template: Template, chat: Chat, text: str) -> None:
    for phrase in left_out(template, chat):
        raise BadInput(f"{phrase}; {WAY_OUT}")
    if chat.tools and template.render(chat.messages, chat.tools * 2) == text:
        raise BadInput(f"the template leaves out `tools`; {WAY_OUT}")


# Words


def _texts(value: Any, with_keys: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from [key] * with_keys
            yield from _texts(item, with_keys) if with_keys or key not in _STRUCTURE else ()
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, with_keys)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _first_missing(part: str, text: str) -> str | None:
    """The first of the part's words that does not follow the others in the text, which is in lower case."""

    def look(spelt: str) -> str | None:
        position = 0
        for word in re.findall(r"\w+", _REASONING_TAG.sub(" ", spelt).casefold()):
            if (position := text.find(word, position)) < 0:
                return str(word)
            position += len(word)
        return None

    if part.strip().casefold() in text or (word := look(part)) is None:
        return None
    return word if look(json.dumps(part)) else None


def _labelled_texts(chat: Chat, message: Message, is_earlier: bool) -> Iterator[tuple[str, str]]:
    """The texts of a message, each with what it is."""
    content = message.get("content")
    parts = list(_texts([part["text"] for part in message["content"]] if is_text_parts(content) else content))
    if is_earlier and message["role"] == "assistant":
        parts = [_REASONING.sub("", " ".join(parts))]
    yield from (("text", part) for part in parts)
    for call in message.get("tool_calls", []):
        yield from (("tool call", text) for text in _texts(function_of(call)["name"]))
        yield from (("tool call", text) for text in _texts(decoded(function_of(call).get("arguments")), True))
    for name in _content_fields(chat, message, is_earlier):
        yield from ((f"`{name}`", text) for text in _texts(message[name]))


def _tool_texts(tool: dict[str, Any]) -> list[str]:
    """Templates rewrite a schema in their own notation, so only its outline is looked for."""
    function = function_of(tool)
    parameters = function.get("parameters") if isinstance(function, dict) else None
    names = parameters.get("properties") if isinstance(parameters, dict) else None
    outline = [function.get("name"), function.get("description")] if isinstance(function, dict) else []
    return list(_texts([*outline, *(names if isinstance(names, dict) else ())]))


def check_words(chat: Chat, text: str, spans: list[tuple[int, int]]) -> None:
    """What is to be trained has to be within the trained spans, and the rest anywhere."""
    whole, last = text.casefold(), max(chat.trained)
    answers = [text[start:end].casefold() for start, end in spans]
    trained = [index for index, wanted in chat.trained.items() if wanted]
    own = dict.fromkeys(trained, " ".join(answers))
    # The text beside a tool call may be written after its result, in the next span.
    for place, index in enumerate(trained if len(answers) == len(trained) else ()):
        own[index] = " ".join(answers[place : place + 1 + ("tool_calls" in chat.messages[index])])
    for index, message in enumerate(chat.messages):
        for what, part in _labelled_texts(chat, message, index < last):
            if word := _first_missing(part, own.get(index, whole)):
                fate = "leaves out" if _first_missing(part, whole) else "does not train"
                raise BadInput(
                    f"message {index + 1}: the template {fate} a part of its {what}, at {word[:40]!r}; "
                    f"{WAY_OUT}"
                )
    for number, tool in enumerate(chat.tools or [], 1):
        if any(_first_missing(part, whole) for part in _tool_texts(tool)):
            raise BadInput(f"the template leaves out tool {number} of `tools`, or a part of it; {WAY_OUT}")
    squeezed = "".join(whole.split()) if chat.extras else ""
    for name, value in chat.extras.items():
        if any("".join(part.casefold().split()) not in squeezed for part in _texts(decoded(value))):
            raise refusal(name, "is not a part of the chat, and would be lost")
