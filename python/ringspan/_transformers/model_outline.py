"""Tells quickly whether a model's modules and settings are still the same, so that `parallelize` need not
look at each of them for every batch. Wrappers, adapters and new layers may come at any time."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from types import NoneType
from typing import Any

from torch import nn

from ringspan._transformers.anatomy import numbers_of, text_config

_requires_grad = attrgetter("requires_grad")


class ModelOutline:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._modules: list[nn.Module] = []
        self._outline: object = None

    def take(self, roots: Sequence[nn.Module]) -> None:
        self._modules = [module for root in roots for module in root.modules()]
        self._outline = self._outline_of(roots)

    def still_fits(self, roots: Sequence[nn.Module]) -> bool:
        if self._outline_of(roots) != self._outline:
            self._modules, self._outline = [], None
        return self._outline is not None

    def _outline_of(self, roots: Sequence[nn.Module]) -> object:
        """It holds no weight, since FSDP replaces those to free them."""
        states = [vars(module) for module in self._modules]
        weights = [x for state in states for x in state["_parameters"].values() if x is not None]
        kinds = [type(module) for module in self._modules]
        return (
            [*roots, *chain.from_iterable(state["_modules"].values() for state in states)],
            [
                x
                for x in vars(text_config(self._model)).values()
                if isinstance(x, (int, float, str, NoneType))
            ],
            numbers_of(self._model),
            kinds,
            [kind.forward for kind in dict.fromkeys(kinds)],
            [
                (state.get("forward"), len(state["_buffers"]), len(state["_forward_pre_hooks"]))
                for state in states
            ],
            list(map(type, weights)),
            list(map(_requires_grad, weights)),
        )
