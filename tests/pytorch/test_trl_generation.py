"""Who generates for GRPO, and what the model is given."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import trl_runs
from program import only_in_full
from trl.generation import vllm_generation
from trl.trainer import grpo_trainer
from trl_runs import assert_alike, on_ranks, outcome_of, save_model, trainer_of

FSDP = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}


@pytest.fixture
def folder(tmp_path):
    save_model(tmp_path)
    return tmp_path


def tokens_trained(trainer):
    """Over all ranks, in one optimizer step."""
    counts = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda *x: counts.append(x[1][0].numel()))
    trainer.train()
    total = torch.tensor(sum(counts))
    dist.all_reduce(total)
    return int(total)


@pytest.mark.parametrize("group", [4])
def test_only_the_leader_generates_and_scores_and_each_prompt_is_held_once(group, folder):
    made, scored = [], []

    def rollouts(prompts, trainer):
        made.append(trl_runs.rollouts(prompts, trainer))
        return made[-1]

    def reward(**given):
        scored.append(len(given["prompts"]))
        return trl_runs.reward(**given)

    settings = {"max_steps": 1, "num_generations": 4, "gradient_accumulation_steps": 3}
    with on_ranks():
        tokens = tokens_trained(
            trainer_of("GRPO", folder, 4, settings, rollout_func=rollouts, reward_funcs=reward)
        )
    assert (len(made), scored) == ((1, [12]) if group.rank() == 0 else (0, []))
    for output in made:
        assert tokens == sum(map(len, output["prompt_ids"][::4] + output["completion_ids"]))


@pytest.mark.parametrize("group", [4])
def test_a_pairs_prompt_is_held_once(group, folder):
    with on_ranks():
        trainer = trainer_of("DPO", folder, 4, {"max_steps": 1, "train_sampling_strategy": "sequential"})
        tokens = tokens_trained(trainer)
    pairs = trainer.train_dataset.select(range(8))
    assert tokens == sum(
        len(pair[f"{part}_ids"]) for pair in pairs for part in ("prompt", "chosen", "rejected")
    )


@pytest.mark.parametrize("group", [4])
def test_the_leaders_error_reaches_its_group(group, folder):
    def reward(**given):
        raise RuntimeError("the judge is down")

    with on_ranks(), pytest.raises(RuntimeError, match="the judge is down"):
        trainer_of("GRPO", folder, 4, reward_funcs=reward).train()


@pytest.mark.parametrize("group", [4])
def test_groups_may_generate_unequally_often_under_fsdp_and_keep_what_does_not_pickle(group, folder):
    ids, seen = torch.ones(1, 3, dtype=torch.int64), []

    def rollouts(prompts, trainer):
        for _ in range(1 + group.rank()):
            trainer.model.generate(input_ids=ids, attention_mask=ids, max_new_tokens=2)
        return trl_runs.rollouts(prompts, trainer) | {"sandbox": [threading.Lock()] * len(prompts)}

    def reward(sandbox, **given):
        seen.extend(sandbox)
        return trl_runs.reward(**given)

    def with_images(prompts, trainer):
        trainer.model.generate(
            input_ids=ids, max_new_tokens=1, **{"pixel_values": ids} if group.rank() else {}
        )

    with on_ranks():
        trainer_of(
            "GRPO", folder, 2, FSDP | {"max_steps": 1}, rollout_func=rollouts, reward_funcs=reward
        ).train()
        assert len(seen) == (0 if group.rank() % 2 else 4)
        with pytest.raises(RuntimeError, match="images cannot be used under FSDP"):
            trainer_of("GRPO", folder, 2, FSDP, rollout_func=with_images).train()


@pytest.mark.parametrize("group", [4])
def test_generating_leaves_a_compiled_model_under_ddp(group, folder):
    settings = {"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 1}
    with on_ranks(), torch.compiler.set_stance("force_eager"):
        trainer = trainer_of("GRPO", folder, 4, settings, rollout_func=None)
        trainer.train()
    assert isinstance(trainer.model_wrapped._orig_mod, torch.nn.parallel.DistributedDataParallel)


class Server:
    """Stands in for TRL's client. Its answers depend on the weights that it was last sent."""

    def __init__(self, **options):
        self.calls = 0

    def get_server_info(self):
        return {"model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}}

    def update_named_params(self, metadata, weights):
        self.bias = float(sum(x.double().sum() for _, x in weights)) / 1000

    def generate(self, prompts, n, **options):
        self.calls += 1
        ids = [[2 + (x * (i + 3)) % 90 for x in prompt[: 3 + 4 * i]] for prompt in prompts for i in range(n)]
        logprobs = [[[self.bias - 4.5] for _ in each] for each in ids]
        return {"prompt_ids": prompts, "completion_ids": ids, "logprobs": logprobs}

    init_communicator = reset_prefix_cache = reset_encoder_cache = lambda *args, **kwargs: None


def with_a_server(folder, degree, settings=()):
    def has_vllm(min_version="0"):
        return min_version < "0.33"

    own = {"use_vllm": True, "vllm_mode": "server", "vllm_importance_sampling_mode": "token_truncate"}
    with (
        mock.patch.multiple(vllm_generation, VLLMClient=Server, is_vllm_available=has_vllm),
        mock.patch.object(grpo_trainer, "is_vllm_available", has_vllm),
    ):
        trainer = trainer_of("GRPO", folder, degree, own | dict(settings), rollout_func=None)
        return SimpleNamespace(outcome=outcome_of(trainer), generation=trainer.vllm_generation)


@pytest.fixture
def served(folder):
    return with_a_server(folder, None).outcome


@pytest.mark.parametrize("group", [4])
def test_a_vllm_server_gets_each_prompt_once_and_the_whole_weights(group, folder, served):
    with on_ranks():
        ours = with_a_server(folder, 2, FSDP)
    by_micro_batch = [name for name in served[0][0] if name.startswith("sampling/")]
    assert_alike(ours.outcome, served, ("entropy", "rows", *by_micro_batch))
    assert group.rank() > 0 or ours.generation.vllm_client.calls == 3
    with on_ranks(), pytest.raises(NotImplementedError, match="sampling masks"):
        with_a_server(folder, 2, {"top_k": 5})


@only_in_full
@pytest.mark.parametrize("group", [4])
def test_replicas_sample_differently_also_after_resuming_from_one_group(group, folder):
    seen = []

    def reward(**given):
        seen.append(given["completion_ids"])
        return trl_runs.reward(**given)

    with on_ranks():
        trainer_of("GRPO", folder, 4, {"max_steps": 1, "save_strategy": "steps"}).train()
        dist.barrier()
        for checkpoint in None, str(folder / "run-4/checkpoint-1"):
            settings = {"max_steps": 2, "num_generations": 8}  # so that both have the same prompts
            trainer_of("GRPO", folder, 2, settings, rollout_func=None, reward_funcs=reward).train(checkpoint)
    by_rank = [None] * 4
    dist.all_gather_object(by_rank, seen)
    assert len(by_rank[0]) == 3 and all(a != b for a, b in zip(by_rank[0], by_rank[2], strict=True))


class Counter:
    resets = 0

    def reset(self, **row):
        Counter.resets += 1

    def get_reward(self):
        return Counter.resets % 3


@only_in_full
@pytest.mark.parametrize("group", [4])
def test_only_the_leader_has_environments(group, folder):
    Counter.resets = 0
    with on_ranks(), mock.patch.object(grpo_trainer, "supports_tool_calling", lambda tokenizer: True):
        trainer = trainer_of(
            "GRPO", folder, 4, {"max_steps": 1}, rollout_func=None, environment_factory=Counter
        )
        trainer.train()
    assert Counter.resets == (8 if group.rank() == 0 else 0)
    assert trainer.state.log_history[0]["rewards/Counter/mean"] == 2
