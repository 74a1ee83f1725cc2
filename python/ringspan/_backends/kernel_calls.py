"""One call of one of PyTorch's attention kernels, and what its adapters in `aten` and `flex` have in common.

All tensors are [tokens, heads, width].
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ringspan._backends.interface import Job
from ringspan._device import to_device
from ringspan._planning.layout import indices_of


class Rows:
    """Selects runs of a tensor's rows, which may repeat. If the runs are consecutive, no copy is made."""

    def __init__(self, runs: Sequence[tuple[int, int]], device: torch.device) -> None:
        self.span = slice(min(start for start, _ in runs), max(end for _, end in runs))
        self.index = None  # within the span
        if any(before[1] != after[0] for before, after in pairwise(runs)):
            self.index = to_device(indices_of(runs) - self.span.start, device)

    def take(self, x: Tensor) -> Tensor:
        return self.pick(x[self.span])

    def pick(self, span: Tensor) -> Tensor:
        return span if self.index is None else span.index_select(0, self.index)

    def add(self, x: Tensor, values: Tensor, factors: Tensor | None = None) -> None:
        span = x[self.span]
        if self.index is not None:
            span.index_add_(0, self.index, values.to(x.dtype) if factors is None else values * factors)
        elif factors is None:
            span.add_(values)
        else:
            span.addcmul_(values, factors)


@dataclass
class BackwardInputs:
    """What backward knows of all of a rank's queries. delta is out . d_out - d_lse, and the gradient of a
    score is its probability times (d_out . value - delta)."""

    d_out: Tensor
    lse: Tensor
    delta: Tensor
    out: Tensor | None  # if it lies on this rank
    lse_has_gradient: bool

    @functools.cached_property
    def output_for_delta(self) -> tuple[Tensor, Tensor | None]:
        """The flash and cuDNN kernels take no delta. They compute it from the output, which this rank may not
        have. So this returns a stand-in for the output: the multiple of d_out that gives the right delta.

        No such multiple exists for a query whose only gradient is that of its log-sum-exp. The second result
        is the delta that is left over for those queries, or None if the log-sum-exp has no gradient.
        """
        if self.out is not None and not self.lse_has_gradient:
            return self.out, None
        length = torch.linalg.vector_norm(self.d_out, dim=-1, dtype=torch.float32)
        representable = self.delta.abs() < 1e3 * length if self.lse_has_gradient else length > 0
        factor = torch.where(representable, self.delta / length / length, 0)
        out = torch.mul(self.d_out, factor[..., None], out=torch.empty_like(self.d_out))
        return out, self.delta.masked_fill(representable, 0) if self.lse_has_gradient else None


class KernelCall(ABC):
    """One call of a kernel, on some of a stage's queries and keys. It is cached with the plan."""

    queries: Rows
    keys: Rows

    @abstractmethod
    def forward(self, job: Job, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output over these keys alone, and its log-sum-exp as [tokens, heads]."""

    def backward(self, job: Job, q: Tensor, k: Tensor, v: Tensor, inputs: BackwardInputs) -> Sequence[Tensor]:
        """Returns these keys' share of dq, dk and dv. By default, autograd derives it from a second
        forward."""
        d_out, total, delta = (self.queries.take(x) for x in (inputs.d_out, inputs.lse, inputs.delta))
        with autograd():
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            out, lse = self.forward(job, *leaves)
            with torch.no_grad():
                share = (lse - total).exp().masked_fill(lse == -torch.inf, 0)
                d_lse = share * ((out.float() * d_out).sum(-1) - delta)
                d_out = (share[..., None] * d_out).to(out.dtype)
            return torch.autograd.grad((out, lse), leaves, (d_out, d_lse), materialize_grads=True)


@contextmanager
def ordinary_dispatch() -> Iterator[None]:
    """Inside an operator, autograd and vmap are switched off at a deeper level than enable_grad reaches.
    This brings them back, without gradients and without autocast."""
    keys = torch._C.DispatchKey
    excluded = torch._C.DispatchKeySet(keys.AutocastCPU).add(keys.AutocastCUDA)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch.no_grad(),
    ):
        yield


@contextmanager
def autograd() -> Iterator[None]:
    """Records an autograd graph of our own, which the caller's hooks on saved tensors do not see."""
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x), torch.enable_grad():
        yield


def pad_head_dim(x: Tensor, width: int) -> Tensor:
    """Returns x dense and padded with zeros, which change neither a score nor the output's own columns."""
    return (x if x.size(-1) == width else torch.nn.functional.pad(x, (0, width - x.size(-1)))).contiguous()
