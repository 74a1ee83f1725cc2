"""Every field of the trainers' configs has been read, and is known to work or is refused."""

import copy
import dataclasses

import pytest
import transformers
import trl
from trl_runs import on_ranks, save_model, trainer_of

import ringspan

# The code of transformers or TRL handles these alike on all ranks, and nothing of ours is involved.
THEIRS = {
    "TrainingArguments": """
        output_dir num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps
        optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon optim_target_modules max_grad_norm bf16
        fp16 bf16_full_eval fp16_full_eval tf32 torch_compile torch_compile_backend torch_compile_mode
        use_cache torch_empty_cache_steps logging_strategy logging_steps logging_first_step log_on_each_node
        logging_nan_inf_filter log_level log_level_replica disable_tqdm report_to run_name project
        trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy eval_steps eval_delay
        prediction_loss_only eval_on_start eval_do_concat_batches eval_accumulation_steps save_only_model
        save_strategy save_steps save_on_each_node save_total_limit enable_jit_checkpoint push_to_hub
        hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision
        load_best_model_at_end metric_for_best_model greater_is_better ignore_data_skip
        restore_callback_states_from_checkpoint full_determinism use_cpu dataloader_pin_memory
        dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context
        label_names length_column_name ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
        ddp_static_graph ddp_backend skip_memory_metrics do_train do_eval do_predict local_rank
    """,
    "SFTConfig": """
        model_init_kwargs trust_remote_code chat_template_path dataset_text_field dataset_kwargs
        dataset_num_proc eos_token max_length truncation_mode shuffle_dataset completion_only_loss
        assistant_only_loss loss_type activation_offloading pad_token
    """,
    "DPOConfig": """
        model_init_kwargs trust_remote_code disable_dropout dataset_num_proc max_length truncation_mode
        padding_free loss_type loss_weights ld_alpha f_divergence_type f_alpha_divergence_coef label_smoothing
        beta discopop_tau activation_offloading sync_ref_model ref_model_mixup_alpha ref_model_sync_steps
        pad_token
    """,
    "GRPOConfig": """
        model_init_kwargs trust_remote_code disable_dropout max_completion_length ds3_gather_for_generation
        shuffle_dataset generation_kwargs chat_template_kwargs repetition_penalty cache_implementation
        vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url vllm_server_host vllm_server_port
        vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length
        vllm_tensor_parallel_size beta epsilon delta epsilon_high sapo_temperature_neg sapo_temperature_pos
        vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg importance_sampling_level reward_weights
        multi_objective_aggregation scale_rewards mask_truncated_completions sync_ref_model
        ref_model_mixup_alpha ref_model_sync_steps entropy_coef_min entropy_coef_max entropy_coef_delta
        entropy_target max_tool_calling_iterations vllm_importance_sampling_mode
        vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_cap
        off_policy_mask_threshold use_bias_correction_kl log_completions log_multimodal
        num_completions_to_print log_unique_prompts log_completions_hub_repo
        transformers_continuous_batching_config
    """,
}
# Our code reads these, or does a part of what they ask for.
OURS = {
    "TrainingArguments": """
        per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps
        label_smoothing_factor activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing
        gradient_checkpointing_kwargs neftune_noise_alpha include_num_input_tokens_seen eval_use_gather_object
        include_for_metrics batch_eval_metrics seed data_seed dataloader_drop_last dataloader_num_workers
        dataloader_in_order remove_unused_columns ddp_timeout fsdp resume_from_checkpoint
    """,
    "SFTConfig": "router_aux_loss_coef packing packing_strategy padding_free pad_to_multiple_of eval_packing",
    "DPOConfig": """
        router_aux_loss_coef pad_to_multiple_of precompute_ref_log_probs precompute_ref_batch_size
        use_weighting
    """,
    "GRPOConfig": """
        router_aux_loss_coef num_generations num_generations_eval pad_to_multiple_of generation_batch_size
        steps_per_generation temperature use_vllm num_iterations loss_type top_entropy_quantile entropy_coef
        use_adaptive_entropy
    """,
}
# Some of their values are refused, as below. For those of vLLM's sampling masks, see test_trl_generation.py.
REFUSED = {
    "TrainingArguments": """
        optim average_tokens_across_devices use_liger_kernel liger_kernel_config auto_find_batch_size debug
        accelerator_config parallelism_config train_sampling_strategy fsdp_config deepspeed
    """,
    "SFTConfig": "",
    "DPOConfig": "",
    "GRPOConfig": """
        cast_lm_head_to_fp32 vllm_mode use_transformers_continuous_batching use_transformers_paged top_p top_k
        min_p vllm_structured_outputs_regex vllm_importance_sampling_correction
    """,
}


@pytest.mark.parametrize("name", THEIRS)
def test_each_field_is_classed_once(name):
    fields = {field.name for field in dataclasses.fields(getattr(trl, name, transformers.TrainingArguments))}
    if name != "TrainingArguments":
        fields -= {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    assert sorted(field for kind in (THEIRS, OURS, REFUSED) for field in kind[name].split()) == sorted(fields)


REFUSALS = [
    ("SFT", {"average_tokens_across_devices": False}, "average_tokens_across_devices"),
    ("SFT", {"auto_find_batch_size": True}, "auto_find_batch_size"),
    ("SFT", {"train_sampling_strategy": "batch_rebalance"}, "batch_rebalance"),
    ("DPO", {"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches"),
    ("DPO", {"optim": "galore_adamw_layerwise"}, "galore_adamw_layerwise"),
    ("DPO", {"fsdp": True, "fsdp_config": {"version": 1, "sync_module_states": False}}, "FSDP 1"),
    ("GRPO", {"cast_lm_head_to_fp32": True}, "cast_lm_head_to_fp32"),
    ("GRPO", {"use_vllm": True, "vllm_mode": "colocate"}, "colocate"),
    ("GRPO", {"use_transformers_paged": True}, "continuous batching"),
    ("GRPO", {"num_generations": 32}, "8 responses in all, which is no multiple of the 32"),
]


@pytest.fixture
def folder(tmp_path):
    save_model(tmp_path)
    return tmp_path


@pytest.mark.parametrize("group", [4])
def test_what_cannot_be_honoured_is_refused_when_the_trainer_is_made(group, folder):
    for kind, settings, phrase in REFUSALS:
        with on_ranks(), pytest.raises((NotImplementedError, ValueError), match=phrase):
            trainer_of(kind, folder, 4, settings)


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_a_stock_trainer_that_gets_a_split_model_names_ours(kind, folder):
    def split(model):
        ringspan.parallelize(model.float(), None, "sum")
        return model

    with pytest.raises(RuntimeError, match=r"GRPOTrainer from ringspan\.trl"):
        trainer_of(kind, folder, change=split).train()


def test_one_model_goes_through_all_three_in_bf16(folder):
    settings = {"bf16": True, "max_steps": 1}
    first = trainer_of("SFT", folder, 1, settings)
    first.train()
    model, weight = first.model, first.model.lm_head.weight.detach().clone()
    second = trainer_of("DPO", folder, 1, settings, change=lambda _: model, ref_model=copy.deepcopy(model))
    second.train()
    assert second.state.log_history[0]["loss"] == pytest.approx(0.6931472)
    assert not weight.equal(model.lm_head.weight)
    third = trainer_of("GRPO", folder, 1, settings | {"beta": 0.1}, change=lambda _: model, rollout_func=None)
    third.train()
    assert third.state.log_history[0]["kl"] > 0
