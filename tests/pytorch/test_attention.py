"""ringspan.attention on gloo ranks, against float64."""

import gc
import os
import threading

import pytest
import torch
import torch.distributed as dist
import unsplit
from problems import STRATEGIES, Problem, check, check_sinks, draw_problem
from program import FULL
from sweeps import sweep
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import ringspan
from ringspan import Mask, Plan, _handles
from ringspan._native import ffi, lib
from ringspan._planning.steps import StepKind


@pytest.mark.parametrize("group", sweep([1, 2, 3, 4], sample=[1, 3, 4]))
def test_random_problems_match_float64(group):
    """Ten consecutive seeds have every kind of mask, and the next ten pair them with other strategies."""
    for seed in range(400) if FULL else range(10 * group.size(), 10 * group.size() + 10):
        problem = draw_problem(seed, group.size())
        if sinks := check(problem, group):
            dist.all_reduce(sinks[0], group=group)
            check_sinks(problem, *sinks)


@pytest.mark.parametrize("group", ["two pairs"])
def test_subgroups_with_other_data_match_their_own_references(group):
    pair = dist.get_rank() % 2
    for strategy in STRATEGIES:
        check(Problem.of([31 + 40 * pair, 9], seed=pair, plan={"strategy": strategy}), group)


@pytest.mark.parametrize("group", [4])
def test_a_dimension_of_a_mesh_is_a_group(group):
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("cp", "dp"))
    check(Problem.of([77 + mesh["dp"].get_local_rank()]), mesh["cp"])
    with pytest.raises(ValueError, match="2 dimensions"):
        Plan(Mask(7), mesh)


MEAN_PROBES = [
    ([7], {}, [0, 0.5, 1, 1.5, 2, 2.5, 3]),
    ([3], {}, [0, 0.5, 1]),
    ([1, 2, 0, 1, 5, 3], {}, [0, 1, 1.5, 3, 4, 4.5, 5, 5.5, 6, 9, 9.5, 10]),
    ([3, 5], {}, [0, 0.5, 1, 3, 3.5, 4, 4.5, 5]),
    ([8], {"sliding_window": 3}, [0, 0.5, 1, 2, 3, 4, 5, 6]),
    ([8], {"causal": False}, [3.5] * 8),
    ([3, 2, 2], {"parents": [-1, 0, 0]}, [0, 0.5, 1, 1.5, 2, 2, 2.8]),
]


@pytest.mark.parametrize("group", sweep([2, 3, 4], sample=[3]))
def test_each_row_is_the_mean_of_the_indices_that_it_sees(group):
    for lengths, settings, expected in MEAN_PROBES:
        for strategy in STRATEGIES:
            plan = Plan(Mask(lengths, **settings), group, strategy, "zigzag")
            v = plan.indices.float().view(-1, 1, 1)
            out = plan.unshard(ringspan.attention(v * 0, v, v, plan))
            assert out.flatten().tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("group", [2])
@pytest.mark.parametrize("backend", ["cpu", "flex"])
def test_extreme_scores(group, backend):
    plan = Plan(Mask(4), group)
    q, k, v = (
        plan.shard(torch.tensor(x).view(4, 1, 1)) for x in ([1.0] * 4, [0.0, 0, 200, 200], [0.0, 1, 2, 3])
    )
    out, lse = map(plan.unshard, ringspan.attention(q, k, v, plan, 1.0, return_lse=True, backend=backend))
    assert (out[3].item(), lse[3].item()) == pytest.approx((2.5, 200.6931))
    out = plan.unshard(ringspan.attention(q, k * 0 - 1e5, v, plan, 1.0, backend=backend))
    assert out.flatten().tolist() == pytest.approx([0, 0.5, 1, 1.5], abs=1e-2 if backend == "flex" else 1e-6)


@pytest.mark.parametrize("group", [3])
def test_layers_have_their_own_masks_on_one_layout(group):
    settings = [{}, {"window_size": (9, 0)}, {}]
    plan = Plan([Mask([50, 41], **each) for each in settings], group)
    x = torch.randn(1, 2, 91, 8)
    for layer, each in enumerate(settings):
        assert torch.equal(plan[layer].indices, plan.indices)
        out = ringspan.attention(*[plan.shard(x, 2)] * 3, plan[layer])
        expected, _ = unsplit.attend(*[x.double()] * 3, unsplit.dense([50, 41], **each)[0])
        unsplit.assert_close("out", plan.unshard(out, 2), expected, 1e-5)
    with pytest.raises(ValueError, match=r"plan\[i\]"):
        ringspan.attention(*[plan.shard(x, 2)] * 3, plan)


@pytest.mark.parametrize("group", [3])
def test_rows_of_a_batch_may_have_their_own_documents(group):
    (first, first_positions), (second, second_positions) = unsplit.dense([20, 51]), unsplit.dense([3, 1, 67])
    positions = torch.stack([first_positions, second_positions + 5])
    mask = Mask.from_position_ids(positions)
    check(Problem(mask, torch.stack([first, second])[:, None], batch=2), group)
    plan = Plan(mask, group)
    assert torch.equal(plan.unshard(plan.position_ids, 1), positions)


@pytest.mark.parametrize("group", [2])
def test_positions_are_those_of_the_whole_document(group):
    plan = Plan(Mask([4, 4]), group, layout="zigzag-documents")
    assert plan.indices.tolist() == [[0, 3, 4, 7], [1, 2, 5, 6]][plan.rank]
    assert plan.position_ids.tolist() == [[0, 3, 0, 3], [1, 2, 1, 2]][plan.rank]
    assert Plan(Mask(8), group, layout=plan.runs).indices.tolist() == plan.indices.tolist()


@pytest.mark.parametrize("group", sweep([1, 3, 4], sample=[1, 3]))
def test_unshard_undoes_shard_for_any_type_and_dimension(group):
    for tokens in (0, 3, 29):
        plan = Plan(Mask([tokens]), group, layout="zigzag")
        for dtype in (torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.complex64):
            for dim, shape in ((0, (tokens,)), (1, (2, tokens, 3)), (-1, (5, tokens)), (1, (0, tokens))):
                whole = (torch.randn(shape) * 9).round().to(dtype)
                assert torch.equal(plan.unshard(plan.shard(whole, dim), dim), whole)


@pytest.mark.parametrize("group", [3])
def test_gradients_through_shard_and_unshard_sum_to_the_unsplit_ones(group):
    plan, weights = Plan(Mask([13, 30]), group), torch.randn(1, 2, 43, 8)
    x = torch.randn(1, 2, 43, 8, requires_grad=True)
    (plan.unshard(ringspan.attention(*[plan.shard(x, 2)] * 3, plan), 2) * weights).sum().backward()
    dist.all_reduce(x.grad, group=group)
    exact = x.detach().double().requires_grad_()
    (unsplit.attend(exact, exact, exact, unsplit.dense([13, 30])[0])[0] * weights).sum().backward()
    unsplit.assert_close("dx", x.grad, exact.grad, 1e-5)


@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_finds_its_own_plan(group, reentrant):
    x = torch.randn(1, 2, 8, 4, requires_grad=True)
    exact, loss = x.detach().double().requires_grad_(), 0
    for lengths in ([3, 5], [6, 2]):
        plan = Plan(Mask(lengths), group)
        layer = lambda x, plan: ringspan.attention(x, x, x, plan).square()  # noqa: E731
        loss += checkpoint(layer, plan.shard(x, 2), plan, use_reentrant=reentrant).sum()
        unsplit.attend(exact, exact, exact, unsplit.dense(lengths)[0])[0].square().sum().backward()
    loss.backward()
    dist.all_reduce(x.grad, group=group)
    unsplit.assert_close("dx", x.grad, exact.grad, 1e-5)


def test_a_graph_keeps_its_plan_and_nothing_else_does():
    x = torch.randn(9, 1, 4, requires_grad=True)
    gc.collect()
    before = len(_handles._objects)
    with torch.autograd.graph.save_on_cpu():
        out = ringspan.attention(x, x, x, Plan(Mask(9)))
    gc.collect()
    out.sum().backward()
    assert x.grad.abs().sum() > 0
    del out
    assert len(_handles._objects) == before


@pytest.mark.parametrize("group", sweep([2, 3, 4], sample=[3]))
def test_dropout_is_the_same_at_every_degree_in_backward_and_on_recomputation(group):
    def kept(plan, seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        v = plan.shard(torch.eye(37).expand(2, 1, 37, 37), 2).requires_grad_()
        layer = lambda v: ringspan.attention(v * 0, v, v, plan, dropout_p=0.5) * 1  # noqa: E731
        out = checkpoint(layer, v, use_reentrant=False)
        out.backward(v.detach())
        out = plan.unshard(out.detach(), 2)
        assert torch.allclose(plan.unshard(v.grad, 2), out.mT)
        return out > 0

    alone = kept(Plan(Mask(37, causal=False)), 5)
    assert 0.45 < alone.float().mean() < 0.55 and not torch.equal(alone[0], alone[1])
    for strategy in STRATEGIES:
        plan = Plan(Mask(37, causal=False), group, strategy)
        assert torch.equal(kept(plan, 5 + plan.rank), alone)  # rank 0's generator counts
        assert not torch.equal(kept(plan), alone)


@pytest.mark.parametrize("group", [4])
def test_every_transfer_of_a_ring_is_in_flight_while_a_kernel_runs(group):
    plan, events = Plan(Mask(400), group, "ring", "zigzag"), []
    start, compute = plan._comm.start, lib.rsp_py_compute

    class Watched:
        def __init__(self, work):
            self.work, self.kernels_before = work, events.count("attend")

        def wait(self):
            events.append("overlapped" if events.count("attend") > self.kernels_before else "exposed")
            self.work.wait()

    def watched_compute(cpu, call, workspace, first, end):
        steps = getattr(call, "pass").steps.items[first:end]
        events.append("attend" if any(step.kind == StepKind.ATTEND for step in steps) else "other")
        compute(cpu, call, workspace, first, end)

    plan._comm.start = lambda transfers, tag: list(map(Watched, start(transfers, tag)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(lib), "rsp_py_compute", watched_compute)
        x = torch.randn(100, 2, 8, requires_grad=True)
        ringspan.attention(x, x, x, plan).sum().backward()
    assert events.count("overlapped") == 18 and "exposed" not in events


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_the_kernels_read_and_write_the_callers_memory(monkeypatch, order):
    seen, compute = set(), lib.rsp_py_compute

    def watched(cpu, call, *others):
        seen.update(int(ffi.cast("uintptr_t", tensor.data)) for tensor in call.tensors)
        compute(cpu, call, *others)

    monkeypatch.setitem(vars(lib), "rsp_py_compute", watched)
    q, k, v, d_out = (x.permute(order) for x in torch.randn(1, 6, 6, 4, 8).unbind(3))
    q, k, v = (x.requires_grad_() for x in (q, k, v))
    out = ringspan.attention(q, k, v, Plan(Mask(6)))
    gradients = torch.autograd.grad(out, (q, k, v), d_out)
    assert {x.data_ptr() for x in (q, k, v, d_out, out, *gradients)} <= seen
    assert out.permute(order).is_contiguous()


def test_a_last_dimension_with_gaps_is_taken_too():
    x = torch.randn(1, 2, 8, 21).mT
    expected, _ = unsplit.attend(*[x.double()] * 3, unsplit.dense([21])[0])
    unsplit.assert_close("out", ringspan.attention(x, x, x, Plan(Mask(21))), expected, 1e-5)


@pytest.mark.parametrize("group", [1])
def test_the_kernels_take_pytorchs_number_of_threads_and_give_the_same_bits(group):
    x, plan, results = torch.randn(300, 2, 8), Plan(Mask(300)), []
    for threads in (1, 4, 1):
        torch.set_num_threads(threads)
        before = len(os.listdir("/proc/self/task"))
        results.append((ringspan.attention(x, x, x, plan), len(os.listdir("/proc/self/task")) - before))
    assert results[1][1] >= 3 and results[2][1] == -3
    assert torch.equal(results[0][0], results[1][0])


def test_threads_may_attend_at_once():
    x, plan, results = torch.randn(500, 2, 16), Plan(Mask(500)), []
    expected = ringspan.attention(x, x, x, plan)
    threads = [
        threading.Thread(target=lambda: results.append(ringspan.attention(x, x, x, plan))) for _ in range(6)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 6 and all(torch.equal(out, expected) for out in results)


def test_autocast_lowers_the_type_as_it_does_for_pytorchs_attention():
    x = torch.randn(1, 2, 33, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = ringspan.attention(x, x, x, Plan(Mask(33)))
    assert out.dtype == torch.bfloat16
    unsplit.assert_close("out", out, unsplit.attend(*[x.double()] * 3, unsplit.dense([33])[0])[0], 2e-2)


@pytest.mark.parametrize("backend", ["cpu", "flex"])
def test_a_plan_first_used_for_inference_still_trains(backend):
    x = torch.randn(19, 1, 12, requires_grad=True)
    with torch.inference_mode():
        plan = Plan(Mask(19))
        expected = ringspan.attention(x, x, x, plan, backend=backend)
    out = ringspan.attention(*[plan.shard(x)] * 3, plan, backend=backend)
    out.sum().backward()
    assert torch.equal(out, expected) and x.grad.abs().sum() > 0


def test_attention_is_one_operator_that_selective_checkpointing_can_name():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

    seen, x, plan = [], torch.randn(1, 1, 5, 4), Plan(Mask(5))
    with Listing():
        ringspan.attention(x, x, x, plan)
    assert seen == [torch.ops.ringspan.attention.default]


@pytest.mark.parametrize("group", [3])
def test_a_small_models_key_budget_applies_to_its_own_heads(group):
    check(Problem.of([99], heads=(1, 1), plan={"key_budget": 8000}), group)


@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize("backend", ["cpu", "flex"])
def test_one_pass_serves_rows_with_their_own_predicates_and_biases(group, backend):
    """Rows of 77 tokens do not end where a predicate's tiles do."""
    b, q, k = torch.meshgrid(*map(torch.arange, (3, 77, 77)), indexing="ij")
    mask = Mask(77).filter(lambda b, h, q, k: (q * (b + 2) + k) % 4 != 0, batch=3)
    visible = ((k <= q) & ((q * (b + 2) + k) % 4 != 0))[:, None]
    scores = {"bias": torch.randn(3, 1, 77, 77), "alibi_slopes": torch.rand(4) / 9}
    for form, strategy in ("head-major", "ring"), ("token-major", "alltoall"):
        problem = Problem(
            mask, visible, torch.arange(77), batch=3, form=form, scores=scores, lse_in_loss=True
        )
        problem.plan = {"strategy": strategy, "layout": "zigzag"}
        check(problem, group, backend=backend)


def test_a_batch_keeps_the_layout_of_its_queries_and_the_bits_of_its_rows():
    x, plan = torch.randn(3, 2, 131, 8), Plan(Mask([100, 31]))
    out, lse = ringspan.attention(x, x, x, plan, return_lse=True, exact=True)
    assert out.is_contiguous() and lse.is_contiguous()
    assert torch.equal(out[2:], ringspan.attention(*[x[2:]] * 3, plan, exact=True))
    assert ringspan.attention(*[x[:0]] * 3, plan).shape == (0, 2, 131, 8)
