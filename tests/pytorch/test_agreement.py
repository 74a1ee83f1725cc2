"""Ranks compare a plan and a kind of call once. A later difference is still an error on all of them."""

import contextlib
import subprocess
import time
from unittest import mock

import models
import pytest
import torch
import torch.distributed as dist
from launcher import started
from problems import Problem, check
from program import FULL

import ringspan
from ringspan import Mask, Plan
from ringspan._distributed import group as groups
from ringspan._distributed import monitor
from ringspan._native import lib


@contextlib.contextmanager
def messages():
    """Lists what this rank starts: the bytes of each message, or the name of a collective."""
    seen, start = [], groups.start_each

    def watched(group, members, transfers, *others):
        seen.extend(transfer.data.nbytes for transfer in transfers)
        return start(group, members, transfers, *others)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(groups, "start_each", watched))
        for name in ("all_gather", "all_reduce"):
            collective = getattr(dist, name)
            noting = lambda *args, f=collective, **kwargs: (seen.append(f.__name__), f(*args, **kwargs))[1]  # noqa: E731
            patches.enter_context(mock.patch.object(dist, name, noting))
        yield seen


@contextlib.contextmanager
def fresh(group, by_store=False):
    """Starts the group's state anew, with a quick monitor. `by_store` is how a group with only NCCL
    checks."""

    def forget():
        dist.barrier(group)
        if state := groups._shared.pop(group, None):
            state.close()

    def init(self, group, usual=groups.GroupCommunicator.__init__):
        usual(self, group)
        self._gathers_by_store = by_store

    forget()
    with (
        mock.patch.object(monitor, "_LEAST_INTERVAL", 0.02),
        mock.patch.object(groups.GroupCommunicator, "__init__", init),
    ):
        yield
    forget()


def attend(plan, heads=2, cut=0, dtype=torch.float32, **options):
    x = torch.ones(len(plan.indices) - cut, heads, 8, dtype=dtype, requires_grad=True)
    return ringspan.attention(x, x, x, plan, **options)


def ring(group, tokens=18):
    return Plan(Mask(tokens), group, "ring", "zigzag")


@pytest.mark.parametrize("group", [3])
def test_after_the_first_call_only_keys_values_and_their_gradients_travel(group):
    plan = ring(group)
    attend(plan, sinks=torch.zeros(2), dropout_p=0.1).sum().backward()
    with messages() as seen:
        attend(plan, sinks=torch.ones(2), dropout_p=0.1).sum().backward()
    keys_from_each = [3 if peer < plan.rank else 6 for peer in range(3) if peer != plan.rank]
    keys_to_each = [3 if peer > plan.rank else 6 for peer in range(3) if peer != plan.rank]
    assert sorted(seen) == sorted(3 * [keys * 2 * 16 * 4 for keys in keys_from_each + keys_to_each])


@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize(
    ("family", "settings"), [("gpt_oss", {"layer_types": None}), ("gpt2", {"attn_pdrop": 0.1})]
)
def test_six_layers_send_no_more_than_two_and_nothing_outside_shard(group, family, settings):
    """One family has windows and learned sinks, and the other dropout and a scale for each layer."""
    counts = []
    for layers in (2, 6):
        model = models.make(family, num_hidden_layers=layers, **settings).train()
        cp = ringspan.parallelize(model, group, "sum", data_parallel=False, layout="contiguous")
        for lengths in ([9, 9, 9], [4, 7, 11, 1, 10]):
            with messages() as in_shard:
                batch = cp.shard(**models.packed(models.documents(*lengths)))
            with messages() as in_model:
                model(**batch).loss.backward()
        counts.append(len(in_shard))
        assert not in_model
    assert counts == [4, 4]  # one check: to and from each of two peers


@pytest.mark.parametrize("group", [3])
def test_a_batch_sends_as_many_messages_as_one_row(group):
    plan, sizes = ring(group), []
    for rows in (1, 5):
        x = torch.ones(rows, 2, 6, 8, requires_grad=True)
        for _ in range(2):
            with messages() as seen:
                ringspan.attention(x, x, x, plan).sum().backward()
        sizes.append(seen)
    assert sizes[0] and sizes[1] == [5 * size for size in sizes[0]]


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize("strategy", ["ring", "allgather", "alltoall", "hybrid", "relay"])
def test_one_call_into_c_carries_out_everything_between_two_exchanges(group, strategy):
    plan, events = Plan(Mask(40), group, strategy, "zigzag"), []
    x, start, compute = torch.ones(3, 4, 10, 8, requires_grad=True), plan._comm.start, lib.rsp_py_compute
    waiting = mock.Mock(wait=lambda: events.append("w"))
    plan._comm.start = lambda *arguments: (events.append("s"), [*start(*arguments), waiting])[1]
    with mock.patch.dict(
        vars(lib), rsp_py_compute=lambda *arguments: (events.append("c"), compute(*arguments))
    ):
        out = ringspan.attention(x, x, x, plan)
        events.append(" ")
        out.sum().backward()
    order = "".join(events)  # of starts, waits and calls
    assert "cc" not in order and 0 < order.count("s") == order.count("w")
    assert strategy != "ring" or order.startswith("cscswcswcwc ")


LATE = [
    ({"cut": 1}, ValueError, "^rank 1: q has 5 tokens, but this rank holds 6 of 18"),
    ({"scale": 0.5}, ValueError, "differ in the scale: .* on rank 0, 0.5 on rank 1"),
    ({"heads": 4}, ValueError, "number of heads: 2 on rank 0, 4 on rank 1"),
    ({"dtype": torch.float64}, NotImplementedError, "^rank 1: .*not torch.float64"),
    ({"softcap": "1"}, TypeError, "^rank 1: softcap must be a number"),
]


@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize("by_store", [False, True])
def test_a_rank_whose_arguments_go_bad_later_stops_all_in_that_call(group, by_store):
    with fresh(group, by_store):
        plan = ring(group)
        for change, kind, phrase in LATE:
            attend(plan), attend(plan)
            with pytest.raises(kind, match=phrase):
                attend(plan, **change if plan.rank == 1 else {})
        check(Problem.of([40]), group)


@pytest.mark.parametrize("group", [3])
def test_ranks_that_mix_up_calls_which_all_know_get_no_result(group):
    """The messages of the first three have the sizes that the others expect."""
    with fresh(group):
        plan, longer = ring(group), ring(group, 24)
        for usual, other, phrase in [
            (lambda: attend(plan), lambda: attend(plan, scale=0.5), "the scale"),
            (
                lambda: attend(plan, sinks=[0, 0]),
                lambda: attend(plan, sinks=[0, 1]),
                "ranks 0 and 2 differ in the sinks",
            ),
            (lambda: attend(plan), lambda: attend(ring(group)), "make and reuse plans alike"),
            (lambda: attend(plan), lambda: attend(longer), "number of tokens: 18 on rank 0, 24 on rank 2"),
            (
                lambda: attend(plan),
                lambda: plan.unshard(torch.ones(6)),
                "attention's forward on rank 0, unshard on rank 2",
            ),
        ]:
            usual(), other()
            with pytest.raises(ValueError, match=phrase):
                other() if plan.rank == 2 else usual()


@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize("by_store", [False, True])
@pytest.mark.parametrize("then", ["attend", "unshard", "wait"])
def test_ranks_that_need_nothing_of_the_bad_one_raise_at_a_later_call(group, by_store, then):
    """Their own results are right. They may even be waiting for the bad rank in a collective of the
    caller's."""
    with fresh(group, by_store):
        plan = Plan(Mask([6, 6, 6]), group, layout="contiguous")
        attend(plan)
        if plan.rank != 1:
            assert torch.allclose(attend(plan), torch.ones(()))
        else:
            with pytest.raises(ValueError, match=r"rank 1: q has 5 tokens"):
                attend(plan, cut=1)
        if then != "unshard":
            dist.barrier(group)
        # A caller that catches the error has skipped other calls on each rank, so none may be paired any
        # more.
        for later in (plan, plan, ring(group)):
            with pytest.raises(
                ValueError, match=r"rank 1: q has 5 tokens.*cannot use this process group again"
            ):
                attend(later) if then == "attend" else later.unshard(torch.ones(6))


@pytest.mark.parametrize("group", [3])
def test_a_rank_that_comes_late_raises_from_the_same_call(group):
    with fresh(group):
        with torch.inference_mode():
            apart, plan = Plan(Mask([6, 6, 6]), group, layout="contiguous"), ring(group)
            attend(apart), attend(plan)
        time.sleep(0.3 * (plan.rank == 2))
        attend(apart), attend(apart)
        with pytest.raises(ValueError, match=r"rank 1: q has 5 tokens.*dim\]$"):
            attend(plan, cut=plan.rank == 1)
        check(Problem.of([40]), group)


@pytest.mark.parametrize("group", [3])
def test_a_kernel_that_fails_on_one_rank_stops_all(group):
    with fresh(group):
        plan = ring(group)
        attend(plan)
        failing = {"rsp_py_compute": mock.Mock(side_effect=MemoryError("no room"))} if plan.rank == 1 else {}
        with mock.patch.dict(vars(lib), failing), pytest.raises(MemoryError, match="rank 1: no room"):
            attend(plan)
        check(Problem.of([40]), group)


@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize("by_store", [False, True])
def test_slow_ranks_and_new_kinds_of_call_are_no_fault(group, by_store):
    with fresh(group, by_store):
        plans = ring(group), Plan(Mask([6, 6, 6]), group, layout="contiguous")
        for step in range(9):
            time.sleep(0.1 * (step % 3 == group.rank()))
            attend(plans[step % 2], heads=1 + step // 4).sum().backward()
        for _ in range(400):
            attend(plans[1], heads=3)
        dist.barrier(group)
        deadline = time.monotonic() + 60
        while len(plans[1]._comm.log._entries) > 256:  # the log does not grow with the run
            assert time.monotonic() < deadline
            time.sleep(0.02)


ENDING = """
import sys, torch, torch.distributed as dist, ringspan
dist.init_process_group("gloo")
plan = ringspan.Plan(ringspan.Mask([3, 3, 3]), dist.group.WORLD, layout="contiguous")
x = torch.ones(3, 1, 4)
for v, scale in (x, 1), (x, 2), ({last} if plan.rank == 1 else (x, 1)):
    ringspan.attention(x, x, v, plan, scale)
"""


def ends(last):
    with started(3, "-c", ENDING.format(last=last), forked=not FULL, stderr=subprocess.PIPE) as processes:
        said = [process.communicate(timeout=200)[1] for process in processes]
    return [process.returncode for process in processes], said


def test_a_job_ends_quietly():
    assert ends("(x, 1)") == ([0] * 3, [""] * 3)


def test_ranks_that_end_first_leave_no_rank_waiting():
    statuses, said = ends("(x[1:], 1)")
    assert statuses[1] == 1 and "v has 2 tokens" in said[1]


def test_a_difference_in_the_last_call_is_printed():
    assert "ranks differ in the scale" in "".join(ends("(x, 2)")[1])
