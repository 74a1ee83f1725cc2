"""transformers' Trainer with context parallelism."""

from typing import Any

import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from ringspan._library import integer
from ringspan._model.stream import FIELDS
from ringspan._peers import peers_of
from ringspan.parallel import parallelize


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Each `cp_degree` consecutive processes share their batches. It trains and logs as transformers' own
    would with one process in the place of each such group. `cp_options` are those of `parallelize`."""

    def __init__(
        self, *args: Any, cp_degree: int, cp_options: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._cp_degree = integer("cp_degree", cp_degree)
        super().__init__(*args, **kwargs)
        self._check_settings()
        group = replicas = None
        if self.args.world_size > 1:
            shape = self.args.world_size // cp_degree, cp_degree
            mesh = init_device_mesh(self.args.device.type, shape, mesh_dim_names=("dp", "cp"))
            group, replicas = mesh["cp"], mesh["dp"]
        self.cp = parallelize(self.model, group, "mean", data_parallel=replicas, **cp_options or {})
        self._group, self._replicas = peers_of(group), peers_of(replicas)
        # Accelerate would give each process its own batch, and count each one's results.
        self.accelerator.prepare_data_loader = self._prepare_for_replica
        self.accelerator.gather = self._gather_over_replicas

    def _check_settings(self) -> None:
        args = self.args
        if self._cp_degree < 1 or args.world_size % self._cp_degree:
            raise ValueError(
                f"cp_degree is {self._cp_degree}, but must divide the {args.world_size} processes"
            )
        refused = {
            "compute_metrics, which needs logits": self.compute_metrics,
            "compute_loss_func, which needs logits": self.compute_loss_func,
            "label_smoothing_factor": self.label_smoother,
            "model_init": self.model_init,
            "DeepSpeed": self.is_deepspeed_enabled,
            "the Trainer's own FSDP": self.is_fsdp_enabled,
            "parallelism_config": getattr(self.accelerator, "parallelism_config", None),
            "several GPUs in one process": args.n_gpu > 1,
            "dispatch_batches": self.accelerator.dispatch_batches,
            "batch_rebalance": getattr(args, "train_sampling_strategy", None) == "batch_rebalance",
            "average_tokens_across_devices=False": args.world_size > 1
            and not args.average_tokens_across_devices,
            "auto_find_batch_size": args.auto_find_batch_size,
        }
        for name, setting in refused.items():
            if setting:
                raise NotImplementedError(f"ringspan's Trainer cannot be used with {name}")

    def _prepare_for_replica(self, loader: Any, device_placement: object = None) -> Any:
        """Batches stay on the CPU, where `shard` reads them."""
        own = self.accelerator
        if not getattr(loader, "_is_accelerate_prepared", False):
            loader = prepare_data_loader(
                loader,
                own.device,
                num_processes=self._replicas.degree,
                process_index=self._replicas.rank,
                split_batches=own.split_batches,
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

    def _gather_over_replicas(self, tensor: Tensor) -> Tensor:
        return self._replicas.gather(tensor.reshape(-1, *tensor.shape[1:]).contiguous()).flatten(0, 1)

    def _set_signature_columns_if_needed(self) -> None:
        """Or else a dataset's packed documents would be dropped as unused columns."""
        super()._set_signature_columns_if_needed()
        self._signature_columns += [name for name in FIELDS if name not in self._signature_columns]

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.cp.reduce(super().training_step(*args, **kwargs))

    def get_cp_size(self) -> int:
        return self._cp_degree

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        return float(super().floating_point_ops(inputs)) / self._cp_degree

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> int | None:
        return self.cp.count_targets(batch_samples) if batch_samples else None

    def compute_loss(
        self,
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: int | None = None,
    ) -> Any:
        outputs = model(**self.cp.shard(**inputs, num_items_in_batch=num_items_in_batch))
        return (outputs["loss"], outputs) if return_outputs else outputs["loss"]

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None, None]:
        with torch.no_grad(), self.compute_loss_context_manager():
            share = self.compute_loss(model, inputs)
        return self._group.sum(share) / self._cp_degree, None, None  # a replica's, as the Trainer expects

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("predict needs whole logits, which no rank has; use evaluate")
