"""The loss and every parameter's gradient, against transformers in float64."""

import os
import shutil

import oracle
import pytest
import torch
from program import FULL, few, sweep

# Odd lengths, one-token documents, and a long span without targets.
RECORDS = oracle.random_records(37, 1, 1, 90, 2, 1, 15)
RECORDS[3]["labels"] = [-100] * 80 + RECORDS[3]["input_ids"][80:]
RECORDS[6]["labels"] = RECORDS[6]["input_ids"][::-1]

LAYOUTS = ["contiguous", "zigzag", "zigzag-documents", "balanced", "whole-documents", "auto"]
STRATEGIES = ["ring", "allgather", "alltoall", "hybrid", "relay", "auto"]


@pytest.fixture(scope="module")
def expected(tiny):
    return oracle.loss_and_gradients(tiny, RECORDS)


@sweep(degree=[1, 2, 3, 5, 8], transport=["threads", "mpi"], layout=LAYOUTS[:2])
def test_a_ring_at_every_degree(train, tiny, expected, degree, transport, layout):
    mpi = degree * (transport == "mpi")
    train(tiny, RECORDS, "--no-shuffle", cp=degree, mpi=mpi, layout=layout, strategy="ring").assert_matches(
        *expected
    )


@sweep(layout=LAYOUTS, strategy=STRATEGIES, degree=[4, 3, 2, 8] if FULL else [4])
def test_every_layout_under_every_strategy(train, tiny, expected, layout, strategy, degree):
    train(tiny, RECORDS, cp=degree, layout=layout, strategy=strategy).assert_matches(*expected)


@pytest.mark.parametrize(
    "flags",
    [
        {"threads": 3},
        {"recompute": "on"},
        {"key_budget": 6000},
        {"strategy": "hybrid", "ulysses_degree": 2, "mpi": 3},
        {"strategy": "relay", "mpi": 3},
        {"strategy": "relay", "ranks_per_node": 2, "layout": "whole-documents", "bandwidth": 1e5},
        {"seq_len": 91, "global_batch_size": 9},
    ],
    ids=str,
)
@pytest.mark.sanitized
def test_settings_that_must_not_change_the_result(train, tiny, expected, flags):
    train(tiny, RECORDS, cp=3, **flags).assert_matches(*expected)


@pytest.mark.parametrize("isa", os.environ.get("RINGSPAN_TEST_ISAS", "portable").split())
def test_every_instruction_set(train, tiny, expected, isa):
    run, usual = (
        train(tiny, RECORDS, cp=3, steps=3, lr=1e-2, eps=1e-4, isa=name) for name in (isa, "portable")
    )
    run.assert_matches(*expected)
    assert run.column("loss") == pytest.approx(usual.column("loss"), rel=1e-5)


@pytest.mark.parametrize("recompute", few(["off"], ["on"]))
def test_a_shard_of_several_mlp_tiles_and_loss_chunks(train, tiny, recompute):
    records = oracle.random_records(*([1900, 1301] if FULL else [401] * 8))
    train(tiny, records, cp=2, threads=2, recompute=recompute).assert_matches(
        *oracle.loss_and_gradients(tiny, records)
    )


@pytest.mark.sanitized
def test_ranks_without_a_target_or_a_token(train, tiny):
    (record,) = oracle.random_records(16)
    record["labels"] = [-100] * 14 + record["input_ids"][14:]
    for records, degree in [([record], 4), (oracle.random_records(3), 8)]:
        run = train(tiny, records, cp=degree, layout="contiguous")
        run.assert_matches(*oracle.loss_and_gradients(tiny, records))


def test_the_loss_is_no_mean_of_means(train, tiny):
    records = oracle.random_records(5, 5)
    for record, targets in zip(records, [1, 3], strict=True):
        record["labels"] = record["input_ids"][: targets + 1] + [-100] * (4 - targets)
    expected = oracle.loss_and_gradients(tiny, records)
    train(tiny, records, cp=2, layout="contiguous").assert_matches(*expected)
    train(tiny, records, cp=2, seq_len=5, global_batch_size=2).assert_matches(*expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"tie_word_embeddings": True},
        {"tie_word_embeddings": True, "pad_token_id": RECORDS[0]["input_ids"][3]},
        {"attention_bias": True, "mlp_bias": True},
        {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 256},
        {"num_attention_heads": 7, "num_key_value_heads": None, "head_dim": None},
        {"dtype": torch.bfloat16, "shard_size": "20KB"},
        {"dtype": torch.float16},
    ],
    ids=str,
)
@pytest.mark.sanitized
def test_kinds_of_model(train, tmp_path, settings):
    model = oracle.make_model(tmp_path / "model", **settings)
    oracle.edit_config(model, **{name: ... for name, value in settings.items() if value is None})
    train(model, RECORDS, cp=3).assert_matches(*oracle.loss_and_gradients(model, RECORDS))


ROPES = [
    ("default", {}),
    ("linear", {"factor": 2.5}),
    (
        "llama3",
        {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64},
    ),
    ("yarn", {"factor": 4, "original_max_position_embeddings": 64}),
    ("yarn", {"factor": 4, "attention_factor": 1.5, "beta_fast": 8, "beta_slow": 2, "truncate": False}),
    ("yarn", {"factor": None, "original_max_position_embeddings": 512, "mscale": 2, "mscale_all_dim": 0.5}),
]


@sweep(rope=ROPES, spelling=["type", "rope_type", "rope_parameters"])
def test_every_kind_and_spelling_of_rope(train, tiny, tmp_path, expected, rope, spelling):
    model, (kind, settings) = shutil.copytree(tiny, tmp_path / "model"), rope
    if spelling == "rope_parameters":
        oracle.edit_config(model, rope_parameters={"rope_type": kind, "rope_theta": 300} | settings)
    else:
        oracle.edit_config(
            model, rope_parameters=..., rope_theta=300, rope_scaling={spelling: kind} | settings
        )
    loss, gradients = oracle.loss_and_gradients(model, RECORDS)
    assert abs(loss - expected[0]) > 1e-4, "the settings must matter"
    train(model, RECORDS, cp=3).assert_matches(loss, gradients)
