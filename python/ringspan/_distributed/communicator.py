"""A communicator is a group of ranks, with the few operations that the package needs of
`torch.distributed`."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

_TAG = 0x5253  # keeps our messages apart from the caller's own on the same group
_NCCL_SMS = 8  # NCCL's sends and receives are kernels, which need multiprocessors of their own


class Transfer(NamedTuple):
    sending: bool
    peer: int
    data: Tensor


class Work(Protocol):
    def wait(self) -> object: ...


class Communicator:
    """The interface, and also the communicator of a single rank. Subclasses reach other ranks."""

    rank, degree = 0, 1
    members: tuple[int, ...] = ()  # the group's global ranks
    on_gpus = False
    reserved_sms = 0  # the multiprocessors that a persistent kernel must leave free for transfers

    def check_device(self, device: torch.device) -> None:
        """Raises if the group cannot send tensors of this device."""

    def open(self, device: torch.device) -> None:
        """Collective: gets the group ready for transfers, once the consistency check has passed."""

    def start(self, transfers: Sequence[Transfer]) -> list[list[Work]]:
        """Starts the transfers as one batch. For each of them, it returns the works to wait for."""
        raise AssertionError("a single rank transfers nothing")

    def all_gather(self, data: Tensor) -> Tensor:
        """Returns every rank's `data`, stacked."""
        return data[None]

    def all_reduce(self, data: Tensor) -> Tensor:
        """Returns the sum of every rank's `data`. It may overwrite `data`."""
        return self.all_gather(data).sum(0)

    def all_gather_ints(self, values: Sequence[int]) -> list[list[int]]:
        """Returns every rank's 64-bit integers on the host. All ranks pass equally many."""
        return [list(values)]


def _lost(peers: Sequence[int], error: RuntimeError) -> RuntimeError:
    """Names the lost ranks, since gloo's error gives an address at most. If there are several, some may have
    ended only because they lost another."""
    names = " and ".join(f"rank {peer}" for peer in peers)
    return type(error)(f"rank {dist.get_rank()} has lost {names} (ended, or not answering): {error}")


class _Message(NamedTuple):
    work: Any
    peer: int  # a global rank
    timeout: timedelta

    def wait(self) -> None:
        try:
            self.work.wait(self.timeout)
        except RuntimeError as error:
            raise _lost([self.peer], error) from error


class GroupCommunicator(Communicator):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.degree = group, group.rank(), group.size()
        self.members = tuple(dist.get_process_group_ranks(group))
        config = dist.get_backend_config(group)
        self.backends = {name: backend for name, backend in (part.split(":") for part in config.split(","))}
        self.on_gpus = self.backends.get("cuda", "gloo") != "gloo"
        self.reserved_sms = _NCCL_SMS if self.on_gpus else 0

    def check_device(self, device: torch.device) -> None:
        if not (self.on_gpus if device.type == "cuda" else device.type in self.backends):
            wanted = "NCCL" if device.type == "cuda" else "gloo"
            raise ValueError(f"this process group cannot send {device.type} tensors; they need {wanted}")

    def open(self, device: torch.device) -> None:
        # All ranks must be in a group's first NCCL call, and some may have nothing to transfer.
        if device.type == "cuda" and "cpu" in self.backends:
            self.all_gather(torch.empty(1, device=device))

    def _timeout(self) -> timedelta:
        """The group's timeout as it is now. Trainers lower it after their first step, and gloo's sends and
        receives would go on using the old one."""
        if self.backends["cpu"] != "gloo":
            return timedelta()  # the backend's own
        backend: Any = self.group._get_backend(torch.device("cpu"))
        return cast(timedelta, backend.options._timeout)

    def _start_each(self, transfers: Sequence[Transfer]) -> list[_Message]:
        messages, errors, timeout = [], {}, self._timeout()
        for sending, peer, data in transfers:
            try:
                work = (self.group.send if sending else self.group.recv)([data], peer, _TAG)
                messages.append(_Message(work, self.members[peer], timeout))
            except RuntimeError as error:
                errors[self.members[peer]] = error
        if errors:
            raise _lost(sorted(errors), errors[min(errors)])
        return messages

    def start(self, transfers: Sequence[Transfer]) -> list[list[Work]]:
        if all(transfer.data.is_cpu for transfer in transfers):
            return [[message] for message in self._start_each(transfers)]
        operations = [
            dist.P2POp(dist.isend if sending else dist.irecv, data, group=self.group, group_peer=peer)
            for sending, peer, data in transfers
        ]
        works: list[Any] = dist.batch_isend_irecv(operations)
        return [[work] for work in works] if len(works) == len(transfers) else [works] * len(transfers)

    def all_gather(self, data: Tensor) -> Tensor:
        everyone = data.new_empty(self.degree, *data.shape)
        dist.all_gather(list(everyone), data, self.group)
        return everyone

    def all_reduce(self, data: Tensor) -> Tensor:
        dist.all_reduce(data, group=self.group)
        return data

    def all_gather_ints(self, values: Sequence[int]) -> list[list[int]]:
        if "cpu" in self.backends:
            # Each pair of ranks talks directly, so that every rank can name one that does not answer.
            rows = torch.tensor([values] * self.degree, dtype=torch.int64, device="cpu")
            others = [peer for peer in range(self.degree) if peer != self.rank]
            receives = [Transfer(False, peer, rows[peer]) for peer in others]
            for message in self._start_each(
                receives + [Transfer(True, peer, rows[self.rank]) for peer in others]
            ):
                message.wait()
            return rows.tolist()
        # With a stream of its own, the host waits for earlier transfers but not for the kernels queued since.
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            return self.all_gather(torch.tensor(values, dtype=torch.int64, device="cuda")).tolist()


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
