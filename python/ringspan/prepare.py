"""Turns chats into input_ids and labels, with the model's chat template and loss on the assistant's turns."""

import argparse
import contextlib
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ringspan._chats.folders import SPLITS, find_files
from ringspan._chats.labels import IGNORED, Labelled, Labeller
from ringspan._chats.marks import check_shapes
from ringspan._chats.messages import parse_chat
from ringspan._chats.records import read_records
from ringspan._command import BadInput, exit_code, new_file, printable, say, tell
from ringspan._fields import Fields

PROGRESS_SECONDS = 10


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m ringspan.prepare", description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a folder, or a name on the Hugging Face hub")
    add(
        "--data",
        required=True,
        nargs="+",
        action="extend",
        type=Path,
        metavar="FILE",
        help="JSON Lines or JSON arrays, also in gzip or zstd; Parquet; or folders of these",
    )
    add("--split", choices=SPLITS, default="train", help="of a folder whose files are named by their splits")
    add(
        "--field",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=MEANING",
        help="read a field as another, such as dialog=messages; NAME=ignore if it is harmless",
    )
    add("--out", type=Path, metavar="FILE", help="a new .jsonl file; default: standard output")
    add(
        "--show",
        type=int,
        default=0,
        metavar="N",
        help="print the first N chats with the trained spans marked",
    )
    add("--chat-template", type=Path, metavar="FILE", help="a Jinja template, in place of the model's")
    add("--skip-refused", action="store_true", help="name and leave out a chat that is refused, and go on")
    options = parser.parse_args(arguments)
    if options.show < 0:
        parser.error("--show must be 0 or more")
    if options.out and options.out.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        parser.error("--out must end in .jsonl, or `ringspan train` would not read it as records")
    try:
        options.fields = Fields(
            {name: known for name, _, known in (each.rpartition("=") for each in options.field)}
        )
    except ValueError as error:
        parser.error(f"--field takes NAME=MEANING: {error}")
    return options


@dataclass
class Summary:
    chats: int = 0
    skipped: int = 0
    unwanted: int = 0
    tokens: int = 0
    trained: int = 0
    longest: int = 0
    longest_at: str = ""
    notes: Counter[str] = field(default_factory=Counter)
    first_noted_at: dict[str, str] = field(default_factory=dict)

    def add(self, where: str, chat: Labelled) -> None:
        self.chats += 1
        self.tokens += len(chat.labels)
        self.trained += len(chat.labels) - chat.labels.count(IGNORED)
        if len(chat.labels) > self.longest:
            self.longest, self.longest_at = len(chat.labels), where
        for note in chat.notes:
            self.notes[note] += 1
            self.first_noted_at.setdefault(note, where)

    def lines(self) -> Iterator[str]:
        for note, count in self.notes.items():
            yield f"in {count} chat(s), first at {self.first_noted_at[note]}, {note}"
        if self.unwanted:
            yield f"{self.unwanted} of the records are marked as not for training, and are left out"
        skipped = f" ({self.skipped} more skipped)" if self.skipped else ""
        yield (
            f"{self.chats} chat(s){skipped}, {self.tokens} tokens, "
            f"{self.trained} of them trained ({self.trained / self.tokens:.1%})"
        )
        yield f"the longest has {self.longest} tokens ({self.longest_at}); give train at least that --seq-len"


def labelled_chats(
    options: argparse.Namespace, files: list[Path], labeller: Labeller, summary: Summary
) -> Iterator[tuple[str, Labelled]]:
    for where, record in (located for file in files for located in read_records(file, options.fields)):
        try:
            if (parsed := parse_chat(record, options.fields)) is None:
                summary.unwanted += 1
                continue
            chat = labeller.label(parsed)
            check_shapes(
                record, options.fields, [each["role"] for each in parsed.messages], len(chat.input_ids)
            )
        except (BadInput, RecursionError) as error:
            cause = error if isinstance(error, BadInput) else "the record is nested too deeply; remove it"
            if not options.skip_refused:
                raise BadInput(f"{where}: {cause} (--skip-refused leaves such chats out)") from None
            say("prepare", f"skipped {where}: {cause}")
            summary.skipped += 1
        else:
            summary.add(where, chat)
            yield where, chat
    if not summary.chats:
        cause = f"{summary.unwanted} are marked as not for training" if summary.unwanted else "check --data"
        raise BadInput(f"{', '.join(map(str, options.data))}: no chat to train on; {cause}")


def prepare(options: argparse.Namespace) -> None:
    summary, last_progress = Summary(), time.monotonic()
    only_looking = options.show and not options.out and sys.stdout.isatty()  # ids would scroll the chats away
    with new_file(options.out) if options.out else contextlib.nullcontext(sys.stdout.buffer) as out:
        files = [file for path in options.data for file in find_files(path, options.split)]
        labeller = Labeller(options.model, options.chat_template)
        for where, chat in labelled_chats(options, files, labeller, summary):
            if summary.chats <= options.show:
                tell(f"--- {printable(where)}, trained between ⟦ and ⟧\n{chat.shown()}")
            if not only_looking:
                record: dict[str, object] = {"input_ids": chat.input_ids, "labels": chat.labels}
                if labeller.source and summary.chats == 1:  # for `train` to save with the model
                    record["chat_template"] = labeller.source
                out.write(json.dumps(record, separators=(",", ":")).encode() + b"\n")
            if time.monotonic() - last_progress > PROGRESS_SECONDS:
                say("prepare", f"{summary.chats} chats so far, at {where}")
                last_progress = time.monotonic()
    for line in summary.lines():
        say("prepare", line)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    return exit_code("prepare", lambda: prepare(options))


if __name__ == "__main__":
    sys.exit(main())
