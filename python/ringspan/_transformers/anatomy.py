"""Where a transformers model keeps its parts."""

from typing import Any

from torch import nn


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
