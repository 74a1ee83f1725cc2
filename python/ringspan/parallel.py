"""Context parallelism for an unedited transformers model."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import Dataset, DistributedSampler

from ringspan._agreement import Facts, agree_in_turn
from ringspan._fields import Fields
from ringspan._model.columns import with_columns
from ringspan._model.comparison import Comparison
from ringspan._model.cutter import Cutter
from ringspan._model.replicas import Replicas
from ringspan._model.sampler import GroupSampler
from ringspan._model.shard import Batch
from ringspan._model.stream import Stream, read_batch, read_rollouts
from ringspan._model.surroundings import NAME_REPLICAS, Placement, Surroundings
from ringspan._peers import Peers, peers_of
from ringspan.mask import Integers
from ringspan.terms import ByResponse

Group = dist.ProcessGroup | DeviceMesh | None
Result = TypeVar("Result")


def parallelize(
    model: nn.Module,
    group: Group,
    grad_reduce: str,
    *,
    data_parallel: Group | Literal[False] = None,
    backend: str = "auto",
    fields: Mapping[str, str] | None = None,
    **plan_options: Any,
) -> "Parallelized":
    """Splits a causal language model's sequences over `group`, in place. Call it as `model(**cp.shard(...))`.

    Args:
        group: a process group or a 1-D mesh. None is one process.
        grad_reduce: "sum" if you sum the gradients over the ranks, or "mean" if DDP or FSDP averages them.
        data_parallel: this rank and its counterparts in the other groups, whose batches then count as one.
            False says that there are none. By default they are the ranks over which DDP or FSDP reduces.
        backend: as for `attention`.
        fields: what fields of other names mean in a batch, as {"keep": "loss_mask", "ranks": "ignore"}.
        plan_options: `strategy`, `layout` and the others of `Plan`.
    """
    counterparts = None
    if data_parallel is not None:
        counterparts = Peers() if data_parallel is False else peers_of(data_parallel)
    around = Surroundings(peers_of(group), counterparts, grad_reduce)
    return Parallelized(model, around, backend, plan_options, Fields(fields))


class Parallelized:
    """What `parallelize` gives. Its methods are collective, but for `scale`, `sampler` and `remove`."""

    def __init__(
        self,
        model: nn.Module,
        around: Surroundings,
        backend: str,
        plan_options: dict[str, Any],
        fields: Fields,
    ) -> None:
        from ringspan._model import hooks  # the rest of the package needs no transformers

        self._hooks, self._around, self._model = hooks, around, hooks.find_model(model)
        self._fields = fields
        self._roots = [model]  # or a pipeline's stages
        self._comparison = Comparison(self._model, around)
        self._counts: set[int] = set()  # all that were taken over the replicas
        self._is_given_means = False
        Cutter(self._model.config, around.peers, backend, plan_options).plans(
            [0], None
        )  # refuses bad options
        around.inspect(self._roots, self._model)
        self._forward: Any = hooks.install(self._model, around)
        self._cutter = Cutter(self._model.config, around.peers, backend, plan_options)

    def shard(
        self, *, num_items_in_batch: float | Tensor | None = None, temperature: float = 1.0, **batch: Any
    ) -> Batch:
        """The model's arguments on this rank, on its device. All ranks of the group pass the same batch.

        Args:
            batch: `input_ids` or `inputs_embeds`; `labels` or `shift_labels`; padding by `attention_mask`;
                packed documents by `lengths`, `position_ids`, `cu_seq_lens_q` or `seq_idx`; and masks such
                as `completion_mask`. Metadata is passed over, and any other field is an error.
            num_items_in_batch: the targets of the whole optimizer step, as `count_targets` gives them. By
                default, those of this batch and of the other replicas'.
        """
        return self._shard(batch, num_items_in_batch, temperature, 0)

    def shard_rollouts(
        self,
        prompts: Sequence[Integers],
        responses: Sequence[Integers],
        loss_masks: ByResponse | None = None,
        *,
        temperature: float = 1.0,
        share_prompts: bool = True,
    ) -> Batch:
        """The same for responses with their prompts, as in `pack_rollouts`. The model then gives no loss, but
        `logprobs` and `entropy` for `policy_loss(batch.terms, ...)`."""

        def make(placement: Placement) -> tuple[Batch, Facts]:
            stream = read_rollouts(prompts, responses, loss_masks, share_prompts)
            return self._cutter.cut(stream, placement, temperature, 0)

        return self._for_loss(self._together("shard_rollouts", make, has_targets=True, counts=False))

    def count_targets(self, batches: Iterable[Mapping[str, Any]]) -> int:
        """`num_items_in_batch` for an optimizer step of these batches and of the other replicas'."""

        def count(placement: Placement) -> tuple[int, Facts]:
            if self._lacks_wrapper():
                raise ValueError(f"count_targets cannot count all replicas: {self._around.why_unknown()}")
            own = sum(self._read(batch).target_count for batch in batches)
            return own, {"the number of targets": own}

        return self._total(self._together("count_targets", count, has_targets=True, counts=True))

    def scale(self, loss: Tensor) -> Tensor:
        """Scales a loss of your own to match `grad_reduce`, as the model's is. It may be a rank's share, or
        one that all ranks of the group have computed from `sample_sums` or `unshard`."""
        if self._around.knows_replicas == "from wrapper" and not self._counts:
            raise ValueError(
                "DDP or FSDP has replicas, and a loss of your own may be a mean over one or over all; divide "
                f"it by cp.count_targets, or {NAME_REPLICAS} and divide it by a count of all replicas"
            )
        return loss * self._around.scale

    def reduce(self, loss: Tensor) -> Tensor:
        """The whole batch's loss on every rank, from the model's or a scaled share. It has no gradient."""
        return self._around.replicas.sum(loss.detach().clone()) / self._around.scale

    def sampler(self, dataset: Dataset[Any], **options: Any) -> DistributedSampler[Any]:
        """Gives the ranks of a group the same indices, and each replica its own. `options` are those of
        `DistributedSampler`."""
        if self._around.counterparts is None:
            return GroupSampler(dataset, self._replicas_for_sampler, **options)
        replicas = self._around.replicas
        return DistributedSampler(dataset, replicas.degree, replicas.index, **options)

    def remove(self) -> None:
        """Gives the model its own forward and attention back."""
        if self._forward.is_installed:
            self._hooks.remove(self._model, self._forward)

    def _read(self, batch: Mapping[str, Any]) -> Stream:
        return read_batch(with_columns(batch, self._fields), self._fields)

    def _shard(
        self, batch: dict[str, Any], step_targets: float | Tensor | None, temperature: float, length: int
    ) -> Batch:
        def make(placement: Placement) -> tuple[tuple[Batch, int, float | None], Facts]:
            stream = self._read(batch)
            given = None if step_targets is None else _as_count(step_targets, stream, self._around)
            made, facts = self._cutter.cut(stream, placement, temperature, length)
            return (made, stream.target_count, given), facts | {"num_items_in_batch": given}

        has_targets = bool(self._fields.by_meaning(batch).keys() & {"labels", "shift_labels", "loss_mask"})
        counts = has_targets and step_targets is None
        made, own, given = self._together("shard", make, has_targets, counts)
        if made.terms is not None:
            count = self._around.replicas.total(own) if given is None else self._of_all_replicas(given, own)
            if count == 0:
                warnings.warn("this step has no target, so its loss and gradients are 0", stacklevel=3)
            made.shard.weight = torch.tensor(
                self._around.scale / (count or 1), device=made["position_ids"].device
            )
        return self._for_loss(made)

    def _for_loss(self, batch: Batch) -> Batch:
        if self._lacks_wrapper():
            batch.shard.refusal = f"grad_reduce is 'mean', but at cp.shard {self._around.why_unknown()}"
        if batch.terms is not None and self._around.replicas.degree > 1:
            batch.terms._total_over_replicas = self._total
        return batch

    def _of_all_replicas(self, given: float, own: int) -> float:
        """Code that names no replicas to `parallelize` may count their mean, or count all and multiply the
        loss, or not. Only a mean can be told from the others: it is below the first batches' total."""
        replicas = self._around.replicas
        if self._around.knows_replicas != "from wrapper" or given in self._counts:
            return given
        if not self._is_given_means:
            way_out = f"take it from cp.count_targets, or {NAME_REPLICAS}, and do not multiply the loss"
            agree_in_turn(
                replicas.across, {f"num_items_in_batch, which is of all replicas ({way_out})": given}
            )
            if given >= replicas.total(own):
                raise ValueError(
                    f"DDP or FSDP has replicas, which num_items_in_batch may count or not; {way_out}"
                )
            self._is_given_means = True
        return given * replicas.degree

    def _total(self, count: int) -> int:
        total = self._around.replicas.total(count)
        self._counts.add(total)
        return total

    def _lacks_wrapper(self) -> bool:
        return self._around.knows_replicas == "unknown" and self._around.grad_reduce == "mean"

    def _replicas_for_sampler(self) -> Replicas:
        self._around.look_for_ddp(self._model)
        self._around.inspect(self._roots, self._model)
        if self._around.knows_replicas == "unknown":
            raise ValueError(f"cp.sampler cannot share out the rows: {self._around.why_unknown()}")
        return self._around.replicas

    def _together(
        self, call: str, make: Callable[[Placement], tuple[Result, Facts]], has_targets: bool, counts: bool
    ) -> Result:
        """All ranks that work on one batch compare it, a dimension of the mesh at a time, so that a fault
        reaches them all. It also reaches the replicas, if they are about to count their targets."""
        if not self._forward.is_installed:
            raise RuntimeError("this model is not split any more, or by another call of parallelize")
        around = self._around
        awaits_wrapper = self._lacks_wrapper() and any(x.requires_grad for x in self._model.parameters())
        if awaits_wrapper or not self._comparison.done:
            around.look_for_ddp(self._model)
        placement = around.inspect(self._roots, self._model)
        self._comparison.run_once(placement.tensor_peers, with_replicas=has_targets)
        outcome: Facts | Exception
        try:
            self._forward.refresh()
            result, facts = make(placement)
            outcome = {"the call": call, **facts}
        except Exception as error:
            outcome = error
        try:
            agree_in_turn((around.peers, placement.tensor_peers, around.stage_peers), outcome)
        except Exception as error:
            agree_in_turn(around.replicas.across if counts else (), error)
        return result


def _as_count(given: float | Tensor, stream: Stream, around: Surroundings) -> float:
    """With replicas that the caller has not named, it may be their mean, and below this one's."""
    count, least = float(given), stream.target_count if around.knows_replicas == "certain" else 0
    if stream.targets is None:
        raise ValueError("num_items_in_batch needs labels")
    if not least <= count < math.inf or count == 0 < stream.target_count:
        raise ValueError(
            f"num_items_in_batch is {count:.15g}, but this batch alone has {stream.target_count} targets"
        )
    return count
