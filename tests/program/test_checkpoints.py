"""Saving, stopping and resuming."""

import itertools
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
import zlib

import oracle
import pytest
import torch
from program import BUILD, FULL, PROGRAM, as_words, assert_fails, few, mpirun, sweep
from safetensors.torch import load_file

RECORDS = oracle.random_records(*range(3, 40, 3), 95) + oracle.random_rollouts([6], [(0, 20)] * 5)
RUN = {"seq_len": 40, "global_batch_size": 3, "lr": 1e-2, "eps": 1e-4, "warmup_steps": 2, "seed": 5}


@pytest.fixture
def data(tmp_path):
    return oracle.write_records(tmp_path / "data.jsonl", RECORDS)


@pytest.fixture
def go(train, tiny, data, tmp_path):
    """Trains in the folder of that name."""

    def run_in(name, *switches, model=tiny, data=data, **flags):
        return train(model, data, *switches, out=tmp_path / name, gradients=False, **RUN | flags)

    return run_in


def steps_in(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def files_in(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


def cut_back(out, step):
    """As if the run had been killed while it wrote a line, some time after that checkpoint."""
    shutil.rmtree(out / "model")
    for folder in (out / "checkpoints").iterdir():
        if folder.name > f"step-{step:08}":
            shutil.rmtree(folder)
    os.truncate(out / "metrics.jsonl", (out / "metrics.jsonl").stat().st_size - 20)


@pytest.mark.sanitized
def test_resuming_at_any_step_gives_the_same_bits(go):
    flags = {"dp": 2, "cp": 2, "steps": 8, "schedule": "cosine", "save_every": 1}
    whole = go("run", **flags)
    metrics, weights = whole.untimed, whole.weights
    for step in range(8, -1, -1) if FULL else (8, 3, 0):
        cut_back(whole.out, step)
        again = go("run", "--resume", **flags)
        assert (f"step-{step:08}" if step else "from the beginning") in again.result.stderr
        assert again.result.stderr.count("tokens/s") == 8 - step
        assert (again.untimed, again.weights) == (metrics, weights)


@pytest.mark.parametrize(
    "flags", few([{"dp": 1, "cp": 4}, {"dp": 2, "mpi": 4}], [{"dp": 4, "cp": 1}, {}]), ids=str
)
def test_resuming_on_another_layout(go, flags):
    whole = go("whole", dp=2, cp=2, steps=6)
    go("run", dp=2, cp=2, steps=3, save_every=3)
    resumed = go("run", "--resume", steps=6, **flags)
    for got, want in zip(resumed.untimed, whole.untimed, strict=True):
        assert got == pytest.approx(want, rel=1e-5)
    assert (resumed.weights == whole.weights) == ("mpi" in flags)


def test_a_blend_resumes_from_random_weights_with_another_rope(go, data, tmp_path):
    other = oracle.write_records(tmp_path / "other.jsonl", oracle.random_records(9, 17, 4, seed=1))
    flags = {"data": (data, other), "data_weights": (2, 1), "init": "random", "rope_scaling": "yarn:2"}
    go("run", steps=5, save_every=5, **flags)
    assert go("run", "--resume", steps=11, **flags).weights == go("whole", steps=11, **flags).weights


def test_a_checkpoint_is_as_documented(go, tiny):
    training = go("run", "--no-shuffle", steps=1, save_every=1, cp=3, max_grad_norm=0, global_batch_size=1)
    folder = training.out / "checkpoints/step-00000001"
    sums = json.loads((folder / "checksums.json").read_text())
    others = [path for path in folder.iterdir() if path.name != "checksums.json"]
    assert sums == {path.name: f"{zlib.crc32(path.read_bytes()):08x}" for path in others}
    state = json.loads((folder / "state.json").read_text())
    assert (state["format"], state["version"], state["step"]) == ("ringspan checkpoint", 1, 1)
    assert state["settings"] == json.loads((training.out / "settings.json").read_text())
    assert state["sources"][0] | {"pass": 0, "family": 4, "member": 0, "tokens": 30} == state["sources"][0]
    _, gradients = oracle.loss_and_gradients(tiny, RECORDS[:4])
    oracle.assert_tensors_match(
        folder / "first_moments.safetensors", {n: g / 10 for n, g in gradients.items()}
    )
    oracle.assert_tensors_match(
        folder / "second_moments.safetensors", {n: g * g / 1000 for n, g in gradients.items()}
    )
    assert torch.equal(oracle.load(folder).lm_head.weight, oracle.load(training.out / "model").lm_head.weight)


def test_the_data_position_of_format_version_1_keeps_its_meaning(go):
    """Stored checkpoints name a place in this order, and this fingerprint."""
    training = go("run", steps=11, save_every=11, global_batch_size=2)
    state = json.loads((training.out / "checkpoints/step-00000011/state.json").read_text())
    assert training.column("tokens") == [61, 54, 67, 63, 72, 51, 52, 52, 26, 49, 42]
    assert state["sources"] == [
        {"fingerprint": "28c9f17c450a5c27", "pass": 1, "family": 4, "member": 0, "tokens": 589}
    ]


def test_which_checkpoints_are_written_and_kept(go):
    assert steps_in(go("all", steps=5, save_every=2).out) == [f"step-0000000{n}" for n in (2, 4, 5)]
    assert steps_in(go("two", steps=5, save_every=1, keep=2).out) == [f"step-0000000{n}" for n in (4, 5)]
    assert steps_in(go("last", "--resume", steps=5).out) == ["step-00000005"]
    assert not (go("none", steps=5).out / "checkpoints").exists()


@pytest.mark.parametrize("flags", [{"save_every": 2}, {}], ids=str)
@pytest.mark.sanitized
def test_a_finished_run_is_left_alone_unless_it_gets_more_steps(go, flags):
    out = go("run", steps=3, **flags).out
    before = files_in(out)
    again = go("run", "--resume", steps=3, cp=2).result
    assert again.returncode == 0 and "is finished" in again.stderr
    assert go("run", "--resume", "--dry-run", steps=5).result.returncode == 0
    assert_fails(go("run", steps=5).result, "will not be overwritten", "--resume")
    assert_fails(go("run", "--resume", steps=2).result, "has done 3")
    assert_fails(go("run", "--resume", steps=5, lr=0.5).result, "--lr is 0.5", "it is 0.01")
    assert files_in(out) == before
    longer, whole = go("run", "--resume", steps=5), go("whole", steps=5)
    assert (longer.untimed, longer.weights) == (whole.untimed, whole.weights)
    for name in [] if flags else ["model/model.safetensors", "metrics.jsonl"]:
        assert (out / f"earlier-{name}").read_bytes() == before[out / name]


@pytest.mark.sanitized
def test_a_run_does_not_go_on_as_another(go, tiny, data, tmp_path):
    out = go("run", steps=2, save_every=2).out
    before = files_in(out)
    changed = shutil.copytree(tiny, tmp_path / "changed")
    oracle.edit_config(changed, rms_norm_eps=1e-2)
    for flags, phrase in [
        ({"seed": 6}, "--seed is 6"),
        ({"seq_len": 41}, "--seq-len is 41"),
        ({"global_batch_size": 2}, "--global-batch-size is 2"),
        ({"rope_theta": 7}, "it is not given"),
        ({"model": changed}, "--model is not the one"),
        ({"model": go("tuned", steps=2).out / "model"}, "other weights"),
        ({"data": RECORDS[::-1]}, "the data is not"),
    ]:
        assert_fails(go("run", "--resume", steps=4, **flags).result, phrase)
    assert files_in(out) == before
    moved = data.rename(tmp_path / os.fsdecode(b"caf\xe9.jsonl"))
    for steps in (3, 4):
        assert len(go("run", "--resume", steps=steps, data=moved).metrics) == steps
    assert len(go("run", "--resume", steps=5, data=moved, model=out / "model").metrics) == 5


def test_trained_weights_are_not_replaced_by_random_ones(go):
    first = go("first", init="random", save_every=1)
    assert "from random weights" in first.result.stderr
    for folder in ("model", "checkpoints/step-00000001"):
        assert_fails(go("next", init="random", model=first.out / folder).result, "would discard", "step 1")
    assert go("next", init="random", model=first.out / "model/config.json").weights == first.weights


def test_a_run_in_its_data_folder_is_no_data(go, tmp_path):
    (tmp_path / "books").mkdir()
    oracle.write_records(tmp_path / "books/data.jsonl", RECORDS)
    assert_fails(go("books", data=tmp_path / "books").result, "is the data folder")
    for steps in (1, 2):
        assert len(go("books/run", "--resume", data=tmp_path / "books", steps=steps).metrics) == steps


def test_what_no_run_wrote_is_not_resumed_over(go, tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "foreign/model")
    assert_fails(go("foreign", "--resume").result, "model exists")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/settings.json").write_text('{"mine": 1}')
    assert_fails(go("mine", "--resume").result, "choose another --out")
    out = go("run", steps=2, save_every=1).out
    shutil.copytree(tiny, out / "model", dirs_exist_ok=True)
    assert_fails(go("run", "--resume", steps=3).result, "not this run's")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, 9)


@sweep(
    name=["model.safetensors", "second_moments.safetensors", "state.json", "checksums.json", "metrics.jsonl"],
    damage=[flip_a_bit, os.unlink, truncate],
)
@pytest.mark.sanitized
def test_a_damaged_checkpoint_gives_way_to_the_one_before(go, name, damage):
    first = go("run", steps=3, save_every=2)
    metrics, weights = first.untimed, first.weights
    shutil.rmtree(first.out / "model")
    damage(first.out / "checkpoints/step-00000003" / name)
    resumed = go("run", "--resume", steps=3, save_every=2)
    assert "step-00000003 is damaged" in resumed.result.stderr
    assert (resumed.untimed, resumed.weights) == (metrics, weights)
    assert "step-00000003.damaged" in steps_in(first.out)


def test_checkpoints_that_cannot_be_used_are_not_started_over(go):
    folder = go("run", steps=2, save_every=2).out / "checkpoints/step-00000002"
    state = (folder / "state.json").read_text().replace('"version": 1', '"version": 2')
    (folder / "state.json").write_text(state)
    result = go("run", "--resume", steps=3).result
    assert result.returncode == 2 and "every checkpoint" in result.stderr
    sums = json.loads((folder / "checksums.json").read_text()) | {
        "state.json": f"{zlib.crc32(state.encode()):08x}"
    }
    (folder / "checksums.json").write_text(json.dumps(sums))
    assert_fails(go("run", "--resume", steps=3).result, "format version 2")


@pytest.fixture
def start(tiny, data, tmp_path):
    """Starts a run, and returns once it has done a step."""
    started = []

    def start_run(*switches, launcher=(), **flags):
        flags = {"model": tiny, "data": data, "out": tmp_path / "run"} | RUN | flags
        process = subprocess.Popen(
            [*launcher, PROGRAM, "train", *as_words(flags), *switches],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the tests may run under nohup
        )
        started.append(process)
        while (line := process.stderr.readline()) and "tokens/s" not in line:
            pass
        return process

    yield start_run
    for process in started:
        process.kill()


@pytest.mark.parametrize(
    ("number", "launcher"),
    [(signal.SIGTERM, []), (signal.SIGINT, []), (signal.SIGHUP, []), (signal.SIGUSR1, mpirun(4))],
    ids=["term", "int", "hup", "usr1-mpi"],
)
@pytest.mark.sanitized
def test_a_signal_saves_and_stops(go, start, tmp_path, number, launcher):
    process = start(dp=2, cp=2, steps=10**6, launcher=launcher)
    assert_fails(go("run", "--resume", steps=10**6).result, "another run is writing")
    process.send_signal(number)
    assert "go on with --resume" in process.communicate(timeout=60)[1] and process.returncode == 1
    done = len((tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert steps_in(tmp_path / "run") == [f"step-{done:08}"]
    resumed, whole = (go(name, "--resume", dp=2, cp=2, steps=done + 2) for name in ("run", "whole"))
    assert (resumed.untimed, resumed.weights) == (whole.untimed, whole.weights)


def test_a_run_that_is_killed_at_random_moments_resumes_each_time_to_the_same_bits(go, tiny, data, tmp_path):
    """Moments from the start on: also while the run reads a checkpoint, and while it writes the model."""
    draw, flags = random.Random(0), {"cp": 2, "steps": 6, "save_every": 1, "keep": 1}
    begun = time.monotonic()
    whole = go("whole", "--resume", **flags)
    seconds, kills, within_a_save = time.monotonic() - begun, 0, 0
    while kills < (100 if FULL else 4):
        out = tmp_path / "run"
        words = as_words({"model": tiny, "data": data, "out": out} | RUN | flags)
        for _ in range(draw.choice([1, 2])):
            process = subprocess.Popen([PROGRAM, "train", *words, "--resume"], stderr=subprocess.PIPE)
            time.sleep(draw.uniform(0, seconds))
            process.kill()
            assert b"damaged" not in process.communicate()[1] and process.returncode in (0, -signal.SIGKILL)
            kills += process.returncode != 0
            within_a_save += any(out.glob("checkpoints/*.incomplete"))
            seconds *= 1.02 if process.returncode else 0.8
        resumed = go("run", "--resume", **flags)
        assert (resumed.untimed, resumed.weights) == (whole.untimed, whole.weights)
        assert not list(out.rglob("*.incomplete"))
        shutil.rmtree(out)
    assert within_a_save > 0 or not FULL


@pytest.mark.parametrize(
    ("shorter", "switches"),
    [(None, []), (None, ["--resume"]), ({}, ["--resume"]), ({"save_every": 1}, ["--resume"])],
    ids=["new", "new-with-resume", "longer-without-checkpoint", "longer"],
)
def test_a_run_that_is_killed_before_any_change_to_its_folder_resumes(go, tmp_path, shorter, switches):
    """Some of these moments are too short for a random kill to meet."""
    flags, out = {"steps": 2, "save_every": 1, "keep": 1}, tmp_path / "run"
    whole = go("whole", **flags)
    if shorter is not None:
        first = go("shorter", steps=1, **shorter).out
    for number in itertools.count(1) if FULL else itertools.count(2 + len(switches), 19):
        if shorter is not None:
            shutil.copytree(first, out)
        fault = {"LD_PRELOAD": str(BUILD / "libfaults.so"), "FAULT": f"file 0 {number}"}
        killed = go("run", *switches, env=fault, **flags).result
        if killed.returncode != -signal.SIGKILL:
            break
        resumed = go("run", "--resume", **flags)
        assert (resumed.untimed, resumed.weights) == (whole.untimed, whole.weights), number
        assert not list(out.rglob("*.incomplete")), number
        for name in ["model/model.safetensors", "metrics.jsonl"] if shorter == {} else []:
            assert (out / f"earlier-{name}").read_bytes() == (first / name).read_bytes(), number
        shutil.rmtree(out)
    assert killed.returncode == 0 and number > 20, killed.stderr


def test_a_full_disk_leaves_the_last_checkpoint_and_says_so(go, tmp_path):
    whole = go("whole", steps=4, save_every=1)
    each = sum(path.stat().st_size for path in (whole.out / "checkpoints/step-00000001").iterdir())
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={each * 8 // 3}", "small", disk]).returncode:
        pytest.skip("a small file system cannot be mounted here")
    try:
        result = go("disk/run", steps=4, save_every=1, cp=3).result
        assert result.returncode == 1 and "No space left on device" in result.stderr
        assert "the checkpoint of step 2 is whole" in result.stderr
        assert steps_in(disk / "run") == ["step-00000001", "step-00000002"]
        shutil.copytree(disk / "run", tmp_path / "moved")
    finally:
        subprocess.run(["umount", disk], check=True)
    assert go("moved", "--resume", steps=4).column("loss") == pytest.approx(whole.column("loss"), rel=1e-5)


def test_a_save_that_fails_leaves_the_last_one(go, tiny, data):
    out = go("run", steps=2, save_every=2).out

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    words = as_words({"model": tiny, "data": data, "out": out, "steps": 4, "cp": 3, "keep": 1} | RUN)
    result = subprocess.run(
        [PROGRAM, "train", *words, "--resume"], preexec_fn=limit_files, capture_output=True, text=True
    )
    assert result.returncode == 1 and "cannot write" in result.stderr
    assert "the checkpoint of step 2 is whole" in result.stderr
    assert steps_in(out) == ["step-00000002"]
    assert go("run", "--resume", steps=4).weights == go("whole", steps=4).weights


def test_one_command_with_a_trace_serves_every_restart(go, tmp_path):
    for steps in (1, 2):
        assert go(
            "run", "--resume", steps=steps, trace=tmp_path / "run/trace", save_gradients=tmp_path / "g"
        ).metrics
    assert all(json.loads((tmp_path / "run" / name).read_text()) for name in ("trace", "trace.1"))
    assert load_file(tmp_path / "g") and not (tmp_path / "g.1").exists()
