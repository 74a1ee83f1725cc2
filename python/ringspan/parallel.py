"""Context parallelism for an unedited transformers model."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import Dataset, DistributedSampler

from ringspan._agreement import Facts, agree, refuse
from ringspan._model import families
from ringspan._model.cutter import Cutter
from ringspan._model.shard import Batch
from ringspan._model.stream import Stream, read_batch, read_rollouts
from ringspan._model.surroundings import Placement, Surroundings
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
    data_parallel: Group = None,
    backend: str = "auto",
    **plan_options: Any,
) -> "Parallelized":
    """Splits a causal language model's sequences over `group`, in place. Call it as `model(**cp.shard(...))`.

    Args:
        group: a process group or a 1-D mesh. None is one process.
        grad_reduce: "sum" if you sum the gradients over the ranks, or "mean" if DDP or FSDP averages them.
        data_parallel: this rank and its counterparts in the other groups. With it, the loss is that of all
            their batches as one.
        backend: as for `attention`.
        plan_options: `strategy`, `layout` and the others of `Plan`.
    """
    replicas = None if data_parallel is None else peers_of(data_parallel)
    return Parallelized(model, Surroundings(peers_of(group), replicas, grad_reduce), backend, plan_options)


class Parallelized:
    """What `parallelize` gives. Its methods are collective, but for `scale`, `sampler` and `remove`."""

    def __init__(
        self, model: nn.Module, around: Surroundings, backend: str, plan_options: dict[str, Any]
    ) -> None:
        from ringspan._model import hooks  # the rest of the package needs no transformers

        self._hooks, self._around, self._model = hooks, around, hooks.find_model(model)
        self._roots, self._stage_peers = [model], Peers()  # a pipeline changes both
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
                and packed documents by `lengths`, `position_ids`, `cu_seq_lens_q` or `seq_idx`.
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

        return self._together("shard_rollouts", make, with_replicas=False)

    def count_targets(self, batches: Iterable[Mapping[str, Any]]) -> int:
        """`num_items_in_batch` for an optimizer step of these batches and of the other replicas'."""

        def count(placement: Placement) -> tuple[int, Facts]:
            own = sum(read_batch(dict(batch)).target_count for batch in batches)
            return own, {"the number of targets": own}

        return self._sum_over_replicas(self._together("count_targets", count, with_replicas=True))

    def scale(self, loss: Tensor) -> Tensor:
        """Scales a loss of your own to match `grad_reduce`, as the model's is. It may be a rank's share, or
        one that all ranks of the group have computed from `sample_sums` or `unshard`."""
        return loss * self._around.scale

    def reduce(self, loss: Tensor) -> Tensor:
        """The whole batch's loss on every rank, from the model's or a scaled share. It has no gradient."""
        total = loss.detach().clone()
        for peers in filter(None, (self._around.peers, self._around.replicas)):
            total = peers.sum(total)
        return total / self._around.scale

    def sampler(self, dataset: Dataset[Any], **options: Any) -> DistributedSampler[Any]:
        """Gives the ranks of a group the same indices, and each replica its own. `options` are those of
        `DistributedSampler`."""
        replicas = self._around.replicas or Peers()
        return DistributedSampler(dataset, replicas.degree, replicas.rank, **options)

    def remove(self) -> None:
        """Gives the model its own forward and attention back."""
        if self._forward.is_installed:
            self._hooks.remove(self._model, self._forward)

    def _shard(
        self, batch: dict[str, Any], step_targets: float | Tensor | None, temperature: float, length: int
    ) -> Batch:
        def make(placement: Placement) -> tuple[tuple[Batch, int, float | None], Facts]:
            stream = read_batch(batch)
            given = None if step_targets is None else _as_count(step_targets, stream, self._around.is_whole)
            made, facts = self._cutter.cut(stream, placement, temperature, length)
            return (made, stream.target_count, given), facts | {"num_items_in_batch": given}

        counts = step_targets is None and any(
            batch.get(name) is not None for name in ("labels", "shift_labels")
        )
        made, own, given = self._together("shard", make, with_replicas=counts)
        if made.terms is not None:
            count = self._sum_over_replicas(own) if given is None else given
            if count == 0:
                warnings.warn("this step has no target, so its loss and gradients are 0", stacklevel=3)
            made.shard.weight = torch.tensor(
                self._around.scale / (count or 1), device=made["position_ids"].device
            )
        return made

    def _together(
        self, call: str, make: Callable[[Placement], tuple[Result, Facts]], with_replicas: bool
    ) -> Result:
        """All ranks that work on one batch compare it, a dimension of the mesh at a time, so that a fault
        reaches them all. It also reaches the replicas, if they are about to count their targets."""
        if not self._forward.is_installed:
            raise RuntimeError("this model is not split any more, or by another call of parallelize")
        placement = self._around.inspect(self._roots, self._model)
        families.check_settings(self._model)
        self._hooks.hook_head(self._model)
        failure = None
        try:
            result, facts = make(placement)
        except Exception as error:
            failure = error
        for peers in (self._around.peers, placement.tensor_peers, self._stage_peers):
            try:
                agree(peers, {"the call": call, **facts}) if failure is None else refuse(peers, failure)
            except Exception as error:
                failure = error
        if failure is not None:
            refuse((with_replicas and self._around.replicas) or Peers(), failure)
        return result

    def _sum_over_replicas(self, count: int) -> int:
        everyone = agree(self._around.replicas or Peers(), {"the call": "counting targets"}, [count])
        return sum(theirs for (theirs,) in everyone)


def _as_count(given: float | Tensor, stream: Stream, is_whole: bool) -> float:
    """With replicas that `parallelize` does not know of, it may be their mean, and below this one's."""
    count = float(given)
    if stream.targets is None:
        raise ValueError("num_items_in_batch needs labels")
    if not (stream.target_count if is_whole else 0) <= count < math.inf or count == 0 < stream.target_count:
        raise ValueError(
            f"num_items_in_batch is {count:.15g}, but this batch alone has {stream.target_count} targets"
        )
    return count
