"""The wheel, installed outside the checkout, with the examples and the cluster check on it."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from launcher import started
from program import FULL
from transformers import AutoModelForCausalLM, AutoTokenizer

REPOSITORY = Path(__file__).resolve().parents[2]


def pip(command, *words, nvcc=False):
    """Returns what it printed."""
    offline = ["--disable-pip-version-check", "--no-index", "--no-deps", "--no-build-isolation"]
    variables = os.environ | ({} if nvcc else {"CUDACXX": "/absent/nvcc"})
    command = [sys.executable, "-m", "pip", "--verbose", command, *offline, *words]
    result = subprocess.run(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    quickly = [] if FULL else ["--config-settings=cmake.define.CMAKE_C_FLAGS_RELEASE=-O0"]
    assert "built without its GPU kernels" in pip("wheel", *quickly, "--wheel-dir", folder, REPOSITORY)
    pip("install", "--target", folder / "site", *folder.glob("*.whl"))
    return folder / "site"


@pytest.mark.skipif(not FULL or not shutil.which("nvcc"), reason="minutes of nvcc")
def test_with_nvcc_the_wheel_has_our_kernels_and_still_serves_cpus(tmp_path):
    assert "built without" not in pip("install", "--target", tmp_path / "site", REPOSITORY, nvcc=True)
    assert b"hopper_forward" in (tmp_path / "site/ringspan/libringspan_python.so").read_bytes()
    statuses, printed = launch(tmp_path / "site", 2, REPOSITORY / "examples/llama3.py")
    assert statuses == [0] * 2 and "flex step 3" in printed


def launch(site, ranks, *arguments):
    with started(ranks, *arguments, site=site, forked=not FULL) as processes:
        printed = [process.communicate(timeout=600)[0] for process in processes]
    return [process.returncode for process in processes], printed[0]


def test_one_typed_wheel_serves_every_python_and_needs_no_mpi_or_cuda(site):
    (wheel,) = site.parent.glob("*.whl")
    assert "-py3-none-linux_" in wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    assert "ringspan/py.typed" in names and all(name.startswith("ringspan") for name in names)
    needed = subprocess.check_output(["readelf", "-d", site / "ringspan/libringspan_python.so"], text=True)
    assert set(re.findall(r"NEEDED.*\[(?:lib)?([a-z]+)", needed)) <= {"c", "m", "pthread", "ld"}


@pytest.mark.parametrize(
    ("example", "kinds"), [("llama3.py", ["sdpa", "flex"]), ("post_training.py", ["grpo", "dpo"])][: 1 + FULL]
)
def test_an_example_gives_the_unsplit_losses(site, example, kinds):
    statuses, printed = launch(site, 2 + FULL, REPOSITORY / "examples" / example)
    assert statuses == [0] * (2 + FULL)
    lines = re.findall(r"(\w+) step \d: loss (\S+), unsplit (\S+)", printed)
    assert [kind for kind, _, _ in lines] == [kind for kind in kinds for _ in range(3)]
    assert all(float(loss) == pytest.approx(float(unsplit), abs=1e-5) for _, loss, unsplit in lines)


@pytest.mark.skipif(
    not FULL or not (REPOSITORY / ".git").exists(), reason="a second build, from the last commit"
)
def test_the_package_installs_from_a_git_url(tmp_path):
    pip("install", "--target", tmp_path / "site", f"git+{REPOSITORY.as_uri()}")
    statuses, printed = launch(tmp_path / "site", 2, REPOSITORY / "examples/llama3.py")
    assert statuses == [0] * 2 and "flex step 3" in printed


@pytest.mark.skipif(not FULL, reason="a pretrained model, for minutes")
def test_fine_tuning_starts_from_the_unsplit_loss_and_saves_a_better_model(site):
    text, out = REPOSITORY / "LICENSE", site.parent / "tuned"
    statuses, printed = launch(
        site, 2, REPOSITORY / "examples/fine_tune.py", text, "--steps", "2", "--out", out
    )
    assert statuses == [0] * 2
    ids = AutoTokenizer.from_pretrained(out)(text.read_text(), return_tensors="pt").input_ids
    before, after = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(ids, labels=ids).loss.item()
        for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", out)
    )
    first, second = map(float, re.findall(r"loss (\S+)", printed))
    assert first == pytest.approx(before, abs=1e-4) and after < second < first


@pytest.mark.skipif(not FULL, reason="a pretrained model, for minutes")
def test_grpo_starts_on_policy_and_lowers_its_loss(site):
    statuses, printed = launch(site, 2, REPOSITORY / "examples/grpo.py")
    assert statuses == [0] * 2
    losses, divergences = (
        list(map(float, re.findall(rf"{name} (\S+),", printed))) for name in ("loss", "KL")
    )
    assert divergences[0] == 0 < divergences[1] and losses[2] < losses[1] < losses[0]


SMALL = ["--tokens-per-rank", "101", "--heads", "3", "--kv-heads", "1", "--dim", "8", "--repeats", "1"]


def test_verify_passes_every_strategy(site):
    statuses, printed = launch(site, 2, "-m", "ringspan.verify", *SMALL)
    assert statuses == [0] * 2
    assert re.findall(r"^(\w+) .* ok$", printed, re.M) == [
        "auto",
        "ring",
        "allgather",
        "alltoall",
        "hybrid",
        "relay",
    ]
    assert "PyTorch's own CP" in printed
    rates = re.search(
        r"machine=ringspan.Machine\(ranks_per_node=None, flops=(.*), "
        r"bandwidth=(.*), node_bandwidth=(.*), latency=(.*)\)",
        printed,
    )
    assert all(float(rate) > 0 for rate in rates.groups())


def test_verify_fails_if_one_ranks_keys_arrive_wrong(site):
    strategies = ["ring", "auto", "allgather", "alltoall", "hybrid"][: None if FULL else 1]
    spoil = f"""if True:
        import sys, ringspan.verify
        from ringspan._distributed.group import GroupCommunicator
        start = GroupCommunicator.start
        def spoiled(self, transfers, tag):
            for transfer in transfers:
                transfer.data.mul_(1.01 if transfer.sending and self.rank == 1 else 1)
            return start(self, transfers, tag)
        GroupCommunicator.start = spoiled
        ringspan.verify.STRATEGIES = {strategies}
        sys.exit(ringspan.verify.main())
    """
    statuses, printed = launch(site, 2, "-c", spoil, *SMALL)
    assert statuses == [1] * 2 and printed.count("WRONG") == len(strategies)
