"""`--device cuda` against float64, on the emulator or on a real GPU: RINGSPAN_BUILD chooses the program."""

import functools
import math

import formulas
import oracle
import pytest
import test_dropout
import torch
from program import FULL, assert_fails, few, records, run, sweep
from safetensors.torch import load_file
from test_architectures import ARCHITECTURES, RECORDS, ROWS, make
from test_objectives import LOGGED, TEMPERATURE, rollouts, settings_of  # noqa: F401

ONE_GPU = {"CUDA_VISIBLE_DEVICES": "0"}
# These sizes are multiples of 16 bytes, as a real model's are. Those of ARCHITECTURES are odd.
ALIGNED = {"hidden_size": 64, "intermediate_size": 88, "head_dim": 32, "num_attention_heads": 4}


@pytest.fixture
def train(train):
    return functools.partial(train, device="cuda")


def gradients_of(training):
    assert training.result.returncode == 0, training.result.stderr
    found = load_file(training.out / "gradients.safetensors")
    return {name.replace("embed_out", "lm_head"): x for name, x in found.items()}


def errors_of(got, want):
    return {name: float((got[name].double() - x).norm()) for name, x in want.items()}


def relative_error(got, want):
    return math.hypot(*errors_of(got, want).values()) / math.hypot(*(x.norm() for x in want.values()))


def under_autocast(folder, loss_of):
    model = oracle.load(folder, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model)
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_as_close_as_autocast(got, want, theirs):
    """A small tensor's error is noisy, so it has a wider margin than all of them together."""
    ours, allowed = errors_of(got, want), errors_of(theirs, want)
    ratios = {name: ours[name] / allowed[name] for name in want}
    ratio = math.hypot(*ours.values()) / math.hypot(*allowed.values())
    print(f"{ratio:.2f} times the error under autocast, and at most {max(ratios.values()):.2f} in a tensor")
    assert ratio < 1.5 and max(ratios.values()) < 2, max(ratios, key=ratios.get)


def check(training, model, data=RECORDS):
    loss, want = oracle.loss_and_gradients(model, data)
    theirs = under_autocast(model, lambda own: oracle.loss_of(own, data))
    got = gradients_of(training)
    assert_as_close_as_autocast(got, want, theirs)
    assert training.metrics[0]["loss"] == pytest.approx(loss, rel=5e-3)
    norm = math.hypot(*(x.double().norm() for x in got.values()))
    assert training.metrics[0]["grad_norm"] == pytest.approx(norm, rel=1e-5)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_family(train, tmp_path, name, ranks):
    model = make(tmp_path, name)
    check(train(model, RECORDS, cp=ranks, seq_len=110, global_batch_size=2), model)


@sweep(name=["qwen3", "olmo2", "llama"], gpus=["0", "0,1", None], replicas=[1, 2])
def test_aligned_sizes_and_ranks_that_share_gpus(train, tmp_path, name, gpus, replicas):
    model = make(tmp_path, name, **ALIGNED, attention_bias=name == "llama", mlp_bias=name == "llama")
    degrees = {"dp": replicas, "cp": 3 if replicas == 1 else 2}
    check(train(model, RECORDS, **degrees, **ROWS, env={"CUDA_VISIBLE_DEVICES": gpus}), model)


@pytest.mark.parametrize("strategy", few(["alltoall"], ["ring", "allgather", "hybrid", "relay"]))
def test_a_strategy_and_ranks_without_a_token(train, tiny, strategy):
    data = [*oracle.random_records(70), *oracle.random_records(2)]
    flags = {"cp": 4, "strategy": strategy, "seq_len": 70, "global_batch_size": 2}
    check(train(tiny, data, **flags), tiny, data)


def test_several_chunks_of_logits_and_tiles_of_the_mlp(train, tmp_path):
    model = make(tmp_path, "llama", num_hidden_layers=1, num_attention_heads=2)
    data = oracle.random_records(*[61] * 70)
    flags = {"seq_len": 4300, "recompute": "on"}
    needed = train(model, data, "--dry-run", **flags).result.stdout.split("total")[1].split()[0]
    training = train(model, data, **flags, max_memory=int((float(needed) - 0.2) * 2**20))
    assert "note: the MLP takes" in training.result.stderr
    check(training, model, data)


@pytest.mark.parametrize("name", ARCHITECTURES if FULL else ["qwen3", "gpt_neox"])
def test_recomputation_and_offloading_change_no_bit(train, tmp_path, name):
    model = make(tmp_path, name)
    first, *others = (
        train(model, RECORDS, "--deterministic", cp=2, steps=2, lr=1e-3, **way).weights
        for way in [{"recompute": "off"}, {"offload": "on"}, *[{"recompute": "on"}] * FULL]
    )
    assert all(weights == first for weights in others)


@pytest.mark.parametrize("name", few(["gpt2"], ["gpt_neox", "mistral"]))
def test_dropout_has_the_cpus_masks(train, tmp_path, name):
    model = test_dropout.make_dropping(tmp_path, name)
    training = train(model, test_dropout.RECORDS, "--no-shuffle", cp=3, **test_dropout.FLAGS)
    assert relative_error(gradients_of(training), test_dropout.reference(model)[1]) < 0.03


@sweep(objective=["lm", "grpo", "gspo"], reduction=["token", "sample"], degree=[1, 3, 3])
def test_every_objective(train, tiny, rollouts, objective, reduction, degree):  # noqa: F811
    """The clips are wide, since a ratio near one may fall on its other side in bf16. A log-prob is off by
    about 0.025 under autocast too, and two responses of one token are a quarter of a mean over samples."""
    settings = settings_of(objective, reduction)
    settings |= (
        {"clip_low": 0.9, "clip_high": 0.03 if objective == "gspo" else 9} if objective != "lm" else {}
    )
    data = [record | {"advantage": i % 3 - 0.8} for i, record in enumerate(rollouts)]
    del data[0]["old_logprobs"]

    def metrics_of(model):
        return formulas.metrics_of(oracle.scores_of(model, data, TEMPERATURE), **settings)

    exact = oracle.load(tiny)
    want = metrics_of(exact)
    want["total"].backward()
    flags = {name.replace("reduction", "loss_reduction"): value for name, value in settings.items()}
    training = train(
        tiny, data, cp=degree, temperature=TEMPERATURE, seq_len=110, global_batch_size=2, **flags
    )
    gradients = {name: parameter.grad for name, parameter in exact.named_parameters()}
    theirs = under_autocast(tiny, lambda model: metrics_of(model)["total"])
    assert_as_close_as_autocast(gradients_of(training), gradients, theirs)
    bounds = {"rel": 0.03, "abs": 6e-3 if reduction == "sample" else 3e-3}
    for name, value in want.items():
        assert training.metrics[0][LOGGED.get(name, name)] == pytest.approx(value.item(), **bounds)


def test_a_step_that_is_not_finite_names_its_record(train, tiny, rollouts):  # noqa: F811
    data = [dict(record) for record in rollouts]
    data[6]["old_logprobs"] = [-200.0] * len(data[6]["old_logprobs"])
    data[6]["advantage"] = -1
    result = train(tiny, data, "--no-shuffle", cp=2, objective="grpo", seq_len=91, global_batch_size=4).result
    assert result.returncode == 1 and ".jsonl:7: its advantage is huge" in result.stderr, result.stderr


def test_adamw_with_clipping_is_pytorchs_on_the_same_gradients(train, tiny):
    settings = {"lr": 1e-2, "weight_decay": 0.3, "eps": 1e-3}
    training = train(tiny, RECORDS, cp=3, max_grad_norm=0.1, **settings)
    model = oracle.load(tiny)
    for name, gradient in gradients_of(training).items():
        model.get_parameter(name).grad = gradient.double()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.2
    torch.optim.AdamW(model.parameters(), **settings).step()
    oracle.assert_tensors_match(
        training.out / "model/model.safetensors", dict(model.named_parameters()), 1e-6
    )


def test_checkpoints_move_between_devices(train, tiny, tmp_path):
    data = oracle.write_records(tmp_path / "data.jsonl", RECORDS)
    flags = {"lr": 1e-2, "gradients": False, "eval_data": data}
    want = train(tiny, data, device="cpu", steps=6, **flags)
    for steps, device, cp in [(2, "cuda", 3), (4, "cpu", 2), (6, "cuda", 1)]:
        got = train(tiny, data, "--resume", device=device, cp=cp, steps=steps, out=tmp_path / "out", **flags)
        assert got.metrics[-1]["step"] == steps
    assert got.column("loss") == pytest.approx(want.column("loss"), abs=0.04)
    assert got.column("loss")[-1] < 0.7 * got.column("loss")[0]
    assert run("verify", "--model", got.out / "model", "--device", "cuda", "--tokens", 20).returncode == 0
    assert got.metrics[-1]["eval_loss"] == pytest.approx(want.metrics[-1]["eval_loss"], abs=0.04)


def test_a_resumed_run_has_the_same_bits(train, tiny, tmp_path):
    resume = functools.partial(
        train, tiny, RECORDS, "--deterministic", "--resume", cp=2, gradients=False, lr=1e-2
    )
    resume(steps=1, out=tmp_path / "out")
    assert resume(steps=2, out=tmp_path / "out").weights == resume(steps=2).weights


@pytest.mark.parametrize("name", ARCHITECTURES if FULL else ["qwen3"])
def test_score_and_verify(tmp_path, name):
    model, data = make(tmp_path, name), oracle.write_records(tmp_path / "data.jsonl", RECORDS)
    scored = records(run("score", "--model", model, "--data", data, "--cp", 3, "--device", "cuda"))
    for got, want in zip(scored, oracle.scores_of(oracle.load(model), RECORDS), strict=True):
        for field in ("logprobs", "entropy"):
            assert got[field] == pytest.approx(want[field].tolist(), abs=0.25)
    result = run("verify", "--model", model, "--cp", 3, "--tokens", 80, "--device", "cuda", env=ONE_GPU)
    assert result.stdout.endswith("ok\n") and "in bf16" in result.stdout, result


def test_the_cpu_stays_the_default_and_the_flag_is_named(tiny):
    note = "--device cuda would use"
    usual, chosen = (run("verify", "--model", tiny, "--cp", 2, *flag) for flag in ([], ["--device", "cpu"]))
    assert note in usual.stderr and note not in chosen.stderr and usual.stdout == chosen.stdout


def test_what_a_gpu_cannot_do_is_refused(train, tiny):
    assert_fails(train(tiny, RECORDS, "--exact").result, "--exact needs --device cpu")
    none = {"CUDA_VISIBLE_DEVICES": "-1"}
    assert_fails(train(tiny, RECORDS, env=none).result, "finds no GPU")
    assert_fails(train(tiny, RECORDS, "--dry-run", env=none).result, "--machine h100")
    assert_fails(train(tiny, RECORDS, max_memory=1 << 20).result, "no degree fits")
