"""Reading users' files at a usual size and at ten times that, for time and for peak memory."""

import gzip
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from measure import BUILD, Row, output_of
from runs import HERE, MIB, train_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def verses() -> list[str]:
    return output_of("bible", "-l0", "gen1:1-rev22:21").splitlines()


def ids(count: int) -> list[int]:
    return random.Random(0).choices(range(49152), k=count)


def book(path: Path, times: int) -> None:
    path.write_text("\n".join(verses()) * times)


def texts(path: Path, times: int) -> None:
    path.write_bytes(
        gzip.compress("".join(json.dumps({"text": v}) + "\n" for v in verses()).encode()) * times
    )


def array(path: Path, times: int) -> None:
    path.write_text(json.dumps([{"input_ids": ids(20)}] * 100_000 * times))


def long_record(path: Path, times: int) -> None:
    path.write_text(json.dumps({"input_ids": ids(1_000_000 * times)}))


def rollouts(path: Path, times: int) -> None:
    response = ids(20)
    with path.open("w") as file:
        for i in range(50_000 * times):
            record = {"prompt_ids": [i // 8 % 999, i // 8 // 999], "response_ids": response}
            print(json.dumps(record | {"reward": i % 3, "group": i // 8}), file=file)


def megatron(path: Path, times: int) -> None:
    array(path.with_suffix(".json"), times)
    words = ["--data", path.with_suffix(".json"), "--format", "megatron", "--out", path]
    output_of(BUILD / "ringspan", "tokenize", "--model", MODEL, *words)


def files(path: Path, times: int) -> None:
    path.mkdir()
    for i in range(5000 * times):
        (path / f"{i}.txt").write_text(f"This is document {i}.")


KINDS: dict[str, tuple[str, Callable[[Path, int], None]]] = {
    "A text of 4 MB": (".txt", book),
    "35,000 texts in gzipped JSON Lines": (".jsonl.gz", texts),
    "100,000 records of ids in one array": (".json", array),
    "One record of a million ids": (".jsonl", long_record),
    "50,000 rollouts in groups of 8": (".jsonl", rollouts),
    "100,000 documents in Megatron's format": (".bin", megatron),
    "5000 files": ("", files),
}


def cost(data: Path) -> tuple[float, float]:
    """Seconds, and MiB at the peak."""
    with tempfile.NamedTemporaryFile("r") as peak:
        command = train_command(MODEL, data, f"{data}.out", 1, "--dry-run", "--objective=lm", seq_len=2048)
        start = time.perf_counter()
        output_of(sys.executable, "-S", HERE / "peak_memory.py", peak.name, 0, *command)
        return time.perf_counter() - start, int(peak.read()) / MIB


def run(rounds: int) -> Iterator[Row]:
    for name, (ending, write) in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{times}{ending}") for times in (1, 10)]
            for path, times in zip(paths, (1, 10), strict=True):
                write(path, times)
            turns = [[cost(path) for path in paths] for _ in range(rounds)]
        usual, tenfold = ([statistics.median(turn[i][j] for turn in turns) for j in (0, 1)] for i in (0, 1))
        said = [f"{seconds:.2f} s, {mebibytes:.0f} MiB" for seconds, mebibytes in (tenfold, usual)]
        yield Row(name, f"Ten times as much: {said[0]}", said[1], "times the time", tenfold[0] / usual[0])
