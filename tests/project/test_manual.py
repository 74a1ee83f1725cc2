"""The manual's examples, as they are written. Tiny random models stand in the cache under the hub's names."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from unittest import mock

import gloo_ranks
import manual
import models
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
import trl_runs
import vision_models
from accelerate.state import AcceleratorState
from datasets import Dataset
from launcher import PACKAGE, started
from program import BUILD, FULL, REPOSITORY, mpirun
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.data import DataLoader

import ringspan

SHELL, PYTHON, C = map(manual.in_language, ("sh", "python", "c"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_every_block_is_of_a_kind_that_is_run():
    assert {block.language for block in manual.BLOCKS} == {"sh", "python", "c", "cmake", "text"}
    assert set(manual.in_language("cmake")) == {"library-1"}  # in test_install.py
    assert set(C) == {"library-1", "cuda-1"}
    in_other_tests = {f"other-trainers-{number}" for number in (1, 2, 3)}
    assert set(PYTHON) == {*CONTEXTS, "pytorch-1", "faults-1", *in_other_tests}


def test_every_link_leads_somewhere():
    for page in [*manual.PAGES, REPOSITORY / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            assert not anchor or anchor in anchors, f"{page.name}: {path}#{anchor}"


def test_the_index_lists_every_page():
    listed = set(re.findall(r"\]\(([\w-]+\.md)", (REPOSITORY / "docs/README.md").read_text()))
    assert listed == {page.name for page in manual.PAGES} - {"README.md"}


# Commands


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": len(tokenizer),
    }
    for name, family in [(SMOLLM2, "llama"), ("EleutherAI/pythia-70m", "gpt_neox")]:
        root = folder / f"models--{name.replace('/', '--')}"
        model = models.make(family, device="cpu", max_position_embeddings=2048, **sizes)
        for part in (model, tokenizer):
            part.save_pretrained(root / "snapshots" / ("0" * 40))
        (root / "refs").mkdir()
        (root / "refs/main").write_text("0" * 40)
    return folder


MPIRUN = [word for word in mpirun(1)[:-2] if word not in ("--bind-to", "none")]
# Building and installing have tests of their own, and the launchers are kept to the loopback interface.
PRELUDE = f"""
make() {{ :; }}
pip() {{ :; }}
PATH={BUILD}:$PATH
python() {{ {sys.executable} "$@"; }}
torchrun() {{ python {REPOSITORY / "tests/support/launcher.py"} "$@"; }}
mpirun() {{ command {shlex.join(MPIRUN)} "$@"; }}
"""


@pytest.mark.parametrize("name", [name for name in SHELL if not name.startswith("cuda")])
def test_commands(name, cache, tmp_path):
    on_gpus = "--device cuda" in SHELL[name]
    if not FULL and re.search(r"--device cuda|torchrun|python |bible |--steps (20|1000)", SHELL[name]):
        pytest.skip("a minute or so")
    for folder in ("docs", "examples", "include", "python"):
        (tmp_path / folder).symlink_to(REPOSITORY / folder)
    (tmp_path / "build").symlink_to(BUILD)
    prelude = PRELUDE + f"PATH={BUILD / 'emulator'}:$PATH\n" * on_gpus
    (tmp_path / "MODEL").symlink_to(next(cache.glob("*SmolLM2*/snapshots/*")))
    (tmp_path / "books").mkdir()
    for path in ("book.txt", "books/one.txt"):
        (tmp_path / path).write_text("A short book, of which every word is said twice. " * 2)
    env = os.environ | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(PACKAGE)}
    command = ["bash", "-e", "-o", "pipefail", "-c", prelude + SHELL[name].replace("&&", ";")]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=1500)
    assert result.returncode == 0, result.stderr[-3000:]


# Python


def around_parallelize(group):
    (ids, labels), *_ = models.documents(31)
    return {"model": models.make(), "ids": ids[None], "labels": labels[None]}


def under_fsdp(group):
    names = around_parallelize(group)
    return names | {"model": fully_shard(names["model"], mesh=init_device_mesh("cpu", (4,)))}


def around_replicas(group):
    batches = [models.packed(models.documents(9, 20, seed=seed)) for seed in range(2)]
    return under_fsdp(group) | {
        "device": "cpu",
        "dp": 2,
        "degree": 2,
        "dataset": range(8),
        "batches": batches,
    }


def around_whole_tensors(group):
    return dict(zip("qkv", torch.randn(3, 1, 2, 11, 4), strict=True), lengths=[4, 7])


def around_shards(group):
    plan = ringspan.Plan(ringspan.Mask(11), group)
    return dict(zip("qkv", torch.randn(3, len(plan.indices), 2, 4), strict=True), plan=plan)


def around_a_recurrence(group):
    tensors = dict(zip("qkv", torch.randn(3, 1, 11, 2, 4), strict=True), x=torch.randn(1, 11, 5))
    return tensors | {
        "g": -torch.rand(1, 11, 2),
        "beta": torch.rand(1, 11, 2),
        "weight": torch.randn(5, 4),
        "lengths": [4, 7],
    }


def around_images(group):
    model = fully_shard(vision_models.make("qwen3_5"), mesh=init_device_mesh("cpu", (4,)))
    return {"model": model, "batch": vision_models.documents("qwen3_5")[0]}


def around_a_module(group):
    attention = torch.nn.ModuleDict({"inner_attention": torch.nn.Identity()})
    layers = torch.nn.ModuleList([torch.nn.ModuleDict({"attention": attention})])
    mesh = init_device_mesh("cpu", (1, 4), mesh_dim_names=("dp", "cp"))
    return {"model": torch.nn.ModuleDict({"layers": layers}), "mesh": mesh}


def around_rollouts(group):
    embedding = torch.nn.Embedding(9, 4)
    return {
        "prompts": [[1, 2, 3]] * 2,
        "responses": [[4, 5], [6, 7, 8]],
        "loss_masks": [[1, 1], [1, 0, 1]],
        "old": [[-2.0, -2.0], [-2.0, -2.0, -2.0]],
        "rewards": [0.0, 1.0],
        "groups": [0, 0],
        "model": lambda ids, positions, plan: embedding(ids),
        "head_weight": embedding.weight,
    }


def around_a_loader(group):
    model, loader = models.make(), [models.packed(models.documents(9, 20 + more)) for more in range(2)]
    return {"model": model, "cp": ringspan.parallelize(model, group, "sum"), "loader": loader}


def around_documents(group):
    model, lengths = models.make(), [9, 20, 3, 41, 7]
    cp = ringspan.parallelize(model, group, "sum")
    return {
        "model": model,
        "cp": cp,
        "lengths": lengths,
        "dataset": models.documents(*lengths),
        "collate": models.packed,
    }


def around_a_pipeline(group):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "cp"))
    batches = [models.packed(models.documents(9, 20, seed=seed)) for seed in range(4)]
    return {"mesh": mesh, "cp": ringspan.parallelize(models.make(), mesh["cp"], "mean"), "batches": batches}


def around_the_trainer(group):
    AcceleratorState._reset_state(reset_partial_state=True)
    settings = {"max_steps": 1, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    args = transformers.TrainingArguments(tempfile.gettempdir(), **settings)
    data = [{"input_ids": ids, "labels": labels} for ids, labels in models.documents(*[9] * 8)]
    return {"model": models.make(), "args": args, "data": data, "collator": torch.utils.data.default_collate}


def around_trl(group):
    AcceleratorState._reset_state(reset_partial_state=True)
    config = trl.SFTConfig(tempfile.gettempdir(), **trl_runs.USUAL | {"max_steps": 1})
    model = models.make(name_or_path=SMOLLM2)  # where TRL finds a tokenizer
    data = Dataset.from_list([{"input_ids": ids.tolist()} for ids, _ in models.documents(*[9] * 8)])
    return {"model": model, "config": config, "data": data}


CONTEXTS = {
    "README-1": under_fsdp,
    "README-2": around_trl,
    "README-3": around_whole_tensors,
    "backends-1": around_shards,
    "clusters-1": around_documents,
    "masks-1": lambda group: {},
    "objectives-1": around_rollouts,
    "other-systems-1": around_whole_tensors,
    "pytorch-2": around_shards,
    "pytorch-3": around_a_module,
    "recurrent-1": around_a_recurrence,
    "vision-1": around_images,
    "queueing-1": around_a_loader,
    "queueing-2": lambda group: around_shards(group) | {"lengths": [4, 7]},
    "transformers-1": under_fsdp,
    "parallelism-1": around_replicas,
    "parallelism-2": around_a_pipeline,
    "trainer-1": around_the_trainer,
    "trl-1": around_trl,
}
IMPORTED = [ringspan, DataLoader, fully_shard, init_device_mesh, parallelize_module]


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize("name", CONTEXTS)
def test_an_excerpt_of_python(group, name):
    names = {thing.__name__: thing for thing in IMPORTED} | {"group": group}
    with mock.patch.dict(os.environ, gloo_ranks.torchrun_variables(), CI="1"):  # no telemetry from TRL
        exec(PYTHON[name], names | CONTEXTS[name](group))
    dist.barrier(group)


def test_the_python_script_under_a_watchdog():
    start = 'dist.init_process_group("gloo")\n'
    with started(3, "-c", PYTHON["pytorch-1"].replace(start, start + PYTHON["faults-1"])) as processes:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * 3
    assert all("torch.Size([1, 8, 1001, 64])" in text for text in printed)


# C

AROUND_A_LOSS = """
#include <math.h>
#include <ringspan/ringspan.h>

int main(void) {
    enum { tokens = 5, hidden = 1, vocabulary = 3, samples = 1, rank = 0 };
    float states[tokens] = {1, 2, 3, 4, 5}, weight[vocabulary] = {0}, advantages[samples] = {2};
    float logprobs[2], entropy[2], d_logprobs[2], d_entropy[2];
    float d_states[tokens] = {0}, d_weight[vocabulary] = {0};
    int64_t response_ids[2] = {1, 1}, targets[2];
    rsp_response responses[samples] = {{3, 2, 2}};
    const bool *loss_mask = NULL;
    rsp_group *group = NULL;
    rsp_layout *layout;
    rsp_terms *terms;
    rsp_head *head;
    rsp_metrics metrics;
    if (rsp_layout_from_runs(tokens, 1, &(rsp_run){0, tokens, 0}, 1, &layout)) return 1;
    if (rsp_head_create(NULL, &head)) return 1;
    EXCERPT
    /* Both terms have a gradient of -1, a probability of 1/3, and states of 3 and 4. */
    return metrics.loss != -2 || fabs(d_weight[1] + 7 * 2 / 3.0) > 1e-5;
}
"""


def test_the_excerpt_of_c(tmp_path):
    (tmp_path / "app.c").write_text(AROUND_A_LOSS.replace("EXCERPT", C["library-1"]))
    libraries = [BUILD / "libringspan.a", "-lm", "-pthread"]
    subprocess.run(
        ["cc", "-Werror", "app.c", f"-I{REPOSITORY}/include", *libraries], cwd=tmp_path, check=True
    )
    assert subprocess.run([tmp_path / "a.out"]).returncode == 0
