"""Records what a mask_mod or score_mod reads beside its arguments.

Such a function is called again later, for example in backward. By then a variable of its closure may have
been rebound, or a tensor may have been written to.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


def with_own_variables(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Copies a closure with the values that its variables have now. This matters in a loop such as
    `for slope in slopes: attend(lambda ...: slope)`."""
    if not isinstance(function, types.FunctionType) or not function.__closure__:
        return function
    cells = tuple(types.CellType(cell.cell_contents) for cell in function.__closure__)
    copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class Captures(TorchFunctionMode):
    """Calls the function once. `seen` lists its operations, and the numbers and tensors that they took from
    outside the function."""

    def __init__(self, function: Callable[..., Tensor], *arguments: Tensor) -> None:
        super().__init__()
        self.seen: list[object] = []
        self._alive: list[object] = [*arguments]  # so that no id is used twice
        self._own = {id(x) for x in arguments}
        with self:
            self.result = function(*arguments)

    def __torch_function__(self, function: Any, kinds: object, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(function)
        for argument in tree_leaves((args, kwargs)):
            if not isinstance(argument, Tensor):
                self.seen.append(repr(argument))
            elif id(argument) not in self._own:
                version = None if argument.is_inference() else argument._version
                self.seen.append((argument.data_ptr(), argument.shape, argument.stride(), version))
                self._alive.append(argument)
        result = function(*args, **kwargs or {})
        self._alive.append(result)
        self._own |= {id(x) for x in tree_leaves(result)} - {id(x) for x in tree_leaves((args, kwargs))}
        return result


def of_mask_mod(mask_mod: Callable[..., Tensor], device: torch.device) -> Captures:
    return Captures(mask_mod, *torch.zeros(4, dtype=torch.int32, device=device))


def of_score_mod(score_mod: Callable[..., Tensor], device: torch.device) -> Captures:
    return Captures(
        score_mod, torch.zeros((), device=device), *torch.zeros(4, dtype=torch.int32, device=device)
    )
