"""Pretrained models, by their hub names, on real text."""

import json
import re
import subprocess
import sys

import oracle
import pytest
import torch
from program import FULL, PROGRAM, REPOSITORY, only_in_full, records, run
from tokenizers import Tokenizer
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct" if FULL else "EleutherAI/pythia-14m"
TEXT = (REPOSITORY / "README.md").read_text() if FULL else (REPOSITORY / "LICENSE").read_text()[:2500]


def test_the_real_model_trains_alike_at_degrees_1_and_2(train, tmp_path):
    data = tmp_path / "text.txt"
    data.write_text(TEXT)
    (record,) = records(run("tokenize", "--model", MODEL, "--data", data))
    assert record["input_ids"] == Tokenizer.from_pretrained(MODEL).encode(TEXT).ids

    whole, split = (
        train(
            MODEL,
            data,
            cp=cp,
            steps=4 if FULL else 2,
            seq_len=8192,
            lr=1e-4 if FULL else 1e-5,
            gradients=False,
        )
        for cp in (1, 2)
    )
    losses = split.column("loss")
    with torch.no_grad():
        assert losses[0] == pytest.approx(
            oracle.loss_of(oracle.load(MODEL), [record]).item(), rel=1e-5 if FULL else 2e-5
        )
    assert losses == pytest.approx(whole.column("loss"), rel=1e-3)
    assert losses[-1] < (0.9 if FULL else 1) * losses[0]

    if FULL:
        with torch.no_grad():
            assert oracle.loss_of(oracle.load(split.out / "model", torch.float32), [record]) < losses[0]
        chat = [{"role": "user", "content": "Hello"}]
        saved, source = (AutoTokenizer.from_pretrained(name) for name in (split.out / "model", MODEL))
        assert saved.apply_chat_template(chat) == source.apply_chat_template(chat)


@only_in_full
@pytest.mark.parametrize(
    "name",
    ["EleutherAI/pythia-14m", "distilbert/distilgpt2", "EleutherAI/pythia-70m", "openai-community/gpt2"],
)
def test_the_first_loss_of_other_architectures(train, name):
    text = REPOSITORY / "LICENSE"
    training = train(name, text, "--no-dropout", dp=2, cp=2, steps=1, lr=0, gradients=False)
    record = {"input_ids": Tokenizer.from_pretrained(name).encode(text.read_text()).ids}
    with torch.no_grad():
        want, saved = (
            oracle.loss_of(oracle.load(model), [record]).item() for model in (name, training.out / "model")
        )
    # Pythia's scores are huge: transformers' own fp32 loss is up to 1.3e-5 from its float64 one.
    assert training.column("loss") == pytest.approx([want], rel=2e-5, abs=5e-5)
    assert saved == want


@pytest.mark.skipif(not FULL, reason="a minute; test_score.py has the same on a tiny model")
def test_the_worked_example_as_written(tmp_path):
    commands = (REPOSITORY / "docs/objectives.md").read_text().split("```")[1].removeprefix("sh")
    commands = commands.replace("python examples", f"{sys.executable} {REPOSITORY}/examples")
    commands = commands.replace("build/ringspan", str(PROGRAM))
    printed = subprocess.check_output(["bash", "-ec", commands], cwd=tmp_path, text=True)
    above, below = map(float, re.findall(r"moved by (\S+)", printed))
    assert above > 0 > below
    first = json.loads((tmp_path / "out/grpo/metrics.jsonl").read_text().splitlines()[0])
    assert first["kl"] == first["abs_log_ratio"] == 0
