"""Streams records from JSON text: JSON Lines, arrays of records, and records that span lines or share one.

The standard library parses each record, because ijson's C backend refuses the NaN that Python writes, and
silently changes half of a surrogate pair.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ringspan._command import SAVE_AS_UTF8, BadInput

Located = tuple[str, Any]  # where a record stands, as "file:line", and the record

_NOT_SPACE = re.compile(r"[^\s\ufeff]|\Z")  # files that were joined have byte order marks inside
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # a zero byte, as in UTF-16, or a byte that did not decode
_BLOCK = 1 << 16  # the fewest characters that are read at once
_LONGEST = 1 << 26  # the most characters of a record
_MARGIN = 16  # a parse that stops this near a block's end may have met a cut number, word or escape
_DECODER = json.JSONDecoder()


def read_json(path: Path, file: TextIO) -> Iterator[Located]:
    """`file` decodes with errors="surrogateescape". Each step takes text[start:end], which is a record, or a
    bracket or comma of an array of records."""
    text, start, end, line = "", 0, 0, 1
    punctuation, number = "[", 0  # what may come next, and the records so far in an open array
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        first, start, end, problem = found[0], found.start(), found.end(), ""
        try:
            if first not in punctuation:
                record, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            problem, end = error.msg, len(text) if error.msg.startswith("Unterminated") else error.pos
        except (RecursionError, ValueError):
            raise BadInput(
                f"{path}:{line}: the record is nested too deeply or has a huge number; remove it"
            ) from None

        if end > len(text) - _MARGIN and (longer := _extended(text[start:], file, path, line)):
            text, start, end = longer, 0, 0
        elif not first and punctuation == "[":
            return
        elif not first or (problem and end == len(text)):
            raise BadInput(
                f"{path}:{line}: the {'record' if first else 'array'} has no end; is the file cut?"
            )
        elif first in punctuation:
            punctuation, number = ("[", 0) if first == "]" else ("]", number)
        elif problem or punctuation == ",]":
            raise _not_json(path, line, problem or "Expecting ','", text, start, end if problem else start)
        elif punctuation == "[":
            yield f"{path}:{line}", record
        else:
            punctuation, number = ",]", number + 1
            yield f"{path}:{line}: record {number}", record


def _extended(held: str, file: TextIO, path: Path, line: int) -> str:
    """Returns `held`, which starts on `line`, with more of the file, or nothing at the file's end. It doubles
    the text, so that a long record takes linear time."""
    if len(held) > _LONGEST + _MARGIN:
        raise BadInput(
            f"{path}:{line}: the record is over the limit of {_LONGEST} characters; split or remove it"
        )
    more = file.read(max(_BLOCK, min(len(held), _LONGEST - len(held))))
    if found := _NOT_UTF8.search(more):
        line += (held + more[: found.start()]).count("\n")
        raise BadInput(f"{path}:{line}: byte {ord(found[0]) & 0xFF:#04x} is not UTF-8 text; {SAVE_AS_UTF8}")
    return more and held + more


def _not_json(path: Path, line: int, problem: str, text: str, start: int, at: int) -> BadInput:
    """A record that lacks its end is only found out on a later line, so both lines are named."""
    later = line + text.count("\n", start, at)
    cause = f"{problem.removesuffix(' at')} on line {later}, before {text[at : at + _MARGIN]!r}"
    return BadInput(f"{path}:{line}: not JSON ({cause}); give JSON Lines, a JSON array or Parquet")
