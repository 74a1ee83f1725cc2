"""The communicator of a `torch.distributed` process group."""

import multiprocessing.util
import secrets
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import dlpack

from ringspan._distributed.call_log import CallLog
from ringspan._distributed.channel import Channel
from ringspan._distributed.communicator import Communicator, Transfer, Work
from ringspan._distributed.messages import StoreGather, start_each, start_together
from ringspan._distributed.monitor import Monitor
from ringspan._distributed.nodes import Nodes, numbered

_CHECK_TAG = 0x5253  # keeps our messages apart from the caller's own on the same group
_FIRST_CALL_TAG = 1 << 30
_NCCL_SMS = 8  # NCCL's sends and receives are kernels, which need multiprocessors of their own
_ABORTABLE = {("cpu", "gloo"), ("cuda", "nccl"), ("cuda", "gloo")}  # the last is never used


class _Shared:
    """What all communicators of one process group share. It may start anew after a mismatch."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.log = CallLog()
        self.groups_store: Store | None = None  # kept until the monitor has ended, as it may be the server
        self.store: Store | None = None
        self.gather: StoreGather | None = None
        self.channel: Channel | None = None
        self.monitor: Monitor | None = None
        # Unlike a handler of atexit, this also runs in a forked child of multiprocessing.
        self.close = multiprocessing.util.Finalize(group, self._close, exitpriority=0)

    def _close(self) -> None:
        if self.monitor is not None:
            self.monitor.end()
        if self.channel is not None:
            self.channel.close()


_shared: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Shared]" = weakref.WeakKeyDictionary()
_nodes: "weakref.WeakKeyDictionary[dist.ProcessGroup, Nodes]" = weakref.WeakKeyDictionary()


class GroupCommunicator(Communicator):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.degree = group, group.rank(), group.size()
        self.members = tuple(dist.get_process_group_ranks(group))
        config = dist.get_backend_config(group)
        self.backends = {name: backend for name, backend in (part.split(":") for part in config.split(","))}
        self.on_gpus = self.backends.get("cuda", "gloo") != "gloo"
        self.reserved_sms = _NCCL_SMS if self.on_gpus else 0
        self._gathers_by_store = "cpu" not in self.backends
        self._has_channel = self.backends.items() <= _ABORTABLE
        self._has_log = self._has_channel or self.backends.get("cpu") == "fake"  # which has no peer to differ

    @property
    def _state(self) -> _Shared:
        if self.group not in _shared:
            _shared[self.group] = _Shared(self.group)
        return _shared[self.group]

    @property
    def log(self) -> CallLog | None:
        if self._state.log.may_start_anew:
            _shared.pop(self.group).close()
        return self._state.log if self._has_log else None

    @property
    def nodes(self) -> Nodes | None:
        return _nodes.get(self.group)

    def learn_nodes(self, names: Sequence[int]) -> None:
        if self.group not in _nodes:
            _nodes[self.group] = numbered(names)

    def check_device(self, device: torch.device) -> None:
        if not (self.on_gpus if device.type == "cuda" else device.type in self.backends):
            wanted = "NCCL" if device.type == "cuda" else "gloo"
            raise ValueError(f"this process group cannot send {device.type} tensors; they need {wanted}")

    def open(self, device: torch.device) -> None:
        if not self._has_channel:
            return
        state, store = self._state, self._own_store()
        if state.channel is None:
            state.channel = channel = Channel(store, self.rank, self.degree)
            if "cpu" in self.backends:
                channel.add_gloo(self._timeout("cpu"))
            gather, client = state.gather, cast(Any, store).clone()

            def abort(last_sound_call: int) -> None:
                if gather is not None:
                    gather.interrupt(client)
                channel.abort(last_sound_call, client)

            state.monitor = Monitor(state.log, client, self.rank, self.degree, abort)
        if device.type == "cuda" and self.on_gpus:
            if "cuda" not in state.channel.backends:
                state.channel.add_nccl(device, self._timeout("cuda"))
            state.channel.backends["cuda"].set_timeout(self._timeout("cuda"))

    def _own_store(self) -> Store:
        """Collective the first time. torchrun's store outlasts a restart, so our keys have a random prefix.
        They also have a client of their own, so that waiting for them holds up no other thread."""
        state = self._state
        if state.store is None:
            own = torch.tensor(
                secrets.randbits(62), device="cpu" if "cpu" in self.backends else self._a_device
            )
            prefix = f"ringspan/{int(self.all_gather(own)[0])}"
            state.groups_store = self.group.get_group_store()
            state.store = PrefixStore(prefix, cast(Any, state.groups_store).clone())
        return state.store

    @property
    def _a_device(self) -> str:
        return next(iter(self.backends))

    def _timeout(self, device_type: str) -> timedelta:
        """The group's timeout as it is now, since trainers lower it after their first step. 0 is the
        backend's own."""
        if self.backends[device_type] not in ("gloo", "nccl"):
            return timedelta()
        backend: Any = self.group._get_backend(torch.device(device_type))
        return cast(timedelta, backend.options._timeout)

    def _start(self, transfers: Sequence[Transfer], tag: int) -> Sequence[Work]:
        channel, device = self._state.channel, transfers[0].data.device
        group = self.group if channel is None else channel.group
        if device.type != "cpu" and group._get_backend(device).supports_coalescing:
            return start_together(group, transfers)
        return start_each(group, self.members, transfers, tag, self._timeout(device.type))

    def lend(self, workspace: Tensor) -> Tensor:
        """NCCL's sends and receives call recordStream on their tensors. PyTorch's allocator would then keep
        each layer's workspace until the GPU has caught up with the host. It skips memory that it does not
        take for its own, as after DLPack. That is safe because the caller's stream waits for every
        transfer."""
        return workspace if workspace.is_cpu else dlpack.from_dlpack(dlpack.to_dlpack(workspace))  # type: ignore[attr-defined]

    def start(self, transfers: Sequence[Transfer], tag: int) -> Sequence[Work]:
        return self._start(
            transfers, _FIRST_CALL_TAG + tag % _FIRST_CALL_TAG if self._has_channel else _CHECK_TAG
        )

    def put_nan_if_aborted(self, results: Sequence[Tensor]) -> None:
        if not results[0].is_cpu and (state := self._state).channel is not None:
            state.channel.end_pass_on_gpu(state.log.count, results)

    def all_gather(self, data: Tensor) -> Tensor:
        everyone = data.new_empty(self.degree, *data.shape)
        dist.all_gather(list(everyone), data, self.group)
        return everyone

    def all_reduce(self, data: Tensor) -> Tensor:
        dist.all_reduce(data, group=self.group)
        return data

    def all_gather_ints(self, values: Sequence[int]) -> list[list[int]]:
        if self._gathers_by_store:
            state, store = self._state, self._own_store()
            state.gather = state.gather or StoreGather(store, self.rank, self.members)
            return state.gather(values, self._timeout(self._a_device) or cast(Any, store).timeout)
        # Each pair of ranks talks directly, so that every rank can name one that does not answer.
        rows = torch.tensor([values] * self.degree, dtype=torch.int64, device="cpu")
        others, by_rank = [peer for peer in range(self.degree) if peer != self.rank], rows.unbind()
        receives = [Transfer(False, peer, by_rank[peer]) for peer in others]
        for work in self._start(
            receives + [Transfer(True, peer, by_rank[self.rank]) for peer in others], _CHECK_TAG
        ):
            work.wait()
        return rows.tolist()


def communicator_of(group: "dist.ProcessGroup | DeviceMesh | Communicator | None") -> Communicator:
    if group is None or isinstance(group, Communicator):
        return group or Communicator()
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"the mesh has {group.ndim} dimensions; pass the one to split over, as mesh['cp']"
            )
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a process group that has this rank, a 1-D mesh or None, not {group!r}"
        )
    return GroupCommunicator(group) if group.size() > 1 else Communicator()
