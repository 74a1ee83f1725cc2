"""Tiny transformers models, and their loss and gradients in float64, one whole document at a time."""

import os
import re

import torch
import torch.distributed as dist
import unsplit
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

DEVICE = os.environ.get("RINGSPAN_TEST_DEVICE", "cpu")
VOCABULARY = 97
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8, "experts_implementation": "eager"}
CAPS = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 5}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 12}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}

SETTINGS = {
    "llama": {"tie_word_embeddings": False},
    "mistral": {"sliding_window": 7},
    "qwen2": {"use_sliding_window": True, **WINDOWS},
    "qwen3": {"use_sliding_window": True, "head_dim": 10, "tie_word_embeddings": True, **WINDOWS},
    "olmo2": {},
    "gpt_neox": {},
    "gemma2": {"head_dim": 6, **CAPS, **WINDOWS},
    "gemma3_text": {"head_dim": 6, "final_logit_softcapping": 2.0, **WINDOWS},
    "gemma": {"head_dim": 6},
    "gpt2": {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0, "scale_attn_by_inverse_layer_idx": True},
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4, **EXPERTS, **WINDOWS},
    "ministral": {"head_dim": 8, **WINDOWS},
    "mixtral": {"num_local_experts": 4, "sliding_window": 7, **EXPERTS},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 8, **EXPERTS},
    "qwen3_moe": {"num_experts": 4, "use_sliding_window": True, "sliding_window": 7, **EXPERTS},
    "olmo": {"clip_qkv": 1.0},
    "olmo3": WINDOWS,
    "olmoe": {"num_experts": 4, **EXPERTS},
    "phi": {},
    "phi3": {"sliding_window": 7},
    "smollm3": {"no_rope_layers": [1, 0]},
    "starcoder2": {"sliding_window": 7},
    "glm4": {"head_dim": 8},
    "deepseek_v3": {"num_key_value_heads": 4, **LATENT, **ROUTED, **EXPERTS},
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.3},
    "cohere": {"logit_scale": 0.4},
    "cohere2": {"logit_scale": 0.4, "head_dim": 8, **WINDOWS},
    "apertus": {},
    "exaone4": WINDOWS,
    "glm4_moe": {"head_dim": 8, **ROUTED, **EXPERTS},
    "llama4_text": {
        **{"head_dim": 8, "intermediate_size_mlp": 24, "num_local_experts": 4, "no_rope_layers": [1, 0]},
        **{"attention_chunk_size": 9, "floor_scale": 6, "attn_scale": 0.5},
    },
}

RECURRENT = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
SHARED_EXPERT = {"num_experts": 4, "shared_expert_intermediate_size": 8, **EXPERTS}
MAMBA = {
    "mamba_n_heads": 8,
    "mamba_d_head": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 6,
    "mamba_chunk_size": 16,
}
THREE_AXES = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "partial_rotary_factor": 1.0,
    "mrope_section": [2, 1, 1],
}
HYBRIDS = {
    "qwen3_next": {"head_dim": 8, **RECURRENT, **DELTA, **SHARED_EXPERT},
    "qwen3_5_text": {"head_dim": 8, "rope_parameters": THREE_AXES, **RECURRENT, **DELTA},
    "qwen3_5_moe_text": {"head_dim": 8, "rope_parameters": THREE_AXES, **RECURRENT, **DELTA, **SHARED_EXPERT},
    "olmo_hybrid": RECURRENT | DELTA,
    "kimi_linear": {
        **{"num_key_value_heads": 4, "linear_num_heads": 3, "linear_head_dim": 6, "num_local_experts": 4},
        **RECURRENT | LATENT | EXPERTS,
    },
    "granitemoehybrid": {
        "num_local_experts": 4,
        "shared_intermediate_size": 8,
        **RECURRENT,
        **MAMBA,
        **EXPERTS,
    },
    "nemotron_h": {
        **{
            "layers_block_type": ["linear_attention", "mlp", "full_attention"],
            "num_hidden_layers": 3,
            "head_dim": 8,
        },
        **{"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 6, "chunk_size": 16},
    },
    "falcon_h1": {"mamba_d_ssm": 64, "head_dim": 8, "lm_head_multiplier": 0.5, **MAMBA},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
SETTINGS |= HYBRIDS


def make(family="llama", dtype=torch.float32, device=DEVICE, **settings):
    """Weights large enough that attention is sharp. PyTorch's eager attention is the one with a soft cap."""
    config = AutoConfig.for_model(family, **TINY | SETTINGS.get(family, {}) | settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return with_random_weights(model).to(device, dtype)


def with_random_weights(model):
    """A recurrent layer's state decays so slowly that a lost one shows."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_a_factor = "norm" in name and not re.match("gemma|qwen3_(next|5)", model.config.model_type)
        parameter.data = (
            torch.randn(parameter.shape, generator=generator) / 5 + is_a_factor - 5 * ("A_log" in name)
        )
    return model


def exact(family="llama", **settings):
    return make(family, torch.float64, "cpu", **settings)


def documents(*lengths, seed=0):
    """Each as ids and labels, of which some are masked."""
    generator = torch.Generator().manual_seed(seed)
    ids = [torch.randint(VOCABULARY, (length,), generator=generator) for length in lengths]
    return [(each, each.masked_fill(each % 5 == 0, -100)) for each in ids]


def packed(docs):
    ids, labels = (torch.cat(column)[None] for column in zip(*docs, strict=True))
    return {"input_ids": ids, "labels": labels, "lengths": [len(each) for each, _ in docs]}


def solve(model, docs):
    """The loss, whose gradients the model then has."""
    logits = torch.cat([model(ids[None]).logits[0, :-1] for ids, _ in docs])
    loss = torch.nn.functional.cross_entropy(logits, torch.cat([labels[1:] for _, labels in docs]))
    loss.backward()
    return loss.item()


def gradients_of(*models):
    """Whole, and under the names of a model that nothing has wrapped."""
    return {
        name.replace("_checkpoint_wrapped_module.", ""): x.grad.full_tensor()
        if isinstance(x.grad, DTensor)
        else x.grad
        for model in models
        for name, x in model.named_parameters()
        if x.requires_grad
    }


def sum_of_gradients(copies):
    """Of ranks that are threads. It is None where no rank has one."""
    shares = [gradients_of(model) for model in copies]
    present = {name: [each[name] for each in shares if each[name] is not None] for name in shares[0]}
    return {name: sum(each) if each else None for name, each in present.items()}


def summed(gradients, group):
    for gradient in gradients.values():
        dist.all_reduce(gradient, group=group)
    return gradients


def assert_gradients(gradients, reference, tolerance=5e-5, all_of_them=True):
    wants = gradients_of(reference)
    assert gradients and (gradients.keys() == wants.keys() or not all_of_them)
    unused = {name for name, want in wants.items() if want is None}
    assert not any(gradients[name].any() for name in unused if gradients.get(name) is not None)
    # A key's bias has no gradient at all.
    floor = 1e-2 * max(float(want.abs().max()) for want in wants.values() if want is not None)
    for name in gradients.keys() - unused:
        unit = max(float(wants[name].abs().max()), floor)
        unsplit.assert_close(name, gradients[name], wants[name], tolerance, unit)
