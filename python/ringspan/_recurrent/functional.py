"""The public convolution and recurrences. Their tensors lie as in the packages that models take them from.

All three are collective, forward and backward: every rank calls them, also one that holds no token. They
follow the documents and `parents` of the plan's mask, and nothing else of it. The gradient of a tensor
without tokens, such as a weight, is this rank's share.
"""

import math

from torch import Tensor

from ringspan._planning.layer import fail
from ringspan._planning.plan import Plan, handle_for
from ringspan._recurrent.kernel_calls import Kernel
from ringspan._recurrent.kernels import ACTIVATIONS
from ringspan._recurrent.operators import apply


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    plan: Plan,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    kernel: Kernel | None = None,
) -> Tensor:
    """Convolves each channel with its own weights, over a token and those before it in its document.

    Args:
        x: a shard, as [batch, channels, tokens], like the result.
        weight: [channels, width]. The last column weighs the token itself.
        activation: None or "silu".
        kernel: does the local work, and is called like the causal-conv1d package's `causal_conv1d_fn`.
    """
    handle = handle_for(plan)
    if kernel is None and activation not in ACTIVATIONS:
        fail(handle, ValueError, f"activation is {activation!r}, but must be None or 'silu'")
    if not isinstance(x, Tensor) or x.dim() != 3:
        fail(handle, ValueError, "x must be a tensor of [batch, channels, tokens]")
    return apply(
        "causal_conv1d", handle, kernel, {"activation": activation}, x=x.mT, weight=weight, bias=bias
    ).mT


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    plan: Plan,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    kernel: Kernel | None = None,
) -> Tensor:
    """For each token: `S = exp(g) S`, then `S += beta k (v - k S)`, and the output is `scale q S`. The state
    `S` starts from zero in each document.

    Args:
        q, k: shards, as [batch, tokens, key heads, key dim]. The key heads divide the heads.
        v: [batch, tokens, heads, value dim], like the result.
        g: the log of the decay, as [batch, tokens, heads], or with the key dim as well.
        beta: [batch, tokens, heads].
        scale: by default 1 / sqrt(key dim).
        use_qk_l2norm_in_kernel: first scales q and k to length 1.
        kernel: does the local work, and is called like flash-linear-attention's `chunk_gated_delta_rule`.
    """
    handle, options = handle_for(plan), {"use_qk_l2norm_in_kernel": bool(use_qk_l2norm_in_kernel)}
    if not (scale is None or isinstance(scale, (int, float))):
        fail(handle, TypeError, f"scale must be a number, not {type(scale).__name__}")
    out = apply("gated_delta_rule", handle, kernel, options, v=v, q=q, k=k, g=g, beta=beta)
    return out if scale is None else out * (scale * math.sqrt(k.size(3)))


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    plan: Plan,
    chunk_size: int = 256,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    *,
    kernel: Kernel | None = None,
) -> Tensor:
    """For each token: `S = exp(dt A) S + dt x B`, and the output is `S C + D x`. The state `S` starts from
    zero in each document.

    Args:
        x: a shard, as [batch, tokens, heads, head dim], like the result.
        dt: [batch, tokens, heads]. It gets `dt_bias`, then the softplus, and is then clamped to `dt_limit`.
        A, dt_bias: [heads].
        B, C: [batch, tokens, groups, state size]. The groups divide the heads.
        D: [heads] or [heads, head dim].
        kernel: does the local work, and is called like mamba-ssm's `mamba_chunk_scan_combined`.
    """
    handle = handle_for(plan)
    if not isinstance(chunk_size, int) or chunk_size < 1:
        fail(handle, ValueError, f"chunk_size must be a whole number above 0, not {chunk_size!r}")
    is_pair = isinstance(dt_limit, (tuple, list)) and len(dt_limit) == 2
    if (
        not is_pair
        or not all(isinstance(x, (int, float)) for x in dt_limit)
        or not dt_limit[0] <= dt_limit[1]
    ):
        fail(handle, ValueError, f"dt_limit must be the lowest and the highest step, not {dt_limit!r}")
    options = {"chunk_size": chunk_size, "dt_softplus": bool(dt_softplus), "dt_limit": tuple(dt_limit)}
    return apply("mamba2_scan", handle, kernel, options, x=x, dt=dt, B=B, C=C, A=A, D=D, dt_bias=dt_bias)
