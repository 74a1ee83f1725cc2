"""A seeded run of libFuzzer on each parser, from sound files that the program wrote.

RINGSPAN_FUZZ_RUNS sets a longer one. An input that fails is left in pytest's temporary folder.
"""

import gzip
import json
import os
import re
import subprocess
from pathlib import Path

import byte_model
import pytest
from program import BUILD, FULL, run

RUNS = int(os.environ.get("RINGSPAN_FUZZ_RUNS", 50_000 if FULL else 5000))
CHECKPOINT = "run/checkpoints/step-00000001"

CONFIG = {"model_type": "llama", "vocab_size": 256, "hidden_size": 2, "intermediate_size": 1}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 1}
CONFIGS = [
    CONFIG | {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}},
    CONFIG | {"model_type": "qwen3", "sliding_window": 4, "layer_types": ["sliding_attention"]},
    CONFIG | {"model_type": "gpt_neox", "rope_parameters": {"partial_rotary_factor": 1.0}},
    {"model_type": "gpt2", "vocab_size": 9, "n_embd": 4, "n_layer": 1, "n_head": 2, "n_positions": 8},
]
SPLIT = {"type": "Split", "pattern": {"Regex": r"\p{L}+|\s+(?!\S)"}, "behavior": "Isolated", "invert": False}
TOKENIZER = {
    "added_tokens": [{"id": 4, "content": "<s>", "lstrip": True, "single_word": False, "normalized": True}],
    "normalizer": {"type": "NFC"},
    "pre_tokenizer": {
        "type": "Sequence",
        "pretokenizers": [SPLIT, {"type": "Digits"}, {"type": "ByteLevel"}],
    },
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [4]}},
    },
    "model": {
        "vocab": {"a": 0, "b": 1, "ab": 2, "abab": 3},
        "merges": [["a", "b"], "ab ab"],
        "unk_token": "a",
    },
}
RECORDS = [
    {"text": "a\u00e9\U0001f642\n"},
    {"input_ids": [1, 2.0, 3], "labels": [-100, 2, 3], "attention_mask": [1, 1, 1], "id": 2**70},
    {
        "prompt_ids": [1],
        "response_ids": [2],
        "reward": 1,
        "group": "a",
        "loss_mask": [1],
        "old_logprobs": [-1],
    },
]


def as_json(*values):
    return [json.dumps(value).encode() for value in values]


def make_sound_files():
    """In the working folder. Returns each parser's seeds."""
    Path("config.json").write_text(json.dumps(CONFIG))
    Path("tokenizer.json").write_text(json.dumps(byte_model.TOKENIZER))
    Path("sound.jsonl").write_text('{"input_ids": [1, 2, 3]}\n{"input_ids": [4, 5]}\n')
    inputs = ["--model", ".", "--data", "sound.jsonl"]
    training = ["--init", "random", "--out", "run", "--seq-len", 3, "--steps", 1, "--save-every", 1]
    for words in (["train", *training], ["tokenize", "--format", "megatron", "--out", "data.bin"]):
        result = run(*words, *inputs)
        assert result.returncode == 0, result.stderr
    lines, text = b"\n".join(as_json(*RECORDS)), "One line\r\nand \u00e9 2\n"
    header = as_json({"a": {"dtype": "BF16", "shape": [2, 1], "data_offsets": [0, 4]}})[0]
    return {
        "safetensors": [
            len(header).to_bytes(8, "little") + header + bytes(4),
            read("run/model/model.safetensors"),
        ],
        "tokenizer": as_json(TOKENIZER),
        "index": [read("data.idx")],
        "records": [lines, *as_json(RECORDS), gzip.compress(lines, mtime=0)],
        "text": [text.encode("utf-8-sig"), gzip.compress(text.encode(), mtime=0)],
        "config": as_json(*CONFIGS),
        "state": [read(f"{CHECKPOINT}/state.json")],
        "checksums": [read(f"{CHECKPOINT}/checksums.json")],
    }


def read(path):
    return Path(path).read_bytes()


@pytest.mark.parametrize(
    "parser", ["safetensors", "tokenizer", "index", "records", "text", "config", "state", "checksums"]
)
def test_no_input_crashes_leaks_or_hangs(tmp_path, monkeypatch, parser):
    monkeypatch.chdir(tmp_path)
    seeds = make_sound_files()[parser]
    Path("inputs").mkdir()
    for number, seed in enumerate(seeds):
        Path(f"inputs/seed{number}").write_bytes(seed)
    words = {word for seed in seeds for word in re.findall(rb"\w{2,}", seed)}
    words |= {b"null", b"true", b"NaN", b"1e999", b"-1", b"2147483648", b"9223372036854775807", b"[]", b"{}"}
    Path("words").write_bytes(b"".join(b'"%s"\n' % word for word in sorted(words)))

    flags = [f"-runs={RUNS}", "-seed=1", "-dict=words", "-timeout=60", "-close_fd_mask=2", "-max_len=4096"]
    flags.append("-malloc_limit_mb=2049")  # a zstd file may ask for a window of 2 GiB, and its buffers
    # AddressSanitizer of clang 14 cannot map its shadow memory under some kernels' address randomisation.
    command = ["setarch", "-R", BUILD / "clang/fuzz", *flags, "inputs"]
    result = subprocess.run(
        command, env=os.environ | {"FUZZ_PARSER": parser}, capture_output=True, errors="replace"
    )
    assert result.returncode == 0, result.stderr[-5000:]
    assert len(seeds) <= int(result.stdout.split()[0]) < RUNS
