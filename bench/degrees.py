"""Trains GPT-NeoX from random weights on a real book at several degrees, and draws the curves."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from measure import BUILD, REPOSITORY

from ringspan import report

# Only their config.json and tokenizer are fetched.
EXPERIMENTS = [
    ("EleutherAI/pythia-410m", (1, 2), {"--seq-len": 1024, "--steps": 20, "--warmup-steps": 5, "--lr": 3e-4}),
    (
        "EleutherAI/pythia-14m",
        (1, 2, 4),
        {"--seq-len": 512, "--steps": 500, "--warmup-steps": 50, "--lr": 1e-3},
    ),
]


def train(model: str, degree: int, flags: dict[str, float], book: Path, out: Path) -> report.Run:
    words = [str(word) for pair in flags.items() for word in pair]
    inputs = [
        "--model",
        model,
        "--init",
        "random",
        "--data",
        str(book),
        "--out",
        str(out),
        "--cp",
        str(degree),
    ]
    subprocess.run(
        [BUILD / "ringspan", "train", *inputs, *words, "--schedule", "cosine", "--beta2", "0.95"], check=True
    )
    return report.read_run(out, f"{model.rpartition('-')[2].upper()} shape")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=REPOSITORY / "docs/images/degrees.png")
    picture = parser.parse_args().out
    matplotlib.rcParams["font.size"] = 9
    figure = Figure(figsize=(11, 6), layout="constrained")
    with tempfile.TemporaryDirectory() as folder:
        book = Path(folder, "book.txt")
        book.write_bytes(subprocess.check_output(["bible", "-l0", "gen1:1-rev22:21"]))
        for half, (model, degrees, flags) in zip(
            figure.subfigures(1, 2, squeeze=False)[0], EXPERIMENTS, strict=True
        ):
            runs = [train(model, n, flags, book, Path(folder, f"{model}-{n}")) for n in degrees]
            report.draw(half, runs)
            print(*(report.describe(run, runs[0]) for run in runs), sep="\n", flush=True)
    figure.savefig(picture, dpi=90, metadata={"Software": None})


if __name__ == "__main__":
    main()
