"""Runs of several steps: the optimizer, rows, what is written, and repeatability."""

import re

import oracle
import pytest
import torch
from loopback_hub import MODEL, Hub
from program import assert_fails
from safetensors.torch import load_file
from transformers import get_scheduler

WEIGHTS = "model/model.safetensors"


@pytest.mark.parametrize(
    ("schedule", "name", "clip"),
    [("constant", "constant_with_warmup", 0), ("linear", "linear", 0.5), ("cosine", "cosine", 99)],
)
@pytest.mark.sanitized
def test_steps_follow_pytorchs_adamw(train, tiny, schedule, name, clip):
    records = oracle.random_records(30, 29, 27, 28, 30)
    adamw = {"lr": 3e-3, "eps": 1e-4, "weight_decay": 0.3}
    flags = {"schedule": schedule, "warmup_steps": 2, "beta1": 0.8, "beta2": 0.95, "max_grad_norm": clip}
    run = train(
        tiny, records, "--no-shuffle", cp=3, seq_len=30, global_batch_size=2, steps=7, **adamw, **flags
    )

    model = oracle.load(tiny)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.8, 0.95), **adamw)
    scheduler = get_scheduler(name, optimizer, 2, 7)
    assert run.column("step") == list(range(1, 8))
    for step, line in enumerate(run.metrics):
        rows = records[step % 3 * 2 :][:2]  # an epoch's last step is short
        loss = oracle.loss_of(model, rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
        tokens = sum(len(row["input_ids"]) for row in rows)
        assert (line["tokens"], line["targets"]) == (tokens, tokens - len(rows))
        want = [loss.item(), norm.item(), scheduler.get_last_lr()[0]]
        assert [line["loss"], line["grad_norm"], line["lr"]] == pytest.approx(want, rel=2e-5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    oracle.assert_tensors_match(run.out / WEIGHTS, dict(model.named_parameters()), 1e-5)


def test_bits_depend_on_neither_run_nor_threads_nor_transport_nor_recomputation(train, tiny):
    records = oracle.random_records(300, 1, 77, 150, 9)
    common = {"cp": 3, "seq_len": 320, "steps": 3, "lr": 1e-2}
    first = train(tiny, records, **common)
    for flags in [{}, {"threads": 3}, {"mpi": 3}, {"recompute": "on"}]:
        again = train(tiny, records, **common, **flags)
        assert again.column("loss") == first.column("loss")
        assert (again.out / WEIGHTS).read_bytes() == (first.out / WEIGHTS).read_bytes()


@pytest.mark.parametrize("degree", [1, 2, 4])
def test_each_row_is_trained_on_once_a_pass_at_every_degree(train, tiny, degree):
    records = oracle.random_records(*[16] * 12)
    run = train(tiny, records, cp=degree, seq_len=16, global_batch_size=4, steps=3, lr=0)
    assert run.column("tokens") == [64, 64, 64]
    assert sum(run.column("loss")) / 3 == pytest.approx(
        oracle.loss_of(oracle.load(tiny), records).item(), rel=1e-6
    )


def test_the_seed_orders_each_pass_anew(train, tiny):
    records = oracle.random_records(*range(11, 21))
    orders = [train(tiny, records, seq_len=20, steps=20, seed=seed).column("tokens") for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2]
    assert orders[0][:10] != orders[0][10:]
    assert sorted(orders[0][:10]) == sorted(orders[0][10:]) == list(range(11, 21))


@pytest.mark.sanitized
def test_documents_are_packed_whole_and_long_ones_are_cut(train, tiny):
    records = oracle.random_records(4, 5, 0, 3, 23, 6)
    run = train(tiny, records, "--no-shuffle", cp=2, seq_len=10, steps=6, lr=0)
    assert run.column("tokens") == [9, 3, 10, 10, 9, 9]
    last_row = [{"input_ids": records[4]["input_ids"][20:]}, records[5]]
    assert run.column("loss")[4] == pytest.approx(
        oracle.loss_of(oracle.load(tiny), last_row).item(), rel=1e-5
    )


def test_a_long_record_with_labels_is_never_cut_silently(train, tiny):
    records = [record | {"labels": record["input_ids"]} for record in oracle.random_records(6, 13)]
    assert_fails(train(tiny, records, seq_len=10).result, ".jsonl:2:", "13 tokens", "--overlong")
    for way, tokens, lost in [("drop", [6, 6], 13), ("truncate", [6, 10], 3)]:
        run = train(tiny, records, "--no-shuffle", seq_len=10, steps=2, overlong=way)
        assert run.column("tokens") == tokens
        assert f"leaves out {lost} tokens" in run.result.stderr


def test_a_step_without_targets_has_loss_0_and_a_warning(train, tiny):
    run = train(tiny, [{"input_ids": [1, 2, 3], "labels": [-100] * 3}], cp=4)
    assert (run.column("loss"), run.column("grad_norm"), run.column("targets")) == ([0], [0], [0])
    assert "warning: step 1 has no target" in run.result.stderr


def test_progress_goes_to_standard_error(train, tiny):
    result = train(tiny, oracle.random_records(20), steps=2).result
    assert result.stdout == ""
    assert re.search(r"step 2/2 +loss \d\.\d+ .* \d+ tokens/s .*0:00:00 left", result.stderr)


@pytest.mark.parametrize(("flags", "dtype"), [({"save_type": "source"}, torch.bfloat16), ({}, torch.float32)])
def test_transformers_loads_the_saved_model_in_its_type(train, tmp_path, flags, dtype):
    source = oracle.make_model(tmp_path / "source", torch.bfloat16, "20KB", tie_word_embeddings=True)
    records = oracle.random_records(40)
    saved = train(source, records, cp=2, steps=4, lr=1e-2, **flags).out / "model"
    assert oracle.load(saved, "auto").dtype == dtype
    assert {tensor.dtype for tensor in load_file(saved / "model.safetensors").values()} == {dtype}
    one_more = train(source, records, cp=2, steps=5, lr=1e-2).column("loss")[4]
    assert oracle.loss_of(oracle.load(saved), records).item() == pytest.approx(
        one_more, rel=1e-2 if flags else 1e-5
    )


def test_a_sharded_model_comes_from_the_hub_once_for_all_ranks(train, tmp_path):
    source = oracle.make_model(tmp_path / "source", shard_size="40KB")
    hub = Hub({path.name: path.read_bytes() for path in source.iterdir()})
    env = {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_CACHE": tmp_path / "cache",
        "HF_HUB_OFFLINE": None,
        "no_proxy": "*",
    }
    records = oracle.random_records(20)
    run = train(MODEL, records, mpi=2, env=env | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": 1})
    hub.stop()
    run.assert_matches(*oracle.loss_and_gradients(source, records))
    assert sorted(hub.downloads()) == sorted(hub.files)
