"""The reference: dense masks from their definitions, and attention in float64. It shares no code."""

import torch

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}


def dense(
    lengths,
    causal=True,
    window_size=(-1, -1),
    sink_tokens=0,
    block=0,
    prefixes=None,
    parents=None,
    chunk=0,
    spans=(),
):
    """Which pairs are visible, and each token's position."""
    tokens = []
    ancestors, ends = [], []
    for document, length in enumerate(lengths):
        parent = parents[document] if parents else -1
        ancestors.append({document} | (ancestors[parent] if parent >= 0 else set()))
        start = ends[parent] if parent >= 0 else 0
        ends.append(start + length)
        tokens += [(document, position) for position in range(start, start + length)]
    document, position = torch.tensor(tokens, dtype=torch.long).view(-1, 2).T
    related = torch.tensor([[other in own for other in range(len(lengths))] for own in ancestors])
    q, k = position[:, None], position[None, :]
    allowed = (k <= q) | (not causal)
    if block:
        allowed |= k // block == q // block
    if prefixes:
        prefix = torch.tensor(prefixes)[document]
        is_in = position - (torch.tensor(ends) - torch.tensor(lengths))[document] < prefix
        allowed |= is_in[:, None] & is_in
    for start, end in spans:
        allowed[start:end, start:end] = True
    if chunk:
        allowed &= k // chunk == q // chunk
    left, right = window_size
    if left >= 0:
        allowed &= (q - k <= left) | (k < sink_tokens)
    if right >= 0:
        allowed &= k - q <= right
    return related[document][:, document] & allowed, position


def attend(
    q,
    k,
    v,
    visible,
    position=None,
    scale=None,
    softcap=None,
    alibi_slopes=None,
    bias=None,
    sinks=None,
    change=None,
):
    """[batch, heads, tokens, dim] to the output and the log-sum-exp."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q @ k.mT * (q.size(-1) ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[:, None, None] * (position[:, None] - position).abs()
    if bias is not None:
        scores = scores + bias.double()
    scores = (change(scores) if change else scores).masked_fill(~visible, -torch.inf)
    seen = (scores > -torch.inf).any(-1, keepdim=True) | (sinks is not None)
    extra = torch.where(seen, -torch.inf, 0.0) if sinks is None else sinks[:, None, None]
    everything = torch.cat([scores, extra.expand(*scores.shape[:-1], 1)], -1)
    lse = everything.logsumexp(-1, keepdim=True).masked_fill(~seen, -torch.inf)
    return everything.softmax(-1)[..., :-1] @ v, lse[..., 0]


def assert_close(name, got, want, tolerance, unit=None):
    """Within a share of the largest value, `unit`."""
    got, want = got.detach().cpu().double(), want.detach()
    assert got.shape == want.shape, f"{name} is {tuple(got.shape)}, not {tuple(want.shape)}"
    limit = tolerance * (largest(want) if unit is None else unit)
    error = (got - want).abs().masked_fill(got == want, 0)
    assert (error <= limit).all(), f"{name} is off by {error.max():.3g}, above {limit:.3g}"


def largest(x):
    return max(1.0, float(x.detach().nan_to_num(neginf=0).abs().max())) if x.numel() else 1.0
