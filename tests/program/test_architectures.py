"""Every architecture of models against transformers in float64, from stored and from random weights."""

import functools
import json
import math
import os
import shutil

import oracle
import pytest
import torch
from program import FULL, assert_fails, few, records, run, sweep
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

RECORDS = oracle.random_records(37, 1, 50, 2, 15, 41, 9)
RECORDS[2]["labels"] = [-100] * 30 + RECORDS[2]["input_ids"][30:]
RECORDS[0]["input_ids"][5] = 1  # OLMo 2's default pad token
ROWS = {"seq_len": 52, "global_batch_size": 9}

NEOX = {"vocab_size": 101, "hidden_size": 36, "intermediate_size": 53, "num_attention_heads": 3}
GPT2 = {"vocab_size": 101, "n_embd": 42, "n_head": 3, "n_positions": 60, "bos_token_id": 0, "eos_token_id": 0}
GPT2 |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 7}
MIXED = ["sliding_attention", "full_attention", "full_attention", "sliding_attention", "full_attention"]

# Five layers, so that each buffer for gathered weights is reused.
ARCHITECTURES = {
    "llama": {"num_hidden_layers": 5, "tie_word_embeddings": True},
    "mistral": {"num_hidden_layers": 5, "sliding_window": 7},
    "qwen2": {"num_hidden_layers": 5, "max_window_layers": 2} | WINDOWS,
    "qwen3": {"num_hidden_layers": 5, "layer_types": MIXED} | WINDOWS,
    "olmo2": {"num_hidden_layers": 5, "eos_token_id": 0},
    "gpt_neox": {"base": NEOX, "num_hidden_layers": 5},
    "gpt2": {"base": GPT2, "n_layer": 5},
}


@pytest.fixture(scope="module")
def architecture_named(tmp_path_factory):
    @functools.cache
    def make_architecture(name):
        folder = oracle.make_model(tmp_path_factory.mktemp(name), family=name, **ARCHITECTURES[name])
        return folder, oracle.loss_and_gradients(folder, RECORDS)

    return make_architecture


@pytest.fixture
def architecture(architecture_named, name):
    """A model's folder, and its loss and gradients."""
    return architecture_named(name)


def make(folder, name, **changes):
    return oracle.make_model(folder / "model", family=name, **ARCHITECTURES[name] | changes)


@sweep(name=list(ARCHITECTURES), degrees=[{"cp": 3}, {"dp": 2, "cp": 2}, {"dp": 3}])
def test_loss_and_gradients(train, architecture, degrees):
    train(architecture[0], RECORDS, **degrees, **ROWS).assert_matches(*architecture[1])


@pytest.mark.parametrize("name", ARCHITECTURES if FULL else ["olmo2", "gpt_neox", "gpt2"])
@pytest.mark.sanitized
def test_recomputation_and_threads_change_no_bit_and_the_saved_model_loads(train, architecture):
    flags = {"dp": 2, "cp": 2, "lr": 1e-3, **ROWS}
    one, two = (
        train(architecture[0], RECORDS, steps=steps, recompute="on", threads=2, **flags) for steps in (1, 2)
    )
    one.assert_matches(*architecture[1])
    assert one.weights == train(architecture[0], RECORDS, **flags).weights
    model, problems = AutoModelForCausalLM.from_pretrained(
        one.out / "model", dtype=torch.float64, output_loading_info=True
    )
    assert not any(problems.values())
    assert oracle.loss_of(model, RECORDS).item() == pytest.approx(two.column("loss")[1], rel=1e-5)
    assert two.column("loss")[1] < two.column("loss")[0]


@pytest.mark.parametrize("name", ARCHITECTURES if FULL else ["qwen3", "gpt2"])
def test_score_and_verify(architecture, tmp_path):
    data = oracle.write_records(tmp_path / "data.jsonl", RECORDS)
    whole, split = (
        records(run("score", "--model", architecture[0], "--data", data, "--exact", "--cp", cp))
        for cp in (1, 3)
    )
    assert whole == split
    for got, want in zip(split, oracle.scores_of(oracle.load(architecture[0]), RECORDS), strict=True):
        assert got["logprobs"] == pytest.approx(want["logprobs"].tolist(), abs=5e-5)
    assert run("verify", "--model", architecture[0], "--cp", 3, "--tokens", 80).stdout.endswith("ok\n")


@pytest.mark.parametrize("isa", os.environ.get("RINGSPAN_TEST_ISAS", "portable").split())
@pytest.mark.parametrize("name", ["gpt_neox", "gpt2"])
def test_every_instruction_set(train, tmp_path, name, isa):
    model = make(tmp_path, name)
    train(model, RECORDS, cp=2, isa=isa).assert_matches(*oracle.loss_and_gradients(model, RECORDS))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", {"sliding_window": None}),
        ("mistral", {"layer_types": MIXED}),
        ("qwen2", {"use_sliding_window": False, "tie_word_embeddings": True}),
        ("qwen3", {"attention_bias": True, "sliding_window": 2}),
        ("olmo2", {"attention_bias": True, "pad_token_id": None}),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "gelu_fast"}),
        ("gpt_neox", {"rotary_pct": 1, "tie_word_embeddings": True, "pad_token_id": 1}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 53, "activation_function": "gelu"}),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False, "n_layer": 1}),
    ],
    ids=str,
)
def test_settings_of_an_architecture(train, tmp_path, name, changes):
    model = make(tmp_path, name, **changes)
    train(model, RECORDS, cp=3, recompute="on").assert_matches(*oracle.loss_and_gradients(model, RECORDS))


@pytest.mark.parametrize("name", ARCHITECTURES if FULL else ["olmo2"])
@pytest.mark.parametrize("recompute", few(["on"], ["off"]))
def test_a_shard_of_several_mlp_tiles(train, tmp_path, name, recompute):
    model, data = make(tmp_path, name), oracle.random_records(*[59] * 27)
    train(model, data, recompute=recompute).assert_matches(*oracle.loss_and_gradients(model, data))


@pytest.mark.parametrize("strategy", few(["hybrid"], ["ring", "allgather", "alltoall"]))
def test_windows_measure_positions_behind_a_shared_prompt(train, tmp_path, strategy):
    model, rollouts = make(tmp_path, "qwen3"), oracle.random_rollouts([11], [(0, 9), (0, 13), (0, 2)])
    whole = [
        {"input_ids": r["prompt_ids"] + r["response_ids"], "labels": [-100] * 11 + r["response_ids"]}
        for r in rollouts
    ]
    training = train(model, rollouts, cp=4, strategy=strategy)
    assert training.column("tokens") == [35]
    training.assert_matches(*oracle.loss_and_gradients(model, whole))


@pytest.mark.parametrize("name", ARCHITECTURES if FULL else ["mistral"])
def test_a_config_with_only_the_sizes_gets_transformers_defaults(train, tmp_path, name):
    sizes = {"vocab_size": 101, "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 32}
    sizes |= {} if name == "gpt2" else {"intermediate_size": 53}
    model = oracle.make_model(tmp_path / "model", family=name, base=sizes)
    (model / "config.json").write_text(json.dumps(sizes | {"model_type": name}))
    train(model, RECORDS, "--no-dropout", cp=3).assert_matches(*oracle.loss_and_gradients(model, RECORDS))


def test_old_files_without_the_bodys_prefix_and_with_masks(train, tmp_path):
    model = make(tmp_path, "gpt2")
    expected = oracle.loss_and_gradients(model, RECORDS)
    path = model / "model.safetensors"
    old = {name.removeprefix("transformer."): tensor for name, tensor in load_file(path).items()}
    save_file(old | {"h.0.attn.bias": torch.ones(1, 1, 60, 60, dtype=torch.bool)}, path)
    train(model, RECORDS, cp=2).assert_matches(*expected)


@pytest.mark.parametrize(
    ("name", "changes", "phrase"),
    [
        ("gpt2", {"activation_function": "relu"}, 'activation_function is "relu"'),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"resid_pdrop": 1}, "resid_pdrop is 1; it must be at least 0 and below 1"),
        ("gpt2", {"n_head": 4}, "do not divide"),
        ("gpt_neox", {"head_dim": 8}, "head_dim, 8"),
        ("gpt_neox", {"rope_theta": 5}, "rope_theta is 5, but"),
        ("qwen2", {"layer_types": MIXED[:2]}, "each of the 5 layers"),
        ("qwen3", {"use_sliding_window": False}, "layer_types[0]"),
        ("olmo2", {"sliding_window": 4}, "has no window"),
    ],
    ids=str,
)
def test_a_setting_that_would_be_computed_wrongly(train, tmp_path, architecture, changes, phrase):
    model = shutil.copytree(architecture[0], tmp_path / "model")
    oracle.edit_config(model, **changes)
    assert_fails(train(model, RECORDS).result, phrase)


def test_positions_without_an_embedding_are_refused(train, tmp_path):
    model, data = (
        make(tmp_path, "gpt2"),
        oracle.write_records(tmp_path / "d.jsonl", oracle.random_records(61)),
    )
    assert_fails(train(model, data).result, "61 positions", "--seq-len 60")
    assert_fails(train(model, data, seq_len=60, eval_data=data).result, "--eval-seq-len 60")
    assert_fails(run("score", "--model", model, "--data", data), "--seq-len 60")
    assert_fails(train(model, data, rope_theta=1e6).result, "has no RoPE")
    assert train(model, data, seq_len=60).metrics


@pytest.mark.parametrize("name", ARCHITECTURES if FULL else ["olmo2", "gpt2"])
def test_random_weights_are_the_same_at_every_degree_and_drawn_as_in_transformers(
    train, architecture, tmp_path
):
    (tmp_path / "bare").mkdir()
    config = shutil.copy(architecture[0] / "config.json", tmp_path / "bare")
    runs = [
        train(model, RECORDS, init="random", lr=0, seed=seed, **flags)
        for model, seed, flags in [
            (config, 3, {}),
            (tmp_path / "bare", 3, {"dp": 3, "cp": 2}),
            (config, 4, {}),
        ]
    ]
    assert runs[0].weights == runs[1].weights != runs[2].weights
    runs[1].assert_matches(*oracle.loss_and_gradients(runs[1].out / "model", RECORDS))

    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(architecture[0])).state_dict()
    ours = oracle.load(runs[0].out / "model", torch.float32).state_dict()
    for name, want in theirs.items():
        got, noise = ours[name], 5 / math.sqrt(want.numel())
        assert got.std().item() == pytest.approx(want.std().item(), rel=noise), name
        assert abs(got.mean() - want.mean()) <= 1.5 * noise * want.std(), name
        assert torch.equal((got == 0).all(-1), (want == 0).all(-1)), name
    matrices = [
        tensor.flatten()[:500] for tensor in load_file(runs[0].out / "model/model.safetensors").values()
    ]
    likeness = torch.corrcoef(torch.stack([matrix for matrix in matrices if len(matrix) == 500]))
    assert likeness.triu(1).abs().max() < 0.25


YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}


@sweep(
    spelling=["old", "new"],
    name=["qwen3", "gpt_neox"] if FULL else ["qwen3", "qwen3", "gpt_neox", "gpt_neox"],
    change=[
        ({}, {"rope_theta": 50}, {"rope_theta": 50}, 52),
        ({}, {"rope_scaling": "linear:8"}, {"rope_type": "linear", "factor": 8}, 128),
        ({}, {"rope_scaling": "yarn:4", "rope_theta": 50}, YARN | {"rope_theta": 50}, 64),
        ({}, {"rope_scaling": "llama3:4"}, LLAMA3, 64),
        (LLAMA3, {"rope_scaling": json.dumps(YARN | {"beta_fast": 4})}, YARN | {"beta_fast": 4}, 64),
        (YARN, {"rope_scaling": "none"}, {}, 52),
        ({"rope_type": "yarn", "factor": 4}, {"rope_theta": 50}, YARN | {"rope_theta": 50}, 52),
    ][:: 1 if FULL else 2],
)
def test_rope_is_changed_in_training_and_in_the_saved_config(train, tmp_path, name, spelling, change):
    before, flags, after, length = change
    model = make(tmp_path, name, max_position_embeddings=16)
    usual = {"rope_type": "default", "rope_theta": 300}
    usual |= {"partial_rotary_factor": 0.5} if name == "gpt_neox" else {}
    oracle.edit_config(model, rope_parameters=usual | after)
    expected = oracle.loss_and_gradients(model, RECORDS)
    if spelling == "new":
        oracle.edit_config(model, rope_parameters=usual | before)
    else:
        own = {"rotary_emb_base": 300, "rotary_pct": 0.5} if name == "gpt_neox" else {"rope_theta": 300}
        oracle.edit_config(model, rope_parameters=..., rope_scaling=before or None, **own)

    training = train(model, RECORDS, cp=3, lr=0, **ROWS, **flags)
    training.assert_matches(*expected)
    assert "past the model's" not in training.result.stderr
    saved = oracle.load(training.out / "model")
    assert saved.config.max_position_embeddings == length
    assert oracle.loss_of(saved, RECORDS).item() == pytest.approx(expected[0], rel=1e-7)


@pytest.mark.parametrize(
    ("scaling", "phrase"),
    [
        ("yarn", "as in yarn:4"),
        ("yarn:0.5", "at least 1"),
        ("ntk:2", '"ntk"'),
        ('{"factor": 2}', "factor"),
        ("{", "JSON"),
    ],
)
@pytest.mark.sanitized
def test_a_bad_rope_scaling(train, tiny, scaling, phrase):
    assert_fails(train(tiny, RECORDS, rope_scaling=scaling).result, "--rope-scaling", phrase)
