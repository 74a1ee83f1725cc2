"""Context parallelism for an unedited transformers model."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import Dataset, DistributedSampler

from ringspan._agreement import Facts, Hashed, agree, refuse
from ringspan._head.predictions import NO_TARGET, check_targets
from ringspan._model import families
from ringspan._model.shard import Batch, Shard
from ringspan._model.stream import Stream, digest, read_batch
from ringspan._model.surroundings import Surroundings
from ringspan._peers import Peers, peers_of
from ringspan.head import check_temperature
from ringspan.mask import Integers, Mask
from ringspan.plan import Plan, varying
from ringspan.rollouts import lay_out_rollouts
from ringspan.terms import ByResponse, Terms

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

        self._hooks, self._around, self._backend, self._plan_options = hooks, around, backend, plan_options
        self._model = hooks.find_model(model)
        self._roots = [model]
        self._plan([Mask(0)])  # refuses bad options
        around.inspect(self._roots)
        hooks.install(self._model, around)
        self._forward: Any = self._model.forward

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

        def make() -> tuple[Batch, Facts]:
            ids, lengths, parents, placed = lay_out_rollouts(prompts, responses, share_prompts)
            positions = Mask(lengths, parents=parents)._rows[0].positions
            stream = Stream(
                ids, (1, len(ids)), torch.arange(len(ids)), lengths, positions, int(positions.max())
            )
            stream.responses, stream.targets = (
                placed,
                torch.cat([ids[r.start : r.start + r.length] for r in placed]),
            )
            return self._cut(stream, parents, loss_masks, temperature, 0)

        return self._together("shard_rollouts", make)

    def count_targets(self, batches: Iterable[Mapping[str, Any]]) -> int:
        """`num_items_in_batch` for an optimizer step of these batches and of the other replicas'."""

        def count() -> tuple[int, Facts]:
            own = sum(read_batch(dict(batch)).target_count for batch in batches)
            return own, {"the number of targets": own}

        return self._sum_over_replicas(self._together("count_targets", count))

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
        if self._forward is not None:
            self._hooks.remove(self._model, self._forward)
        self._forward = None

    def _shard(
        self, batch: dict[str, Any], step_targets: float | Tensor | None, temperature: float, length: int
    ) -> Batch:
        def make() -> tuple[tuple[Batch, int, float | None], Facts]:
            stream = read_batch(batch)
            given = None if step_targets is None else _as_count(step_targets, stream, self._around.is_whole)
            kept = None if stream.targets is None else stream.targets != NO_TARGET
            made, facts = self._cut(stream, None, kept, temperature, length)
            return (made, stream.target_count, given), facts | {"num_items_in_batch": given}

        made, own, given = self._together("shard", make)
        if made.terms is not None:
            count = self._sum_over_replicas(own) if given is None else given
            made.shard.weight = torch.tensor(
                self._around.scale / (count or 1), device=made["position_ids"].device
            )
        return made

    def _together(self, call: str, make: Callable[[], tuple[Result, Facts]]) -> Result:
        try:
            result, facts = make()
        except Exception as error:
            refuse(self._around.peers, error)
        agree(self._around.peers, {"the call": call, **facts})
        return result

    def _sum_over_replicas(self, count: int) -> int:
        everyone = agree(self._around.replicas or Peers(), {"the call": "counting targets"}, [count])
        return sum(theirs for (theirs,) in everyone)

    def _plan(self, masks: list[Mask]) -> Plan:
        return Plan(masks, self._around.peers, **self._plan_options)  # type: ignore[arg-type]

    def _cut(
        self,
        stream: Stream,
        parents: list[int] | None,
        kept: ByResponse | None,
        temperature: float,
        length: int,
    ) -> tuple[Batch, Facts]:
        """`length` is the shard's with its filler, or 0 for the least that will do."""
        if self._forward is None:
            raise RuntimeError("this model is not split any more")
        config, tensor_peers = self._model.config, self._around.inspect(self._roots)
        families.check_settings(self._model)
        check_temperature(temperature)
        self._hooks.hook_head(self._model)
        ids = None if stream.tokens.is_floating_point() else stream.tokens
        if ids is not None and len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < config.vocab_size:
            raise ValueError(
                f"input_ids run from {ids.min()} to {ids.max()}, outside the model's {config.vocab_size}"
            )

        windows = families.layer_windows(config)
        masks = {
            w: Mask(stream.lengths, sliding_window=w, parents=parents)
            for w in dict.fromkeys([*windows, None])
        }
        plan = self._plan([masks[window] for window in windows])
        plans = {w: plan[windows.index(w)] if w in windows else plan._with_mask(masks[w]) for w in masks}
        own, unit = len(plan.indices), tensor_peers.degree
        least = max(own + families.rope_reads_the_length(config), 2)  # torch.compile sets a length of 1 apart
        if 0 < length < least:
            raise ValueError(
                f"a micro-batch of {len(stream.places)} tokens is longer than the pipeline's max_tokens"
            )
        filled = -(-(length or least) // unit) * unit
        shard = Shard(plans, self._backend, has_filler=filled > own or unit > 1)

        device, terms = next(self._model.parameters()).device, None
        if stream.responses is not None and stream.targets is not None:
            check_targets(stream.targets, config.vocab_size)
            terms = Terms(plan, stream.responses, kept)
            shard.rows, shard.targets = (
                varying(x.to(device), 0) for x in (terms.rows.clone(), terms.shard(stream.targets))
            )
            shard.temperature = temperature
        elif temperature != 1:
            raise ValueError("a temperature needs labels; without them the model gives its own logits")
        facts: Facts = {
            "the batch's shape (each rank of a group needs the same batch; see cp.sampler)": stream.shape,
            "the batch's tokens (each rank of a group needs the same; see cp.sampler)": Hashed(
                digest(ids, stream.places)
            ),
            "the batch's documents": Hashed.of((stream.lengths, parents, digest(stream.positions))),
            "the batch's labels": Hashed.of(
                (digest(stream.targets), None if terms is None else terms._facts)
            ),
            "the temperature": float(temperature),
        }
        agree(tensor_peers, facts)
        return Batch(stream, plan, shard, filled, device, terms), facts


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
