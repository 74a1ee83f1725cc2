"""What all benchmarks share: running ringspan's side, alternating it with a baseline, and a row of
results."""

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("RINGSPAN_BUILD", REPOSITORY / "build")).resolve()
CORES = 2

# Runs once untimed, and returns the seconds of each of a few more runs.
Contender = Callable[[], list[float]]


@dataclass(frozen=True)
class Row:
    """A row of a table: `value` is the result, and `measure` its unit."""

    work: str
    ours: str
    baseline: str
    measure: str
    value: float


def mpirun(ranks: int, *flags: str) -> list[str]:
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *flags, "-n", str(ranks)]


def torchrun(ranks: int) -> list[str]:
    """Each has one thread, and they meet on the loopback interface."""
    launcher = [sys.executable, str(REPOSITORY / "tests/support/launcher.py"), "--nproc-per-node", str(ranks)]
    return ["env", "GLOO_SOCKET_IFNAME=lo", f"LOCAL_WORLD_SIZE={ranks}", *launcher]


def _finished(command: Sequence[object]) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"{command} failed:\n{result.stderr}")
    return result


def output_of(*command: object) -> str:
    return _finished(command).stdout


def stderr_of(*command: object) -> str:
    return _finished(command).stderr


def native(*arguments: object, launcher: Sequence[str] = ()) -> Contender:
    build = BUILD / "mpich" if "mpiexec.mpich" in launcher else BUILD
    return lambda: [float(line) for line in output_of(*launcher, build / "bench_native", *arguments).split()]


def in_process(work: Callable[[], object], repeats: int) -> Contender:
    def contender() -> list[float]:
        marks = []
        for _ in range(repeats + 1):
            work()
            marks.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(marks)]

    return contender


def samples(contenders: Mapping[str, Contender], rounds: int) -> dict[str, list[float]]:
    """The seconds of each. They take turns, so that a noisy minute hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(0.08)  # until the last contender's idle threads have stopped spinning
            seconds[name] += contender()
    return seconds


def medians(seconds: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in seconds.items()}


def alternate(contenders: Mapping[str, Contender], rounds: int) -> dict[str, float]:
    return medians(samples(contenders, rounds))


def peak(threads: int) -> Contender:
    """Its seconds are those of 1e9 flops."""
    command = [BUILD / "bench_native", "peak", "--threads", threads]
    return lambda: [float(line) for line in output_of(*command).split()[1:]]


def instruction_set() -> str:
    return output_of(BUILD / "bench_native", "peak", "--repeats", 0).strip()
