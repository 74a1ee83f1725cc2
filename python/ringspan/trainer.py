"""transformers' Trainer with context parallelism."""

import functools
import itertools
from typing import Any

import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from ringspan._batches.collator import ColumnKeeper
from ringspan._batches.packed import PackedBatch
from ringspan._distributed.group import communicator_of
from ringspan._loss.predictions import NO_TARGET
from ringspan._native import integer
from ringspan._transformers.parallelize import parallelize

_PACKING = ("lengths", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "max_length_q", "max_length_k")
_ROWS = "ringspan_rows"  # in an evaluation batch: how many of the dataset's rows it has


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Each `cp_degree` consecutive processes share their batches. It trains and logs as transformers' own
    would with one process in the place of each such group. `cp_options` are those of `parallelize`."""

    def __init__(
        self, *args: Any, cp_degree: int, cp_options: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._cp_degree = integer("cp_degree", cp_degree)
        super().__init__(*args, **kwargs)
        self._check_settings()
        self.model_accepts_loss_kwargs = True  # whatever the model says, `shard` takes num_items_in_batch
        self._evaluated: list[tuple[Tensor, int]] | None = None  # in `evaluate`: each batch's loss and rows
        group = replicas = None
        if self.args.world_size > 1:
            shape = self.args.world_size // cp_degree, cp_degree
            mesh = init_device_mesh(self.args.device.type, shape, mesh_dim_names=("dp", "cp"))
            group, replicas = mesh["cp"], mesh["dp"]
        self.cp = parallelize(
            self.model,
            group,
            "mean",
            data_parallel=False if replicas is None else replicas,
            **cp_options or {},
        )
        self._replicas = communicator_of(replicas)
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
            "use_liger_kernel's loss (set fused_linear_cross_entropy=False in liger_kernel_config)": (
                args.use_liger_kernel
                and (args.liger_kernel_config or {}).get("fused_linear_cross_entropy", True)
            ),
            "debug='underflow_overflow', which hooks the model's head": "underflow_overflow" in args.debug,
            f"optim={args.optim.value!r}, which updates weights before the ranks sum their gradients": (
                args.world_size > 1 and args.optim in ("lomo", "adalomo")
            ),
        }
        for name, setting in refused.items():
            if setting:
                raise NotImplementedError(f"ringspan's Trainer cannot be used with {name}")

    def _prepare_for_replica(self, loader: Any, device_placement: object = None) -> Any:
        """Batches stay on the CPU, where `shard` reads them."""
        own = self.accelerator
        if not getattr(loader, "_is_accelerate_prepared", False):
            if self._evaluated is not None and loader.batch_size is not None:
                return self._for_evaluation(loader)
            self._make_alike_in_group(loader)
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

    def _make_alike_in_group(self, loader: DataLoader[Any]) -> None:
        """Workers get their replica's seed, for collators that draw, and keep their order."""
        seeding, own = loader.worker_init_fn, self.accelerator
        if isinstance(seeding, functools.partial) and "rank" in seeding.keywords:
            loader.worker_init_fn = functools.partial(seeding, rank=self._replicas.rank)
        loader.in_order = True
        if not own.even_batches and not loader.drop_last and transformers.trainer_utils.has_length(loader):
            batches = len(loader.dataset) % (loader.batch_size or 1) if own.split_batches else len(loader)  # type: ignore[arg-type]
            if batches % self._replicas.degree:
                raise NotImplementedError(
                    "with even_batches=False some replicas lack the last batch; set dataloader_drop_last"
                )

    def _for_evaluation(self, loader: Any) -> DataLoader[Any]:
        """Accelerate would pad the replicas' last batches with rows that then count twice."""
        replicas = self._replicas
        rows = (
            -(-loader.batch_size // replicas.degree) if self.accelerator.split_batches else loader.batch_size
        )
        is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        kept = (
            "num_workers",
            "pin_memory",
            "drop_last",
            "multiprocessing_context",
            "prefetch_factor",
            "persistent_workers",
        )
        return DataLoader(
            loader.dataset,
            rows * replicas.degree,
            sampler=None if is_stream else loader.sampler,
            collate_fn=functools.partial(_collate_share, loader.collate_fn, replicas.rank * rows, rows),
            **{name: getattr(loader, name) for name in kept},
        )

    def _gather_over_replicas(self, tensor: Tensor) -> Tensor:
        return self._replicas.all_gather(tensor.reshape(-1, *tensor.shape[1:]).contiguous()).flatten(0, 1)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Columns that the model's forward does not name would be dropped, masks among them."""
        collate = self.data_collator
        self._set_signature_columns_if_needed()
        names = {*self._signature_columns, *_PACKING} if self.args.remove_unused_columns else None
        self.data_collator: Any = ColumnKeeper(collate, names, self.cp._fields)
        try:
            return super()._get_dataloader(*args, **kwargs)
        finally:
            self.data_collator = collate

    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        return dataset

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        return data_collator

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """`shard` would have to wait for the GPU to read a batch back from it."""
        return inputs

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.cp.reduce(super().training_step(*args, **kwargs))

    def get_cp_size(self) -> int:
        return self._cp_degree

    def floating_point_ops(self, inputs: dict[str, Any]) -> float:
        return float(super().floating_point_ops(inputs)) / self._cp_degree

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> float | None:
        return self.cp.count_targets(batch_samples) if batch_samples else None

    def compute_loss(
        self,
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: float | None = None,
    ) -> Any:
        outputs = model(**self.cp.shard(**inputs, num_items_in_batch=num_items_in_batch))
        return (outputs["loss"], outputs) if return_outputs else outputs["loss"]

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._evaluated = []
        try:
            return super().evaluate(*args, **kwargs)
        finally:
            self._evaluated = None

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """As in transformers, a batch weighs as much as it has rows, but only those with a target count."""
        outer, self._evaluated = self._evaluated, []
        output = super().evaluation_loop(dataloader, description, True, ignore_keys, metric_key_prefix)
        evaluated, self._evaluated = self._evaluated, outer
        if evaluated:
            losses, rows = zip(*evaluated, strict=True)
            weights = self._replicas.all_reduce(torch.tensor(rows, device=losses[0].device))
            mean = (torch.stack(losses) * weights).sum() / weights.sum()
            output.metrics[f"{metric_key_prefix}_loss"] = mean.item()
        return output

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> tuple[Tensor | None, None, None]:
        batch = dict(inputs)
        rows = batch.pop(_ROWS, self.args.eval_batch_size)
        count = self.cp.count_targets([batch])
        if count == 0:
            return None, None, None
        with torch.no_grad(), self.compute_loss_context_manager():
            loss = self.cp.reduce(self.compute_loss(model, batch, num_items_in_batch=count))
        if self._evaluated is None:
            return loss, None, None
        self._evaluated.append((loss, _rows_with_targets(self.cp._read(batch), rows)))
        return None, None, None

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("predict needs whole logits, which no rank has; use evaluate")


def _rows_with_targets(packed: PackedBatch, rows: int) -> int:
    """Counts how many of the dataset's `rows` in this batch have a target. If the collator has flattened the
    rows into one, each of them is a document."""
    if packed.responses is None or packed.targets is None:
        return 0
    by_document = torch.split(packed.targets != NO_TARGET, [response.length for response in packed.responses])
    starts = itertools.accumulate(packed.lengths, initial=0)
    trained = [start for start, targets in zip(starts, by_document, strict=False) if targets.any()]
    if packed.shape[0] < rows:
        return min(len(trained), rows)
    return min(len(set((packed.places[trained] // packed.shape[1]).tolist())), rows)


def _collate_share(collate: Any, first: int, count: int, rows: list[Any]) -> dict[str, Any]:
    """A replica for which no row is left gets another's, without its targets."""
    own = rows[first : first + count]
    batch = dict(collate(own or rows[:1]))
    if not own:
        names = [name for name in ("labels", "shift_labels") if batch.get(name) is not None]
        for name in names or ["labels"]:  # without labels, a mask makes targets of the ids
            batch[name] = torch.full_like(torch.as_tensor(batch[name if names else "input_ids"]), NO_TARGET)
    return batch | {_ROWS: len(own)}
