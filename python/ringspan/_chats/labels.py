"""Loads a model's tokenizer, and turns a chat into its tokens and their labels."""

import bisect
import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ringspan._chats.messages import Chat
from ringspan._chats.omissions import check_parts, check_words
from ringspan._chats.spans import Span, trained_spans
from ringspan._chats.template import Template, any_of
from ringspan._command import BadInput, Failure, printable, require

IGNORED = -100


@dataclass(frozen=True)
class Labelled:
    text: str
    input_ids: list[int]
    labels: list[int]
    offsets: list[Span]  # of each token in the text
    notes: list[str]  # what the user should know of this chat

    def shown(self) -> str:
        """The text, fit for a terminal, with the trained tokens between ⟦ and ⟧."""
        edges = [0]
        tokens = zip(self.labels, self.offsets, strict=True)
        for trained, run in itertools.groupby(tokens, lambda token: token[0] != IGNORED):
            if trained:
                offsets = [offset for _, offset in run]
                edges += [offsets[0][0], offsets[-1][1]]
        parts = [
            printable(self.text[start:end], keep="\n\t").replace("⟦", r"\u27e6").replace("⟧", r"\u27e7")
            for start, end in itertools.pairwise([*edges, len(self.text)])
        ]
        return "".join(f"⟦{part}⟧" if index % 2 else part for index, part in enumerate(parts))


def load_tokenizer(model: str) -> Any:
    require("prepare", "transformers", "jinja2")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from huggingface_hub.errors import LocalEntryNotFoundError
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # of many types, from three libraries
        kind = Failure if isinstance(error.__cause__, LocalEntryNotFoundError) else BadInput
        cause = str(error).strip().partition("\n")[0]
        raise kind(
            f"{model}: no tokenizer loads; --model takes a folder or a name on the hub: {cause}"
        ) from None
    # From a config.json alone, transformers makes a tokenizer with no words.
    if not getattr(tokenizer, "is_fast", False) or len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise BadInput(f"{model}: has no tokenizer that tells where its tokens lie; add a tokenizer.json")
    return tokenizer


class Labeller:
    def __init__(self, model: str, template_file: Path | None) -> None:
        try:
            self.source = template_file.read_text("utf-8-sig") if template_file else None
        except (OSError, UnicodeError) as error:
            raise BadInput(f"{template_file}: --chat-template takes a Jinja file in UTF-8: {error}") from None
        self.tokenizer = load_tokenizer(model)
        if not template_file and not self.tokenizer.chat_template:
            raise BadInput(
                f"{model}: has no chat template, as is usual for a base model; give --chat-template FILE"
            )
        added = self.tokenizer.added_tokens_decoder.values()
        self.special = any_of([token.content for token in added if token.special])
        self.templates: dict[str, Template] = {}
        try:
            self.template_for(None)
        except ValueError as error:
            raise BadInput(f"{template_file or model}: {error}") from None

    def template_for(self, tools: list[Any] | None) -> Template:
        """A model may have a second one for chats with tools."""
        source = self.tokenizer.get_chat_template(self.source, tools)
        if source not in self.templates:
            self.templates[source] = Template(self.tokenizer, source)
        return self.templates[source]

    def label(self, chat: Chat) -> Labelled:
        template = self.template_for(chat.tools)
        chat, text = template.fit(chat)
        check_parts(template, chat, text)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadInput(
                f"the text has {text[error.start]!a}, half of a surrogate pair; remove it"
            ) from None
        spans = trained_spans(template, chat, text)
        check_words(chat, text, spans)
        # The template has written any BOS.
        tokens = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, offsets = tokens["input_ids"], tokens["offset_mapping"]
        trained, straddling = _trained_tokens(text, offsets, spans)
        if not any(trained[1:]):
            raise BadInput(
                "no token of this chat is the assistant's, so there is nothing to learn; remove it"
            )
        notes = ["a token joins an answer's edge to the template's text, and is not trained"] * straddling
        if self.special.search(json.dumps([chat.messages, chat.tools], ensure_ascii=False, default=str)):
            notes.append("a message spells out a special token, which becomes that token")
        if getattr(self.tokenizer, "sanitize_control_tokens", False):
            reference = self.tokenizer.apply_chat_template(
                chat.messages, chat.tools, chat_template=template.source
            )
            if reference["input_ids"] != ids:
                raise BadInput(
                    "a message spells out a control token, which this tokenizer escapes; remove it"
                )
        labels = [token if wanted else IGNORED for token, wanted in zip(ids, trained, strict=True)]
        return Labelled(text, ids, labels, offsets, notes)


def _trained_tokens(text: str, offsets: list[Span], spans: list[Span]) -> tuple[list[bool], bool]:
    """A token across a span's edge is trained if only white space lies outside, as in "Assistant: Yes".

    Also tells whether this has cost an answer a character that is not white space.
    """
    trained, straddling = [False] * len(offsets), False
    for start, end in spans:
        # Some tokenizers trim a token of spaces to no width, at its end.
        for index in range(bisect.bisect_right(offsets, start, key=lambda offset: offset[1]), len(offsets)):
            left, right = offsets[index]
            if left >= end and right > end:
                break
            trained[index] = not (text[left:start] + text[end:right]).strip()
            straddling |= not trained[index] and bool(text[max(left, start) : min(right, end)].strip())
    return trained, straddling
