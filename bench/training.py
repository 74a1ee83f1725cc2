"""A training step of SmolLM2-135M beside transformers, and its waiting over TCP."""

import json
import math
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import runs
from measure import Row, mpirun

MODEL, VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
TCP = ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo"]


def compare(
    data: Path, tokens: int, flags: list[str], modes: list[str], rounds: int, steps: int
) -> Iterator[Row]:
    """Each run's first step is left out: the baseline allocates its optimizer then, and compiles."""
    results: dict[str, list[runs.Run]] = {name: [] for name in ["ours", *modes]}
    for number in range(rounds):
        results["ours"].append(runs.ours(MODEL, data, steps, "--cp", 2, *flags))
        for mode in modes:
            if mode == "compiled" and number > 0:  # each run would compile again
                continue
            results[mode].append(runs.baseline(MODEL, data, steps, mode))
            for got, want in zip(results["ours"][-1].losses, results[mode][-1].losses, strict=True):
                assert math.isclose(got, want, rel_tol=1e-3), (got, want)
    speed = {
        name: tokens / statistics.median(s for run in each for s in run.seconds[1:])
        for name, each in results.items()
    }
    memory = {name: max(run.peaks[0] for run in each) / 2**30 for name, each in results.items()}
    work = f"Step at {tokens} tokens, `{' '.join(['--cp 2', *flags])}`"
    for mode in modes:
        baseline = f"transformers, {mode}"
        yield Row(
            work,
            f"{speed['ours']:.0f} tokens/s",
            f"{baseline}: {speed[mode]:.0f}",
            "times the baseline",
            speed["ours"] / speed[mode],
        )
        yield Row(
            work,
            f"{memory['ours']:.1f} GiB",
            f"{baseline}: {memory[mode]:.1f}",
            "of the baseline's memory",
            memory["ours"] / memory[mode],
        )


def waiting(data: Path, trace: Path) -> Row:
    run = runs.ours(MODEL, data, 1, "--threads", 1, "--trace", trace, launcher=mpirun(2, *TCP))
    waited = sum(event["dur"] for event in json.loads(trace.read_text()) if event["name"] == "waiting") / 1e6
    share = 100 * waited / 2 / run.seconds[0]
    return Row(
        "Step at 8192 tokens, 2 ranks over MPI on TCP",
        f"{8192 / run.seconds[0]:.0f} tokens/s",
        "",
        "% of the step waiting",
        share,
    )


def run(rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        short, long = (runs.write_row(Path(folder, f"{n}.jsonl"), [n], VOCABULARY) for n in (2048, 8192))
        yield from compare(short, 2048, [], ["plain", "compiled"], max(rounds // 2, 1), 3)
        yield from compare(long, 8192, ["--recompute", "on"], ["checkpointing"], max(rounds // 4, 1), 2)
        yield waiting(long, Path(folder, "trace.json"))
