"""A small copy of a model to try out: its class and config, with random weights in fp32.

It keeps the model's widths, heads and vocabulary, since a family's code depends on those in ways that cannot
be guessed. It is small all the same: it has only as many layers as it takes to have each kind, and all
weights are views of a few arrays.
"""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from ringspan._transformers.anatomy import stack_of, text_config
from ringspan._transformers.hooks import set_attention

# Lengths at which a layer starts to act differently. They are cut down so that a short input reaches them.
_LENGTHS, _SHORT = re.compile(r"window(_size)?$|chunk_size$|top_?k$"), 8
_WIDTHS, _NARROW = re.compile(r"^(moe_|shared_(expert_)?|dense_)?intermediate_size(_mlp)?$"), 64
_RANDOMNESS = re.compile(r"dropout|pdrop|jitter")
_HEAD_ROWS, _OFFSETS = 127, 1021


def class_of(model: Any) -> type:
    return next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))


def miniatures(model: Any, device: torch.device) -> Iterator[Any]:
    """The smallest first, and then one with the model's own sizes, for a config that cannot be cut down."""
    config = copy.deepcopy(model.config)
    for name, value in vars(text := config.get_text_config(decoder=True)).items():
        if _RANDOMNESS.search(name) and isinstance(value, float):
            vars(text)[name] = 0.0
    if hasattr(text, "output_router_logits"):
        text.output_router_logits = False
    whole = _empty(class_of(model), config)
    kinds = _kinds_of_layers(whole)
    for layers in dict.fromkeys([max(map(kinds.index, kinds), default=0) + 1, len(kinds)]):
        try:
            small = _empty(class_of(model), _cut_down(config, layers, len(kinds)))
        except Exception:
            continue
        if len(set(_kinds_of_layers(small))) >= len(set(kinds)):
            yield _filled(small, device)
    yield _filled(whole, device)


def _empty(kind: Any, config: Any) -> Any:
    config._attn_implementation = config._experts_implementation = "eager"
    with torch.device("meta"):
        model = kind(config)
    set_attention(model, "eager")
    return model


def _kinds_of_layers(model: Any) -> list[object]:
    """Layers of one kind have the same modules, with the same switches and names."""
    types = getattr(text_config(model), "layer_types", None) or ()
    return [
        (
            tuple(types[i : i + 1]),
            *(
                (type(part), *((name, x) for name, x in vars(part).items() if _is_a_switch(name, x)))
                for part in layer.modules()
            ),
        )
        for i, layer in enumerate(stack_of(model))
    ]


def _is_a_switch(name: str, value: object) -> bool:
    if type(value) is int:
        return value in (0, 1) and not re.search(r"idx$|index$|_id$|layer_number", name)
    return value is None or isinstance(value, (bool, str))


def _cut_down(config: Any, layers: int, all_layers: int) -> Any:
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True)
    for name, value in vars(text).items():
        if isinstance(value, (list, tuple)) and len(value) == all_layers and "layer" in name:
            vars(text)[name] = value[:layers]
        elif type(value) is int and (
            most := _SHORT if _LENGTHS.search(name) else _NARROW * bool(_WIDTHS.match(name))
        ):
            vars(text)[name] = min(value, most)
    if getattr(text, "num_hidden_layers", None) == all_layers:
        text.num_hidden_layers = layers
    return config


class _RepeatingHead(nn.Linear):
    """It has the whole vocabulary's logits, from the weights of a few."""

    def forward(self, hidden: Tensor) -> Tensor:
        few = F.linear(hidden, self.weight, self.bias)
        return few.tile(-(-self.out_features // few.size(-1)))[..., : self.out_features]


def _filled(model: Any, device: torch.device) -> Any:
    if type(head := model.get_output_embeddings()) is nn.Linear:
        small = _RepeatingHead(head.in_features, _HEAD_ROWS, head.bias is not None, device="meta")
        small.out_features = head.out_features
        model.set_output_embeddings(small)
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
        for name, x in module.named_buffers(recurse=False):
            made = torch.full_like(x, 0.5 * x.is_floating_point(), device=device)
            module._buffers[name] = made.float() if x.is_floating_point() else made
    model.initialize_weights()  # of the buffers alone, as when a checkpoint is loaded
    draw_weights(model, device, 0)
    return model


def draw_weights(model: Any, device: torch.device, seed: int) -> None:
    """A matrix is a view of one array for all of its width, and a mixture's experts all have the same."""
    generator, arrays = torch.Generator().manual_seed(seed), dict[int, Tensor]()
    weights = [
        (module, name, x) for module in model.modules() for name, x in module.named_parameters(recurse=False)
    ]
    for number, (module, name, x) in enumerate(weights):
        if x.dim() < 2 or not x.is_floating_point():
            made = torch.full_like(
                x, 0.5, dtype=torch.float32 if x.is_floating_point() else None, device=device
            )
        else:
            width, is_table = x.size(-1), isinstance(module, nn.Embedding)
            size = _OFFSETS + (len(x) + width if is_table else math.prod(x.shape[-2:]))
            if len(arrays.get(width, ())) < size:
                period = torch.randn(
                    min(size, 1_000_003), generator=generator, dtype=torch.float32, device="cpu"
                )
                arrays[width] = (period / math.sqrt(max(width, 1))).to(device).repeat(-(-size // len(period)))
            strides = [0] * (x.dim() - 2) + [1 if is_table else width, 1]
            made = arrays[width].as_strided(x.shape, strides, 16 * number % _OFFSETS)
        module._parameters[name] = nn.Parameter(made, requires_grad=False)
