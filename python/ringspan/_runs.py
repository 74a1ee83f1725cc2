"""Reads the folder that `ringspan train` writes, also while the job runs."""

import json
import math
import re
import reprlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ringspan._command import BadInput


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
    return data.decode(json.detect_encoding(data), errors="replace")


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
