"""A trainer's processes. Consecutive ones form a group, which shares its batches and counts as one
replica."""

import datetime
import functools
import os
import random
from typing import Any

import numpy
import torch
import torch.distributed as dist
from accelerate.utils import recursively_apply
from torch import Tensor

from ringspan._distributed.group import communicator_of


class Groups:
    def __init__(self, processes: int, degree: int, timeout: datetime.timedelta) -> None:
        if degree < 1 or processes % degree:
            is_ignored = processes < int(os.environ.get("WORLD_SIZE", 1))
            remedy = "; without GPUs, transformers joins the launcher's only with use_cpu=True" * is_ignored
            raise ValueError(f"cp_degree is {degree}, but must divide the {processes} processes{remedy}")
        self.degree = degree
        self._ranks = torch.arange(processes, device="cpu").view(-1, degree)
        self.group, self.counterparts = (
            self._own_row(self._ranks, timeout),
            self._own_row(self._ranks.T, timeout),
        )
        self.replicas = communicator_of(self.counterparts)
        self.is_leader = self.group is None or self.group.rank() == 0

    def _own_row(
        self, ranks: Tensor, timeout: datetime.timedelta, backend: str | None = None
    ) -> dist.ProcessGroup | None:
        if ranks.numel() == 1:
            return None
        own: dist.ProcessGroup
        own, _ = dist.new_subgroups_by_enumeration(ranks.tolist(), timeout, backend)  # type: ignore[no-untyped-call]
        return own

    @functools.cached_property
    def _group_of_hosts(self) -> dist.ProcessGroup | None:
        """Ranks that wait here for their leader keep no GPU busy. A rollout may take longer than any timeout,
        and gloo notices a leader that has died."""
        return self._own_row(self._ranks, datetime.timedelta(days=7), "gloo")

    def from_leader(self, value: Any = None) -> Any:
        """Collective over the group, and the first time over all processes."""
        values = [value]
        if self.degree > 1:
            dist.broadcast_object_list(values, group=self._group_of_hosts, group_src=0)
        return values[0]

    def share_generators(self, device: torch.device) -> None:
        """Collective. The ranks of a group must draw alike, so they take over their leader's states."""
        on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        states = self.from_leader(
            (random.getstate(), numpy.random.get_state(), torch.get_rng_state(), on_gpu)
        )
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        torch.set_rng_state(states[2])
        if on_gpu is not None:
            torch.cuda.set_rng_state(states[3], device)

    # These do over the replicas what Accelerate's functions of the same names do over all processes.

    def gather(self, tensors: Any) -> Any:
        def gather_one(x: Tensor) -> Tensor:
            return self.replicas.all_gather(x.detach().reshape(x.shape or 1).contiguous()).flatten(0, 1)

        return recursively_apply(gather_one, tensors, error_on_other_type=True)

    def reduce(self, tensor: Tensor, reduction: str = "sum", scale: float = 1.0) -> Tensor:
        total = self.replicas.all_reduce(tensor.detach().clone()) * scale
        return total / self.replicas.degree if reduction == "mean" else total

    def gather_object(self, items: list[Any]) -> list[Any]:
        by_replica: list[Any] = [items] * self.replicas.degree
        if self.replicas.degree > 1:
            dist.all_gather_object(by_replica, items, self.counterparts)
        return [item for each in by_replica for item in each]

    def broadcast_object_list(self, items: list[Any], from_process: int = 0) -> list[Any]:
        if self.replicas.degree > 1:
            dist.broadcast_object_list(items, group=self.counterparts, group_src=from_process)
        return items
