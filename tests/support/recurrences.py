"""The reference for convolutions and recurrences: their definitions, a token at a time. It shares no code."""

import torch
import torch.nn.functional as F


def lineages(lengths, parents=None):
    """For each document, the tokens that it goes on from, and then its own."""
    made, start = [], 0
    for document, length in enumerate(lengths):
        before = made[parents[document]] if parents and parents[document] >= 0 else []
        made.append(before + list(range(start, start + length)))
        start += length
    return made


def by_document(function, lengths, parents, *tensors):
    """Tensors are [tokens, ...]. Each document is computed alone, behind a copy of its ancestors."""
    whole = (function(*(x[tokens] for x in tensors)) for tokens in lineages(lengths, parents) if tokens)
    kept = (length for length, tokens in zip(lengths, lineages(lengths, parents), strict=True) if tokens)
    return torch.cat([out[len(out) - length :] for out, length in zip(whole, kept, strict=True)])


def convolution(x, weight, bias=None, activation=None):
    padded = torch.cat([x.new_zeros(weight.size(1) - 1, x.size(1)), x])
    out = sum(padded[i : i + len(x)] * weight[:, i] for i in range(weight.size(1)))
    out = out if bias is None else out + bias
    return F.silu(out) if activation else out


def delta_rule(q, k, v, g, beta, scale=None, normalize=False, state=None, with_state=False):
    if normalize:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.size(1) // x.size(1), 1) for x in (q, k))
    state, outputs = v.new_zeros(v.size(1), k.size(2), v.size(2)) if state is None else state, []
    for query, key, value, gate, rate in zip(q, k, v, g, beta, strict=True):
        state = state * gate.exp().view(len(gate), -1, 1)
        error = value - (key[..., None] * state).sum(1)
        state = state + rate[:, None, None] * key[..., None] * error[:, None]
        outputs.append((query[..., None] * state).sum(1) * (scale or k.size(2) ** -0.5))
    return (torch.stack(outputs), state) if with_state else torch.stack(outputs)


def mamba2(x, dt, B, C, A, D=None, dt_bias=None, dt_softplus=False, dt_limit=(0, torch.inf)):
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (torch.log1p(dt.exp()) if dt_softplus else dt).clamp(*dt_limit)
    B, C = (y.repeat_interleave(x.size(1) // y.size(1), 1) for y in (B, C))
    state, outputs = 0, []
    for value, step, key, query in zip(x, dt, B, C, strict=True):
        state = state * (step * A).exp()[:, None, None] + (step[:, None] * value)[..., None] * key[:, None]
        outputs.append((state * query[:, None]).sum(2))
    return torch.stack(outputs) + (0 if D is None else x * D.view(len(D), -1))
