"""`parallelize` beside the rest of PyTorch, on gloo ranks and against float64."""

import functools

import models
import peft
import pytest
import torch
import torch.distributed as dist
from models import assert_gradients, documents, gradients_of, packed, summed
from program import FULL
from sweeps import sweep
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import ringspan
from ringspan.pipeline import Pipeline

# Two replicas of two micro-batches each, which differ much in their targets.
STEP = [
    [documents(16, 25, seed=1), documents(16, seed=2)],
    [documents(31, 1, 7, seed=3), documents(2, seed=4)],
]
ALL = [doc for replica in STEP for docs in replica for doc in docs]


@functools.cache
def mesh_of(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def learn(model, cp, docs=ALL):
    loss = model(**cp.shard(**packed(docs))).loss
    loss.backward()
    return cp.reduce(loss).item()


def check(loss, gradients, reference=None, tolerance=5e-5):
    reference = reference or models.exact()
    assert loss == pytest.approx(models.solve(reference, ALL), rel=tolerance / 5)
    assert_gradients(gradients, reference, tolerance)


def with_fsdp(model, mesh, **options):
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module, mesh=mesh, **options)
    return model


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize(
    ("kind", "accumulates"),
    sweep(["ddp", "fsdp", "hsdp"], [True, False], sample=[("fsdp", True)]),
)
def test_data_parallelism_and_accumulation(group, kind, accumulates):
    mesh, model = mesh_of("dp", "cp"), models.make()
    if kind == "ddp":
        wrapped = DistributedDataParallel(model)
    else:
        wrapped = with_fsdp(model, mesh if kind == "hsdp" else mesh._flatten())
    cp = ringspan.parallelize(wrapped, mesh["cp"], "mean", data_parallel=mesh["dp"])
    (own,) = cp.sampler(STEP, shuffle=False)
    assert own == dist.get_rank() // 2
    if accumulates:
        batches, loss = [packed(docs) for docs in STEP[own]], 0
        count = cp.count_targets(batches)
        for batch in batches:
            share = wrapped(**cp.shard(**batch, num_items_in_batch=count)).loss
            share.backward()
            loss += cp.reduce(share).item()
    else:
        loss = learn(wrapped, cp, STEP[own][0] + STEP[own][1])
    check(loss, gradients_of(model))


@pytest.mark.parametrize("group", [4])
def test_replicas_with_three_micro_batches_and_with_one(group):
    mesh, model, reference = mesh_of("dp", "cp"), DistributedDataParallel(models.make()), models.exact()
    cp = ringspan.parallelize(model, mesh["cp"], "mean", data_parallel=mesh["dp"])
    rows = [(ids, ids) for ids, _ in documents(16, 16, 16, 2)]
    *earlier, last = batches = [packed([row]) for row in (rows[3:] if dist.get_rank() // 2 else rows[:3])]
    assert cp.count_targets(batches) == 46
    with model.no_sync():
        for batch in earlier:
            model(**cp.shard(**batch, num_items_in_batch=46)).loss.backward()
    model(**cp.shard(**last, num_items_in_batch=46)).loss.backward()
    models.solve(reference, rows)
    assert_gradients(gradients_of(model.module), reference)


@pytest.mark.parametrize("group", [4])
def test_one_ranks_bad_batch_reaches_the_other_replica(group):
    mesh = mesh_of("dp", "cp")
    cp = ringspan.parallelize(models.make(), mesh["cp"], "sum", data_parallel=mesh["dp"])
    with pytest.raises(ValueError, match="must cover the batch's"):
        cp.shard(**packed(ALL) | ({"lengths": [1]} if dist.get_rank() == 3 else {}))
    assert cp.count_targets([{"input_ids": [1, 2], "labels": [1, 2]}]) == 2


def with_tensor_parallelism(model, mesh, head):
    """Megatron's plan: between the blocks, `SequenceParallel` splits each rank's shard once more."""
    gathered = {
        "input_kwarg_layouts": {"hidden_states": Shard(1)},
        "desired_input_kwarg_layouts": {"hidden_states": Replicate()},
    }
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "model.layers.*.*_layernorm": SequenceParallel(),
        "model.layers.*.self_attn": PrepareModuleInput(**gathered),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(output_layouts=Shard(1)),
        "model.layers.*.mlp": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "model.layers.*.mlp.[gu]*_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(output_layouts=Shard(1)),
        "model.norm": SequenceParallel(),
    }
    heads = {
        "whole": {},
        "gathered": {"lm_head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())},
        "split": {"lm_head": ColwiseParallel(input_layouts=Shard(1))},
    }
    return parallelize_module(model, mesh, plan | heads[head])


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize(("head", "fsdp"), [("gathered", True), ("split", False), ("whole", False)])
def test_tensor_and_sequence_parallelism_also_with_fsdp(group, head, fsdp):
    mesh, sizes = mesh_of("cp", "tp"), {"vocab_size": 98}
    model = with_tensor_parallelism(models.make(**sizes), mesh["tp"], head)
    cp = ringspan.parallelize(model, mesh["cp"], "mean" if fsdp else "sum")
    if fsdp:
        with_fsdp(model, mesh["cp"])
    assert len(cp.shard(**packed(ALL)).plan.indices) % 2, "a shard that tensor parallelism cannot halve"
    loss, gradients = learn(model, cp), gradients_of(model)
    check(loss, gradients if fsdp else summed(gradients, mesh["cp"].get_group()), models.exact(**sizes))


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize(
    ("schedule", "each", "family", "fsdp"),
    [
        ("ScheduleGPipe", 1, "granite", True),
        ("ScheduleInterleaved1F1B", 2, "gpt_neox", False),
        ("Schedule1F1B", 1, "qwen2", False),
        ("Schedule1F1B", 1, "olmo_hybrid", False),
    ][: None if FULL else 2],
)
def test_a_pipeline_of_micro_batches_with_different_plans(group, schedule, each, family, fsdp):
    mesh, settings = mesh_of("pp", "cp"), {"num_hidden_layers": 2 * each}
    model, reference = models.make(family, **settings), models.exact(family, **settings)
    cp = ringspan.parallelize(model, mesh["cp"], "mean" if fsdp else "sum")
    pipeline = Pipeline(cp, mesh["pp"], 4, 41, getattr(pipelining, schedule), each)
    for stage in pipeline.stages if fsdp else []:
        fully_shard(stage, mesh=mesh["cp"])
    batches = [packed(docs) for replica in STEP for docs in replica]
    evaluated = pipeline.evaluate(batches)
    for order in (batches, batches[::-1]):
        for stage in pipeline.stages:
            stage.zero_grad()
        loss = pipeline.step(order)
    assert [loss.item(), evaluated.item()] == [pytest.approx(models.solve(reference, ALL), rel=1e-5)] * 2
    gradients = gradients_of(*(stage.model for stage in pipeline.stages))
    assert_gradients(
        gradients if fsdp else summed(gradients, mesh["cp"].get_group()), reference, all_of_them=False
    )
    held = torch.tensor(len(gradients))
    dist.all_reduce(held, group=mesh["pp"].get_group())
    assert held == len(gradients_of(reference)) and len(list(model.parameters())) == len(gradients)
    with pytest.raises(ValueError, match="longer than the pipeline's max_tokens"):
        pipeline.step([packed(documents(400))] * 4)
    with pytest.raises(ValueError, match="differ in the batch's"):
        pipeline.step(batches[:: 1 if mesh["pp"].get_local_rank() else -1])
    with pytest.raises(RuntimeError, match="cut this model into stages"):
        model(**cp.shard(**batches[0]))


@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize(
    ("kind", "family"),
    sweep(
        ["reentrant", "non-reentrant", "selective"],
        ["gemma2", "qwen3_next", "nemotron_h", "lfm2"],
        sample=[("reentrant", "gemma2"), ("selective", "gemma2"), ("non-reentrant", "qwen3_next")],
    ),
)
def test_checkpointing_finds_each_batchs_own_plan(group, kind, family):
    model = models.make(family).train()
    cp = ringspan.parallelize(model, group, "sum")
    if kind == "selective":
        keep = functools.partial(create_selective_checkpoint_contexts, [torch.ops.ringspan.attention.default])
        for i, layer in enumerate(model.model.layers):
            model.model.layers[i] = checkpoint_wrapper(layer, context_fn=keep)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
    batches = [packed(ALL[:2]), packed(ALL[2:])]
    count = cp.count_targets(batches)
    loss = sum(model(**cp.shard(**batch, num_items_in_batch=count)).loss for batch in batches)
    loss.backward()
    check(cp.reduce(loss).item(), summed(gradients_of(model), group), models.exact(family))


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize(
    ("kind", "family"),
    sweep(
        ["autocast", "fsdp"],
        ["llama", "qwen3_5_text", "nemotron_h"],
        sample=[("autocast", "llama"), ("fsdp", "llama"), ("autocast", "qwen3_5_text")],
    ),
)
def test_mixed_precision(group, kind, family):
    model, reference = models.make(family), models.exact(family)
    cp = ringspan.parallelize(model, group, "mean")
    if kind == "fsdp":
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        with_fsdp(model, mesh_of("dp", "cp")._flatten(), mp_policy=policy)
    wrapped = model if kind == "fsdp" else DistributedDataParallel(model)
    with torch.autocast("cpu", enabled=kind == "autocast"):
        loss = wrapped(**cp.shard(**packed(ALL))).loss
    loss.backward()
    check(cp.reduce(loss).item(), gradients_of(model), reference, 6e-2 if family == "llama" else 0.2)
    with pytest.raises(AssertionError, match="is off by"):
        assert_gradients(gradients_of(model), reference, 2e-3)


def with_lora(model, **options):
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=3, **options))
    generator = torch.Generator().manual_seed(1)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data = (torch.randn(parameter.shape, generator=generator) / 8).to(parameter)
    return adapted


LORAS = {
    "all layers": {"target_modules": "all-linear"},
    "on the head": {"target_modules": ["k_proj", "lm_head"]},
    "a saved head": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
}


@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize(
    ("place", "split_first"),
    sweep(LORAS, [True, False], sample=[("on the head", False), ("a saved head", True)]),
)
def test_lora(group, place, split_first):
    model, options = models.make(), LORAS[place]
    cp = ringspan.parallelize(model, group, "mean") if split_first else None
    adapted = with_lora(model, **options)
    cp = cp or ringspan.parallelize(adapted, group, "mean")
    loss = learn(DistributedDataParallel(adapted, process_group=group), cp)
    check(loss, gradients_of(adapted), with_lora(models.exact(), **options))
    with torch.no_grad(), adapted.disable_adapter():
        loss = cp.reduce(adapted(**cp.shard(**packed(ALL))).loss)
    assert loss.item() == pytest.approx(models.solve(models.exact(), ALL), rel=1e-5)


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize("family", sweep(["qwen3_5_text", "olmo_hybrid", "lfm2"], sample=["qwen3_5_text"]))
def test_a_hybrid_under_lora_fsdp_and_checkpointing(group, family):
    mesh, model, options = mesh_of("dp", "cp"), models.make(family).train(), LORAS["all layers"]
    model.gradient_checkpointing_enable()
    adapted = with_lora(model, **options)
    for module in (*model.model.layers, adapted):
        fully_shard(module, mesh=mesh._flatten())
    cp, own = ringspan.parallelize(adapted, mesh["cp"], "mean"), STEP[dist.get_rank() // 2]
    check(
        learn(adapted, cp, own[0] + own[1]), gradients_of(adapted), with_lora(models.exact(family), **options)
    )


@pytest.mark.parametrize("group", [3 if FULL else 1])
@pytest.mark.parametrize(
    ("backend", "family"),
    sweep(
        ["aot_eager", "inductor"],
        ["qwen3", "qwen3_5_text", "falcon_h1"],
        sample=[("aot_eager", "qwen3"), ("aot_eager", "qwen3_5_text")],
    ),
)
def test_compiling_once_for_training_and_once_for_evaluation(group, backend, family):
    torch._dynamo.reset()
    settings = (
        {} if FULL or family != "qwen3" else {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
    )
    model, counter = models.make(family, **settings), CompileCounterWithBackend(backend)
    cp = ringspan.parallelize(model, group, "sum")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for docs, others in [
        (documents(50, 9), documents(5, 17, 1, 33, 8)),
        (documents(71), documents(40)),
        (ALL, ALL[:3]),
    ]:
        model.zero_grad()
        loss = learn(compiled, cp, docs)
        with torch.no_grad():
            evaluated = cp.reduce(compiled(**cp.shard(**packed(others))).loss)
        assert evaluated.item() == pytest.approx(
            models.solve(models.exact(family, **settings), others), rel=1e-5
        )
    check(loss, summed(gradients_of(model), group), models.exact(family, **settings))
    assert counter.frame_count == 2


@pytest.mark.parametrize("group", [4])
def test_what_cannot_work_is_an_error_before_the_first_step(group):
    mesh, whole = mesh_of("dp", "cp"), mesh_of("dp", "cp")._flatten()

    def split(model, grad_reduce="mean", **options):
        return model, ringspan.parallelize(model, mesh["cp"], grad_reduce, **options)

    def with_prompt():
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return split(peft.get_peft_model(models.make(), config))

    def with_parts_sharded():
        model = models.make()
        fully_shard(model.model.layers[0], mesh=mesh["cp"])
        return split(model)

    def with_a_hook():
        model = DistributedDataParallel(models.make())
        model.register_comm_hook(None, allreduce_hook)
        return split(model, "sum")

    def with_fsdp_around():
        model, cp = split(models.make())
        return fully_shard(with_lora(model), mesh=mesh["cp"]), cp

    def with_reentrant_checkpoints():
        model, cp = split(models.make(), "sum")
        model.gradient_checkpointing_enable({"use_reentrant": True})
        Pipeline(cp, mesh["dp"], 2, 99).step([packed(ALL)] * 2)

    for make, phrase in [
        (with_parts_sharded, "nothing averages the gradient of a"),
        (with_a_hook, "'sum', but DDP averages"),
        (with_fsdp_around, "FSDP wraps a module around"),
        (with_reentrant_checkpoints, "use_reentrant=False"),
        (lambda: split(with_fsdp(models.make(), whole), "sum"), "'sum', but FSDP averages"),
        (lambda: split(DistributedDataParallel(models.make()), "sum"), "'sum', but DDP averages"),
        (lambda: split(with_fsdp(models.make(), mesh["dp"])), "FSDP averages over ranks .*, which lack"),
        (lambda: split(with_fsdp(models.make(), mesh["cp"]), data_parallel=mesh["dp"]), "over 2 ranks, but"),
        (lambda: split(models.make(), data_parallel=whole), "data_parallel and context parallelism both"),
        (
            lambda: split(with_tensor_parallelism(models.make(), mesh["cp"], "whole")),
            "tensor parallelism and",
        ),
        (lambda: Pipeline(split(models.make("qwen3"))[1], mesh["dp"], 2, 99), "head is tied"),
        (lambda: Pipeline(split(models.make())[1], mesh["cp"], 2, 99), "the pipeline and context"),
        (with_prompt, "a learned prompt cannot be split"),
    ]:
        with pytest.raises((ValueError, NotImplementedError), match=phrase):
            learn(*make())
