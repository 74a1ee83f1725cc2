"""`score`: against transformers in float64, and in exact mode against its own bits."""

import itertools
import json
import math
import re

import oracle
import pytest
import torch
from program import assert_fails, records, run
from safetensors.torch import load_file, save_file

DOCUMENTS = oracle.random_records(0, 37, 1, 0, 290, 2, 0)
ROLLOUTS = oracle.random_rollouts([211, 1, 5], [(0, 129), (1, 1), (0, 1), (2, 7), (0, 100), (2, 0), (1, 217)])


@pytest.fixture
def score(tiny, tmp_path):
    numbers = itertools.count()

    def run_score(data, *flags, model=tiny, mpi=0):
        path = oracle.write_records(tmp_path / f"data{next(numbers)}.jsonl", data)
        return run("score", "--model", model, "--data", path, *flags, mpi=mpi)

    return run_score


def assert_scores(result, wants):
    for line, want in zip(records(result), wants, strict=True):
        assert line == {
            name: pytest.approx(want[name].tolist(), abs=3e-5) for name in ("logprobs", "entropy")
        }


@pytest.mark.parametrize(
    "flags", ["--cp 1", "--cp 3 --exact", "--cp 8 --layout contiguous", "--cp 2 --seq-len 340 --threads 2"]
)
@pytest.mark.sanitized
def test_every_record_in_order(score, tiny, flags):
    data = [
        *DOCUMENTS,
        *ROLLOUTS,
        ROLLOUTS[3] | {"loss_mask": [0] * 7},
        {"input_ids": [4, 5], "labels": [-100] * 2},
    ]
    assert_scores(
        score(data, "--temperature", 0.7, *flags.split()), oracle.scores_of(oracle.load(tiny), data, 0.7)
    )


def test_a_cut_document_has_a_score_for_every_token_but_its_first(score, tiny):
    ids = DOCUMENTS[4]["input_ids"][:201]
    samples = oracle.scores_of(oracle.load(tiny), [{"input_ids": ids[i : i + 101]} for i in (0, 100)])
    want = {name: torch.cat([sample[name] for sample in samples]) for name in ("logprobs", "entropy")}
    assert_scores(score([{"input_ids": ids}] * 2, "--seq-len", 100, "--cp", 3), [want] * 2)


def test_perplexity_in_all_and_by_position_counts_unmasked_targets(score):
    result = score([DOCUMENTS[1], ROLLOUTS[3] | {"loss_mask": [1] + [0] * 6}], "--cp", 2)
    document, rollout = (line["logprobs"] for line in records(result))
    bands = {"1 to 16": document[:16] + rollout[:1], "17 to 32": document[16:32], "33 to 64": document[32:]}
    printed = re.findall(r"(\d+ to \d+) +(\d+) +(\S+)", result.stderr)
    assert [(name, int(count), float(value)) for name, count, value in printed] == [
        (name, len(band), pytest.approx(math.exp(-sum(band) / len(band)), rel=1e-5))
        for name, band in bands.items()
    ]
    total = float(re.search(r"perplexity (\S+) .* over 37 targets", result.stderr)[1])
    assert total == pytest.approx(math.exp(-sum(document + rollout[:1]) / 37), rel=1e-5)


def test_exact_scores_have_the_same_bits_however_they_are_split_and_packed(score):
    data = DOCUMENTS + ROLLOUTS
    want = records(score(data, "--exact"))
    for flags in [
        "--cp 2 --layout zigzag --threads 3",
        "--cp 3 --layout zigzag-documents --seq-len 341",
        "--cp 8 --layout balanced --strategy hybrid",
        "--cp 5 --layout contiguous --strategy alltoall",
        "--cp 3 --key-budget 108100",
    ]:
        assert records(score(data, "--exact", *flags.split())) == want, flags
    assert records(score(data[::-1], "--exact", mpi=3))[::-1] == want
    assert records(score(data[-1:], "--exact", "--cp", 4)) == want[-1:]
    assert records(score(data, "--cp", 3)) != records(score(data))


@pytest.mark.parametrize("objective", ["grpo", "gspo"])
def test_rollouts_scored_at_one_degree_start_with_a_ratio_of_exactly_1_at_another(
    score, train, tiny, objective
):
    data = [record | {"advantage": i - 3} for i, record in enumerate(ROLLOUTS)]
    scored = records(score(data, "--exact", "--cp", 2, "--add", "both", "--temperature", 0.9))
    flags = {"objective": objective, "cp": 3, "temperature": 0.9, "clip_low": 0, "clip_high": 0, "steps": 2}
    first, second = train(
        tiny, scored, "--exact", seq_len=400, global_batch_size=9, recompute="on", **flags
    ).metrics
    assert first["abs_log_ratio"] == first["kl"] == first["clipped_share"] == 0 < second["abs_log_ratio"]
    assert 0 < train(tiny, scored, **flags).metrics[0]["abs_log_ratio"] < 1e-5


@pytest.mark.sanitized
def test_add_keeps_every_other_field(score, tmp_path):
    others = {
        "reward": 0.1,
        "id": 2**70 + 1,
        "meta": {"text": 'é "}\n', "none": None, "list": [1.0, -(2**64)]},
    }
    data = [
        record | others | {"old_logprobs": [0.5] * len(record["response_ids"])} for record in ROLLOUTS[1:6]
    ]
    plain = [line["logprobs"] for line in records(score(data))]
    for field in ("old_logprobs", "ref_logprobs"):
        out = tmp_path / "new" / field
        assert records(score(data, "--add", field, "--out", out)) == []
        lines = out.read_text().splitlines()
        assert [json.loads(line) for line in lines] == [
            r | {field: x} for r, x in zip(data, plain, strict=True)
        ]
        assert lines[0].count(field) == 1


def test_add_replaces_log_probs_that_are_unusable(score):
    (line,) = records(score([ROLLOUTS[1] | {"old_logprobs": [math.nan] * 9}], "--add", "old_logprobs"))
    assert len(line["old_logprobs"]) == 1


def test_bad_input_is_refused_before_anything_is_written(score, tmp_path):
    assert_fails(score([ROLLOUTS[1], DOCUMENTS[1]], "--add", "both"), ".jsonl:2: --add needs rollouts")
    assert_fails(score(ROLLOUTS, "--seq-len", 300), ".jsonl:1: this record has a response and 340 tokens")
    assert_fails(score(ROLLOUTS, "--exact", "--cp", 3, "--key-budget", 9000), "too small for exact mode")
    assert_fails(score(ROLLOUTS, "--max-memory", 1000), "a rank needs")
    assert_fails(score(ROLLOUTS, "--out", tmp_path / "data0.jsonl"), "data0.jsonl")


def test_weights_that_are_not_finite_leave_no_file(score, tmp_path):
    model = oracle.make_model(tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"][0] = math.nan
    save_file(weights, model / "model.safetensors")
    result = score(DOCUMENTS, "--out", tmp_path / "out/scores", "--cp", 2, model=model)
    assert result.returncode == 1 and ".jsonl:2: a log-prob or entropy is not finite" in result.stderr
    assert not list((tmp_path / "out").iterdir())


def test_training_makes_the_rewarded_responses_more_likely(score, train, tiny):
    data = oracle.random_rollouts([9, 14], [(i // 4, 5 + i) for i in range(8)])
    scored = records(
        score([r | {"reward": i % 2, "group": i // 4} for i, r in enumerate(data)], "--add", "both")
    )
    trained = train(tiny, scored, objective="grpo", kl_coef=0.01, steps=5, lr=1e-3, cp=3)
    assert trained.column("clipped_share")[-1] > 0
    after = records(score(data, model=trained.out / "model"))
    assert [sum(a["logprobs"]) > sum(b["old_logprobs"]) for a, b in zip(after, scored, strict=True)] == [
        0,
        1,
    ] * 4
