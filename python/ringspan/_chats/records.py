"""Streams records from JSON Lines, JSON arrays and Parquet. A file's first bytes tell which it is."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ringspan._command import BadInput, require
from ringspan._fields import IGNORE, UNKNOWN, Fields

Located = tuple[str, Any]  # where a record stands, as "file:line", and the record

_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or one that is skipped
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files that were joined have byte order marks inside
_UNDECODED = re.compile("[\udc80-\udcff]")
_CHUNK = 1 << 16
_LONGEST = 1 << 26  # characters of a record


def read_records(path: Path, fields: Fields) -> Iterator[Located]:
    """Of a Parquet file, columns that can only be metadata are not read."""
    try:
        with path.open("rb") as file:
            magic, stream = file.peek(4)[:4], file
            if magic == b"PAR1":
                yield from _parquet_records(path, fields)
                return
            if magic.startswith(b"\x1f\x8b"):
                stream = io.BufferedReader(gzip.GzipFile(fileobj=file))
            elif _ZSTD.match(magic):
                require("prepare", "pyarrow")
                import pyarrow

                stream = io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
            encoding = json.detect_encoding(stream.peek(4)[:4])
            with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
                yield from _JsonStream(path, text).records()
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"{error}; is the file cut or damaged?"
        raise BadInput(f"{path}: cannot be read: {cause}") from None


def _parquet_records(path: Path, fields: Fields) -> Iterator[Located]:
    require("prepare", "pyarrow")
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            columns = [
                column.name
                for column in file.schema_arrow
                if (meaning := fields.meaning(column.name)) != IGNORE
                and (meaning != UNKNOWN or pyarrow.types.is_nested(column.type))
            ]
            batches = file.iter_batches(64, columns=columns or None)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
            for number, row in enumerate(rows, 1):
                yield f"{path}: row {number}", _without_nulls(row)
    except pyarrow.ArrowException as error:
        raise OSError(str(error)) from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each struct the fields of all others in its column: one tool's arguments to another."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


class _JsonStream:
    """One JSON value after another, or arrays of them, with little more than one value in memory."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = path, file
        self.text, self.position, self.line = "", 0, 1

    def records(self) -> Iterator[Located]:
        while first := self.peek():
            if first == "[":
                yield from self.array()
            else:
                yield f"{self.path}:{self.line}", self.value()

    def array(self) -> Iterator[Located]:
        self.advance(self.position + 1)
        number = 0
        while (following := self.peek()) != "]":
            if not following:
                raise self.bad("the array has no end; is the file cut?")
            if number:
                if following != ",":
                    raise self.bad("not JSON: put a comma between the array's records")
                self.advance(self.position + 1)
                self.peek()
            number += 1
            yield f"{self.path}:{self.line}: record {number}", self.value()
        self.advance(self.position + 1)

    def value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                # An error near the end may be a number, word or escape that the last read has cut.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (cut and self.read_more()):
                    line = self.line + self.text.count("\n", self.position, error.pos)
                    later = f", on line {line}" if line != self.line else ""
                    raise self.bad(
                        f"not JSON ({error.msg.removesuffix(' at')}{later}); "
                        "give JSON Lines, a JSON array or Parquet"
                    ) from None
            except (RecursionError, ValueError):
                raise self.bad("the record is nested too deeply or has a huge number; remove it") from None
        if undecoded := _UNDECODED.search(self.text, self.position, end):
            self.advance(undecoded.start())
            raise self.bad(f"byte {ord(undecoded[0]) & 0xFF:#x} is not UTF-8; save the file as UTF-8")
        self.advance(end)
        return value

    def peek(self) -> str:
        """Goes to the next character that is not white space. At the end there is none."""
        while not (found := _NOT_SPACE.search(self.text, self.position)):
            self.advance(len(self.text))
            if not self.read_more():
                return ""
        self.advance(found.start())
        return found[0]

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def read_more(self) -> bool:
        """Doubles what is held, so that a long record is parsed only a few times."""
        if len(self.text) - self.position >= _LONGEST:
            raise self.bad(f"the record is over the limit of {_LONGEST} characters; split or remove it")
        more = self.file.read(max(_CHUNK, len(self.text) - self.position))
        if more:
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)

    def bad(self, cause: str) -> BadInput:
        return BadInput(f"{self.path}:{self.line}: {cause}")
