"""Megatron's .bin and .idx, against a reader and a writer that share nothing with the program's."""

import json
import struct
from itertools import accumulate, chain, pairwise

import pytest
from byte_model import encoded, write_model
from program import FULL, assert_fails, records, run, run_limited

pytestmark = pytest.mark.sanitized

TYPES = {1: "B", 2: "b", 3: "h", 4: "i", 5: "q", 8: "H"}
HEADER = struct.Struct("<9sQBQQ")

DOCUMENTS = [[[1, 2], [], [3]], [], [[127, 0] * 5000], [[4]]]  # each is a list of sequences
EXPECTED = [{"input_ids": list(chain(*sequences))} for sequences in DOCUMENTS]


def pack(letter, values):
    return struct.pack(f"<{len(values)}{letter}", *values)


def write_pair(prefix, documents=DOCUMENTS, code=8, **changes):
    """`changes` replace parts of the index."""
    sequences = list(chain(*documents))
    packed = [pack(TYPES[code], sequence) for sequence in sequences]
    index = {
        "magic": b"MMIDIDX\0\0",
        "version": 1,
        "type": code,
        "sequences": len(sequences),
        "count": len(changes.get("boundaries", [0, *documents])),
        "lengths": list(map(len, sequences)),
        "offsets": [0, *accumulate(map(len, packed))][:-1],
        "boundaries": [0, *accumulate(map(len, documents))],
        "modes": [],
    } | changes
    values = list(index.values())
    prefix.with_name(prefix.name + ".bin").write_bytes(b"".join(packed))
    prefix.with_name(prefix.name + ".idx").write_bytes(
        HEADER.pack(*values[:5]) + b"".join(map(pack, "iqqb", values[5:]))
    )
    return prefix


def read_pair(prefix):
    index, ids = prefix.with_suffix(".idx").read_bytes(), prefix.with_suffix(".bin").read_bytes()
    magic, version, code, count, boundaries = HEADER.unpack_from(index)
    assert (magic, version) == (b"MMIDIDX\0\0", 1)
    values = struct.unpack(f"<{count}i{count}q{boundaries}q", index[HEADER.size :])
    sequences = [
        struct.unpack_from(f"<{values[i]}{TYPES[code]}", ids, values[count + i]) for i in range(count)
    ]
    return code, [{"input_ids": list(chain(*sequences[a:b]))} for a, b in pairwise(values[2 * count :])]


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def tokenize(model):
    return lambda data, *flags: run("tokenize", "--model", model, "--data", data, *flags)


@pytest.mark.parametrize("code", TYPES)
def test_each_integer_type_is_read_and_checked(tmp_path, tokenize, code):
    assert records(tokenize(write_pair(tmp_path / "a", code=code))) == EXPECTED
    extreme = {"B": 255, "b": -128, "h": -32768, "i": 2**31 - 1, "q": 2**32 + 1, "H": 65535}[TYPES[code]]
    (tmp_path / "model/config.json").write_text('{"vocab_size": 200}')
    result = tokenize(write_pair(tmp_path / "a", [[[1]], [[extreme]]], code))
    assert_fails(result, f"a.bin:2: token id {extreme} is outside")


@pytest.mark.parametrize("ending", ["", ".bin", ".idx"])
def test_a_pair_goes_by_either_name_or_their_prefix(tmp_path, tokenize, ending):
    assert records(tokenize(f"{write_pair(tmp_path / 'a.text_document')}{ending}")) == EXPECTED


def test_a_folder_gives_each_pair_once_and_none_stays_open(tmp_path, model):
    (tmp_path / "data").mkdir()
    for i in range(100):
        write_pair(tmp_path / f"data/{i:02}", [[[i]]])
    (tmp_path / "data/lone.bin").write_text("text")
    (tmp_path / "data/other.idx").write_text("more")
    result = run_limited("-n 20", "tokenize", "--model", model, "--data", tmp_path / "data")
    assert records(result) == [{"input_ids": [i]} for i in range(100)] + encoded("text", "more")


def test_documents_may_lie_in_any_order_and_have_the_mode_of_text(tmp_path, tokenize):
    prefix = write_pair(tmp_path / "a", [[[1]], [[2]]], offsets=[2, 0], modes=[0, 0])
    assert records(tokenize(prefix)) == [{"input_ids": [2]}, {"input_ids": [1]}]


def test_ids_that_no_document_holds_are_refused(tmp_path, tokenize):
    assert_fails(tokenize(write_pair(tmp_path / "a", [[[1, 2, 3]]], lengths=[1])), "the last 4 bytes")


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"magic": b"TNTIDX\0\0"}, "does not start with MMIDIDX"),
        ({"version": 2}, "version 2"),
        *(({"type": code}, "no integer type") for code in [0, 6, 7, 9]),
        ({"type": 5}, "sequence 0"),
        ({"sequences": 2**62}, "cut short"),
        ({"count": 2**61 + 3}, "cut short"),
        ({"count": 2}, "8 bytes follow"),
        ({"lengths": [2, -1, 1]}, "length -1"),
        ({"lengths": [2, 1, 2**31 - 1]}, "a.bin has 8 bytes"),
        ({"offsets": [0, 4, -2]}, "offset -2"),
        ({"offsets": [0, 4, 5]}, "offset 5"),
        ({"offsets": [0, 4, 2**63 - 2]}, "a.bin has 8 bytes"),
        ({"offsets": [0, 6, 4]}, "sequence 1 does not follow"),
        ({"boundaries": [1, 2, 3]}, "index 0 is 1"),
        ({"boundaries": [0, 2, 1, 3]}, "index 2 is 1"),
        ({"boundaries": [0, 2, 4]}, "index 2 is 4"),
        ({"boundaries": [0, 2]}, "only 2 of its 3"),
        ({"boundaries": []}, "only 0 of its 3"),
        ({"modes": [0, 1, 0]}, "multimodal"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_index_is_refused(tmp_path, tokenize, changes, phrase):
    assert_fails(tokenize(write_pair(tmp_path / "a", [[[1, 2], [3]], [[4]]], **changes)), phrase)


@pytest.mark.parametrize("name", ["a.bin", "a.idx"])
def test_a_file_cut_anywhere_is_refused(tmp_path, tokenize, name):
    prefix = write_pair(tmp_path / "a", [[[1, 2], [3]], [[4]]])
    whole = (tmp_path / name).read_bytes()
    for length in range(len(whole) - 1, -1, -1 if FULL else -7):
        (tmp_path / name).write_bytes(whole[:length])
        assert_fails(tokenize(prefix), name, "cut short")


@pytest.mark.parametrize(("gone", "left"), [(".bin", ".idx"), (".idx", ".bin")])
def test_a_half_asks_for_the_other(tmp_path, tokenize, gone, left):
    prefix = write_pair(tmp_path / "a")
    prefix.with_suffix(gone).unlink()
    assert_fails(tokenize(prefix), f"a{gone}: No such file")
    assert_fails(tokenize(prefix.with_suffix(left)), f"{gone} beside it")


@pytest.mark.parametrize(("vocabulary", "code", "out"), [(65499, 8, "a.bin"), (65500, 4, "a")])
def test_tokenize_writes_a_pair(tmp_path, model, tokenize, vocabulary, code, out):
    given = [*EXPECTED, {"input_ids": [vocabulary - 1]}]
    (model / "config.json").write_text(json.dumps({"vocab_size": vocabulary}))
    (tmp_path / "a.json").write_text(json.dumps(given))
    assert (
        records(tokenize(tmp_path / "a.json", "--format", "megatron", "--out", tmp_path / "new" / out)) == []
    )
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["a.bin", "a.idx"]
    assert read_pair(tmp_path / "new/a") == (code, given)


@pytest.mark.parametrize("taken", ["b.bin", "b.idx"])
def test_neither_half_is_overwritten(tmp_path, tokenize, taken):
    (tmp_path / taken).write_text("mine")
    result = tokenize(write_pair(tmp_path / "a"), "--format", "megatron", "--out", tmp_path / "b.bin")
    assert_fails(result, taken, "will not be overwritten")
    assert [path.read_text() for path in tmp_path.glob("b.*")] == ["mine"]


def test_a_pair_that_cannot_be_finished_leaves_nothing(tmp_path, model):
    flags = [
        "--data",
        write_pair(tmp_path / "a", [[[1]]] * 200),
        "--format",
        "megatron",
        "--out",
        tmp_path / "b",
    ]
    assert_fails(run_limited("-f 1", "tokenize", "--model", model, *flags), "b.idx", code=1)
    assert not list(tmp_path.glob("b*"))


@pytest.mark.parametrize(
    "record", [{"input_ids": [1], "labels": [1]}, {"prompt_ids": [1], "response_ids": [2]}]
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, tokenize, record):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' + json.dumps(record))
    result = tokenize(tmp_path / "a.jsonl", "--format", "megatron", "--out", tmp_path / "b.bin")
    assert_fails(result, "a.jsonl:2: ", "keep it in JSON Lines")
    assert not list(tmp_path.glob("b*"))


def test_the_flag_chooses_the_format_and_the_name_does_not(tmp_path, tokenize):
    prefix = write_pair(tmp_path / "a")
    assert "--format megatron" in tokenize(prefix, "--out", tmp_path / "b.bin").stderr
    assert list(map(json.loads, (tmp_path / "b.bin").read_text().splitlines())) == EXPECTED
    assert_fails(tokenize(prefix, "--format", "megatron"), "--out NAME.bin")
