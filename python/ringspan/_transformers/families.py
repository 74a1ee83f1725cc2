"""What a model's config says of its layers, and the little that is special about a family. A family needs no
entry here to be split: trial.py tries each at its first use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan._transformers.vision import GemmaVision, QwenVision, Vision

Reach = tuple[int | None, int]
"""What a layer's attention sees: its sliding window or None, and its chunk or 0."""
FULL: Reach = None, 0


def _llama4_queries(attention: Any, query: Tensor, positions: Tensor) -> Tensor:
    """A layer without RoPE has scaled each query by its place in the shard, which should be its position."""
    if attention.use_rope or not attention.attn_temperature_tuning:
        return query
    places = torch.arange(query.size(2), device=query.device)
    wanted, given = (
        ((x.float() + 1) / attention.floor_scale).floor().log1p() * attention.attn_scale + 1
        for x in (positions, places)
    )
    return torch.mul(query, (wanted / given)[..., None]).to(query.dtype)


class Family(NamedTuple):
    mend_queries: Callable[[Any, Tensor, Tensor], Tensor] | None = None
    vision: type[Vision] | None = None


_SPECIAL = {
    "llama4_text": Family(mend_queries=_llama4_queries),
    "qwen3_5": Family(vision=QwenVision),
    "qwen3_5_moe": Family(vision=QwenVision),
    "gemma3": Family(vision=GemmaVision),
}


def family_of(config: Any) -> Family:
    return _SPECIAL.get(config.model_type, Family())


class Layers(NamedTuple):
    """What the layout should expect. The mask that a layer really gets is the one that the model makes."""

    attention: tuple[Reach, ...]
    recurrent: int


_RECURRENT = {"linear_attention", "mamba"}
_NEAR_SIGHTED = {"conv", "mlp", "moe"}


def layers_of(config: Any) -> Layers:
    sliding: Reach = getattr(config, "sliding_window", None) or None, 0
    chunked: Reach = None, getattr(config, "attention_chunk_size", None) or 0
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        return Layers((sliding,), 0)
    attention = tuple(
        sliding if "sliding" in kind else chunked if "chunked" in kind else FULL
        for kind in kinds
        if kind not in _RECURRENT | _NEAR_SIGHTED
    )
    return Layers(attention or ((1, 0),), sum(kind in _RECURRENT or "hybrid" in kind for kind in kinds))


def rope_reads_the_length(config: Any) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [each.get("rope_type", "") for each in (rope, *rope.values()) if isinstance(each, dict)]
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)
