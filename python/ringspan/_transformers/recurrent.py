"""Puts our convolution and recurrences in the place of transformers' own.

transformers has no interface for these, but each family keeps them as globals of its module, under the same
names. Models that are not split share those globals, so a call that carries no shard passes through. The
family's own function still does the local work, and with it whatever kernels that one finds.
"""

import functools
import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ringspan._recurrent.kernel_calls import Kernel
from ringspan._recurrent.operators import apply
from ringspan._transformers.attention import NAME
from ringspan._transformers.carrier import shard_in
from ringspan._transformers.families import FULL
from ringspan._transformers.shard import Shard, refuse_arguments


def _apply(
    name: str,
    shard: Shard,
    kernel: Kernel,
    options: dict[str, Any],
    by_token: dict[str, Tensor],
    **weights: Any,
) -> Tensor:
    first = next(iter(by_token.values()))
    if shard.is_probe:
        return first.contiguous()
    own = {key: shard.without_padding(x, 1) for key, x in by_token.items()}
    return shard.with_padding(
        apply(name, shard.handles[FULL], kernel, options, **own, **weights), first.size(1)
    )


def _convolution(
    kernel: Kernel,
    shard: Shard,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **others: Any,
) -> Tensor:
    refuse_arguments("a convolution", others)
    options = {"activation": activation} | ({} if dilation == 1 else {"dilation": dilation})
    return _apply(
        "causal_conv1d", shard, kernel, options, {"x": hidden_states.mT}, weight=weight, bias=bias
    ).mT


def _delta_rule(
    kernel: Kernel,
    shard: Shard,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    refuse_arguments("the delta rule", others)
    tensors = {"v": value, "q": query, "k": key, "g": g, "beta": beta}
    return _apply(
        "gated_delta_rule", shard, kernel, {"use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}, tensors
    ), None


def _mamba2(
    kernel: Kernel,
    shard: Shard,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **others: Any,
) -> Tensor:
    refuse_arguments("Mamba-2's scan", others)
    options = {"chunk_size": chunk_size, "dt_softplus": dt_softplus, "dt_limit": tuple(dt_limit)}
    tensors = {"x": hidden_states, "dt": dt, "B": B, "C": C}
    return _apply("mamba2_scan", shard, kernel, options, tensors, A=A, D=D, dt_bias=dt_bias)


def _not_fused(*args: Any, **kwargs: Any) -> None:
    """A layer that gets None from its fused kernel goes on to call the parts."""


_ON_SHARDS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba2_split_conv1d_scan_combined": _not_fused,
}

_thread = threading.local()


@contextmanager
def plain_forms() -> Iterator[None]:
    """On this thread, the functions are transformers' PyTorch forms for short inputs, and use no package's
    kernels."""
    _thread.is_plain = True
    try:
        yield
    finally:
        _thread.is_plain = False


def _intercepted(usual: Kernel, on_shards: Callable[..., Any]) -> Kernel:
    plain = inspect.unwrap(usual)
    if on_shards is _delta_rule:  # it would pad each short section to 64 tokens
        plain = functools.partial(plain, chunk_size=8)

    def function(*args: Any, **kwargs: Any) -> Any:
        is_plain = not torch.compiler.is_compiling() and getattr(_thread, "is_plain", False)
        kernel, shard = plain if is_plain else usual, shard_in(kwargs)
        return kernel(*args, **kwargs) if shard is None else on_shards(kernel, shard, *args, **kwargs)

    return function


def _without_reading(usual: Kernel) -> Kernel:
    """transformers would wait for the GPU to learn that a shard's mask hides nothing."""

    def function(config: Any, *args: Any, **kwargs: Any) -> Any:
        return None if config._attn_implementation == NAME else usual(config, *args, **kwargs)

    return function


_REPLACEMENTS: dict[str, Callable[[Kernel], Kernel]] = {
    **{name: functools.partial(_intercepted, on_shards=ours) for name, ours in _ON_SHARDS.items()},
    "create_recurrent_attention_mask": _without_reading,
}


def intercept(model: nn.Module) -> None:
    """Replaces the functions in all Python modules that define a part of the model."""
    for home in {kind.__module__ for each in {*map(type, model.modules())} for kind in each.__mro__}:
        names = vars(sys.modules[home]) if home in sys.modules else {}
        for name in _REPLACEMENTS.keys() & names.keys():
            if callable(names[name]) and getattr(names[name], "__module__", None) != __name__:
                names[name] = _REPLACEMENTS[name](names[name])
