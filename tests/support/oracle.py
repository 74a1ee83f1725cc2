"""Tiny random models, and what transformers computes for them in float64, one document at a time."""

import json
import random

import formulas
import peft
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 101
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 42,
    "intermediate_size": 53,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-3,
}


def make_model(folder, dtype=torch.float32, shard_size="1GB", family="llama", base=TINY, **settings):
    """Weights large enough that attention is sharp, and norms and biases that are not 1 and 0."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **base | settings))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "norm" in name or "ln_" in name else 0, 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def make_adapter(folder, base, **settings):
    """A LoRA adapter in which all that it trains has moved."""
    torch.manual_seed(1)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(load(base, torch.float32), peft.LoraConfig(**settings))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    return folder


def edit_config(folder, file="config.json", **changes):
    """A value of ... removes the setting."""
    path = folder / file
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in config.items() if value is not ...}))


def random_records(*lengths, seed=0):
    draw = random.Random(seed)
    return [{"input_ids": [draw.randrange(VOCABULARY) for _ in range(n)]} for n in lengths]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def load(folder, dtype=torch.float64):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def loss_of(model, records):
    total, targets = 0, 0
    for record in records:
        ids = torch.tensor(record["input_ids"])
        labels = torch.tensor(record.get("labels", record["input_ids"]))[1:]
        logits = model(ids[None]).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        targets += int((labels != -100).sum())
    return total / max(targets, 1)


def loss_and_gradients(folder, records):
    model = load(folder)
    loss = loss_of(model, records)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_tensors_match(path, expected, relative=1e-4):
    """Every element is within `relative` of its tensor's largest."""
    got = {name.replace("embed_out", "lm_head"): tensor for name, tensor in load_file(path).items()}
    assert got.keys() == expected.keys()
    for name, want in expected.items():
        error = (got[name].double() - want).abs().max()
        assert error <= relative * want.abs().max(), f"{name} is off by {error / want.abs().max():.2g}"


def random_rollouts(prompts, shapes, seed=0):
    """`prompts` are lengths, and each shape is a prompt's number and a response's length."""
    made = random_records(*prompts, *(length for _, length in shapes), seed=seed)
    return [
        {"prompt_ids": made[prompt]["input_ids"], "response_ids": response["input_ids"]}
        for (prompt, _), response in zip(shapes, made[len(prompts) :], strict=True)
    ]


def scores_of(model, records, temperature=1.0):
    """Each record with its `logprobs` and `entropy`."""
    scored = []
    for record in records:
        ids = record.get("input_ids") or record.get("prompt_ids", []) + record.get("response_ids", [])
        first = len(record.get("prompt_ids", [0]))
        logits = model(torch.tensor([ids or [0]])).logits[0, first - 1 : -1]
        values = formulas.logprobs_and_entropy(logits, ids[first:], temperature)
        scored.append(record | dict(zip(("logprobs", "entropy"), values, strict=True)))
    return scored
