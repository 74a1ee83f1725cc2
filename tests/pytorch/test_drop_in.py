"""PyTorch's signatures, the style for parallelize_module, and torch.compile."""

import copy
import functools
import inspect
import itertools

import pytest
import torch
import torch.nn.attention.flex_attention as pytorch
import torch.nn.functional as F
from problems import Problem, check
from program import FULL
from sweeps import sweep
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import ringspan
from ringspan import ContextParallel, Mask, Plan

LENGTHS = [140, 1, 36]
DOCUMENT = torch.arange(3).repeat_interleave(torch.tensor(LENGTHS))


def documents(b, h, q, k):
    return (DOCUMENT[q] == DOCUMENT[k]) & (k <= q)


def block_mask_of(mask_mod, tokens=177):
    return create_block_mask(mask_mod, None, None, tokens, tokens, "cpu")


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class PytorchsFlex(nn.Module):
    def forward(self, *args, **kwargs):
        return flex_attention(*args, **kwargs)


def split(module, group, **settings):
    return parallelize_module(module, DeviceMesh.from_group(group, "cpu"), ContextParallel(**settings))


def uneven_runs(tokens, degree):
    """ContiguousShards, and rank 1 has nothing."""
    return [[run] for run in itertools.pairwise([0, 31, *range(31, 29 + degree), tokens])]


def test_the_signatures_are_pytorchs():
    def plain(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert plain(ringspan.flex_attention) == plain(pytorch.flex_attention)
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    assert plain(ringspan.scaled_dot_product_attention) == [
        (a.name, kinds[a.kwarg_only], a.default_value if a.has_default_value() else inspect.Parameter.empty)
        for a in torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    ]


@pytest.mark.parametrize("group", sweep([2, 3, 4], sample=[3]))
def test_the_mask_argument_carries_the_plan(group):
    problem = Problem.of(LENGTHS, batch=2, scores={"scale": 0.4})
    options = {"scale": 0.4, "enable_gqa": True}
    sdpa = ringspan.scaled_dot_product_attention
    check(problem, group, lambda q, k, v, plan: sdpa(q, k, v, attn_mask=plan, **options))
    check(problem, group, lambda q, k, v, plan: sdpa(q, k, v, plan, 0.0, True, **options))

    def flex(q, k, v, plan):
        out, aux = ringspan.flex_attention(
            q, k, v, block_mask=plan, return_aux=AuxRequest(lse=True), **options
        )
        return out, aux.lse

    problem.mask, problem.lse_in_loss = Mask.from_mask_mod(documents, 177), True
    check(problem, group, flex)
    check(problem, group, lambda q, k, v, plan: ringspan.flex_attention(q, k, v, None, plan, 0.4, True, True))


def test_without_a_plan_they_are_unsplit():
    q, k, mask = torch.randn(2, 3, 5, 8), torch.randn(2, 3, 9, 8), torch.randn(5, 9)
    assert torch.equal(
        ringspan.scaled_dot_product_attention(q, k, k, mask), F.scaled_dot_product_attention(q, k, k, mask)
    )
    block_mask = block_mask_of(documents)
    check(
        Problem.of(LENGTHS),
        None,
        lambda q, k, v, _: ringspan.flex_attention(q, k, v, None, block_mask, None, True),
    )


@pytest.mark.parametrize("group", sweep([2, 3, 4], sample=[2]))
def test_the_style_takes_the_plan_from_the_mask_argument_or_its_own(group):
    problem, block_mask = Problem.of(LENGTHS), block_mask_of(documents)
    plan = Plan(problem.mask, group)
    for module, name in (
        (Calls(F.scaled_dot_product_attention), "attn_mask"),
        (Calls(ringspan.scaled_dot_product_attention), "attn_mask"),
        (Calls(ringspan.flex_attention), "block_mask"),
        (PytorchsFlex(), "block_mask"),
        (Calls(torch.compile(flex_attention)), "block_mask"),
    ):
        without, with_plan = (
            split(copy.deepcopy(module), group),
            copy.deepcopy(split(module, group, plan=plan)),
        )
        check(problem, group, lambda q, k, v, plan: without(q, k, v, enable_gqa=True, **{name: plan}))  # noqa: B023
        check(problem, group, lambda q, k, v, _: with_plan(q, k, v, enable_gqa=True))  # noqa: B023
    check(problem, group, lambda q, k, v, _: with_plan(q, k, v, block_mask=block_mask, enable_gqa=True))


@pytest.mark.parametrize("group", sweep([2, 3, 4], sample=[3]))
def test_without_a_plan_the_shards_are_contiguous(group):
    sdpa, flex = split(Calls(F.scaled_dot_product_attention), group), split(PytorchsFlex(), group)
    for tokens, causal in itertools.product((50, 177), (False, True)):
        problem = Problem.of(
            [tokens], settings={"causal": causal}, plan={"layout": uneven_runs(tokens, group.size())}
        )
        check(problem, group, lambda q, k, v, _: sdpa(q, k, v, is_causal=causal, enable_gqa=True))  # noqa: B023
    problem, block_mask = Problem.of(LENGTHS, plan=problem.plan), block_mask_of(documents)
    distance = torch.arange(177)[:, None] - torch.arange(177)

    def attend(q, k, v, _):
        arguments = q, k, v, lambda score, b, h, q, k: score - (q - k) / 50, block_mask, None, True
        return checkpoint(flex, *arguments, use_reentrant=False)

    check(problem, group, attend, change=lambda scores: scores - distance / 50)


@pytest.mark.parametrize("group", [3])
def test_what_a_wrapper_adds_is_kept(group):
    class Wrapper(nn.Module):
        def forward(self, q, k, v):
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.1, enable_gqa=True)

    problem = Problem.of([101], scores={"scale": 0.1})
    module = split(Wrapper(), group, seq_dim=1, plan=Plan(problem.mask, group))
    check(problem, group, lambda *qkv: module(*(x.transpose(1, 2) for x in qkv[:3])))


@pytest.mark.parametrize("group", [2])
def test_what_would_come_out_wrong_is_refused(group):
    class AddsAScale(nn.Module):
        def forward(self, *args, **kwargs):
            return flex_attention(*args, scale=0.1, **kwargs)

    class ChecksInside(nn.Module):
        def forward(self, *args):
            return checkpoint(F.scaled_dot_product_attention, *args, use_reentrant=True)

    x, learned = torch.ones(1, 2, 4, 16), torch.ones(8, requires_grad=True)
    causal, full = Plan(Mask(8), group), Plan(Mask(8, causal=False), group)
    sdpa, flex = (
        split(Calls(f), group, plan=causal) for f in (F.scaled_dot_product_attention, flex_attention)
    )
    for attempt, phrase in (
        (lambda: sdpa(x, x, x, full, is_causal=True), "lets queries see later keys"),
        (lambda: sdpa(x, x, x, torch.ones(8, 8)), "a Tensor cannot be split"),
        (lambda: sdpa(*[DTensor.from_local(x, DeviceMesh.from_group(group, "cpu"))] * 3), "to_local"),
        (lambda: split(ChecksInside(), group)(*[x * learned[0]] * 3), "checkpointing around it"),
        (lambda: sdpa(x, x, x, Plan(Mask(4))), "for other ranks"),
        (lambda: sdpa(x.repeat(1, 2, 1, 1), x, x), "enable_gqa is False"),
        (
            lambda: flex(x, x, x, block_mask=block_mask_of(lambda b, h, q, k: q <= k, 8)),
            "that the mask of plan= lacks",
        ),
        (
            lambda: flex(x, x, x, lambda s, b, h, q, k: s + learned[k]),
            "softcap, alibi_slopes, bias and .* sinks",
        ),
        (lambda: flex(x, x, x, kernel_options={"BLOCK_M": 64}), "kernel_options"),
        (lambda: flex(x, x, x, return_aux=AuxRequest(max_scores=True)), "max_scores"),
        (
            lambda: split(PytorchsFlex(), group)(x, x, x, block_mask=block_mask_of(documents, 4)),
            "shards have 4 . 4",
        ),
        (lambda: split(Calls(lambda q, k, v: q @ k.mT @ v), group)(x, x, x), "must call"),
        (lambda: split(AddsAScale(), group)(x, x, x), "must call"),
        (lambda: split(AddsAScale(), group)(x, x, x, block_mask=causal), "ringspan.flex_attention"),
        (lambda: split(Calls(F.scaled_dot_product_attention), group, seq_dim=1)(x, x, x), "2 at seq_dim"),
        (lambda: split(sdpa, group), "already"),
        (lambda: split(PytorchsFlex(), group, plan=Plan(Mask(8))), "for other ranks"),
    ):
        with pytest.raises((ValueError, TypeError, RuntimeError, AttributeError), match=phrase):
            attempt()


# Each rank compiles the same graph, so most of these tests use more than one only in the whole sweeps.
COMPILING_RANKS = 2 if FULL else 1

FACES = {
    "attention": lambda f, q, k, v, plan: ringspan.attention(q, k, v, plan[1], return_lse=True),
    "flex backend": lambda f, q, k, v, plan: ringspan.attention(q, k, v, plan, backend="flex"),
    "sdpa": lambda f, *given: ringspan.scaled_dot_product_attention(*given, enable_gqa=True),
    "flex": lambda f, q, k, v, plan: ringspan.flex_attention(q, k, v, None, plan, None, True),
    "sdpa style": lambda f, *given: f["sdpa"](*given, enable_gqa=True),
    "flex style": lambda f, q, k, v, plan: f["flex"](q, k, v, None, plan, None, True),
}


@pytest.mark.parametrize("group", [COMPILING_RANKS])
@pytest.mark.parametrize("face", sweep(FACES, sample=["attention", "flex", "sdpa style"]))
def test_other_lengths_and_documents_compile_nothing(group, face):
    torch.compiler.reset()
    modules = {
        "sdpa": split(Calls(F.scaled_dot_product_attention), group),
        "flex": split(PytorchsFlex(), group),
    }
    counter = CompileCounterWithBackend("inductor" if FULL or face == "attention" else "aot_eager")
    compiled = torch.compile(FACES[face], backend=counter, fullgraph=True)
    for lengths in ([50, 31], [9, 1, 71], [133], [40, 22]):
        check(Problem.of(lengths), group, functools.partial(compiled, modules))
    assert counter.frame_count == 1


@pytest.mark.parametrize("group", [3 if FULL else 1])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_shard_and_unshard_compile_once_too(group):
    def step(x, plan):
        x = plan.shard(x, 2) + plan.position_ids[:, None] / 50
        return plan.unshard(checkpoint(ringspan.attention, x, x, x, plan, use_reentrant=False), 2)

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for lengths in ([50, 31], [9, 1, 90], [40]):
        plan, x = Plan(Mask(lengths), group), torch.randn(1, 2, sum(lengths), 8, requires_grad=True)
        results = [
            (out, *torch.autograd.grad(out.square().sum(), x))
            for out in (f(x, plan) for f in (compiled, step))
        ]
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("group", [3 if FULL else 2])
@pytest.mark.parametrize("kind", sweep(["sdpa", "flex"], sample=["sdpa"]))
def test_a_module_without_a_plan_compiles_inside_the_style_and_around_it(group, kind):
    function = F.scaled_dot_product_attention if kind == "sdpa" else ringspan.flex_attention
    torch.compiler.reset()
    options = {"backend": "aot_eager", "fullgraph": True, "dynamic": True}
    inside = split(Calls(torch.compile(lambda *args, **kwargs: function(*args, **kwargs), **options)), group)
    state = torch.compile(split(Calls(function), group), **options)
    for tokens, module in itertools.product((40, 71), (inside, state)):
        problem = Problem.of([tokens], settings={"causal": False}, plan={"layout": "contiguous"})
        check(problem, group, lambda q, k, v, _: module(q, k, v, enable_gqa=True))  # noqa: B023


@pytest.mark.parametrize("group", [COMPILING_RANKS])
def test_a_block_mask_and_a_score_mod_work_in_a_compiled_module(group):
    torch.compiler.reset()
    module, block_mask = (
        torch.compile(split(PytorchsFlex(), group), backend="aot_eager"),
        block_mask_of(documents),
    )
    problem = Problem.of(LENGTHS, plan={"layout": "contiguous"})

    def attend(q, k, v, _):
        return module(q, k, v, lambda score, b, h, q, k: score * 2, block_mask, enable_gqa=True)

    check(problem, group, attend, change=lambda scores: scores * 2)


@pytest.mark.parametrize("group", [3])
def test_a_module_that_is_wrapped_for_checkpointing_already_is_split_inside_the_wrapper(group):
    problem = Problem.of([77], heads=(2, 2), plan={"layout": "contiguous"})
    for kind in CheckpointImpl:
        module = split(checkpoint_wrapper(Calls(F.scaled_dot_product_attention), kind), group)
        check(problem, group, lambda q, k, v, _: module(q, k, v, None, 0.0, True))  # noqa: B023


@pytest.mark.parametrize("group", [COMPILING_RANKS])
@pytest.mark.parametrize("face", sweep(["sdpa", "sdpa style", "flex style"], sample=["sdpa", "flex style"]))
def test_a_checkpointed_block_compiles_whole_and_once(group, face):
    torch.compiler.reset()
    modules = {
        "sdpa": split(Calls(F.scaled_dot_product_attention), group),
        "flex": split(PytorchsFlex(), group),
    }
    block = checkpoint_wrapper(Calls(lambda *given: FACES[face](modules, *given)))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, backend=counter, fullgraph=True)
    for lengths in ([50, 31], [9, 1, 90]):
        check(Problem.of(lengths), group, compiled)
    assert counter.frame_count == 1


@pytest.mark.parametrize("group", [COMPILING_RANKS])
def test_another_block_mask_compiles_nothing(group):
    torch.compiler.reset()
    counter, counts = CompileCounterWithBackend("aot_eager"), []
    module = split(PytorchsFlex(), group)
    compiled = torch.compile(
        lambda q, k, v, mask: module(q * 1, k, v, None, mask, None, True) * 1, backend=counter, dynamic=True
    )
    for tokens in (150, 161, 177):
        block_mask, lengths = block_mask_of(documents, tokens), [140, 1, tokens - 141]
        problem = Problem.of(lengths, plan={"layout": "contiguous"})
        check(problem, group, lambda q, k, v, _: compiled(q, k, v, block_mask))  # noqa: B023
        counts.append(counter.frame_count)
    assert counts[0] > 0 and counts == counts[:1] * 3


def test_a_block_mask_follows_the_tensors_that_its_mask_mod_reads():
    window = torch.tensor(50)
    block_mask = block_mask_of(lambda b, h, q, k: (k <= q) & (q - k <= window), 99)
    for left in (50, 4):
        window.fill_(left)
        problem = Problem.of([99], settings={"window_size": (left, 0)})
        check(
            problem, None, lambda q, k, v, _: ringspan.flex_attention(q, k, v, None, block_mask, None, True)
        )


def test_backward_has_the_score_mod_of_its_forward_or_fails():
    def attend(q, k, v, plan):
        factor = 2
        out = ringspan.flex_attention(q, k, v, lambda score, *indices: score * factor, plan, None, True)
        factor = 3
        return out

    check(Problem.of([40]), None, attend, change=lambda scores: scores * 2)

    x, layer = torch.randn(1, 2, 9, 8, requires_grad=True), nn.Module()
    for change in (
        lambda: layer.slopes.mul_(2),
        lambda: setattr(layer, "slopes", layer.slopes * 2),
        lambda: setattr(layer, "cap", 3),
    ):
        layer.slopes, layer.cap = torch.ones(2), 2
        out = ringspan.flex_attention(x, x, x, lambda score, b, h, q, k: score * layer.slopes[h] / layer.cap)
        out.sum().backward(retain_graph=True)
        change()
        with pytest.raises(RuntimeError, match="changed between forward and backward"):
            out.sum().backward()
