"""ringspan's Trainer on two replicas of two ranks, beside transformers' own in one process and in float64."""

import os
from unittest import mock

import gloo_ranks
import models
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

from ringspan.trainer import Trainer

DATA = [{"input_ids": ids, "labels": labels} for ids, labels in models.documents(30, 5, 17, 9, 2, 44, 8, 13)]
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
    settings = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=rows,
        per_device_eval_batch_size=rows,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.3,
        logging_steps=3,
        eval_strategy="epoch",
        save_strategy="no",
        include_num_input_tokens_seen="non_padding",
        use_cpu=True,
        disable_tqdm=True,
        **arguments or {},
    )
    return kind(model, settings, collate, DATA, DATA[:6], **options)


def logs_of(trainer):
    trainer.train()
    return [{name: line[name] for name in LOGGED if name in line} for line in trainer.state.log_history]


@pytest.fixture(scope="module")
def unsplit_run(tmp_path_factory):
    model = models.exact()
    logs = logs_of(trainer_of(transformers.Trainer, model, tmp_path_factory.mktemp("run"), 2))
    return logs, {name: x.tolist() for name, x in model.state_dict().items()}


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize("degree", [2, 4])
def test_it_logs_and_learns_what_an_unsplit_run_does(group, degree, unsplit_run, tmp_path):
    model = models.make()
    with mock.patch.dict(os.environ, gloo_ranks.torchrun_variables()):
        logs = logs_of(trainer_of(Trainer, model, tmp_path, degree // 2, cp_degree=degree))
    assert len(logs) == 4
    for got, want in zip(logs, unsplit_run[0], strict=True):
        if degree == 2:  # two replicas pad less
            got, want = (
                {name: x for name, x in line.items() if name != "total_flos"} for line in (got, want)
            )
        assert got == pytest.approx(want, rel=1e-4)
    for name, got in model.state_dict().items():
        torch.testing.assert_close(got, torch.tensor(unsplit_run[1][name]), rtol=0, atol=2e-5)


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
        ({"compute_metrics": dict}, "compute_metrics"),
        ({"arguments": {"label_smoothing_factor": 0.1}}, "label_smoothing_factor"),
    ],
)
def test_what_needs_logits_is_refused(tmp_path, options, phrase):
    with pytest.raises((ValueError, NotImplementedError), match=phrase):
        trainer_of(Trainer, models.make(), tmp_path, 1, **{"cp_degree": 1} | options)
