"""The parallel state of a model: its communicators, and whether its wrappers fit how its loss is scaled."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ringspan._distributed.communicator import Communicator
from ringspan._distributed.group import communicator_of
from ringspan._parallelism.replicas import NAME_REPLICAS, Replicas, ddp_around


class Placement(NamedTuple):
    device: torch.device
    tp_comm: Communicator


class _Reducer(NamedTuple):
    """What reduces gradients: DDP, or one unit of FSDP."""

    name: str
    members: list[int]
    groups: list[dist.ProcessGroup]  # one for each dimension of its mesh
    divisor: float | None  # None under a communication hook of the user's, which may reduce in any way


class ParallelState:
    """cp, dp, tp and pp stand for context, data, tensor and pipeline parallelism."""

    def __init__(self, cp_comm: Communicator, dp_comm: Communicator | None, grad_reduce: str) -> None:
        """`dp_comm` is None unless the caller has named the replicas."""
        if grad_reduce not in ("sum", "mean"):
            raise ValueError(
                f"grad_reduce is {grad_reduce!r}, but must be 'sum' if you sum the gradients, "
                "or 'mean' if DDP or FSDP averages them"
            )
        self.cp_comm, self.dp_comm, self.grad_reduce = cp_comm, dp_comm, grad_reduce
        self._check_apart("data_parallel", dp_comm)
        self.pp_comm, self.device = Communicator(), torch.device("cpu")
        self.replicas = Replicas.named(cp_comm, dp_comm or Communicator())
        # Replicas are "unknown" if the world has room for some, and neither the caller nor a wrapper names
        # any.
        self.knows_replicas: Literal["certain", "from wrapper", "unknown"] = "certain"
        self._ddps: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._units: list[tuple[Any, list[int]]] = []  # FSDP's groups of parameters, each with its ranks
        self._tp_comm = Communicator()

    def __deepcopy__(self, memo: object) -> "ParallelState":
        return self

    @property
    def scale(self) -> int:
        """What a rank's share of the loss is multiplied by. For replicas that were found from a wrapper, the
        count of targets is their mean, which already accounts for their number."""
        if self.grad_reduce == "sum":
            return 1
        return self.cp_comm.degree if self.knows_replicas == "from wrapper" else self.replicas.ranks

    @property
    def has_fsdp(self) -> bool:
        return bool(self._units)

    @property
    def salt(self) -> int:
        """Seeds this rank's own random draws. It differs between ranks with different tokens or layers, but
        not across tensor parallelism. Its lowest bits are the rank in the group."""
        return (self.pp_comm.rank << 40) + ((self.replicas.index or 0) << 20) + self.cp_comm.rank

    def why_unknown(self) -> str:
        return (
            f"the world has {dist.get_world_size()} ranks, and no DDP or FSDP around this model tells "
            f"whether the others are replicas of this group of {self.cp_comm.degree}; wrap the model first, "
            f"or {NAME_REPLICAS}, which is False if there are none"
        )

    def look_for_ddp(self, model: nn.Module) -> None:
        """Finds a DDP wrapper that `parallelize` was not given. This is too slow to do at every step."""
        if dist.is_initialized() and not self._ddps:
            self._ddps.update(ddp_around(model))

    def check_ddp(self, ddp: Any) -> None:
        """Checks the DDP wrapper that is calling the model, if there is one."""
        if ddp is not None:
            self._ddps.add(ddp)
            self._check_reducer(_reducer_of(ddp))

    def inspect(self, roots: Sequence[nn.Module], model: Any) -> Placement:
        """Checks what wraps the model, and finds the replicas from it. It sends nothing."""
        modules = [module for root in roots for module in root.modules()]
        if any(isinstance(module, FullyShardedDataParallel) for module in modules):
            raise NotImplementedError("FullyShardedDataParallel is not supported; use fully_shard")
        self._ddps.update(module for module in modules if isinstance(module, DistributedDataParallel))
        self._units = [(group, _ranks_of(group.mesh_info.mesh)) for group in _fsdp_groups(modules)]
        if not self._units and any(map(_is_managed, modules)):
            raise ValueError("FSDP wraps a module around this model; give parallelize that module")
        self._tp_comm = self._find_tp_comm(modules, {member for _, ranks in self._units for member in ranks})
        placement = self.inspect_again(model)
        self._check_units(modules, model, bool(self._units))
        return placement

    def inspect_again(self, model: Any) -> Placement:
        """The same for a model whose modules have not changed. Its wrappers' settings still may have."""
        # Under FSDP, the parameters may be offloaded.
        self.device = self._units[-1][0].device if self._units else next(model.parameters()).device
        # Most units have the same mesh and divisor.
        distinct = {
            (id(group.mesh_info.mesh), divisor): (group.mesh_info.mesh, ranks, divisor)
            for group, ranks in self._units
            for divisor in [getattr(group, "gradient_divide_factor", None)]
        }
        reducers = list(map(_reducer_of, self._ddps)) + [
            _Reducer("FSDP", ranks, mesh.get_all_groups(), divisor or len(ranks))
            for mesh, ranks, divisor in distinct.values()
        ]
        if self.dp_comm is None:
            self._find_replicas(reducers, self.cp_comm.degree * self._tp_comm.degree * self.pp_comm.degree)
        for reducer in reducers:
            self._check_reducer(reducer)
        return Placement(self.device, self._tp_comm)

    def _find_replicas(self, reducers: list[_Reducer], ranks_on_a_batch: int) -> None:
        widest = max(reducers, key=lambda reducer: len(reducer.members), default=None)
        if widest and len(widest.members) > 1 and set(widest.members) - set(self.cp_comm.members):
            self.replicas = Replicas.under(
                self.cp_comm, tuple(map(communicator_of, widest.groups)), widest.members
            )
            self.knows_replicas = "from wrapper"
        else:
            self.replicas = Replicas.named(self.cp_comm, Communicator())
            has_room = dist.is_initialized() and dist.get_world_size() >= 2 * ranks_on_a_batch
            self.knows_replicas = "unknown" if has_room and widest is None else "certain"

    def _find_tp_comm(self, modules: list[nn.Module], of_fsdp: set[int]) -> Communicator:
        tensors = (x for module in modules for x in module.parameters(recurse=False))
        for mesh in {x.device_mesh for x in tensors if isinstance(x, DTensor)}:
            comm = communicator_of(mesh.get_group(mesh.ndim - 1))
            if comm.degree > 1 and not of_fsdp.issuperset(comm.members):
                self._check_apart("tensor parallelism", comm)
                return comm
        return Communicator()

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

    def _check_apart(self, name: str, others: Communicator | None) -> None:
        if others is not None and len(set(others.members) & set(self.cp_comm.members)) > 1:
            raise ValueError(
                f"{name} and context parallelism both have ranks {self.cp_comm.members}; "
                "give each its own dimension of the mesh"
            )

    def _check_reducer(self, reducer: _Reducer) -> None:
        name, members, _, divisor = reducer
        spans_group = self.cp_comm.degree > 1 and set(self.cp_comm.members) <= set(members)
        if self.grad_reduce == "sum":
            if (spans_group or self.replicas.degree > 1) and divisor not in (None, 1):
                raise ValueError(f"grad_reduce is 'sum', but {name} averages the gradients; pass 'mean'")
        elif self.cp_comm.degree > 1 and not spans_group:
            raise ValueError(
                f"{name} averages over ranks {members}, which lack some of {list(self.cp_comm.members)}; "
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
    averages = all(is_from_pytorch(hook) for hook, _ in ddp._comm_hooks)
    return _Reducer("DDP", members, [ddp.process_group], len(members) if averages else None)


def is_from_pytorch(function: Any) -> bool:
    return str(getattr(getattr(function, "func", function), "__module__", "")).startswith("torch.")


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
