"""The convolution and the recurrences on shards, against float64. `make test-gpu` runs it too."""

import functools
import itertools
import random
from typing import NamedTuple

import pytest
import recurrences
import torch
import torch._dynamo
import torch.distributed as dist
import unsplit
from models import DEVICE
from no_reads import mark, marks_count, no_reads
from sweeps import WHOLE, sweep
from thread_ranks import ThreadCommunicator, on_threads
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ringspan
from ringspan import Mask, Plan

LAYOUTS = ["contiguous", "zigzag", "zigzag-documents", "balanced", "whole-documents", "auto", "scattered"]
HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM = 6, 2, 5, 7


class Case(NamedTuple):
    """Tensors with tokens are [batch, tokens, ...]. Decays are so slow that a lost state shows."""

    by_token: list[torch.Tensor]
    weights: list[torch.Tensor]
    split: object  # takes the plan, and then the tensors
    reference: object  # takes one document's tensors, and the weights


def convolution(draw, width=4, kernel=None):
    return Case(
        [draw(11)],
        [draw(11, width)[0, 0], draw(11)[0, 0]],
        lambda plan, x, weight, bias: (
            ringspan.causal_conv1d(x.mT, weight, plan, bias, "silu", kernel=kernel).mT
        ),
        functools.partial(recurrences.convolution, activation="silu"),
    )


def delta_rule(draw, gate=(), kernel=None):
    q, k, v = draw(KEY_HEADS, KEY_DIM), draw(KEY_HEADS, KEY_DIM), draw(HEADS, VALUE_DIM)
    return Case(
        [q, k, v, -draw(HEADS, *gate).abs() / 100, draw(HEADS).sigmoid() / 8],
        [],
        lambda plan, *tensors: ringspan.gated_delta_rule(*tensors, plan, 0.7, True, kernel=kernel),
        functools.partial(recurrences.delta_rule, scale=0.7, normalize=True),
    )


def mamba2(draw, kernel=None):
    options = {"dt_softplus": True, "dt_limit": (0.2, 1.5)}
    return Case(
        [draw(HEADS, VALUE_DIM), draw(HEADS), draw(KEY_HEADS, KEY_DIM), draw(KEY_HEADS, KEY_DIM)],
        [-draw(HEADS)[0, 0].abs() / 100, draw(HEADS)[0, 0], draw(HEADS)[0, 0]],
        lambda plan, x, dt, B, C, A, D, dt_bias: ringspan.mamba2_scan(
            x, dt, A, B, C, plan, 16, D, dt_bias, **options, kernel=kernel
        ),
        functools.partial(recurrences.mamba2, **options),
    )


CASES = {
    "convolution": convolution,
    "delta rule": delta_rule,
    "a gate for each channel": functools.partial(delta_rule, gate=(KEY_DIM,)),
    "mamba-2": mamba2,
}


def make(name, tokens, batch=1, dtype=torch.float32, **options):
    generator = torch.Generator().manual_seed(tokens)

    def draw(*shape):
        return torch.randn(batch, tokens, *shape, generator=generator).to(dtype).double()

    case = CASES[name](draw, **options)
    return Case(*([x.to(dtype) for x in each] for each in case[:2]), *case[2:])


def scattered(tokens, degree):
    """Runs of a few tokens in no order, and none on the last rank."""
    draws, runs, start = random.Random(tokens), [[] for _ in range(degree)], 0
    while start < tokens:
        end = min(start + draws.choice([1, 1, 2, 5, 70]), tokens)
        runs[draws.randrange(max(degree - 1, 1))].append((start, end))
        start = end
    return [draws.sample(own, len(own)) for own in runs]


def plan_for(group, rows, layout):
    masks = [Mask(lengths, parents=parents) for lengths, parents in rows]
    degree = 1 if group is None else group.size() if hasattr(group, "size") else group.degree
    runs = scattered(masks[0].tokens, degree) if layout == "scattered" else layout
    return Plan(masks[0] if len(masks) == 1 else Mask.stack(masks), group, layout=runs)


def upstream(like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def expected(case, rows):
    leaves = [x.double().requires_grad_() for x in case.by_token + case.weights]
    by_token, weights = leaves[: len(case.by_token)], leaves[len(case.by_token) :]
    out = torch.stack(
        [
            recurrences.by_document(lambda *own: case.reference(*own, *weights), *row, *tensors)
            for row, *tensors in zip(itertools.cycle(rows), *by_token)
        ]
    )
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream(out))]


def run(case, plan, want, call=None):
    """Checks this rank's rows, and returns its shares of the weights' gradients."""
    leaves = [
        x.to(DEVICE).clone().requires_grad_()
        for x in [plan.shard(x, 1) for x in case.by_token] + case.weights
    ]
    out = (call or case.split)(plan, *leaves)
    got = out, *torch.autograd.grad(out, leaves, plan.shard(upstream(want[0]), 1).to(out))
    assert out.dtype == leaves[0].dtype
    for i in range(1 + len(case.by_token)):
        tolerance = unsplit.TOLERANCE.get(out.dtype, 1e-12)
        unsplit.assert_close(
            f"result {i}", got[i], plan.shard(want[i], 1), tolerance, unsplit.largest(want[i])
        )
    return got[1 + len(case.by_token) :]


def assert_shares(case, shares, want):
    for i, share in enumerate(zip(*shares, strict=True), 1 + len(case.by_token)):
        total = sum(x.double() for x in share)
        unsplit.assert_close(f"result {i}", total, want[i], unsplit.TOLERANCE.get(share[0].dtype, 1e-12))


def check(name, rows, degree, layout, batch=None, **options):
    case = make(name, sum(rows[0][0]), batch or len(rows), **options)
    want = expected(case, rows)
    assert_shares(
        case, on_threads(degree, lambda group: run(case, plan_for(group, rows, layout), want)), want
    )


PACKED = [([131, 1, 2, 0, 23, 3, 70], None)]
SHARED = [([37, 0, 2, 29, 1, 9, 1, 20, 5], [-1, 0, 0, 1, 2, 4, -1, 6, 0])]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("layout", "degree"),
    sweep(LAYOUTS, [1, 3, 8], sample=[("balanced", 3), ("zigzag-documents", 8), ("scattered", 3)]),
)
def test_packed_documents_on_every_layout(name, layout, degree):
    check(name, PACKED, degree, layout, dtype=torch.float64)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("layout", LAYOUTS if WHOLE else ["contiguous", "scattered"])
def test_each_response_starts_from_its_prompts_state(name, layout):
    check(name, SHARED, 5, layout)


@pytest.mark.parametrize("name", CASES)
def test_rows_of_a_batch_and_more_ranks_than_tokens(name):
    check(name, [([20, 9, 4], [-1, 0, 0]), ([1, 32], None)], 3, "zigzag")
    check(name, [([3], None)], 5, "contiguous", batch=2)


@pytest.mark.parametrize("name", CASES)
def test_bf16(name):
    check(name, [([90, 7], None)], 3, "zigzag", dtype=torch.bfloat16)


@pytest.mark.parametrize("width", [1, 2, 9])
def test_a_convolution_of_any_width(width):
    check("convolution", SHARED, 3, "scattered", width=width)


def like_fla(calls, q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, **packing):
    """What flash-linear-attention 0.6 requires and returns."""
    bounds = packing.pop("cu_seqlens", torch.tensor([0, q.size(1)])).tolist()
    assert packing.pop("cu_seqlens_cpu", torch.tensor(bounds)).tolist() == bounds and not packing
    assert q.size(0) == 1 and beta.shape == v.shape[:3]
    assert initial_state is None or (
        initial_state.dtype == torch.float32 and len(initial_state) == len(bounds) - 1
    )
    calls.append(len(bounds) - 1)
    results = [
        recurrences.delta_rule(
            *(x[0, start:end] for x in (q, k, v, g, beta)),
            normalize=use_qk_l2norm_in_kernel,
            state=None if initial_state is None else initial_state[i],
            with_state=True,
        )
        for i, (start, end) in enumerate(itertools.pairwise(bounds))
    ]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs)[None], torch.stack(states) if output_final_state else None


def like_mamba_ssm(calls, x, dt, A, B, C, chunk_size, D, dt_limit, seq_idx=None):
    assert len(x) == 1 and (
        seq_idx is None or (seq_idx.shape == x.shape[:2] and seq_idx.dtype == torch.int32)
    )
    lengths = (
        [x.size(1)] if seq_idx is None else seq_idx[0].unique_consecutive(return_counts=True)[1].tolist()
    )
    calls.append(len(lengths))
    scan = functools.partial(recurrences.mamba2, A=A, D=D, dt_limit=dt_limit)
    return recurrences.by_document(scan, lengths, None, x[0], dt[0], B[0], C[0])[None]


@pytest.mark.parametrize(
    ("name", "kernel", "most"), [("delta rule", like_fla, 2), ("mamba-2", like_mamba_ssm, 1)]
)
def test_a_kernel_that_takes_packed_documents_gets_them_in_few_calls(name, kernel, most):
    calls = []
    kernel = functools.partial(kernel, calls)
    check(name, SHARED, 3, "scattered", kernel=kernel)
    calls.clear()
    check(name, PACKED, 3, "zigzag", kernel=kernel)
    assert len(calls) <= 3 * most and max(calls) > 2


def test_a_kernel_that_drops_the_bounds_of_documents_is_not_given_any():
    def kernel(*tensors, cu_seqlens=None, cu_seqlens_cpu=None, **options):
        return ringspan._recurrent.kernels.delta_rule(*tensors, **options)

    check("delta rule", PACKED, 3, "zigzag", kernel=kernel)


@pytest.mark.parametrize("name", CASES)
def test_traffic_does_not_grow_with_the_tokens_and_whole_documents_have_none(name, monkeypatch):
    sent, start = [], ThreadCommunicator.start

    def counted(comm, transfers, tag):
        sent.extend(each.data.nbytes for each in transfers if each.sending)
        return start(comm, transfers, tag)

    def traffic(lengths, layout):
        case = make(name, sum(lengths))

        def work(group):
            plan = Plan(Mask(lengths), group, layout=layout)
            shards = [plan.shard(x, 1).requires_grad_() for x in case.by_token]
            case.split(plan, *shards, *case.weights).sum().backward()

        sent.clear()
        on_threads(3, work)
        return sum(sent)

    monkeypatch.setattr(ThreadCommunicator, "start", counted)
    assert traffic([60], "zigzag") == traffic([600], "zigzag") > traffic([20, 11, 9, 20], "contiguous") == 0


def test_auto_cuts_fewer_documents_for_recurrent_layers():
    def cuts(layers):
        machine = ringspan.Machine(flops=5e14, node_bandwidth=3e11)
        (runs, *_) = on_threads(
            8, lambda group: Plan(Mask([8192] * 3), group, machine=machine, recurrent_layers=layers).runs
        )
        return sum(start % 8192 > 0 for own in runs for start, _ in own)

    assert cuts(30) < cuts(0)


def all_of(value, group):
    everyone = [None] * group.size()
    dist.all_gather_object(everyone, value, group)
    return everyone


KEEPS_GEMMS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])


@pytest.mark.skipif(DEVICE != "cpu", reason="gloo")
@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize("name", CASES)
def test_checkpointing_on_gloo_ranks(group, name):
    """On the contiguous layout, the first rank needs no state and the last gives none."""
    case = make(name, 104)
    for layout, options in (("contiguous", {}), ("scattered", {"context_fn": KEEPS_GEMMS})):
        want, call = (
            expected(case, SHARED),
            functools.partial(checkpoint, case.split, use_reentrant=False, **options),
        )
        assert_shares(case, all_of(run(case, plan_for(group, SHARED, layout), want, call), group), want)


@pytest.mark.skipif(DEVICE != "cpu", reason="gloo")
@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize(
    ("name", "backend"), sweep(CASES, ["aot_eager", "inductor"], sample=[("mamba-2", "aot_eager")])
)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_batch(group, name, backend):
    torch._dynamo.reset()
    compiled = torch.compile(make(name, 1).split, backend=backend, fullgraph=True, dynamic=True)
    for rows in (PACKED, SHARED):
        case = make(name, sum(rows[0][0]))
        want = expected(case, rows)
        assert_shares(case, all_of(run(case, plan_for(group, rows, "balanced"), want, compiled), group), want)


@pytest.mark.parametrize("name", CASES)
def test_a_new_plan_reads_nothing_from_the_device(name):
    case = make(name, 104)

    def step(plan, watched):
        leaves = [
            x.to(DEVICE).requires_grad_() for x in [plan.shard(x, 1) for x in case.by_token] + case.weights
        ]
        mark(*leaves)
        with watched:
            case.split(plan, *leaves).sum().backward()
        assert all(x.grad.isfinite().all() for x in leaves)

    with marks_count():
        step(plan_for(None, SHARED, "contiguous"), torch.enable_grad())
        step(plan_for(None, SHARED, "scattered"), no_reads(DEVICE))


def ones(*shape):
    return torch.ones(1, 4, *shape)


@pytest.mark.skipif(DEVICE != "cpu", reason="gloo")
@pytest.mark.parametrize("group", [3])
def test_one_ranks_bad_or_different_tensors_are_an_error_on_all(group):
    plan = Plan(Mask(12), group)
    usual = {
        "q": ones(2, 3),
        "k": ones(2, 3),
        "v": ones(2, 5),
        "g": -ones(2),
        "beta": ones(2) / 9,
        "plan": plan,
    }
    for given, phrase in [
        ({"v": ones(2, 6)}, "ranks differ in value_dim: 5 on rank 0, 6 on rank 1"),
        ({"k": ones(2, 4)}, "rank 1: q and k differ in their key_dim: 3 and 4"),
        ({"g": ones()}, r"g is \(1, 4\), but must have the dimensions batch, tokens, heads, \(key_dim\)"),
        ({"q": ones(3, 3), "k": ones(3, 3)}, "the 3 key_heads do not divide the 2 heads"),
        ({"beta": None}, "beta must be a plain tensor of floats"),
        ({"scale": "1"}, "scale must be a number"),
        (
            {name: x[:, :3] for name, x in usual.items() if name != "plan"},
            "v has 3 tokens, but this rank holds 4",
        ),
        ({"plan": Plan(Mask([4, 8]), group)}, "ranks differ in the number of documents"),
    ]:
        with pytest.raises((TypeError, ValueError), match=phrase):
            ringspan.gated_delta_rule(**usual | (given if group.rank() == 1 else {}))
    with pytest.raises(ValueError, match="activation is 'relu'"):
        ringspan.causal_conv1d(
            ones(3).mT, torch.ones(3, 2), plan, activation="relu" if group.rank() else None
        )
    assert ringspan.gated_delta_rule(**usual).isfinite().all()
