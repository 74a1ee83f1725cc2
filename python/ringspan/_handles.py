"""Passes Python objects through PyTorch operators, which take only tensors and numbers.

A handle is a tensor that holds an object's number in a table. torch.compile does not look inside a tensor, so
a new object makes no new graph. The table does not keep an object alive. The handle's storage does, and an
autograd graph keeps that.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_objects: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def handle_of(held: object) -> Tensor:
    number = next(_numbers)
    _objects[number] = held
    with torch.inference_mode(False):
        handle = torch.tensor([number], device="cpu")
    handle.untyped_storage().__dict__["held"] = held
    return handle


def held_by(handle: Tensor) -> Any:
    held = _objects.get(int(handle))
    if held is None:
        raise RuntimeError(
            "this call's plan is gone; under hooks that copy saved tensors, keep it until backward"
        )
    return held
