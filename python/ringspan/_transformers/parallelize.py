"""Context parallelism for an unedited transformers model."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import Dataset, DistributedSampler

from ringspan._batches.collator import unless_refused
from ringspan._batches.packed import PackedBatch, read_batch, read_rollouts
from ringspan._distributed.communicator import Communicator
from ringspan._distributed.consistency import check_across_mesh
from ringspan._distributed.group import communicator_of
from ringspan._distributed.reports import CheckItems
from ringspan._fields import Fields
from ringspan._handles import handle_of
from ringspan._loss.terms import ByResponse
from ringspan._native import integer
from ringspan._parallelism.batch_sampler import BalancedBatchSampler, document_work
from ringspan._parallelism.counts import MeanCount, TargetCounter
from ringspan._parallelism.replicas import NAME_REPLICAS, GroupSampler, Replicas
from ringspan._parallelism.state import ParallelState, Placement
from ringspan._planning.layer import source_of
from ringspan._planning.mask import Integers
from ringspan._transformers import refusals
from ringspan._transformers.anatomy import text_config
from ringspan._transformers.families import family_of, layers_of
from ringspan._transformers.findings import Findings, mixers_in
from ringspan._transformers.model_check import ModelCheck, Moment
from ringspan._transformers.model_outline import ModelOutline
from ringspan._transformers.prefetch import Given, Prefetcher
from ringspan._transformers.shard import Shard
from ringspan._transformers.sharder import Batch, Documents, Sharder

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
    mlp_chunk: int | None = None,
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
        mlp_chunk: computes each MLP on so many tokens at a time, and again in backward, to save memory.
        plan_options: `strategy`, `layout` and the others of `Plan`.
    """
    dp_comm = None
    if data_parallel is not None:
        dp_comm = Communicator() if data_parallel is False else communicator_of(data_parallel)
    state = ParallelState(communicator_of(group), dp_comm, grad_reduce)
    return Parallelized(model, state, backend, plan_options, fields, mlp_chunk)


class Parallelized:
    """What `parallelize` gives. Its methods are collective, except `prefetch`, `scale`, the samplers and
    `remove`."""

    def __init__(
        self,
        model: nn.Module,
        state: ParallelState,
        backend: str,
        plan_options: dict[str, Any],
        fields: Mapping[str, str] | None,
        mlp_chunk: int | None,
    ) -> None:
        from ringspan._transformers import hooks, trial  # the rest of the package needs no transformers

        self._hooks, self._trial, self._state, self._model = hooks, trial, state, hooks.find_model(model)
        vision = family_of(self._model.config).vision
        self._fields = Fields(fields, vision.FIELDS if vision else ())
        self._roots = [model]  # or a pipeline's stages
        self._model_check = ModelCheck(self._model, state)
        self._counter, self._outline = TargetCounter(state), ModelOutline(self._model)
        self._sharder = Sharder(self._model, state.cp_comm, backend, plan_options)
        # An empty plan raises for bad options now, before the model is changed.
        self._sharder.plans(Documents(layers_of(text_config(self._model))), with_backward=False)
        if mlp_chunk is not None and integer("mlp_chunk", mlp_chunk) < 1:
            raise ValueError(f"mlp_chunk is {mlp_chunk}, but must be None or at least 1")
        hooks.uninstall(self._model)
        refusals.check_model(self._model)
        state.inspect(self._roots, self._model)
        self._is_tried = False
        self._forward: Any = hooks.install(
            self._model, state, self._findings(is_last_chance=False), mlp_chunk
        )

    def _findings(self, is_last_chance: bool) -> Findings:
        """The trial runs on the CPU. A model whose code needs a GPU, as Liger's does, is tried on the one
        that it has at the first batch. A config that has been edited since may make no model at all."""
        for device in dict.fromkeys([torch.device("cpu"), self._state.device][: 1 + is_last_chance]):
            try:
                findings, self._is_tried = self._trial.findings_for(self._model, device), True
                return findings
            except self._trial.CannotTry as error:
                failure = error
        if self._is_tried:
            return cast(Findings, self._forward.findings)
        if is_last_chance or not torch.cuda.is_available():
            raise failure
        return Findings(mixers=frozenset(mixers_in(self._model)))

    def shard(
        self, *, num_items_in_batch: float | Tensor | None = None, temperature: float = 1.0, **batch: Any
    ) -> Batch:
        """The model's arguments on this rank, on its device. All ranks of the group pass the same batch.

        Args:
            batch: `input_ids` or `inputs_embeds`; `labels` or `shift_labels`; padding by `attention_mask`;
                packed documents by `lengths`, `position_ids`, `cu_seq_lens_q` or `seq_idx`; and masks such
                as `completion_mask`. A vision-language model also takes its processor's images and
                videos. Metadata is passed over, and any other field is an error.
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
        read = functools.partial(read_rollouts, prompts, responses, loss_masks, share_prompts)
        return self._shard_without_loss("shard_rollouts", read, temperature)

    def prefetch(self, loader: Iterable[Given]) -> Prefetcher[Given]:
        """Gives the loader's batches, and meanwhile plans the next one on another thread for `shard`."""
        return Prefetcher(loader, lambda batch, trains: self._sharder.plan_ahead(self._read(batch), trains))

    def count_targets(self, batches: Iterable[Mapping[str, Any]]) -> float:
        """Returns `num_items_in_batch` for an optimizer step of these batches and those of the other
        replicas.

        With `data_parallel`, it is the total of the replicas' targets. Without, it is their mean, or under
        `torch.no_grad()` this replica's own count.
        """

        def count(placement: Placement) -> tuple[int, CheckItems]:
            if self._lacks_wrapper() and torch.is_grad_enabled():
                raise ValueError(f"count_targets cannot count all replicas: {self._state.why_unknown()}")
            own = sum(self._read(batch).target_count for batch in batches)
            return own, {"the number of targets": own}

        own = self._on_all_ranks("count_targets", count, has_targets=True, counts=True)
        return self._counter.count(own) if self._counter.counts_jointly() else own

    def scale(self, loss: Tensor) -> Tensor:
        """Scales a loss of your own to match `grad_reduce`, as the model's is. It may be a rank's share, or
        one that all ranks of the group have computed from `sample_sums` or `unshard`."""
        return loss * self._state.scale

    def reduce(self, loss: Tensor) -> Tensor:
        """Turns the model's loss, or a share from `scale`, into the whole batch's loss on every rank. The
        result has no gradient. Without `data_parallel`, a batch that was sharded under `torch.no_grad()`
        gives the loss of this replica alone."""
        state, counter, share = self._state, self._counter, loss.detach().clone()
        if not counter.counts_are_means:
            return state.replicas.all_reduce(share) / state.scale
        if loss.requires_grad or counter.last_was_joint:
            return state.replicas.all_reduce(share) / (state.scale * state.replicas.degree)
        return state.cp_comm.all_reduce(share) / state.scale

    def sampler(self, dataset: Dataset[Any], **options: Any) -> DistributedSampler[Any]:
        """Gives the ranks of a group the same indices, and each replica its own. `options` are those of
        `DistributedSampler`."""
        if self._state.dp_comm is None:
            return GroupSampler(dataset, self._replicas_for_sampler, **options)
        replicas = self._state.replicas
        return DistributedSampler(dataset, replicas.degree, replicas.index, **options)

    def batch_sampler(
        self,
        lengths: Sequence[int],
        batch_size: int,
        accumulation_steps: int = 1,
        *,
        max_tokens: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> BalancedBatchSampler:
        """A DataLoader's `batch_sampler`. A step has the documents that `sampler` would give it, dealt out so
        that all replicas' micro-batches have about equal work.

        Args:
            lengths: the tokens of each of the dataset's rows.
            batch_size: the mean number of rows in a micro-batch.
            accumulation_steps: a replica's micro-batches in an optimizer step.
            max_tokens: the most tokens in a micro-batch.
        """
        config, state = text_config(self._model), self._state
        attention, recurrent = layers_of(config)
        windows = [window or chunk // 2 or None for window, chunk in attention] + [1] * recurrent
        work = functools.partial(document_work, config.hidden_size, windows)
        find = self._replicas_for_sampler if state.dp_comm is None else lambda: state.replicas
        return BalancedBatchSampler(
            lengths, work, find, batch_size, accumulation_steps, max_tokens, shuffle, seed
        )

    def remove(self) -> None:
        """Gives the model its own forward and attention back."""
        if self._forward.is_installed:
            self._hooks.remove(self._model, self._forward)

    def _read(self, batch: Mapping[str, Any]) -> PackedBatch:
        return read_batch(unless_refused(batch), self._fields)

    def _shard(
        self, batch: dict[str, Any], step_targets: float | Tensor | None, temperature: float, length: int
    ) -> Batch:
        def make(placement: Placement) -> tuple[tuple[Batch, int, float | None], CheckItems]:
            packed = self._read(batch)
            given = None if step_targets is None else _as_count(step_targets, packed, self._state)
            made, check_items = self._sharder.shard(packed, placement, temperature, length)
            return (made, packed.target_count, given), check_items | {"num_items_in_batch": given}

        has_targets = bool(self._fields.by_meaning(batch).keys() & {"labels", "shift_labels", "loss_mask"})
        counts = has_targets and step_targets is None
        made, own, given = self._on_all_ranks("shard", make, has_targets, counts)
        counter = self._counter
        is_joint = counter.counts_jointly() or isinstance(given, MeanCount)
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
            made.shard.weight = torch.full((), self._state.scale / (count or 1), device=self._state.device)
        return self._for_loss(made, is_joint, made.terms is not None and is_joint and given is None)

    def _shard_without_loss(self, call: str, read: Callable[[], PackedBatch], temperature: float) -> Batch:
        def make(placement: Placement) -> tuple[Batch, CheckItems]:
            return self._sharder.shard(read(), placement, temperature, 0)

        batch = self._on_all_ranks(call, make, has_targets=True, counts=False)
        return self._for_loss(batch, self._counter.counts_jointly())

    def _for_loss(self, batch: Batch, is_joint: bool, is_one_batch: bool = False) -> Batch:
        """`is_one_batch` says that the replicas' batches count as one, and not as parts of a larger step."""
        shard, terms, state = batch.shard, batch.terms, self._state
        self._note_agreement(shard)
        if hasattr(text_config(self._model), "output_router_logits"):
            shard.routed_with = handle_of(state.replicas if is_one_batch else state.cp_comm)
            replicas = state.replicas.degree if is_one_batch and self._counter.counts_are_means else 1
            shard.balance_weight = torch.full((), float(state.scale * replicas), device=state.device)
        # FSDP gathers the vision encoder's weights on all replicas, or on none.
        if shard.blank_images and state.has_fsdp and state.replicas.total(shard.images is not None):
            shard.images = shard.images or shard.blank_images()
        if self._lacks_wrapper():
            shard.refusal = f"grad_reduce is 'mean', but at cp.shard {self._state.why_unknown()}"
        if self._counter.counts_are_means and self._state.grad_reduce == "sum":
            shard.refusal = f"grad_reduce is 'sum', and DDP or FSDP has replicas; {NAME_REPLICAS}"
        shard.before_training = functools.partial(
            self._model_check.run_once, Moment.FORWARD_WITH_GRADIENTS, with_replicas=terms is not None
        )
        if terms is not None:
            self._counter.last_was_joint = is_joint
            terms._counter = self._counter if self._state.replicas.degree > 1 else None
        return batch

    def _note_agreement(self, shard: Shard) -> None:
        """Collective. The ranks have just compared this shard's plans, so attention need not."""
        comm = self._state.cp_comm
        comm.open(self._state.device)
        if (log := comm.log) is not None:
            for handle in shard.handles.values():
                log.agree_on_plan(source_of(handle))

    def _lacks_wrapper(self) -> bool:
        return self._state.knows_replicas == "unknown" and self._state.grad_reduce == "mean"

    def _replicas_for_sampler(self) -> Replicas:
        self._state.look_for_ddp(self._model)
        self._state.inspect(self._roots, self._model)
        if self._state.knows_replicas == "unknown":
            raise ValueError(f"cp.sampler cannot share out the rows: {self._state.why_unknown()}")
        return self._state.replicas

    def _on_all_ranks(
        self,
        call: str,
        make: Callable[[Placement], tuple[Result, CheckItems]],
        has_targets: bool,
        counts: bool,
    ) -> Result:
        """Collective: runs `make`, and checks that all ranks that work on this batch got the same.

        The check goes over one dimension of the mesh at a time, so that an error reaches all of these ranks.
        It also reaches the other replicas, if they are about to count their targets.
        """
        if not self._forward.is_installed:
            raise RuntimeError("this model is not split any more, or by another call of parallelize")
        state = self._state
        awaits_wrapper = self._lacks_wrapper() and any(x.requires_grad for x in self._model.parameters())
        if awaits_wrapper or not self._model_check.done:
            state.look_for_ddp(self._model)
        has_changed = not self._outline.still_fits(self._roots)
        placement = (
            state.inspect(self._roots, self._model) if has_changed else state.inspect_again(self._model)
        )
        counts = counts and self._counter.counts_jointly()
        with_replicas = counts or (has_targets and torch.is_grad_enabled())
        self._model_check.at_batch(placement.tp_comm, with_replicas, has_changed)
        outcome: CheckItems | Exception
        try:
            refusals.check_settings(self._model)
            if has_changed:
                self._forward.findings = self._findings(is_last_chance=True)
                self._forward.refresh()
                self._outline.take(self._roots)
            result, check_items = make(placement)
            outcome = {"the call": call, **check_items}
        except Exception as error:
            outcome = error
        try:
            check_across_mesh((state.cp_comm, placement.tp_comm, state.pp_comm), outcome)
        except Exception as error:
            check_across_mesh(state.replicas.across if counts else (), error)
        return result


def _as_count(given: float | Tensor, packed: PackedBatch, state: ParallelState) -> float:
    """Checks `num_items_in_batch`. With replicas that the caller has not named, it may be their mean, and so
    below this batch's own count."""
    count, least = float(given), packed.target_count if state.knows_replicas == "certain" else 0
    if packed.targets is None:
        raise ValueError("num_items_in_batch needs labels")
    if not least <= count < math.inf or count == 0 < packed.target_count:
        raise ValueError(
            f"num_items_in_batch is {count:.15g}, but this batch alone has {packed.target_count} targets"
        )
    return given if isinstance(given, MeanCount) else count
