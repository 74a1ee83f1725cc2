"""ringspan plan and ringspan verify."""

import json
import re
import xml.etree.ElementTree as ElementTree

import numpy as np
import oracle
import pytest
from program import FULL, assert_fails, run, run_limited, sweep
from safetensors.torch import load_file, save_file

LENGTHS = [130, 1, 0, 57, 300, 9]


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "lengths.txt").write_text("".join(f"{n}\n" for n in LENGTHS))
    return tmp_path / "lengths.txt"


def plan(*flags):
    result = run("plan", *flags, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


MASKS = {
    (): lambda q, k: k <= q,
    ("--mask", "full"): lambda q, k: True,
    ("--sliding-window", 20): lambda q, k: (k <= q) & (q - k < 20),
    ("--mask", "full", "--sliding-window", 20): lambda q, k: abs(q - k) < 20,
    ("--sliding-window", 20, "--sink-tokens", 4): lambda q, k: (k <= q) & ((q - k < 20) | (k < 4)),
    ("--block", 16): lambda q, k: k // 16 <= q // 16,
    ("--block", 16, "--sliding-window", 20): lambda q, k: (k // 16 <= q // 16) & (q - k < 20),
}


@sweep(flags=list(MASKS), layout=["contiguous", "zigzag", "zigzag-documents", "balanced"])
def test_counts_are_those_of_the_dense_mask(docs, flags, layout):
    document = np.repeat(range(len(LENGTHS)), LENGTHS)
    position = np.concatenate([np.arange(n) for n in LENGTHS])
    mask = (document[:, None] == document) & MASKS[flags](position[:, None], position)
    ranks = plan("--docs", docs, "--cp", 5, "--layout", layout, "--strategy", "ring", *flags)["ranks"]
    held = [[token for start, end in rank["runs"] for token in range(start, end)] for rank in ranks]
    assert sorted(token for tokens in held for token in tokens) == list(range(sum(LENGTHS)))
    for rank, tokens in zip(ranks, held, strict=True):
        assert rank["pairs"] == mask[tokens].sum()
        assert rank["keys_received"] == np.delete(mask[tokens].any(0), tokens).sum()


def test_head_shapes_come_from_llama_3_the_model_or_flags(tiny):
    for flags, floats in [
        ((), 8 * 128),
        (("--model", tiny), 2 * 10),
        (("--heads", 3, "--head-dim", 7), 3 * 7),
    ]:
        first, _ = plan("--tokens", 100, "--cp", 2, "--layout", "contiguous", "--strategy", "ring", *flags)[
            "ranks"
        ]
        assert first["bytes_sent"] == 2 * 50 * 2 * floats * 4  # keys and values, in each direction


def test_any_architecture_can_be_planned(tmp_path):
    config = {"model_type": "qwen2", "hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "14 heads over 2 of size 64" in run("plan", "--model", tmp_path, "--tokens", 99, "--cp", 3).stdout


def test_thousands_of_ranks_are_planned_in_one_process():
    result = plan(
        "--tokens",
        1 << 24,
        "--cp",
        2048 if FULL else 1024,
        "--sliding-window",
        1024,
        "--layout",
        "balanced",
        "--strategy",
        "ring",
    )
    assert len(result["ranks"]) == (2048 if FULL else 1024) and result["seconds"] > 0
    assert max(rank["keys_received"] for rank in result["ranks"]) == 1023


@pytest.mark.sanitized
def test_the_table_labels_its_predictions_and_follows_the_machine():
    def ring_on_zigzag(*flags):
        text = run("plan", "--tokens", 65536, "--cp", 4, "--layout", "zigzag", *flags).stdout
        assert "Predicted, not measured" in text and re.search(r"\n +3 +16384 +1 +1\.000 ", text)
        return float(re.search(r"\nzigzag +([\d.]+) s", text)[1])

    assert ring_on_zigzag("--flops", 1e12) == pytest.approx(65536**2 / 2 * 32 * 14 * 128 / 4 / 1e12, rel=1e-3)
    assert ring_on_zigzag("--flops", 1e12, "--bandwidth", 1e6, "--ranks-per-node", 2) > 1000


@pytest.mark.sanitized
def test_the_picture_has_a_colour_for_each_rank_and_replaces_nothing(docs, tmp_path):
    path = tmp_path / "plan.svg"
    plan("--docs", docs, "--cp", 5, "--svg", path)
    shapes = ElementTree.parse(path).getroot().findall("{*}path[@fill]")
    assert len({shape.get("fill") for shape in shapes}) == 5
    assert_fails(run("plan", "--tokens", 9, "--cp", 2, "--svg", path), "plan.svg")


def test_the_picture_draws_no_more_than_its_pixels_show(tmp_path):
    (tmp_path / "many.txt").write_text("7\n30\n" * 100_000)
    plan("--docs", tmp_path / "many.txt", "--cp", 8, "--svg", tmp_path / "many.svg")
    assert (tmp_path / "many.svg").stat().st_size < 100_000
    plan("--tokens", 5, "--cp", 1, "--sliding-window", 2, "--svg", tmp_path / "few.svg")
    (shape,) = ElementTree.parse(tmp_path / "few.svg").getroot().findall("{*}path[@fill]")
    assert re.findall(r"M(\d) (\d)H(\d)", shape.get("d")) == [
        (str(max(q - 1, 0)), str(q), str(q + 1)) for q in range(5)
    ]


@pytest.mark.sanitized
def test_lengths_as_people_save_them(docs):
    want = plan("--docs", docs, "--cp", 3)["ranks"]
    docs.write_bytes(" 1.3e2\r\n1.0\r\n\r\n0\r\n57 \r\n3e2\r\n9".encode("utf-8-sig"))
    assert plan("--docs", docs, "--cp", 3)["ranks"] == want


@pytest.mark.parametrize("line", ["-4", "2.5", "1,024", "2.000", "length", "7 8", "nan"])
@pytest.mark.sanitized
def test_what_is_no_length_is_refused(docs, line):
    docs.write_text(f"5\n{line}\n")
    assert_fails(run("plan", "--docs", docs, "--cp", 2), f"lengths.txt:2: '{line}'")


def test_plan_needs_exactly_one_source(docs):
    assert_fails(run("plan", "--cp", 2), "--tokens", "--docs")
    assert_fails(run("plan", "--cp", 2, "--tokens", 5, "--docs", docs), "--tokens", "--docs")


@pytest.mark.parametrize(("flags", "mpi"), [(("--cp", 5, "--strategy", "alltoall"), 0), ((), 3)])
def test_verify_prints_the_largest_differences(tiny, flags, mpi):
    result = run("verify", "--model", tiny, *flags, mpi=mpi)
    assert result.returncode == 0 and result.stdout.endswith("\nok\n"), result.stderr
    assert 0 < float(re.search(r"in a gradient: (\S+)", result.stdout)[1]) < 1e-5
    assert float(re.search(r"in the loss: (\S+)", result.stdout)[1]) < 1e-5


def test_verify_fails_on_numbers_that_cannot_be_compared(tmp_path):
    model = oracle.make_model(tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"][0] = float("inf")
    save_file(weights, model / "model.safetensors")
    result = run("verify", "--model", model, "--cp", 2)
    assert result.returncode == 1 and "differs" in result.stderr


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--tokens 1000 --cp 1000000", ["limit of 16384 ranks", "data parallelism"]),
        ("--tokens 2147483648 --block 2 --cp 2", ["limit of 4194304 slices", "larger blocks"]),
        ("--tokens 1000000 --block 4 --cp 4096", ["limit of 268435456", "fewer ranks"]),
        ("--tokens 2147483648 --block 8192 --sliding-window 9 --cp 16384", ["plan's limit of 131072"]),
        ("--tokens 2147483648 --cp 2 --key-budget 70000", ["key budget", "limit on chunks"]),
        ("--tokens 4194304 --cp 2048 --strategy ring --layout zigzag --key-budget 1100000", ["limit of 64"]),
        ("--docs DOCS --cp 4096 --layout zigzag-documents", ["limit of 128", "balanced"]),
    ],
)
def test_a_size_past_a_limit_is_refused_at_once(tmp_path, flags, phrases):
    (tmp_path / "docs").write_text("10000\n" * 129)
    words = [tmp_path / "docs" if word == "DOCS" else word for word in flags.split()]
    assert_fails(run_limited("-v 400000 && ulimit -t 5", "plan", *words), *phrases)


@pytest.mark.parametrize(
    "flags",
    ["--cp 64 --block 1", "--cp 8 --block 65536", "--cp 4096 --sliding-window 4096"][: None if FULL else 2],
)
def test_the_most_tokens_are_planned_in_little_memory(flags):
    words = ["plan", "--tokens", 2**31, "--json", *flags.split()]
    result = run_limited("-v 1500000 && ulimit -t 120", *words, MALLOC_ARENA_MAX=1)
    assert sum(rank["tokens"] for rank in json.loads(result.stdout)["ranks"]) == 2**31
