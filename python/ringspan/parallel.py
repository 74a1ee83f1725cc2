"""Context parallelism for an unedited transformers model."""

import functools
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
from ringspan._model.columns import unless_refused
from ringspan._model.comparison import Comparison, Moment
from ringspan._model.counts import Counter, MeanCount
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
        self._counter = Counter(around)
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
                default, what it would give for this batch.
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

        batch = self._together("shard_rollouts", make, has_targets=True, counts=False)
        return self._for_loss(batch, self._counter.joins())

    def count_targets(self, batches: Iterable[Mapping[str, Any]]) -> float:
        """`num_items_in_batch` for an optimizer step of these batches and of the other replicas': their total
        with `data_parallel`. Without it, their mean, or under `torch.no_grad()` this replica's own."""

        def count(placement: Placement) -> tuple[int, Facts]:
            if self._lacks_wrapper() and torch.is_grad_enabled():
                raise ValueError(f"count_targets cannot count all replicas: {self._around.why_unknown()}")
            own = sum(self._read(batch).target_count for batch in batches)
            return own, {"the number of targets": own}

        own = self._together("count_targets", count, has_targets=True, counts=True)
        return self._counter.count(own) if self._counter.joins() else own

    def scale(self, loss: Tensor) -> Tensor:
        """Scales a loss of your own to match `grad_reduce`, as the model's is. It may be a rank's share, or
        one that all ranks of the group have computed from `sample_sums` or `unshard`."""
        return loss * self._around.scale

    def reduce(self, loss: Tensor) -> Tensor:
        """The whole batch's loss on every rank, from the model's or a scaled share. It has no gradient.
        Without `data_parallel`, that of a batch from under `torch.no_grad()` is this replica's own."""
        around, counter, share = self._around, self._counter, loss.detach().clone()
        if not counter.takes_means:
            return around.replicas.sum(share) / around.scale
        if loss.requires_grad or counter.last_was_joint:
            return around.replicas.sum(share) / (around.scale * around.replicas.degree)
        return around.peers.sum(share) / around.scale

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
        return read_batch(unless_refused(batch), self._fields)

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
        counter = self._counter
        is_joint = counter.joins() or isinstance(given, MeanCount)
        if made.terms is not None:
            count = own if given is None else given
            if not is_joint:
                made.shard.refusal = (
                    "this batch is from a cp.shard under torch.no_grad(), which does not count the replicas "
                    f"of DDP or FSDP; shard it with gradients enabled, or {NAME_REPLICAS}"
                )
            elif given is None:
                count = made.terms._replica_counts["token"] = counter.count(own)
            else:
                counter.check_given("num_items_in_batch", given, own)
            if count == 0:
                warnings.warn("this step has no target, so its loss and gradients are 0", stacklevel=3)
            made.shard.weight = torch.tensor(
                self._around.scale / (count or 1), device=made["position_ids"].device
            )
        return self._for_loss(made, is_joint)

    def _for_loss(self, batch: Batch, is_joint: bool) -> Batch:
        shard, terms = batch.shard, batch.terms
        if self._lacks_wrapper():
            shard.refusal = f"grad_reduce is 'mean', but at cp.shard {self._around.why_unknown()}"
        if self._counter.takes_means and self._around.grad_reduce == "sum":
            shard.refusal = f"grad_reduce is 'sum', and DDP or FSDP has replicas; {NAME_REPLICAS}"
        shard.before_training = functools.partial(
            self._comparison.run_once, Moment.FORWARD_WITH_GRADIENTS, with_replicas=terms is not None
        )
        if terms is not None:
            self._counter.last_was_joint = is_joint
            terms._counter = self._counter if self._around.replicas.degree > 1 else None
        return batch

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
        counts = counts and self._counter.joins()
        self._comparison.at_batch(placement.tensor_peers, counts or (has_targets and torch.is_grad_enabled()))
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
    return given if isinstance(given, MeanCount) else count
