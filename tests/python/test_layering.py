"""Includes point the way that the table of folders in the architecture page says."""

import re

from program import REPOSITORY


def test_each_folder_includes_only_the_rows_above_it():
    table = (REPOSITORY / "docs/architecture.md").read_text().split("## Folders")[1].split("\n## ")[0]
    rows = [
        re.findall(r"`(\S+)`", line.split("|")[1]) for line in table.splitlines() if line.startswith("| `")
    ]
    row_of = {folder: number for number, folders in enumerate(rows) for folder in folders}
    named = {folder.partition("/")[2]: folder for folder in row_of if folder.startswith(("src/", "app/"))}
    includes = {
        (str(path.relative_to(REPOSITORY)), named[name])
        for top in ("include", "src", "app")
        for path in (REPOSITORY / top).rglob("*")
        if path.suffix in (".c", ".h", ".cpp", ".cu", ".cuh")
        for name in re.findall(r'#include "(\w+)/', path.read_text())
    }
    assert len(includes) > 100
    for path, included in sorted(includes):
        own = "/".join(path.split("/")[:2])
        assert included == own or row_of[included] < row_of[own], f"{path} includes from {included}"
