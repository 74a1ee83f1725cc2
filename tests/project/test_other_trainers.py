"""The manual's lines for verl, torchtitan and slime, on inputs in each one's form and against float64."""

from types import SimpleNamespace

import manual
import models
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ringspan

pytestmark = pytest.mark.parametrize("group", [4])


def run(number, **names):
    names |= {"ringspan": ringspan, "torch": torch, "F": F}
    exec(manual.in_language("python")[f"other-trainers-{number}"], names)
    return names


def jagged(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def test_verl(group):
    prompt, other, *responses = (ids for ids, _ in models.documents(19, 1, 7, 1, 12))
    prompts, advantages = [prompt, other, prompt], [0.5, -1.0, 2.0]
    rows = [torch.cat(pair) for pair in zip(prompts, responses, strict=True)]

    def loss_of(logprobs, entropy):
        """Both have a value at each token, for the one that follows it."""
        parts = zip(logprobs, entropy, prompts, advantages, strict=True)
        return sum((a * p + e / 3)[len(ids) - 1 : -1].mean() for p, e, ids, a in parts)

    def loss_function(model_output, data, dp_group):
        return loss_of(model_output["log_probs"].unbind(), model_output["entropy"].unbind()), {}

    module = fully_shard(models.make(), mesh=init_device_mesh("cpu", (4,)))
    batch = {"input_ids": jagged(rows), "prompts": jagged(prompts), "temperature": 0.7}
    names = {"ulysses_parallel_group": group, "loss_function": loss_function, "dp_group": None}
    run(1, module=module, micro_batch=batch, **names)["loss"].backward()

    reference = models.exact()
    every = [(reference(row[None]).logits[0] / 0.7).log_softmax(-1) for row in rows]
    chosen = [x.gather(1, row.roll(-1)[:, None])[:, 0] for x, row in zip(every, rows, strict=True)]
    loss_of(chosen, [-(x.exp() * x).sum(-1) for x in every]).backward()
    models.assert_gradients(models.gradients_of(module), reference)


def check_attention(attend, indices, lengths, scale=None):
    """`attend` takes this rank's tokens, which have these indices."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, weights = (torch.randn(sum(lengths), heads, 8, generator=generator) for heads in (6, 2, 2, 6))
    own = [x[indices].requires_grad_() for x in (q, k, v)]
    whole = [x.double().requires_grad_() for x in (q, k, v)]
    documents = zip(*(x.transpose(0, 1).split(lengths, 1) for x in whole), strict=True)
    options = {"is_causal": True, "enable_gqa": True, "scale": scale}
    want = torch.cat([F.scaled_dot_product_attention(*each, **options) for each in documents], 1).transpose(
        0, 1
    )
    got = attend(*own)
    got.backward(weights[indices])
    want.backward(weights.double())
    for ours, theirs in zip([got, *(x.grad for x in own)], [want, *(x.grad for x in whole)], strict=True):
        torch.testing.assert_close(ours.double(), theirs[indices], rtol=1e-4, atol=1e-5)


def test_torchtitan(group):
    lengths, model = [37, 1, 15], nn.Module()
    model.layers = nn.ModuleDict({"0": nn.ModuleDict({"attention": nn.Module()})})
    run(2, model=model, mesh=init_device_mesh("cpu", (4,), mesh_dim_names=("cp",)))
    positions = torch.cat([torch.arange(length) for length in lengths])
    whole = {"input": torch.arange(len(positions)), "positions": positions, "attention_metadata": {}}
    inputs, inner = model._cp_shard(whole, parallelism=None), model.layers["0"].attention.inner_attention
    assert torch.equal(inputs["positions"], positions[inputs["input"]])
    options = {"attention_metadata": inputs["attention_metadata"][type(inner)], "enable_gqa": True}
    check_attention(lambda *qkv: inner(*qkv, scale=0.2, **options), inputs["input"], lengths, 0.2)


def test_slime(group):
    lengths, core = [40, 8, 24], nn.Module()  # padded to multiples of twice the degree
    parts = [sample.chunk(8) for sample in torch.arange(sum(lengths)).split(lengths)]
    indices = torch.cat([each[part] for each in parts for part in (group.rank(), 7 - group.rank())])
    packed = SimpleNamespace(cu_seqlens_q=torch.tensor([0, *lengths]).cumsum(0).int())
    layer = SimpleNamespace(self_attention=SimpleNamespace(core_attention=core))
    model = SimpleNamespace(decoder=SimpleNamespace(layers=[layer]))
    run(3, model=model, packed_seq_params=packed, cp_group=group)
    options = {"attn_mask_type": None, "attention_bias": None, "packed_seq_params": packed}
    check_attention(lambda *qkv: core(*qkv, None, **options), indices, lengths)
