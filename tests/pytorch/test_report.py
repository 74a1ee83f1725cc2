"""`python -m ringspan.report`: its lines, its curves, and the pixels of curves that coincide."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from ringspan import report


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def line(step, loss, **others):
    return json.dumps({"step": step, "loss": loss, "tokens": 100 * step, "seconds": 2.0} | others) + "\n"


def write(name, losses, tail="", **settings):
    Path(name).mkdir()
    Path(name, "metrics.jsonl").write_text("".join(line(*each) for each in enumerate(losses, 1)) + tail)
    if settings:
        Path(name, "settings.json").write_text(json.dumps(settings))
    return Path(name)


def test_each_run_gets_a_line_and_names_show_as_they_are(capsys):
    write("_one", [4, 3, 2], tail='{"step": 4, "lo')
    write(r"$\bad$", [4, 2.5, 2.25, 1], cp=2, dp=3)
    assert report.main(["_one", r"$\bad$", "--out", "both.svg"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "_one: 3 step(s), last loss 2, median 100.0 tokens/s",
        r"$\bad$ (dp 3, cp 2): 4 step(s), last loss 1, median 125.0 tokens/s, "
        "largest loss difference 0.5 at step 2",
    ]
    picture = Path("both.svg").read_text()
    assert "<!-- _one -->" in picture and r"<!-- $\bad$ (dp 3, cp 2) -->" in picture


@pytest.mark.parametrize(("flags", "magic"), [([], b"\x89PNG"), (["--out", "report.PDF"], b"%PDF")])
def test_the_ending_picks_the_format_and_nothing_is_overwritten(flags, magic):
    write("run", [4])
    assert report.main(["run", *flags]) == 0
    (path,) = Path().glob("*report*")
    picture = path.read_bytes()
    assert picture.startswith(magic)
    assert report.main(["run", *flags]) == 2 and path.read_bytes() == picture


def test_two_groups_share_a_picture():
    first = report.read_run(write("a", [4, 3], tail=line(3, 2, eval_loss=2.5, eval_targets=9)))
    second = report.read_run(write("b", [4, 3.5]))
    left, right = Figure(layout="constrained").subfigures(1, 2)
    report.draw(left, [first, second])
    report.draw(right, [second])
    loss, speed, difference = ([each.get_xydata().tolist() for each in panel.lines] for panel in left.axes)
    assert loss == [[[1, 4], [2, 3], [3, 2]], [[3, 2.5]], [[1, 4], [2, 3.5]]]
    assert speed[1] == [[1, 50], [2, 100]] and difference[1] == [[1, 0], [2, 0.5]]
    assert len(right.axes) == 2


def test_curves_that_coincide_all_stay_visible():
    figure = Figure(dpi=150)
    canvas = FigureCanvasAgg(figure)
    report.draw(figure, [report.read_run(write(name, [4, 3, 2.5])) for name in "abcd"])
    canvas.draw()
    left, bottom, right, top = map(int, figure.axes[0].bbox.extents)
    pixels = numpy.asarray(canvas.buffer_rgba())[::-1][bottom + 3 : top - 3, left + 3 : right - 3, :3] / 255
    for curve in figure.axes[0].lines:
        matches = abs(pixels - to_rgb(curve.get_color())).max(axis=2) < 0.05
        assert matches.any(axis=0).mean() > 0.8


def test_a_loss_that_is_no_number_is_the_largest_difference():
    first, second = (report.read_run(write(*run)) for run in (("a", [1, 1, 1]), ("b", [9, math.nan, 1])))
    assert report.describe(second, first).endswith("difference nan at step 2")
    assert "no step in common" in report.describe(report.read_run(write("c", [], tail=line(7, 1))), first)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r"), ("utf-8", "\r\n")])
def test_metrics_that_an_editor_saved_read_the_same(encoding, newline):
    expected = report.read_run(write("run", [4, 3]))
    path = Path("run/metrics.jsonl")
    path.write_text(path.read_text().replace("\n", "\n\n"), encoding, newline=newline)
    assert report.read_run(Path("run")) == expected


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("metrics.jsonl", '{"step": 1, "lo\n' + line(2, 1), "metrics.jsonl:1: not a JSON object"),
        ("metrics.jsonl", line(1, 1) + line(1, 1), "metrics.jsonl:2: step 1 follows step 1"),
        ("metrics.jsonl", line(1, "low"), "metrics.jsonl:1: `loss` must be a number, but is 'low'"),
        ("metrics.jsonl", line(1, 1).encode("utf-16-le").decode(), "not UTF-8 text; save the file as UTF-8"),
        ("metrics.jsonl", "", "metrics.jsonl: has no step yet"),
        ("metrics.jsonl", None, "metrics.jsonl: No such file"),
        ("settings.json", "{\n,", "settings.json:2: not JSON"),
    ],
)
def test_bad_input_is_refused_with_its_line(capsys, name, text, cause):
    path = write("run", [4]) / name
    path.unlink() if text is None else path.write_text(text)
    assert report.main(["run"]) == 2
    assert cause in capsys.readouterr().err and os.listdir() == ["run"]


def test_the_commands_start_without_a_build_or_any_dependency_and_name_their_extra():
    env = {"PYTHONPATH": str(Path(report.__file__).parents[1])}
    for command, *arguments in (["report", "."], ["prepare", "--model", "m", "--data", __file__]):
        start = [sys.executable, "-S", "-m", f"ringspan.{command}", *arguments]  # -S: no site-packages
        result = subprocess.run(start, env=env, capture_output=True, text=True)
        assert result.returncode == 1 and result.stderr.count("\n") == 1
        assert f"pip install '.[{command}]'" in result.stderr
