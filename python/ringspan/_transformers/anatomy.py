"""Where a transformers model keeps its parts."""

import functools
import inspect
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule


def class_of(module: nn.Module) -> Any:
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))


def body_of(model: Any) -> Any:
    """All but the head. In a vision-language model, it holds the vision encoder and the decoder."""
    if model.base_model is not model:
        return model.base_model
    inner = [x for x in model.children() if hasattr(x, "base_model")]  # Llama 4 names its own wrongly
    return inner[0] if len(inner) == 1 else model


def decoder_of(model: Any) -> Any:
    """The part that works on the sequence."""
    body = body_of(model)
    return body if body.config is text_config(model) else body.get_decoder()


def text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def stack_of(model: Any) -> nn.ModuleList:
    """The list of the decoder's layers."""
    lists = [x for x in decoder_of(model).modules() if isinstance(x, nn.ModuleList)]
    return max(lists, key=lambda each: len(list(each.modules())), default=nn.ModuleList())


def numbers_of(model: Any) -> dict[str, object]:
    """The model's own attributes that its forward reads, such as a scale that it has copied from its
    config."""
    read = _names_in_forward(class_of(model))
    return {name: x for name, x in vars(model).items() if name in read and isinstance(x, (int, float))}


@functools.cache
def _names_in_forward(kind: type) -> frozenset[str]:
    forwards = (inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base))
    names = {name for each in forwards if inspect.isfunction(each) for name in each.__code__.co_names}
    return frozenset(names - {"training"})
