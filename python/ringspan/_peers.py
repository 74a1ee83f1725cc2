"""The other ranks: all that the package asks of `torch.distributed`."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

_TAG = 0x5253  # keeps our messages apart from the caller's own on the same group
_NCCL_SMS = 8  # its sends and receives are kernels


class Transfer(NamedTuple):
    sending: bool
    peer: int
    data: Tensor


class Work(Protocol):
    def wait(self) -> object: ...


class Peers:
    """A rank that is alone."""

    rank, degree = 0, 1
    members: tuple[int, ...] = ()  # their ranks in the world
    on_gpus = False
    reserved_sms = 0  # that a persistent kernel must leave to transfers

    def check_device(self, device: torch.device) -> None:
        """Raises if tensors there cannot travel."""

    def open(self, device: torch.device) -> None:
        """Collective, between the agreement and the first transfer."""

    def start(self, transfers: Sequence[Transfer]) -> list[list[Work]]:
        """Starts transfers as one batch, and returns what to wait for, for each."""
        raise AssertionError("a rank that is alone transfers nothing")

    def gather(self, data: Tensor) -> Tensor:
        """Every rank's `data`, stacked."""
        return data[None]

    def sum(self, data: Tensor) -> Tensor:
        """Of every rank's `data`, which it may overwrite."""
        return self.gather(data).sum(0)

    def gather_words(self, words: Sequence[int]) -> list[list[int]]:
        return [list(words)]


def _lost(peers: Sequence[int], error: RuntimeError) -> RuntimeError:
    """gloo names an address at most. Of several, some may have ended only because they lost another."""
    names = " and ".join(f"rank {peer}" for peer in peers)
    return type(error)(f"rank {dist.get_rank()} has lost {names} (ended, or not answering): {error}")


class _Message(NamedTuple):
    work: Any
    peer: int  # in the world
    timeout: timedelta

    def wait(self) -> None:
        try:
            self.work.wait(self.timeout)
        except RuntimeError as error:
            raise _lost([self.peer], error) from error


class Group(Peers):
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
            self.gather(torch.empty(1, device=device))

    def _timeout(self) -> timedelta:
        """Trainers lower it after their first step, which gloo's messages would not heed."""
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

    def gather(self, data: Tensor) -> Tensor:
        everyone = data.new_empty(self.degree, *data.shape)
        dist.all_gather(list(everyone), data, self.group)
        return everyone

    def sum(self, data: Tensor) -> Tensor:
        dist.all_reduce(data, group=self.group)
        return data

    def gather_words(self, words: Sequence[int]) -> list[list[int]]:
        if "cpu" in self.backends:
            # Each rank hears from each other itself, so that all can name one that does not come.
            rows = torch.tensor([words] * self.degree, dtype=torch.int64, device="cpu")
            others = [peer for peer in range(self.degree) if peer != self.rank]
            receives = [Transfer(False, peer, rows[peer]) for peer in others]
            for message in self._start_each(
                receives + [Transfer(True, peer, rows[self.rank]) for peer in others]
            ):
                message.wait()
            return rows.tolist()
        # On a stream of its own, the host waits for earlier transfers, but not for the kernels queued since.
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            return self.gather(torch.tensor(words, dtype=torch.int64, device="cuda")).tolist()


def peers_of(group: "dist.ProcessGroup | DeviceMesh | Peers | None") -> Peers:
    if group is None or isinstance(group, Peers):
        return group or Peers()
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
    return Group(group) if group.size() > 1 else Peers()
