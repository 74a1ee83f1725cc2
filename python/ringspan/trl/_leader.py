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
_DONE, _WITH_TEXT, _WITH_IMAGES = range(3)  # what a leader is about to generate
_LOGS = ("_metrics", "_pending_extra_logs", "_pending_metrics")


def on_leader(trainer: Any, work: Callable[[], Any], shared: Callable[[Any], Any] = lambda x: x) -> Any:
    """Collective over the group. The other ranks get the error or the `shared` part of the result, and what
    the work has logged."""
    groups = trainer._groups
    groups.from_leader()  # all processes are still in step, as the first such call needs
    result = _lead(trainer, work, shared) if groups.is_leader else _follow(trainer)
    groups.share_generators(trainer.args.device)
    return result


class _Generations:
    """Under FSDP, all ranks take part whenever one generates. With tools, some groups do so more often than
    others, so the leaders tell each other before each time, and before they gather anything."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._generate, self._gather = (
            trainer,
            trainer.model.generate,
            trainer.accelerator.gather,
        )

    def _start(self, wish: int) -> bool:
        groups = self._trainer._groups
        (highest,) = max(groups.replicas.all_gather_ints([wish]))
        if highest == _WITH_IMAGES:  # whose encoder the other ranks would not call
            raise NotImplementedError("images cannot be used under FSDP, unless vLLM generates")
        if highest != _DONE:
            groups.from_leader(_GENERATE)
        return bool(highest != _DONE)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        has_images = any(name.startswith("pixel_values") and x is not None for name, x in kwargs.items())
        self._start(_WITH_IMAGES if has_images else _WITH_TEXT)
        return self._generate(*args, **kwargs)

    def finish(self) -> None:
        while self._start(_DONE):
            with replaced(self._trainer.model, generate=self._generate):
                _keep_in_step(self._trainer)

    def gather(self, tensors: Any) -> Any:
        self.finish()
        return self._gather(tensors)


def _lead(trainer: Any, work: Callable[[], Any], shared: Callable[[Any], Any]) -> Any:
    groups, generations = trainer._groups, _Generations(trainer)
    try:
        with ExitStack() as stack:
            if trainer.is_fsdp_enabled:
                stack.enter_context(replaced(trainer.model, generate=generations.generate))
                stack.enter_context(replaced(trainer.accelerator, gather=generations.gather))
            if trainer.use_vllm:
                among_leaders = {
                    name: getattr(groups, name) for name in ("gather_object", "broadcast_object_list")
                }
                stack.enter_context(replaced(vllm_generation, **among_leaders))
                stack.enter_context(replaced(trainer.vllm_generation, accelerator=trainer.accelerator))
            result = work()
        logs = {name: getattr(trainer, name) for name in _LOGS}
        message = pickle.dumps((shared(result), logs, trainer.state.num_input_tokens_seen))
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
