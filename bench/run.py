"""Runs the benchmarks, and writes their tables into the performance page."""

import argparse
import os
import re
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import cluster
import dry_run
import gemm
import host
import memory
import model_memory
import objectives
import package
import planning
import reading
import recurrent
import scaling
import torch
import training
import trl_trainers
from measure import CORES, REPOSITORY, Row, alternate, instruction_set, peak

import attention

PAGE = REPOSITORY / "docs/performance.md"
PARTS: dict[str, Callable[[int], Iterator[Row]]] = {
    "attention": attention.run,
    "package": package.run,
    "host": host.run,
    "scaling": scaling.run,
    "gemm": gemm.run,
    "training": training.run,
    "objectives": objectives.run,
    "memory": memory.run,
    "transformers": model_memory.run,
    "dry-run": dry_run.run,
    "trl": trl_trainers.run,
    "recurrent": recurrent.run,
    "planning": planning.run,
    "cluster": cluster.run,
    "reading": reading.run,
}


def machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    flops = 1 / alternate({"peak": peak(CORES)}, 3)["peak"]
    software = f"PyTorch {version('torch')}, transformers {version('transformers')}, {gemm.openblas()}"
    cores = f"{CORES} cores of {names[0] if names else 'a processor'} ({instruction_set()})"
    return f"{cores}, FMA peak {flops:.0f} GFLOP/s; {software}."


def as_line(row: Row) -> str:
    return f"| {row.work} | {row.ours} | {row.baseline} | **{row.value:.3g}** {row.measure} |"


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
        lines = [machine(), "", "| Work | ringspan | Beside | Result |", "|---|---|---|---|"]
        print(*lines, sep="\n", flush=True)
        for row in PARTS[part](arguments.rounds):
            lines.append(as_line(row))
            print(lines[-1], flush=True)
        if arguments.no_write:
            continue
        # A part may have a table for each instruction set.
        page, own = PAGE.read_text(), f"{part} {instruction_set()}"
        mark = own if f"<!-- {own} -->" in page else part
        before, _, after = re.split(rf"<!-- /?{mark} -->", page)
        PAGE.write_text("\n".join([f"{before}<!-- {mark} -->", *lines, f"<!-- /{mark} -->{after}"]))


if __name__ == "__main__":
    main()
