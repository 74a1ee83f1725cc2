"""What only the emulator can show: missing waits, the host's waits, allocations, launchers and faults."""

import fcntl
import functools
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time

import oracle
import pytest
from program import PROGRAM, REPOSITORY, as_words, few, mpirun, only_in_full, sweep
from test_architectures import make
from test_on_any_gpu import ALIGNED, ONE_GPU, check

RECORDS = oracle.random_records(70, 45, 61, 66, 58, 64)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = ALIGNED | {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    return make(tmp_path_factory.mktemp("model"), "llama", **sizes)


@pytest.fixture
def emulate(train, model):
    def run_emulated(*switches, emulator="", env=None, **flags):
        env = {"RINGSPAN_EMULATOR": f"report=1 {emulator}", "RINGSPAN_EMULATED_GPU": "sm_80"} | (env or {})
        return train(model, RECORDS, *switches, env=env, **{"device": "cuda", "cp": 2, "seq_len": 70} | flags)

    return run_emulated


def once_unlocked(out):
    """mpirun may return while a rank that it killed still holds the run's folder."""
    folder = os.open(out, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    os.close(folder)
    return out


def counts_of(training):
    assert training.result.returncode == 0, training.result.stderr
    return json.loads(training.result.stderr.splitlines()[-1])


@pytest.mark.parametrize(("env", "kinds"), [({}, 7), (ONE_GPU, 11)], ids=["nccl", "copies"])
def test_removing_any_kind_of_wait_between_streams_changes_the_result(emulate, env, kinds):
    """Second streams run as late as they may, or else as early. Not every order of threads shows a race."""
    step = functools.partial(
        emulate, offload="on", strategy="ring", steps=2, lr=1e-2, env=env, gradients=False
    )
    late, early = step(), step(emulator="eager=1")
    waits = counts_of(late)["waits"]
    assert early.weights == late.weights and len(waits) == kinds

    def is_missed(kind, eager):
        training = step(emulator=f"drop={kind} eager={eager:d}")
        return training.result.returncode != 0 or training.weights != late.weights

    # FSDP's own order implies the library's wait for a peer's copy, which tests/cuda removes under attention.
    assert [
        kind
        for kind in set(waits) - {133}
        if not any(is_missed(kind, eager) for eager in (kind > 9, kind <= 9) * 10)
    ] == []


@sweep(env=[{}, ONE_GPU])
def test_the_host_waits_only_at_the_end_of_a_step(emulate, env):
    """For the GPU's work, and then for the copy of its totals."""
    one, three = (
        counts_of(emulate(steps=steps, global_batch_size=3, offload="on", env=env, gradients=False))
        for steps in (1, 3)
    )
    assert three["host_waits"] - one["host_waits"] == 2 * 2 * 2
    assert three["left"] == 0


@pytest.mark.parametrize(
    "flags", few([{"offload": "on"}, {"seq_len": 70}], [{"cp": 1}, {"dp": 2}, {"recompute": "on"}]), ids=str
)
def test_the_dry_run_has_what_is_allocated(emulate, flags, tmp_path):
    """The short rows get an evaluation that needs more than they do."""
    if "seq_len" in flags:
        flags = flags | {
            "eval_data": oracle.write_records(tmp_path / "eval.jsonl", oracle.random_records(150))
        }
    flags = {"seq_len": 364} | flags
    printed = emulate("--dry-run", **flags).result.stdout
    planned = {name: float(size) * 2**20 for name, size in re.findall(r"\n  (\D+?) +([\d.]+)", printed)}
    ranks = flags.get("cp", 2) * flags.get("dp", 1)
    scratch = (32 + 4) << 20  # cuBLAS's and attention's, which the allowance covers
    allocated = counts_of(emulate(**flags))["allocated"] / ranks - scratch
    tables = (1.2 if "eval_data" in flags else 0.6) * 2**20  # of all rows, since the count never falls
    assert allocated == pytest.approx(planned["total"] - planned["cuBLAS, NCCL and plans"], abs=tables)


def test_saved_settings_keep_only_the_rates_that_were_given(emulate):
    """The others must be the GPU's own, when the run goes on there."""
    settings = json.loads((emulate(device="cpu", latency=1e-3).out / "settings.json").read_text())
    assert settings["latency"] == 1e-3 and not {"flops", "bandwidth", "node-bandwidth"} & set(settings)


def test_no_more_layers_are_offloaded_than_must_be(train, tmp_path):
    deep = make(tmp_path, "llama", num_hidden_layers=8)
    plan = functools.partial(train, deep, RECORDS, "--dry-run", machine="h100", seq_len=1 << 20)
    total = float(plan(recompute="on").result.stdout.split("total")[1].split()[0])
    a_layer = 2 * 42 + 2 * 60 + 4 * 6  # MiB
    assert "(3 layers offloaded" in plan(max_memory=int((total - 2.5 * a_layer) * 2**20)).result.stdout


def test_processes_under_mpirun(emulate, model):
    check(emulate(mpi=4, dp=2, global_batch_size=6), model, RECORDS)
    refused = emulate(mpi=2, env=ONE_GPU).result
    assert refused.returncode == 2 and refused.stderr.count("ranks 0 and 1 would share a GPU") == 2


def test_a_trace_has_the_gpus_phases(emulate, tmp_path):
    assert emulate(trace=tmp_path / "trace.json").metrics
    assert "backward layer 3" in {
        event["name"] for event in json.loads((tmp_path / "trace.json").read_text())
    }


@sweep(way=[{}, {"env": {"CUDA_VISIBLE_DEVICES": "0,1"}, "cp": 3}, {"mpi": 2}])
def test_a_failure_on_one_gpu_ends_all_ranks_and_leaves_the_checkpoint(emulate, way):
    training = emulate(emulator="fail=80", steps=2, save_every=1, gradients=False, **way)
    assert training.result.returncode == 1
    assert re.search(r"on the GPU of rank [12], cublasLtMatmul failed", training.result.stderr)
    resumed = emulate(
        "--resume", out=once_unlocked(training.out), steps=2, save_every=1, gradients=False, cp=1
    )
    assert resumed.column("step") == [1, 2] and "step 1/" not in resumed.result.stderr


def test_a_gpu_that_hangs_ends_the_job_at_the_timeout(emulate):
    result = emulate(emulator="hang=80", steps=3, timeout=2).result
    assert result.returncode == 1 and "its GPU finish no layer for 4 seconds" in result.stderr


@pytest.mark.parametrize(
    ("stuck", "timeout", "cause"),
    few([(1, 2, "has waited for NCCL to connect for 4 seconds")], [(2, 600, "ncclCommInitRank failed")]),
)
def test_ranks_that_nccl_cannot_connect_end_the_job(emulate, stuck, timeout, cause):
    result = emulate(emulator=f"stuck={stuck}", timeout=timeout).result
    assert result.returncode == 1 and cause in result.stderr, result.stderr


def test_a_lack_of_memory_is_named(emulate):
    training = emulate(emulator=f"memory={70 << 20}")
    assert training.result.returncode == 1 and "out of memory" in training.result.stderr
    assert not (training.out / "metrics.jsonl").exists()


@pytest.fixture
def start(model, tmp_path):
    data = oracle.write_records(tmp_path / "data.jsonl", RECORDS)
    usual = {"model": model, "data": data, "out": tmp_path / "out", "seq_len": 70, "cp": 2, "device": "cuda"}

    def start_job(*launcher, **flags):
        command = [*launcher, PROGRAM, "train", *as_words(usual | flags), "--steps", "999"]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    return start_job


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(signal.SIGKILL, "process rank 1 "), (signal.SIGSTOP, "rank 1 has given no sign of life")],
    ids=["killed", "stopped"],
)
def test_a_lost_rank_is_named_and_the_run_resumes(emulate, start, tmp_path, fault, cause):
    with start(*mpirun(2), timeout=4, save_every=1) as job:
        said = "".join(itertools.takewhile(lambda line: not line.startswith("step 2/"), job.stderr))
        time.sleep(0.05)  # into the next step, where the other rank's GPU waits for this one
        os.kill(int(re.search(r"rank 1 is process (\d+)", said)[1]), fault)
        said = job.stderr.read()
    assert job.returncode != 0 and cause in said, said
    out = once_unlocked(tmp_path / "out")
    saved = max(int(folder.name[5:]) for folder in out.glob("checkpoints/step-????????"))
    resumed = emulate("--resume", out=out, steps=saved + 1, gradients=False)
    assert resumed.column("step") == list(range(1, saved + 2))


def test_a_signal_saves_the_last_step(emulate, start, tmp_path):
    with start() as job:
        assert any(line.startswith("step 1/") for line in job.stderr)
        job.send_signal(signal.SIGTERM)
        saved = int(re.search(r"stopped by a signal, with step (\d+) of 999 saved", job.stderr.read())[1])
    resumed = emulate("--resume", out=tmp_path / "out", steps=saved + 1, gradients=False)
    assert resumed.column("step") == list(range(1, saved + 2))


@only_in_full
def test_the_benchmark_of_a_step():
    command = [sys.executable, REPOSITORY / "bench/gpu_step.py", "--device", "cpu", "--tokens", "90"]
    assert subprocess.check_output(command, text=True).count("| A tiny model, 90 tokens |") == 3
