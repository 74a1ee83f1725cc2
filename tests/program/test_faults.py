"""One rank goes wrong: the whole job ends, and says which. tests/program/faults.c makes the faults."""

import itertools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import oracle
import pytest
from program import BUILD, FULL, PROGRAM, as_words, few, mpich, mpirun

LAUNCHERS = {"threads": [PROGRAM], "openmpi": [*mpirun(3), PROGRAM], "mpich": mpich(3)}
WITHIN_A_STEP = 700  # of a rank's allocations


@pytest.fixture
def start(tiny, tmp_path):
    data = oracle.write_records(tmp_path / "data.jsonl", oracle.random_records(30, 7, 21, 40))
    numbers, started = itertools.count(), []

    def start_job(launcher, fault=None, subcommand="train", *switches, stdout=subprocess.DEVNULL, **flags):
        usual = {"model": tiny, "data": data, "cp": 3}
        if subcommand == "train":
            usual |= {"out": tmp_path / f"run{next(numbers)}", "seq_len": 40, "steps": 40}
        *before, program = LAUNCHERS[launcher]
        preload = ["env", f"LD_PRELOAD={BUILD / 'libfaults.so'}", f"FAULT={fault}"] if fault else []
        command = [*before, *preload, program, subcommand, *as_words(usual | flags), *switches]
        started.append(subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start_job
    for job in started:
        job.terminate()


def end_of(job):
    """What the job said. None of its ranks is left."""
    said = job.communicate(timeout=120)[1]
    for process in re.findall(r"is process (\d+)", said):
        for _ in range(200):
            if not is_alive(process):
                break
            time.sleep(0.05)
        assert not is_alive(process), said
    return said


def much_data(folder):
    """Its scores are several times what a pipe holds."""
    return oracle.write_records(folder / "much.jsonl", oracle.random_records(*[500] * 20))


def is_alive(process):
    try:
        return "zombie" not in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return False


@pytest.mark.parametrize("launcher", few(["threads", "openmpi"], ["mpich"]))
def test_a_rank_that_is_blocked_is_named(start, launcher):
    job = start(launcher, f"block 1 {WITHIN_A_STEP}", timeout=1 if launcher == "threads" else 2)
    said = end_of(job)
    assert job.returncode == 1 and "step 1/" in said
    assert re.findall(r"rank (\d) has been blocked", said) == ["1"], said


@pytest.mark.parametrize("launcher", few(["openmpi"], ["mpich"]))
@pytest.mark.parametrize("moment", few([WITHIN_A_STEP], [20]))
def test_a_rank_that_is_stopped_is_named(start, launcher, moment):
    job = start(launcher, f"stop 2 {moment}", timeout=2)
    said = end_of(job)
    assert job.returncode != 0 and re.findall(r"rank (\d) has given no sign of life", said) == ["2"], said


@pytest.mark.parametrize("launcher", few(["mpich"], ["openmpi"]))
def test_a_rank_that_is_killed_is_named_by_the_launcher(start, launcher):
    job = start(launcher, f"kill 1 {WITHIN_A_STEP}")
    said = end_of(job)
    assert job.returncode != 0 and re.search(r"rank 1 is process \d+ on ", said)
    assert launcher == "mpich" or "process rank 1 " in said


@pytest.mark.parametrize("launcher", ["mpich"] + ["openmpi"] * FULL)
def test_a_rank_that_fails_where_it_cannot_tell_the_others_ends_the_job(start, launcher):
    job = start(launcher, "thread 1 2")
    said = end_of(job)
    assert job.returncode != 0 and "could not start the thread" in said and "rank 1 has failed alone" in said


@pytest.mark.parametrize("launcher", few(["mpich"], ["openmpi"]))
@pytest.mark.parametrize(
    ("fault", "seconds", "words"),
    [
        ("thread 1 2", 2, "rank 1 has failed alone"),
        ("receive 1 50", 1, "rank 1 ends the job: a transfer with rank"),
        (f"block 1 {WITHIN_A_STEP}", 3, "rank 1 has been blocked"),
    ],
)
def test_a_launcher_that_is_late_still_shows_the_cause(start, launcher, fault, seconds, words):
    """Only a blocked rank needs the timeout, which would race with the other causes."""
    job = start(launcher, f"{fault} {seconds}", **{"timeout": 2} if "block" in fault else {})
    said = end_of(job)
    assert job.returncode != 0 and words in said, said


@pytest.mark.parametrize("launcher", few(["threads"], ["openmpi", "mpich"]))
def test_a_slow_step_is_no_fault(start, launcher):
    job = start(launcher, f"slow 1 {WITHIN_A_STEP}", timeout=2)
    said = end_of(job)
    assert job.returncode == 0 and "the fault strikes" in said, said


def test_a_slow_pipe_is_no_fault(start, tmp_path):
    job = start("threads", subcommand="score", stdout=subprocess.PIPE, timeout=1, data=much_data(tmp_path))
    for _ in range(20):
        time.sleep(0.1)
        os.read(job.stdout.fileno(), 4096)
    assert "--timeout" not in end_of(job) and job.returncode == 0


@pytest.mark.parametrize("launcher", few(["mpich"], ["openmpi"]))
def test_one_ranks_wrong_flag_is_every_ranks_error(tiny, launcher):
    *before, _, program = LAUNCHERS[launcher]
    words = [program, "verify", "--model", tiny]
    job = subprocess.Popen(
        [*before, "2", *words, ":", "-n", "1", *words, "--wrong"], stderr=subprocess.PIPE, text=True
    )
    assert end_of(job).count("ringspan: rank 2: unknown option") == 3 and job.returncode == 2


def test_a_job_that_is_suspended_as_a_whole_goes_on(start):
    job = start("openmpi", timeout=2, steps=10**6)
    said = ""
    while "step 1/" not in said:
        said += job.stderr.readline() or pytest.fail(said)
    processes = re.findall(r"is process (\d+)", said)
    for number, seconds in [(signal.SIGSTOP, 2.5), (signal.SIGCONT, 0.4), (signal.SIGTERM, 0)]:
        for process in processes[: 1 if number == signal.SIGTERM else None]:
            os.kill(int(process), number)
        time.sleep(seconds)
    said = end_of(job)
    assert "go on with --resume" in said and "--timeout" not in said


def test_output_that_nobody_reads_blocks_rank_0(start, tmp_path):
    job = start("threads", subcommand="score", stdout=subprocess.PIPE, data=much_data(tmp_path), timeout=1)
    assert job.wait(timeout=120) == 1 and "rank 0 has been blocked" in job.stderr.read()


def allocations_to_fail(launcher):
    if launcher == "threads":
        return itertools.count(1, 1 if FULL else 67)
    draw = random.Random(launcher)
    return itertools.accumulate(draw.randrange(1, 40 if FULL else 900) for _ in itertools.count())


@pytest.mark.parametrize(
    ("launcher", "rank", "subcommand"),
    few(
        [("threads", 0, "train"), ("threads", 1, "train"), ("threads", 2, "score"), ("mpich", 1, "train")],
        [("openmpi", 0, "train"), ("openmpi", 1, "train"), ("openmpi", 2, "score")],
    ),
)
def test_a_rank_without_memory_ends_the_job_wherever_that_happens(
    start, tmp_path, launcher, rank, subcommand
):
    for number in allocations_to_fail(launcher):
        flags = {}
        if subcommand == "train":
            flags = {"steps": 2, "save_every": 2, "eval_data": tmp_path / "data.jsonl"}
            flags["trace"] = tmp_path / f"trace{number}"
        job = start(launcher, f"fail {rank} {number}", subcommand, **flags)
        said = end_of(job)
        if "the fault strikes" not in said:
            break
        assert job.returncode in (1, 2) and "out of memory" in said, (number, said)
        # On threads, what rank 0 does before the others start is no rank's work.
        is_named = re.search(rf"rank {rank}(:| has failed alone| ends the job)", said)
        assert is_named or (launcher, rank) == ("threads", 0), (number, said)
    assert job.returncode == 0 and number > 50, said


def test_no_failed_allocation_is_taken_for_an_answer(start, tmp_path):
    """A dry run asks whether a card has splits, whether a text has records, and whether the run fits."""
    (folder := tmp_path / "folder").mkdir()
    (folder / "README.md").write_text("A card.")
    shutil.copy(tmp_path / "data.jsonl", folder / "a.jsonl.txt")
    for number in itertools.count(1):
        job = start("threads", f"fail 0 {number}", "train", "--dry-run", "--init=random", data=folder)
        if "the fault strikes" not in (said := end_of(job)):
            break
        assert job.returncode != 0 and "out of memory" in said, (number, said)
    assert job.returncode == 0 and number > 50, said


def resident_kib(process):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1])


@pytest.mark.parametrize("launcher", ["threads"] + ["openmpi"] * FULL)
def test_memory_is_flat_over_many_steps(start, tmp_path, launcher):
    first, last, most_kib = (450, 2450, 1024) if FULL else (150, 450, 512)
    draw = random.Random(0)
    records = oracle.random_records(*(draw.randrange(1, 40) for _ in range(300)))
    flags = {"data": oracle.write_records(tmp_path / "varied.jsonl", records), "trace": tmp_path / "trace"}
    flags |= {"eval_data": tmp_path / "data.jsonl", "eval_every": 50, "save_every": 100, "keep": 1}
    job = start(launcher, steps=10**6, **flags)
    processes, held = [], {}
    for line in job.stderr:
        processes += re.findall(r"is process (\d+)", line)
        if step := re.match(rf"step ({first}|{last})/", line):
            held[int(step[1])] = [resident_kib(process) for process in processes or [job.pid]]
        if last in held:
            break
    os.kill(int(processes[0]) if processes else job.pid, signal.SIGTERM)
    end_of(job)
    assert all(late < early + most_kib for early, late in zip(held[first], held[last], strict=True)), held
    assert json.loads((tmp_path / "trace").read_text())
