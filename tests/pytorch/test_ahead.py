"""Plans that are made ahead of their step, and what a CUDA graph or NCCL needs. `make test-emulator` runs
this on the emulator's library, and `make test-gpu` on a GPU."""

import contextlib
import datetime
import inspect
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import models
import pytest
import torch
import torch.distributed as dist
import unsplit
from models import DEVICE

import ringspan
from ringspan import Mask, Plan, _device
from ringspan._attention import prepared
from ringspan._backends import cuda
from ringspan._backends.self_check import _SecondRank
from ringspan._distributed import group as groups
from ringspan._distributed import messages
from ringspan._distributed.channel import Channel
from ringspan._distributed.communicator import Transfer
from ringspan._native import HAS_GPU_KERNELS, lib
from ringspan._parallelism.state import ParallelState
from ringspan._transformers import decoder

BACKEND = "cuda" if HAS_GPU_KERNELS else "cpu"
only_on_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="it needs a GPU")


@pytest.fixture
def planners(monkeypatch):
    """The threads that have run the C planner."""
    seen, create = [], lib.rsp_plan_create
    monkeypatch.setitem(
        vars(lib), "rsp_plan_create", lambda *x: (seen.append(threading.current_thread()), create(*x))[1]
    )
    monkeypatch.setattr(prepared, "self_check", lambda *arguments: None)  # it has plans of its own
    return seen


def step(plan, x):
    leaf = plan.shard(x, 2).requires_grad_()
    out = ringspan.attention(leaf, leaf, leaf, plan, backend=BACKEND)
    return out, *torch.autograd.grad(out, leaf, leaf.detach())


def test_a_plan_made_ahead_is_uploaded_in_one_copy_and_its_calls_plan_nothing(planners, monkeypatch):
    """x is small, or each query would see only itself, and its gradient would be mostly rounding."""
    x, windows = torch.randn(2, 2, 61, 16).to(DEVICE, torch.bfloat16) / 2, [None, 5, None]
    first, second = (Plan([Mask(lengths, sliding_window=w) for w in windows]) for lengths in ([61], [20, 41]))
    for layer in range(3):
        step(first[layer], x)
    monkeypatch.setattr(cuda, "host_buffer", staged := mock.Mock(wraps=cuda.host_buffer))
    with ThreadPoolExecutor() as other:
        assert other.submit(ringspan.plan_ahead, second, like=first).result() is second
    planners.clear()
    for layer, window in enumerate(windows):
        exact = x.cpu().double().requires_grad_()
        visible, _ = unsplit.dense([20, 41], **{"window_size": (window - 1, 0)} if window else {})
        out, _ = unsplit.attend(exact, exact, exact, visible)
        for got, want in zip(
            step(second[layer], x), (out, *torch.autograd.grad(out, exact, exact)), strict=True
        ):
            unsplit.assert_close("a result", got, want, unsplit.TOLERANCE[x.dtype])
    assert not planners and staged.call_count == (BACKEND == "cuda")


@pytest.mark.skipif(HAS_GPU_KERNELS, reason="it is the same on every backend")
def test_prefetch_plans_on_another_thread_and_leaves_errors_to_shard(planners):
    docs = [models.documents(*lengths) for lengths in ([9], [20, 7], [3, 30, 2], [11, 11])]
    batches, model = list(map(models.packed, docs)), models.make("gemma2")
    cp = ringspan.parallelize(model, None, "sum")
    model(**cp.shard(**batches[0])).loss.backward()
    planners.clear()
    for given, batch, own in zip(
        cp.prefetch([*batches, {"input_ids": "text"}]), [*batches, None], [*docs, None], strict=True
    ):
        if batch is None:
            with pytest.raises(TypeError):
                cp.shard(**given)
            continue
        model.zero_grad()
        loss, reference = model(**cp.shard(**given)).loss, models.exact("gemma2")
        loss.backward()
        assert given is batch and loss.item() == pytest.approx(models.solve(reference, own), rel=1e-5)
        models.assert_gradients(models.gradients_of(model), reference)
    assert len(planners) == 8 and threading.current_thread() not in planners


def test_prefetch_serves_every_epoch_and_loses_no_batch_to_a_failing_loader():
    batches, seen = [models.packed(models.documents(length)) for length in (3, 4, 5)], []
    cp = ringspan.parallelize(models.make(), None, "sum")
    loader = cp.prefetch(batches)
    assert (
        len(loader) == 3
        and [[batch["lengths"] for batch in loader] for _ in range(2)] == [[[3], [4], [5]]] * 2
    )
    with pytest.raises(IndexError):
        for batch in cp.prefetch(batches[i] for i in range(4)):
            seen += batch["lengths"]
    assert seen == [3, 4, 5]


def test_the_models_modules_are_inspected_again_only_after_a_change(monkeypatch):
    model, batch, usual = models.make(), models.packed(models.documents(9)), ParallelState.inspect
    cp, calls = ringspan.parallelize(model, None, "sum"), []
    cp.shard(**batch)
    monkeypatch.setattr(ParallelState, "inspect", lambda *x: (calls.append(1), usual(*x))[1])
    layer = model.model.layers[1]
    for change in (
        lambda: setattr(layer.mlp, "up_proj", torch.nn.Sequential(layer.mlp.up_proj)),
        lambda: layer.input_layernorm.requires_grad_(False),
        lambda: setattr(layer.mlp, "forward", layer.mlp.forward),
        lambda: layer.register_buffer("more", torch.zeros(1)),
    ):
        change()
        calls.clear()
        cp.shard(**batch), cp.shard(**batch)
        assert len(calls) == 1


def test_what_a_graph_could_not_replay_is_refused(monkeypatch):
    x, plan = torch.ones(9, 1, 8, dtype=torch.bfloat16, device=DEVICE), Plan(Mask(9))
    expected = ringspan.attention(x, x, x, plan, backend=BACKEND)
    for module in (_device, prepared):
        monkeypatch.setattr(module, "is_capturing", lambda device: True)
    assert torch.equal(ringspan.attention(x, x, x, plan, backend=BACKEND), expected)
    with pytest.raises(RuntimeError, match="once with the same plan before you capture"):
        ringspan.attention(x, x, x, Plan(Mask(9)), backend=BACKEND)
    with pytest.raises(NotImplementedError, match="dropout cannot be captured"):
        ringspan.attention(x, x, x, plan, dropout_p=0.1, backend=BACKEND)


@pytest.mark.parametrize("rate", [0, 0.5])
def test_a_model_is_captured_only_after_a_call_that_drew_nothing(monkeypatch, rate):
    model = models.make("gpt2", torch.bfloat16, resid_pdrop=rate).train()
    cp = ringspan.parallelize(model, None, "sum", backend=BACKEND)
    batch = cp.shard(**models.packed(models.documents(9)))
    expected = model(**batch).loss
    monkeypatch.setattr(decoder, "is_capturing", lambda device: True)
    monkeypatch.setattr(decoder.randomness, "fork", None)  # PyTorch refuses a new seed while it captures
    with pytest.raises(NotImplementedError, match="drew no random") if rate else contextlib.nullcontext():
        assert torch.equal(model(**batch).loss, expected)


def test_this_pytorchs_nccl_has_all_that_a_channel_calls():
    """Releases differ in this class, and it can be made only on a GPU."""
    called = set(
        re.findall(
            r'(?:\bnccl|backends\["cuda"\])\.(\w+)\(', inspect.getsource(groups) + inspect.getsource(Channel)
        )
    )
    assert len(called) == 3 and all(hasattr(dist.ProcessGroupNCCL, name) for name in called)


@only_on_a_gpu
def test_a_models_step_replays_in_a_cuda_graph():
    model = models.make(dtype=torch.bfloat16, head_dim=64)
    batch = ringspan.parallelize(model, None, "sum").shard(**models.packed(models.documents(300, 41)))

    def gradients():
        return torch.autograd.grad(model(**batch).loss, list(model.parameters()))

    assert_replays(gradients, lambda: model.lm_head.weight.detach().normal_())


def assert_replays(work, change):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    with torch.cuda.graph(graph):
        replayed = work()
    for _ in range(2):
        change()
        graph.replay()
        for got, want in zip(replayed, work(), strict=True):
            unsplit.assert_close("a replayed result", got, want.double().cpu(), 2e-2)


@only_on_a_gpu
@pytest.mark.parametrize("backend", ["cuda", "flash"])
@pytest.mark.parametrize("comm", [None, _SecondRank()])
def test_forward_and_backward_replay_in_a_cuda_graph(backend, comm):
    plan = Plan(Mask([700, 1, 300]), comm, "ring")
    x = torch.randn(2, 4, len(plan.indices), 128, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)

    def both():
        out = ringspan.attention(x, x, x, plan, backend=backend)
        return out.detach(), *torch.autograd.grad(out, x, x.detach())

    assert_replays(both, x.detach().normal_)


@only_on_a_gpu
def test_workspaces_that_nccl_has_used_do_not_pile_up_while_the_host_runs_ahead():
    """NCCL refuses two ranks on one GPU, so the only rank sends to itself."""
    channel, device, size = Channel(dist.HashStore(), 0, 1), torch.device("cuda", 0), 1 << 26
    channel.add_nccl(device, datetime.timedelta(seconds=30))

    def layer():
        workspace = torch.ones(size, dtype=torch.uint8, device=device)
        sent, received = groups.GroupCommunicator.lend(None, workspace).chunk(2)
        received.zero_()
        for work in messages.start_together(
            channel.group, [Transfer(True, 0, sent), Transfer(False, 0, received)]
        ):
            work.wait()
        return workspace[-1].clone()

    layer().item()
    before = torch.cuda.memory_reserved()
    torch.cuda._sleep(1 << 30)
    arrived = [layer() for _ in range(16)]
    assert torch.cuda.memory_reserved() - before < 2 * size and all(arrived)
    channel.close()


def test_an_abort_lets_sound_passes_finish_and_puts_nan_into_every_token_of_later_ones(monkeypatch):
    channel, x, asked = Channel(dist.HashStore(), 0, 1), torch.ones(2, 3, 4, 5), []

    def record_event():
        def is_done():
            asked.append((number, channel._one_or_nan.item()))
            return len(asked) == 3

        number = call
        return mock.Mock(query=is_done)

    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: mock.Mock(record_event=record_event))
    for call in (3, 4, 6):
        channel.end_pass_on_gpu(call, [x])
    assert (x == 1).all()
    channel.abort(5, dist.HashStore())
    channel.end_pass_on_gpu(7, [x])
    assert asked == [(4, 1.0)] * 3 and x.isnan().any(3).any(1).all()
