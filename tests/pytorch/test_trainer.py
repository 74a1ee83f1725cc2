"""ringspan's Trainer on two replicas of two ranks, beside transformers' own in one process and in float64."""

import os
from unittest import mock

import gloo_ranks
import models
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from program import FULL
from sweeps import sweep

from ringspan.trainer import Trainer

DATA = [{"input_ids": ids, "labels": labels} for ids, labels in models.documents(30, 5, 17, 9, 2, 44, 8, 13)]
EVALUATED = [row for row in DATA if (row["labels"][1:] != -100).any()][:6]
LOGGED = ("loss", "grad_norm", "eval_loss", "num_input_tokens_seen", "train_loss", "total_flos", "epoch")


def collate(rows):
    batch = {
        name: torch.nn.utils.rnn.pad_sequence([row[name] for row in rows], True, value)
        for name, value in (("input_ids", -1), ("labels", -100))
    }
    return batch | {
        "attention_mask": (batch["input_ids"] >= 0).long(),
        "input_ids": batch["input_ids"].clamp(min=0),
    }


def trainer_of(kind, model, folder, rows, arguments=None, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    usual = {
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "optim": "sgd",
        "learning_rate": 0.3,
        "logging_steps": 3,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "include_num_input_tokens_seen": "non_padding",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    settings = transformers.TrainingArguments(folder, **usual | (arguments or {}))
    return kind(model, settings, collate, DATA, EVALUATED, **options)


def logs_of(trainer):
    trainer.train()
    return [{name: line[name] for name in LOGGED if name in line} for line in trainer.state.log_history]


@pytest.fixture(scope="module")
def unsplit_run(tmp_path_factory):
    model = models.exact()
    logs = logs_of(trainer_of(transformers.Trainer, model, tmp_path_factory.mktemp("run"), 2))
    return logs, {name: x.tolist() for name, x in model.state_dict().items()}


HYBRID = {"family": "qwen3_next", "output_router_logits": True, "router_aux_loss_coef": 0.5}


@pytest.fixture(scope="module")
def hybrids_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return logs_of(
        trainer_of(transformers.Trainer, models.exact(**HYBRID), folder, 2, {"num_train_epochs": 1})
    )


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize("degree", sweep([2, 4], sample=[2]))
def test_it_logs_and_learns_what_an_unsplit_run_does(group, degree, unsplit_run, tmp_path):
    model = models.make()
    with mock.patch.dict(os.environ, gloo_ranks.torchrun_variables()):
        logs = logs_of(trainer_of(Trainer, model, tmp_path, degree // 2, cp_degree=degree))
    assert len(logs) == 4
    for got, want in zip(logs, unsplit_run[0], strict=True):
        if degree == 2:  # two replicas pad less
            assert want.get("total_flos", 0) / 2 <= got.get("total_flos", 0) <= want.get("total_flos", 0)
            got, want = (
                {name: x for name, x in line.items() if name != "total_flos"} for line in (got, want)
            )
        assert got == pytest.approx(want, rel=1e-4)
    for name, got in model.state_dict().items():
        torch.testing.assert_close(got, torch.tensor(unsplit_run[1][name]), rtol=0, atol=2e-5)


@pytest.mark.parametrize("group", [4])
def test_so_it_does_with_a_hybrid_and_a_balance_loss(group, tmp_path, hybrids_run):
    with mock.patch.dict(os.environ, gloo_ranks.torchrun_variables()):
        logs = logs_of(
            trainer_of(Trainer, models.make(**HYBRID), tmp_path, 2, {"num_train_epochs": 1}, cp_degree=4)
        )
    assert logs == [pytest.approx(line, rel=1e-4) for line in hybrids_run]


def test_a_datasets_packed_documents_are_not_dropped_as_unused(tmp_path):
    docs = models.documents(20, 9, 13)
    trainer = trainer_of(Trainer, models.make(), tmp_path, 1, cp_degree=1)
    trainer.data_collator = transformers.default_data_collator
    row = {name: torch.as_tensor(value).flatten() for name, value in models.packed(docs).items()}
    assert trainer.evaluate([row])["eval_loss"] == pytest.approx(models.solve(models.exact(), docs), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"cp_degree": 2}, "must divide the 1 processes"),
        ({"arguments": {"use_liger_kernel": True}}, "use_liger_kernel"),
        ({"arguments": {"debug": "underflow_overflow"}}, "underflow_overflow"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(tmp_path, options, phrase):
    with pytest.raises((ValueError, NotImplementedError), match=phrase):
        trainer_of(Trainer, models.make(), tmp_path, 1, **{"cp_degree": 1} | options)


def on_ranks(folder, degree, rows=1, arguments=None, model=None, **options):
    with mock.patch.dict(os.environ, gloo_ranks.torchrun_variables()):
        return trainer_of(
            Trainer, model or models.make(), folder, rows, arguments, cp_degree=degree, **options
        )


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize(
    ("degree", "rows"), [(2, 2), (4, 2), (1, 1), (4, 1), (2, 1), (1, 2)][: None if FULL else 1]
)
def test_evaluation_counts_each_row_once_and_no_batch_without_a_target(group, degree, rows, tmp_path):
    docs = [(ids, ids) for ids, _ in models.documents(*[13] * 5)]
    data = [{"input_ids": ids, "labels": labels} for ids, labels in docs]
    data = [{"input_ids": docs[0][0], "labels": torch.full((13,), -100)}] * (rows * 4 // degree) + data
    trainer, want = on_ranks(tmp_path, degree, rows), models.solve(models.exact(), docs)
    losses = trainer.evaluate({"list": data, "stream": Streamed(data)})
    assert [losses["eval_list_loss"], losses["eval_stream_loss"]] == [pytest.approx(want, rel=1e-5)] * 2


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize(("degree", "rows"), [(2, 2), (4, 2), (2, 1)][: None if FULL else 1])
def test_a_row_without_a_target_adds_no_weight_to_its_batch(group, degree, rows, tmp_path):
    docs = [(ids, ids) for ids, _ in models.documents(*[13] * 4)]
    data = [{"input_ids": ids, "labels": labels} for ids, labels in docs]
    data.insert(1, {"input_ids": docs[0][0], "labels": torch.full((13,), -100)})
    masked = [{"input_ids": row["input_ids"], "completion_mask": row["labels"] >= 0} for row in data]
    trainer = on_ranks(tmp_path, degree, rows, {"remove_unused_columns": False})
    for collator, dataset in (
        (collate, data),
        (transformers.DataCollatorWithFlattening(), data),
        (transformers.default_data_collator, masked),
    ):
        trainer.data_collator = collator
        loss = trainer.evaluate(dataset)["eval_loss"]
        assert loss == pytest.approx(models.solve(models.exact(), docs), rel=1e-5)


WORKERS = {"dataloader_num_workers": 2, "dataloader_multiprocessing_context": "fork"}


def with_random_targets(rows):
    batch = collate(rows)
    return batch | {"labels": batch["labels"].masked_fill(torch.rand(batch["labels"].shape) < 0.2, -100)}


@pytest.mark.skipif(not FULL, reason="two runs")
@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize("workers", [False, True])
def test_a_collator_may_draw_beside_dropout_and_neftune(group, workers, tmp_path):
    settings = {"neftune_noise_alpha": 5} | (WORKERS | {"dataloader_in_order": False} if workers else {})
    trainer = on_ranks(tmp_path, 2, 1, settings, models.make("gpt2", resid_pdrop=0.1))
    trainer.data_collator = with_random_targets
    assert logs_of(trainer)[-1]["epoch"] == 2


FLAGS = [
    {"gradient_checkpointing": True},
    {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"offload": True}},
    {"use_cache": True, "label_names": ["labels"], "remove_unused_columns": False, "full_determinism": True},
    {"ddp_static_graph": True, "ddp_find_unused_parameters": False, "gradient_accumulation_steps": 1},
    {"ddp_broadcast_buffers": False, "ddp_bucket_cap_mb": 1, "torch_empty_cache_steps": 1},
    {"include_for_metrics": ["inputs", "loss"], "eval_use_gather_object": True, "eval_accumulation_steps": 1},
    {"batch_eval_metrics": True, "eval_do_concat_batches": False, "prediction_loss_only": True},
    {"eval_on_start": True, "dataloader_drop_last": True, "data_seed": 3, "logging_nan_inf_filter": False},
    {"train_sampling_strategy": "group_by_length"},
    {"train_sampling_strategy": "sequential", "max_steps": 3, "max_grad_norm": 0.0},
    {"accelerator_config": {"split_batches": True, "even_batches": False}},
    WORKERS | {"dataloader_persistent_workers": True},
    {"save_strategy": "epoch", "load_best_model_at_end": True, "save_total_limit": 1},
    {"optim": "adafactor", "learning_rate": 0.01},
    {"bf16": True},
    {"torch_compile": True, "torch_compile_backend": "aot_eager"},
]


@pytest.fixture
def usual_logs(flags, tmp_path):
    usual = {name: value for name, value in flags.items() if "compile" not in name}
    try:
        return logs_of(trainer_of(transformers.Trainer, models.make(), tmp_path / "usual", 2, usual))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.skipif(not FULL, reason="a run for each group of flags")
@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize("flags", FLAGS, ids="+".join)
def test_flags_do_what_they_do_in_transformers(group, flags, usual_logs, tmp_path):
    try:
        degree = 4 if "group_by_length" in flags.values() else 2  # its order depends on the batch size
        logs = logs_of(on_ranks(tmp_path, degree, 2 if "accelerator_config" in flags else degree // 2, flags))
    finally:
        torch.use_deterministic_algorithms(False)
    for got, want in zip(logs, usual_logs, strict=True):
        ignored = {"total_flos": 0}  # two replicas pad less
        assert got | ignored == pytest.approx(want | ignored, rel=5e-2 if "bf16" in flags else 1e-3)


@pytest.mark.skipif(not FULL, reason="two runs")
@pytest.mark.parametrize("group", [4])
def test_a_run_with_dropout_resumes_to_the_same_weights(group, tmp_path):
    made = [models.make("gpt2", resid_pdrop=0.2, attn_pdrop=0.1) for _ in range(2)]
    on_ranks(tmp_path, 2, 1, {"save_strategy": "steps", "save_steps": 3}, made[0]).train()
    torch.distributed.barrier()
    on_ranks(tmp_path, 2, 1, None, made[1]).train(str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(made[0].state_dict(), made[1].state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("group", [4])
def test_what_would_part_the_ranks_is_refused(group, tmp_path):
    with pytest.raises(NotImplementedError, match="optim='lomo'"):
        on_ranks(tmp_path, 2, 1, {"optim": "lomo"})
    with pytest.raises(NotImplementedError, match="even_batches=False"):
        on_ranks(tmp_path, 2, 3, {"accelerator_config": {"even_batches": False}}).train()
