"""Ranks that differ, and one rank's bad input: the same error on all, and the group stays usable."""

import pytest
import torch
from problems import Problem, check

import ringspan
from ringspan import Mask, Plan


def call(
    group, lengths=(3, 6), mask=None, plan=None, shape=(1, 4, 2, 8), dtype=torch.float32, edit=None, **options
):
    made = Plan(Mask(lengths, **mask or {}), group, **{"layout": "contiguous"} | (plan or {}))
    batch, heads, kv_heads, dim = shape
    qkv = [
        torch.ones(batch, count, len(made.indices), dim, dtype=dtype) for count in (heads, kv_heads, kv_heads)
    ]
    return ringspan.attention(*(edit(*qkv) if edit else qkv), made, **options)


DIFFERENCES = [
    ({"lengths": (4, 5)}, "ranks 0 and 1 differ in the documents' lengths"),
    ({"lengths": (3, 7)}, "number of tokens: 9 on rank 0, 10 on rank 1"),
    ({"lengths": (9,)}, "number of documents: 2 on rank 0, 1 on rank 1"),
    ({"mask": {"sliding_window": 2}}, "number of pairs"),
    ({"plan": {"strategy": "alltoall"}}, "strategy: auto on rank 0, alltoall on rank 1"),
    ({"plan": {"layout": "zigzag"}}, "differ in the layout"),
    ({"plan": {"key_budget": 1 << 20}}, "key budget"),
    ({"plan": {"machine": ringspan.Machine(flops=1e9)}}, "differ in the machine"),
    ({"shape": (2, 4, 2, 8)}, "batch size"),
    ({"shape": (1, 4, 4, 8)}, "KV heads: 2 on rank 0, 4 on rank 1"),
    ({"dtype": torch.bfloat16}, "type: torch.float32 on rank 0, torch.bfloat16"),
    ({"scale": 0.5}, "the scale"),
    ({"softcap": 3}, "soft cap"),
    ({"sinks": [0.0] * 4}, "the sinks"),
    ({"alibi_slopes": [1.0] * 4}, "ALiBi"),
    ({"bias": torch.zeros(9)}, "having a bias"),
    ({"dropout_p": 0.1}, "dropout"),
    ({"backend": "flex"}, "backend: cpu on rank 0, flex on rank 1"),
]

BAD_INPUTS = [
    (
        {"edit": lambda q, k, v: (q[:, :, 1:], k, v)},
        ValueError,
        "q has 2 tokens, but this rank holds 3 of 9",
    ),
    ({"edit": lambda q, k, v: (q, k[..., 1:], v)}, ValueError, "head size"),
    ({"edit": lambda q, k, v: (q, k, v[:, 1:])}, ValueError, "number of heads"),
    ({"edit": lambda q, k, v: (q, k, v.expand(2, -1, -1, -1))}, ValueError, "batch size"),
    ({"edit": lambda q, k, v: (q, k.half(), v)}, TypeError, "torch.float16"),
    ({"edit": lambda q, k, v: (q[0], k, v)}, ValueError, "3, 4 and 4 dimensions"),
    ({"edit": lambda q, k, v: (q, None, v)}, TypeError, "must be tensors"),
    ({"shape": (1, 4, 3, 8)}, ValueError, "KV heads"),
    ({"shape": (1, 4, 2, 257)}, ValueError, "256"),
    ({"dtype": torch.float64}, NotImplementedError, "not torch.float64"),
    ({"plan": {"key_budget": 1}}, ValueError, "too small"),
    ({"scale": float("nan")}, ValueError, "scale is nan"),
    ({"scale": "1"}, TypeError, "scale must be a number"),
    ({"softcap": -1}, ValueError, "softcap"),
    ({"dropout_p": 1}, ValueError, "dropout_p"),
    ({"sinks": torch.zeros(2)}, ValueError, r"sinks is \(2,\)"),
    ({"bias": torch.zeros(3, 3)}, ValueError, "bias is"),
    ({"bias": torch.zeros(9, dtype=torch.bool)}, TypeError, "bias must be a tensor of floats"),
    ({"bias": torch.zeros(9, requires_grad=True)}, NotImplementedError, "bias gets no gradient"),
    ({"alibi_slopes": torch.zeros(4, requires_grad=True)}, NotImplementedError, "no gradient"),
    ({"exact": True, "backend": "flex"}, NotImplementedError, "'flex' lacks exact mode"),
    ({"backend": "triton"}, ValueError, "one of auto, cpu"),
    ({"backend": "cudnn"}, NotImplementedError, "'cudnn' lacks a kernel for cpu"),
    ({"backend": "flex", "dropout_p": 0.1}, NotImplementedError, "'flex' lacks dropout_p"),
]


@pytest.mark.parametrize("group", [3])
def test_ranks_that_differ_all_say_in_what(group):
    for difference, phrase in DIFFERENCES:
        with pytest.raises(ValueError, match=phrase):
            call(group, **difference if group.rank() == 1 else {})
    check(Problem.of([40]), group)


@pytest.mark.parametrize("group", [3])
def test_one_ranks_bad_input_is_an_error_on_all(group):
    for bad, kind, phrase in BAD_INPUTS:
        with pytest.raises(kind, match=f"^rank 2: .*{phrase}"):
            call(group, **bad if group.rank() == 2 else {})
        with pytest.raises(kind, match=f"^(?!rank).*{phrase}"):
            call(group, **bad)
    check(Problem.of([40]), group)


@pytest.mark.parametrize("group", [2])
def test_ranks_in_different_calls_say_so(group):
    plan = Plan(Mask(8), group)
    x = torch.ones(4, 1, 2, requires_grad=True)
    out = ringspan.attention(x, x, x, plan)
    with pytest.raises(ValueError, match="attention's backward on rank 0, unshard on rank 1"):
        plan.unshard(x) if group.rank() else out.sum().backward()
    with pytest.raises(ValueError, match=r"rank 1: this rank holds 4 tokens, which is not dimension 1"):
        plan.unshard(x, group.rank())
    with pytest.raises(ValueError, match="differ in the type"):
        plan.unshard(x.half() if group.rank() else x)


@pytest.mark.parametrize(
    ("make", "kind", "phrase"),
    [
        (lambda: Plan([3, 5]), TypeError, "ringspan.Mask"),
        (lambda: Plan([Mask(3), Mask(4)]), ValueError, "differ in length"),
        (lambda: Plan(Mask(3), "cp"), TypeError, "process group"),
        (lambda: Plan(Mask(3), strategy="ulysses"), ValueError, "alltoall"),
        (lambda: Plan(Mask(3), layout="striped"), ValueError, "zigzag"),
        (lambda: Plan(Mask(3), layout=[[(0, 2)]]), ValueError, "token 2"),
        (lambda: Plan(Mask(3), layout=[[(0, 2)], [(2, 3)]]), ValueError, "each of the 1 ranks"),
        (lambda: Plan(Mask(3), ulysses_degree=1 << 32), ValueError, "too large"),
        (lambda: Plan(Mask(3)).shard(torch.ones(3, 4), 1), ValueError, "4 tokens, but the mask has 3"),
        (lambda: ringspan.attention(*[torch.ones(3, 1, 1)] * 3, Mask(3)), TypeError, "not Mask"),
    ],
)
def test_bad_plans_are_refused(make, kind, phrase):
    with pytest.raises(kind, match=phrase):
        make()
