import collections
import gc
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import oracle
import pytest
import torch
from program import FULL, Result, as_words, run

gc.set_threshold(100_000)  # each full collection walks through all of PyTorch and transformers
torch.set_num_threads(1)  # on tiny models, its threads only spin while other tests need the cores


def pytest_make_parametrize_id(val, argname):
    """So that `-k "not mpi"` leaves out what the sanitized builds cannot run."""
    return (f"mpi{val}" if val else "threads") if argname == "mpi" else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """`-m sanitized` repeats tests on a slower build: outside a full run, every third case of each file."""
    if FULL or config.option.markexpr != "sanitized":
        return
    cases = collections.defaultdict(itertools.count)
    items[:] = [item for item in items if next(cases[item.path]) % 3 == 0]


def pytest_sessionfinish():
    gc.freeze()  # or the interpreter spends seconds on a last collection


@dataclass
class Training:
    result: Result
    out: Path

    @property
    def metrics(self):
        assert self.result.returncode == 0, self.result.stderr
        return [json.loads(line) for line in (self.out / "metrics.jsonl").read_text().splitlines()]

    @property
    def untimed(self):
        return [{name: value for name, value in line.items() if name != "seconds"} for line in self.metrics]

    @property
    def weights(self):
        return (self.out / "model/model.safetensors").read_bytes()

    def column(self, name):
        return [line[name] for line in self.metrics]

    def assert_matches(self, loss, gradients):
        norm = sum(float(gradient.square().sum()) for gradient in gradients.values()) ** 0.5
        assert self.metrics[0]["loss"] == pytest.approx(loss, rel=1e-5)
        assert self.metrics[0]["grad_norm"] == pytest.approx(norm, rel=1e-5)
        oracle.assert_tensors_match(self.out / "gradients.safetensors", gradients)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return oracle.make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def train(tmp_path):
    """Runs `ringspan train` into a new folder. `data` is records or a path, and keywords are flags."""
    numbers = itertools.count()

    def run_train(model, data, *switches, mpi=0, env=None, gradients=True, **flags):
        out = tmp_path / f"run{next(numbers)}"
        if isinstance(data, list):
            data = oracle.write_records(out.with_suffix(".jsonl"), data)
        flags = {"model": model, "data": data, "out": out, "seq_len": 4096, "steps": 1} | flags
        if gradients:
            flags["save_gradients"] = out / "gradients.safetensors"
        return Training(run("train", *as_words(flags), *switches, mpi=mpi, env=env), flags["out"])

    return run_train
