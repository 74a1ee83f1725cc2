"""TRL's GRPOTrainer."""

import functools
from collections import defaultdict
from typing import Any

import torch
import trl
from torch import Tensor
from transformers import set_seed
from trl.trainer import grpo_trainer

from ringspan._batches.packed import digest
from ringspan._training.replaced import replaced
from ringspan._training.settings import refuse
from ringspan.trl._leader import on_leader
from ringspan.trl._regrouping import Regrouping, may_regroup
from ringspan.trl._trainer import TrlTrainer

_derive_sizes = trl.GRPOConfig.__post_init__


def _note_and_derive_sizes(config: Any) -> None:
    """The config derives one of these two sizes from the other, and counts each process as a replica."""
    config._has_generation_batch_size = config.generation_batch_size is not None
    _derive_sizes(config)


trl.GRPOConfig.__post_init__ = _note_and_derive_sizes


def _check_whole_groups(batch: str, size: int, generations: int) -> None:
    if size % generations:
        raise ValueError(
            f"with cp_degree processes counted as one, {batch} has {size} responses in all, which is no "
            f"multiple of the {generations} generations for a prompt"
        )


class GRPOTrainer(TrlTrainer, trl.GRPOTrainer):  # type: ignore[misc]
    _module, _shares_prompts = grpo_trainer, True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        set_seed(self.args.seed + self._groups.replicas.rank)
        self._regrouping: Regrouping | None = None
        self._micro_batches_left = 0  # in this optimizer step
        if self.use_vllm and self.vllm_generation.return_sampling_mask:
            remedy = "leave top_k, top_p and min_p unset, or switch vllm_importance_sampling_correction off"
            refuse(self, {f"vLLM's sampling masks ({remedy})": True})
        if self.is_fsdp_enabled and not self.use_vllm:
            has_images = {"image", "images"} & set(self.train_dataset.column_names or ())
            refuse(self, {"images under FSDP, unless vLLM generates": has_images})

    def _refused_settings(self) -> dict[str, object]:
        args = self.args
        return super()._refused_settings() | {
            "vllm_mode='colocate' (use 'server')": args.use_vllm and args.vllm_mode != "server",
            "cast_lm_head_to_fp32, since its logits are in fp32 already": args.cast_lm_head_to_fp32,
            "continuous batching": args.use_transformers_continuous_batching,
        }

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        args, replicas = self.args, self._groups.replicas.degree
        rows = args.per_device_train_batch_size * replicas
        if getattr(args, "_has_generation_batch_size", False):
            args.steps_per_generation = args.generation_batch_size // rows
        args.generation_batch_size = rows * args.steps_per_generation
        _check_whole_groups("the batch for generation", args.generation_batch_size, args.num_generations)
        if args.eval_strategy != "no":
            size = args.per_device_eval_batch_size * replicas
            _check_whole_groups(
                "the batch for evaluation", size, args.num_generations_eval or args.num_generations
            )

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Replicas that were one group before must not sample alike."""
        super()._load_rng_state(checkpoint)
        replicas, states = self._groups.replicas, self._groups.gather_object([digest(torch.get_rng_state())])
        if len(set(states)) < len(states):
            set_seed(self.args.seed + self.state.global_step * replicas.degree + replicas.rank)

    # Generation and rewards

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        groups, factories = self._groups, self.environment_factories
        if not groups.is_leader and factories is not None:  # only the leader has environments
            inputs, factories = [{"prompt": ""} for _ in inputs], None
        with (
            self._as_replicas(),
            replaced(grpo_trainer, gather=groups.gather, gather_object=groups.gather_object),
            replaced(self, environment_factories=factories),
        ):
            return super()._generate_and_score_completions(inputs)

    def _generate(self, prompts: list[Any]) -> Any:
        if self.use_vllm and self.state.global_step != self._last_loaded_step:  # FSDP needs all ranks for it
            self.vllm_generation.sync_weights()
            self._last_loaded_step: int = self.state.global_step

        def without_extra_fields(result: tuple[Any, ...]) -> tuple[Any, ...]:
            """Those of a `rollout_func` are for the rewards alone, and may not pickle."""
            return tuple({} if isinstance(part, dict) else part for part in result)

        return on_leader(self, functools.partial(super()._generate, prompts), without_extra_fields)

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Any:
        calculate = super()._calculate_rewards
        return on_leader(self, lambda: calculate(*args, **kwargs).cpu()).to(self.args.device)

    # Micro-batches

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> None:
        """It is called at the start of each optimizer step. GRPO counts its targets itself."""
        self._micro_batches_left, self._regrouping = len(batch_samples), None

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        inputs = super()._prepare_inputs(generation_batch)
        if not self.model.training:
            return inputs
        first = self._step % self.args.steps_per_generation
        to_come = self._buffered_inputs[first : first + self._micro_batches_left]
        self._micro_batches_left -= 1
        if self._regrouping is None and len(to_come) > 1 and may_regroup(self):
            self._regrouping = Regrouping(to_come)
        return inputs if self._regrouping is None else self._regrouping.remaining.pop(0)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        regrouping, compute, score = (
            self._regrouping,
            super().compute_loss,
            self._get_per_token_logps_and_entropies,
        )
        if regrouping is None:
            return compute(model, inputs, *args, **kwargs)

        def score_and_record(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            scores: tuple[Tensor, ...] = score(*args, **kwargs)
            regrouping.record(*scores[:2])
            return scores

        unlogged: dict[str, Any] = {"train": defaultdict(list)}
        with replaced(self, _metrics=unlogged, _get_per_token_logps_and_entropies=score_and_record):
            loss = compute(model, inputs, *args, **kwargs)
        if not regrouping.remaining:
            self._regrouping = None
            for original, *scores in regrouping.originals():
                with replaced(
                    self, _get_per_token_logps_and_entropies=lambda *_, given=scores, **__: (*given, None)
                ):
                    compute(model, original)
        return loss
