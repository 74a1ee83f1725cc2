"""ringspan as one of transformers' attention implementations: a mask function and an attention function."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from ringspan._model.shard import KEYWORD, Shard
from ringspan.functional import attend, check_tensors

NAME = "ringspan"
STAGE_INPUT = "ringspan_stage_input"
UNSHARDED = "this model is split over ranks; call it as model(**cp.shard(...))"

# What arrives beside the tensors, but says nothing of attention.
_IDLE = {"position_ids", "cache_position", "use_cache", "output_hidden_states", "return_dict", STAGE_INPUT}


class LayerMask:
    """Stands where the model expects a mask, so that each layer tells which it was given."""

    def __init__(self, window: int | None) -> None:
        self.window = window


def _mask(
    mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **others: Any
) -> LayerMask:
    if others.get("attention_mask") is None:
        raise RuntimeError(UNSHARDED)
    if use_vmap or (local_size is None and mask_function is not causal_mask_function):
        raise NotImplementedError("this model's mask is neither causal nor a sliding window")
    return LayerMask(local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    shard: Shard | None = others.pop(KEYWORD, None)
    if shard is None:
        raise RuntimeError(UNSHARDED)
    for name, given in others.items():
        if name not in _IDLE and given is not None and given is not False:
            raise NotImplementedError(f"attention on shards would ignore its argument {name}")
    if not isinstance(attention_mask, LayerMask) or is_causal is False:
        raise NotImplementedError(f"{type(module).__name__} has a mask of its own, which cannot be split")
    window = attention_mask.window or None
    if window not in shard.handles or (sliding_window or window) != window:
        raise NotImplementedError(f"{type(module).__name__}'s window is not the one in the model's config")
    handle, length = shard.handles[window], query.size(2)
    check_tensors(handle, query, key, value, packed=False)
    if shard.is_probe:
        return _each_token_alone(query, key, value), None
    if shard.has_filler:
        query, key, value = (x.narrow(2, 0, shard.indices.size(0)) for x in (query, key, value))
    out, _ = attend(query, key, value, handle, scaling, softcap, None, s_aux, None, dropout, shard.backend)
    out = out.transpose(1, 2)
    return F.pad(out, (0, 0, 0, 0, 0, length - out.size(1))) if shard.has_filler else out, None


def _each_token_alone(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """In the shape of attention's output, and a function of all three."""
    own = (value + key[..., :1]).repeat_interleave(query.size(1) // key.size(1), 1) + query[..., :1]
    return own.to(value.dtype).transpose(1, 2).contiguous()


# Without a mask function of the same name, transformers would drop the mask in silence.
AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
