"""Replaces attributes for a while, so that the code of transformers and TRL runs unedited with ours."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def replaced(target: Any, **values: Any) -> Iterator[None]:
    """An attribute that a new release has renamed is an error, and not passed over."""
    with ExitStack() as undo:
        for name, value in values.items():
            before = getattr(target, name)
            if name in vars(target):
                undo.callback(setattr, target, name, before)
            else:
                undo.callback(delattr, target, name)
            setattr(target, name, value)
        yield
