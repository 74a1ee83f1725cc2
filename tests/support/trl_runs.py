"""Short runs of TRL's trainers and of ours, on a tiny model with a tokenizer of its own."""

import contextlib
import os
import random
from unittest import mock

import gloo_ranks
import models
import peft
import pytest
import torch
import torch.distributed as dist
import trl
from accelerate.state import AcceleratorState
from datasets import Dataset
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import ringspan.trl

WORDS = ["pad", "eos", "user", "assistant", *(f"w{i}" for i in range(models.VOCABULARY - 4))]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}{{ m.content }} eos "
    "{% endgeneration %}{% else %}{{ m.content }} eos {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def tokenizer():
    words = Tokenizer(WordLevel({word: i for i, word in enumerate(WORDS)}, "pad"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="pad", eos_token="eos", chat_template=TEMPLATE
    )


def dataset(*columns, rows=64):
    draw = random.Random(0)

    def text():
        return " " + " ".join(draw.choices(WORDS[4:], k=draw.randint(2, 23))) + " "

    def value(column):
        roles = ["user", "assistant"] * 2
        return [{"role": role, "content": text()} for role in roles] if column == "messages" else text()

    return Dataset.from_list([{column: value(column) for column in columns} for _ in range(rows)])


def reward(completion_ids, log_metric, **others):
    log_metric("rows", len(completion_ids))
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def rollouts(prompts, trainer):
    """The same whichever process asks, with a tool's tokens masked out."""
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    draws = [random.Random(f"{prompt}{i % trainer.num_generations}") for i, prompt in enumerate(prompts)]
    ids = [draw.choices(range(2, models.VOCABULARY), k=draw.randint(1, 11)) for draw in draws]
    masks = [[1] + [int(x % 4 > 0) for x in each[1:]] for each in ids]
    return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": None, "env_mask": masks}


COLUMNS = {"SFT": ("prompt", "completion"), "DPO": ("prompt", "chosen", "rejected"), "GRPO": ("prompt",)}
USUAL = {
    "max_steps": 3,
    "gradient_accumulation_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.05,
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "report_to": "none",
}


def save_model(folder, family="llama", **settings):
    models.make(family, **settings).save_pretrained(folder / "model")
    tokenizer().save_pretrained(folder / "model")


@contextlib.contextmanager
def on_ranks(**variables):
    with mock.patch.dict(os.environ, gloo_ranks.torchrun_variables() | variables):
        yield


@mock.patch.dict(os.environ, CI="1", TRL_EXPERIMENTAL_SILENCE="1")  # the first switches TRL's telemetry off
def trainer_of(kind, folder, degree=None, settings=(), columns=None, lora=False, change=None, **options):
    """With a degree it is ours, and without one TRL's own in float64. A step has the same rows in both."""
    AcceleratorState._reset_state(reset_partial_state=True)
    replicas = dist.get_world_size() // degree if degree and dist.is_initialized() else 1
    rows = dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], 4 // replicas)
    own = {"num_generations": 2, "max_completion_length": 11} if kind == "GRPO" else {}
    config = getattr(trl, f"{kind}Config")(folder / f"run-{degree}", **USUAL | rows | own | dict(settings))
    model = AutoModelForCausalLM.from_pretrained(
        folder / "model",
        dtype=torch.float32 if degree else torch.float64,
        attn_implementation="eager" if "softcap" in (folder / "model/config.json").read_text() else "sdpa",
        experts_implementation="eager",
    )
    model = change(model) if change else model
    options = ({"reward_funcs": reward, "rollout_func": rollouts} if kind == "GRPO" else {}) | options
    if lora:
        options["peft_config"] = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
    data = dataset(*columns or COLUMNS[kind])
    options = {"train_dataset": data, "eval_dataset": data.select(range(8))} | options
    if degree:
        return getattr(ringspan.trl, f"{kind}Trainer")(model, args=config, cp_degree=degree, **options)
    return getattr(trl, f"{kind}Trainer")(model, args=config, **options)


def outcome_of(trainer, **options):
    """Its log without times, and how far each weight has moved."""
    before = {name: x.detach().clone() for name, x in trainer.model.named_parameters() if x.requires_grad}
    trainer.train(**options)
    after = {
        name.replace("_checkpoint_wrapped_module.", ""): x.full_tensor() if hasattr(x, "full_tensor") else x
        for name, x in trainer.model.named_parameters()
    }
    timed = ("time", "second", "flos")
    logs = [
        {name: x for name, x in line.items() if not any(word in name for word in timed)}
        for line in trainer.state.log_history
    ]
    return logs, {name: (after[name].detach() - x).tolist() for name, x in before.items()}


def assert_alike(got, want, ignored=(), tolerance=2e-4):
    for own, theirs in zip(got[0], want[0], strict=True):
        differing = {
            name: (own.get(name), theirs.get(name))
            for name in (own.keys() | theirs.keys()) - set(ignored)
            if own.get(name) != pytest.approx(theirs.get(name), rel=tolerance, abs=tolerance / 10)
        }
        assert not differing, (own["step"], differing)
    moves = [{name: torch.tensor(x) for name, x in each[1].items()} for each in (got, want)]
    largest = max(float(x.abs().max()) for x in moves[1].values())
    assert largest > 1e-4
    torch.testing.assert_close(*moves, rtol=0, atol=tolerance * largest + 3e-7)
