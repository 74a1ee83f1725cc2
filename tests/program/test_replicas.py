"""--dp: rows shared between replicas, and the model's state between all ranks."""

import re
import subprocess

import oracle
import pytest
import torch
from program import FULL, as_words, assert_fails, few, mpich
from safetensors.torch import load_file, save_file

DEGREES = [(1, 1), (2, 2), (3, 1), (1, 3)]


@pytest.mark.parametrize("mpi", few([0], [4]))
@pytest.mark.sanitized
def test_uneven_micro_batches_that_must_not_change_the_result(train, tiny, mpi):
    records = oracle.random_records(16, 16, 16, 2)
    training = train(tiny, records, dp=2, cp=2, seq_len=16, global_batch_size=4, mpi=mpi)
    assert training.column("targets") == [46]
    training.assert_matches(*oracle.loss_and_gradients(tiny, records))


@pytest.mark.parametrize("lengths", [(60, 7, 55, 8, 56, 9, 58, 6), (5,), (30, 31, 32, 33, 34)], ids=str)
@pytest.mark.sanitized
def test_rows_that_are_joined_and_replicas_that_get_none(train, tiny, lengths):
    records = oracle.random_records(*lengths)
    training = train(tiny, records, "--no-shuffle", dp=5, seq_len=60, global_batch_size=8)
    training.assert_matches(*oracle.loss_and_gradients(tiny, records))


@pytest.mark.parametrize(("dp", "cp"), DEGREES)
def test_the_gradient_is_not_off_by_a_degree(train, tmp_path, dp, cp):
    """All states are 1 and the head is 0, so each of 16 ids is as likely."""
    shape = {"vocab_size": 16, "hidden_size": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = oracle.make_model(tmp_path / "model", **shape, rms_norm_eps=1e-12)
    path = model / "model.safetensors"
    save_file(
        {name: torch.full_like(w, "norm" in name or "embed" in name) for name, w in load_file(path).items()},
        path,
    )
    training = train(model, [{"input_ids": [3] * 3}] * 4, dp=dp, cp=cp, seq_len=3, global_batch_size=4)
    assert training.column("loss") == pytest.approx([2.772589], abs=1e-6)
    head = load_file(training.out / "gradients.safetensors")["lm_head.weight"]
    assert head.flatten().tolist() == pytest.approx([0.0625] * 3 + [-0.9375] + [0.0625] * 12, abs=1e-6)


def test_the_loss_is_no_mean_of_the_replicas_means(train, tiny):
    records = oracle.random_records(5, 5)
    for record, targets in zip(records, [1, 3], strict=True):
        record["labels"] = record["input_ids"][: targets + 1] + [-100] * (4 - targets)
    training = train(tiny, records, dp=2, cp=2, seq_len=5, global_batch_size=2)
    training.assert_matches(*oracle.loss_and_gradients(tiny, records))


def test_all_degrees_train_on_the_same_rows_to_the_same_weights(train, tiny):
    records = oracle.random_records(*range(1, 40, 3))
    flags = {"seq_len": 40, "global_batch_size": 3, "steps": 7, "lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}
    first, *others = (train(tiny, records, dp=dp, cp=cp, **flags) for dp, cp in DEGREES)
    for other in others:
        for got, want in zip(other.untimed, first.untimed, strict=True):
            assert got == pytest.approx(want, rel=1e-5)
        oracle.assert_tensors_match(
            other.out / "model/model.safetensors", load_file(first.out / "model/model.safetensors")
        )
    assert train(tiny, records, dp=2, mpi=4, **flags).weights == others[0].weights


@pytest.mark.parametrize("objective", ["grpo", "gspo"])
def test_policy_losses_and_their_parts(train, tiny, objective):
    records = oracle.random_rollouts([9, 4], [(0, 9), (0, 3), (1, 12), (1, 1), (0, 7), (1, 5)])
    for i, record in enumerate(records):
        near = [-4.0 - i / 5] * len(record["response_ids"])
        record |= {"advantage": i - 2.5, "old_logprobs": near, "ref_logprobs": near}
    flags = {"objective": objective, "loss_reduction": "sample", "kl_coef": 0.1, "seq_len": 20}
    one, many = (
        train(tiny, records, global_batch_size=9, dp=dp, cp=cp, **flags) for dp, cp in [(1, 1), (3, 2)]
    )
    assert many.untimed[0] == pytest.approx(one.untimed[0], rel=1e-5)
    oracle.assert_tensors_match(
        many.out / "gradients.safetensors", load_file(one.out / "gradients.safetensors")
    )


def test_no_rank_holds_the_whole_model_even_to_load_save_and_resume(train, tmp_path):
    ranks, layers = (8, 64) if FULL else (4, 20)
    shape = {"hidden_size": 252, "intermediate_size": 512, "num_hidden_layers": layers, "head_dim": 16}
    model = oracle.make_model(tmp_path / "model", **shape)
    weights = (model / "model.safetensors").stat().st_size / 2**20

    def peak(folder, steps):
        out = tmp_path / f"from-{folder.name}"
        training = train(
            folder,
            oracle.random_records(9),
            "--resume",
            out=out,
            steps=steps,
            mpi=ranks,
            dp=2,
            gradients=False,
        )
        return float(re.search(r"held at most ([\d.]+) MiB", training.result.stderr)[1])

    idle = peak(oracle.make_model(tmp_path / "tiny"), 1)
    share = 4 * weights / ranks + 6 * weights / layers
    for steps in (1, 2):
        assert peak(model, steps) - idle == pytest.approx(share, rel=0.15)


def test_degrees_that_are_not_the_launchers(train, tiny, tmp_path):
    records = oracle.random_records(9)
    data = oracle.write_records(tmp_path / "data.jsonl", records)
    for flags, phrase in [
        ({"cp": 2}, "--cp is 2, but the launcher started 3 ranks"),
        ({"dp": 2}, "does not divide the launcher's 3"),
        ({"dp": 3, "cp": 2}, "is 6, but"),
    ]:
        words = as_words(
            {"model": tiny, "data": data, "out": tmp_path / "out", "seq_len": 9, "steps": 1} | flags
        )
        result = subprocess.run([*mpich(3), "train", *words], capture_output=True, text=True)
        assert result.returncode == 2 and result.stderr.count(phrase) == 3
        assert not (tmp_path / "out").exists()
    assert_fails(train(tiny, records, dp=1 << 20, cp=1 << 20).result, "--dp times --cp")
    assert "2 of the 3 replicas get no row" in train(tiny, records, dp=3).result.stderr
