"""Data files as people save them give the clean file's ids, or one line that says what is wrong."""

import bz2
import gzip
import json
import lzma
import os

import pytest
from byte_model import encoded, write_model
from program import FULL, assert_fails, few, records, run

pytestmark = pytest.mark.sanitized

TEXTS = ["première\nligne", "", 'a "quote" \\ud800 \0 😀 \U0002d800 \u2028', "12345678901234567890123\r\n"]
OBJECTS = [{"text": text} for text in TEXTS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in OBJECTS)


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def read(tmp_path, model):
    def read_file(content, name="data.jsonl"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return run("tokenize", "--model", model, "--data", tmp_path / name)

    return read_file


SAVED_FORMS = {
    "clean": LINES,
    "escaped": "\n".join(map(json.dumps, OBJECTS)),
    "crlf": LINES.replace("\n", "\r\n"),
    "blank lines": "\n" + LINES.replace("\n", "\n \t\n"),
    "joined files with marks": "\ufeff" + LINES.replace("\n", "\n\ufeff"),
    "array": json.dumps(OBJECTS),
    "indented array": json.dumps(OBJECTS, indent=2),
    "indented records": "\n".join(json.dumps(record, indent=2) for record in OBJECTS),
    "extra fields": LINES.replace(
        "{", '{"id": 99999999999999999999999, "x": [NaN, Infinity, -Infinity], "labels": null, '
    ),
    "byte order mark": "\ufeff" + LINES,
    "a key given twice": LINES.replace("{", '{"text": "outranked", '),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_records_read_the_same_however_they_were_saved(read, form):
    assert records(read(SAVED_FORMS[form])) == encoded(*TEXTS)


@pytest.mark.parametrize("name", ["a.JSONL", "a.ndjson", "mes données.Json"])
def test_the_ending_marks_records_in_any_case(read, name):
    assert records(read(LINES, name)) == encoded(*TEXTS)


def test_any_other_file_is_one_document(read):
    assert records(read("a\n" + LINES, "a.jsonl.txt")) == encoded("a\n" + LINES)
    assert records(read("", "empty")) == encoded("")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(read, encoding, newline):
    text = "é😀\n\nsecond\n" * 1000
    assert records(read(text.replace("\n", newline).encode(encoding), "a.txt")) == encoded(text)


def test_a_folder_is_walked_in_order_without_hidden_entries(tmp_path, model):
    for name in ["b/2.txt", "b/10.txt", "a.md", "Z", ".hidden", ".git/config", "c.txt"]:
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text(name)
    (tmp_path / "data/b/3.jsonl").write_text(LINES)
    result = run("tokenize", "--model", model, "--data", tmp_path / "data")
    assert records(result) == encoded("Z", "a.md", "b/10.txt", "b/2.txt", *TEXTS, "c.txt")


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda path: None, "holds no document"),
        (os.mkfifo, "pipe"),
        (lambda path: path.symlink_to("."), "links"),
    ],
)
def test_a_folder_that_cannot_be_read_through_is_refused(tmp_path, model, make, phrase):
    (tmp_path / "data").mkdir()
    make(tmp_path / "data/x")
    assert_fails(run("tokenize", "--model", model, "--data", tmp_path / "data"), phrase)


def test_a_missing_file_is_bad_input(tmp_path, model):
    assert_fails(
        run("tokenize", "--model", model, "--data", tmp_path / "gone.txt"), "gone.txt", "No such file"
    )


def test_ids_and_labels_pass_as_they_are_and_need_no_tokenizer(read, model):
    (model / "tokenizer.json").unlink()
    given = [{"input_ids": [0, 255, 7], "labels": [-100, 3, 7]}, {"input_ids": []}, {"input_ids": [9]}]
    assert records(read(json.dumps(given))) == given
    assert_fails(read('{"text": "a"}'), "tokenizer.json", "input_ids")


def test_ids_may_be_written_as_reals_and_outrank_text(read):
    line = '{"text": "a", "input_ids": [5.0, 1e2], "labels": [-1E+2, 2], "attention_mask": [1, 1]}'
    assert records(read(line)) == [{"input_ids": [5, 100], "labels": [-100, 2]}]


def test_a_tab_in_a_string_need_not_be_escaped(read):
    assert records(read('{\t"text":\t"a\tb"}')) == encoded("a\tb")


def test_a_line_may_be_megabytes_long(read):
    given = {"input_ids": list(range(256)) * 2000}
    assert records(read(json.dumps(given))) == [given]


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ('{"input_ids": [1, 256]}', "token id 256 is outside this model's vocabulary (256)"),
        ('{"input_ids": [-100]}', "token id -100"),
        ('{"input_ids": [4294967297]}', "token id 4294967297"),
        ('{"input_ids": [99999999999999999999]}', "99999999999999999999"),
        ('{"input_ids": [1, 2.5]}', "input_ids[1] is 2.5"),
        ('{"input_ids": [NaN]}', "input_ids[0] is NaN"),
        ('{"input_ids": ["1"]}', 'input_ids[0] is "1"'),
        ('{"input_ids": [[1]]}', "input_ids[0] is [1]"),
        ('{"input_ids": "1 2"}', "must be a list"),
        ('{"input_ids": [1, 2], "labels": [2]}', "1 labels for 2 input_ids"),
        ('{"input_ids": [1], "labels": [-1]}', "has the label -100"),
        ('{"input_ids": [1], "labels": [300]}', "label 300"),
        ('{"input_ids": [1, 0], "attention_mask": [1, 0]}', "padding"),
        ('{"text": "a", "labels": [1]}', "labels must go with input_ids"),
        ('{"text": 7}', "text is 7"),
        ('{"text": null}', '"text" or "input_ids"'),
        ('{"messages": []}', "messages"),
        ('"just a string"', "must be an object"),
        ('{"text": "\\ud83d!"}', "is half of a surrogate pair"),
        ('{"text": "\\ude00"}', "is half of a surrogate pair"),
        ('{"text": "cut', "not closed"),
        ('{"text": "a\x1bb"}', "holds a control character"),
        ('{"text": "a", "x": 1e999}', "number too big"),
        ('{"text": "a", "x": NInf}', "not valid JSON"),
        *(
            (f'{{"text": "a", "x": {word}}}', "must be NaN, Infinity or -Infinity")
            for word in ("Inf", "-Inf", "Infe5", "Infinity.5", "-Infinitye1", "-NaN", "NaN.5")
        ),
        ('{"input_ids": [1, 2', "not valid JSON"),
        ("{'text': 'python'}", "not valid JSON"),
        ('{"x": ' + "[" * 300 + "]" * 300 + "}", "too deep"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_record_is_named_with_its_line(read, line, phrase):
    assert_fails(read(f'{{"text": "a"}}\n\n{line}\n{{"text": "b"}}\n'), "data.jsonl:3: ", phrase)


def test_a_record_in_an_array_is_named_with_its_line(read):
    assert_fails(read('[\n{"text": "a"},\n{"text": 7}\n]'), "data.jsonl:3: text is 7")


def test_an_array_cut_anywhere_is_refused(read):
    whole = '[{"text":"\\ud83d\\ude00"},{"input_ids":[12]}]'
    for length in range(0, len(whole), 1 if FULL else 4):
        assert_fails(read(whole[:length]), "data.jsonl")


def test_text_whose_ids_pass_the_models_vocabulary_is_refused(read, model):
    (model / "config.json").write_text('{"vocab_size": 1e2}')
    assert_fails(read("z", "a.txt"), "a.txt: token id 122", "(100)")


@pytest.mark.parametrize("name", few(["data.jsonl"], ["data.txt"]))
@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (gzip.compress(gzip.compress(LINES.encode())), "compressed with gzip"),
        (bz2.compress(LINES.encode()), "bzip2"),
        (lzma.compress(LINES.encode()), "xz"),
        (b"\x28\xb5\x2f\xfd\x04\x58", "zstd stream is cut short"),
        (b"PAR1\x15\x00", "Parquet"),
        (b"a" * 5000 + b"\0", "binary"),
        ("ab".encode("utf-16-le"), "UTF-16 without a byte order mark"),
        *(
            (f"\ufeff{LINES}".encode(f"utf-{bits}-{order}"), f"convert it with iconv -f UTF-{bits} -t UTF-8")
            for bits in (16, 32)
            for order in ("le", "be")
        ),
        ("a\ncafé".encode("latin-1"), ":2: byte 0xE9 is not valid UTF-8"),
        (b"\xed\xa0\x80", "0xED"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_text_is_told_for_what_it_is(read, content, phrase, name):
    assert_fails(read(content, name), name, phrase)
