"""The Trainer's predictions, losses and FSDP2, beside transformers' own in one process and in float64."""

import os
from unittest import mock

import gloo_ranks
import models
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from sweeps import sweep
from test_trainer import DATA, collate, logs_of, on_ranks, trainer_of

from ringspan._transformers import head
from ringspan.trainer import Trainer

CAPPED = {"family": "gemma2", "sliding_window": 64}  # in float64, padding beyond a window gives NaN


def in_small_chunks():
    return mock.patch.object(head, "_CHUNK_LOGITS", 3 * models.VOCABULARY)


def top_and_margin(logits, labels):
    return logits.argmax(-1), logits.amax(-1) - logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def mean_margin(evaluated):
    return {"margin": evaluated.predictions[1][evaluated.label_ids >= 0].mean()}


METRICS = {"compute_metrics": mean_margin, "preprocess_logits_for_metrics": top_and_margin}


@pytest.fixture
def predicted(tmp_path):
    model = models.exact(**CAPPED)
    logits = [model(row["input_ids"][None]).logits[0].detach().numpy() for row in DATA[:7]]
    return trainer_of(transformers.Trainer, model, tmp_path, 4, **METRICS).predict(DATA[:7]), logits


@pytest.mark.parametrize("group", [4])
def test_predictions_and_metrics_have_each_row_once(group, predicted, tmp_path):
    (want, logits), trainer = predicted, on_ranks(tmp_path, 2, 3, model=models.make(**CAPPED), **METRICS)
    with in_small_chunks():
        got = trainer.predict(DATA[:7])
    np.testing.assert_array_equal(got.label_ids, want.label_ids)
    for own, theirs in zip(got.predictions, want.predictions, strict=True):
        np.testing.assert_allclose(own[want.label_ids >= 0], theirs[want.label_ids >= 0], atol=1e-4)
    assert trainer.evaluate(DATA[:7])["eval_margin"] == pytest.approx(want.metrics["test_margin"], rel=1e-5)
    trainer.preprocess_logits_for_metrics = trainer.compute_metrics = None
    trainer.data_collator = lambda rows: {name: x for name, x in collate(rows).items() if name != "labels"}
    without_labels = trainer.predict([row | {"labels": row["input_ids"]} for row in DATA[:7]])
    for own, theirs in zip(without_labels.predictions, logits, strict=True):
        np.testing.assert_allclose(own[: len(theirs)], theirs, atol=1e-4)


def token_losses(outputs, labels):
    return F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")


def squared(outputs, labels, num_items_in_batch):
    return token_losses(outputs, labels).square().sum() / num_items_in_batch


def mean(outputs, labels, num_items_in_batch):
    return token_losses(outputs, labels).sum() / (labels[:, 1:] >= 0).sum()


LOSSES = {
    "smoothed": (2, {"label_smoothing_factor": 0.2}, {}),
    "a sum": (2, {}, {"compute_loss_func": squared}),
    "a mean": (4, {}, {"compute_loss_func": mean}),
}
ONE_EPOCH = {"num_train_epochs": 1, "logging_steps": 1, "learning_rate": 0.05}


@pytest.fixture
def usual(loss, tmp_path):
    model, (_, arguments, options) = models.exact(**CAPPED), LOSSES[loss]
    logs = logs_of(trainer_of(transformers.Trainer, model, tmp_path, 2, ONE_EPOCH | arguments, **options))
    return logs, {name: x.tolist() for name, x in model.state_dict().items()}


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize("loss", LOSSES)
def test_other_losses_train_as_in_transformers(group, loss, usual, tmp_path):
    model, (degree, arguments, options) = models.make(**CAPPED), LOSSES[loss]
    with in_small_chunks():
        logs = logs_of(on_ranks(tmp_path, degree, degree // 2, ONE_EPOCH | arguments, model, **options))
    ignored = {"total_flos": 0}  # two replicas pad less
    assert [line | ignored for line in logs] == [pytest.approx(line | ignored, rel=1e-4) for line in usual[0]]
    for name, got in model.state_dict().items():
        torch.testing.assert_close(got, torch.tensor(usual[1][name]), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"compute_loss_func": lambda outputs, labels, **_: token_losses(outputs, labels).mean(1).sum()},
        {"compute_loss_func": lambda outputs, labels, **_: outputs.hidden_states[-1].sum()},
        {"preprocess_logits_for_metrics": lambda logits, labels: logits[:, :-1].argmax(-1)},
        {"preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1) == labels.roll(-1, 1)},
    ],
)
def test_a_function_that_does_not_treat_each_token_alone_is_refused(options, tmp_path):
    with pytest.raises(NotImplementedError, match=f"{next(iter(options))} gets a chunk"):
        trainer_of(
            Trainer, models.make(), tmp_path, 2, cp_degree=1, compute_metrics=dict, **options
        ).evaluate()


ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "eval_strategy": "no"}
# As `accelerate launch` passes a config file on
FROM_A_FILE = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "2",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
    "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT",
}


@pytest.fixture
def trained(tmp_path):
    model = models.exact()
    trainer_of(transformers.Trainer, model, tmp_path / "usual", 2, ADAM).train()
    return {name: x.tolist() for name, x in model.state_dict().items()}


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize(
    "kind", sweep(["SHARDED_STATE_DICT", "FULL_STATE_DICT"], sample=["SHARDED_STATE_DICT"])
)
def test_fsdp_resumes_at_another_degree_and_saves_a_whole_model(group, kind, trained, tmp_path):
    saving = {
        "fsdp": True,
        "fsdp_config": {"state_dict_type": kind},
        "save_strategy": "steps",
        "save_steps": 3,
    }
    with mock.patch.dict(os.environ, gloo_ranks.torchrun_variables()):
        trainer_of(Trainer, models.make(), tmp_path, 2, ADAM | saving, cp_degree=4).train()
    dist.barrier()
    with mock.patch.dict(
        os.environ, gloo_ranks.torchrun_variables() | FROM_A_FILE, FSDP_STATE_DICT_TYPE=kind
    ):
        second = trainer_of(Trainer, models.make(), tmp_path, 1, ADAM, cp_degree=2)
        second.train(str(tmp_path / "checkpoint-3"))
        second.save_model(str(tmp_path / "final"))
    dist.barrier()
    assert second.cp._state.has_fsdp
    for name, got in (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final").state_dict().items()
    ):
        torch.testing.assert_close(got, torch.tensor(trained[name]), rtol=0, atol=2e-6)


@pytest.mark.parametrize("group", [4])
def test_fsdp_in_bf16_keeps_log_probs_in_fp32(group, tmp_path):
    seen = []
    with mock.patch.dict(os.environ, gloo_ranks.torchrun_variables()):
        settings = {"fsdp": True, "bf16": True, "max_steps": 1, "eval_strategy": "no"}
        trainer = trainer_of(Trainer, models.make(), tmp_path, 4, settings, cp_degree=4)
        trainer.model.register_forward_hook(lambda *x: seen.append(x[2].logprobs))
        trainer.train()
    assert (torch.cat(seen) != torch.cat(seen).bfloat16()).all()
