"""Which files of a folder are data, by the same rules as the program: one split, and no dataset card or other
description."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ringspan._command import BadInput, say

_DATA_NAME = re.compile(r"\.((jsonl|ndjson|json)(\.gz|\.zstd?)?|parquet)$", re.IGNORECASE)
_NOT_DATA = re.compile(r"(config|dataset_info.*|dataset_dict)\.json|citation\..*", re.IGNORECASE)
_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF_WORD = {word: split for split, words in _WORDS.items() for word in words}
_NAME_FILES = "name the files that are meant, or give --split all"

SPLITS = (*_WORDS, "all")


def find_files(path: Path, split: str) -> list[Path]:
    """Returns a file itself, or the data files under a folder in the byte order of their names."""
    try:
        files = list(_walk(path)) if path.is_dir() else [path]
        for file in files:
            file.stat()
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}; --data takes files and folders") from None
    if not files:
        raise BadInput(f"{path}: no .jsonl, .ndjson, .json or .parquet file is here; name the files instead")
    return _of_split(path, files, split) if path.is_dir() and split != "all" else files


def _walk(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir(), key=os.fsencode):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from () if path.name.startswith("__") else _walk(path)
        elif _DATA_NAME.search(path.name) and not _NOT_DATA.fullmatch(path.name):
            yield path


def _split_of(name: str) -> str | None:
    """A held-out split outranks "train", as in training_set/test.jsonl."""
    named = [_SPLIT_OF_WORD[word] for word in re.split(r"[-/._ 0-9]", name.lower()) if word in _SPLIT_OF_WORD]
    return min(named, key=lambda split: split == "train", default=None)


def _of_split(folder: Path, files: list[Path], wanted: str) -> list[Path]:
    splits: dict[str | None, list[Path]] = {}
    for file in files:
        splits.setdefault(_split_of(str(file.relative_to(folder))), []).append(file)
    unnamed, holds_out = splits.pop(None, []), bool(splits.keys() & {"validation", "test"})
    if not holds_out and len(files) > 1 and (dataset_card := folder / "README.md").is_file():
        listed = re.findall(r"""(?m)^[ -]*split: *["']?(\w*)""", dataset_card.read_text("utf-8", "replace"))
        if any(_split_of(name) in ("validation", "test") for name in listed):
            raise BadInput(f"{dataset_card} has splits that the files' names do not show; {_NAME_FILES}")
    if splits and wanted not in splits:
        split, (file, *_) = splits.popitem()
        raise BadInput(
            f"{folder} has no {wanted} split, and by its name {file} is of the {split} split; {_NAME_FILES}"
        )
    if not holds_out:
        return files
    if unnamed:
        raise BadInput(
            f"by their names {splits[wanted][0]} is of the {wanted} split, and {unnamed[0]} of none; "
            f"{_NAME_FILES}"
        )
    say("prepare", f"of {folder}, the {wanted} split is read: {len(splits[wanted])} of {len(files)} files")
    return splits[wanted]
