"""Random attention problems, and their comparison with the reference."""

import functools
import itertools
import random
from dataclasses import dataclass, field

import torch
import unsplit

import ringspan

STRATEGIES = ["ring", "allgather", "alltoall", "hybrid", "relay", "auto"]
LAYOUTS = ["contiguous", "zigzag", "zigzag-documents", "balanced", "whole-documents", "auto", "own"]
PLAIN_MASKS = ["causal", "full", "prefix", "block", "prompt"]
WINDOW_MASKS = ["window", "band", "sinks", "slices"]
MASKS = [*PLAIN_MASKS, *WINDOW_MASKS, "predicate"]
SCORES = ["scale", "softcap", "alibi_slopes", "bias", "sinks"]
HALVES = [torch.bfloat16, torch.float16]


@dataclass
class Problem:
    mask: ringspan.Mask
    visible: torch.Tensor
    position: torch.Tensor | None = None
    heads: tuple = (4, 2)
    dims: tuple = (16, 16)
    dtype: torch.dtype = torch.float32
    batch: int = 1
    form: str = "head-major"  # or "token-major", or "packed"
    lse_in_loss: bool = False
    scores: dict = field(default_factory=dict)
    plan: dict = field(default_factory=dict)
    seed: int = 0

    @staticmethod
    def of(lengths, *, settings=None, **fields):
        settings = settings or {}
        return Problem(ringspan.Mask(lengths, **settings), *unsplit.dense(lengths, **settings), **fields)


def draw_mask(draw, kind):
    lengths = [
        draw.choice([0, 1, 2, draw.randint(3, 40), draw.randint(40, 170)]) for _ in range(draw.randint(0, 4))
    ]
    lengths.insert(draw.randint(0, len(lengths)), draw.randint(1, 190))
    tokens = sum(lengths)
    index = torch.arange(tokens)
    q, k = index[:, None], index[None, :]
    if kind == "slices":
        cut, lo = draw.randint(0, tokens), draw.randint(-50, 5)
        slices = [(0, cut, cut // 2, tokens, lo, lo + 33), (cut + (tokens - cut) // 3, tokens, 0, cut)]
        visible = (q < cut) & (k >= cut // 2) & (k - q >= lo) & (k - q <= lo + 33)
        visible |= (q >= slices[1][0]) & (k < cut)
        return Problem(ringspan.Mask.from_slices(tokens, slices), visible, index)
    settings = {
        "full": {"causal": False},
        "prefix": {"prefixes": [draw.randint(0, length) for length in lengths]},
        "block": {"block": draw.randint(8, 50)},
        "prompt": {"parents": [draw.randint(-1, i - 1) for i in range(len(lengths))]},
        "window": {"window_size": (draw.randint(0, 70), 0)},
        "band": {"causal": False, "window_size": (draw.randint(-1, 50), draw.randint(0, 50))},
        "sinks": {"window_size": (draw.randint(0, 40), 0), "sink_tokens": draw.randint(1, 9)},
    }.get(kind, {})
    problem = Problem.of(lengths, settings=settings)
    if kind == "predicate":
        problem.mask = problem.mask.filter(lambda b, h, q, k: ((q * 7 + k) % 5 != 0) & (q % 31 != 3))
        problem.visible &= ((q * 7 + k) % 5 != 0) & (q % 31 != 3)
    return problem


def draw_problem(seed, degree, masks=MASKS, scores=SCORES, dtypes=(torch.float32, torch.float32, *HALVES)):
    """Consecutive seeds go through all masks, and then pair them with other strategies."""
    draw, generator = random.Random(f"{seed} {degree}"), torch.Generator().manual_seed(seed)
    p = draw_mask(draw, masks[seed % len(masks)])
    p.heads = draw.choice([(1, 1), (4, 4), (6, 2), (8, 1), (9, 3), (14, 2)])
    p.dims = draw.choice([(16, 16), (5, 5), (24, 9), (64, 64), (8, 40)])
    p.dtype, p.seed, p.lse_in_loss = draw.choice(dtypes), seed, draw.random() < 0.4
    p.form = draw.choice(["head-major", "token-major", "packed"])
    p.batch = 1 if p.form == "packed" else draw.choice([1, 2])
    heads, tokens = p.heads[0], p.mask.tokens
    bias_shape = draw.choice([(p.batch, heads, tokens, tokens), (tokens, tokens), (heads, 1, tokens)])
    values = {
        "scale": 0.21,
        "softcap": 2.5,
        "alibi_slopes": torch.rand(heads, generator=generator) / 4,
        "bias": torch.randn(bias_shape, generator=generator),
        "sinks": torch.randn(heads, generator=generator),
    }
    p.scores = {name: values[name] for name in scores if draw.random() < 0.35}
    p.plan = {
        "strategy": STRATEGIES[(seed + seed // len(masks)) % len(STRATEGIES)],
        "layout": draw.choice(LAYOUTS),
    }
    if p.plan["layout"] == "own":
        runs = list(itertools.pairwise(sorted([0, tokens, *(draw.randint(0, tokens) for _ in range(5))])))
        draw.shuffle(runs)
        owners = [draw.randrange(degree) for _ in runs]
        p.plan["layout"] = [
            [run for run, own in zip(runs, owners, strict=True) if own == r] for r in range(degree)
        ]
    if draw.random() < 0.25:
        p.plan["key_budget"] = 40 * degree * 6 * 4 * p.heads[1] * sum(p.dims)
    if p.plan["strategy"] == "relay":
        p.plan["machine"] = ringspan.Machine(bandwidth=1e6, nodes=[draw.randrange(3) for _ in range(degree)])
    return p


def check(p, group, attend=None, device="cpu", change=None, **options):
    """Compares this rank's results and gradients with the reference. Returns both gradients of the sinks.

    `attend(q, k, v, plan)` stands in for ringspan.attention, and may return the output alone.
    """
    generator, tokens = torch.Generator().manual_seed(p.seed), p.mask.tokens
    (heads, kv_heads), (dim, value_dim) = p.heads, p.dims
    shapes = [(heads, dim), (kv_heads, dim), (kv_heads, value_dim), (heads, value_dim)]
    *whole, d_out = (torch.randn(p.batch, h, tokens, d, generator=generator).to(p.dtype) for h, d in shapes)
    d_lse = torch.randn(p.batch, heads, tokens, generator=generator) * p.lse_in_loss
    d_out[:, :, ::5] = 0  # as for tokens without a target

    exact = [x.double().requires_grad_() for x in whole]
    sinks = {name: x.double().requires_grad_() for name, x in p.scores.items() if name == "sinks"}
    expected = unsplit.attend(*exact, p.visible, p.position, change=change, **p.scores | sinks)
    torch.autograd.backward(expected, (d_out.double(), d_lse.double()))

    plan = ringspan.Plan(p.mask, group, **p.plan)
    leaves = [plan.shard(x.to(device), 2) for x in whole]
    if p.form != "head-major":
        leaves = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in leaves]
    q, k, v = (x.requires_grad_() for x in leaves)
    scores = {name: x.to(device, copy=True) if torch.is_tensor(x) else x for name, x in p.scores.items()}
    if sinks:
        scores["sinks"].requires_grad_()
    if attend is None:
        attend = functools.partial(ringspan.attention, return_lse=True, **scores, **options)
    if p.form == "packed":
        results = [x.transpose(0, 1)[None] for x in attend(*(x[0].transpose(0, 1) for x in (q, k, v)), plan)]
    else:
        results = attend(q, k, v, plan)
        results = [results] if torch.is_tensor(results) else results
    used = 1 + p.lse_in_loss
    torch.autograd.backward(results[:used], [plan.shard(x.to(device), 2) for x in (d_out, d_lse)][:used])

    assert results[0].dtype == p.dtype
    names = ["dq", "dk", "dv", "out", "lse"]
    gots, wants = [q.grad, k.grad, v.grad, *results], [*(x.grad for x in exact), *expected]
    for name, got, want in zip(names, gots, wants, strict=False):
        tolerance = unsplit.TOLERANCE[p.dtype]
        if name == "lse":  # fp32 in any case, but PyTorch's 16-bit kernels take a cheaper exponential
            tolerance = min(tolerance, 1e-3 if "backend" in options else unsplit.TOLERANCE[torch.float32])
        unsplit.assert_close(
            f"{name} of seed {p.seed}", got, want[:, :, plan.indices], tolerance, unsplit.largest(want)
        )
    return (scores["sinks"].grad, sinks["sinks"].grad) if sinks else None


def check_sinks(p, total, want):
    """A sum over all queries, whose errors add like a random walk."""
    tolerance = unsplit.TOLERANCE[p.dtype] * (p.mask.tokens * p.batch) ** 0.5 / 4
    unsplit.assert_close(f"d_sinks of seed {p.seed}", total, want, max(tolerance, unsplit.TOLERANCE[p.dtype]))
