"""Three optimizer steps of each trainer on four ranks, beside TRL's own in one process and in float64."""

import pytest
import torch
import torch.nn.functional as F
from program import FULL
from trl_runs import assert_alike, on_ranks, outcome_of, save_model, trainer_of

EVALUATING = {"eval_strategy": "steps", "eval_steps": 3}
FSDP = {"fsdp": True, "fsdp_config": {}}
MIXTURE = {"family": "qwen3_moe", "router_aux_loss_coef": 0.5}


def focal_loss(outputs, labels, num_items_in_batch):
    losses = F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return (losses * (1 - (-losses).exp()) ** 2).sum() / num_items_in_batch


def likeliest(logits, labels):
    return logits.argmax(-1)


def accuracy(evaluated):
    ids, labels = evaluated.predictions, evaluated.label_ids
    ids = ids.argmax(-1) if ids.ndim == 3 else ids
    return {"mean_id": ids[:, :-1][labels[:, 1:] > 0].mean(), "rows": len(ids)}


def case(kind, degree, settings=(), model=(), **options):
    return {
        "kind": kind,
        "degree": degree,
        "settings": dict(settings),
        "model": dict(model),
        "options": options,
    }


SAMPLE = {
    "SFT, packed": case("SFT", 2, {"packing": True, "max_length": 70}),
    "SFT, smoothed, with metrics, under FSDP": case(
        "SFT",
        4,
        {"label_smoothing_factor": 0.2} | EVALUATING | FSDP,
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=likeliest,
    ),
    "DPO with a reference model": case("DPO", 2, {"use_weighting": True} | EVALUATING),
    "DPO with an adapter and experts": case("DPO", 4, {"loss_type": ["ipo", "sft"]}, MIXTURE, lora=True),
    "GRPO with replicas": case("GRPO", 2, {"beta": 0.1}),
    "GRPO that generates under FSDP": case(
        "GRPO", 4, {"num_iterations": 2, "temperature": 0.8} | EVALUATING | FSDP, rollout_func=None
    ),
}
DPO_LOSSES = (
    "sigmoid hinge ipo exo_pair nca_pair robust bco_pair sppo_hard aot aot_unpaired apo_zero apo_down"
)
OFFLOADING = {
    "activation_checkpointing_kwargs": {"offload": True, "every_n_layers": 2, "use_reentrant": False}
}
OTHERS = {
    "SFT, padded": case("SFT", 2, {"pad_to_multiple_of": 8, "completion_only_loss": False}),
    "SFT, padding-free": case("SFT", 4, {"padding_free": True, "max_length": None, "loss_type": "dft"}),
    "SFT, wrapped": case("SFT", 2, {"packing": True, "packing_strategy": "wrapped", "max_length": 29}),
    "SFT on the assistant": case("SFT", 2, {"assistant_only_loss": True}, columns=["messages"], lora=True),
    "SFT with a loss function": case("SFT", 2, compute_loss_func=focal_loss),
    "SFT of a hybrid": case("SFT", 4, {}, {"family": "qwen3_next", "router_aux_loss_coef": 0.5}),
    "SFT with a cap": case(
        "SFT", 4, EVALUATING, {"family": "gemma2", "sliding_window": 99}, compute_metrics=accuracy
    ),
    "SFT with an adapter under FSDP": case("SFT", 2, FSDP, lora=True),
    "SFT under FSDP's checkpointing": case(
        "SFT",
        2,
        FSDP | {"activation_checkpointing": False, "fsdp_config": {"activation_checkpointing": True}},
        {"tie_word_embeddings": True},
    ),
    "DPO, precomputed": case("DPO", 2, {"precompute_ref_log_probs": True, "ld_alpha": 0.5} | EVALUATING),
    "DPO, precomputed under FSDP": case("DPO", 2, {"precompute_ref_log_probs": True} | FSDP),
    "DPO, all losses": case(
        "DPO",
        4,
        {
            "loss_type": [*DPO_LOSSES.split(), "discopop", "sft", "sigmoid_norm", "udpo"],
            "label_smoothing": 0.1,
        },
    ),
    "DPO, truncated": case(
        "DPO", 4, {"max_length": 25, "truncation_mode": "keep_end"}, {"family": "mistral"}
    ),
    "DPO, following its model": case("DPO", 2, {"sync_ref_model": True, "ref_model_sync_steps": 1} | FSDP),
    "DPO with metrics and offloading": case("DPO", 2, EVALUATING | OFFLOADING, compute_metrics=accuracy),
    "DPO of a hybrid": case("DPO", 4, {}, {"family": "qwen3_5_text"}),
    "GRPO that generates": case("GRPO", 4, {"beta": 0.1} | OFFLOADING, rollout_func=None, lora=True),
    "GRPO with an adapter under FSDP": case("GRPO", 4, {"beta": 0.1} | FSDP, rollout_func=None, lora=True),
    "GRPO, by sequence": case(
        "GRPO", 4, {"importance_sampling_level": "sequence", "steps_per_generation": 4}
    ),
    "GRPO with a batch's size": case("GRPO", 4, {"generation_batch_size": 16, "num_generations": 8}),
    "GRPO with entropy": case("GRPO", 4, {"top_entropy_quantile": 0.5, "entropy_coef": 0.1}),
    "GRPO, truncated": case("GRPO", 4, {"mask_truncated_completions": True}, rollout_func=None),
    "GRPO with experts": case("GRPO", 4, {"log_completions": True}, MIXTURE),
    "GRPO with learned positions": case("GRPO", 4, {}, {"family": "gpt2"}),
    **{
        f"GRPO's {loss}": case("GRPO", 4, {"loss_type": loss, "num_iterations": 2})
        for loss in ("grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")
    },
}
CASES = SAMPLE | (OTHERS if FULL else {})


def unlike_one_process(kind, settings):
    """What TRL too logs otherwise with two processes."""
    if kind == "GRPO":  # they have other micro-batches
        return "entropy", "kl", "rows", "eval_rows"
    if "precompute_ref_log_probs" in settings:  # the first step's margins are rounding
        return ("rewards/accuracies",)
    return ("num_tokens",) if "packing" in settings else ()  # they pad less


@pytest.fixture
def unsplit(name, tmp_path):
    kind, _, settings, model, options = CASES[name].values()
    save_model(tmp_path, **model)
    only_ours = ("fsdp", "fsdp_config", "activation_checkpointing_kwargs")
    settings = {name: value for name, value in settings.items() if name not in only_ours}
    with torch.random.fork_rng():
        return outcome_of(trainer_of(kind, tmp_path, None, settings, **options))


@pytest.mark.parametrize("group", [4])
@pytest.mark.parametrize("name", CASES)
def test_it_logs_and_learns_what_trl_does(group, name, unsplit, tmp_path):
    kind, degree, settings, _, options = CASES[name].values()
    with on_ranks():
        trainer = trainer_of(kind, tmp_path, degree, settings, **options)
        got = outcome_of(trainer)
    assert trainer.cp._state.has_fsdp == ("fsdp" in settings)
    assert_alike(got, unsplit, unlike_one_process(kind, settings) if degree < 4 else ())
