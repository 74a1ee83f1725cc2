"""Past a limit, a file is refused under a cap on memory and time."""

import gzip
import json

import byte_model
import oracle
import pytest
from program import FULL, assert_fails, only_in_full, run, run_limited, sweep

MIB = 1 << 20
CAPS = "-v 1500000 && ulimit -t 60"


@pytest.fixture
def model(tmp_path):
    return byte_model.write_model(tmp_path / "model")


def write_bomb(path, start, repeated, mebibytes=4000):
    """A small file that unpacks to a huge one."""
    member = gzip.compress(repeated * (MIB // len(repeated)))
    path.write_bytes(gzip.compress(start) + member * mebibytes)
    return path


@pytest.mark.parametrize(
    ("name", "start", "repeated", "phrase"),
    [
        ("a.jsonl", b'{"x": ', b"[", "the limit is 256 levels"),
        ("a.jsonl", b'{"text": "a"\n', b'{"text": "b"}\n', "a.jsonl:1: not valid JSON"),
        ("a.jsonl", b'{"text": "', b"word ", "over the limit of 256 MiB"),
        ("a.jsonl", b'{"input_ids": [', b"1,", "1024 MiB in memory"),
        ("a.jsonl", b'{"x": [', b"0.5,", "1024 MiB in memory"),
        ("a.jsonl", b'{"x": [', b"{},", "1024 MiB in memory"),
        ("a.txt", b"", b"a", "no place where its tokens can be cut"),
    ][: None if FULL else 3],
)
def test_data_without_end(model, tmp_path, name, start, repeated, phrase):
    data = write_bomb(tmp_path / name, start, repeated)
    assert_fails(run_limited(CAPS, "tokenize", "--model", model, "--data", data), name, phrase)


@only_in_full
def test_a_word_without_end(model, tmp_path):
    data = write_bomb(tmp_path / "a.txt", b"", b"a", 32)
    assert_fails(run_limited(CAPS, "tokenize", "--model", model, "--data", data), "a single word", "16 MiB")


@pytest.mark.parametrize("flag", ["--docs", "--config", "--model"][: 3 if FULL else 1])
def test_a_small_file_without_end(model, flag):
    path = write_bomb(model / "config.json", b"", b"1\n")
    words = [flag, model if flag == "--model" else path, *["--tokens", 8] * (flag != "--docs")]
    assert_fails(run_limited(CAPS, "plan", "--cp", 2, *words), "holds over 256 MiB")


@sweep(
    name=["num_hidden_layers", "hidden_size", "vocab_size", "intermediate_size", "num_attention_heads"],
    size=[2**31 - 2, 2**62],
)
def test_a_model_of_absurd_size(tiny, tmp_path, name, size):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads((tiny / "config.json").read_text()) | {name: size}))
    data = oracle.write_records(tmp_path / "data.jsonl", oracle.random_records(9))
    words = ["--model", config, "--init", "random", "--data", data, "--out", tmp_path / "out"]
    assert_fails(run_limited(CAPS, "train", *words, "--seq-len", 9, "--steps", 1))


@only_in_full
def test_too_many_lengths(tmp_path):
    lengths = write_bomb(tmp_path / "lengths", b"", b"1\n", 48)
    assert_fails(run_limited(CAPS, "plan", "--cp", 2, "--docs", lengths), "limit of 16777216 documents")


def test_the_deepest_value_is_taken(model, tmp_path):
    for depth, code in [(255, 0), (256, 2)]:
        (tmp_path / "a.jsonl").write_text(f'{{"text": "a", "x": {"[" * depth}1{"]" * depth}}}')
        assert run("tokenize", "--model", model, "--data", tmp_path / "a.jsonl").returncode == code


@pytest.mark.parametrize(
    "large",
    [
        {"text": "ab " * (3_000_000 if FULL else 500_000)},
        {"input_ids": [7, 8.0] * (400_000 if FULL else 150_000)},
        {"text": "a", "x": [{"y": []}] * 60_000},
    ],
    ids=["text", "ids", "objects"],
)
def test_a_record_is_read_whole_or_not_at_all_whatever_the_memory(model, tmp_path, large):
    data = oracle.write_records(tmp_path / "a.jsonl", [{"text": "a"}, large])
    words, refusals = ["tokenize", "--model", model, "--data", data], 0
    least = next(kib for kib in range(10_000, 10**6, 2000) if run_limited(f"-v {kib}", "-h").returncode == 0)
    for kib in range(least + 2000, 10**6, 1000 if FULL else 2500):
        if (result := run_limited(f"-v {kib}", *words)).returncode == 0:
            break
        assert_fails(result, "out of memory", code=1)
        refusals += 1
    assert refusals > 3 and result.stdout == run(*words).stdout


def test_a_record_of_ten_million_ids_takes_under_200_mib(model, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [' + "255, " * 9_999_999 + "7]}")
    words = ["--data", tmp_path / "a.jsonl", "--format", "megatron", "--out", tmp_path / "a.bin"]
    result = run_limited(f"-d {200 * 1024}", "tokenize", "--model", model, *words)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "a.bin").read_bytes() == b"\xff\0" * 9_999_999 + b"\7\0"
