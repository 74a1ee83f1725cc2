"""Bad input gets one line that names the cause, on every rank, and nothing is written."""

import os
import shutil

import oracle
import pytest
from program import FULL, PROGRAM, assert_fails, run
from safetensors.torch import load_file, save_file

RECORDS = oracle.random_records(12)


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def assert_refused(training, *phrases, code=2):
    assert_fails(training.result, *phrases, code=code)
    assert not training.out.exists()


def assert_refused_on_each(ranks, training, phrase):
    lines = [line for line in training.result.stderr.splitlines() if line.startswith("ringspan: ")]
    assert training.result.returncode == 2
    assert len(lines) == ranks and all(phrase in line for line in lines), training.result.stderr
    assert not training.out.exists()


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"model_type": "mamba"}, '"mamba" is not supported'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"sliding_window": 128}, "sliding_window is 128"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, '"dynamic" is not supported'),
        ({"rope_scaling": {"type": "linear"}}, "needs a factor"),
        ({"rope_scaling": {"factor": 2}}, "has no setting factor"),
        ({"num_key_value_heads": 4}, "does not divide"),
        ({"head_dim": 258}, "head_dim is 258"),
        ({"hidden_size": "42"}, 'hidden_size is "42"'),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ({"intermediate_size": 54}, "gate_proj.weight is 53 by 42"),
        ({"num_hidden_layers": 3}, "lack model.layers.2."),
        ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight has no place"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "own code"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ({"transformers_weights": "../other.safetensors"}, "transformers_weights"),
    ],
)
@pytest.mark.sanitized
def test_a_config_that_would_be_computed_wrongly(train, model, changes, phrase):
    oracle.edit_config(model, **changes)
    assert_refused(train(model, RECORDS, cp=3), phrase)


def test_an_unknown_setting_is_named(train, model):
    oracle.edit_config(model, trained_by="a script")
    result = train(model, RECORDS).result
    assert result.returncode == 0 and "the setting trained_by is unknown" in result.stderr


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_or_missing_file(train, model, name):
    os.truncate(model / name, (model / name).stat().st_size - 9)
    assert_refused(train(model, RECORDS, cp=2), name)
    if FULL or name == "model.safetensors":
        assert_refused_on_each(3, train(model, RECORDS, mpi=3), name)
    (model / name).unlink()
    assert_refused(train(model, RECORDS, cp=2), name)


def test_bad_data(train, tiny, tmp_path):
    outside = [*RECORDS, {"input_ids": [1, 101]}]
    assert_refused(train(tiny, outside, cp=2), ".jsonl:2:", "101")
    assert_refused_on_each(3, train(tiny, outside, mpi=3), ".jsonl:2:")
    assert_refused(train(tiny, tmp_path / "absent.txt"), "absent.txt")
    assert_refused(train(tiny, [{"input_ids": []}]), "no token")


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ({"cp": 0}, "--cp"),
        ({"isa": "mmx"}, "no kernels for 'mmx'"),
        ({"env": {"RINGSPAN_ISA": "mmx"}}, "RINGSPAN_ISA"),
        ({"cp": 2, "key_budget": 10}, "key budget of 10 bytes"),
        ({"cp": 2, "ulysses_degree": 3}, "Ulysses degree is 3"),
        ({"cp": 4, "ulysses_degree": 2, "strategy": "ring"}, "needs the hybrid"),
    ],
)
@pytest.mark.sanitized
def test_bad_flags(train, tiny, flags, phrase):
    assert_refused(train(tiny, RECORDS, **flags), phrase)


def test_the_launcher_of_another_mpi(train, tiny):
    env = {"PMI_SIZE": 2, "PMI_RANK": 0, "OMPI_MCA_btl": "self", "OMPI_MCA_oob_tcp_if_include": "lo"}
    assert_refused(train(tiny, RECORDS, cp=2, env=env), "started 2 ranks", "MPI sees 1")


@pytest.mark.parametrize(
    ("mpi", "env"),
    [(0, {"PMI_SIZE": 1, "PMI_RANK": 0, "SLURM_STEP_NUM_TASKS": 1}), (0, {"SLURM_NTASKS": 4}), (1, {})],
    ids=["srun --pty", "sbatch", "mpirun -n 1"],
)
def test_one_process_of_a_launcher_runs_its_ranks_as_threads(train, tiny, mpi, env):
    training = train(tiny, RECORDS, dp=2, cp=3, mpi=mpi, env=env)
    assert training.metrics and "2 replicas of 3 ranks" in training.result.stderr
    assert "MPI" not in training.result.stderr


def test_ranks_with_different_flags(tiny, tmp_path):
    data = oracle.write_records(tmp_path / "data.jsonl", RECORDS)
    common = ["train", "--model", tiny, "--data", data, "--out", tmp_path / "out", "--seq-len", 9, "--steps"]
    result = run(*common, 1, ":", "-n", 1, PROGRAM, *common, 2, mpi=1)
    assert result.returncode == 2
    assert result.stderr.count("ranks differ in --steps: 1 on rank 0, 2 on rank 1") == 2


def test_a_rank_bound_to_one_core_is_warned(train, tiny):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        result = train(tiny, RECORDS, mpi=1, threads=2).result
    finally:
        os.sched_setaffinity(0, cores)
    assert result.returncode == 0 and "bound to 1 core" in result.stderr and "--bind-to none" in result.stderr


def test_an_earlier_run_is_not_overwritten(train, tiny):
    first = train(tiny, RECORDS)
    before = {path: path.read_bytes() for path in first.out.rglob("*") if path.is_file()}
    assert_fails(train(tiny, RECORDS, out=first.out, lr=1).result, "metrics.jsonl")
    assert_fails(train(tiny, RECORDS, out=first.out / "metrics.jsonl").result, "is a file")
    assert {path: path.read_bytes() for path in first.out.rglob("*") if path.is_file()} == before


@pytest.mark.sanitized
def test_a_loss_that_is_not_finite_stops_the_run(train, model):
    weights = load_file(model / "model.safetensors")
    weights["model.layers.0.self_attn.k_proj.weight"][0, 0] = float("nan")
    save_file(weights, model / "model.safetensors")
    training = train(model, RECORDS, cp=3)
    assert training.result.returncode == 1 and "stopped before the update" in training.result.stderr
    assert list(training.out.iterdir()) == []


def test_weights_that_overflow_are_not_saved_as_if_nothing_were_wrong(train, tiny):
    lost = train(tiny, RECORDS, lr=1e39)
    assert lost.result.returncode == 1 and "not finite after the last step" in lost.result.stderr
    assert not (lost.out / "model").exists()
    kept = train(tiny, RECORDS, lr=1e6, save_type="fp16")
    assert "saved in fp32" in kept.result.stderr
    assert all(tensor.isfinite().all() for tensor in load_file(kept.out / "model/model.safetensors").values())


@pytest.mark.sanitized
def test_outputs_that_could_not_be_written_are_refused_first(train, tiny, tmp_path):
    out = tmp_path / "out"
    assert_refused(
        train(tiny, RECORDS, out=out, trace=tiny / "config.json/a/t.json"), "config.json is a file"
    )
    for trace in [out, f"{out}/./model/t.json", out / "metrics.jsonl", out / "gradients.safetensors"]:
        flags = {"gradients": False, "save_gradients": out / "gradients.safetensors"}
        assert_refused(train(tiny, RECORDS, out=out, trace=trace, **flags), "in the way of")


def test_a_window_that_is_switched_off_is_no_obstacle(train, model, tiny):
    oracle.edit_config(model, sliding_window=4, use_sliding_window=False)
    assert train(model, RECORDS).column("loss") == train(tiny, RECORDS).column("loss")
