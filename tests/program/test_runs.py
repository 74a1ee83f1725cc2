"""Around the steps: several sources, fill, evaluation, progress and settings files."""

import gzip
import json
import re

import oracle
import pytest
from program import FULL, assert_fails, few, run, run_limited


@pytest.fixture
def write(tmp_path):
    return lambda name, records: oracle.write_records(tmp_path / name, records)


def test_sources_without_weights_are_one(train, tiny, write):
    first, second = oracle.random_records(9, 12, 5), oracle.random_records(7, 20, seed=1)
    paths, flags = (write("a.jsonl", first), write("b.jsonl", second)), {"seq_len": 20, "steps": 7}
    joined = train(tiny, first + second, **flags).untimed
    assert train(tiny, paths, **flags).untimed == joined
    assert train(tiny, paths[0], "--data", paths[1], **flags).untimed == joined


@pytest.mark.sanitized
def test_weights_are_shares_of_the_tokens(train, tiny, write):
    """A row of 12 tokens tells its source: the short documents have no targets."""
    short = [record | {"labels": [-100] * 3} for record in oracle.random_records(3, 3)]
    paths = (write("long.jsonl", oracle.random_records(*[12] * 50)), write("short.jsonl", short))
    training = train(tiny, paths, data_weights=(1, 3), seq_len=12, global_batch_size=8, steps=5, dp=2)
    assert 12 * sum(training.column("targets")) / 11 / sum(training.column("tokens")) == pytest.approx(
        0.25, abs=0.03
    )
    assert "source 2 has 6 tokens, and gives 75%" in training.result.stderr
    assert_fails(train(tiny, paths, data_weights=1).result, "1 --data-weights for 2 --data")
    assert_fails(train(tiny, paths, data_weights=(1, 0)).result, "--data-weights takes")
    empty = write("empty.jsonl", [{"input_ids": []}])
    assert_fails(train(tiny, (paths[0], empty), data_weights=(1, 1)).result, "empty.jsonl", "no token")


def test_each_source_of_a_blend_is_read_through_before_it_repeats(train, tiny, write):
    lengths = [range(21, 26), range(31, 40)]
    paths = tuple(write(f"{i}.jsonl", oracle.random_records(*some)) for i, some in enumerate(lengths))
    order = train(tiny, paths, data_weights=(1, 1), seq_len=40, steps=50).column("tokens")
    for some in lengths:
        own, n = [length for length in order if length in some], len(some)
        assert sorted(own[:n]) == sorted(own[n : 2 * n]) == list(some) and own[:n] != own[n : 2 * n]


def test_packing_reports_its_fill(train, tiny):
    training = train(
        tiny, oracle.random_records(6, 3, 5, 8), "--no-shuffle", seq_len=10, global_batch_size=2, steps=2
    )
    assert training.column("fill") == [0.7, 0.8]
    assert "3 rows per epoch, 73.3% full" in training.result.stderr


def test_data_larger_than_memory_is_trained_on(tiny, tmp_path):
    millions, record = (
        100 if FULL else 14,
        json.dumps({"input_ids": [7, 8] * 500}, separators=(",", ":")) + "\n",
    )
    (tmp_path / "data.jsonl.gz").write_bytes(gzip.compress(record.encode() * 1000, 1) * millions)
    words = ["--data", tmp_path / "data.jsonl.gz", "--out", tmp_path / "run", "--seq-len", 1000, "--steps", 2]
    result = run_limited("-d 48000", "train", "--model", tiny, *words, "--threads", 1)
    assert result.returncode == 0 and f"{millions}000000 tokens" in result.stderr, result.stderr


EVALUATED = oracle.random_records(5, 17, 1, 33, 8, seed=2)


@pytest.mark.parametrize("mpi", few([0], [4]))
@pytest.mark.sanitized
def test_evaluation_on_other_lengths_must_not_change_the_run(train, tiny, write, mpi):
    records = oracle.random_records(16, 9, 16, 5, 16)
    flags = {"dp": 2, "cp": 2, "seq_len": 16, "global_batch_size": 2, "lr": 1e-2, "mpi": mpi}
    watched = train(
        tiny, records, eval_data=write("eval.jsonl", EVALUATED), eval_every=2, save_every=1, steps=3, **flags
    )
    plain = train(tiny, records, steps=3, **flags)
    assert (watched.column("loss"), watched.weights) == (plain.column("loss"), plain.weights)
    assert [line.get("eval_targets") for line in watched.metrics] == [None, 59, 59]
    for step in (2, 3):
        want = oracle.loss_of(oracle.load(watched.out / f"checkpoints/step-{step:08}"), EVALUATED).item()
        assert watched.metrics[step - 1]["eval_loss"] == pytest.approx(want, rel=1e-5)


def test_evaluation_heeds_labels_and_loses_no_target_at_a_cut(train, tiny, write):
    records = oracle.random_records(*[9] * 50, 25)
    records[0]["labels"] = [-100] * 5 + records[0]["input_ids"][5:]
    ids = records[-1]["input_ids"]
    samples = [*records[:-1], *({"input_ids": ids[start : start + 11]} for start in (0, 10, 20))]
    (line,) = train(
        tiny, records[:1], lr=0, dp=3, eval_data=write("eval.jsonl", records), eval_seq_len=10
    ).metrics
    assert line["eval_targets"] == 50 * 8 - 4 + 24
    assert line["eval_loss"] == pytest.approx(oracle.loss_of(oracle.load(tiny), samples).item(), rel=1e-5)


def test_an_evaluation_that_could_not_work_is_refused_first(train, tiny, write):
    assert_fails(train(tiny, EVALUATED, eval_every=2).result, "needs --eval-data")
    assert_fails(train(tiny, EVALUATED, eval_data=write("a.jsonl", [{"input_ids": [1]}])).result, "no target")
    assert_fails(
        train(tiny, EVALUATED, eval_data=write("b.jsonl", [{"input_ids": [999]}])).result, "b.jsonl:1"
    )


def test_progress_within_a_step(train, tiny, write):
    flags = {"seq_len": 33, "global_batch_size": 2, "eval_data": write("eval.jsonl", EVALUATED), "cp": 2}
    lines = re.findall(
        r"within step 1: +(\d+)%  (.*)", train(tiny, EVALUATED, progress_every=0, **flags).result.stderr
    )
    for evaluating in (False, True):
        shares = [int(share) for share, task in lines if (task == "evaluating") == evaluating]
        assert shares == sorted(set(shares)) and shares[0] == 0 and 70 < shares[-1] < 100
    assert lines[7][1] == "micro-batch 2/2, backward layer 1/2"
    assert "within step" not in train(tiny, EVALUATED, **flags).result.stderr


@pytest.mark.sanitized
def test_a_runs_settings_repeat_it(train, tiny, write, tmp_path):
    paths = (write("a.jsonl", EVALUATED), write("b.jsonl", EVALUATED[:2]))
    flags = {
        "data_weights": (0.1, 0.7),
        "lr": 1 / 300,
        "rope_scaling": "yarn:2",
        "schedule": "cosine",
        "steps": 3,
    }
    first = train(
        tiny, paths, "--no-shuffle", gradients=False, seq_len=20, dp=2, cp=2, global_batch_size=2, **flags
    )
    settings = json.loads((first.out / "settings.json").read_text())
    assert settings | {"lr": 1 / 300, "no-shuffle": True, "beta2": 0.999, "cp": 2} == settings
    again = tmp_path / "again"
    assert run("train", "--config", first.out / "settings.json", "--out", again).returncode == 0
    assert (again / "model/model.safetensors").read_bytes() == first.weights
    assert json.loads((again / "settings.json").read_text()) == settings | {"out": str(again)}


@pytest.fixture
def with_config(tiny, write, tmp_path):
    def run_with(*words, **settings):
        usual = {"model": str(tiny), "data": str(write("a.jsonl", EVALUATED)), "out": str(tmp_path / "run")}
        (tmp_path / "config.json").write_text(json.dumps(usual | {"seq_len": 1e2, "--steps": "2"} | settings))
        return run("train", "--config", tmp_path / "config.json", *words)

    return run_with


def test_a_config_file_as_people_write_it(with_config, tmp_path):
    scaling = {"rope_type": "linear", "factor": 2}
    assert with_config("--lr", 0.25, lr=1, keep=None, exact=False, rope_scaling=scaling).returncode == 0
    settings = json.loads((tmp_path / "run/settings.json").read_text())
    assert (settings["lr"], settings["seq-len"], settings["steps"]) == (0.25, 100, 2)
    assert json.loads(settings["rope-scaling"]) == scaling and "keep" not in settings


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"learning_rate": 1}, "unknown option 'learning_rate'"),
        ({"config": "other.json"}, "unknown option 'config'"),
        ({"seq-len": 5}, "seq-len is given twice"),
        ({"lr": -1}, "--lr takes a number"),
        ({"lr": [1]}, "lr takes a string or a number"),
        ({"data": [[]]}, "data takes a string or a number"),
        ({"out": {}}, "out takes a string or a number"),
        ({"exact": "no"}, "exact takes true or false"),
        ({"seed": True}, "seed takes a string or a number"),
    ],
    ids=str,
)
@pytest.mark.sanitized
def test_a_bad_config_file(with_config, settings, phrase):
    assert_fails(with_config(**settings), "config.json", phrase)
