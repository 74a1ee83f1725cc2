"""Every causal language model of the installed transformers is right on shards, or refused."""

import copy
import functools
import re

import models
import pytest
import torch
from program import REPOSITORY
from sweeps import sweep
from thread_ranks import on_threads
from tiny_configs import tiny_config
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ringspan

DOCUMENTS = [
    (ids % 90 + 2, labels.where(labels < 0, ids % 90 + 2)) for ids, labels in models.documents(61, 1, 2, 23)
]

# What the general rules of tiny_configs.py do not find.
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
SETTINGS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [2, 1, 1]}}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v2": EXPERTS,
    "dory": {"initializer_range": 0.3, "n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": EXPERTS,
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 32, "adapter_out_dim": 32},
        "audio_config": {"adapter_input_size": 32, "adapter_output_size": 32},
    },
    "gemma4": {"text_config": {"global_head_dim": 16}},
    "gemma4_text": {"global_head_dim": 16},
    "gemma4_unified": {"text_config": {"global_head_dim": 16}},
    "gemma4_unified_text": {"global_head_dim": 16},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "hy_v4": {"indexer_types": ["full", "shared"] * 2},
    "kolibri1_1": {
        "head_dim": 16,
        "kv_source_layers": [0, 1, 2, 3],
        "index_layers": [1, 3],
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
    },
    "lfm2": CONVOLUTIONS,
    "lfm2_moe": CONVOLUTIONS,
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "reformer": {"axial_pos_embds": False, "attention_head_size": 8, "attn_layers": ["local"] * 4},
    "xmod": {"default_language": "en_XX"},
}


def make(family):
    config = tiny_config(family, **SETTINGS.get(family, {}))
    with torch.device("meta"):
        size = sum(x.numel() for x in AutoModelForCausalLM.from_config(copy.deepcopy(config)).parameters())
    assert size < 1e8, f"it has {size} weights"
    model = AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    return models.with_random_weights(model.float()).train()


def solve(model):
    logits = torch.cat(
        [model(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids, _ in DOCUMENTS if len(ids) > 1]
    )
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
        if "does not run" in str(refusal):
            solve(source)
        return f"refused: {refusal}"
    assert losses == [pytest.approx(solve(source.double()), rel=2e-5)] * 3
    models.assert_gradients(models.sum_of_gradients(copies), source, 2e-3)
    return "right"


# Without other inputs or packages, these do not run even unsplit.
NOT_ON_IDS_ALONE = {
    "blt",
    "gemma3n",
    "gemma4_assistant",
    "gemma4_unified_assistant",
    "musicgen",
    "musicgen_melody",
}
FAMILIES = [family for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if family not in NOT_ON_IDS_ALONE]


@functools.cache
def listed(heading):
    text = (
        (REPOSITORY / "docs" / "families.md")
        .read_text()
        .partition(f"## {heading}\n")[2]
        .partition("\n## ")[0]
    )
    return set(re.findall(r"`([\w-]+)`", text)) & set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


@pytest.mark.parametrize(
    "family", sweep(FAMILIES, sample=["stablelm", "minicpm3", "zamba2", "jamba", "bert", "deepseek_v32"])
)
def test_it_is_right_or_refused_as_the_manual_says(family):
    result = outcome(family)
    assert family in listed("Right" if result == "right" else "Refused"), result


def test_the_manual_has_each_family_once_and_counts_them():
    text, kinds = (
        (REPOSITORY / "docs" / "families.md").read_text(),
        [listed(x) for x in ("Right", "Refused", "Not tried")],
    )
    assert sorted(family for kind in kinds for family in kind) == sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    assert kinds[2] == NOT_ON_IDS_ALONE
    assert "{} are right, {} are refused, and {} were not tried".format(*map(len, kinds)) in " ".join(
        text.split()
    )
