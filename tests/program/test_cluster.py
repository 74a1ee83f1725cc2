"""ringspan plan for clusters: the simulator's figures, its timeline, and what `auto` makes of them."""

import collections
import itertools
import json
import re
import sys

import pytest
from program import FULL, REPOSITORY, assert_fails, run
from test_plan import plan

sys.path.append(str(REPOSITORY / "bench"))
from planning import long_tailed

H100 = ("--machine", "h100")


@pytest.fixture
def plan_of(tmp_path):
    def planned(lengths, degree, *flags):
        (tmp_path / "lengths.txt").write_text("\n".join(map(str, lengths)))
        return plan("--docs", tmp_path / "lengths.txt", "--cp", degree, *H100, *flags)

    return planned


def ideal_seconds(lengths, degree):
    return sum(n * (n + 1) // 2 for n in lengths) * 32 * 14 * 128 / degree / 5e14


def test_eight_nodes_hide_their_transfers(plan_of):
    rows = [long_tailed(1 << 19, seed) for seed in range(12)]
    plans, ideal = [plan_of(row, 64) for row in rows], sum(ideal_seconds(row, 64) for row in rows)
    assert 0.85 < ideal / sum(each["simulated_seconds"] for each in plans) < 1
    ways = ("bytes_sent_between_nodes", "bytes_received_between_nodes")
    busiest = sum(max(rank[way] for rank in each["ranks"] for way in ways) for each in plans) / 45e9
    assert (
        busiest == pytest.approx(sum(each["link_seconds"] for each in plans), rel=1e-3)
        and busiest < ideal / 2
    )
    assert 0.95 < ideal_seconds([1 << 19], 64) / plan_of([1 << 19], 64)["simulated_seconds"] < 1


@pytest.mark.parametrize("degree", [8, 32, 64] if FULL else [16])
@pytest.mark.parametrize("machine", [(), ("--bandwidth", 12e9)], ids=["h100", "slow links"])
def test_auto_is_near_the_simulators_best(plan_of, degree, machine):
    tokens = degree * 4096
    strategies = [("ring",), ("allgather",), ("alltoall",), ("relay",), ("hybrid", "--ulysses-degree", 8)]
    for lengths, *mask in (
        ([tokens],),
        ([tokens], "--sliding-window", 4096),
        ([tokens // 2, tokens // 3, tokens // 6],),
        (long_tailed(tokens, 1),),
    ):
        best = min(
            plan_of(lengths, degree, *machine, *mask, "--layout", layout, "--strategy", *strategy)[
                "simulated_seconds"
            ]
            for layout in ("contiguous", "zigzag", "balanced")
            for strategy in strategies
        )
        assert plan_of(lengths, degree, *machine, *mask)["simulated_seconds"] <= 1.1 * best, (lengths, mask)


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ((), "the kernels"),
        (("--layout", "contiguous", "--strategy", "ring"), "uneven work"),
        (("--strategy", "ring", "--bandwidth", 1e9), "the links between nodes"),
        (("--strategy", "ring", "--node-bandwidth", 1e9), "the links inside a node"),
        (("--latency", 1), "latency"),
        (("--strategy", "alltoall", "--bandwidth", 3e10), "waiting"),
    ],
)
def test_the_table_says_what_limits_the_speed(flags, limit):
    text = run("plan", "--tokens", 1 << 17, "--cp", 16, *H100, *flags).stdout
    assert "Simulated, not measured" in text and f"The speed is limited by {limit}" in text
    assert re.search(r"\n[\d.]+ GiB cross between nodes", text)


@pytest.mark.sanitized
def test_the_timeline_has_every_ranks_kernels_and_exchanges(plan_of, tmp_path):
    path, lengths = tmp_path / "timeline.json", [30001, 17, 9000]
    result = plan_of(lengths, 5, "--ranks-per-node", 3, "--strategy", "relay", "--timeline", path)
    tracks = collections.defaultdict(list)
    for event in json.loads(path.read_text())["traceEvents"]:
        if event["ph"] == "X":
            tracks[event["pid"], event["name"].split()[1]].append((event["ts"], event["ts"] + event["dur"]))
    assert set(tracks) == {(rank, name) for rank in range(5) for name in ("attention", "exchange")}
    assert all(a[1] <= b[0] + 1e-6 for spans in tracks.values() for a, b in itertools.pairwise(spans))
    assert max(spans[-1][1] for spans in tracks.values()) == pytest.approx(
        result["simulated_seconds"] * 1e6, rel=1e-4
    )
    computing = sum(end - start for rank in range(5) for start, end in tracks[rank, "attention"])
    assert computing == pytest.approx(ideal_seconds(lengths, 1) * 1e6, rel=1e-4)
    assert_fails(run("plan", "--tokens", 9, "--cp", 2, "--timeline", path), "timeline.json")


def test_a_job_past_the_simulators_limit_is_still_planned(tmp_path):
    flags = "--tokens", 1 << 22, "--cp", 128, "--strategy", "ring", "--key-budget", 1 << 22
    result = plan(*flags)
    assert result["simulated_seconds"] is None and all(r["bytes_sent"] > 0 for r in result["ranks"])
    assert_fails(run("plan", *flags, "--timeline", tmp_path / "timeline.json"), "--timeline", "limit")


def test_auto_gives_equal_shards_when_it_keeps_documents_whole(plan_of):
    plans = [plan_of(long_tailed(1 << 16, seed), 8) for seed in range(12)]
    assert any(each["layout"] == "whole-documents" for each in plans)
    assert {rank["tokens"] for each in plans for rank in each["ranks"]} == {8192}


def test_a_document_with_more_than_a_ranks_work_is_not_short(plan_of):
    pairs = [r["pairs"] for r in plan_of([4096] * 3 + [64] * 832, 8, "--layout", "whole-documents")["ranks"]]
    assert max(pairs) < 1.05 * sum(pairs) / 8
