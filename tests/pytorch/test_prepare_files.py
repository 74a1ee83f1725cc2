"""The files and folders that `python -m ringspan.prepare` reads."""

# ruff: noqa: F811
import gzip
import io
import json
import math
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from chat_templates import LLAMA
from folder_cases import CARD, FOLDERS, write_folder
from program import FULL
from test_prepare import TOOLS, answered, lines, reference, run, trained, turns, with_call  # noqa: F401

from ringspan._chats import json_records, records
from ringspan._chats.records import read_records
from ringspan._fields import Fields

CHATS = [
    {"messages": turns("é\u2028🙂", "a\r\nb" * 30), "score": -1.5e-3, "ok": True, "id": 10**30},
    {"messages": turns("c", "d")},
]
TEXT = lines(*CHATS)
FILES = {
    "bom, crlf and blank lines": ("\ufeff\n" + TEXT.replace("\n", "\n \n")).replace("\n", "\r\n").encode(),
    "no last line break": TEXT.rstrip().encode(),
    "joined files": "".join("\ufeff" + lines(chat) for chat in CHATS).encode(),
    "indented records": "\n".join(json.dumps(chat, indent=2) for chat in CHATS).encode(),
    "records on one line": " ".join(map(json.dumps, CHATS)).encode(),
    "a line and then an array": (lines(CHATS[0]) + "\ufeff" + json.dumps(CHATS[1:]) + "[]").encode(),
    "array": json.dumps(CHATS).encode(),
    "indented array": json.dumps(CHATS, indent=2).encode(),
    "gzip": gzip.compress(TEXT[:50].encode()) + gzip.compress(TEXT[50:].encode()),
    "zstd": b"".join(
        pyarrow.compress(part.encode(), "zstd", asbytes=True) for part in (TEXT[:50], TEXT[50:])
    ),
}


@pytest.mark.parametrize("form", FILES)
def test_every_form_of_file_gives_the_same_records_wherever_reads_end(tmp_path, monkeypatch, form):
    (tmp_path / "data").write_bytes(FILES[form])
    for block in range(1, 400, 3 if FULL else 37):
        monkeypatch.setattr(json_records, "_BLOCK", block)
        assert [record for _, record in records.read_records(tmp_path / "data", Fields())] == CHATS


def test_records_arrive_before_the_file_is_read(tmp_path):
    (tmp_path / "cut.json.gz").write_bytes(gzip.compress(json.dumps(CHATS * 3000).encode())[:-20])
    assert next(records.read_records(tmp_path / "cut.json.gz", Fields()))[1] == CHATS[0]


WRITERS = {
    "lines": lambda *chats: "".join(json.dumps(chat) + "\n" for chat in chats),
    "array": lambda *chats: json.dumps(chats),
    "indented array": lambda *chats: json.dumps(chats, indent=2),
    "joined arrays": lambda *chats: "".join("\ufeff" + json.dumps([chat]) for chat in chats),
    "lines after an indented record": lambda first, *rest: "\n".join(
        [json.dumps(first, indent=2), *map(json.dumps, rest)]
    ),
}


@pytest.mark.parametrize("form", WRITERS)
def test_numbers_and_escapes_are_read_as_python_reads_them_wherever_reads_end(tmp_path, monkeypatch, form):
    values = [math.nan, math.inf, -math.inf, 10**30, -1.5e-30, "🙂\\ud83d", "\ud83d!", "\ude00", None]
    given = [{"values": values}, 1.25e30, *values]
    (tmp_path / "data").write_text(WRITERS[form](*given))
    for block in range(1, 200):
        monkeypatch.setattr(json_records, "_BLOCK", block)
        assert ascii([record for _, record in read_records(tmp_path / "data", Fields())]) == ascii(given)


def test_a_number_past_the_range_of_a_double_is_harmless_in_metadata(run):
    text = json.dumps([answered() | {"score": 7}]).replace("7", "1e" + "9" * 30)
    assert len(run(text.encode())[0]) == 1


@pytest.mark.parametrize("form", ["lines", "array"])
def test_half_a_surrogate_pair_refuses_only_a_chat_that_has_it_in_its_text(run, form):
    text = WRITERS[form](answered(content="\ud83d!"), answered() | {"title": "\ud83d"})
    rows, error = run(text.encode(), "--skip-refused")
    assert len(rows) == 1 and "half of a surrogate pair" in error and "(1 more skipped)" in error


def test_a_chat_that_is_nested_too_deeply_can_be_skipped(run):
    deep = json.dumps(answered(notes=7)).replace("7", "[" * 700 + "]" * 700)
    rows, error = run((deep + lines(answered())).encode(), "--skip-refused")
    assert len(rows) == 2 or "skipped chats.jsonl:1: the record is nested too deeply" in error


def test_records_are_named_by_their_line_wherever_reads_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").write_text('\n{"a":\n1} {}\n\n[{},\n{\n}\n,\n{},\n]\n[{}]')
    expected = ["2", "3", "5: record 1", "6: record 2", "9: record 3", "11: record 1"]
    for block in range(1, 40):
        monkeypatch.setattr(json_records, "_BLOCK", block)
        assert [where.removeprefix("data:") for where, _ in read_records(Path("data"), Fields())] == expected


def test_a_long_record_takes_few_reads_and_a_long_file_small_ones(monkeypatch):
    def read_sizes(*given):
        file = mock.Mock(wraps=io.StringIO(json.dumps(given)))
        assert len(list(json_records.read_json(Path("data"), file))) == len(given)
        return [call.args[0] for call in file.read.call_args_list]

    monkeypatch.setattr(json_records, "_BLOCK", 100)
    assert len(read_sizes([0] * 100_000)) < 20
    assert max(read_sizes(*[{"a": 0}] * 1000)) == 100


@pytest.mark.parametrize("form", ["lines", "array"])
def test_a_record_has_a_limit_and_a_file_has_none(run, monkeypatch, form):
    write = WRITERS[form]
    monkeypatch.setattr(json_records, "_BLOCK", 50)
    monkeypatch.setattr(json_records, "_LONGEST", 500)
    assert len(run(write(*[answered()] * 20).encode())[0]) == 20
    assert "over the limit of 500" in run(write(answered(content="b" * 600)).encode(), status=2)[1]


DAMAGED = {
    "chats.jsonl:3: not JSON": (TEXT + '{"messages": [\n' + TEXT).encode(),
    "chats.jsonl:2: the record has no end": TEXT[:-9].encode(),
    "chats.jsonl:1: the array has no end": json.dumps(CHATS)[:-1].encode(),
    "chats.jsonl:1: record 2: ": json.dumps([answered(), {}]).encode(),
    "chats.jsonl:2: byte 0xe9 is not UTF-8": ("\n" + lines(answered(content="é"))).encode("latin-1"),
    "half of a surrogate pair; remove": json.dumps([answered(content="\ud83d!")]).encode(),
    "chats.jsonl:1: byte 0xff is not UTF-8 text; save the file as UTF-8": TEXT.encode("utf-16"),
    "chats.jsonl:1: byte 0x00 is not UTF-8": json.dumps(CHATS).encode("utf-32-le"),
    "chats.jsonl:2: not JSON (Expecting value on line 3, before 'nan}]')": b'[\n{"a":\nnan}]',
    "chats.jsonl:2: not JSON (Expecting ',' on line 2": f"[{json.dumps(answered())}\n{{}}]".encode(),
    "chats.jsonl:1: not JSON (Invalid control character": b'["a\tb"]',
    "chats.jsonl:1: not JSON (Expecting value on line 1, before '// exp": b"// exported\n" + TEXT.encode(),
    "nested too deeply": b"[" * 100_000,
    "has a huge number": b'{"a": ' + b"1" * 5000 + b"}",
    "ended before": FILES["gzip"][:-9],
    "cut or damaged": FILES["zstd"][:-9],
    "chats.jsonl: cannot be read": b"PAR1 and no more",
    "no chat to train on": b"",
}
if FULL:
    DAMAGED["over the limit of 67108864"] = gzip.compress(b'{"a": "') + gzip.compress(b"a" * (1 << 24)) * 1000


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_is_refused_and_leaves_no_output(run, tmp_path, cause):
    assert cause in run(DAMAGED[cause], "--out", "out.jsonl", status=2)[1]
    assert [path.name for path in tmp_path.iterdir()] == ["chats.jsonl"]


def test_the_fields_that_parquet_fills_with_null_do_not_reach_the_template(run):
    chats = [
        {"messages": with_call(arguments), "tools": TOOLS} for arguments in ({"cp": 2}, {"layout": "zigzag"})
    ]
    chats.append(answered())
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), "chats.parquet", row_group_size=2)
    rows, error = run(Path("chats.parquet"), template=LLAMA)
    assert [row["input_ids"] for row in rows] == [reference(LLAMA, **chat) for chat in chats]
    assert "chats.parquet: row 2" in error


def test_a_folder_gives_its_data_files_in_order(run):
    for name in ("b.jsonl", "a/z.JSON", ".hidden.jsonl", "README.md"):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(lines(answered(content=name)))
    rows, _ = run(Path("data"))
    assert [trained(row) for row in rows] == [["a/z.JSON<|im_end|>"], ["b.jsonl<|im_end|>"]]
    assert "absent: No such file" in run(Path("absent"), status=2)[1]


@pytest.mark.parametrize(("names", "expected"), FOLDERS, ids=str)
def test_a_folder_is_read_as_a_dataset(run, names, expected):
    folder = write_folder(Path("test data"), names, lambda name: lines(answered(content=name)))
    if isinstance(expected, str):
        assert expected in run(folder, status=2)[1]
        assert len(run(folder, "--split", "all")[0]) == len(names)
    else:
        assert [trained(row) for row in run(folder)[0]] == [[f"{name}<|im_end|>"] for name in expected]


def test_splits_that_only_the_dataset_card_knows_are_not_mixed(run):
    folder = write_folder(Path("data"), ["a.jsonl", "b.jsonl", "README.md"], lambda name: CARD)
    assert "README.md has splits" in run(folder, status=2)[1]
