"""A chat template: renders chats, and finds out from a few made-up ones how it frames an answer."""

import dataclasses
import itertools
import json
import re
from collections.abc import Callable
from typing import Any

from ringspan._chats.messages import Chat, Message, decoded, is_text_parts
from ringspan._command import BadInput

# Stands in for a text. It has only letters and digits, which templates neither trim nor escape.
PROBE = "q7ringspanprobe"
WAY_OUT = "change the chat, or give another template with --chat-template FILE"


def any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _shared_start(*texts: str) -> str:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    return "".join(column[0] for column in columns)


def _through_first(tokens: re.Pattern[str], text: str) -> str:
    found = tokens.search(text)
    return text[: found.end()] if found else ""


class Template:
    header: str  # what the generation prompt adds; if the template has none, what stands in its place
    prompts: bool  # whether it has one
    lead: str  # between the header and a last answer's text: a space, or an empty block of reasoning
    last_ending: str  # from a last answer's text through its end-of-turn token
    ending: str  # the same for an earlier answer; empty if only the whole chat gets such a token
    takes_parts: bool

    def __init__(self, tokenizer: Any, source: str) -> None:
        self.tokenizer, self.source = tokenizer, source
        self.added = any_of([token for token in tokenizer.get_added_vocab() if token.strip()])
        question = {"role": "user", "content": f"{PROBE}Q"}
        answer = {"role": "assistant", "content": f"{PROBE}A"}
        answered = self.render([question, answer])
        if answered.count(f"{PROBE}Q") != 1 or answered.count(f"{PROBE}A") != 1:
            raise BadInput("the template does not write each message once; give another with --chat-template")
        before, after = answered.split(f"{PROBE}A")
        asked = self.render([question])
        self._learn_start(asked, self.render([question], prompt=True), before)
        try:
            between = self.render([question, answer] * 2).split(f"{PROBE}A")[1].split(f"{PROBE}Q")[0]
        except (BadInput, IndexError):  # a template for one exchange
            between = after
        self._learn_end(asked.partition(f"{PROBE}Q")[2], between, after)
        parts = [
            {**each, "content": [{"type": "text", "text": each["content"]}]} for each in (question, answer)
        ]
        try:
            self.takes_parts = self.render(parts).split() == answered.split()
        except BadInput:
            self.takes_parts = False

    def _learn_start(self, asked: str, prompted: str, before: str) -> None:
        self.prompts = prompted != asked
        shared = len(_shared_start(asked, prompted, before))
        # Two different tokens may begin alike, as EOS and a header do.
        shared = next(
            (t.start() for t in self.added.finditer(before) if t.start() < shared < t.end()), shared
        )
        opening = before[shared:]
        if self.prompts and before.startswith(prompted):
            self.lead = before[len(prompted) :]
        else:
            self.lead = "" if opening.strip() else opening
        self.header = opening.removesuffix(self.lead)

    def _learn_end(self, after_question: str, between: str, after: str) -> None:
        closes_question = self.added.match(after_question)
        known = [self.tokenizer.eos_token, closes_question and closes_question[0]]
        stops = any_of([token for token in known if token])
        always = _shared_start(between, after)  # without an EOS that only the whole chat gets
        endings = (_through_first(tokens, text) for text in (always, after) for tokens in (stops, self.added))
        self.last_ending = next(filter(None, endings), "")
        if not self.last_ending:
            raise BadInput(
                f"the template ends an answer with {after!r}, without a special token of this tokenizer, so "
                "the model could not learn to stop; give one that writes eos_token with --chat-template FILE"
            )
        same = between.startswith(self.last_ending)
        self.ending = self.last_ending if same else _through_first(stops, between)

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False, source: str = ""
    ) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                tools,
                chat_template=source or self.source,
                add_generation_prompt=prompt,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadInput(f"the template fails with {type(error).__name__}: {error}; {WAY_OUT}") from None
        return text

    def fit(self, chat: Chat) -> tuple[Chat, str]:
        """The chat in a form that the template takes, which is the given one if possible, and its text."""
        if not self.takes_parts:
            chat = _changed(chat, _with_joined_parts)
        if any("tool_calls" in message for message in chat.messages):
            chat = self._fit_calls(chat)
        return chat, self.render(chat.messages, chat.tools)

    def _fit_calls(self, chat: Chat) -> Chat:
        """OpenAI's calls have no content, and arguments in a string. Templates may fail on either, and many
        write such a string otherwise than the object that it spells."""

        def text_of(chat: Chat) -> str | None:
            try:
                return self.render(chat.messages, chat.tools)
            except BadInput:
                return None

        for form in (chat, _changed(chat, lambda message: {"content": "", **message})):
            parsed = _with_arguments(form, decoded)
            if (text := text_of(parsed)) is not None:
                spelt = _with_arguments(
                    parsed, lambda each: json.dumps(each, ensure_ascii=False, default=str)
                )
                return form if text_of(spelt) == text else parsed
            if text_of(form) is not None:
                break
        return form


def _changed(chat: Chat, change: Callable[[Message], Message]) -> Chat:
    return dataclasses.replace(chat, messages=[change(message) for message in chat.messages])


def _with_joined_parts(message: Message) -> Message:
    if not is_text_parts(message.get("content")):
        return message
    return {**message, "content": "".join(part["text"] for part in message["content"])}


def with_calls(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    calls = [
        {**call, "function": change(call["function"])} if call.get("function") else change(call)
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


def _with_arguments(chat: Chat, change: Callable[[Any], Any]) -> Chat:
    def changed_call(call: dict[str, Any]) -> dict[str, Any]:
        return {**call, "arguments": change(call.get("arguments") or {})}

    return _changed(chat, lambda each: with_calls(each, changed_call) if "tool_calls" in each else each)
