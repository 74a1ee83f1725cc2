"""What our three subclasses of TRL's trainers share."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from torch import nn

from ringspan._training import fsdp
from ringspan._training.groups import Groups
from ringspan._training.replaced import replaced
from ringspan._training.split_trainer import SplitTrainer
from ringspan._transformers.hooks import find_model
from ringspan.trl._fused_head import FusedHead


class Replicas:
    """Stands in for the accelerator in TRL's code, and has one process for each group."""

    def __init__(self, accelerator: Any, groups: Groups) -> None:
        self._accelerator, self.reduce = accelerator, groups.reduce
        self.num_processes, self.process_index = groups.replicas.degree, groups.replicas.rank

    def unwrap_model(self, model: nn.Module) -> Any:
        """Accelerate would take DDP out of a compiled model in place, and only where it generates."""
        return self._accelerator.unwrap_model(model, keep_torch_compile=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)


class TrlTrainer(SplitTrainer):
    _module: ModuleType  # of TRL's trainer
    _shares_prompts: bool
    _wants_batches_on_device = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with replaced(self._module, add_fused_lm_head=self._add_fused_head):
            super().__init__(*args, **kwargs)

    def _add_fused_head(
        self,
        model: nn.Module,
        temperature: float = 1.0,
        cast_lm_head_to_fp32: bool = False,
        outputs: tuple[str, ...] = (),
    ) -> None:
        """TRL calls this for the model, and then for a reference model. That gets the same outputs, so that
        equal weights give equal bits."""
        is_trained = model is find_model(self.model)
        cp = self._parallelize(self.model if is_trained else model)
        if is_trained:
            self.cp, self._outputs = cp, outputs
        cp._forward.fused_head = FusedHead(cp, temperature, self._outputs, self._shares_prompts)

    def _refused_settings(self) -> dict[str, object]:
        """TRL switches Liger's loss off by itself."""
        return {name: x for name, x in super()._refused_settings().items() if "liger" not in name}

    @contextmanager
    def _as_replicas(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(replaced(self, accelerator=Replicas(self.accelerator, self._groups)))
            if self.args.activation_checkpointing:
                stack.enter_context(self._keeping_checkpoint_settings())
            yield
        fsdp.reshard(getattr(self, "ref_model", None))

    def _keeping_checkpoint_settings(self) -> Any:
        """TRL switches checkpointing off and on again, and would then lose these two settings."""
        model, settings = self.cp._model, dict(self.args.activation_checkpointing_kwargs or {})
        own = {name: settings.pop(name) for name in ("offload", "every_n_layers") if name in settings}
        enable = functools.partial(
            type(model).activation_checkpointing_enable, model, settings or None, **own
        )
        return replaced(model, activation_checkpointing_enable=lambda given=None: enable())

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_replicas():
            return super().compute_loss(*args, **kwargs)

    def _with_predictions(
        self, model: nn.Module, inputs: Mapping[str, Any], labels: str, prediction_loss_only: bool
    ) -> tuple[Any, Any, Any]:
        """A `prediction_step`. TRL's own would run the model unsplit for its logits."""
        loss, _, _ = super().prediction_step(model, dict(inputs), True)
        if prediction_loss_only:
            return loss, None, None
        predictions = self._new_predictions(inputs.get(labels))
        given = {name: x for name, x in inputs.items() if not name.startswith("ref_")}
        return loss, self._predict(model, given, predictions), predictions.labels
