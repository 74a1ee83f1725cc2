"""A small copy of a model to try out: its class and config, with random weights in fp32.

It keeps the model's widths, heads and vocabulary, since a family's code depends on those in ways that cannot
be guessed. It is small all the same: it has few layers, but one of each kind, and all
weights are views of a few arrays.
"""

import copy
import inspect
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ringspan._transformers.anatomy import body_of, class_of, decoder_of, numbers_of, stack_of, text_config
from ringspan._transformers.hooks import set_attention

# Lengths at which a layer starts to act differently. They are cut down so that a short input reaches them.
_LENGTHS, _SHORT = re.compile(r"window(_size)?$|chunk_size$|top_?k$"), 8
_WIDTHS, _NARROW = re.compile(r"^(moe_|shared_(expert_)?|dense_)?intermediate_size(_mlp)?$"), 64
_RANDOMNESS = re.compile(r"dropout|pdrop|jitter")
_POSITIONS, _LEAST_POSITIONS = re.compile(r"(max_position_embeddings|n_positions)$"), 64
_HEAD_ROWS, _OFFSETS, _EXPERT_STRIDE, _LEAST_LAYERS = 127, 1021, 16, 4


def miniatures(model: Any, device: torch.device) -> Iterator[Any]:
    """The smallest first, and then one with the model's own sizes, for a config that cannot be cut down."""
    config = copy.deepcopy(model.config)
    for name, value in vars(text := config.get_text_config(decoder=True)).items():
        if _RANDOMNESS.search(name) and isinstance(value, float):
            vars(text)[name] = 0.0
        elif _POSITIONS.match(name) and type(value) is int and value > 0:
            vars(text)[name] = max(value, _LEAST_POSITIONS)
    if hasattr(text, "output_router_logits"):
        text.output_router_logits = False
    whole = _empty(model, config)
    kinds = _kinds_of_layers(whole)
    least = len(kinds) if _has_foreign_code(whole) else min(_LEAST_LAYERS, len(kinds))
    for layers in dict.fromkeys([max(max(map(kinds.index, kinds), default=0) + 1, least), len(kinds)]):
        try:
            small = _empty(model, _cut_down(config, layers, len(kinds)))
        except Exception:
            continue
        if len(set(_kinds_of_layers(small))) >= len(set(kinds)):
            yield _filled(small, device)
    yield _filled(whole, device)


def _empty(model: Any, config: Any) -> Any:
    """It takes over what may have been changed around the layers since the model was built."""
    config._attn_implementation = config._experts_implementation = "eager"
    with torch.device("meta"):
        made = _constructor(class_of(model))(config)
    vars(made).update({name: x for name, x in numbers_of(model).items() if not _RANDOMNESS.search(name)})
    for part_of in body_of, decoder_of:
        if isinstance(part_of(model), PreTrainedModel):
            part_of(made).__class__ = class_of(part_of(model))
    for module in made.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
    set_attention(made, "eager")
    return made


def _constructor(kind: Any) -> Any:
    """A subclass that needs more than a config is built as its nearest base with the same forward."""
    for base in (x for x in kind.__mro__ if getattr(x, "forward", None) is kind.forward):
        with suppress(TypeError):
            inspect.signature(base).bind(None)
            return base
    return kind


def _has_foreign_code(model: Any) -> bool:
    """Any layer of such a model might act on its own number."""
    return not all(type(x).__module__.startswith(("transformers.", "torch.")) for x in model.modules())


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
    lengths = {name: x for name, x in vars(text).items() if type(x) is int and _LENGTHS.search(name)}
    long = sorted({x for x in lengths.values() if x >= _SHORT})  # those that differ must still do so
    for name, value in vars(text).items():
        if isinstance(value, (list, tuple)) and len(value) == all_layers and "layer" in name:
            vars(text)[name] = value[:layers]
        elif name in lengths and value in long:
            vars(text)[name] = _SHORT + long.index(value)
        elif type(value) is int and _WIDTHS.match(name):
            vars(text)[name] = min(value, _NARROW)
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
    """A matrix is a view of one array for all of its width, and a mixture's experts overlap."""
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
            size += _EXPERT_STRIDE * sum(x.shape[:-2])
            if len(arrays.get(width, ())) < size:
                period = torch.randn(
                    min(size, 1_000_003), generator=generator, dtype=torch.float32, device="cpu"
                )
                arrays[width] = (period / math.sqrt(max(width, 1))).to(device).repeat(-(-size // len(period)))
            strides = [_EXPERT_STRIDE] * (x.dim() - 2) + [1 if is_table else width, 1]
            made = arrays[width].as_strided(x.shape, strides, 16 * number % _OFFSETS)
        module._parameters[name] = nn.Parameter(made, requires_grad=False)
