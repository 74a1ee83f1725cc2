"""Knowing a run's memory before it starts, and seeing where its time goes."""

import json
import re
import resource
import subprocess

import oracle
import pytest
from program import FULL, PROGRAM, assert_fails, few, run

RECORDS = oracle.random_records(*[60] * 200)
RUN = {"seq_len": 12000, "gradients": False}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return oracle.make_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=12, intermediate_size=256)


def dry_run(train, model, **flags):
    training = train(model, RECORDS, "--dry-run", **RUN, **flags)
    assert training.result.returncode == 0 and not training.out.exists(), training.result.stderr
    return {name: float(size) for name, size in re.findall(r"\n  (\D+?) +([\d.]+)", training.result.stdout)}


def peak_of(training):
    assert training.result.returncode == 0, training.result.stderr
    return float(re.search(r"held at most ([\d.]+) MiB", training.result.stderr)[1])


@pytest.mark.parametrize(
    "flags", few([{"cp": 3, "recompute": "on"}], [{}, {"cp": 3}, {"recompute": "on"}, {"mpi": 2}]), ids=str
)
def test_the_dry_run_is_within_a_tenth_of_the_peak(train, deep, flags):
    planned = dry_run(train, deep, **flags)["total"] * flags.get("cp", 1)
    assert peak_of(train(deep, RECORDS, **RUN, **flags)) == pytest.approx(planned, rel=0.1)


def test_recomputation_is_chosen_when_the_run_would_not_fit(train, deep):
    without, with_it = (dry_run(train, deep, recompute=way)["total"] for way in ("off", "on"))
    assert with_it < without / 3
    limit = int((without + with_it) / 2) << 20
    training = train(deep, RECORDS, **RUN, max_memory=limit)
    assert "recomputing" in training.result.stderr and peak_of(training) < 1.1 * with_it
    assert_fails(
        train(deep, RECORDS, **RUN, max_memory=limit, recompute="off").result, "fits with --recompute on"
    )


def test_a_run_that_cannot_fit_is_refused_with_a_degree_that_does(train, deep):
    limit = int(dry_run(train, deep, recompute="on")["total"] * 0.7) << 20
    refused = train(deep, RECORDS, **RUN, max_memory=limit, threads=1)
    assert_fails(refused.result, "even with recomputation", "--max-memory")
    assert not refused.out.exists()
    degree = int(re.search(r"at --cp (\d+)", refused.result.stderr)[1])
    assert dry_run(train, deep, max_memory=limit, cp=degree)
    assert not FULL or train(deep, RECORDS, **RUN, max_memory=limit, cp=degree).metrics
    assert_fails(train(deep, RECORDS, **RUN, max_memory=1 << 20).result, "no degree fits")


@pytest.mark.parametrize(("limit", "size"), few([(resource.RLIMIT_AS, 400)], [(resource.RLIMIT_DATA, 250)]))
def test_a_ulimit_is_kept_by_recomputing(deep, tmp_path, limit, size):
    data = oracle.write_records(tmp_path / "data.jsonl", RECORDS)
    command = [PROGRAM, "train", "--model", deep, "--data", data, "--out", tmp_path, "--threads", "2"]
    result = subprocess.run(
        [*command, "--seq-len", "12000", "--steps", "1"],
        preexec_fn=lambda: resource.setrlimit(limit, (size << 20, size << 20)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "recomputing" in result.stderr, result.stderr


@pytest.mark.parametrize("flags", [{"cp": 3}, {"mpi": 3}], ids=str)
@pytest.mark.sanitized
def test_the_trace_has_each_ranks_phases_with_its_waits_inside(train, tiny, tmp_path, flags):
    training = train(tiny, oracle.random_records(300), steps=2, trace=tmp_path / "trace.json", **flags)
    assert re.search(r" \d+ GFLOP/s +\d+% waiting", training.result.stderr)
    events = json.loads((tmp_path / "trace.json").read_text())
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["ph"] == "M"}
    assert list(tracks) == ["rank 0", "rank 1", "rank 2"]
    layers = ["forward layer 0", "forward layer 1", "head and loss", "backward layer 1", "backward layer 0"]
    for track in tracks.values():
        spans = [
            (e["name"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X" and e["tid"] == track
        ]
        phases = [span for span in spans if span[0] != "waiting"]
        assert [span[0] for span in phases] == [
            "clear gradients",
            "plan row 0",
            *layers,
            "sum gradients",
            "update",
        ] * 2
        assert len(spans) > 2 * len(phases)
        assert all(
            any(first <= start and end <= last for _, first, last in phases) for _, start, end in spans
        )
    assert_fails(train(tiny, RECORDS, trace=tmp_path / "trace.json").result, "trace.json")


def test_attention_buffers_fall_with_the_degree_on_packed_documents(train, deep):
    at_4, at_16 = (dry_run(train, deep, cp=degree)["attention buffers"] for degree in (4, 16))
    assert at_16 < 0.3 * at_4


def test_verify_refuses_what_would_not_fit(deep):
    assert_fails(
        run("verify", "--model", deep, "--cp", 2, "--tokens", 1 << 24), "once more unsplit", "--tokens"
    )
