"""Every causal language model of the installed transformers is right on shards, or refused."""

import copy

import models
import pytest
import torch
from program import FULL
from thread_ranks import on_threads
from tiny_configs import tiny_config
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ringspan

DOCUMENTS = [(ids % 90 + 2, labels.where(labels < 0, ids % 90 + 2)) for ids, labels in models.documents(61, 1, 2, 23)]

# What the general rules of tiny_configs.py do not find.
SETTINGS = {}


def make(family):
    config = tiny_config(family, **SETTINGS.get(family, {}))
    with torch.device("meta"):
        size = sum(x.numel() for x in AutoModelForCausalLM.from_config(copy.deepcopy(config)).parameters())
    assert size < 1e8, f"it has {size} weights"
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    return models.with_random_weights(model.float()).train()


def solve(model):
    logits = torch.cat([model(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids, _ in DOCUMENTS if len(ids) > 1])
    loss = torch.nn.functional.cross_entropy(logits, torch.cat([labels[1:] for _, labels in DOCUMENTS]))
    loss.backward()
    return loss.item()


def outcome(family):
    source = make(family)
    copies = [copy.deepcopy(source) for _ in range(3)]

    def work(group):
        model = copies[group.rank]
        cp = ringspan.parallelize(model, group, "sum", layout="zigzag")
        loss = model(**cp.shard(**models.packed(DOCUMENTS))).loss
        loss.backward()
        return cp.reduce(loss).item()

    try:
        losses = on_threads(3, work)
    except NotImplementedError as refusal:
        return f"refused: {refusal}"
    assert losses == [pytest.approx(solve(source.double()), rel=2e-5)] * 3
    models.assert_gradients(models.sum_of_gradients(copies), source, 5e-4)
    return "right"
