"""The package's imports point the way that the table in its page says, and never in a circle."""

import ast
import functools
import graphlib
import re

from program import REPOSITORY

PACKAGE = REPOSITORY / "python/ringspan"
MODULES = {
    ".".join(("ringspan", *path.with_suffix("").parts)).removesuffix(".__init__"): path
    for path in (file.relative_to(PACKAGE) for file in PACKAGE.rglob("*.py"))
}


def imports_of(node, in_functions=True):
    """The modules that it names anywhere, also under TYPE_CHECKING."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        for alias in node.names:
            yield name if (name := f"{node.module}.{alias.name}") in MODULES else node.module
    elif in_functions or not isinstance(node, ast.FunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from imports_of(child, in_functions)


TREES = {name: ast.parse((PACKAGE / path).read_text()) for name, path in MODULES.items()}
GRAPH = {
    name: {other for other in imports_of(tree) if other.split(".")[0] == "ringspan"}
    for name, tree in TREES.items()
}

TABLE = (REPOSITORY / "docs/python-package.md").read_text().split("## Folders")[1].split("\n## ")[0]
ROWS = [re.findall(r"`(\S+)`", line.split("|")[1]) for line in TABLE.splitlines() if line[:3] == "| `"]
ROW_OF = {name.rstrip("/"): row for row, names in enumerate(ROWS) for name in names}


def folder_of(module):
    """A module at the top of the package counts as a folder of its own."""
    return MODULES[module].parts[0]


def test_the_table_lists_every_module_and_nothing_else():
    assert set(ROW_OF) == set(map(folder_of, MODULES))


def test_each_folder_imports_only_the_rows_above_it():
    pairs = [(module, imported) for module in GRAPH for imported in GRAPH[module]]
    assert len(pairs) > len(MODULES)
    for module, imported in pairs:
        own, other = folder_of(module), folder_of(imported)
        assert other == own or ROW_OF[other] < ROW_OF[own], f"{module} imports {imported}"


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(GRAPH).prepare()  # raises CycleError, which names them


@functools.cache
def loaded_with(module):
    """Everything that loads with it, before any function is called."""
    names = set(imports_of(TREES[module], in_functions=False))
    return names.union(*(loaded_with(name) for name in names if name in MODULES))


def test_the_packages_own_names_need_no_transformers():
    assert "transformers" in loaded_with("ringspan.trainer")
    assert not {name.split(".")[0] for name in loaded_with("ringspan")} & {
        "transformers",
        "accelerate",
        "peft",
    }
