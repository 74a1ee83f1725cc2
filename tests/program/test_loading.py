"""The program loads the weights that from_pretrained loads from the same folder."""

import json
import shutil

import oracle
import pytest
import torch
from byte_model import FILES, encoded
from peft import PeftModel
from program import FULL, assert_fails, records, run
from safetensors.torch import load_file, save_file
from test_architectures import make

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

RECORDS = oracle.random_records(23, 2, 17)
UNTIED = {"tie_word_embeddings": False}
ENDS = ["embed_tokens", "lm_head"]


@pytest.fixture
def score(tmp_path):
    data = oracle.write_records(tmp_path / "data.jsonl", RECORDS)
    return lambda model, *words: run("score", "--model", model, "--data", data, "--cp", 3, *words)


def assert_scores_as(result, model):
    for got, want in zip(records(result), oracle.scores_of(model, RECORDS), strict=True):
        assert got["logprobs"] == pytest.approx(want["logprobs"].tolist(), abs=5e-5)


def is_tied(folder):
    return json.loads((folder / "config.json").read_text())["tie_word_embeddings"]


@pytest.fixture(scope="session")
def stored_adapter(tmp_path_factory, tiny):
    return oracle.make_adapter(tmp_path_factory.mktemp("adapter"), tiny)


@pytest.fixture
def adapter(stored_adapter, tmp_path):
    """Alone in its folder."""
    return shutil.copytree(stored_adapter, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        (
            "llama",
            {},
            {"use_rslora": True, "rank_pattern": {"q_proj": 5}, "alpha_pattern": {r"1\.mlp\..*": 9}},
        ),
        ("llama", {}, {"target_modules": ["k_proj"], "layers_to_transform": [0, 3], "modules_to_save": ENDS}),
        ("qwen2", {}, {"target_modules": r".*\.[qkv]_proj", "bias": "lora_only", "lora_bias": True}),
        ("gpt2", {}, {"target_modules": ["wte", "wpe", "c_attn", "c_proj"], "use_dora": True, "bias": "all"}),
        ("llama", {}, {"target_modules": ["embed_tokens", "v_proj"]}),
        ("gpt_neox", {}, {"target_modules": ["query_key_value", "lm_head"], "use_dora": True}),
        ("llama", {}, {"target_modules": ["lm_head"], "modules_to_save": ["input_layernorm"]}),
        ("llama", {}, {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
        ("llama", {}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {}, {"modules_to_save": ["embed_tokens"]}),
        ("llama", UNTIED, {"target_modules": ENDS, "use_dora": True}),
        ("gpt2", UNTIED, {"target_modules": ["lm_head", "c_fc"], "fan_in_fan_out": True}),
        ("mistral", {}, {"exclude_modules": ["o_proj"], "init_lora_weights": "gaussian"}),
        ("olmo2", {}, {"r": 4, "init_lora_weights": "orthogonal"}),
        ("qwen3", {}, {"modules_to_save": ["q_norm"], "task_type": "CAUSAL_LM", "lora_dropout": 0.5}),
    ][: None if FULL else 4],
    ids=str,
)
def test_an_adapter_beside_the_weights_is_merged(score, tmp_path, name, changes, settings):
    model = make(tmp_path, name, **changes)
    base = oracle.load(model)
    oracle.make_adapter(model, model, **settings)
    # from_pretrained reports DoRA's magnitudes as missing, and goes on without them.
    expected = PeftModel.from_pretrained(base, model) if "use_dora" in settings else oracle.load(model)
    assert_scores_as(score(model), expected)


@pytest.mark.sanitized
def test_training_starts_from_the_merged_weights_and_saves_them(train, adapter, tmp_path):
    base = oracle.load(json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"])
    PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    split, whole = (train(adapter, RECORDS, lr=0, **flags) for flags in ({"dp": 2, "cp": 3}, {}))
    split.assert_matches(*oracle.loss_and_gradients(tmp_path / "merged", RECORDS))
    assert split.weights == whole.weights
    saved = oracle.loss_of(oracle.load(split.out / "model"), RECORDS).item()
    assert saved == pytest.approx(oracle.loss_of(oracle.load(adapter), RECORDS).item(), rel=1e-6)


def test_the_flag_takes_the_base_alone_and_a_resume_notices(train, score, tiny, adapter):
    assert records(score(adapter, "--no-adapter")) == records(score(tiny)) != records(score(adapter))
    out = train(tiny, RECORDS, "--resume", gradients=False).out
    assert_fails(
        train(adapter, RECORDS, "--resume", out=out, steps=2, gradients=False).result, "other weights"
    )


def test_an_adapter_takes_its_own_tokenizer_or_else_its_bases(adapter, tmp_path):
    (base := tmp_path / "base").mkdir()
    (base / "tokenizer.json").write_bytes(FILES["tokenizer.json"])
    (data := tmp_path / "data.txt").write_text("a<new>")
    oracle.edit_config(adapter, "adapter_config.json", base_model_name_or_path=str(base))
    assert records(run("tokenize", "--model", adapter, "--data", data)) == encoded("a<new>")
    shutil.move(base / "tokenizer.json", adapter)
    base.rmdir()
    (adapter / "added_tokens.json").write_text('{"<new>": 256}')
    assert records(run("tokenize", "--model", adapter, "--data", data)) == [{"input_ids": [97, 256]}]


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"peft_type": "IA3"}, 'peft_type "IA3"'),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights "pissa"'),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"next_years_idea": 0}, "next_years_idea"),
        ({"r": 4}, "have rank 3"),
        ({"lora_alpha": "5"}, "lora_alpha"),
        ({"rank_pattern": {"(": 1}}, "("),
        ({"target_modules": ["proj"]}, "leave out model.layers.0.self_attn.q_proj"),
        ({"layers_to_transform": 0}, "leave out model.layers.1."),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/gone"}, "base_model_name_or_path"),
    ],
    ids=str,
)
def test_an_adapters_other_settings_are_refused_by_name(score, adapter, changes, phrase):
    oracle.edit_config(adapter, "adapter_config.json", **changes)
    assert_fails(score(adapter), "adapter_config.json", phrase)


@pytest.mark.parametrize(
    ("name", "shape", "phrase"),
    [
        ("model.layers.1.mlp.up_proj.lora_B.weight", None, "lacks the lora_B of model.layers.1.mlp.up_proj"),
        ("model.layers.1.mlp.up_proj.lora_A.weight", (3, 41), "3 by 41"),
        ("model.layers.1.mlp.up_proj.lora_B.bias", (53,), "has no place"),
        ("model.layers.2.mlp.up_proj.lora_A.weight", (3, 42), "has no place"),
        ("model.embed_tokens.weight", (105, 42), "105 by 42"),
    ],
)
@pytest.mark.sanitized
def test_an_adapter_of_another_model_is_refused(score, adapter, name, shape, phrase):
    path = adapter / "adapter_model.safetensors"
    tensors = load_file(path) | {f"base_model.model.{name}": shape and torch.ones(shape)}
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
    assert_fails(score(adapter), path, phrase)


def test_an_adapter_in_another_format_is_refused(score, adapter):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    assert_fails(score(adapter), "adapter_model.safetensors", "--no-adapter")


@pytest.mark.parametrize("stored", ["another head", "a copy", "the head alone"])
def test_the_stored_head_decides_whether_it_is_tied(train, tiny, tmp_path, stored):
    model = shutil.copytree(tiny, tmp_path / "model")
    oracle.edit_config(model, tie_word_embeddings=True)
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += stored == "another head"
    if stored == "the head alone":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, model / "model.safetensors")
    training = train(model, RECORDS, cp=3)
    training.assert_matches(*oracle.loss_and_gradients(model, RECORDS))
    assert is_tied(training.out / "model") == (stored != "another head")


@pytest.mark.parametrize("named", [None, "model.safetensors.index.json", "other.safetensors"])
def test_among_several_sets_of_weights_the_same_one_wins(train, score, tiny, tmp_path, named):
    model = oracle.make_model(tmp_path / "model", shard_size="20KB")
    for name, factor in [("model.safetensors", 0.9), ("other.safetensors", 1.1)]:
        save_file(
            {key: factor * value for key, value in load_file(tiny / "model.safetensors").items()},
            model / name,
        )
    oracle.edit_config(model, transformers_weights=named)
    assert_scores_as(score(model), oracle.load(model))
    assert_scores_as(score(model), oracle.load(train(model, RECORDS, lr=0).out / "model"))
