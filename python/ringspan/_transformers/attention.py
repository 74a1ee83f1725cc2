"""ringspan as one of transformers' attention implementations: a mask function and an attention function."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from ringspan._attention.operators import attend, check_tensors
from ringspan._parallelism.randomness import group_seed
from ringspan._transformers.carrier import shard_in
from ringspan._transformers.shard import LayerMask, refuse_arguments

NAME = "ringspan"
UNSHARDED = (
    "this model is split over ranks, so a stock trainer cannot train it. In its place use Trainer from "
    "ringspan.trainer, or SFTTrainer, DPOTrainer or GRPOTrainer from ringspan.trl. In a loop of your own, "
    "call it as model(**cp.shard(...))"
)


def _mask(
    mask_function: Any, config: Any, local_size: int | None = None, use_vmap: bool = False, **others: Any
) -> LayerMask:
    """transformers gives the size of a window and that of a chunk under one name. The trial shows whether
    this takes a model's masks for what they are."""
    if others.get("attention_mask") is None:
        raise RuntimeError(UNSHARDED)
    if use_vmap or (local_size is None and mask_function is not causal_mask_function):
        raise NotImplementedError("this model's mask is neither causal, a sliding window nor chunks")
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        return LayerMask((None, local_size))
    return LayerMask((local_size or None, 0))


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
    shard = shard_in(others)
    if shard is None:
        raise RuntimeError(UNSHARDED)
    refuse_arguments("attention", others)
    if not isinstance(attention_mask, LayerMask) or is_causal is False:
        raise NotImplementedError(f"{type(module).__name__} has a mask of its own, which cannot be split")
    reach = attention_mask.reach
    if reach not in shard.handles or (sliding_window or reach[0]) != reach[0]:
        raise NotImplementedError(f"{type(module).__name__}'s window is not the one in the model's config")
    handle, length = shard.handles[reach], query.size(2)
    check_tensors(handle, query, key, value, packed=False)
    if shard.is_probe:
        return _each_token_alone(query, key, value), None
    if shard.mend_queries is not None and shard.positions is not None:
        query = shard.mend_queries(module, query, shard.positions)
    query, key, value = (shard.without_padding(x, 2) for x in (query, key, value))
    # On a GPU the CPU's generator is not forked, so attention can draw the seed as it always does.
    seed = group_seed(query.detach()) if dropout and query.is_cpu else None
    out, _ = attend(
        query, key, value, handle, scaling, softcap, None, s_aux, None, dropout, shard.backend, seed=seed
    )
    return shard.with_padding(out.transpose(1, 2), length), None


def _each_token_alone(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Stands in for attention while a layer is probed. It depends on q, k and v, but mixes no tokens."""
    own = (value + key[..., :1]).repeat_interleave(query.size(1) // key.size(1), 1) + query[..., :1]
    return own.to(value.dtype).transpose(1, 2).contiguous()


# Without a mask function of the same name, transformers would drop the mask in silence.
AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
