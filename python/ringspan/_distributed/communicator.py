"""A communicator is a group of ranks, with the few operations that the package needs of them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ringspan._distributed.call_log import CallLog
from ringspan._distributed.nodes import Nodes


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

    @property
    def log(self) -> CallLog | None:
        """None if nothing could release the ranks once their calls differ. They then compare every call."""
        return None

    @property
    def nodes(self) -> Nodes | None:
        """None until the group's first consistency check."""
        return None

    def learn_nodes(self, names: Sequence[int]) -> None:
        """Takes every rank's `node_name`."""

    def check_device(self, device: torch.device) -> None:
        """Raises if the group cannot send tensors of this device."""

    def open(self, device: torch.device) -> None:
        """Collective: gets the group ready for transfers, once a consistency check has passed."""

    def lend(self, workspace: Tensor) -> Tensor:
        """Returns the workspace in the form whose slices `start` takes. The caller must wait for all of
        their transfers before it drops either."""
        return workspace

    def start(self, transfers: Sequence[Transfer], tag: int) -> Sequence[Work]:
        """Starts the transfers as one exchange, and returns what to wait for. Where the transport has tags,
        they match only transfers with the same one."""
        raise AssertionError("a single rank transfers nothing")

    def put_nan_if_aborted(self, results: Sequence[Tensor]) -> None:
        """Puts NaN into every token of the results, if waiting for their transfers has ended in an abort.
        Each is [batch, heads, tokens, width]."""

    def all_gather(self, data: Tensor) -> Tensor:
        """Returns every rank's `data`, stacked."""
        return data[None]

    def all_reduce(self, data: Tensor) -> Tensor:
        """Returns the sum of every rank's `data`. It may overwrite `data`."""
        return self.all_gather(data).sum(0)

    def all_gather_ints(self, values: Sequence[int]) -> list[list[int]]:
        """Returns every rank's 64-bit integers. All ranks pass equally many. It waits for the other ranks'
        hosts, but for no GPU."""
        return [list(values)]
