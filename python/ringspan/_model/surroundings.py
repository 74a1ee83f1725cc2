"""The other kinds of parallelism around a model, and whether they fit with how its loss is scaled."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ringspan._model.families import is_pytorchs
from ringspan._model.replicas import Replicas, ddp_around
from ringspan._peers import Peers, peers_of

NAME_REPLICAS = "pass data_parallel= to parallelize"


class Placement(NamedTuple):
    device: torch.device
    tensor_peers: Peers


class _Reducer(NamedTuple):
    """DDP, or a unit of FSDP."""

    name: str
    members: list[int]
    groups: list[dist.ProcessGroup]  # one for each dimension of its mesh
    divisor: float | None  # None under a communication hook of the user's, which may reduce in any way


class Surroundings:
    def __init__(self, peers: Peers, counterparts: Peers | None, grad_reduce: str) -> None:
        """`counterparts` are across data parallelism, if the caller named them."""
        if grad_reduce not in ("sum", "mean"):
            raise ValueError(
                f"grad_reduce is {grad_reduce!r}, but must be 'sum' if you sum the gradients, "
                "or 'mean' if DDP or FSDP averages them"
            )
        self.peers, self.counterparts, self.grad_reduce = peers, counterparts, grad_reduce
        self._check_apart("data_parallel", counterparts)
        self.stage_peers, self.device = Peers(), torch.device("cpu")
        self.replicas = Replicas.named(peers, counterparts or Peers())
        # Replicas are "unknown" if the world has room for some, and neither the caller nor a wrapper tells.
        self.knows_replicas: Literal["certain", "from wrapper", "unknown"] = "certain"
        self._ddps: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()

    def __deepcopy__(self, memo: object) -> "Surroundings":
        return self

    @property
    def scale(self) -> int:
        """Of a rank's share. With replicas from a wrapper, the counts are means, which does the rest."""
        if self.grad_reduce == "sum":
            return 1
        return self.peers.degree if self.knows_replicas == "from wrapper" else self.replicas.ranks

    @property
    def salt(self) -> int:
        """It differs between ranks with different tokens or layers, but not across tensor parallelism."""
        return (self.stage_peers.rank << 40) + ((self.replicas.index or 0) << 20) + self.peers.rank

    def why_unknown(self) -> str:
        return (
            f"the world has {dist.get_world_size()} ranks, and no DDP or FSDP around this model tells "
            f"whether the others are replicas of this group of {self.peers.degree}; wrap the model first, or "
            f"{NAME_REPLICAS}, which is False if there are none"
        )

    def look_for_ddp(self, model: nn.Module) -> None:
        """For one that `parallelize` was not given. It is too slow for every step."""
        if dist.is_initialized() and not self._ddps:
            self._ddps.update(ddp_around(model))

    def check_ddp(self, ddp: Any) -> None:
        """The one that is calling the model, if any."""
        if ddp is not None:
            self._ddps.add(ddp)
            self._check_reducer(_reducer_of(ddp))

    def inspect(self, roots: Sequence[nn.Module], model: Any) -> Placement:
        """Checks what wraps the model, and finds the replicas from it. It sends nothing."""
        modules = [module for root in roots for module in root.modules()]
        if any(isinstance(module, FullyShardedDataParallel) for module in modules):
            raise NotImplementedError("FullyShardedDataParallel is not supported; use fully_shard")
        self._ddps.update(module for module in modules if isinstance(module, DistributedDataParallel))
        self.device, units = next(model.parameters()).device, []
        for group in _fsdp_groups(modules):
            mesh, divisor = group.mesh_info.mesh, getattr(group, "gradient_divide_factor", None)
            units.append(_Reducer("FSDP", _ranks_of(mesh), mesh.get_all_groups(), divisor or mesh.size()))
            self.device = group.device  # the parameters may be offloaded
        if not units and any(map(_is_managed, modules)):
            raise ValueError("FSDP wraps a module around this model; give parallelize that module")
        reducers = [*map(_reducer_of, self._ddps), *units]
        tensor_peers = self._tensor_peers(modules, {member for unit in units for member in unit.members})
        if self.counterparts is None:
            self._find_replicas(reducers, self.peers.degree * tensor_peers.degree * self.stage_peers.degree)
        for reducer in reducers:
            self._check_reducer(reducer)
        self._check_units(modules, model, bool(units))
        return Placement(self.device, tensor_peers)

    def _find_replicas(self, reducers: list[_Reducer], ranks_on_a_batch: int) -> None:
        widest = max(reducers, key=lambda reducer: len(reducer.members), default=None)
        if widest and len(widest.members) > 1 and set(widest.members) - set(self.peers.members):
            self.replicas = Replicas.under(self.peers, tuple(map(peers_of, widest.groups)), widest.members)
            self.knows_replicas = "from wrapper"
        else:
            self.replicas = Replicas.named(self.peers, Peers())
            has_room = dist.is_initialized() and dist.get_world_size() >= 2 * ranks_on_a_batch
            self.knows_replicas = "unknown" if has_room and widest is None else "certain"

    def _tensor_peers(self, modules: list[nn.Module], of_fsdp: set[int]) -> Peers:
        tensors = (x for module in modules for x in module.parameters(recurse=False))
        for mesh in {x.device_mesh for x in tensors if isinstance(x, DTensor)}:
            peers = peers_of(mesh.get_group(mesh.ndim - 1))
            if peers.degree > 1 and not of_fsdp.issuperset(peers.members):
                self._check_apart("tensor parallelism", peers)
                return peers
        return Peers()

    def _check_units(self, modules: list[nn.Module], model: Any, sees_fsdp: bool) -> None:
        head = model.get_output_embeddings()
        if any(isinstance(x, FSDPModule) for x in ([] if head is None else list(head.modules())[1:])):
            raise NotImplementedError(
                "ranks call the head's parts unequally often; give fully_shard the whole head"
            )
        for module in modules if sees_fsdp and self.grad_reduce == "mean" and self.replicas.ranks > 1 else ():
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

    def _check_reducer(self, reducer: _Reducer) -> None:
        name, members, _, divisor = reducer
        spans_group = self.peers.degree > 1 and set(self.peers.members) <= set(members)
        if self.grad_reduce == "sum":
            if (spans_group or self.replicas.degree > 1) and divisor not in (None, 1):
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
        elif len(members) != self.replicas.ranks:
            raise ValueError(
                f"{name} averages over {len(members)} ranks, but the loss is scaled for "
                f"{self.replicas.ranks}; wrap the model before cp.shard, with the ranks that parallelize has"
            )


def _reducer_of(ddp: Any) -> _Reducer:
    members = dist.get_process_group_ranks(ddp.process_group)
    averages = all(is_pytorchs(hook) for hook, _ in ddp._comm_hooks)
    return _Reducer("DDP", members, [ddp.process_group], len(members) if averages else None)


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
