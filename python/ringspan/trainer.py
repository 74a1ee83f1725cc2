"""transformers' Trainer with context parallelism."""

import functools
import itertools
from typing import Any, cast

import torch
import torch.nn.functional as F
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader

from ringspan._batches.collator import ColumnKeeper
from ringspan._batches.packed import PackedBatch
from ringspan._loss.predictions import NO_TARGET
from ringspan._training.predictions import Predictions
from ringspan._training.replaced import replaced
from ringspan._training.split_trainer import SplitTrainer
from ringspan._training.token_losses import TokenLosses
from ringspan._transformers.anatomy import text_config

_PACKING = ("lengths", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "max_length_q", "max_length_k")
_ROWS = "ringspan_rows"  # in an evaluation batch: how many of the dataset's rows it has


class Trainer(SplitTrainer):
    """Each `cp_degree` consecutive processes share their batches. It trains and logs as transformers' own
    would with one process in the place of each such group. `cp_options` are those of `parallelize`."""

    def __init__(self, *args: Any, cp_degree: int, **kwargs: Any) -> None:
        super().__init__(*args, cp_degree=cp_degree, **kwargs)
        self.cp = self._parallelize(self.model)
        self.model_accepts_loss_kwargs = True  # whatever the model says, `shard` takes num_items_in_batch
        self._evaluated: list[tuple[Tensor, int]] | None = None  # in `evaluate`: each batch's loss and rows
        self._predictions: Predictions | None = None  # of the batch that is being evaluated
        self._rows = 0  # of the dataset in that batch

    # Batches

    def _prepare_for_replica(self, loader: Any, device_placement: object = None) -> Any:
        if self._evaluated is not None and loader.batch_size is not None:
            return self._for_evaluation(loader)
        return super()._prepare_for_replica(loader)

    def _for_evaluation(self, loader: Any) -> Any:
        """Accelerate would pad the replicas' last batches with rows that then count twice."""
        replicas = self._groups.replicas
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
        shares = DataLoader(
            loader.dataset,
            rows * replicas.degree,
            sampler=None if is_stream else loader.sampler,
            collate_fn=functools.partial(_collate_share, loader.collate_fn, replicas.rank * rows, rows),
            **{name: getattr(loader, name) for name in kept},
        )
        return prepare_data_loader(shares, num_processes=1, process_index=0, dispatch_batches=False)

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

    # The loss

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.cp.reduce(super().training_step(*args, **kwargs))

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> float | None:
        return self.cp.count_targets(batch_samples) if batch_samples else None

    def compute_loss(
        self,
        model: Any,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: float | None = None,
    ) -> Any:
        batch, losses = self.cp.shard(**inputs, num_items_in_batch=num_items_in_batch), None
        if self._predictions is not None:
            self._predictions.ask(batch)
        if batch.shard.weight is not None and (self.label_smoother or self.compute_loss_func):
            count = torch.tensor(
                num_items_in_batch or self.cp.count_targets([inputs]), device=self.args.device
            )
            losses = TokenLosses(self.args.label_smoothing_factor, self.compute_loss_func, count)
            losses.ask(batch, text_config(self.cp._model).vocab_size)
        outputs = model(**batch)
        loss = (
            outputs["loss"] if losses is None else losses.of(outputs).sum() * cast(Tensor, batch.shard.weight)
        )
        return (loss, outputs) if return_outputs else loss

    # Evaluation

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, _evaluated=[]):
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, _evaluated=[]):
            return super().predict(*args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """As in transformers, a batch weighs as much as it has rows, but only those with a target count."""
        evaluated: list[tuple[Tensor, int]] = []
        with replaced(self, _evaluated=evaluated):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        if evaluated:
            losses, rows = zip(*evaluated, strict=True)
            weights = self._groups.reduce(torch.tensor(rows, device=losses[0].device))
            mean = (torch.stack(losses) * weights).sum() / weights.sum()
            output.metrics[f"{metric_key_prefix}_loss"] = mean.item()
        return output

    def prediction_step(
        self, model: Any, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: object = None
    ) -> tuple[Tensor | None, Any, Tensor | None]:
        batch, loss = dict(inputs), None
        self._rows = batch.pop(_ROWS, self.args.eval_batch_size)
        predictions = None if prediction_loss_only else self._new_predictions(batch.get("labels"))
        if count := self.cp.count_targets([batch]):
            with (
                torch.no_grad(),
                self.compute_loss_context_manager(),
                replaced(self, _predictions=predictions),
            ):
                loss = self.cp.reduce(self.compute_loss(model, batch, num_items_in_batch=count))
            if self._evaluated is not None:
                self._evaluated.append((loss, _rows_with_targets(self.cp._read(batch), self._rows)))
        if predictions is None:
            return loss, None, None
        return loss, self._predict(model, batch, predictions), predictions.labels

    def _gather_rows(self, tensors: Any) -> Any:
        """The replicas' last batches may have any number of rows."""

        def gather_one(x: Tensor) -> Tensor:
            own, replicas = x[: self._rows], self._groups.replicas
            counts = [count for (count,) in replicas.all_gather_ints([len(own)])]
            padded = F.pad(own, (0, 0) * (x.dim() - 1) + (0, max(counts) - len(own))).contiguous()
            return torch.cat(
                [rows[:count] for rows, count in zip(replicas.all_gather(padded), counts, strict=True)]
            )

        return recursively_apply(gather_one, tensors)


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
    without_targets = {} if own else {"replica_loss_mask": torch.zeros(1, dtype=torch.bool)}
    return dict(collate(own or rows[:1])) | without_targets | {_ROWS: len(own)}
