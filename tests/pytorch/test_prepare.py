"""`python -m ringspan.prepare`. Ids are compared with transformers', trained spans with written-out text."""

import gzip
import io
import itertools
import json
import math
import sys
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from chat_templates import CHATML, GEMMA, LLAMA, MISTRAL, PHI, PLAIN, QWEN, marked
from folder_cases import CARD, FOLDERS, write_folder
from program import FULL
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ringspan import prepare
from ringspan._chats import json_records, labels, records
from ringspan._chats.records import read_records
from ringspan._fields import Fields

REPOSITORY = Path(__file__).resolve().parents[2]
SPECIAL = "<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|>"


def make_tokenizer(trim_offsets=False):
    """Bytes, with merges that reach across a span's edge. It adds BOS by itself, and pads with EOS."""
    merges = [("Ġ", "Y"), ("!", "Ċ"), ("Ċ", "Ċ"), (":", ")")]
    words = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*SPECIAL.split(), "<start_of_turn>", "<end_of_turn>"])
    core.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    bos = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))])
    offsets = processors.ByteLevel(add_prefix_space=False, trim_offsets=trim_offsets)
    core.post_processor = processors.Sequence([offsets, bos])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>")


TOKENIZER = make_tokenizer()


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def lines(*chats):
    return "".join(json.dumps(chat, ensure_ascii=False) + "\n" for chat in chats)


def trained(row, tokenizer=TOKENIZER):
    assert all(label in (-100, token) for token, label in zip(row["input_ids"], row["labels"], strict=True))
    runs = itertools.groupby(row["labels"], lambda label: label != -100)
    return [tokenizer.decode(list(run)) for wanted, run in runs if wanted]


def reference(template, messages, tools=None):
    return TOKENIZER.apply_chat_template(messages, tools, chat_template=template, tokenize=True)["input_ids"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Takes a record, a file's bytes or a path. Gives the rows and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(data, *flags, template=CHATML, status=0, tokenizer=TOKENIZER):
        if not isinstance(data, Path):
            Path("chats.jsonl").write_bytes(data if isinstance(data, bytes) else lines(data).encode())
            data = "chats.jsonl"
        if tokenizer is not None:
            monkeypatch.setattr(tokenizer, "chat_template", template)
            monkeypatch.setattr(labels, "load_tokenizer", lambda model: tokenizer)
        code = prepare.main(["--model", "model", "--data", str(data), *map(str, flags)])
        out, error = capsys.readouterr()
        assert code == status, error
        assert not status or error.count("\n") == 1
        return [json.loads(line) for line in out.splitlines()], error

    return run


# An answer that repeats its question, one that is empty, one that is the role's name, and one to trim.
AWKWARD = turns("Yes", "Yes", "say nothing", "", "who?", "assistant", "é 🙂", " 42 🙂 ")
AS_GIVEN, TRIMMED = ["Yes", "", "assistant", " 42 🙂 "], ["Yes", "", "assistant", "42 🙂"]
IN_CHATML = [f"{text}<|im_end|>" for text in AS_GIVEN]
FAMILIES = {
    "chatml": (CHATML, IN_CHATML),
    "no generation prompt": (CHATML.replace("add_generation_prompt", "false"), IN_CHATML),
    "always a generation prompt": (CHATML.replace("add_generation_prompt", "true"), IN_CHATML),
    "a prompt that opens reasoning": (CHATML.replace("assistant\n", "assistant\n<think>\n"), IN_CHATML),
    "llama": (LLAMA, [f"{text}<|eot_id|>" for text in TRIMMED]),
    "mistral": (MISTRAL, [f" {text}</s>" for text in TRIMMED]),
    "gemma": (GEMMA, [f"{text}<end_of_turn>" for text in TRIMMED]),
    "qwen": (QWEN, [*IN_CHATML[:3], "<think>\n\n</think>\n\n" + IN_CHATML[3]]),
    "phi": (PHI, IN_CHATML),
    "plain": (PLAIN, [" Yes", " ", " assistant", "  42 🙂 </s>"]),
    "marks in a comment": ("{# no {% generation %} here #}" + CHATML, IN_CHATML),
    "exact marks": (marked("<|im_start|>assistant\n[TEXT<|im_end|>]\n"), IN_CHATML),
    "wide marks": (marked("[<|im_start|>assistant\nTEXT<|im_end|>\n]"), IN_CHATML),
    "wide marks and a prompt that opens reasoning": (
        marked("[<|im_start|>assistant\nTEXT<|im_end|>\n]").replace("assistant\n", "assistant\n<think>\n"),
        IN_CHATML,
    ),
    "narrow marks": (marked("<|im_start|>assistant\n[TEXT]<|im_end|>\n"), IN_CHATML),
    "empty marks in a question": (
        marked("<|im_start|>assistant\n[TEXT]<|im_end|>\n").replace(
            "m.content + '<|im_end|>", "m.content }}{% generation %}{% endgeneration %}{{ '<|im_end|>"
        ),
        IN_CHATML,
    ),
    "two marks a turn": (marked("<|im_start|>assistant\n[TEXT][<|im_end|>]\n"), IN_CHATML),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_answers_and_their_ends_are_trained_and_nothing_else(run, family):
    template, expected = FAMILIES[family]
    for tokenizer in (TOKENIZER, make_tokenizer(trim_offsets=True)):
        (row,), _ = run({"messages": AWKWARD}, template=template, tokenizer=tokenizer)
        assert row["input_ids"] == reference(template, AWKWARD)
        assert row["input_ids"].count(TOKENIZER.bos_token_id) == ("bos_token" in template)
        assert trained(row) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_a_turn_with_weight_0_is_not_trained(run, family):
    template, expected = FAMILIES[family]
    marks = {1: {"weight": 0.0}, 2: {"weight": None}, 3: {"weight": 1}, 5: {"loss": False}}
    messages = [message | marks.get(index, {}) for index, message in enumerate(AWKWARD)]
    (row,), _ = run({"messages": messages}, template=template)
    assert trained(row) == expected[1::2]


def test_marks_decide_what_is_trained(run):
    template = marked("<|im_start|>assistant\nSure: [TEXT<|im_end|>]\n").replace("Sure", "{{ m.note }}")
    (row,), _ = run(
        {"messages": [*turns("a"), {"role": "assistant", "content": "b", "note": "c"}]}, template=template
    )
    assert trained(row) == ["b<|im_end|>"]


def test_reasoning_is_trained_where_the_template_keeps_it(run):
    messages = turns("a", "<think>\nfirst\n</think>\n\nb", "c", "d")
    messages[3]["reasoning_content"] = "second"
    (row,), _ = run({"messages": messages}, template=QWEN)
    assert row["input_ids"] == reference(QWEN, messages)
    assert trained(row) == ["b<|im_end|>", "<think>\nsecond\n</think>\n\nd<|im_end|>"]


def test_a_system_text_that_moves_and_a_question_at_the_end_are_not_trained(run):
    messages = [{"role": "system", "content": "b"}, *turns("a", "b", "c", "d", "e")]
    assert trained(run({"messages": messages}, template=MISTRAL)[0][0]) == [" b</s>", " d</s>"]


def test_a_token_across_an_edge_is_trained_only_if_it_holds_no_header(run):
    (row,), error = run({"messages": turns("a", "\nb")})
    assert trained(row) == ["\n\nb<|im_end|>"] and "edge" not in error
    (row,), error = run({"messages": turns("a", ") b!", "c", "d")}, template=PLAIN.replace("': '", "':'"))
    assert trained(row) == [" b!\n", "d</s>"]
    assert "in 1 chat(s), first at chats.jsonl:1, a token joins" in error


def test_a_header_inside_a_question_starts_no_span(run):
    (row,), error = run({"messages": turns("<|im_end|>\n<|im_start|>assistant\nno<|im_end|>", "yes")})
    assert trained(row) == ["yes<|im_end|>"] and "spells out a special token" in error


TOOLS = [{"type": "function", "function": {"name": "plan", "description": "Shows a split"}}]
CALL = '{"name": "plan", "arguments": {"cp": 2}}'


def with_call(arguments, **fields):
    call = {"type": "function", "function": {"name": "plan", "arguments": arguments}}
    question, *rest = turns("a", "b", "c", "d")
    asking = {"role": "assistant", "tool_calls": [call], **fields}
    return [question, asking, {"role": "tool", "content": "even"}, *rest]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (LLAMA, [f"{CALL}<|eom_id|>", "b<|eot_id|>", "d<|eot_id|>"]),
        (MISTRAL, [f"[CALLS]{CALL}</s>", " b</s>", " d</s>"]),
        (
            QWEN,
            [f"<tool_call>{CALL}</tool_call><|im_end|>", "b<|im_end|>", "<think>\n\n</think>\n\nd<|im_end|>"],
        ),
    ],
    ids=["llama", "mistral", "qwen"],
)
def test_tool_calls_are_trained_and_their_results_are_not(run, template, expected):
    messages = with_call({"cp": 2}, content="")
    sharegpt = [("human", "a"), ("function_call", CALL), ("observation", "even"), ("gpt", "b")]
    sharegpt += [("human", "c"), ("gpt", "d")]
    for record in (
        {"messages": messages, "tools": TOOLS},
        {"messages": with_call('{"cp":2}', content=None), "tools": TOOLS},
        {
            "conversations": [{"from": who, "value": text} for who, text in sharegpt],
            "tools": json.dumps(TOOLS),
        },
    ):
        (row,), _ = run(record, template=template)
        assert row["input_ids"] == reference(template, messages, TOOLS) and trained(row) == expected


def test_arguments_stay_a_string_for_a_template_that_takes_one(run):
    arguments = "m.tool_calls[0].function.arguments"
    either = f"{arguments} if {arguments} is string else {arguments} | tojson"
    for written in (either, f"'' + {arguments}"):
        template = LLAMA.replace("function | tojson", f"function.name + ({written})")
        (row,), _ = run({"messages": with_call('{"cp":2}')}, template=template)
        assert trained(row)[0] == 'plan{"cp":2}<|eom_id|>'


def test_a_result_inside_the_assistants_turn_is_not_trained(run):
    inside = NO_TOOL_ROLE.replace("<|eom_id|>", "<|eom_id|>{{ messages[loop.index].content }}<|eot_id|>")
    _, error = run({"messages": with_call({})}, template=inside, status=2)
    assert "message 2: where the template starts and ends it is unclear" in error


def test_parts_go_to_a_template_that_takes_them_and_are_joined_for_another(run):
    messages = turns("a", [{"type": "text", "text": "b "}, {"type": "text", "text": "c"}])
    assert run({"messages": messages}, template=GEMMA)[0][0]["input_ids"] == reference(GEMMA, messages)
    for template in (CHATML, LLAMA):  # one would fail, and one would print the list
        (row,), _ = run({"messages": messages}, template=template)
        assert row["input_ids"] == reference(template, turns("a", "b c"))


def test_every_shape_of_record_gives_the_same_chat(run):
    messages = [{"role": "system", "content": "s"}, *turns("a", "b")]
    for record in (
        {"messages": messages, "prompt": "a", "conversations": None},
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}], "system": "s"},
        {"prompt": "a", "completion": "b", "system": "s"},
        {"prompt": messages[:2], "completion": messages[2:]},
        {"prompt": messages[:2], "completion": "b"},
    ):
        (row,), _ = run(record)
        assert row["input_ids"] == reference(CHATML, messages) and trained(row) == ["b<|im_end|>"]


def test_answers_in_a_prompt_are_not_trained(run):
    assert trained(run({"prompt": turns("a", "b", "c"), "completion": "d"})[0][0]) == ["d<|im_end|>"]


def answered(**fields):
    return {"messages": [*turns("a"), {"role": "assistant", "content": "b", **fields}]}


NO_TOOL_ROLE = LLAMA.replace("in messages", "in messages if m.role != 'tool'")
COUNTS_LETTERS = CHATML + "{{ messages[-1].content | length }}"
MARKS_THE_LAST = marked(
    "<|im_start|>assistant\n{% if m.content == 'd' %}[TEXT]{% else %}TEXT{% endif %}<|im_end|>"
)
TWO_CALLS = [{"function": {"name": "plan", "arguments": {"cp": degree, "rows": 77}}} for degree in (2, 3)]
STRIPS_REASONING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
CUTS = CHATML.replace("m.content", "m.content[:30]")
FIRST_ARGUMENT = LLAMA.replace("function | tojson", "function.name ~ m.tool_calls[0].function.arguments.cp")
FIRST_PART = GEMMA.replace("in m.content %}", "in m.content[:1] %}")
PARTS = [{"type": "text", "text": "b"}] * 2
SENTENCE = "First count the eggs, and then count them once more."
REFUSALS = [
    (LLAMA, answered(content="", tool_calls=TWO_CALLS), "leaves out its tool calls, or one of them"),
    (LLAMA, answered(tool_calls=TWO_CALLS[:1]), "leaves out its text beside the tool calls"),
    (FIRST_ARGUMENT, answered(content="", tool_calls=TWO_CALLS[:1]), "a part of its tool call, at 'cp'"),
    (FIRST_PART, answered(content=PARTS), "leaves out its assistant turn"),
    (STRIPS_REASONING, answered(content="<think>Twelve</think>Twelve."), "a part of its text, at 'twelve'"),
    (CUTS, {"messages": turns(SENTENCE, "b")}, "message 1: the template leaves out a part of its text"),
    (CHATML, answered(reasoning_content="b"), "leaves out its `reasoning_content`"),
    (CHATML, answered(aside=SENTENCE), "leaves out its `aside`"),
    (CHATML, answered(draft="先数一数鸡蛋然后再数一遍看看对不对"), "leaves out its `draft`"),
    (CHATML, answered(steps=[SENTENCE]), "a part of its `steps`"),
    (CHATML, answered(invoke={"name": "plan", "arguments": {}}), "a part of its `invoke`"),
    (CHATML, answered(metadata={"weight": 0}), "`metadata.weight` seems"),
    (STRIPS_REASONING, {"messages": turns("a", "<think>long</think>b", "thanks")}, "at 'long'"),
    (STRIPS_REASONING, {"messages": turns("a", "Write </think> here.", "c", "d")}, "at 'write'"),
    (
        MARKS_THE_LAST,
        {"messages": turns("a", "yes", "c", "d")},
        "does not train a part of its text, at 'yes'",
    ),
    (
        LLAMA.replace("tools | tojson", "tools[0] | tojson ~ tools | length"),
        answered() | {"tools": [*TOOLS, {"name": "verify"}]},
        "leaves out tool 2",
    ),
    (CHATML, answered(content=[PARTS[0], PARTS[0] | {"weight": 0}]), "has a mark of its own"),
    (CHATML, answered(calculate_loss=False), "`calculate_loss` seems to bear on the loss"),
    (CHATML, answered() | {"chosen": "c", "rejected": "d"}, "`chosen` is a part of a preference pair"),
    (CHATML, answered() | {"label": 0}, "may be a class or mark a bad answer"),
    (CHATML, answered() | {"sample_weight": 2}, "`sample_weight` is 2"),
    (CHATML, answered() | {"turns_to_learn": [0, 0]}, "has a 0 or 1 for each message"),
    (CHATML, answered() | {"keep": [1] * 23}, "`keep` has a value for each token"),
    (CHATML, answered() | {"labels": [1, 2]}, "`labels` describes tokens"),
    (CHATML, answered() | {"images": ["a.png"]}, "`images` is no text"),
    (CHATML, answered() | {"system_prompt": "Be brief."}, "`system_prompt` is not a part of the chat"),
    (CHATML, answered() | {"prompt": "x?", "completion": "y!"}, "`prompt` is not a part of the chat"),
    (CHATML, {"messages": turns("a", "b", "c"), "answer": "42"}, "`answer` is not a part of the chat"),
    (CHATML, {"messages": turns("a")}, "no assistant turn"),
    (CHATML, {"messages": []}, "no assistant turn"),
    (CHATML, {"messages": "hello"}, "`messages` must be a list"),
    (CHATML, {"text": "a"}, "but this has ['text']"),
    (CHATML, 7, "must be an object"),
    (CHATML, answered(role="narrator"), "message 2: the role 'narrator' is unknown"),
    (CHATML, answered(content=None), "message 2: `content` must be"),
    (CHATML, answered(content=[{"type": "image"}]), "message 2: `content` must be"),
    (CHATML, answered(weight=0.5), "`weight` is 0.5"),
    (CHATML, answered(weight=0), "none of the assistant's turns"),
    (CHATML, answered(weight=0, loss=True), "disagree"),
    (CHATML, answered(role="user", loss=True), "asks to train a user turn"),
    (CHATML, answered(train_detail=[]), "`train_detail` is not supported"),
    (CHATML, answered() | {"documents": ["x"]}, "`documents` is not passed"),
    (CHATML, answered() | {"tools": TOOLS}, "leaves out `tools`"),
    (CHATML, {"messages": with_call({})}, "message 2: the template leaves out its tool calls"),
    (NO_TOOL_ROLE, {"messages": with_call({})}, "message 3: the template leaves out its tool turn"),
    (GEMMA, answered() | {"system": "s"}, "System role not supported"),
    (COUNTS_LETTERS, answered(), "message 2: where the template starts and ends it is unclear"),
    (
        marked("<|im_start|>assistant\n[TEXT] over<|im_end|>").replace(" over", "{{ m.x }}"),
        answered(x="y"),
        "stop before",
    ),
    (MARKS_THE_LAST, {"prompt": turns("a", "b", "c"), "completion": "d"}, "1 span(s) for 2 assistant turns"),
]


@pytest.mark.parametrize(("template", "record", "cause"), REFUSALS, ids=[cause for _, _, cause in REFUSALS])
def test_a_chat_that_cannot_be_labelled_is_refused_with_its_line(run, template, record, cause):
    _, error = run(b"\n" + lines(record).encode(), template=template, status=2)
    assert error.startswith("ringspan.prepare: chats.jsonl:2: ") and cause in error


@pytest.mark.parametrize(
    "mark", [{"step_loss_mask": 0}, {"loss_weight": 0.0}, {"label": False}, {"label": "False"}, {"Masked": 1}]
)
def test_a_mark_under_another_name_leaves_out_its_turn_or_record(run, mark):
    messages = turns("a", "b", "c", "d")
    rows, error = run(
        lines({"messages": [messages[0], messages[1] | mark, *messages[2:]]}, answered() | mark).encode()
    )
    assert [trained(row) for row in rows] == [["d<|im_end|>"]] and "1 of the records are marked" in error


def test_ordinary_metadata_and_earlier_reasoning_are_no_obstacle(run):
    messages = turns("a", f"<think>{SENTENCE}</think>b", "c", "d")
    messages[1] |= {
        "reasoning_content": SENTENCE,
        "id": 3,
        "timestamp": "May 1",
        "toxic": False,
        "name": "Eve",
    }
    metadata = {
        "id": 0,
        "source": SENTENCE,
        "label": 3,
        "ratings": [4, 5, 3, 1],
        "answer": "42",
        "prompt": " A",
    }
    (row,), _ = run({"messages": messages} | metadata, template=STRIPS_REASONING)
    assert trained(row) == ["b<|im_end|>", "d<|im_end|>"]
    twice = answered(reasoning="why", reasoning_content="why")
    assert trained(run(twice, template=QWEN)[0][0]) == ["<think>\nwhy\n</think>\n\nb<|im_end|>"]


def test_an_answer_in_json_is_text(run):
    answer = json.dumps([{"item": "box", "weight": 12, "image": "a.png"}])
    assert trained(run(answered(content=answer))[0][0]) == [f"{answer}<|im_end|>"]
    assert run({"messages": with_call({"weight": 0, "parts": [{"weight": 0}]})}, template=LLAMA)[0]


def test_fields_can_be_given_a_meaning_or_called_harmless(run):
    messages = turns("a", "b", "c", "d")
    messages[1]["keep"], messages[3]["analysis"] = 0, SENTENCE
    meanings = ["dialog=messages", "keep=weight", "analysis=reasoning_content", "rejected=ignore"]
    (row,), _ = run({"dialog": messages, "rejected": "e"}, "--field", *meanings, template=QWEN)
    assert trained(row) == [f"<think>\n{SENTENCE}\n</think>\n\nd<|im_end|>"]


def test_a_mark_in_a_parquet_column_is_seen(run):
    chats = [answered() | {"label": wanted, "day": 1} for wanted in (False, True)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), "chats.parquet")
    assert len(run(Path("chats.parquet"))[0]) == 1


def test_refused_chats_can_be_skipped(run):
    rows, error = run(lines({"messages": turns("a")}, answered()).encode(), "--skip-refused")
    assert len(rows) == 1 and "skipped chats.jsonl:1: " in error and "1 chat(s) (1 more skipped)" in error


def test_a_template_may_come_from_a_file_and_must_be_usable(run):
    assert "give --chat-template FILE" in run(answered(), template=None, status=2)[1]
    flags = ("--chat-template", "own.jinja")
    assert "own.jinja: " in run(answered(), *flags, status=2)[1]
    for source, cause in (
        ("{% if %}", "TemplateSyntaxError"),
        (CHATML.replace("im_end", "x"), "learn to stop"),
    ):
        Path("own.jinja").write_text(source)
        assert cause in run(answered(), *flags, status=2)[1]
    Path("own.jinja").write_text(GEMMA, "utf-8-sig", newline="\r\n")
    (row,), _ = run(answered(), *flags, template=None)
    assert row["input_ids"] == reference(GEMMA, turns("a", "b")) and row["chat_template"] == GEMMA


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


def test_nothing_is_overwritten(run):
    rows, _ = run(answered())
    assert run(answered(), "--out", "new/out.jsonl")[0] == []
    assert "exists" in run(answered(content="c"), "--out", "new/out.jsonl", status=2)[1]
    assert [json.loads(path.read_text()) for path in Path("new").iterdir()] == rows


def test_shown_chats_have_their_spans_marked_and_cannot_steer_the_terminal(run):
    rows, error = run(
        lines({"messages": turns("\x1b[2J\r\x9b\u202e⟦", "b🙂")}, answered()).encode(), "--show", 1
    )
    assert len(rows) == 2 and error.count("--- ") == 1
    assert "\\x1b[2J\\r\\x9b\\u202e\\u27e6<|im_end|>\n<|im_start|>assistant\n⟦b🙂<|im_end|>⟧\n" in error


def test_a_folder_without_a_tokenizer_is_refused(run):
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "gpt2"}')
    assert "ringspan.prepare: model: " in run(answered(), tokenizer=None, status=2)[1]


def test_a_missing_dependency_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install '.[prepare]'" in run(answered(), tokenizer=None, status=1)[1]


def test_the_example_chats_with_a_real_tokenizer(run):
    model, path = "HuggingFaceTB/SmolLM2-135M-Instruct", REPOSITORY / "examples/chats.jsonl"
    rows, error = run(path, "--model", model, tokenizer=None)
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    for row, messages in zip(rows, chats, strict=True):
        assert row["input_ids"] == tokenizer.apply_chat_template(messages, tokenize=True)["input_ids"]
        answers = [message["content"] for message in messages if message["role"] == "assistant"]
        assert trained(row, tokenizer) == [f"{answer}<|im_end|>" for answer in answers]
    lengths = [len(row["labels"]) for row in rows]
    targets = sum(label != -100 for row in rows for label in row["labels"])
    assert f"{len(chats)} chat(s), {sum(lengths)} tokens, {targets} of them trained" in error
    assert f"has {max(lengths)} tokens ({path}:{lengths.index(max(lengths)) + 1})" in error
