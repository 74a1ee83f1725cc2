"""What the adapters of PyTorch's kernels have in common. Tensors are [tokens, heads, width]."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ringspan._interpreter import Job
from ringspan._layout import indices_of


class Rows:
    """Runs of a tensor's rows, which may repeat. Consecutive ones are a view."""

    def __init__(self, runs: Sequence[tuple[int, int]], device: torch.device) -> None:
        self.span = slice(min(start for start, _ in runs), max(end for _, end in runs))
        self.index = None  # within the span
        if any(before[1] != after[0] for before, after in pairwise(runs)):
            self.index = (indices_of(runs) - self.span.start).to(device, non_blocking=True)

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
class Upstream:
    """What backward knows of all of a rank's queries. delta is out . d_out - d_lse, and the gradient of a
    score is its probability times (d_out . value - delta)."""

    d_out: Tensor
    lse: Tensor
    delta: Tensor
    out: Tensor | None  # if it lies on this rank
    lse_has_gradient: bool

    @functools.cached_property
    def for_fused_kernels(self) -> tuple[Tensor, Tensor | None]:
        """They take no delta, but work it out from an output. This gives an output that leads to it: a
        multiple of d_out. Where only the log-sum-exp has a gradient there is none, and the rest remains."""
        if self.out is not None and not self.lse_has_gradient:
            return self.out, None
        length = torch.linalg.vector_norm(self.d_out, dim=-1, dtype=torch.float32)
        held = self.delta.abs() < 1e3 * length if self.lse_has_gradient else length > 0
        factor = torch.where(held, self.delta / length / length, 0)
        out = torch.mul(self.d_out, factor[..., None], out=torch.empty_like(self.d_out))
        return out, self.delta.masked_fill(held, 0) if self.lse_has_gradient else None


class Call(ABC):
    """One call of a kernel, on some of a stage's queries and keys. It is kept with the plan."""

    queries: Rows
    keys: Rows

    @abstractmethod
    def forward(self, job: Job, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output over these keys alone, and its log-sum-exp as [tokens, heads]."""

    def backward(self, job: Job, q: Tensor, k: Tensor, v: Tensor, upstream: Upstream) -> Sequence[Tensor]:
        """These keys' share of dq, dk and dv. By default from a second forward, with autograd."""
        d_out, total, delta = (self.queries.take(x) for x in (upstream.d_out, upstream.lse, upstream.delta))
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
    """A graph of our own, which the caller's hooks on saved tensors do not see."""
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x), torch.enable_grad():
        yield


def widen(x: Tensor, width: int) -> Tensor:
    """Dense, with zeros behind each row, which change neither a score nor the output's own columns."""
    return (x if x.size(-1) == width else torch.nn.functional.pad(x, (0, width - x.size(-1)))).contiguous()
