"""The terms of a loss on shards: which rank owns each of them, and sums over them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringspan import _device
from ringspan._distributed.communicator import Communicator
from ringspan._distributed.consistency import check_and_sum, check_consistency, raise_on_all_ranks
from ringspan._distributed.reports import CheckItems, Hashed
from ringspan._native import copy_of, create, ffi, integer, integers, lib, never_compiled, pointer_to
from ringspan._planning.plan import Plan

ByResponse = Tensor | Sequence[Tensor | Sequence[float]]
"""A value for each token of each response: a list with each response's, or all in one 1-D tensor."""

REDUCTIONS = ("token", "sample")


class Response(NamedTuple):
    """One sample's targets: `length` tokens of the whole sequence from `start`. Each is predicted by the
    token before it. If `after` is given, that token predicts the first target instead: it is the last token
    of a shared prompt."""

    start: int
    length: int
    after: int | None = None


class ReplicaCounter(Protocol):
    """Counts terms over the replicas of data parallelism. See `TargetCounter`, which `parallelize`
    supplies."""

    last_was_joint: bool

    @property
    def counts_are_means(self) -> bool: ...

    def counts_jointly(self, has_gradient: bool) -> bool: ...

    def count(self, own: int) -> float: ...

    def check_given(self, name: str, given: float, own: int) -> None: ...


class Terms:
    """This rank's terms of a loss. A term is an unmasked token of a response, and belongs to the rank that
    holds the token that predicts it. A tensor "by term" has one value for each, and may be empty.

    Every rank makes it from the same arguments, and nothing is sent. It serves one sequence, not a batch of
    rows.
    """

    rows: Tensor
    """By term: the row in this rank's shard of the token that predicts it."""
    samples: Tensor
    """By term: its response's number."""
    counts: Tensor
    """Each response's number of terms, on all ranks together."""

    @never_compiled
    def __init__(
        self, plan: Plan, responses: Iterable[Response | tuple[int, ...]], loss_mask: ByResponse | None = None
    ) -> None:
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must be a ringspan.Plan, not {type(plan).__name__}")
        self._comm, self._tokens = plan._comm, len(plan.indices)
        given = [Response(*response) for response in responses]
        listed = [_numbers_of(i, response) for i, response in enumerate(given)]
        self._lengths = [length for _, length, _ in listed]
        kept = None if loss_mask is None else _as_bools(self._joined("loss_mask", loss_mask))
        array = ffi.new("rsp_response[]", [Response(*each)._asdict() for each in listed])
        layout = plan._layer.layout.pointer
        made = create(
            "rsp_terms", lib.rsp_terms_create, layout, plan.rank, array, len(listed), pointer_to(kept)
        )
        _check_positions(plan._layer.mask._rows[0].positions, given, listed)
        summary = lib.rsp_terms_summarize(made)
        with torch.inference_mode(False):
            self.rows, self.samples, self._entries = (
                copy_of(address, torch.int64, summary.count)
                for address in (summary.row_of, summary.sample_of, summary.entry_of)
            )
            self.counts = copy_of(summary.sample_targets, torch.int64, len(listed))
        flags = None if kept is None or kept.all() else bytes(ffi.buffer(pointer_to(kept), len(kept)))
        self._check_items: CheckItems = {
            "the number of samples": len(listed),
            "the number of targets": summary.targets,
            "the responses or their loss masks": Hashed.of((listed, flags)),
            "the layout": Hashed.of(plan._layer.layout.hash),
        }
        self._kept = kept
        self._targets: int = summary.targets  # on all ranks together
        self._counter: ReplicaCounter | None = None  # if `parallelize` knows of replicas
        self._replica_counts: dict[str, float] = {}  # by reduction

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Terms({len(self)} of {self._targets} in {len(self.counts)} samples)"

    def shard(self, values: ByResponse) -> Tensor:
        """Picks this rank's values, by term, out of every response's values. Masked tokens are left out."""
        whole = self._joined("values", values)
        return whole[_device.to_device(self._entries, whole.device)]

    def unshard(self, values: Tensor) -> list[Tensor]:
        """Collective: turns values by term into a tensor for each response, with 0 on masked tokens. No loss
        needs this."""
        whole = self._summed("Terms.unshard", values, self._entries, sum(self._lengths))
        return list(torch.split(whole.to(values.dtype), self._lengths)) if self._lengths else []

    def sample_sums(self, values: Tensor) -> Tensor:
        """Collective: each response's sum of values by term, in fp32 at least. As for `Plan.unshard`, all
        ranks are taken to compute the same loss from it, so each keeps the gradient of its own terms."""
        return self._summed("Terms.sample_sums", values, self.samples, len(self.counts))

    def reduce(self, values: Tensor, reduction: str = "token", step_count: float | None = None) -> Tensor:
        """This rank's share of the mean of values by term. The ranks' shares add up.

        It sends nothing, unless the batch is from `parallelize` and has replicas. Their terms then count as
        one with these, as in the model's loss, and they must make this call too.

        Args:
            reduction: "token" for the mean over all terms, or "sample" for the mean of the responses' means.
            step_count: if an optimizer step has several sequences, the number of all their terms, or under
                "sample" the number of all their responses.
        """
        self._check("values", values)
        weights = _device.to_device(self._weights(reduction, step_count)[self.samples], values.device)
        part = self._part_of_step(reduction, step_count, values.requires_grad)
        return (part * weights * values).sum().to(at_least_fp32(values))

    def whiten(self, values: Tensor) -> Tensor:
        """Collective, in backward too: (values - mean) / sqrt(variance + 1e-8) over all ranks' terms."""
        try:
            self._check("values", values)
            self._check_finite("values", values)
            if not values.is_cpu:
                self._comm.check_device(values.device)
        except Exception as error:
            raise_on_all_ranks(self._comm, error)
        whitened: Tensor = _Whiten.apply(values.double(), self)  # type: ignore[no-untyped-call]
        return whitened.to(at_least_fp32(values))

    def _joined(self, name: str, values: ByResponse) -> Tensor:
        if isinstance(values, Tensor) and values.dim() == 1:
            if len(values) != sum(self._lengths):
                raise ValueError(f"{name} has {len(values)} values for {sum(self._lengths)} response tokens")
            return values
        if len(values) != len(self._lengths):
            raise ValueError(f"{name} has {len(values)} entries for {len(self._lengths)} responses")
        parts = [torch.as_tensor(part) for part in values]
        for i, (part, length) in enumerate(zip(parts, self._lengths, strict=True)):
            if part.shape != (length,):
                raise ValueError(f"{name}[{i}] is {tuple(part.shape)}, but that response has {length} tokens")
        return torch.cat([part for part in parts if len(part)] or [torch.zeros(0, dtype=torch.int64)])

    def _check(self, name: str, values: Tensor) -> None:
        if not isinstance(values, Tensor):
            raise TypeError(f"{name} must be a tensor by term, not {type(values).__name__}; see Terms.shard")
        if values.shape != (len(self),):
            raise ValueError(
                f"{name} is {tuple(values.shape)}, but this rank has {len(self)} terms; see Terms.shard"
            )

    def _check_finite(self, name: str, values: Tensor) -> None:
        """Values on a GPU pass unread."""
        if _device.may_read(values) and not values.isfinite().all().tolist():
            term = int((~values.isfinite()).nonzero()[0])
            raise ValueError(
                f"{name} has {values[term].item()} on an unmasked token of sample {int(self.samples[term])}"
            )

    def _weights(self, reduction: str, step_count: float | None) -> Tensor:
        """Returns, for each sample, the weight that each of its terms has under the reduction."""
        if reduction not in REDUCTIONS:
            raise ValueError(f"reduction is {reduction!r}, but must be one of {', '.join(REDUCTIONS)}")
        shares = torch.ones_like(self.counts) if reduction == "token" else self.counts.clamp(min=1)
        own = self._count(reduction)
        if step_count is not None and self._counter is not None and self._counter.counts_are_means:
            if not 0 <= step_count < math.inf or step_count == 0 < own:
                raise ValueError(f"step_count is {step_count}, but must be above 0")
        elif step_count is not None and integer("step_count", step_count) < own:
            what = "targets" if reduction == "token" else "samples"
            raise ValueError(f"step_count is {step_count}, but this sequence alone has {own} {what}")
        return 1 / (shares.double() * float(step_count or own or 1))

    def _count(self, reduction: str) -> int:
        return self._targets if reduction == "token" else len(self.counts)

    def _part_of_step(self, reduction: str, step_count: float | None, has_gradient: bool) -> float:
        """Returns the factor that turns `_weights` into weights of the replicas' joint loss. It is collective
        over the replicas, at most once for each reduction."""
        counter, own = self._counter, self._count(reduction)
        if counter is None or not counter.counts_jointly(has_gradient):
            return 1.0
        counter.last_was_joint = True
        if step_count is not None:
            counter.check_given("step_count", step_count, own)
            return 1.0
        if reduction not in self._replica_counts:
            self._replica_counts[reduction] = counter.count(own)
        return own / (self._replica_counts[reduction] or 1)

    def _summed(self, call: str, values: Tensor, places: Tensor, size: int) -> Tensor:
        """Collective: adds the values of all ranks into a tensor of this size, each at its place."""
        try:
            self._check("values", values)
            self._comm.check_device(values.device)
        except Exception as error:
            raise_on_all_ranks(self._comm, error)
        check_consistency(
            self._comm,
            {
                "the call": call,
                **self._check_items,
                "the type": values.dtype,
                "the device": values.device.type,
            },
        )
        own = values.new_zeros(size, dtype=torch.float64).index_add(
            0, _device.to_device(places, values.device), values.double()
        )
        total: Tensor = _AllReduce.apply(own.to(at_least_fp32(values)), self._comm)  # type: ignore[no-untyped-call]
        return total


def at_least_fp32(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else torch.float64


def _numbers_of(index: int, response: Response) -> list[int]:
    start, length = integers(f"responses[{index}]", response[:2])
    return [start, length, start - 1 if response.after is None else integer("after", response.after)]


def _check_positions(positions: Tensor, given: list[Response], listed: list[list[int]]) -> None:
    """Checks that the tokens that predict a response follow each other in one document, as far as their
    positions can show that."""
    if not any(length for _, length, _ in listed):
        return
    runs = torch.cat([positions.new_zeros(1), (positions.diff() != 1).cumsum(0)])
    ends = [(after, start, start + length - 2) for start, length, after in listed]
    tokens = torch.tensor(ends, device="cpu").clamp(0, len(positions) - 1)
    found = zip(listed, positions[tokens].tolist(), runs[tokens].tolist(), strict=True)
    for i, ((start, length, _), (before, first, _), (_, first_run, last_run)) in enumerate(found):
        is_known = start < len(positions) and length > (given[i].after is not None)
        if is_known and before + 1 != first:
            raise ValueError(
                f"response {i} starts at position {first}, but the token that is to predict it has "
                f"{before}; behind a shared prompt, give that prompt's last token as `after`"
            )
        if length > 1 and first_run != last_run:
            raise ValueError(f"response {i} runs on into another document")


def _as_bools(mask: Tensor) -> Tensor:
    if not ((mask == 0) | (mask == 1)).all():
        raise ValueError("loss_mask must hold only 0 and 1")
    return mask.to("cpu", torch.bool, copy=True).contiguous()


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, comm: Communicator) -> Tensor:
        return comm.all_reduce(own.clone()) if own.numel() else own.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Whiten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, terms: Terms) -> Tensor:
        check_items = {"the call": "Terms.whiten", **terms._check_items, "the device": values.device.type}
        total, squares = check_and_sum(
            terms._comm, check_items, torch.stack([values.sum(), values.square().sum()])
        )
        ctx.comm, ctx.count = terms._comm, max(terms._targets, 1)
        mean = total / ctx.count
        ctx.scale = ((squares - mean * total).clamp(min=0) / max(ctx.count - 1, 1) + 1e-8).rsqrt()
        whitened: Tensor = (values - mean) * ctx.scale
        ctx.save_for_backward(whitened)
        return whitened

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (whitened,) = ctx.saved_tensors
        sums = torch.stack([gradient.sum(), (gradient * whitened).sum()])
        total, along = check_and_sum(ctx.comm, {"the call": "the backward of Terms.whiten"}, sums)
        return (gradient - total / ctx.count - whitened * along / max(ctx.count - 1, 1)) * ctx.scale, None
