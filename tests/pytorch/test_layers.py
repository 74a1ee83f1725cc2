"""What a model's layers do beside calling attention: random draws, adapters, and attention of their own."""

import dataclasses
import functools
import itertools

import models
import peft
import pytest
import torch
import torch.distributed as dist
from models import assert_gradients, documents, gradients_of, packed, summed
from program import FULL
from sweeps import sweep
from test_composing import ALL, check, learn, mesh_of, with_fsdp, with_lora, with_tensor_parallelism
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers.integrations.neftune import activate_neftune

import ringspan

# Three shards of 23, 22 and 22 tokens
BATCH = packed(documents(41, 26))


def of_all(value, group):
    everyone = [None] * group.size()
    dist.all_gather_object(everyone, value, group)
    return everyone


def assert_independent(masks):
    """They drop half of their values, so two agree on half."""
    for one, other in itertools.combinations(masks, 2):
        size = min(one.numel(), other.numel())
        assert size > 200 and 0.35 < (one.flatten()[:size] == other.flatten()[:size]).float().mean() < 0.65


def zeros_in_input(module):
    seen = []
    module.register_forward_pre_hook(lambda _, args: seen.append(args[0] == 0))
    return seen


def with_layer_drop(model):
    for layer in model.model.layers:

        def forward(states, *args, usual=layer.forward, **kwargs):
            return states if torch.rand(()) < 0.4 else usual(states, *args, **kwargs)

        layer.forward = forward
    return model


def dropping(kind):
    """A model, and a module whose input has been through dropout."""
    if kind == "gpt2":
        model = models.make("gpt2", embd_pdrop=0.5)
        return model, model.transformer.h[0].ln_1
    if kind == "starcoder2":
        model = models.make("starcoder2", embedding_dropout=0.5)
        return model, model.model.layers[0].input_layernorm
    model = models.make()
    if kind == "hook":
        model.model.embed_tokens.register_forward_hook(lambda _, args, x: x * (torch.rand_like(x) < 0.5))
        return model, model.model.layers[0].input_layernorm
    name = "lm_head" if kind == "lora on the head" else "model.layers.1.mlp.up_proj"
    if kind == "lora in a custom layer":
        model.model.layers[0].forward = model.model.layers[0].forward
    with_lora(model, target_modules=[name], lora_dropout=0.5)
    return model, model.get_submodule(name).lora_A["default"]


@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize(
    "kind",
    ["lora", "lora on the head", "lora in a custom layer", "starcoder2", "gpt2", "hook"][
        : None if FULL else 4
    ],
)
def test_equal_seeds_give_shards_and_steps_independent_masks_and_stay_equal(group, kind):
    model, behind = dropping(kind)
    cp = ringspan.parallelize(model.train(), group, "sum")
    model(**cp.shard(**BATCH))  # a custom layer is probed
    masks = zeros_in_input(behind)
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        model(**cp.shard(**BATCH))
    assert_independent([mask for own in of_all(masks[:2], group) for mask in own])
    assert torch.equal(masks[0], masks[2])
    assert len(set(of_all(torch.rand(1).item(), group))) == 1 and torch.initial_seed() == 1


@pytest.mark.parametrize("group", [3])
def test_the_generator_moves_on_all_ranks_or_on_none(group):
    one_target = {"input_ids": torch.arange(9), "labels": [-100] * 8 + [3]}
    for model, draws in ((models.make(), False), (dropping("lora on the head")[0], True)):
        cp, before = ringspan.parallelize(model.train(), group, "sum"), torch.get_rng_state()
        model(**cp.shard(**one_target)).loss.backward()
        assert torch.equal(before, torch.get_rng_state()) != draws
        assert len(set(of_all(torch.rand(1).item(), group))) == 1


@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize("recomputes", ["non-reentrant", "reentrant", None][: None if FULL else 1])
@pytest.mark.parametrize("is_custom", [False, True])
def test_gradients_are_those_of_the_masks_that_forward_drew(group, recomputes, is_custom):
    model, reference, masks = models.make("phi3", resid_pdrop=0.3).train(), models.exact("phi3"), {}
    if recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": recomputes == "reentrant"})
    if is_custom:
        model.model.layers[0].forward = model.model.layers[0].forward

    def keep_mask(name, dropout, args, output):
        if dropout.training:
            masks.setdefault(name, output != 0)

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout):
            module.register_forward_hook(functools.partial(keep_mask, name))
    cp, docs = ringspan.parallelize(model, group, "sum"), documents(67)
    batch = cp.shard(**packed(docs))
    model(**batch).loss.backward()
    for name, mask in masks.items():
        kept = batch.unshard(mask.float()).double() / 0.7
        reference.get_submodule(name).register_forward_hook(lambda *given, kept=kept: given[2] * kept)
    models.solve(reference, docs)
    assert_gradients(summed(gradients_of(model), group), reference)


@pytest.mark.parametrize("group", [3])
def test_attention_dropout_is_the_same_at_every_degree(group):
    losses = []
    for ranks, rate in ((None, 0.5), (group, 0.5), (group, 0.0)):
        model = models.make(attention_dropout=rate).train()
        torch.manual_seed(1)
        losses.append(learn(model, ringspan.parallelize(model, ranks, "sum")))
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and losses[1] != pytest.approx(losses[2], rel=1e-3)


@pytest.mark.parametrize("group", [3])
def test_all_ranks_drop_the_same_layers(group):
    model, ran = with_layer_drop(models.make(num_hidden_layers=6)), []
    for number, layer in enumerate(model.model.layers):
        layer.mlp.register_forward_hook(lambda *_, number=number: ran.append(number))
    cp = ringspan.parallelize(model, group, "sum")
    loss = learn(model, cp)
    ran = sorted(set(ran))  # probes run a layer too
    assert 0 < len(ran) < 6 and of_all(ran, group) == [ran] * 3
    reference = models.exact(num_hidden_layers=6)
    for each in (model, reference):
        each.model.layers = torch.nn.ModuleList(each.model.layers[number] for number in ran)
    check(loss, summed(gradients_of(model), group), reference)
    cp.remove()
    assert not any(x._forward_pre_hooks or "_call_impl" in vars(x) for x in model.modules())


@pytest.mark.skipif(not FULL, reason="tensor parallelism is slow to start")
@pytest.mark.parametrize("group", [4])
def test_ranks_of_tensor_parallelism_draw_alike(group):
    mesh = mesh_of("cp", "tp")
    model, drawn = with_tensor_parallelism(models.make(vocab_size=98), mesh["tp"], "whole"), []
    model.model.layers[1].mlp.register_forward_pre_hook(lambda *_: drawn.append(torch.rand(1).item()))
    learn(model, ringspan.parallelize(model, mesh["cp"], "sum"))
    first, second, third, fourth = of_all(drawn, group)
    assert first == second != third == fourth


@pytest.mark.parametrize("group", [3])
def test_neftune_is_scaled_by_the_batchs_length(group):
    model, seen = models.make().train(), []
    activate_neftune(model, 5)
    model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    ids = torch.stack([ids for ids, _ in documents(67, 67)])
    batch = ringspan.parallelize(model, group, "sum").shard(input_ids=ids, labels=ids)
    model(**batch)
    noise = seen[0] - model.model.embed_tokens.weight[batch["input_ids"]]
    assert noise.abs().max().item() == pytest.approx(5 / (67 * 32) ** 0.5, rel=0.01)
    assert_independent(of_all(noise > 0, group))


def attending_by_itself(model, number):
    def forward(hidden_states, **others):
        scores = (hidden_states @ hidden_states.mT).tril()
        return scores.softmax(-1) @ hidden_states, None

    model.model.layers[number].self_attn.forward = forward
    return model


@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize(
    "case", ["after a step", "on one rank", "loss", "logits", "checkpointing"][: None if FULL else 2]
)
def test_a_layer_that_attends_by_itself_is_refused(group, case):
    model = models.make().train()
    cp = ringspan.parallelize(model, group, "sum")
    if case == "checkpointing":
        model.gradient_checkpointing_enable()
    if case == "after a step":
        learn(model, cp)
    if case != "on one rank" or group.rank() == 1:
        attending_by_itself(model, 1)
    with pytest.raises(NotImplementedError, match="LlamaDecoderLayer mixes tokens"):
        model(**cp.shard(**BATCH | ({"labels": None} if case == "logits" else {})))


def own_attention(states):
    return torch.nn.functional.scaled_dot_product_attention(states, states, states, is_causal=True)


def usual(layer, states, **others):
    return type(layer).forward(layer, states, **others)


def twice(layer, states, **others):
    return usual(layer, usual(layer, states, **others), **others)


def mlp_only(layer, states, **others):
    return states + layer.mlp(layer.post_attention_layernorm(states))


def with_forwards(model, *forwards):
    for layer, forward in zip(model.model.layers, forwards, strict=True):
        layer.forward = functools.partial(forward, layer)
    return model


MIXING = {
    "in place of the interface": lambda layer, x, **others: x + own_attention(x),
    "in place": lambda layer, x, **others: x.add_(own_attention(x.clone())),
    "beside the interface": lambda layer, x, **others: usual(layer, x, **others) + own_attention(x),
    "behind a gate of 0": lambda layer, x, **others: (
        usual(layer, x, **others) + layer.gate * own_attention(x)
    ),
    "by a shift": lambda layer, x, **others: usual(layer, x + x.roll(1, 1), **others),
    "in training": lambda layer, x, **others: x + x.cumsum(1) * layer.training,
}


@pytest.mark.parametrize("group", [2])
@pytest.mark.parametrize("kind", MIXING)
def test_a_layer_that_mixes_tokens_is_refused_whatever_else_attends(group, kind):
    model = with_forwards(models.make(), twice, MIXING[kind]).eval()
    model.model.layers[1].gate = torch.nn.Parameter(torch.zeros(()))
    cp = ringspan.parallelize(model, group, "sum")
    if kind == "in training":
        learn(model, cp)
    with pytest.raises(NotImplementedError, match="LlamaDecoderLayer mixes tokens"):
        learn(model.train(), cp)
    assert model.model.layers[1].gate == 0


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize(
    "case", ["selective", "fsdp", "plain", "autocast", "experts", "tp", "compiled"][: None if FULL else 2]
)
def test_layers_may_attend_twice_or_not_at_all(group, case):
    family, sizes = "mixtral" if case == "experts" else "llama", {"vocab_size": 98, "use_cache": False}
    model, reference = (
        with_forwards(make(family, **sizes), twice, mlp_only) for make in (models.make, models.exact)
    )
    for each in (model, reference):
        del each.model.layers[1].self_attn, each.model.layers[1].input_layernorm
    if case == "selective":
        kept = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        model.model.layers[0] = checkpoint_wrapper(model.model.layers[0], context_fn=kept)
    if case == "fsdp":
        with_fsdp(model, mesh_of("dp", "cp")._flatten())
    if case == "tp":
        with_tensor_parallelism(model, mesh_of("cp", "tp")["tp"], "whole")
        group = mesh_of("cp", "tp")["cp"].get_group()
    cp = ringspan.parallelize(model, group, "mean" if case == "fsdp" else "sum")
    if case == "compiled":
        with torch.inference_mode():
            model(**cp.shard(**BATCH))
        torch._dynamo.reset()
    called = torch.compile(model, backend="aot_eager", fullgraph=True) if case == "compiled" else model
    with torch.autocast("cpu", torch.float16, enabled=case == "autocast"):
        loss = learn(called, cp)
    gradients = gradients_of(model) if case == "fsdp" else summed(gradients_of(model), group)
    check(loss, gradients, reference, 5e-2 if case == "autocast" else 5e-5)


@pytest.mark.parametrize(
    "family",
    [x for x in models.SETTINGS if x not in models.HYBRIDS and x != "llama4_text"] if FULL else ["llama"],
)
def test_only_layers_with_code_of_the_users_are_probed_and_only_once(family):
    model, calls = models.make(family, torch.bfloat16), []
    layer = (model.transformer.h if family == "gpt2" else model.base_model.layers)[1]
    layer.mlp.register_forward_hook(lambda *_: calls.append(1))
    cp = ringspan.parallelize(model, None, "sum")
    loss = learn(model, cp)
    assert len(calls) == 1
    layer.forward = layer.forward
    assert [learn(model, cp), learn(model, cp)] == [loss, loss] and len(calls) == 5


def test_a_layer_that_reads_its_mask_or_has_a_batch_norm_is_refused():
    model = models.make()
    cp = ringspan.parallelize(model, None, "sum")
    model.model.layers[1].self_attn.forward = lambda hidden_states, attention_mask, **_: (
        hidden_states + attention_mask
    )
    with pytest.raises(NotImplementedError, match="computes attention itself"):
        learn(model, cp)
    model.model.layers[0].mlp.norm = torch.nn.BatchNorm1d(32)
    with pytest.raises(NotImplementedError, match="wrong on a shard: BatchNorm1d"):
        learn(model, cp)


@pytest.mark.skipif(not FULL, reason="it compiles two models")
@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model_is_checked_and_draws_in_the_same_way(group, backend):
    torch._dynamo.reset()
    model = models.make("gpt2", embd_pdrop=0.5, num_hidden_layers=1).train()
    model.transformer.h[0].register_forward_hook(lambda _, args, x: x * (args[0] != 0))
    model.transformer.ln_f = torch.nn.Identity()
    model.set_output_embeddings(torch.nn.Identity())
    cp, compiled = (
        ringspan.parallelize(model, group, "sum"),
        torch.compile(model, backend=backend, fullgraph=True),
    )
    masks = [compiled(**cp.shard(input_ids=BATCH["input_ids"])).logits == 0 for _ in range(2)]
    assert_independent([mask for own in of_all(masks, group) for mask in own])
    assert len(set(of_all(torch.rand(1).item(), group))) == 1

    model = attending_by_itself(models.make(), 0)
    with pytest.raises(NotImplementedError, match="only 1 of the model's 2 calls"):
        learn(
            torch.compile(model, backend=backend, fullgraph=True), ringspan.parallelize(model, group, "sum")
        )


VARIANTS = {
    "layer_replication": [[0, 2], [1, 2]],
    "use_dora": True,
    "use_rslora": True,
    "lora_bias": True,
    "trainable_token_indices": [3, 11, 96],
    "target_parameters": ["mlp.up_proj.weight"],
    "init_lora_weights": "mica",
    "kasa_config": {},
    "use_bdlora": {"target_modules_bd_a": ["o_proj"], "target_modules_bd_b": ["v_proj"], "nblocks": 1},
}


def with_variant(model, name):
    torch.manual_seed(0)
    return with_lora(model, target_modules=["v_proj", "o_proj"], **{name: VARIANTS[name]})


@pytest.mark.parametrize("group", [3])
@pytest.mark.parametrize(
    ("name", "split_first"), sweep(VARIANTS, [True, False], sample=[("layer_replication", True)])
)
def test_lora_variants_that_treat_each_token_alone(group, name, split_first):
    model = models.make()
    cp = ringspan.parallelize(model, group, "sum") if split_first else None
    adapted, reference = with_variant(model, name), with_variant(models.make(), name).double()
    cp = cp or ringspan.parallelize(adapted, group, "sum")
    check(learn(adapted, cp), summed(gradients_of(adapted), group), reference)
    ids = ALL[0][0][None]
    with torch.no_grad():
        torch.testing.assert_close(adapted(ids).logits, reference(ids).logits.float(), rtol=0, atol=1e-4)


@dataclasses.dataclass
class NextYearsLora(peft.LoraConfig):
    pools_tokens: bool = True


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lambda **given: peft.LoraConfig(velora_config={}, **given), "velora_config"),
        (lambda **given: peft.LoraConfig(monteclora_config={}, **given), "monteclora_config"),
        (lambda **given: peft.LoraConfig(alora_invocation_tokens=[3], **given), "alora_invocation_tokens"),
        (NextYearsLora, "pools_tokens"),
    ],
)
def test_any_other_setting_of_lora_is_refused_by_name(config, name):
    model = models.make()
    cp = ringspan.parallelize(model, None, "sum")
    peft.get_peft_model(model, config(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    with pytest.raises(NotImplementedError, match=f"the adapter's {name} cannot be split"):
        cp.shard(**BATCH)
