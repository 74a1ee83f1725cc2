"""A pickle names the module of each class in it. This keeps the pickles of version 0.1.0 loading,
though their classes have moved."""

import functools
import importlib
import sys
import types

# For each former module, the class that a pickle may ask it for and the module that has that class now.
_MOVED: dict[str, dict[str, str]] = {
    "mask": {"Slice": "_planning.mask"},
    "plan": {"Machine": "_planning.machine"},
    "terms": {"Response": "_loss.terms"},
    "objective": {"Loss": "_loss.objective"},
    "_model": {},
    "_model.hooks": {"ShardOutput": "_transformers.hooks"},
}


def _find_class(homes: dict[str, str], name: str) -> object:
    if name not in homes:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"ringspan.{homes[name]}"), name)


def register_former_modules() -> None:
    for former, homes in _MOVED.items():
        module = sys.modules[f"ringspan.{former}"] = types.ModuleType(f"ringspan.{former}")
        vars(module)["__getattr__"] = functools.partial(_find_class, homes)
