"""The other kinds of parallelism around a model, and whether they fit with how its loss is scaled."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ringspan._peers import Peers, peers_of


@dataclass(frozen=True)
class Surroundings:
    peers: Peers
    replicas: Peers | None  # across data parallelism, if the caller named them
    grad_reduce: str

    def __post_init__(self) -> None:
        if self.grad_reduce not in ("sum", "mean"):
            raise ValueError(
                f"grad_reduce is {self.grad_reduce!r}, but must be 'sum' if you sum the gradients, "
                "or 'mean' if DDP or FSDP averages them"
            )
        self._check_apart("data_parallel", self.replicas)

    def __deepcopy__(self, memo: object) -> "Surroundings":
        return self

    @property
    def ranks(self) -> int:
        return self.peers.degree * (self.replicas.degree if self.replicas else 1)

    @property
    def scale(self) -> int:
        return self.ranks if self.grad_reduce == "mean" else 1

    @property
    def is_whole(self) -> bool:
        """Whether there can be no replicas but those named."""
        return self.replicas is not None or not dist.is_initialized() or dist.get_world_size() == self.ranks

    def check_ddp(self) -> None:
        """DDP is seen only from inside its forward. A hook of the user's may reduce in any way."""
        ddp: Any = DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-untyped-call]
        if ddp is not None:
            members = dist.get_process_group_ranks(ddp.process_group)
            self._check_reducer("DDP", members, None if ddp._comm_hooks else len(members))

    def inspect(self, roots: Sequence[nn.Module]) -> Peers:
        """Checks FSDP and tensor parallelism, and returns the ranks of the latter."""
        modules = [module for root in roots for module in root.modules()]
        if any(isinstance(module, FullyShardedDataParallel) for module in modules):
            raise NotImplementedError("FullyShardedDataParallel is not supported; use fully_shard")
        of_fsdp: set[int] = set()
        for group in _fsdp_groups(modules):
            members = _ranks_of(group.mesh_info.mesh)
            self._check_reducer(
                "FSDP", members, getattr(group, "gradient_divide_factor", None) or len(members)
            )
            of_fsdp.update(members)
        tensors = (x for module in modules for x in module.parameters(recurse=False))
        for mesh in {x.device_mesh for x in tensors if isinstance(x, DTensor)}:
            peers = peers_of(mesh.get_group(mesh.ndim - 1))
            if peers.degree > 1 and not of_fsdp.issuperset(peers.members):
                self._check_apart("tensor parallelism", peers)
                return peers
        return Peers()

    def _check_apart(self, name: str, others: Peers | None) -> None:
        if others is not None and len(set(others.members) & set(self.peers.members)) > 1:
            raise ValueError(
                f"{name} and context parallelism both have ranks {self.peers.members}; "
                "give each its own dimension of the mesh"
            )

    def _check_reducer(self, name: str, members: list[int], divisor: float | None) -> None:
        spans_group = self.peers.degree > 1 and set(self.peers.members) <= set(members)
        spans_replicas = self.replicas is not None and self.replicas.degree > 1
        if self.grad_reduce == "sum":
            if (spans_group or spans_replicas) and divisor not in (None, 1):
                raise ValueError(f"grad_reduce is 'sum', but {name} averages the gradients; pass 'mean'")
        elif self.peers.degree > 1 and not spans_group:
            raise ValueError(
                f"{name} averages over ranks {members}, which lack some of {list(self.peers.members)}; "
                "give it the data-parallel and context-parallel ranks together"
            )
        elif divisor not in (None, len(members)):
            raise ValueError(
                f"grad_reduce is 'mean', but {name} divides by {divisor}, not by its {len(members)} ranks"
            )
        elif self.replicas is not None and len(members) != self.ranks:
            raise ValueError(
                f"{name} averages over {len(members)} ranks, but parallelize was given {self.ranks}"
            )
        elif len(members) > self.ranks:
            warnings.warn(
                f"{name} averages over {len(members)} ranks, but the loss is scaled for {self.ranks}, so "
                "replicas weigh the same whatever their targets; pass data_parallel= to parallelize",
                stacklevel=1,
            )


def _fsdp_groups(modules: Sequence[nn.Module]) -> Iterator[Any]:
    for module in modules:
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None)
            yield from filter(None, [state._fsdp_param_group] if groups is None else groups)


def _ranks_of(mesh: Any) -> list[int]:
    ranks: list[int] = mesh.mesh.flatten().tolist()
    return ranks
