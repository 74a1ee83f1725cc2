"""`python -m ringspan.prepare`. Ids are compared with transformers', trained spans with written-out text."""

import itertools
import json
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from chat_templates import CHATML, GEMMA, LLAMA, MISTRAL, PHI, PLAIN, QWEN, marked
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ringspan import prepare
from ringspan._chats import labels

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
