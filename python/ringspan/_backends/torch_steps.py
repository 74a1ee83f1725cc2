"""Computes a job's steps with PyTorch's operations, on any device. Only the attention kernel varies.

This is the online softmax across kernel calls. For each query, forward keeps the output before its division,
the largest log-sum-exp so far and the sum of the weights, all in fp32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan._backends.interface import Job, Kind, Started
from ringspan._backends.kernel_calls import BackwardInputs, KernelCall, Rows, ordinary_dispatch
from ringspan._native import CData, lib
from ringspan._planning.steps import Pass, Place, Step, StepKind

Lowering = Callable[[Pass, Step, torch.device], Sequence[KernelCall]]
"""Turns an ATTEND step into calls of one kernel."""

_LOWEST = torch.finfo(torch.float32).min


def prepare(lower: Lowering, passes: Sequence[tuple[Pass, Kind]]) -> None:
    """Makes each step's kernel calls or row indices, with their tensors on the device."""
    makers = {StepKind.ATTEND: lower, StepKind.PACK: _rows_of, StepKind.ACCUMULATE: _rows_of}
    for steps, kind in passes:
        if (lower, kind.device) not in steps.prepared:
            steps.prepared[lower, kind.device] = {
                step.number: makers[step.kind](steps, step, kind.device)
                for step in steps.steps
                if step.kind in makers
            }


def start(lower: Lowering, job: Job) -> Started:
    steps = _TorchSteps(job, job.steps.prepared[lower, job.kind.device])
    return Started(steps.workspace, steps)


class _TorchSteps:
    def __init__(self, job: Job, prepared: dict[int, Any]) -> None:
        self.job, self.prepared, self.device = job, prepared, job.kind.device
        self.workspace = job.new_workspace(job.steps.workspace_bytes)
        self.tensors = {place: _by_token(x) for place, x in job.tensors.items()}
        self.inputs: BackwardInputs | None = None

    def __call__(self, numbers: range) -> None:
        with ordinary_dispatch():
            for step in self.job.steps.steps[numbers.start : numbers.stop]:
                if step.kind not in (StepKind.SEND, StepKind.RECEIVE):
                    self._compute(step)

    def _compute(self, step: Step) -> None:
        views = [self._resolve(view) for view in step.views]
        match step.kind:
            case StepKind.CLEAR:
                views[0].zero_()
            case StepKind.PACK:
                views[0].copy_(self.prepared[step.number].take(views[1]))
            case StepKind.ACCUMULATE:
                self.prepared[step.number].add(*views)
            case StepKind.ATTEND if self.job.steps.backward:
                self._attend_backward(step, *views)
            case StepKind.ATTEND:
                self._attend_forward(step, *views)
            case StepKind.FINISH:
                self._finish(*views)
            case StepKind.PREPARE:
                self._prepare(*views)

    def _resolve(self, view: CData) -> Any:
        if view.place >= lib.RSP_TENSORS:
            return self.job.steps.buffer_view(self.workspace, view)
        tensor = self.tensors.get(view.place)
        if tensor is None:
            return None
        return tensor.narrow(0, view.first_token, view.tokens).narrow(1, view.first_head, view.heads)

    def _kv_head_of(self, q: Tensor, k: Tensor) -> Tensor | None:
        """Each query head's KV head, if this rank's heads do not fall into equal groups as kernels expect."""
        steps = self.job.steps
        group = steps.shape.heads // steps.shape.kv_heads
        if k.size(1) == 1 or (steps.first_head % group == 0 and q.size(1) % group == 0):
            return None
        return (torch.arange(q.size(1), device=self.device) + steps.first_head % group) // group

    def _operands(self, call: KernelCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads, k, v = self._kv_head_of(q, k), call.keys.take(k), call.keys.take(v)
        if heads is not None:
            k, v = k.index_select(1, heads), v.index_select(1, heads)
        return call.queries.take(q), k, v

    def _attend_forward(
        self, step: Step, q: Tensor, k: Tensor, v: Tensor, sums: Tensor, statistics: Tensor
    ) -> None:
        for call in self.prepared[step.number]:
            _merge(sums, statistics, call.queries, *call.forward(self.job, *self._operands(call, q, k, v)))

    def _attend_backward(self, step: Step, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> None:
        d_out, statistics, dq, dk, dv = others
        if self.inputs is None:
            out = self.tensors[Place.OUT] if step.views[3].place == Place.D_OUT else None
            self.inputs = BackwardInputs(
                d_out, statistics[..., 0], statistics[..., 1], out, self.job.lse_has_gradient
            )
        heads = self._kv_head_of(q, k)
        for call in self.prepared[step.number]:
            part_q, *parts = call.backward(self.job, *self._operands(call, q, k, v), self.inputs)
            call.queries.add(dq, part_q)
            for total, part in zip((dk, dv), parts, strict=True):
                if heads is not None:
                    part = total.new_zeros(len(part), *total.shape[1:]).index_add_(1, heads, part.float())
                call.keys.add(total, part)

    def _finish(self, sums: Tensor, statistics: Tensor, out: Tensor, lse: Tensor) -> None:
        top, total = statistics.unbind(-1)
        empty, sinks = total == 0, self.job.scores.sinks
        result = top + total.log()
        if sinks is not None:
            sinks = sinks.narrow(0, self.job.steps.first_head, sums.size(1))
            result, total = torch.logaddexp(result, sinks), total + (sinks - top).exp()
        torch.mul(sums, total.reciprocal().masked_fill(empty, 0)[..., None], out=out)
        lse.copy_(result[..., None])

    def _prepare(
        self, out: Tensor, d_out: Tensor, lse: Tensor, d_lse: Tensor | None, statistics: Tensor
    ) -> None:
        delta = out.to(torch.float32, copy=True).mul_(d_out).sum(-1, keepdim=True)
        delta = delta if d_lse is None else delta - d_lse
        statistics.copy_(torch.cat([lse, delta], -1))
        sinks = self.job.scores.sinks
        if sinks is not None and self.job.d_sinks is not None:
            gradient = -((sinks[:, None] - lse).exp() * delta).sum((0, 2))
            self.job.d_sinks.copy_(gradient.masked_fill(sinks == -torch.inf, 0))


def _by_token(x: Tensor) -> Tensor:
    """Returns a view of a job's tensor as [tokens of all rows, heads, width]."""
    x = x.detach() if x.dim() == 4 else x.detach()[..., None]
    return x.transpose(1, 2).view(x.size(0) * x.size(2), x.size(1), x.size(3))


def _rows_of(steps: Pass, step: Step, device: torch.device) -> Rows:
    return Rows(steps.runs(step), device)


def _merge(sums: Tensor, statistics: Tensor, rows: Rows, out: Tensor, lse: Tensor) -> None:
    """Merges one call's results into the running sums. A query may occur in them more than once."""
    top, total = statistics.unbind(-1)
    old = top[rows.span].masked_fill(total[rows.span] == 0, _LOWEST)
    if rows.index is None:
        new = torch.maximum(old, lse)
    else:
        new = old.scatter_reduce(0, rows.index[:, None].expand_as(lse), lse, "amax")
    rescale, weight = (old - new).exp(), (lse - rows.pick(new)).exp()
    top[rows.span] = new
    total[rows.span].mul_(rescale)
    sums[rows.span].mul_(rescale[..., None])
    rows.add(total, weight)
    rows.add(sums, out, weight[..., None])
