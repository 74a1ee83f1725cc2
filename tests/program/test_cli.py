"""The command line: help, usage errors, exit codes and where results go."""

import json
import re
import subprocess

import pytest
from byte_model import encoded, write_model
from program import PROGRAM, assert_fails, records, run

pytestmark = pytest.mark.sanitized


@pytest.fixture
def tokenize(tmp_path):
    """The words of a command that succeeds."""
    (tmp_path / "data.txt").write_text("hi")
    return ["tokenize", "--model", write_model(tmp_path / "model"), "--data", tmp_path / "data.txt"]


def test_version_is_printed():
    assert re.fullmatch(r"ringspan \d+\.\d+\.\d+\n", run("--version").stdout)


def test_every_subcommand_has_help_whose_examples_use_its_own_options():
    names = re.findall(r"^  (\w+)  +[A-Z]", run("--help").stdout, re.MULTILINE)
    assert "tokenize" in names
    for name in names:
        result = run(name, "--help")
        assert (result.returncode, result.stderr) == (0, "")
        listed, examples = (set(re.findall(r"--[\w-]+", part)) for part in result.stdout.split("Examples:"))
        assert examples and examples <= listed


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("", "a subcommand is needed"),
        ("tokenise", "unknown subcommand 'tokenise'"),
        ("tokenize --model .", "--data is required"),
        ("tokenize --mode . --data x", "unknown option '--mode'"),
        ("tokenize --model . --data x --model=.", "--model is given twice"),
        ("tokenize --model --data x", "--model needs a value"),
        ("tokenize --model . --data", "--data needs a value"),
        ("tokenize --model= --data x", "--model has an empty value"),
        ("tokenize --model . --data x y", "'y'"),
    ],
)
def test_bad_usage_is_named(words, phrase):
    assert_fails(run(*words.split()), phrase, "--help")


def test_a_value_may_follow_an_equals_sign(tokenize):
    assert records(run("tokenize", f"--data={tokenize[4]}", f"--model={tokenize[2]}")) == encoded("hi")


def test_control_characters_in_a_message_are_escaped():
    assert_fails(run("é\n\x1b[2J\x9b\udcff\u202e"), r"é\x0a\x1b[2J\xc2\x9b\xff\xe2\x80\xae")


def test_out_is_written_once_and_never_overwritten(tokenize, tmp_path):
    out = tmp_path / "new" / "ids.jsonl"
    assert records(run(*tokenize, "--out", out)) == []
    tokenize[4].write_text("other")
    assert_fails(run(*tokenize, "--out", out), out, "will not be overwritten")
    assert [json.loads(out.read_text())] == encoded("hi")


def test_bad_input_leaves_no_output_file(tokenize, tmp_path):
    tokenize[4].write_bytes(b"\xff")
    assert_fails(run(*tokenize, "--out", tmp_path / "ids.jsonl"), "UTF-8")
    assert not (tmp_path / "ids.jsonl").exists()


def test_output_that_cannot_be_written_is_a_failure_of_the_system(tokenize):
    with open("/dev/full", "w") as full:
        result = subprocess.run([PROGRAM, *tokenize], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1 and "standard output" in result.stderr
