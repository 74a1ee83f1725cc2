"""A step never makes the host wait for the GPU. `make test-gpu` runs this on one."""

import contextlib
import json
import math
import pickle
import threading

import formulas
import models
import pytest
import stand_ins
import test_head
import test_objectives
import torch
import unsplit
from models import DEVICE
from no_reads import mark, marks_count, no_reads
from test_objectives import ROLLOUTS, column
from thread_ranks import on_threads

import ringspan
from ringspan import Mask, Plan, Terms
from ringspan._loss import head_tiled
from ringspan._native import HAS_GPU_KERNELS


@pytest.fixture(autouse=True)
def as_on_a_gpu():
    with marks_count():
        yield


def on_device(x, **options):
    x = x.detach().to(DEVICE, copy=True, **options)
    mark(x)
    return x


def on_three_ranks(work):
    """`work(group, watched)` enters `watched()` once."""
    barrier = threading.Barrier(3)
    return on_threads(3, lambda group: work(group, lambda: no_reads(DEVICE, barrier)), DEVICE != "cpu")


@pytest.mark.parametrize("read", [float, bool, torch.nonzero, lambda x: x.tolist(), lambda x: x[x > 0]])
def test_the_watch_catches_a_read(read):
    x = on_device(torch.ones(1))
    with pytest.raises((AssertionError, RuntimeError), match=r"waits for|synchroniz"), no_reads(DEVICE):
        read(x * 2)


@pytest.mark.parametrize("backend", ["cpu", "flash"] if DEVICE == "cpu" else ["cuda", "flash"])
def test_attention_on_a_new_plan(backend):
    def work(group, watched):
        def step(plan):
            q, k = (
                torch.ones(2, heads, len(plan.indices), 64, dtype=torch.bfloat16, device=DEVICE)
                for heads in (4, 2)
            )
            mark(q, k)
            leaves = [x.requires_grad_() for x in (q, k, sinks)]
            out, lse = ringspan.attention(q, k, k, plan, sinks=sinks, return_lse=True, backend=backend)
            return torch.autograd.grad(plan.unshard(out, 2).sum() + lse.sum(), leaves)

        sinks = on_device(torch.zeros(4))
        step(Plan(Mask([30, 9]), group, "ring"))
        with watched():
            gradients = step(Plan(Mask([50, 1, 22]), group, "ring"))
        assert all(x.isfinite().all() for x in gradients)

    with stand_ins.registered() if DEVICE == "cpu" else contextlib.nullcontext():
        on_three_ranks(work)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_models_step_from_shard_to_backward(family):
    """Our kernels run under autocast. In fp32, a GPU would spend the test's time on compiling flex."""
    docs, reference = models.documents(41, 1, 26), models.exact(family)
    want, copies = models.solve(reference, docs), [models.make(family) for _ in range(3)]

    def step(model, batch):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_GPU_KERNELS):
            loss = model(**batch).loss
        loss.backward()
        return loss

    def work(group, watched):
        model = copies[group.rank]
        cp = ringspan.parallelize(model, group, "sum", backend="cuda" if HAS_GPU_KERNELS else "cpu")
        step(model, cp.shard(**models.packed(docs[:1])))
        model.zero_grad()
        mark(*model.parameters(), *model.buffers())
        with watched():
            batch = cp.shard(**models.packed(docs))
            shard = batch.shard
            mark(*filter(torch.is_tensor, batch.values()), shard.rows, shard.targets, shard.weight)
            total = cp.reduce(step(model, batch))
        return total.item()

    assert on_three_ranks(work) == [pytest.approx(want, rel=3e-3 if HAS_GPU_KERNELS else 1e-5)] * 3
    shares = list(map(models.gradients_of, copies))
    summed = {name: sum(each[name] for each in shares) for name in shares[0]}
    models.assert_gradients(summed, reference, 0.1 if HAS_GPU_KERNELS else 1e-3)


@pytest.mark.parametrize("softcap", [{}, {"softcap": 3.0}])
def test_log_probs_skip_targets_that_the_host_cannot_see(monkeypatch, softcap):
    monkeypatch.setattr(head_tiled, "CPU_TILE", (16, 9000))
    hidden, weight, targets, upstream = test_head.draw()

    def watched(function):
        def call(*tensors, **options):
            mark(*tensors)
            with no_reads(DEVICE):
                results = function(*tensors, **options)
                torch.autograd.grad(sum(results).sum(), tensors[:-1], retain_graph=True)
            return results

        return call

    test_head.compare(watched(ringspan.logprobs), [hidden, weight], targets, upstream, **softcap)
    test_head.compare(watched(ringspan.logprobs_from_logits), [hidden @ weight.T], targets, upstream)


@pytest.mark.skipif(DEVICE != "cpu", reason="a failed assertion ends the use of a GPU")
def test_a_bad_target_that_the_host_cannot_see_fails_an_assertion():
    with pytest.raises(RuntimeError, match=r"a target is outside the vocabulary \(2\)"):
        ringspan.logprobs_from_logits(on_device(torch.zeros(1, 2)), on_device(torch.tensor([2])))


@pytest.mark.parametrize("objective", ["lm", "grpo", "gspo"])
def test_losses_and_sums_over_terms(objective):
    settings = test_objectives.settings_of(objective, "sample")
    samples = list(test_objectives.score_whole(ROLLOUTS, *test_objectives.parameters(torch.float64)))
    want = formulas.metrics_of(samples, **settings)
    d_want = torch.autograd.grad(want["total"], column("logprobs", samples))
    packed = ringspan.pack_rollouts(column("prompt_ids"), column("response_ids"))
    names = "logprobs", "entropy", "old_logprobs", "ref_logprobs"
    wholes = {
        name: on_device(torch.cat([torch.as_tensor(x, dtype=torch.float64) for x in column(name, samples)]))
        for name in names
    }
    advantages = (
        None if objective == "lm" else on_device(torch.tensor(column("advantage"), dtype=torch.float64))
    )

    def work(group, watched):
        terms = Terms(Plan(packed.mask, group, layout="zigzag"), packed.responses, column("loss_mask"))
        with watched():
            given = {name: terms.shard(whole) for name, whole in wholes.items()}
            logprobs = given["logprobs"].requires_grad_()
            loss = ringspan.policy_loss(terms, **given, advantages=advantages, **settings)
            (gradient,) = torch.autograd.grad(loss.share, logprobs)
            others = terms.reduce(terms.whiten(logprobs) * logprobs) + terms.sample_sums(logprobs).sum()
            others.backward()
        unsplit.assert_close("d_logprobs", gradient, terms.shard(d_want), 1e-13)
        return loss

    for loss in on_three_ranks(work):
        assert {name: getattr(loss, name) for name in want} == {
            n: pytest.approx(x.item()) for n, x in want.items()
        }
        assert json.dumps(loss[1:]) == json.dumps(pickle.loads(pickle.dumps(loss))[1:])
        assert loss._asdict()["kl"] == loss.kl and f"total={loss.total}" in repr(loss)


def test_a_constant_that_is_not_finite_spoils_every_ranks_loss_and_is_named_when_that_is_read():
    def work(group, watched):
        terms = Terms(Plan(Mask(7), group, layout="contiguous"), [(1, 6)])
        logprobs, old = (on_device(terms.shard(torch.tensor([0, 0, 0, 0, 0, x]))) for x in (0.0, -math.inf))
        with watched():
            loss = ringspan.policy_loss(terms, logprobs.requires_grad_(), advantages=[1], old_logprobs=old)
            loss.share.backward()
        assert loss.share.isnan() and logprobs.grad.isnan().all()
        with pytest.raises(ValueError, match="old_logprobs is not finite on 1 unmasked token"):
            print(loss.total)

    on_three_ranks(work)
