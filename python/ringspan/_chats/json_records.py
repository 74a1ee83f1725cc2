"""Streams records from JSON text, each with the line on which it starts.

JSON Lines are read with the standard library. Arrays, and records that span lines or share one, need a
streaming parser, which is ijson.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

from ringspan._command import SAVE_AS_UTF8, BadInput, require

Located = tuple[str, Any]  # where a record stands, as "file:line", and the record

_BOM = "\ufeff"  # files that were joined also have one at the start of later lines
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # a zero byte, as in UTF-16, or a byte that did not decode
_ESCAPE = re.compile(
    r"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(\\u[dD][89a-fA-F]..)"
)  # \\, a pair, or half of one
_PAIR_LENGTH = 12
_CHUNK = 1 << 16  # the characters that are read at once, unless a line ends first
_LONGEST = 1 << 26  # the most characters of a record
_DEEPEST = 500  # the most levels of nesting in a record, which other code walks by recursion
_NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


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
        yield from _streamed_records(path, itertools.chain([(line, text)], chunks))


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


def _without_half_pairs(path: Path, chunks: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Refuses half of a surrogate pair, which ijson would silently turn into another character."""
    rest = ""  # the end of a full chunk, where an escape may be cut
    for line, text in chunks:
        both = rest + text
        end = len(both) - _PAIR_LENGTH * (len(text) >= _CHUNK - 1 and not text.endswith("\n"))
        for found in _ESCAPE.finditer(both):
            if found.start() < end and found[1]:
                raise BadInput(f"{path}:{line}: the text has {found[1]}, half of a surrogate pair; remove it")
            end = max(end, found.end()) if found.start() < end else end
        rest = both[end:]
        yield line, text


def _parse(chunks: Iterator[tuple[int, str]]) -> Iterator[tuple[int, int, list[tuple[str, Any]]]]:
    """Yields each chunk's line, its length and its ijson events. ijson reports no lines, so it is fed one
    chunk at a time. A syntax error becomes a last event, "error", so that the records before it are still
    read."""
    import ijson

    events = ijson.sendable_list()
    parser = ijson.get_backend("yajl2_c").basic_parse_coro(events, multiple_values=True)
    line = 0
    try:
        for line, text in chunks:
            if text:  # the parser would take an empty chunk for the end of the file
                parser.send(text.encode())
                yield line, len(text), events
                events.clear()
        parser.close()
    except ijson.JSONError as error:
        events.append(("error", str(error).partition("\n")[0].partition("error: ")[2].rstrip(".")))
    except SystemError:  # how ijson reports an integer with more digits than Python converts
        events.append(("error", "a huge number"))
    finally:
        with contextlib.suppress(ijson.JSONError, SystemError):  # reading may stop in the middle of a value
            parser.close()
    yield line, 0, events


def _streamed_records(path: Path, chunks: Iterator[tuple[int, str]]) -> Iterator[Located]:
    """Builds one record at a time from arrays of records, or from records that span lines or share one."""
    require("prepare", "ijson")
    import ijson

    number: int | None = None  # of the last record, while an array of records is open
    first_line = length = depth = 0  # of the record that is being built
    for line, chunk_length, events in _parse(_without_half_pairs(path, chunks)):
        if depth and (length := length + chunk_length) > _LONGEST:
            raise _too_long(f"{path}:{first_line}")
        for kind, value in events:
            if depth == 0:
                if kind == ("start_array" if number is None else "end_array"):
                    number = 0 if number is None else None
                    continue
                builder, first_line, length = ijson.ObjectBuilder(), line, 0
            if kind == "error":
                if depth == 0 and number is not None and value == "premature EOF":
                    raise BadInput(f"{path}:{line}: the array has no end; is the file cut?")
                raise _not_json(f"{path}:{first_line}", value + f", on line {line}" * (line != first_line))
            builder.event(kind, float(value) if type(value) is Decimal else value)
            depth += _NESTING.get(kind, 0)
            if depth > _DEEPEST:
                raise _too_complex(f"{path}:{first_line}")
            if depth == 0:
                number = None if number is None else number + 1
                yield f"{path}:{first_line}" + (f": record {number}" if number else ""), builder.value


def _not_json(where: str, cause: str) -> BadInput:
    if cause.startswith(("invalid char in", "malformed number")):
        cause += "; NaN and Infinity can be read from JSON Lines only"
    return BadInput(f"{where}: not JSON ({cause}); give JSON Lines, a JSON array or Parquet")


def _too_long(where: str) -> BadInput:
    return BadInput(f"{where}: the record is over the limit of {_LONGEST} characters; split or remove it")


def _too_complex(where: str) -> BadInput:
    return BadInput(f"{where}: the record is nested too deeply or has a huge number; remove it")
