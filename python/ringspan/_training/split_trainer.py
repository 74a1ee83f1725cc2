"""Has transformers' Trainer treat each group of processes as one."""

import datetime
import functools
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ringspan._batches.packed import PackedBatch
from ringspan._loss.predictions import NO_TARGET
from ringspan._native import integer
from ringspan._training import fsdp
from ringspan._training.groups import Groups
from ringspan._training.predictions import Predictions, check_preprocess
from ringspan._training.replaced import replaced
from ringspan._training.settings import refuse, refused_settings
from ringspan._transformers import hooks
from ringspan._transformers.anatomy import text_config
from ringspan._transformers.parallelize import Parallelized, parallelize


class SplitTrainer(transformers.Trainer):  # type: ignore[misc]
    cp: Parallelized
    _wants_batches_on_device = False

    def __init__(
        self, *args: Any, cp_degree: int, cp_options: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._cp_degree, self._cp_options = integer("cp_degree", cp_degree), cp_options or {}
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        """The Trainer calls this first, so that all else in a subclass's `__init__` finds the groups."""
        super().create_accelerator_and_postprocess()
        fsdp.set_up(self)
        timeout = datetime.timedelta(seconds=self.args.ddp_timeout)
        self._groups = Groups(self.args.world_size, self._cp_degree, timeout)
        refuse(self, self._refused_settings())
        _release(self.model)
        # Accelerate would give each process its own batch, and count each one's results.
        self.accelerator.prepare_data_loader = self._prepare_for_replica
        self.accelerator.gather = self._groups.gather

    def _refused_settings(self) -> dict[str, object]:
        return refused_settings(self)

    def _parallelize(self, model: nn.Module) -> Parallelized:
        _release(model)
        groups = self._groups
        return parallelize(
            model, groups.group, "mean", data_parallel=groups.counterparts or False, **self._cp_options
        )

    # Batches

    def _prepare_for_replica(self, loader: Any, device_placement: object = None) -> Any:
        own, replicas = self.accelerator, self._groups.replicas
        if not getattr(loader, "_is_accelerate_prepared", False):
            self._make_alike_in_group(loader)
            loader = prepare_data_loader(
                loader,
                own.device,
                num_processes=replicas.degree,
                process_index=replicas.rank,
                split_batches=own.split_batches,
                put_on_device=self._wants_batches_on_device,
                rng_types=own.rng_types.copy(),
                dispatch_batches=False,
                even_batches=own.even_batches,
                use_seedable_sampler=own.use_seedable_sampler,
                data_seed=own.dataloader_config.data_seed,
                use_stateful_dataloader=own.use_stateful_dataloader,
            )
        if loader not in own._dataloaders:
            own._dataloaders.append(loader)
        return loader

    def _make_alike_in_group(self, loader: DataLoader[Any]) -> None:
        """Workers get their replica's seed, for collators that draw, and keep their order."""
        seeding, own, replicas = loader.worker_init_fn, self.accelerator, self._groups.replicas
        if isinstance(seeding, functools.partial) and "rank" in seeding.keywords:
            loader.worker_init_fn = functools.partial(seeding, rank=replicas.rank)
        loader.in_order = True
        if not own.even_batches and not loader.drop_last and transformers.trainer_utils.has_length(loader):
            batches = len(loader.dataset) % (loader.batch_size or 1) if own.split_batches else len(loader)  # type: ignore[arg-type]
            if batches % replicas.degree:
                raise NotImplementedError(
                    "with even_batches=False some replicas lack the last batch; set dataloader_drop_last"
                )

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args)) // self._cp_degree

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        return float(super().floating_point_ops(inputs)) / self._cp_degree

    # Predictions

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._preprocess = self.preprocess_logits_for_metrics
        if self._preprocess is not None:
            check_preprocess(self._preprocess, text_config(self.cp._model).vocab_size, self.args.device)
        with replaced(self, preprocess_logits_for_metrics=None, gather_function=self._gather_rows):
            return super().evaluation_loop(*args, **kwargs)

    def _gather_rows(self, tensors: Any) -> Any:
        return self.accelerator.gather_for_metrics(tensors)

    def _new_predictions(self, labels: Any) -> Predictions:
        preprocess = self.preprocess_logits_for_metrics or getattr(self, "_preprocess", None)
        return Predictions(
            preprocess, None if labels is None else torch.as_tensor(labels).to(self.args.device)
        )

    def _predict(self, model: nn.Module, inputs: Mapping[str, Any], predictions: Predictions) -> Any:
        """Runs the model for them, unless it has already done so for the loss."""

        def read() -> PackedBatch:  # only with labels does the head work in chunks
            return self.cp._read({"labels": _without_targets(inputs)} | dict(inputs))

        if predictions.batch is None:
            predictions.ask(batch := self.cp._shard_without_loss("predict", read, 1.0))
            with torch.no_grad(), self.compute_loss_context_manager():
                model(**batch)
        return predictions.whole()

    # Checkpoints

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Where checkpoints are sharded, transformers would save no final model."""
        if fsdp.saves_shards(self) and not _internal_call:
            self._save(output_dir, self.accelerator.get_state_dict(self.model))
        super().save_model(output_dir, _internal_call)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The checkpoint may be from other groups, or from fewer processes."""
        super()._load_rng_state(checkpoint)
        self._groups.share_generators(self.args.device)


def _without_targets(inputs: Mapping[str, Any]) -> Tensor:
    is_ids = inputs.get("input_ids") is not None
    tokens = torch.as_tensor(inputs["input_ids"]) if is_ids else inputs["inputs_embeds"][..., 0]
    return torch.full(tokens.shape, NO_TARGET, device="cpu")


def _release(wrapped: nn.Module) -> None:
    """Undoes an earlier trainer's split, over which Accelerate may have put a forward of its own."""
    model = hooks.find_model(wrapped)
    if isinstance(vars(model).get("_original_forward"), hooks.ModelForward):
        model.forward = vars(model).pop("_original_forward")
        vars(model).pop("_is_accelerate_prepared", None)
    hooks.uninstall(model)
