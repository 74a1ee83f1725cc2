"""Vision-language models on text, images and video, against the unsplit model one document at a time."""

import os
from unittest import mock

import gloo_ranks
import models
import pytest
import torch
import torch.distributed as dist
import transformers
from models import DEVICE, assert_gradients, gradients_of
from sweeps import sweep
from test_composing import mesh_of
from test_models import LAYOUTS
from test_trainer import trainer_of
from thread_ranks import on_threads
from torch.distributed.fsdp import fully_shard
from vision_models import FAMILIES, IMAGE, document, documents, joined, make, solve

import ringspan
from ringspan.trainer import Trainer


def check(family, docs, batch, degree=3, before=lambda model: None, **options):
    copies, reference = [make(family).to(DEVICE) for _ in range(degree)], make(family).double()

    def work(group):
        model = copies[group.rank]
        before(model)
        cp = ringspan.parallelize(model, group, "sum", **options)
        loss = model(**cp.shard(**batch)).loss
        loss.backward()
        return cp.reduce(loss).item()

    assert on_threads(degree, work) == [pytest.approx(solve(reference, docs), rel=1e-5)] * degree
    gradients = models.sum_of_gradients(copies)
    assert_gradients(gradients, reference)
    return gradients


@pytest.mark.parametrize(
    ("family", "layout"), sweep(FAMILIES, LAYOUTS, sample=[("qwen3_5", "zigzag"), ("gemma3", "balanced")])
)
@pytest.mark.parametrize("is_packed", [True, False])
def test_images_and_video_in_packed_or_padded_rows(family, layout, is_packed):
    check(
        family, documents(family), joined(documents(family), is_packed), 3 if is_packed else 9, layout=layout
    )


@pytest.mark.parametrize("family", sweep(FAMILIES, sample=["qwen3_5_moe", "gemma3"]))
def test_text_alone_leaves_the_vision_encoder_without_a_gradient(family):
    docs = [document(family, 30), document(family, 9)]
    gradients = check(family, docs, joined(docs))
    assert {x is None for name, x in gradients.items() if "vis" in name} == {True}


def test_each_image_and_frame_is_encoded_once_and_the_ranks_share_them():
    patches, docs = [], documents("qwen3_5")

    def count(model):
        model.model.visual.register_forward_pre_hook(lambda _, args: patches.append(len(args[0])))

    check("qwen3_5", docs, joined(docs), before=count)
    assert sorted(patches) == [48, 48, 52]


def test_positions_on_three_axes_may_be_given():
    (doc, *_), model = documents("qwen3_5"), make("qwen3_5")
    grids = {name: x for name, x in doc.items() if "grid" in name}
    axes = 2 * model.model.get_rope_index(doc["input_ids"], doc["mm_token_type_ids"], **grids)[0]
    text = torch.arange(axes.size(2)).view(1, 1, -1)
    check("qwen3_5", [doc | {"position_ids": axes}], doc | {"position_ids": torch.cat([text, axes])})


@pytest.mark.parametrize(
    ("family", "change", "phrase"),
    [
        ("qwen3_5", lambda x: {"image_grid_thw": None}, "pixel_values and image_grid_thw come together"),
        (
            "qwen3_5",
            lambda x: {"pixel_values": x["pixel_values"][1:]},
            r"but image_grid_thw describes \(52, 24\)",
        ),
        (
            "qwen3_5",
            lambda x: {"input_ids": x["input_ids"].clamp(max=IMAGE)},
            "makes 13 tokens, but input_ids have 19",
        ),
        (
            "qwen3_5",
            lambda x: {"lengths": [5, x["labels"].size(1) - 5]},
            "must follow each other in one document",
        ),
        ("qwen3_5", lambda x: {"input_features": torch.ones(1, 3)}, "input_features cannot be split"),
        ("gemma3", lambda x: {"pixel_values": x["pixel_values"][..., 1:]}, r"an image is \(3, 8, 8\)"),
        ("gemma3", lambda x: {"token_type_ids": None}, "ranks differ in"),
    ],
)
def test_one_ranks_bad_images_are_an_error_on_all(family, change, phrase):
    copies, (doc, *_) = [make(family) for _ in range(2)], documents(family)

    def work(group):
        cp = ringspan.parallelize(copies[group.rank], group, "sum")
        with pytest.raises((TypeError, ValueError), match=phrase):
            cp.shard(**doc | (change(doc) if group.rank else {}))

    on_threads(2, work)


@pytest.mark.skipif(DEVICE != "cpu", reason="gloo")
@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize("family", sweep(FAMILIES, sample=["qwen3_5"]))
def test_fsdp_and_checkpointing_when_one_replica_has_only_text(group, family):
    mesh, model, docs = mesh_of("dp", "cp"), make(family).train(), documents(family)[:2]
    model.gradient_checkpointing_enable()
    for module in [*(x for x in model.modules() if type(x).__name__ in model._no_split_modules), model]:
        fully_shard(module, mesh=mesh._flatten())
    cp, reference = ringspan.parallelize(model, mesh["cp"], "mean"), make(family).double()
    loss = model(**cp.shard(**docs[dist.get_rank() // 2])).loss
    loss.backward()
    assert cp.reduce(loss).item() == pytest.approx(solve(reference, docs), rel=1e-5)
    assert_gradients(gradients_of(model), reference)


@pytest.mark.skipif(DEVICE != "cpu", reason="gloo")
@pytest.mark.parametrize("group", [4])
def test_the_trainer_takes_a_collators_images_and_the_model_still_generates(group, tmp_path):
    docs, model, reference = documents("qwen3_5"), make("qwen3_5"), make("qwen3_5").double()
    with mock.patch.dict(os.environ, gloo_ranks.torchrun_variables()):
        trainer = trainer_of(Trainer, model, tmp_path, 3, cp_degree=4)
    trainer.data_collator = lambda rows: transformers.BatchFeature(joined(rows, is_packed=False))
    assert trainer.evaluate(docs)["eval_loss"] == pytest.approx(solve(reference, docs), rel=1e-5)
    prompt = {name: x for name, x in docs[0].items() if name != "labels"}
    assert torch.equal(*(x.generate(**prompt, max_new_tokens=3) for x in (model, make("qwen3_5").eval())))
