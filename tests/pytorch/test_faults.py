"""Rank 1 of three goes wrong between two calls: the others end, and name it."""

import re
import subprocess

import pytest
from launcher import started
from program import FULL

import ringspan

SCRIPT = """
import datetime, os, signal, time, torch, torch.distributed as dist, ringspan
dist.init_process_group("gloo")
group = dist.new_group()
plan = ringspan.Plan(ringspan.Mask(9), group)
x = torch.ones(3, 1, 4)
ringspan.attention(x, x, x, plan)
{prepare}
if dist.get_rank() == 1:
    {fault}
ringspan.attention(x, x, x, plan)
{finish}
"""
AFTER_A_RESTART = (
    'dist.distributed_c10d._get_default_store().add("ringspan/watch/0/ended", 1); dist.barrier(); '
)


def ends(ranks, fault, prepare="", finish=""):
    """The status and standard error of these ranks."""
    script = SCRIPT.format(prepare=prepare, fault=fault, finish=finish)
    with started(3, "-c", script, forked=not FULL, stderr=subprocess.PIPE) as processes:
        said = [processes[rank].communicate(timeout=200)[1] for rank in ranks]
    return [(processes[rank].returncode, text) for rank, text in zip(ranks, said, strict=True)]


@pytest.mark.parametrize("fault", ["os.kill(os.getpid(), signal.SIGKILL)"] + ["torch.empty(1 << 60)"] * FULL)
def test_a_rank_that_dies_is_named(fault):
    """Rank 2 comes so late that rank 0 is gone too."""
    for status, said in ends([0, 2], fault, "time.sleep(3 * (dist.get_rank() == 2))"):
        assert status == 1 and re.search(r"has lost (rank 0 and )?rank 1", said), said


def test_a_rank_that_never_calls_is_named_at_the_groups_timeout():
    prepare = "dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2), group)"
    for status, said in ends([0, 2], "time.sleep(1000)", prepare):
        assert status == 1 and "has lost rank 1" in said


def test_the_watchdog_names_a_rank_that_is_stopped():
    ((status, said),) = ends(
        [2], "os.kill(os.getpid(), signal.SIGSTOP)", AFTER_A_RESTART + "ringspan.watch(2)"
    )
    assert status == 1 and "ringspan: rank 1 has given no sign of life for 2 seconds" in said


def test_the_watchdog_lets_a_rank_be_slow_and_another_leave_early():
    results = ends([0, 1, 2], "time.sleep(5)", "ringspan.watch(3)", "time.sleep(5 * (dist.get_rank() == 2))")
    assert [status for status, _ in results] == [0] * 3, results


def test_the_watchdog_refuses_what_cannot_work():
    with pytest.raises(ValueError, match="timeout is 0"):
        ringspan.watch(0)
    with pytest.raises(RuntimeError, match="init_process_group"):
        ringspan.watch()
