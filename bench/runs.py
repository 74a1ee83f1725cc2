"""Whole training runs, ours and the baseline's, with their losses, times and peak memory."""

import json
import random
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from measure import BUILD, output_of

HERE = Path(__file__).parent
MIB = 1 << 20


@dataclass(frozen=True)
class Run:
    losses: list[float]
    seconds: list[float]
    peaks: list[int]  # bytes, for each process


def write_row(path: Path, lengths: Sequence[int], vocabulary: int) -> Path:
    draw = random.Random(0)
    records = [{"input_ids": [draw.randrange(3, vocabulary) for _ in range(n)]} for n in lengths]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def measured(
    command: Sequence[object], launcher: Sequence[str] = (), cap: int = 0, metrics: Path | None = None
) -> Run:
    with tempfile.NamedTemporaryFile("r") as peaks:
        output = output_of(
            *launcher, sys.executable, "-S", HERE / "peak_memory.py", peaks.name, cap, *command
        )
        steps = [json.loads(line) for line in (metrics.read_text() if metrics else output).splitlines()]
        return Run([s["loss"] for s in steps], [s["seconds"] for s in steps], [int(line) for line in peaks])


def train_command(
    model: object, data: Path, out: str, steps: int, *flags: object, seq_len: int = 1 << 30
) -> list[object]:
    inputs = ["--model", model, "--data", data, "--seq-len", seq_len]
    return [BUILD / "ringspan", "train", *inputs, "--out", out, "--steps", steps, *flags]


def ours(
    model: object, data: Path, steps: int, *flags: object, launcher: Sequence[str] = (), cap: int = 0
) -> Run:
    with tempfile.TemporaryDirectory() as out:
        return measured(
            train_command(model, data, out, steps, *flags), launcher, cap, Path(out, "metrics.jsonl")
        )


def baseline(model: object, data: Path, steps: int, mode: str) -> Run:
    return measured([sys.executable, HERE / "training_baseline.py", model, data, steps, mode])
