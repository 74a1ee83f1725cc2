"""Replicas that `parallelize` was not told of, and ranks that hold different models."""

import copy
import functools

import models
import pytest
import torch
import torch.distributed as dist
from models import assert_gradients, documents, gradients_of, packed, summed
from program import FULL
from test_composing import ALL, STEP, check, learn, mesh_of, with_fsdp, with_lora
from thread_ranks import on_threads
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

import ringspan
from ringspan._transformers import model_check

WRAPPERS = {
    "ddp": DistributedDataParallel,
    "fsdp": lambda model: with_fsdp(model, mesh_of("dp", "cp")._flatten()),
    "hsdp": lambda model: with_fsdp(model, mesh_of("dp", "cp")),
}


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize(
    ("kind", "order", "names"),
    [
        ("ddp", "wrapped later", ("dp", "cp")),
        ("hsdp", "wrapper given", ("cp", "dp")),
        ("ddp", "wrapper given", ("dp", "cp")),
        ("ddp", "inner model given", ("cp", "dp")),
        ("fsdp", "wrapped later", ("dp", "cp")),
    ][: None if FULL else 2],
    ids=str,
)
def test_replicas_are_found_from_the_wrapper(group, kind, order, names):
    mesh, model = mesh_of(*names), models.make()
    wrapped = None if order == "wrapped later" else WRAPPERS[kind](model)
    cp = ringspan.parallelize(wrapped if order == "wrapper given" else model, mesh["cp"], "mean")
    sampler = cp.sampler(STEP, shuffle=False)
    wrapped = wrapped or WRAPPERS[kind](model)
    (own,) = sampler
    assert own == mesh["dp"].get_local_rank()
    check(learn(wrapped, cp, STEP[own][0] + STEP[own][1]), gradients_of(model))

    model.zero_grad()
    batches, loss = [packed(docs) for docs in reversed(STEP[own])], 0  # the first are below the mean
    count = cp.count_targets(batches)
    for batch in batches:
        share = wrapped(**cp.shard(**batch, num_items_in_batch=torch.tensor(count))).loss
        share.backward()
        loss += cp.reduce(share).item()
    check(loss, gradients_of(model))


@pytest.mark.parametrize("group", [3])
def test_replicas_of_one_rank_each(group):
    model = DistributedDataParallel(models.make(), process_group=group)
    cp, parts = ringspan.parallelize(model, None, "mean"), [ALL[:3], ALL[3:6], ALL[6:]]
    (own,) = cp.sampler(parts)
    check(learn(model, cp, parts[own]), gradients_of(model.module))


@pytest.mark.parametrize("group", [4])
def test_a_count_of_the_callers_is_taken_only_if_its_meaning_is_certain(group):
    model = DistributedDataParallel(models.make())
    cp = ringspan.parallelize(model, mesh_of("dp", "cp")["cp"], "mean")
    first, second = STEP[dist.get_rank() // 2]
    batch, total = packed(first + second), sum(int((labels[1:] != -100).sum()) for _, labels in ALL)
    assert cp.count_targets([batch]) == total / 2
    terms = cp.shard(**batch).terms
    values = torch.ones(len(terms), requires_grad=True)
    for count in (total, 9 + dist.get_rank() // 2):
        with pytest.raises(ValueError, match=r"num_items_in_batch.*data_parallel="):
            cp.shard(**batch, num_items_in_batch=count)
        with pytest.raises(ValueError, match=r"step_count.*data_parallel="):
            terms.reduce(values, step_count=count)
        with pytest.raises(ValueError, match=r"step_count.*data_parallel="):
            ringspan.policy_loss(terms, values, "lm", step_count=count)
    loss = model(**cp.shard(**batch, num_items_in_batch=total / 2)).loss
    loss.backward()
    check(cp.reduce(loss).item(), gradients_of(model.module))


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize("named", [True, False])
def test_a_loss_of_the_callers_weighs_all_replicas_terms_alike(group, named):
    mesh, model = mesh_of("dp", "cp"), DistributedDataParallel(models.make())
    cp = ringspan.parallelize(model, mesh["cp"], "mean", data_parallel=mesh["dp"] if named else None)
    rows = [ids for ids, _ in documents(31, 17, 5)]
    own = rows[2:] if dist.get_rank() // 2 else rows[:2]
    want = models.solve(reference := models.exact(), [(ids, ids) for ids in rows])
    count = cp.count_targets([packed([(ids, ids) for ids in own])])

    def share(terms, x, **options):
        return ringspan.policy_loss(terms, x, "lm", **options).share

    losses = [
        lambda terms, x: cp.scale(terms.reduce(-x)),
        lambda terms, x: cp.scale(share(terms, x / 4) + terms.reduce(-0.75 * x)),
        lambda terms, x: cp.scale(
            share(terms, x / 4, step_count=count) + terms.reduce(-0.75 * x, "token", count)
        ),
        lambda terms, x: cp.scale(-x.sum() / count),
        lambda terms, x: share(terms, x) * (4 if named else 2),
    ]
    with torch.no_grad():
        batch = cp.shard_rollouts([ids[:1] for ids in own], [ids[1:] for ids in own])
    for loss_of in losses:
        model.zero_grad()
        loss = loss_of(batch.terms, model(**batch).logprobs)
        loss.backward()
        assert cp.reduce(loss.detach()).item() == pytest.approx(want, rel=1e-5)
        assert_gradients(gradients_of(model.module), reference)


@pytest.mark.parametrize("group", [4])
def test_one_replica_may_evaluate_alone(group):
    model, is_first = DistributedDataParallel(models.make()), dist.get_rank() < 2
    cp = ringspan.parallelize(model, mesh_of("dp", "cp")["cp"], "mean")
    first, second = STEP[dist.get_rank() // 2]
    for _ in range(2):
        if is_first:
            with torch.no_grad():
                batch = cp.shard(**packed(first))
                output, count = model.module(**batch), cp.count_targets([packed(first)])
                counted = model.module(**cp.shard(**packed(first), num_items_in_batch=count)).loss
            want = models.solve(models.exact(), first)
            for loss in (output.loss, counted, cp.scale(batch.terms.reduce(-output.logprobs))):
                assert cp.reduce(loss).item() == pytest.approx(want, rel=1e-5)
        model.zero_grad()
        check(learn(model, cp, first + second), gradients_of(model.module))
    with torch.no_grad():
        batch = cp.shard(**packed(first))
    with pytest.raises(ValueError, match=r"under torch\.no_grad.*data_parallel="):
        model(**batch)


@pytest.mark.parametrize("group", [4])
def test_replicas_whose_wrapper_sums_must_be_named(group):
    model = DistributedDataParallel(models.make())
    model.register_comm_hook(
        None, lambda _, bucket: dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    )
    with pytest.raises(ValueError, match="'sum', and DDP or FSDP has replicas; pass data_parallel="):
        learn(model, ringspan.parallelize(model, mesh_of("dp", "cp")["cp"], "sum"))


@pytest.mark.parametrize("group", ["two pairs"])
def test_where_nothing_tells_of_replicas_what_depends_on_them_is_refused(group):
    model = models.make()
    cp = ringspan.parallelize(model, group, "mean")
    for call in (
        lambda: list(cp.sampler(STEP)),
        lambda: cp.count_targets([packed(ALL)]),
        lambda: learn(model, cp),
    ):
        with pytest.raises(ValueError, match=r"no DDP or FSDP around this model.*data_parallel="):
            call()
    with torch.no_grad():
        count = cp.count_targets([packed(ALL)])
        loss = cp.reduce(model(**cp.shard(**packed(ALL), num_items_in_batch=count)).loss)
    assert loss.item() == pytest.approx(models.solve(models.exact(), ALL), rel=1e-5)
    with pytest.raises(ValueError, match="cannot share out the rows"):
        list(ringspan.parallelize(model, group, "sum").sampler(STEP))
    assert list(
        ringspan.parallelize(model, group, "sum", data_parallel=False).sampler(STEP, shuffle=False)
    ) == [0, 1]
    with pytest.raises(ValueError, match="'sum', but DDP averages"):
        ringspan.parallelize(DistributedDataParallel(model), None, "sum")


@pytest.mark.parametrize("group", ["two pairs"])
@pytest.mark.parametrize("grad_reduce", ["sum", "mean"])
def test_groups_may_train_models_of_their_own(group, grad_reduce):
    other, size = dist.get_rank() % 2, {"intermediate_size": 24 + dist.get_rank() % 2}
    model, reference, docs = models.make(**size), models.exact(**size), STEP[other][0]
    cp = ringspan.parallelize(model, group, grad_reduce)
    wrapped = DistributedDataParallel(model, process_group=group) if grad_reduce == "mean" else model
    assert learn(wrapped, cp, docs) == pytest.approx(models.solve(reference, docs), rel=1e-5)
    assert_gradients(
        gradients_of(model) if grad_reduce == "mean" else summed(gradients_of(model), group), reference
    )


def nudge(tensor):
    """One value, by its last bit."""
    tensor.data.view(-1)[-1] = tensor.data.view(-1)[-1].nextafter(torch.tensor(9.0))


def swap_rows(model):
    model.lm_head.weight.data[[3, 4]] = model.lm_head.weight.data[[4, 3]]


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda model: nudge(model.model.norm.weight), "0 and 2 differ in the values of model.norm.weight"),
        (swap_rows, "the values of lm_head.weight"),
        (lambda model: nudge(model.model.rotary_emb.inv_freq), "the values of model.rotary_emb.inv_freq"),
        (lambda model: model.lm_head.requires_grad_(False), "lm_head.weight.*trained.*frozen.* on rank 2"),
        (lambda model: setattr(model.config, "num_hidden_layers", 1), "the config's num_hidden_layers"),
        (functools.partial(with_lora, target_modules=["q_proj"]), "which settings the model has"),
    ],
)
def test_ranks_with_different_models_are_refused_at_the_first_batch(change, phrase):
    made = [models.make(device="cpu") for _ in range(3)]
    change(made[2])

    def work(group):
        cp = ringspan.parallelize(made[group.rank], group, "sum")
        with pytest.raises(ValueError, match=phrase):
            cp.shard(**packed(ALL))

    on_threads(3, work)


def test_weights_are_compared_once_and_again_with_a_new_adapter(monkeypatch):
    source, compared = models.make(), []
    compare = model_check.compare_weights
    monkeypatch.setattr(model_check, "compare_weights", lambda *given: compare(*given) or compared.append(1))

    def work(group):
        model = copy.deepcopy(source)
        model.config._name_or_path = f"/scratch/{group.rank}"
        cp = ringspan.parallelize(model, group, "sum")
        for _ in range(3):
            cp.shard(**packed(ALL))
        with_lora(model, target_modules=["q_proj"])
        model.model.layers[1].self_attn.q_proj.lora_A["default"].weight.data += group.rank
        with pytest.raises(ValueError, match=r"values of model\.layers\.1\.self_attn\.q_proj\.lora_A"):
            cp.shard(**packed(ALL))

    on_threads(3, work)
    assert len(compared) == 3


@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize("at", ["batch", "forward"])
def test_weights_loaded_after_a_baseline_are_compared(group, at):
    model = models.make()
    cp = ringspan.parallelize(model, group, "sum")
    with torch.set_grad_enabled(at == "forward"):
        batch = cp.shard(**packed(ALL))
    with torch.no_grad():
        model(**batch)
    if group.rank() == 0:
        model.load_state_dict({"model.norm.weight": torch.ones(32)}, strict=False)
    with pytest.raises(ValueError, match=r"values of model\.norm\.weight"):
        model(**batch) if at == "forward" else cp.shard(**packed(ALL))


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize("kind", ["named", "hsdp", "ddp", "fsdp"][: None if FULL else 3])
def test_replicas_with_different_weights_are_refused_unless_the_wrapper_makes_them_one(group, kind):
    mesh, model = mesh_of("dp", "cp"), models.make()
    model.model.norm.weight.data += dist.get_rank() // 2
    cp = ringspan.parallelize(model, mesh["cp"], "mean", data_parallel=mesh["dp"])
    wrapped = model if kind == "named" else WRAPPERS[kind](model)
    if kind in ("named", "hsdp"):
        with pytest.raises(ValueError, match=r"values of model\.norm\.weight"):
            learn(wrapped, cp)
    else:
        reference = models.exact()
        reference.model.norm.weight.data[16:] += kind == "fsdp"
        check(learn(wrapped, cp), gradients_of(model), reference)


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(4))

    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x * self.gain, x, x)


@pytest.mark.parametrize("group", [4])
def test_the_style_compares_its_modules_weights(group):
    module = parallelize_module(Attention(), init_device_mesh("cpu", (4,)), ringspan.ContextParallel())
    module.gain.data += dist.get_rank() == 3
    with pytest.raises(ValueError, match="ranks 0 and 3 differ in the values of gain"):
        module(torch.ones(1, 2, 5, 4))
    dist.broadcast(module.gain.data, 0)
    torch.testing.assert_close(module(torch.ones(1, 2, 5, 4)), torch.ones(1, 2, 5, 4))
