"""Data is read as a stream: compressed, across the edges of blocks, and in less memory than it takes."""

import gzip
import json
import random
import struct
import subprocess
from array import array

import pytest
from byte_model import TOKENIZER, encoded, write_model
from program import FULL, PROGRAM, assert_fails, only_in_full, records, run, run_limited
from test_tokenizer import STYLES, in_style, made_up_texts, template
from tokenizers import Tokenizer

BLOCK = 2**16
PART = 2**21  # a longer text is cut

TEXTS = [random.Random(i).randbytes(i).hex() + "é" for i in range(400)]
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def read(tmp_path, model):
    def read_file(content, name="data.jsonl"):
        (tmp_path / name).write_bytes(content)
        return run("tokenize", "--model", model, "--data", tmp_path / name)

    return read_file


def zstd(content, *flags):
    return subprocess.run(["zstd", "-c", *flags], input=content, capture_output=True, check=True).stdout


def skippable(content):
    return struct.pack("<II", 0x184D2A53, len(content)) + content


def in_frames(compress):
    return lambda content: b"".join(map(compress, [content[:1001], b"", content[1001:]]))


COMPRESSORS = {
    "a.jsonl.gz": gzip.compress,
    "members.JSON.GZ": in_frames(gzip.compress),
    "padded.jsonl.gz": lambda content: gzip.compress(content) + bytes(2 * BLOCK),
    "gzip-by-signature.jsonl": gzip.compress,
    "a.jsonl.zst": zstd,
    "frames.ndjson.zstd": in_frames(zstd),
    "skippable.jsonl.zst": in_frames(lambda content: skippable(b"size") + zstd(content)),
    "long.jsonl.zst": lambda content: zstd(content, "--long=31"),
    "unpacked-on-download.jsonl.gz": bytes,
}


@pytest.mark.sanitized
@pytest.mark.parametrize("name", COMPRESSORS)
def test_compressed_records_read_the_same(read, name):
    assert records(read(COMPRESSORS[name](LINES), name)) == encoded(*TEXTS)


@pytest.mark.sanitized
@pytest.mark.parametrize("compress", [gzip.compress, zstd])
@pytest.mark.parametrize("length", [0, BLOCK, 3 * BLOCK + 1])
def test_compressed_text_is_one_document(read, compress, length):
    assert records(read(compress(b"a" * length), "a.txt.gz")) == encoded("a" * length)


@pytest.mark.sanitized
@pytest.mark.parametrize(("kind", "compress"), [("gzip", gzip.compress), ("zstd", zstd)])
def test_a_cut_or_corrupt_stream_is_told_as_that(read, kind, compress):
    whole = compress(LINES)
    for length in [4, 11, len(whole) // 2, len(whole) - 1]:
        assert_fails(read(whole[:length]), f"data.jsonl: the {kind} stream is cut short")
    assert_fails(read(whole + b"and more"), f"the {kind} stream is corrupt")
    for at in [*range(100, len(whole), 499 if FULL else 19999), len(whole) - 1]:
        assert_fails(read(whole[:at] + bytes([whole[at] ^ 255]) + whole[at + 1 :]), f"the {kind} stream is c")


@pytest.mark.sanitized
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_pipe_is_read(model, compress):
    command = [PROGRAM, "tokenize", "--model", model, "--data", "/dev/stdin"]
    result = subprocess.run(command, input=compress(b"a\nb"), capture_output=True, check=True)
    assert [json.loads(result.stdout)] == encoded("a\nb")


def across_edges(unit):
    """With a unit of odd length, each of its bytes in turn comes last in a block."""
    unit += " " * (1 - len(unit.encode()) % 2)
    return unit * (BLOCK + 1)


@pytest.mark.sanitized
def test_characters_and_line_ends_may_straddle_blocks(read):
    text = across_edges("😀\r\né\r")
    assert records(read(text.encode(), "a.txt")) == encoded(text.replace("\r\n", "\n").replace("\r", "\n"))


@pytest.mark.sanitized
@pytest.mark.parametrize("separator", [",", ",\r\n", "", "\r\n\ufeff"] if FULL else [",", "\r\n\ufeff"])
def test_records_may_straddle_blocks(read, separator):
    record = r'{"x":[true,-1.5e3,99999999999999999999],"text":"\\\",}\ud83d\ude00é\\"}'
    length = len((record + separator).encode())
    pad = " " * ((BLOCK + 1 - length * (BLOCK // length)) % length)
    # Each block starts one byte earlier in a record than the last did.
    block = (record + separator) * (BLOCK // length) + pad
    content = (block * length + record).encode()
    result = read(b"[" + content + b"]" if "," in separator else content)
    assert result.stdout == (json.dumps(*encoded(json.loads(record)["text"])) + "\n") * (
        BLOCK // length * length + 1
    )


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        (b"\xff", "byte 0xFF"),
        (b'{"text": 7}', "text is 7"),
        (b'{"text": "cut\n', "not valid JSON: a string is not closed"),
        (
            b'{"input_ids": [' + b"1,\n" * BLOCK + b"x]}",
            f"not valid JSON: invalid value on line {401 + BLOCK}",
        ),
        (b'{"input_ids": [' + b"1," * BLOCK, "not valid JSON: the file ends too soon"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_lines_are_counted_across_blocks(read, line, phrase):
    assert_fails(read(gzip.compress(LINES + line)), f"data.jsonl:401: {phrase}")


def long_text(kind):
    generator = random.Random(3)
    if kind == "mixed":
        unit = "".join(made_up_texts(3000)).replace("\r", "").replace("\0", "")
    elif kind == "without spaces":
        unit = "".join(generator.choices(["日本語", "한국어", "。", "2024", "7", "\n"], k=9999))
    else:  # how this splits depends on where it starts
        unit = "0" * (PART + 9999) + " and the end"
    return "x" + unit * ((3 if FULL else 1) * PART // len(unit.encode()) + 1)


LONG_TEXTS = [(style, kind) for style in STYLES for kind in ["mixed", "without spaces", "one number"]]


@pytest.mark.parametrize(("style", "kind"), LONG_TEXTS if FULL else [("unusual", "mixed")])
def test_a_long_text_has_the_ids_of_the_reference(read, model, style, kind):
    description, text = json.dumps(in_style(style)), long_text(kind)
    (model / "config.json").unlink()
    (model / "tokenizer.json").write_text(description)
    (record,) = records(read(text.encode(), "a.txt"))
    (expected,) = Tokenizer.from_str(description).encode_batch_fast([text])
    assert array("i", record["input_ids"]) == array("i", expected.ids)


@only_in_full
@pytest.mark.parametrize(
    ("kind", "single"),
    [("without spaces", "<s> $A <left>"), ("one number", "<s> $A"), ("mixed", "$A <s> $A")],
)
def test_a_long_text_has_the_ids_that_it_has_as_a_record(read, model, kind, single):
    description, text = in_style("llama3"), long_text(kind)
    description["post_processor"] = json.loads(template(single).__getstate__())
    (model / "config.json").unlink()
    (model / "tokenizer.json").write_text(json.dumps(description))
    in_parts, whole = read(text.encode(), "a.txt"), read(json.dumps({"text": text}).encode())
    assert (in_parts.returncode, in_parts.stdout == whole.stdout) == (0, True)


MEMORY = 16 << 20
LONG_TOKEN = "<" + "x" * 12 + ">"  # keeps the text quick to encode
RECORD = b'{"input_ids": [1, 2], "unread": "' + b"x" * (60 if FULL else 400) + b'"}'
LARGE_FILES = {  # a start, what is repeated, an end, and the ids of what is repeated
    "a.txt.gz": (b"", LONG_TOKEN.encode() * 8 + b"a ", b"", [256] * 8 + [97, 32]),
    "one-line.json.gz": (b"[", RECORD + b",", b"]", [1, 2]),
    **({"lines.jsonl.gz": (b"", RECORD + b"\n", b"", [1, 2])} if FULL else {}),
}


@pytest.mark.parametrize("name", LARGE_FILES)
def test_data_may_be_several_times_the_memory(tmp_path, model, name):
    start, unit, end, ids = LARGE_FILES[name]
    times = (10 if FULL else 2) * MEMORY // len(unit)
    (tmp_path / name).write_bytes(gzip.compress(start + unit * times + end, compresslevel=1))
    (model / "config.json").write_text('{"vocab_size": 257}')
    added = {"added_tokens": [{"id": 256, "content": LONG_TOKEN}]}
    (model / "tokenizer.json").write_text(json.dumps(TOKENIZER | added))
    flags = ["--model", model, "--data", tmp_path / name, "--format", "megatron", "--out", tmp_path / "a.bin"]
    assert records(run_limited(f"-d {MEMORY // 1024}", "tokenize", *flags, TMPDIR=tmp_path)) == []
    assert array("H", (tmp_path / "a.bin").read_bytes()) == array("H", ids) * times
    assert not list(tmp_path.glob("ringspan-*"))


@pytest.mark.sanitized
def test_a_temporary_folder_without_space_is_named(tmp_path, model):
    (tmp_path / "a.txt").write_text("a" * 600_000)
    arguments = ["tokenize", "--model", model, "--data", tmp_path / "a.txt"]
    assert_fails(run_limited("-f 100", *arguments, TMPDIR=tmp_path), f"in {tmp_path}: ", "TMPDIR", code=1)
    assert_fails(run(*arguments, env={"TMPDIR": tmp_path / "gone"}), "gone", "TMPDIR", code=1)
