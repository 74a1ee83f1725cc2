"""Token ids equal those of transformers' AutoTokenizer for the same folder."""

import json
import random

import pytest
from program import FULL, assert_fails, records, run
from test_tokenizer import ADDED, STYLES, describe, made_up_texts, template
from tokenizers import Tokenizer
from transformers import AutoTokenizer

NEW = ["<think>", "<think>>", "<pad>", "<eot>", "<image>", "and", "<s>", "<left>", "e\u0301"]
TEXTS = [
    f"{text} {token} x{token}{text}"
    for text, token in zip(made_up_texts(36), [*NEW, "<|endoftext|>", "<|padding|>", "12"] * 3, strict=True)
]
CONFIG, MAP, OLDER = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def tokenize(folder, *switches):
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return run("tokenize", "--model", folder, "--data", folder / "data.jsonl", *switches)


def assert_agrees(folder):
    reference = AutoTokenizer.from_pretrained(folder)
    for text, record in zip(TEXTS, records(tokenize(folder)), strict=True):
        assert record["input_ids"] == reference(text).input_ids, ascii(text)


def draw_folder(draw):
    """A tokenizer.json from which no class drops a step, and other files that add to it."""

    def token(**fields):
        flags = draw.sample(["lstrip", "rstrip", "single_word", "normalized"], draw.randrange(5))
        return {"content": draw.choice(NEW)} | {flag: draw.random() < 0.4 for flag in flags} | fields

    def special(**fields):
        return draw.choice(NEW) if draw.random() < 0.7 else token(**fields)

    def some(choices):
        return {name: value for name, value in choices.items() if draw.random() < 0.35}

    description = describe(draw.sample(ADDED, 4), **STYLES["gpt2"])
    description["pre_tokenizer"]["add_prefix_space"] = draw.random() < 0.2
    first = len(description["model"]["vocab"])
    listed = {
        entry["id"]: {key: entry[key] for key in entry if key != "id"}
        for entry in description["added_tokens"]
    }
    listed = {id: entry for id, entry in listed.items() if draw.random() < 0.9}
    listed |= {first + draw.randrange(3, 12): token(special=draw.random() < 0.5) for _ in range(3)}
    roles = ["bos_token", "eos_token", "pad_token", "image_token"]
    config = some(
        {
            role: draw.choice([None, special(__type="AddedToken"), special(__type="AddedToken")])
            for role in roles
        }
        | dict.fromkeys(["add_bos_token", "add_eos_token", "add_prefix_space", "split_special_tokens"], True)
        | {
            "added_tokens_decoder": listed,
            "additional_special_tokens": draw.sample(NEW, 2),
            "extra_special_tokens": draw.choice([{}, [], draw.sample(NEW, 2), {"eot_token": "<eot>"}]),
        }
    )
    classes = [
        "GPT2Tokenizer",
        "GPTNeoXTokenizerFast",
        "Qwen2Tokenizer",
        "CodeGenTokenizer",
        "LlamaTokenizerFast",
    ]
    config |= {"tokenizer_class": draw.choice([*classes, "PreTrainedTokenizerFast", None])}
    family = draw.choice(["llama", "mistral", "qwen2", "qwen3", "olmo2", "gpt_neox", "gpt2"])
    files = {"tokenizer.json": description, "config.json": {"model_type": family}, CONFIG: config}
    return files | some(
        {
            MAP: some(
                {role: special() for role in roles} | {"additional_special_tokens": draw.sample(NEW, 2)}
            ),
            OLDER: {content: first + draw.randrange(3, 12) for content in draw.sample(NEW, 2)},
        }
    )


@pytest.mark.parametrize("seed", range(1000 if FULL else 8))
def test_drawn_folders_agree(tmp_path, seed):
    write(tmp_path, draw_folder(random.Random(seed)))
    assert_agrees(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {CONFIG: {"added_tokens_decoder": {"3000": {"content": "<think>"}}}},
        {CONFIG: {"additional_special_tokens": ["<think>"], "add_bos_token": False, "bos_token": "<s>"}},
        {MAP: {"pad_token": "<think>"}},
        {OLDER: {"<think>": 3001}},
    ],
    ids=str,
)
@pytest.mark.sanitized
def test_a_token_that_another_file_adds_is_left_out_only_on_request(tmp_path, files):
    description = describe(ADDED[:1], **STYLES["gpt2"] | {"post_processor": template("<s> $A")})
    write(tmp_path, {"tokenizer.json": description, "config.json": {"model_type": "llama"}} | files)
    assert_agrees(tmp_path)
    alone = [
        {"input_ids": one.ids} for one in Tokenizer.from_str(json.dumps(description)).encode_batch(TEXTS)
    ]
    assert records(tokenize(tmp_path, "--tokenizer-json-only")) == alone != records(tokenize(tmp_path))


@pytest.mark.parametrize(
    ("style", "config"), [("qwen", {}), ("neox", {}), ("smollm2", {"add_prefix_space": True})]
)
def test_a_class_brings_its_own_pipeline(tmp_path, style, config):
    config |= {"tokenizer_class": "GPT2Tokenizer" if style == "smollm2" else "Qwen2Tokenizer"}
    write(tmp_path, {"tokenizer.json": describe(**STYLES[style]), CONFIG: config})
    assert_agrees(tmp_path)


def test_a_step_that_the_class_merely_drops_is_kept(tmp_path):
    description = describe(**STYLES["smollm2"])
    write(
        tmp_path,
        {
            "tokenizer.json": description,
            CONFIG: {
                "tokenizer_class": "GPT2Tokenizer",
                "eos_token": "<s>",
                "bos_token": None,
                "unk_token": None,
            },
        },
    )
    assert records(tokenize(tmp_path)) == records(tokenize(tmp_path, "--tokenizer-json-only"))


@pytest.mark.sanitized
def test_the_older_pair_of_files_will_do(tmp_path):
    Tokenizer.from_str(json.dumps(describe([]))).model.save(str(tmp_path))
    write(tmp_path, {"config.json": {"model_type": "gpt2"}, OLDER: {"<think>": 3000}})
    assert_agrees(tmp_path)


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        ({CONFIG: {"tokenizer_class": "RobertaTokenizer"}}, "RobertaTokenizer"),
        ({CONFIG: {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}}, "fast_tokenizer_files"),
        (
            {CONFIG: {"fix_mistral_regex": True}, "config.json": {"model_type": "mistral"}},
            "fix_mistral_regex",
        ),
        ({CONFIG: {"added_tokens_decoder": ["<think>"]}}, "added_tokens_decoder"),
        ({CONFIG: {"eos_token": 5}}, "5 is no token"),
        ({MAP: {"additional_special_tokens": [[]]}}, "[] is no token"),
        ({OLDER: {"<think>": "5"}}, "must be an integer"),
    ],
    ids=str,
)
@pytest.mark.sanitized
def test_anything_else_is_refused_by_name(tmp_path, files, phrase):
    write(tmp_path, {"tokenizer.json": describe(**STYLES["gpt2"])} | files)
    assert_fails(tokenize(tmp_path), next(iter(files)), phrase)
    assert records(tokenize(tmp_path, "--tokenizer-json-only"))
