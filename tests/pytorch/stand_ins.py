"""CPU kernels for the CUDA operators, made of PyTorch's CPU flash operator. They refuse what the real ones
refuse or get wrong, so the adapters run unchanged and give real numbers without a GPU."""

import collections
import contextlib
import itertools

import torch

aten = torch.ops.aten
calls = collections.Counter()
_WITHOUT_A_WINDOW = {"scale": None, "window_size_left": -1, "window_size_right": -1}


def require_dense(*tensors):
    for x in tensors:
        assert x.dtype in (torch.bfloat16, torch.float16) and x.size(-1) == tensors[0].size(-1)
        assert x.stride(-1) == 1 and x.size(-1) % 8 == 0


def sequences(cum_q, cum_k, max_q, max_k, causal, left, right, dtype):
    """Each one's rows, and its additive mask: windows count from the bottom right."""
    assert cum_q.dtype == cum_k.dtype == torch.int32
    right = 0 if causal else right
    for (q0, q1), (k0, k1) in zip(*(itertools.pairwise(x.tolist()) for x in (cum_q, cum_k)), strict=True):
        assert 0 < q1 - q0 <= max_q and 0 < k1 - k0 <= max_k
        assert q1 - q0 <= k1 - k0 or (left, right) == (-1, -1)
        ahead = torch.arange(k0 - k1, 0) - torch.arange(q0 - q1, 0)[:, None]
        seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
        assert seen.any(1).all(), "the CPU operator gives an empty row a log-sum-exp of 0, and flash +inf"
        yield slice(q0, q1), slice(k0, k1), torch.where(seen, 0, -torch.inf).to(dtype)


def batched(x):
    return x.transpose(0, 1)[None]


def flash_forward(
    q, k, v, cum_q, cum_k, max_q, max_k, dropout, causal, debug, *, scale, window_size_left, window_size_right
):
    calls["flash"] += 1
    require_dense(q, k, v)
    out, lse = torch.full_like(q, torch.nan), torch.full((q.size(1), q.size(0)), torch.nan)
    for rows, keys, mask in sequences(
        cum_q, cum_k, max_q, max_k, causal, window_size_left, window_size_right, q.dtype
    ):
        inputs = map(batched, (q[rows], k[keys], v[keys]))
        part, lse[:, rows] = aten._scaled_dot_product_flash_attention_for_cpu(
            *inputs, attn_mask=mask, scale=scale
        )
        out[rows] = part[0].transpose(0, 1)
    return out, lse, *(torch.empty(0) for _ in range(3))


def flash_backward(
    d_out,
    q,
    k,
    v,
    out,
    lse,
    cum_q,
    cum_k,
    max_q,
    max_k,
    dropout,
    causal,
    state,
    unused,
    *,
    scale,
    window_size_left,
    window_size_right,
):
    require_dense(d_out, q, k, v, out)
    assert lse.is_contiguous() and lse.shape == (q.size(1), q.size(0))
    gradients = [torch.full_like(x, torch.nan) for x in (q, k, v)]
    for rows, keys, mask in sequences(
        cum_q, cum_k, max_q, max_k, causal, window_size_left, window_size_right, q.dtype
    ):
        inputs = map(batched, (d_out[rows], q[rows], k[keys], v[keys], out[rows]))
        parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, lse[None, :, rows], 0.0, False, attn_mask=mask, scale=scale
        )
        for gradient, where, part in zip(gradients, (rows, keys, keys), parts, strict=True):
            gradient[where] = part[0].transpose(0, 1)
    return tuple(gradients)


def cudnn_forward(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale):
    calls["cudnn"] += 1
    require_dense(q, k, v)
    assert with_lse and min(q.size(2), k.size(2)) > 1 and (not causal or q.size(2) == k.size(2))
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)
    return out, lse[..., None].contiguous(), None, None, q.size(2), k.size(2), None, None, None


def cudnn_backward(
    d_out, q, k, v, out, lse, seed, offset, bias, cum_q, cum_k, max_q, max_k, dropout, causal, *, scale
):
    require_dense(d_out, q, k, v, out)
    assert lse.is_contiguous() and lse.shape == (*q.shape[:3], 1) and (max_q, max_k) == (q.size(2), k.size(2))
    assert d_out.stride() == out.stride()
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        d_out, q, k, v, out, lse[..., 0], 0.0, causal, scale=scale
    )


def ragged_cudnn_forward(q, k, v, bias, cum_q, cum_k, max_q, max_k, with_lse, dropout=0.0, causal=False):
    """For the benchmark, which calls it as a peer."""
    sizes, unread = (cum_q, cum_k, max_q, max_k), [torch.empty(0) for _ in range(3)]
    out, lse, *_ = flash_forward(q, k, v, *sizes, dropout, causal, False, **_WITHOUT_A_WINDOW)
    return out, lse, cum_q.clone(), cum_k.clone(), max_q, max_k, *unread


def ragged_cudnn_backward(d_out, q, k, v, out, lse, seed, offset, bias, *sizes_dropout_causal):
    return flash_backward(d_out, q, k, v, out, lse, *sizes_dropout_causal, None, None, **_WITHOUT_A_WINDOW)


@contextlib.contextmanager
def registered(**replacements):
    kernels = {
        "_flash_attention_forward": flash_forward,
        "_flash_attention_backward": flash_backward,
        "_scaled_dot_product_cudnn_attention": cudnn_forward,
        "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
        "_cudnn_attention_forward": ragged_cudnn_forward,
        "_cudnn_attention_backward": ragged_cudnn_backward,
    }
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in (kernels | replacements).items():
            library.impl(name, kernel, "CPU", allow_override=True)
        yield
