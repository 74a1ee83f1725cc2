"""The other kinds of parallelism around a model, and whether they fit with how its loss is scaled."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ringspan._model.families import is_pytorchs
from ringspan._peers import Peers, peers_of


class Placement(NamedTuple):
    device: torch.device
    tensor_peers: Peers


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

    def check_ddp(self, ddp: Any) -> None:
        """PyTorch's communication hooks average, but one of the user's may reduce in any way."""
        if ddp is not None:
            members = dist.get_process_group_ranks(ddp.process_group)
            averages = all(is_pytorchs(hook) for hook, _ in ddp._comm_hooks)
            self._check_reducer("DDP", members, len(members) if averages else None)

    def inspect(self, roots: Sequence[nn.Module], model: Any) -> Placement:
        """Checks what wraps the model, as far as that lies within `roots`."""
        modules = [module for root in roots for module in root.modules()]
        if any(isinstance(module, FullyShardedDataParallel) for module in modules):
            raise NotImplementedError("FullyShardedDataParallel is not supported; use fully_shard")
        for module in modules:
            if isinstance(module, DistributedDataParallel):
                self.check_ddp(module)
        device, of_fsdp = next(model.parameters()).device, set[int]()
        for group in _fsdp_groups(modules):
            members = _ranks_of(group.mesh_info.mesh)
            self._check_reducer(
                "FSDP", members, getattr(group, "gradient_divide_factor", None) or len(members)
            )
            of_fsdp.update(members)
            device = group.device  # the parameters may be offloaded
        self._check_units(modules, model, bool(of_fsdp))
        tensors = (x for module in modules for x in module.parameters(recurse=False))
        for mesh in {x.device_mesh for x in tensors if isinstance(x, DTensor)}:
            peers = peers_of(mesh.get_group(mesh.ndim - 1))
            if peers.degree > 1 and not of_fsdp.issuperset(peers.members):
                self._check_apart("tensor parallelism", peers)
                return Placement(device, peers)
        return Placement(device, Peers())

    def _check_units(self, modules: list[nn.Module], model: Any, sees_fsdp: bool) -> None:
        if not sees_fsdp and any(map(_is_managed, modules)):
            raise ValueError("FSDP wraps a module around this model; give parallelize that module")
        head = model.get_output_embeddings()
        if any(isinstance(x, FSDPModule) for x in ([] if head is None else list(head.modules())[1:])):
            raise NotImplementedError(
                "ranks call the head's parts unequally often; give fully_shard the whole head"
            )
        for module in modules if sees_fsdp and self.grad_reduce == "mean" and self.ranks > 1 else ():
            if not _is_managed(module) and any(x.requires_grad for x in module.parameters(recurse=False)):
                raise ValueError(
                    f"nothing averages the gradient of a {type(module).__name__}; "
                    "give fully_shard the whole model too"
                )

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


def _is_managed(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_fsdp_managed_module"))


def _fsdp_groups(modules: Sequence[nn.Module]) -> Iterator[Any]:
    for module in modules:
        if isinstance(module, FSDPModule):
            state: Any = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None)
            yield from filter(None, [state._fsdp_param_group] if groups is None else groups)


def _ranks_of(mesh: Any) -> list[int]:
    ranks: list[int] = mesh.mesh.flatten().tolist()
    return ranks
