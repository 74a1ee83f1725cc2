"""The kernels that the operators use unless they are given one: flash-linear-attention's and mamba-ssm's on a
GPU that has them, and otherwise the plain forms below. Those take the same arguments, compute in fp32 or
wider, and work on a chunk of tokens at a time."""

import functools
import importlib
import importlib.util

import torch
import torch.nn.functional as F
from torch import Tensor

from ringspan._recurrent.kernel_calls import Kernel

ACTIVATIONS = (None, "silu", "swish")


@functools.cache
def _installed(module: str, name: str) -> Kernel | None:
    is_there = importlib.util.find_spec(module.partition(".")[0]) is not None
    return getattr(importlib.import_module(module), name) if is_there else None


def _fastest(x: Tensor, module: str, name: str, plain: Kernel) -> Kernel:
    return (x.is_cuda and x.dtype != torch.float64 and _installed(module, name)) or plain


def for_convolution(**tensors: Tensor) -> Kernel:
    return convolution


def for_delta_rule(v: Tensor, g: Tensor, **others: Tensor) -> Kernel:
    if g.dim() == v.dim():
        return _fastest(v, "fla.ops.kda", "chunk_kda", delta_rule)
    return _fastest(v, "fla.ops.gated_delta_rule", "chunk_gated_delta_rule", delta_rule)


def for_mamba2(x: Tensor, **others: Tensor) -> Kernel:
    return _fastest(x, "mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined", mamba2)


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    padded = F.pad(x.to(weight.dtype), (weight.size(1) - 1, 0))
    out = F.conv1d(padded, weight[:, None], bias, groups=len(weight))
    return (F.silu(out) if activation else out).to(x.dtype)


def _in_chunks(x: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """From [batch, tokens, heads, width] to [chunks, batch, heads, size, width], padded with zeros."""
    padded = F.pad(x.to(dtype), (0, 0, 0, 0, 0, -x.size(1) % size))
    return torch.unflatten(padded, 1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()


def _from_chunks(chunks: list[Tensor], like: Tensor) -> Tensor:
    return torch.cat([x.transpose(1, 2) for x in chunks], 1)[:, : like.size(1)].to(like.dtype)


def _decay_between(summed: Tensor) -> Tensor:
    """From the running sum of log decays, [..., tokens, width], what is left at token i of token j."""
    size = summed.size(-2)
    is_later = torch.ones(size, size, dtype=torch.bool, device=summed.device).triu(1)[..., None]
    return (summed[..., :, None, :] - summed[..., None, :, :]).masked_fill(is_later, -torch.inf).exp()


def _scores(queries: Tensor, keys: Tensor, decay: Tensor) -> Tensor:
    if decay.size(-1) == 1:
        return queries @ keys.mT * decay.squeeze(-1)
    return ((decay * keys[..., None, :, :]) @ queries[..., None]).squeeze(-1)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
) -> tuple[Tensor, Tensor]:
    """What a token writes depends on what the tokens before it wrote. In a chunk that is a triangular system,
    which is solved for the values and for the state that the chunk starts from."""
    like, dtype, size = (
        v,
        torch.promote_types(v.dtype, torch.float32),
        min(16 if g.dim() == 4 else 64, v.size(1)),
    )
    with torch.autocast(v.device.type, enabled=False):
        q, k, v = (_in_chunks(x, size, dtype) for x in (q, k, v))
        g, beta = (_in_chunks(x if x.dim() == 4 else x[..., None], size, dtype) for x in (g, beta))
        if use_qk_l2norm_in_kernel:
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q, k = (x.repeat_interleave(v.size(2) // x.size(2), 2) for x in (q * q.size(-1) ** -0.5, k))
        summed = g.cumsum(-2)
        decay, last = _decay_between(summed), summed[..., -1:, :]
        system = beta * _scores(k, k, decay)
        written, erased = (
            torch.linalg.solve_triangular(system, beta * x, upper=False, unitriangular=True)
            for x in (v, k * summed.exp())
        )
        state = v.new_zeros(*v.shape[1:3], k.size(-1), v.size(-1)) if initial_state is None else initial_state
        by_chunk = (
            written,
            erased,
            q * summed.exp(),
            _scores(q, k, decay),
            k * (last - summed).exp(),
            last.exp(),
        )
        outputs = []
        for values, erasers, queries, scores, keys, kept in zip(*map(torch.unbind, by_chunk), strict=True):
            values = values - erasers @ state
            outputs.append(queries @ state + scores @ values)
            state = kept.mT * state + keys.mT @ values
    return _from_chunks(outputs, like), state


def mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None,
    dt_limit: tuple[float, float],
) -> Tensor:
    """`dt` is within its limits already."""
    dtype, size = torch.promote_types(x.dtype, torch.float32), min(chunk_size, 64, x.size(1))
    with torch.autocast(x.device.type, enabled=False):
        v, g = _in_chunks(x * dt[..., None], size, dtype), _in_chunks((dt * A)[..., None], size, dtype)
        q, k = (_in_chunks(y, size, dtype).repeat_interleave(x.size(2) // y.size(2), 2) for y in (C, B))
        summed = g.cumsum(-2)
        last, within = summed[..., -1:, :], _scores(q, k, _decay_between(summed)) @ v
        by_chunk = within, q * summed.exp(), (k * (last - summed).exp()).mT @ v, last.exp()
        state, outputs = v.new_zeros(*v.shape[1:3], k.size(-1), v.size(-1)), []
        for own, queries, added, kept in zip(*map(torch.unbind, by_chunk), strict=True):
            outputs.append(own + queries @ state)
            state = kept * state + added
    out = _from_chunks(outputs, x)
    return out if D is None else (out + x * D.view(len(D), -1)).to(x.dtype)
