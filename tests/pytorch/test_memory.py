"""MLPs in chunks, and the dry run."""

import copy
import os
import re
from unittest import mock

import dry_run
import gloo_ranks
import models
import pytest
import transformers
from accelerate.state import AcceleratorState
from sweeps import sweep
from test_models import DOCUMENTS, learn
from thread_ranks import on_threads

import ringspan
from ringspan import memory
from ringspan._training.dry_run import Run, budget_of

FAMILIES = ["llama", "qwen3_moe", "gpt2", "gpt_oss", "llama4_text", "qwen3_next", "mixtral"]


@pytest.mark.parametrize("family", sweep(FAMILIES, sample=FAMILIES[:2]))
def test_mlps_in_chunks_give_the_same_gradients(family):
    source, reference = models.make(family), models.exact(family)
    source.gradient_checkpointing_enable()
    copies, widths = [copy.deepcopy(source) for _ in range(3)], []

    def work(group):
        model = copies[group.rank]
        cp = ringspan.parallelize(model, group, "sum", mlp_chunk=7)
        for module in model.modules():
            if "SiLU" in type(module).__name__ and family == "llama":
                module.register_forward_pre_hook(lambda _, given: widths.append(given[0].size(1)))
        loss = learn(models.packed(DOCUMENTS))(model, cp)
        cp.remove()
        assert not any("forward" in vars(module) for module in model.modules())
        return loss

    assert on_threads(3, work) == [pytest.approx(models.solve(reference, DOCUMENTS), rel=1e-5)] * 3
    models.assert_gradients(models.sum_of_gradients(copies), reference)
    assert family != "llama" or max(widths) == 7


SMALL = dry_run.LLAMA | {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
}


@pytest.mark.parametrize("group", [4])
def test_the_dry_run_expects_what_a_rank_holds(group):
    run, config = Run(4096, 4, fsdp=True, precision="fp32", on_gpus=False), transformers.LlamaConfig(**SMALL)
    AcceleratorState._reset_state(reset_partial_state=True)
    with mock.patch.dict(os.environ, gloo_ranks.torchrun_variables()):
        measured = dry_run.measured(config, run)
    assert budget_of(config, run).on_device == pytest.approx(measured, rel=0.15)


def test_offloading_and_chunks_lower_what_it_prints(tmp_path, capsys):
    transformers.LlamaConfig(**SMALL).save_pretrained(tmp_path)

    def printed(*flags):
        assert memory.main(["--model", str(tmp_path), "--tokens", "4M", "--cp", "4", *flags]) == 0
        return {name: float(x) for name, x in re.findall(r"(.*?) +([\d.]+) GiB", capsys.readouterr().out)}

    usual, offloaded, chunked = printed(), printed("--offload"), printed("--mlp-chunk", "256k")
    assert offloaded["Offloaded to its host"] == 3 * 64 * 4 / 1024
    assert offloaded["Activations"] == pytest.approx(usual["Activations"] - 2 * 64 * 4 / 1024, abs=0.26)
    assert chunked["On each device"] < 0.8 * usual["On each device"]
    assert memory.main(["--model", str(tmp_path), "--tokens", "9", "--offload", "--no-checkpointing"]) == 2
    assert "--offload moves" in capsys.readouterr().err
