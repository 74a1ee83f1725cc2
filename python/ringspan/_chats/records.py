"""Streams records from JSON Lines, JSON arrays and Parquet. A file's first bytes tell which it is."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ringspan._chats.json_records import Located, read_json
from ringspan._command import BadInput, require
from ringspan._fields import IGNORE, UNKNOWN, Fields

_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or one that is skipped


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
            with io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape") as text:
                yield from read_json(path, text)
    except (OSError, EOFError, zlib.error) as error:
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
    """Parquet gives each struct the fields of all others in its column, filled with nulls. Without this, one
    tool would get the arguments of another."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
