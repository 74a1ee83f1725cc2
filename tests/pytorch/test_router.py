"""A router's balance loss is the unsplit model's, and so are its gradients."""

import models
import pytest
import torch
import torch.distributed as dist
from models import assert_gradients, documents, gradients_of, summed
from sweeps import sweep
from test_composing import mesh_of
from test_models import on_ranks
from torch.nn.parallel import DistributedDataParallel

import ringspan
from ringspan.pipeline import Pipeline

# In float64, transformers gives NaN for padding that lies a window behind the last token.
WIDE = {"sliding_window": 99}
ON = WIDE | {"output_router_logits": True, "router_aux_loss_coef": 0.5}
FAMILIES = [
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "olmoe",
    "gpt_oss",
    "qwen3_next",
    "qwen3_5_moe_text",
    "granitemoehybrid",
]


def padded(*lengths, seed=0):
    pad = torch.nn.utils.rnn.pad_sequence
    ids, labels = zip(*documents(*lengths, seed=seed), strict=True)
    mask = pad([torch.ones_like(x) for x in ids], True)
    return {
        "input_ids": pad(list(ids), True),
        "labels": pad(list(labels), True, -100),
        "attention_mask": mask,
    }


@pytest.mark.parametrize("family", sweep(FAMILIES, sample=["mixtral", "qwen3_next"]))
@pytest.mark.parametrize("lengths", [(41, 2, 23), (3,)])
def test_the_loss_with_padding_and_empty_shards(family, lengths):
    settings = ON | ({"sliding_window": None} if family == "olmoe" else {})
    batch, reference = padded(*lengths), models.exact(family, **settings)

    def work(model, cp):
        output = model(**cp.shard(**batch))
        output.loss.backward()
        return cp.reduce(output.loss).item(), output.aux_loss.item()

    (results, gradients), want = on_ranks(4, work, family, **settings), reference(**batch)
    want.loss.backward()
    assert results == [pytest.approx((want.loss.item(), want.aux_loss.item()), rel=1e-5)] * 4
    assert_gradients(gradients, reference)


def test_it_can_be_asked_for_in_a_call_and_added_to_a_loss_of_your_own():
    batch, reference = padded(30, 9) | {"labels": None}, models.exact("mixtral", **WIDE)

    def work(model, cp):
        assert model(**cp.shard(**batch)).aux_loss is None
        cp.scale(model(**cp.shard(**batch), output_router_logits=True).aux_loss).backward()

    _, gradients = on_ranks(3, work, "mixtral", **WIDE)
    reference(**batch, output_router_logits=True).aux_loss.backward()
    assert_gradients(gradients, reference)


def test_a_family_without_such_a_loss_gets_none():
    batch, reference = padded(30, 9), models.exact("llama4_text")
    losses, _ = on_ranks(
        3,
        lambda model, cp: cp.reduce(model(**cp.shard(**batch)).loss).item(),
        "llama4_text",
        output_router_logits=True,
    )
    assert losses == [pytest.approx(reference(**batch).loss.item(), rel=1e-5)] * 3


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize("is_named", [True, False])
def test_replicas_batches_count_as_one(group, is_named):
    mesh, model, reference = mesh_of("dp", "cp"), models.make("mixtral", **ON), models.exact("mixtral", **ON)
    wrapped, whole = DistributedDataParallel(model), padded(41, 7, 23, 5)
    cp = ringspan.parallelize(wrapped, mesh["cp"], "mean", data_parallel=mesh["dp"] if is_named else None)
    loss = wrapped(**cp.shard(**{name: x.chunk(2)[dist.get_rank() // 2] for name, x in whole.items()})).loss
    loss.backward()
    want = reference(**whole).loss
    want.backward()
    assert cp.reduce(loss).item() == pytest.approx(want.item(), rel=1e-5)
    assert_gradients(gradients_of(model), reference)


@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize("kind", sweep(["checkpointing", "compiled"], sample=["checkpointing"]))
def test_micro_batches_each_add_their_own_as_in_transformers(group, kind):
    family, batches = "gpt_oss", [padded(41, 7), padded(23, seed=1)]
    settings = ON | ({"experts_implementation": "batched_mm"} if kind == "compiled" else {})
    model, reference = models.make(family, **settings).train(), models.exact(family, **ON)
    cp = ringspan.parallelize(model, group, "sum")
    if kind == "checkpointing":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with torch.no_grad():  # transformers hooks its routers at the first call, which it cannot do compiled
        model(**cp.shard(**batches[0]))
    called = torch.compile(model, backend="aot_eager", fullgraph=True) if kind == "compiled" else model
    count = cp.count_targets(batches)
    for batch in batches:
        called(**cp.shard(**batch, num_items_in_batch=count)).loss.backward()
        reference(**batch, num_items_in_batch=count).loss.backward()
    assert_gradients(summed(gradients_of(model), group), reference)


@pytest.mark.parametrize("group", [4])
def test_a_pipeline_refuses_it(group):
    mesh = mesh_of("pp", "cp")
    pipeline = Pipeline(
        ringspan.parallelize(models.make("mixtral", **ON), mesh["cp"], "sum"), mesh["pp"], 2, 41
    )
    with pytest.raises(NotImplementedError, match="a balance loss needs all layers' routers"):
        pipeline.step([padded(9)] * 2)
