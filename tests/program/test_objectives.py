"""`train` on rollouts, against transformers in float64 on one whole response at a time."""

import functools
import math
import random

import formulas
import oracle
import pytest
from program import FULL, assert_fails, sweep

TEMPERATURE = 0.8
CLIPS = {"clip_low": 0.1, "clip_high": 0.3, "dual_clip": 1.4}
LOGGED = {"policy": "policy_loss", "clipped": "clipped_share", "total": "loss"}


@pytest.fixture(scope="module")
def rollouts(tiny):
    """A long prompt that leaves ranks without terms, responses of one token and of none, one fully masked."""
    draw = random.Random(0)
    records = oracle.random_rollouts(
        [61, 1, 5], [(0, 29), (1, 1), (0, 1), (2, 7), (0, 13), (2, 0), (1, 17), (2, 4)]
    )
    scored = oracle.scores_of(oracle.load(tiny), records, TEMPERATURE)
    for i, record in enumerate(records):
        mask = [int(i != 3 and (j == 0 or draw.random() < 0.8)) for j in range(len(record["response_ids"]))]
        record |= {
            "loss_mask": mask,
            "reward": [3, 1, 2, 0, -1, 2, 0, 1][i],
            "group": len(record["prompt_ids"]),
        }
        for name in ("old_logprobs", "ref_logprobs"):
            shift = [-0.5, 0.02, -0.1, 0, -0.6, 0, 0.05, 0.3][i]
            near = [x + shift + draw.gauss(0, 0.2) for x in scored[i]["logprobs"].tolist()]
            record[name] = [x if kept else math.nan for x, kept in zip(near, mask, strict=True)]
    return records


@pytest.fixture(scope="module")
def reference(tiny):
    model = oracle.load(tiny)

    def solve(records, **settings):
        if all("reward" in record for record in records):
            found = formulas.advantages_of(
                *([record[name] for record in records] for name in ("reward", "group"))
            )
            records = [{"advantage": a} | record for record, a in zip(records, found, strict=True)]
        model.zero_grad()
        metrics = formulas.metrics_of(oracle.scores_of(model, records, TEMPERATURE), **settings)
        metrics["total"].backward()
        values = {LOGGED.get(name, name): value.item() for name, value in metrics.items()}
        return values, {name: parameter.grad for name, parameter in model.named_parameters()}

    return solve


@pytest.fixture
def check(train, tiny, reference):
    def run_check(records, settings, *switches, **flags):
        metrics, gradients = reference(records, **settings)
        flags |= {name.replace("reduction", "loss_reduction"): value for name, value in settings.items()}
        run = train(tiny, records, *switches, temperature=TEMPERATURE, **flags)
        run.assert_matches(metrics["loss"], gradients)
        if not all("ref_logprobs" in record for record in records):
            assert run.metrics[0]["kl"] is None
            del metrics["kl"]
        assert {name: run.metrics[0][name] for name in metrics} == pytest.approx(metrics, rel=2e-5, abs=1e-7)
        return run.metrics[0]

    return run_check


def settings_of(objective, reduction="token", kl_estimator="k3"):
    chosen = {"objective": objective, "reduction": reduction, "kl_estimator": kl_estimator}
    return chosen | {"kl_coef": 0.3, "entropy_coef": 0.05} | (CLIPS if objective != "lm" else {})


@sweep(objective=["lm", "grpo", "gspo"], reduction=["token", "sample"], degree=[1, 2, 3, 8])
def test_loss_metrics_and_every_gradient(check, rollouts, objective, reduction, degree):
    settings = settings_of(objective, reduction, ["k3", "k1", "k2"][degree % 3])
    line = check(rollouts, settings, cp=degree, layout="zigzag" if degree == 3 else "contiguous")
    assert objective == "lm" or 0.1 < line["clipped_share"] < 0.9
    assert (line["tokens"], line["targets"]) == (61 + 1 + 5 + 72, sum(sum(r["loss_mask"]) for r in rollouts))


@pytest.mark.parametrize(
    ("switches", "flags", "tokens"),
    [
        (["--no-share-prompts"], {}, 272),
        (["--exact"], {"strategy": "alltoall"}, 272),
        (["--no-shuffle"], {"mpi": 3, "layout": "zigzag-documents"}, 139),
        (
            ["--no-shuffle"],
            {"seq_len": 91, "global_batch_size": 9, "threads": 2},
            90 + 89 + 27,
        ),
        ([], {"recompute": "on", "layout": "balanced", "strategy": "hybrid"}, 139),
    ],
    ids=["copies", "exact", "mpi", "rows", "recomputing"],
)
@pytest.mark.sanitized
def test_ways_that_must_not_change_the_result(check, rollouts, switches, flags, tokens):
    assert check(rollouts, settings_of("gspo", "sample"), *switches, cp=3, **flags)["tokens"] == tokens


@pytest.mark.parametrize("objective", ["grpo", "gspo"])
def test_records_may_differ_in_their_optional_fields(check, rollouts, objective):
    records = [dict(record) for record in rollouts]
    del records[0]["old_logprobs"], records[1]["ref_logprobs"], records[2]["loss_mask"]
    records[4]["advantage"], records[6]["group"], records[7]["group"] = 0.75, 1.0, "5"
    records[0]["text"] = "ids are never made from this"
    check(records, {"objective": objective}, cp=3)


def test_plain_documents_under_the_sample_reduction(train, tiny, reference):
    records = oracle.random_records(37, 1, 2, 90)
    metrics, gradients = reference(records, reduction="sample")
    run = train(tiny, records, cp=3, loss_reduction="sample", temperature=TEMPERATURE)
    run.assert_matches(metrics["loss"], gradients)


def test_more_responses_than_a_shard_has_tokens(check):
    records = [
        r | {"advantage": i % 3 - 1}
        for i, r in enumerate(oracle.random_rollouts([2], [(0, 1)] * (150 if FULL else 80)))
    ]
    check(records, {"objective": "grpo", "entropy_coef": 0.1}, cp=8, layout="contiguous")


def test_a_prompts_responses_are_shuffled_together(train, tiny):
    records = oracle.random_rollouts([20] * 6, [(i % 6, 3) for i in range(18)])
    assert train(tiny, records, seq_len=29, steps=12).column("tokens") == [29] * 12


def test_overlong_rollouts(train, tiny, reference):
    records = [
        r | {"advantage": 1} for r in oracle.random_rollouts([4, 12], [(0, 9), (1, 2), (0, 3), (1, 1)])
    ]
    run = functools.partial(train, tiny, records, seq_len=10, objective="grpo", global_batch_size=9, cp=2)
    assert_fails(run().result, ".jsonl:1: this record has a response and 13 tokens")
    assert run(overlong="drop").column("targets") == [3]
    cut = [
        record | {"response_ids": record["response_ids"][:n]}
        for record, n in zip(records, [6, 0, 3, 0], strict=True)
    ]
    metrics, gradients = reference(cut, objective="grpo")
    run(overlong="truncate", temperature=TEMPERATURE).assert_matches(metrics["loss"], gradients)


GOOD = {"prompt_ids": [1, 2], "response_ids": [3, 4], "advantage": 1, "ref_logprobs": [-1, -1]}


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"old_logprobs": [-1]}, "old_logprobs has 1 values for 2 response_ids"),
        ({"loss_mask": [0, 0, 1, 1]}, "loss_mask has 4 values for 2 response_ids"),
        ({"loss_mask": [1, 0.5]}, "loss_mask[1] is 0.5"),
        ({"old_logprobs": [-1, math.nan]}, "old_logprobs[1] is NaN; on an unmasked token"),
        ({"ref_logprobs": [-math.inf, -1]}, "ref_logprobs[0] is -Infinity"),
        ({"ref_logprobs": [None, -1e300], "loss_mask": [False, True]}, "ref_logprobs[1] is -1e+300"),
        ({"ref_logprobs": -1}, "ref_logprobs is -1; it must be a list"),
        ({"ref_logprobs": None}, "--kl-coef needs rollouts with ref_logprobs"),
        ({"advantage": [1, 1]}, "advantage is [1,1]; it must be one finite number"),
        ({"advantage": None, "reward": 1}, "needs an advantage, or a reward and a group"),
        ({"reward": math.nan, "group": 1}, "reward is NaN"),
        ({"reward": 1, "group": [1]}, "group is [1]"),
        ({"prompt_ids": []}, "prompt_ids is empty"),
        ({"prompt_ids": None}, "prompt_ids is null"),
        ({"response_ids": [3, 101]}, "token id 101 is outside"),
        ({"labels": [1, 2, 3, 4]}, "a rollout has loss_mask"),
        ({"prompt_ids": None, "response_ids": None, "input_ids": [1, 2]}, "train on rollouts"),
    ],
)
@pytest.mark.sanitized
def test_a_bad_rollout_is_named_by_line_and_field(train, tiny, changes, phrase):
    run = train(tiny, [GOOD, GOOD | changes], objective="grpo", kl_coef=0.1, cp=2)
    assert_fails(run.result, ".jsonl:2: ", phrase)
    assert not run.out.exists()


def test_what_would_do_nothing_is_refused_or_reported(train, tiny):
    assert_fails(train(tiny, [GOOD], objective="lm", clip_high=0.3).result, "no ratio to clip")
    assert_fails(train(tiny, [GOOD], objective="grpo", dual_clip=1).result, "must be above 1")
    for records, flags, phrase in [
        (
            [GOOD | {"advantage": None, "reward": 0.1, "group": "a"}] * 3,
            {"objective": "grpo"},
            "every advantage is 0",
        ),
        ([GOOD], {"objective": "grpo", "steps": 2}, "1 of the rollouts lack old_logprobs"),
    ]:
        run = train(tiny, records, **flags)
        assert run.metrics and phrase in run.result.stderr
