"""Finds the characters of a rendered chat that the assistant wrote.

Searching for an answer's text fails when it is empty, trimmed or also stands elsewhere. Rendering the chat up
to each turn fails when the template rewrites earlier turns. So one answer at a time is swapped for a probe,
in the whole chat: what precedes the probe and what follows its end-of-turn token must stay as they were, and
the turn is what lies between them.
"""

import dataclasses
import itertools
import re

from ringspan._chats.messages import Chat
from ringspan._chats.omissions import left_out
from ringspan._chats.template import PROBE, Template
from ringspan._command import BadInput

Span = tuple[int, int]

_MARK = re.compile(r"(\{%[-+]?\s*)((?:end)?generation)(\s*[-+]?%\})")
_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_ADD_MARKS = (
    "put {% generation %} marks around each answer in a copy of it, and give that with --chat-template"
)


def trained_spans(template: Template, chat: Chat, text: str) -> list[Span]:
    """In order, each from after the role's header through the end-of-turn token."""
    has_marks = _MARK.search(_COMMENT.sub("", template.source))
    marked = _marked_spans(template, chat, text) if has_marks else None
    if marked is not None and all(chat.trained.values()):
        return marked
    spans = marked if marked is not None else [_turn(template, chat, text, index) for index in chat.trained]
    if len(spans) != len(chat.trained):
        raise BadInput(
            f"the template marks {len(spans)} span(s) for {len(chat.trained)} assistant turns, "
            f"so it is unclear which to leave untrained; {_ADD_MARKS}"
        )
    if any(earlier[1] > later[0] for earlier, later in itertools.pairwise(spans)):
        raise BadInput(f"the template merges or reorders the assistant's turns; {_ADD_MARKS}")
    return list(itertools.compress(spans, chat.trained.values()))


def _turn(template: Template, chat: Chat, text: str, index: int) -> Span:
    for method in (_by_swapping, _by_appending):
        try:
            if span := method(template, chat, text, index):
                return span
        except BadInput:  # the template does not take the changed chat
            continue
    raise BadInput(f"message {index + 1}: where the template starts and ends it is unclear; {_ADD_MARKS}")


def _by_swapping(template: Template, chat: Chat, text: str, index: int) -> Span | None:
    messages = list(chat.messages)
    messages[index] = {"role": "assistant", "content": PROBE}
    if "name" in chat.messages[index]:  # which may stand in the header
        messages[index]["name"] = chat.messages[index]["name"]
    parts = template.render(messages, chat.tools).split(PROBE)
    if "tool_calls" in chat.messages[index] and left_out(
        template, dataclasses.replace(chat, messages=messages)
    ):
        return None  # the results went with the call, and would be taken for a part of it
    if len(parts) != 2:
        return None
    before, after = parts[0].removesuffix(template.lead), parts[1]
    endings = (template.last_ending, template.ending)
    rest = next((after[len(ending) :] for ending in endings if after.startswith(ending)), None)
    if rest is None or not text.startswith(before) or not text[len(before) :].endswith(rest):
        return None
    return len(before), len(text) - len(rest)


def _by_appending(template: Template, chat: Chat, text: str, index: int) -> Span | None:
    """For a tool call that cannot be swapped, since its result refers to it: what it adds to the chat."""
    if "tool_calls" not in chat.messages[index]:
        return None
    before = template.render(chat.messages[:index], chat.tools, prompt=True)
    before += "" if template.prompts else template.header
    through = template.render(chat.messages[: index + 1], chat.tools)
    turn = through[len(before) :]
    last_token = _through_last_token(template, turn)
    if not through.startswith(before) or not last_token:
        return None
    turn = turn[: _end_of_turn(template, turn) or last_token]
    if text.startswith(before + turn):
        return len(before), len(before) + len(turn)
    return (text.index(turn), text.index(turn) + len(turn)) if text.count(turn) == 1 else None


def _through_last_token(template: Template, text: str) -> int:
    """The text's length without white space at its end, if it ends in an added token, or else 0."""
    end = max((token.end() for token in template.added.finditer(text)), default=0)
    return 0 if text[end:].strip() else end


def _end_of_turn(template: Template, text: str) -> int:
    """Where the text's last end-of-turn token ends, or 0."""
    tokens = [
        found[-1]
        for each in (template.ending, template.last_ending)
        if (found := template.added.findall(each))
    ]
    return max((text.rindex(token) + len(token) for token in tokens if token in text), default=0)


def _marked_spans(template: Template, chat: Chat, text: str) -> list[Span]:
    """The marks are made to print themselves: transformers' own offsets are wrong for one inside a macro."""
    source = _MARK.sub(rf'\1print "{PROBE}"\3', template.source)
    parts = template.render(chat.messages, chat.tools, source=source).split(PROBE)
    if "".join(parts) != text or len(parts) % 2 == 0 or len(parts) == 1:
        raise BadInput(
            "the template's {% generation %} marks enclose nothing, or text that it changes later; "
            "correct or remove them in a copy, and give that with --chat-template"
        )
    edges = list(itertools.accumulate(map(len, parts[:-1])))
    spans: list[Span] = []
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        if spans and spans[-1][1] == start and not text.startswith(template.header or PROBE, start):
            start = spans.pop()[0]
        spans.append((start, end))
    if len(spans) > len(chat.trained):  # marks around what only some turns have may stand in any role's
        spans = [
            (start, end) for start, end in spans if start < end or text.endswith(template.header, 0, start)
        ]
    limits = [start for start, _ in spans[1:]] + [len(text)]
    return [_tidied(template, text, *span, limit) for span, limit in zip(spans, limits, strict=True)]


def _tidied(template: Template, text: str, start: int, end: int, next_start: int) -> Span:
    """Marks often take in the header or the line break after the turn, or stop short of its last token."""
    # A generation prompt may go on to open a block of reasoning, which not every turn has.
    headers = (template.header, "".join(template.header.partition("\n")[:2]))
    start += next((len(header) for header in headers if text.startswith(header, start, end)), 0)
    marked = text[start:end]
    if (closed := _end_of_turn(template, marked)) and not template.added.sub("", marked[closed:]).strip():
        return start, start + closed
    for ending in filter(None, (template.last_ending, template.last_ending.lstrip(), template.ending)):
        if text.startswith(ending, end):
            return start, end + len(ending)
    if closed := _through_last_token(template, marked):  # tool calls may have an end of their own
        return start, start + closed
    if _end_of_turn(template, text[end:next_start]):
        raise BadInput(f"the template's marks stop before the end-of-turn token; {_ADD_MARKS}")
    return start, end
