"""Runs GRPO's generation and rewards on the first rank of each group, and hands the results to the others."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from trl.generation import vllm_generation
from trl.models import unwrap_model_for_generation

from ringspan._training.replaced import replaced

_GENERATE = b""  # a message that is no outcome
_LOGS = ("_metrics", "_pending_extra_logs", "_pending_metrics")


def on_leader(trainer: Any, work: Callable[[], Any]) -> Any:
    """Collective over the group. All its ranks get the result or the error, and what the work has logged."""
    groups = trainer._groups
    if groups.degree == 1:
        return work()
    groups.from_leader()  # all processes are still in step, as the first such call needs
    result = _lead(trainer, work) if groups.is_leader else _follow(trainer)
    groups.share_generators(trainer.args.device)
    return result


def _lead(trainer: Any, work: Callable[[], Any]) -> Any:
    groups, generate = trainer._groups, trainer.model.generate

    def generate_in_step(*args: Any, **kwargs: Any) -> Any:
        groups.from_leader(_GENERATE)
        return generate(*args, **kwargs)

    try:
        with ExitStack() as stack:
            if trainer.is_fsdp_enabled:
                stack.enter_context(replaced(trainer.model, generate=generate_in_step))
            if trainer.use_vllm:
                among_leaders = {
                    name: getattr(groups, name) for name in ("gather_object", "broadcast_object_list")
                }
                stack.enter_context(replaced(vllm_generation, **among_leaders))
                stack.enter_context(replaced(trainer.vllm_generation, accelerator=trainer.accelerator))
            result = work()
        logs = {name: getattr(trainer, name) for name in _LOGS}
        message = pickle.dumps((result, logs, trainer.state.num_input_tokens_seen))
    except Exception as error:
        groups.from_leader(f"the first rank of this group failed: {error!r}")
        raise
    groups.from_leader(message)
    return result


def _follow(trainer: Any) -> Any:
    while (message := trainer._groups.from_leader()) == _GENERATE:
        _keep_in_step(trainer)
    if isinstance(message, str):
        raise RuntimeError(message)
    result, logs, trainer.state.num_input_tokens_seen = pickle.loads(message)
    vars(trainer).update(logs)
    return result


def _keep_in_step(trainer: Any) -> None:
    """FSDP gathers its weights from all ranks for each token. A rank that has finished goes on calling the
    model until all have, so one token is enough."""
    ids = torch.zeros(1, 1, dtype=torch.int64, device=trainer.args.device)
    with unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as model:
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, use_cache=True)
