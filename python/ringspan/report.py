"""Plots the loss and the speed of runs of `ringspan train`, and how far each is from the first."""

import argparse
import json
import math
import re
import reprlib
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ringspan._command import SAVE_AS_UTF8, BadInput, exit_code, new_file, printable, require, say

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

__all__ = ["Run", "describe", "draw", "read_run"]

ENDINGS = (".png", ".svg", ".pdf")
# Neighbours differ in lightness too, since one lies on the other.
COLOURS = ("#8ecae6", "#d55e00", "#111111", "#e6b800", "#0072b2", "#cc79a7", "#007a59", "#999999")


@dataclass
class Run:
    name: str
    degrees: dict[str, int] = field(default_factory=dict)  # by the flag's name
    # These are by step, in order.
    loss: dict[int, float] = field(default_factory=dict)
    speed: dict[int, float] = field(default_factory=dict)  # tokens a second
    eval_loss: dict[int, float] = field(default_factory=dict)

    @property
    def label(self) -> str:
        degrees = ", ".join(f"{name} {degree}" for name, degree in self.degrees.items())
        return f"{self.name} ({degrees})" if degrees else self.name

    def loss_difference(self, other: "Run") -> dict[int, float]:
        """This run's minus the other's, at the steps that both have."""
        return {step: loss - other.loss[step] for step, loss in self.loss.items() if step in other.loss}


def read_run(folder: Path, name: str | None = None) -> Run:
    """Reads the folder that `ringspan train` writes, also while the job runs."""
    path = folder / "metrics.jsonl"
    lines = re.split("\r\n?|\n", _text(path))
    run = Run(str(folder) if name is None else name, _degrees(folder / "settings.json"))
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            metrics = json.loads(line)
        except (ValueError, RecursionError):
            if number == len(lines) and line.startswith("{"):  # the job is still writing it
                break
            metrics = None
        _add_step(run, f"{path}:{number}", metrics)
    if not run.loss:
        raise BadInput(f"{path}: has no step yet; wait for the first, or leave this run out")
    return run


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}; give the --out folder of `ringspan train`") from None
    if b"\0" in data:
        raise BadInput(f"{path}: has zero bytes, so it is not UTF-8 text; {SAVE_AS_UTF8}")
    return data.decode("utf-8-sig", errors="replace")


def _degrees(path: Path) -> dict[str, int]:
    if not path.exists():
        return {}
    text = _text(path)
    try:
        settings = json.loads(text)
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}:{error.lineno}: not JSON ({error.msg}); correct or remove the file") from None
    if not isinstance(settings, dict):
        raise BadInput(f"{path}: not a JSON object of flags; correct or remove the file")
    return {name: settings[name] for name in ("dp", "cp") if settings.get(name) is not None}


def _add_step(run: Run, where: str, metrics: Any) -> None:
    if not isinstance(metrics, dict):
        raise BadInput(f"{where}: not a JSON object of one step's metrics; correct or remove the line")

    def number(name: str) -> float:
        value = metrics.get(name)
        if type(value) is float or (type(value) is int and abs(value) < 1 << 64):
            return float(value)
        found = reprlib.repr(value) if name in metrics else "missing"
        raise BadInput(f"{where}: `{name}` must be a number, but is {found}; correct or remove the line")

    if not number("step").is_integer():
        raise BadInput(f"{where}: `step` must be whole, but is {number('step')}; correct or remove the line")
    step = int(number("step"))
    if run.loss and step <= (previous := next(reversed(run.loss))):
        raise BadInput(f"{where}: step {step} follows step {previous}; keep each run in a folder of its own")
    if metrics.get("skipped"):
        return
    run.loss[step] = number("loss")
    tokens, seconds = number("tokens"), number("seconds")
    if seconds > 0 and math.isfinite(tokens / seconds):
        run.speed[step] = tokens / seconds
    if metrics.get("eval_loss") is not None:
        run.eval_loss[step] = number("eval_loss")


def draw(figure: "Figure | SubFigure", runs: Sequence[Run]) -> None:
    """Fills the figure with a legend and panels: loss, speed, and for several runs the loss minus the
    first's.

    Make the figure with layout="constrained", which leaves room for the legend.
    """
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator

    heights = [3, 2, 2] if len(runs) > 1 else [3, 2]
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    loss, speed = panels[:2]
    handles, labels = [], [printable(run.label) for run in runs]
    for index, run in enumerate(runs):
        # Each run is thinner than those under it, so curves that coincide show as stripes.
        above = (len(runs) - 1 - index) / max(len(runs) - 1, 1)
        width = 1.2 + above * min(2.2 * (len(runs) - 1), 7)
        colour = COLOURS[index % len(COLOURS)] if len(runs) > 1 else COLOURS[4]
        style: dict[str, Any] = {
            "color": colour,
            "linewidth": width,
            "linestyle": "-" if index < len(COLOURS) else ":",
        }
        handles.append(Line2D([], [], **style))
        curves = [(loss, run.loss), (speed, run.speed)]
        if len(runs) > 1:
            curves.append((panels[2], run.loss_difference(runs[0])))
        for panel, values in curves:
            marker = "s" if len(values) == 1 else ""  # one step makes no line
            panel.plot(
                list(values), list(values.values()), marker=marker, markersize=3 + 1.5 * width, **style
            )
        if run.eval_loss:
            points = list(run.eval_loss), list(run.eval_loss.values())
            loss.plot(
                *points, "o", color=colour, markersize=4.5 + 1.8 * width, markeredgecolor="white", zorder=3
            )
    if any(run.eval_loss for run in runs):
        handles.append(Line2D([], [], marker="o", linestyle="", color="grey"))
        labels.append("evaluation loss")
    columns = 2 if max(map(len, labels)) <= 32 else 1
    legend = loss.legend(
        handles, ["run"] * len(labels), loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, frameon=False
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        # A label is set only now, since `legend` would leave out one that starts with an underscore.
        text.set(text=label, parse_math=False, usetex=False)
    for panel, name in zip(panels, ("loss", "tokens/s", "loss minus the first run's"), strict=False):
        panel.set_ylabel(name)
        panel.grid(alpha=0.3)
    loss.ticklabel_format(axis="y", useOffset=False)
    speed.set_ylim(0, 1.1 * max((value for run in runs for value in run.speed.values()), default=0) or 1)
    panels[-1].set_xlabel("step")
    panels[-1].xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    figure.align_ylabels(panels)


def describe(run: Run, first: Run) -> str:
    parts = [f"{len(run.loss)} step(s)", f"last loss {next(reversed(run.loss.values())):.6g}"]
    if run.speed:
        parts.append(f"median {statistics.median(run.speed.values()):.1f} tokens/s")
    if run is not first:
        sizes = {step: abs(difference) for step, difference in run.loss_difference(first).items()}
        if sizes:
            step = max(sizes, key=lambda step: math.inf if math.isnan(sizes[step]) else sizes[step])
            parts.append(f"largest loss difference {sizes[step]:.3g} at step {step}")
        else:
            parts.append("no step in common with the first run")
    return printable(f"{run.label}: {', '.join(parts)}")


def report(folders: Sequence[Path], out: Path) -> None:
    require("report", "matplotlib")
    from matplotlib.figure import Figure

    runs = [read_run(folder) for folder in folders]
    with new_file(out) as file:
        figure = Figure(figsize=(8, (7.5 if len(runs) > 1 else 5.5) + 0.2 * len(runs)), layout="constrained")
        draw(figure, runs)
        figure.savefig(file, format=out.suffix[1:].lower(), dpi=150, bbox_inches="tight")
    for run in runs:
        print(describe(run, runs[0]))
    say("report", f"wrote {out}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m ringspan.report", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a run's --out folder")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("report.png"),
        metavar="FILE",
        help="a new .png, .svg or .pdf file; default: report.png",
    )
    options = parser.parse_intermixed_args(arguments)
    if options.out.suffix.lower() not in ENDINGS:
        parser.error("--out must end in .png, .svg or .pdf")
    return exit_code("report", lambda: report(options.folders, options.out))


if __name__ == "__main__":
    sys.exit(main())
