"""Token ids equal those of Hugging Face's tokenizers."""

import json
import random
import unicodedata
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from program import FULL, REPOSITORY, assert_fails, few, records, run, sweep
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ADDED = [
    AddedToken("<s>", special=True, normalized=False),
    AddedToken("<s>>", special=True, normalized=False),
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True),
    AddedToken("<both>", lstrip=True, rstrip=True),
    AddedToken("word", single_word=True),
    AddedToken("cafe\u0301", normalized=True),
    AddedToken("the<", normalized=True),
]
FRAGMENTS = [
    *(token.content for token in ADDED),
    *["the", "and", "The", "don't", "I'LL", "'s", "'\u017f", "café", "_", "-", "--", ".", "?!", "<", ">"],
    *["<|im_start|>", "<|endoftext|>", "7", "2024", "3.14159", "²½", "٣٤"],
    *["日本語", "한국어", "Привет", "😀", "👩\u200d🔬", "Ⓐ"],
    *["\u1112\u1161\u11ab", "가\u11a7", "\u212b", "\u0344", "\u0958", "q\u0307\u0323", "\u0301"],
    *[" "] * 12,
    *["  ", "     ", "\n", "\n\n", "\r\n", " \n "],
    *"\t\v\f\0\x04\x1c\x7f\x85\xa0\xad\u180e\u2003\u200b\u2028\u3000\ufeff",
]


def made_up_texts(count, seed=0):
    generator = random.Random(seed)
    return ["".join(generator.choices(FRAGMENTS, k=generator.randrange(25))) for _ in range(count)]


TEXTS = [
    *FRAGMENTS,
    *made_up_texts(5000 if FULL else 300),
    *(path.read_text() for path in sorted((REPOSITORY / "base").glob("*.h"))),
]


def bytes_after(*splits):
    return Sequence([*splits, ByteLevel(add_prefix_space=False, use_regex=False)])


def template(single):
    return processors.TemplateProcessing(single=single, special_tokens=[("<s>", 1), ("<left>", 2)])


STYLES = {
    "gpt2": {"pre_tokenizer": ByteLevel(add_prefix_space=False), "post_processor": processors.ByteLevel()},
    "smollm2": {
        "pre_tokenizer": Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)])
    },
    "llama3": {
        "pre_tokenizer": bytes_after(Split(Regex(LLAMA3_WORDS), "isolated")),
        "post_processor": processors.Sequence([processors.ByteLevel(), template("<s> $A")]),
    },
    "qwen": {
        "normalizer": normalizers.NFC(),
        "pre_tokenizer": bytes_after(Split(Regex(LLAMA3_WORDS.replace("{1,3}", "")), "isolated")),
    },
    "neox": {"normalizer": normalizers.NFC(), "pre_tokenizer": ByteLevel(add_prefix_space=False)},
    "unusual": {
        "normalizer": normalizers.Sequence([normalizers.NFC()]),
        "pre_tokenizer": Sequence([Split(".", "isolated"), ByteLevel(add_prefix_space=True), Digits()]),
        "post_processor": template("<s> <s> $A <left>"),
    },
}


@cache
def trained_model():
    """Trained without splitting into words, so that a cut in the wrong place changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = bytes_after()
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(made_up_texts(2000, seed=1) + ["a" * 64, " " * 64, "\n" * 64] * 20, trainer)
    return tokenizer.to_str()


def describe(added=ADDED, **parts):
    """The content of a tokenizer.json."""
    tokenizer = Tokenizer.from_str(trained_model())
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.add_tokens(added)
    return json.loads(tokenizer.to_str())


def in_style(style):
    spaces = [AddedToken(" " * length) for length in (2, 3, 4)] if style == "neox" else []
    description = describe(ADDED + spaces, **STYLES[style])
    description["model"]["ignore_merges"] = style == "llama3"
    return description


def tokenize(folder, description, texts, **keywords):
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return run("tokenize", "--model", folder, "--data", folder / "data.jsonl", **keywords)


def assert_agrees(folder, description, texts=TEXTS, **keywords):
    reference = Tokenizer.from_str(json.dumps(description))
    for text, record in zip(texts, records(tokenize(folder, description, texts, **keywords)), strict=True):
        assert record["input_ids"] == reference.encode(text).ids, ascii(text[:300])


@pytest.mark.parametrize("style", STYLES)
def test_each_style_agrees(tmp_path, style):
    assert_agrees(tmp_path, in_style(style))


def test_a_pretrained_tokenizer_agrees(tmp_path):
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    assert_agrees(tmp_path, json.loads(Path(path).read_text()))


@sweep(
    expression=[r"[\s<-]|\d+$", r"\p{L}*", r"(?=\d)|^\S"],
    behavior=["isolated", "removed", "contiguous", "merged_with_previous", "merged_with_next"],
    invert=[False, True],
)
def test_each_way_to_split_agrees(tmp_path, expression, behavior, invert):
    description = describe(pre_tokenizer=bytes_after(Split(Regex(expression), behavior, invert)))
    assert_agrees(tmp_path, description, TEXTS if FULL else TEXTS[:150])


@pytest.mark.parametrize("style", few(["qwen"], ["smollm2", "llama3"]))
def test_characters_from_all_of_unicode_agree(tmp_path, style):
    # Unicode 14 is the oldest that a supported PCRE2 knows, and the reference's NFC knows Unicode 9. Python
    # has the tables of 3.2, and otherwise only its own.
    tables = (
        unicodedata if unicodedata.unidata_version == "14.0.0" and style != "qwen" else unicodedata.ucd_3_2_0
    )
    known = [chr(code) for code in range(0x32000) if tables.category(chr(code)) not in ("Cn", "Cs", "Co")]
    marks = [character for character in known if tables.combining(character)]
    generator = random.Random(2)
    chosen = known if FULL else generator.sample(known, 2000)
    texts = [
        f"a{c}{generator.choice(marks)}{generator.choice(marks)}1{c} {c}\n{c}word.{c}<left>" for c in chosen
    ]
    assert_agrees(tmp_path, in_style(style), texts)


@pytest.mark.parametrize("style", ["llama3", "qwen", "neox"] if FULL else ["qwen"])
def test_long_runs_take_neither_quadratic_time_nor_the_stack(tmp_path, style):
    length = 2**20 if FULL else 2**16
    runs = ["a", "\n", " ", "7", "\u0301\u0323"]
    texts = [run * (length // len(run)) + "x" for run in runs] + ["<right>" + " " * length + "<left>"]
    assert_agrees(tmp_path, in_style(style), texts)


def test_merges_may_be_strings(tmp_path):
    description = in_style("gpt2")
    description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"]]
    del description["model"]["type"], description["pre_tokenizer"]["use_regex"]
    assert_agrees(tmp_path, description)


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_a_whole_word_is_looked_up_only_when_merges_are_ignored(tmp_path, ignore_merges):
    description = in_style("gpt2")
    description["model"] |= {"merges": description["model"]["merges"][::2], "ignore_merges": ignore_merges}
    assert_agrees(tmp_path, description)


@pytest.mark.parametrize("unknown", [{}, {"unk_token": "?"}, {"unk_token": "?", "fuse_unk": True}])
def test_bytes_that_the_vocabulary_lacks_agree(tmp_path, unknown):
    description = describe([], pre_tokenizer=bytes_after())
    description["model"] |= {"vocab": {"a": 0, "b": 1, "ab": 2, "?": 3}, "merges": [["a", "b"]], **unknown}
    assert_agrees(tmp_path, description, ["axyb", "xx", "abx?xa"])


def test_truncation_left_in_the_file_is_reported_and_not_applied(tmp_path):
    description = in_style("gpt2")
    expected = Tokenizer.from_str(json.dumps(description)).encode(TEXTS[-1]).ids
    description["truncation"] = {
        "direction": "Right",
        "max_length": 4,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    result = tokenize(tmp_path, description, TEXTS[-1:])
    assert records(result) == [{"input_ids": expected}]
    assert "truncation is not applied" in result.stderr


@pytest.mark.parametrize(
    ("place", "value", "phrase"),
    [
        ("model.type", "Unigram", "Unigram"),
        ("model.byte_fallback", True, "byte_fallback"),
        ("model.dropout", 0.1, "dropout"),
        ("model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
        ("model.new_idea", 1, "new_idea"),
        ("model.vocab", [], "vocab"),
        ("model.vocab.a", -1, "-1 is no token id"),
        ("model.merges", ["a"], "not a pair"),
        ("model.merges", [["zz", "zzz"]], "the vocabulary lacks"),
        ("normalizer", {"type": "NFKC"}, "NFKC"),
        ("pre_tokenizer", {"type": "Metaspace"}, "Metaspace"),
        ("pre_tokenizer", None, "ByteLevel"),
        ("pre_tokenizer", {"type": "Sequence", "pretokenizers": [{"type": "Digits"}] * 100}, "steps"),
        ("post_processor", {"type": "BertProcessing"}, "BertProcessing"),
        ("post_processor", {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "x"}}]}, '"x"'),
        ("added_tokens", [{"id": 5, "content": "<new>"}], "states id 5"),
    ],
)
def test_anything_else_is_refused_by_name(tmp_path, place, value, phrase):
    description = part = in_style("gpt2")
    *parents, key = place.split(".")
    for parent in parents:
        part = part[parent]
    part[key] = value
    assert_fails(tokenize(tmp_path, description, ["a"]), "tokenizer.json", phrase, "input_ids")


@pytest.mark.parametrize(
    "expression", [r"\h+", r"[a[b]]", r"[a-z&&b]", r"\p{N}{1,3}+", r"(?m:.)", r"\p{Han}"]
)
def test_a_pattern_that_pcre2_would_read_otherwise_is_refused(tmp_path, expression):
    description = describe(pre_tokenizer=bytes_after(Split(Regex(expression), "isolated")))
    assert_fails(tokenize(tmp_path, description, ["a"]), expression, "not supported")


def test_a_pattern_that_backtracks_without_end_is_stopped(tmp_path):
    description = describe(pre_tokenizer=bytes_after(Split(Regex(r"(?:a+)+\d"), "isolated")))
    assert_fails(tokenize(tmp_path, description, ["a" * 60]), "backtracks")
