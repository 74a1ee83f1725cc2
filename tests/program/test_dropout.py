"""A config's dropout, against transformers in float64 with the masks that the manual's formula gives."""

import itertools

import numpy as np
import oracle
import pytest
import torch
from program import FULL, records, run
from test_architectures import ARCHITECTURES, GPT2, make

# Rows of up to 52 tokens. Three are so light that a replica could take two of them at once.
ROWS = [[52], [3, 1, 7], [45], [9], [44], [11, 2]]
RECORDS = oracle.random_records(*itertools.chain(*ROWS))
FLAGS = {"seq_len": 52, "global_batch_size": len(ROWS), "seed": 5}
SETTINGS = {name: {"attention_dropout": 0.3} for name in ARCHITECTURES} | {
    "gpt_neox": {"attention_dropout": 0.3, "hidden_dropout": 0.2},
    "gpt2": {"attn_pdrop": 0.3, "embd_pdrop": 0.2, "resid_pdrop": 0.15},
}
EMBEDDING, ATTENTION, ATTENTION_OUT, MLP_OUT = range(4)


def split_mix(*values):
    """Each value folded into the hash of those before it."""
    x = np.zeros(1, np.uint64)
    for value in values:
        x = (x ^ np.asarray(value, np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
        x ^= x >> 31
    return x


def murmur(x):
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def kept(seed, heads, tokens, columns, probability):
    stream = split_mix(seed, heads[:, None, None], tokens[:, None])
    draws = murmur(
        murmur(stream.astype(np.uint32) + columns.astype(np.uint32)) ^ (stream >> 32).astype(np.uint32)
    )
    return torch.tensor(draws >= int(float(np.float32(probability)) * 2**32))


class Masks:
    """Stands in for PyTorch's dropout in one document, so transformers gives its places and rates."""

    def __init__(self, step, row, first_token):
        self.step, self.row, self.first_token = step, row, first_token
        self.layer, self.site = -1, EMBEDDING

    def __call__(self, x, p, training, inplace=False):
        is_attention = x.dim() == 4
        if is_attention:
            self.layer, self.site = self.layer + 1, ATTENTION
        tokens = self.first_token + np.arange(x.shape[-2])
        seed = split_mix(1 ^ FLAGS["seed"], self.step, self.row, max(self.layer, 0), self.site)
        mask = kept(
            seed, np.arange(x.shape[-3]), tokens, tokens if is_attention else np.arange(x.shape[-1]), p
        )
        self.site += 1
        return x * mask / (1 - p)


def reference(folder, step=1, rows=ROWS, data=RECORDS):
    model, documents, loss = oracle.load(folder).train(), iter(data), 0
    model.set_attn_implementation("eager")
    targets = sum(length - 1 for row in rows for length in row)
    with pytest.MonkeyPatch.context() as patch:
        for row, lengths in enumerate(rows):
            for number, length in enumerate(lengths):
                patch.setattr(torch.nn.functional, "dropout", Masks(step, row, sum(lengths[:number])))
                loss = loss + oracle.loss_of(model, [next(documents)]) * (length - 1) / targets
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def make_dropping(folder, name, **changes):
    layers = {} if name == "qwen3" else {"n_layer" if name == "gpt2" else "num_hidden_layers": 2}
    return make(folder, name, **layers | SETTINGS[name] | changes)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    model = make_dropping(tmp_path_factory.mktemp("gpt2"), "gpt2")
    return model, reference(model)


@pytest.mark.parametrize(
    ("name", "changes"),
    [(name, {}) for name in (ARCHITECTURES if FULL else ["mistral", "gpt_neox"])]
    + [("gpt_neox", {"use_parallel_residual": False})],
    ids=str,
)
def test_dropout_acts_where_transformers_has_it(train, tmp_path, name, changes):
    model = make_dropping(tmp_path, name, **changes)
    train(model, RECORDS, "--no-shuffle", cp=3, recompute="on", **FLAGS).assert_matches(*reference(model))


@pytest.mark.parametrize(
    "split",
    [
        {},
        {"dp": 2, "cp": 2},
        {"dp": 4},
        {"cp": 3, "strategy": "ring", "layout": "zigzag-documents"},
        {"cp": 5, "strategy": "allgather", "layout": "contiguous"},
        {"cp": 3, "strategy": "alltoall", "isa": "portable"},
        {"cp": 4, "strategy": "hybrid", "layout": "balanced"},
    ],
    ids=str,
)
def test_the_masks_do_not_depend_on_the_split(train, gpt2, split):
    train(gpt2[0], RECORDS, "--no-shuffle", **FLAGS, **split).assert_matches(*gpt2[1])


def test_a_shard_of_several_mlp_tiles(train, gpt2):
    rows, data = [[59] * 27], oracle.random_records(*[59] * 27)
    training = train(gpt2[0], data, "--no-shuffle", seed=FLAGS["seed"])
    training.assert_matches(*reference(gpt2[0], 1, rows, data))


def test_each_step_has_other_masks(train, gpt2):
    first, second = train(gpt2[0], RECORDS, "--no-shuffle", steps=2, lr=0, **FLAGS).column("loss")
    assert second == pytest.approx(reference(gpt2[0], step=2)[0], rel=1e-5)
    assert abs(first - second) > 1e-3


@pytest.mark.sanitized
def test_threads_recomputation_and_a_resume_change_no_bit(train, gpt2):
    flags = {"cp": 3, "lr": 1e-2, "gradients": False, **FLAGS}
    unbroken = train(gpt2[0], RECORDS, steps=3, **flags)
    out = train(gpt2[0], RECORDS, "--resume", steps=1, **flags).out
    resumed = train(gpt2[0], RECORDS, "--resume", steps=3, out=out, threads=2, recompute="on", **flags)
    assert resumed.untimed == unbroken.untimed and resumed.weights == unbroken.weights
    changed = train(gpt2[0], RECORDS, "--resume", "--no-dropout", steps=4, out=out, **flags).result
    assert changed.returncode == 2 and "--no-dropout" in changed.stderr


def test_gpt2_drops_a_tenth_by_default(train, tmp_path):
    """A position's embedding gets no gradient where its one token's was dropped."""
    model = oracle.make_model(tmp_path / "model", family="gpt2", base=GPT2, n_layer=1, n_positions=301)
    oracle.edit_config(model, attn_pdrop=..., embd_pdrop=..., resid_pdrop=...)
    data = oracle.random_records(301)
    training = train(model, data, seed=FLAGS["seed"])
    training.assert_matches(*reference(model, 1, [[301]], data))
    dropped = oracle.load_file(training.out / "gradients.safetensors")["transformer.wpe.weight"][:-1] == 0
    assert dropped.double().mean() == pytest.approx(0.1, abs=0.01)


def test_the_flag_evaluation_and_score_have_no_dropout(train, gpt2, tmp_path):
    expected = oracle.loss_and_gradients(gpt2[0], RECORDS)
    train(gpt2[0], RECORDS, "--no-dropout", cp=3, **FLAGS).assert_matches(*expected)
    data = oracle.write_records(tmp_path / "data.jsonl", RECORDS)
    evaluated = train(gpt2[0], data, eval_data=data, lr=0, **FLAGS)
    assert evaluated.column("eval_loss") == pytest.approx([expected[0]], rel=1e-5)
    scored = records(run("score", "--model", gpt2[0], "--data", data))
    assert -np.concatenate([line["logprobs"] for line in scored]).mean() == pytest.approx(
        expected[0], rel=1e-5
    )


@pytest.mark.parametrize("objective", ["grpo", "gspo"])
def test_a_policy_is_compared_with_its_old_log_probs_without_dropout(train, gpt2, objective):
    rollouts = oracle.random_rollouts([11], [(0, 9), (0, 13)])
    for rollout, scored in zip(rollouts, oracle.scores_of(oracle.load(gpt2[0]), rollouts), strict=True):
        rollout |= {"advantage": 1, "old_logprobs": scored["logprobs"].tolist()}
    assert train(gpt2[0], rollouts, objective=objective, cp=3).column("loss") == pytest.approx([-1], abs=1e-5)


def test_verify_compares_degrees_with_dropout(gpt2):
    words = ["verify", "--model", gpt2[0], "--cp", 3, "--tokens", 80]
    dropping, plain = run(*words).stdout, run(*words, "--no-dropout").stdout
    assert dropping.endswith("ok\n") and plain.endswith("ok\n")
    assert dropping.splitlines()[0] != plain.splitlines()[0]
