"""Runs the benchmarks, and writes their tables and plots into the performance page."""

import argparse
import os
import re
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import gemm
import matplotlib
import matplotlib.pyplot as plt
import memory
import model_memory
import objectives
import package
import planning
import reading
import scaling
import torch
import training
from measure import CORES, REPOSITORY, Row, alternate, instruction_set, peak

import attention

PAGE = REPOSITORY / "docs/performance.md"
PARTS: dict[str, Callable[[int], Iterator[Row]]] = {
    "attention": attention.run,
    "package": package.run,
    "scaling": scaling.run,
    "products": gemm.run,
    "training": training.run,
    "objectives": objectives.run,
    "memory": memory.run,
    "transformers": model_memory.run,
    "planning": planning.run,
    "reading": reading.run,
}


def machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    flops = 1 / alternate({"peak": peak(CORES)}, 3)["peak"]
    software = f"PyTorch {version('torch')}, transformers {version('transformers')}, {gemm.openblas()}"
    cores = f"{CORES} cores of {names[0] if names else 'a processor'} ({instruction_set()})"
    return f"{cores}, FMA peak {flops:.0f} GFLOP/s; {software}."


def as_line(row: Row) -> str:
    target = (
        ""
        if row.target is None
        else f"{'≤' if row.at_most else '≥'} {row.target:g}{' **missed**' * row.missed}"
    )
    return f"| {row.work} | {row.ours} | {row.baseline} | **{row.value:.3g}** {row.measure} | {target} |"


def plot(rows: list[Row], path: Path) -> None:
    """A bar for each speed over a baseline's, with a mark at its target."""
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ringspan", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 0.8 + 0.36 * len(rows)), layout="constrained")
    labels = [f"{row.work.replace('`', '')}\n{row.baseline.split(':')[0]}" for row in rows]
    axes.bar_label(
        axes.barh(range(len(rows)), [row.value for row in rows], color="#4080c9"), fmt="%.2f", padding=6
    )
    axes.scatter(
        [row.target or 0 for row in rows], range(len(rows)), marker="|", s=300, color="black", label="target"
    )
    axes.set_yticks(range(len(rows)), labels)
    axes.set(xlabel="ringspan's speed over the baseline's", ylim=(len(rows) - 0.5, -0.5))
    axes.margins(x=0.2)
    axes.legend(loc="upper right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5, help="how often each contender is timed")
    parser.add_argument("--no-write", action="store_true", help="only print")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    # Child processes inherit this, so every contender runs on the same cores.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])

    torch.set_num_threads(CORES)

    for part in arguments.parts or PARTS:
        lines, rows = (
            [machine(), "", "| Work | ringspan | Beside | Result | Target |", "|---|---|---|---|---|"],
            [],
        )
        print(*lines, sep="\n", flush=True)
        for row in PARTS[part](arguments.rounds):
            rows.append(row)
            lines.append(as_line(row))
            print(lines[-1], flush=True)
        if arguments.no_write:
            continue
        if speeds := [row for row in rows if row.measure.startswith("times the baseline") and row.target]:
            plot(speeds, PAGE.parent / f"images/{part}.svg")
            lines += ["", f"![The speeds of the table above as bars](images/{part}.svg)"]
        before, _, after = re.split(rf"<!-- /?{part} -->", PAGE.read_text())
        PAGE.write_text("\n".join([f"{before}<!-- {part} -->", *lines, f"<!-- /{part} -->{after}"]))


if __name__ == "__main__":
    main()
