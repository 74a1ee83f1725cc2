"""Includes point the way that the table of folders in the architecture page says, and never in a circle."""

import graphlib
import re

import pytest
from program import REPOSITORY

SOURCES = [
    path.relative_to(REPOSITORY)
    for top in ("include", "base", "src", "app")
    for path in (REPOSITORY / top).rglob("*")
    if path.suffix in (".c", ".h", ".cpp", ".cu", ".cuh")
]


@pytest.fixture(scope="module")
def includes():
    """Pairs of files, found where the compiler could find them."""
    pairs = [
        (path, found.relative_to(REPOSITORY))
        for path in SOURCES
        for name in re.findall(r'#include ["<](.*)[">]', (REPOSITORY / path).read_text())
        for folder in (path.parent, "app", "src", "include", ".")
        if (found := (REPOSITORY / folder / name).resolve()).is_file() and found.is_relative_to(REPOSITORY)
    ]
    assert len(pairs) > len(SOURCES)
    return pairs


def test_each_folder_includes_only_the_rows_above_it(includes):
    table = (REPOSITORY / "docs/architecture.md").read_text().split("## Folders")[1].split("\n## ")[0]
    rows = [re.findall(r"`(\S+)`", line.split("|")[1]) for line in table.splitlines() if line[:3] == "| `"]

    def place(path):
        (found,) = [
            (row, name) for row, names in enumerate(rows) for name in names if path.is_relative_to(name)
        ]
        return found

    for path, included in includes:
        assert place(included) == place(path) or place(included)[0] < place(path)[0], f"{path}: {included}"


def test_the_program_includes_none_of_the_librarys_private_headers(includes):
    assert [pair for pair in includes if pair[0].parts[0] == "app" and pair[1].parts[0] == "src"] == []


def test_no_modules_include_each_other(includes):
    """A source and its header are one module."""
    modules = graphlib.TopologicalSorter()
    for path, included in includes:
        if path.with_suffix("") != included.with_suffix(""):
            modules.add(path.with_suffix(""), included.with_suffix(""))
    modules.prepare()  # raises CycleError, which names them
