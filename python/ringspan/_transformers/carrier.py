"""Takes the shard to our operators in a family whose layers do not hand their keyword arguments down.

While such a layer runs, its shard is the thread's. torch.compile has to break its graph for that, so only the
families that the trial has found to need it get these hooks.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn

from ringspan._transformers.shard import KEYWORD, Shard

_thread = threading.local()
_is_in_use = False


def shard_in(kwargs: dict[str, Any]) -> Shard | None:
    """Takes it out of an operator's keyword arguments."""
    shard = kwargs.pop(KEYWORD, None)
    return cast(Shard | None, _carried() if shard is None and _is_in_use else shard)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _carried() -> Shard | None:
    return getattr(_thread, "shard", None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _pick_up(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    _thread.shard = kwargs.get(KEYWORD)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _put_down(*given: Any) -> None:
    _thread.shard = None


@contextmanager
def carrying(shard: Shard) -> Iterator[None]:
    """For a call of a layer's `forward` that passes by its hooks."""
    before, _thread.shard = _carried(), shard
    try:
        yield
    finally:
        _thread.shard = before


def attach_carrier(layer: nn.Module) -> None:
    global _is_in_use
    _is_in_use = True
    if _pick_up not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_pick_up, with_kwargs=True)
        layer.register_forward_hook(_put_down, always_call=True)


def remove_carrier(layer: nn.Module) -> None:
    for hooks, flags in (
        (layer._forward_pre_hooks, layer._forward_pre_hooks_with_kwargs),
        (layer._forward_hooks, layer._forward_hooks_always_called),
    ):
        for key in [key for key, hook in hooks.items() if hook in (_pick_up, _put_down)]:
            del hooks[key], flags[key]
