"""Streams records from JSON text, each with the line on which it starts.

JSON Lines are read with the standard library. Arrays, and records that span lines or share one, need a
streaming parser, which is ijson.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ringspan._command import SAVE_AS_UTF8, BadInput, require

Located = tuple[str, Any]  # where a record stands, as "file:line", and the record

_BOM = "\ufeff"  # files that were joined also have one at the start of later lines
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # a zero byte, as in UTF-16, or a byte that did not decode
_CHUNK = 1 << 16  # the characters that are read at once, unless a line ends first
_LONGEST = 1 << 26  # the most characters of a record
_DEEPEST = 500  # the most levels of nesting in a record, which other code walks by recursion


def read_json(path: Path, file: TextIO) -> Iterator[Located]:
    """`file` decodes with errors="surrogateescape". At the first line that is not one whole record, ijson
    takes over the rest of the file."""
    chunks = _chunks(path, file)
    for line, text in chunks:
        if not text.strip():
            continue
        if text.lstrip().startswith("{"):
            text = _whole_line(f"{path}:{line}", text, chunks)
            try:
                record = json.loads(text)
            except json.JSONDecodeError as error:
                if error.msg != "Extra data" and text[error.pos :].strip():
                    raise _not_json(f"{path}:{line}", error.msg.removesuffix(" at")) from None
            except (RecursionError, ValueError):
                raise _too_complex(f"{path}:{line}") from None
            else:
                yield f"{path}:{line}", record
                continue
        yield from _streamed_records(path, _events(itertools.chain([(line, text)], chunks)))


def _chunks(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. A long line, which may be a whole array, comes in several chunks."""
    line, starts_line = 1, True
    while text := file.readline(_CHUNK):
        if found := _NOT_UTF8.search(text):
            raise BadInput(
                f"{path}:{line}: byte {ord(found[0]) & 0xFF:#04x} is not UTF-8 text; {SAVE_AS_UTF8}"
            )
        yield line, text.removeprefix(_BOM) if starts_line else text
        starts_line = text.endswith("\n")
        line += starts_line


def _whole_line(where: str, start: str, chunks: Iterator[tuple[int, str]]) -> str:
    parts, length = [start], len(start)
    while not parts[-1].endswith("\n") and (chunk := next(chunks, None)):
        parts.append(chunk[1])
        if (length := length + len(chunk[1])) > _LONGEST:
            raise _too_long(where)
    return "".join(parts)


class _Event(NamedTuple):
    line: int
    characters: int  # read so far
    kind: str  # one of ijson's events, "chunk" after each chunk, or "error" with the cause as the value
    value: Any


def _events(chunks: Iterator[tuple[int, str]]) -> Iterator[_Event]:
    """ijson reports no lines, so it is fed one chunk at a time."""
    require("prepare", "ijson")
    import ijson

    found = ijson.sendable_list()
    # The C backend would silently turn half of a surrogate pair into "?", and refuse integers beyond 64 bits.
    parser = ijson.get_backend("python").basic_parse_coro(found, multiple_values=True, use_float=True)
    line = characters = 0
    try:
        for line, text in chunks:
            if text:  # the parser takes no bytes for the end of the file
                parser.send(text.encode())
            characters += len(text)
            yield from (_Event(line, characters, *event) for event in (*found, ("chunk", None)))
            found.clear()
        parser.close()
    except (ijson.JSONError, json.JSONDecodeError) as error:
        found.append(("error", re.sub(r" at( \d+)?$", "", getattr(error, "msg", str(error)))[:80]))
    finally:
        with contextlib.suppress(ijson.JSONError):  # if reading stops in the middle of a value
            parser.close()
    yield from (_Event(line, characters, *event) for event in found)


def _streamed_records(path: Path, events: Iterator[_Event]) -> Iterator[Located]:
    """Builds one record at a time from arrays of records, or from records that span lines or share one."""
    number = None  # of the last record, while an array is open
    for event in events:
        where = f"{path}:{event.line}"
        if event.kind == "start_array" and number is None:
            number = 0
        elif event.kind == "end_array":
            number = None
        elif event.kind == "error":
            if number is not None and event.value == "Incomplete JSON content":
                raise BadInput(f"{where}: the array has no end; is the file cut?")
            raise _not_json(where, event.value)
        elif event.kind != "chunk":
            record = _build_record(where, event, events)
            number = None if number is None else number + 1
            yield where if number is None else f"{where}: record {number}", record


def _build_record(where: str, first: _Event, events: Iterator[_Event]) -> Any:
    import ijson

    builder, depth = ijson.ObjectBuilder(), 0
    for event in itertools.chain([first], events):
        if event.kind == "error":
            raise _not_json(where, event.value + f", on line {event.line}" * (event.line != first.line))
        if event.characters - first.characters > _LONGEST:
            raise _too_long(where)
        if event.kind != "chunk":
            builder.event(event.kind, event.value)
            depth += event.kind.startswith("start_") - event.kind.startswith("end_")
        if depth > _DEEPEST:
            raise _too_complex(where)
        if depth == 0:
            break
    return builder.value


def _not_json(where: str, cause: str) -> BadInput:
    if re.match(r"Unexpected symbol '(N'|I'|-|\d)", cause):
        cause += "; NaN, Infinity and numbers that overflow can be read from JSON Lines only"
    return BadInput(f"{where}: not JSON ({cause}); give JSON Lines, a JSON array or Parquet")


def _too_long(where: str) -> BadInput:
    return BadInput(f"{where}: the record is over the limit of {_LONGEST} characters; split or remove it")


def _too_complex(where: str) -> BadInput:
    return BadInput(f"{where}: the record is nested too deeply or has a huge number; remove it")
