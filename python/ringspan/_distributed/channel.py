"""ringspan's own copy of a process group, for attention's transfers.

A NCCL communicator carries out its operations in order, on one stream. So on the caller's group, keys would
queue behind FSDP's all-gathers. And a copy can be aborted when the ranks' calls differ, which leaves the
caller's group usable. Only the group's own ranks take part in making it, and PyTorch does not register it.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from ringspan import _device

_UNUSED_TAG = 0
_GRACE_SECONDS = 60  # for the GPU to finish transfers that are sound
_MOST_QUEUED_PASSES = 4096


class Channel:
    def __init__(self, store: Store, rank: int, degree: int) -> None:
        self._store, self._rank, self._degree = store, rank, degree
        self.group = dist.ProcessGroup(store, rank, degree)
        self.backends: dict[str, Any] = {}  # by the type of device
        self._one_or_nan = _one(torch.device("cpu"))  # NaN once the channel is aborted
        self._is_in_a_graph = False
        self._pass_ends: deque[tuple[int, torch.Event]] = deque(maxlen=_MOST_QUEUED_PASSES)

    def add_gloo(self, timeout: timedelta) -> None:
        gloo = dist.ProcessGroupGloo(PrefixStore("gloo", self._store), self._rank, self._degree, timeout)
        self._add("cpu", dist.ProcessGroup.BackendType.GLOO, gloo)

    def add_nccl(self, device: torch.device, timeout: timedelta) -> None:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        options.is_high_priority_stream = True  # so that a transfer starts ahead of the queued thread blocks
        nccl = dist.ProcessGroupNCCL(PrefixStore("nccl", self._store), self._rank, self._degree, options)
        nccl.eager_connect_single_device(device)  # it takes all ranks, and some may have nothing to transfer
        self._gpu, self._one_or_nan = device, _one(device)
        self._add("cuda", dist.ProcessGroup.BackendType.NCCL, nccl)

    def _add(self, device_type: str, kind: Any, backend: Any) -> None:
        self.group._register_backend(torch.device(device_type), kind, backend)
        self.backends[device_type] = backend

    def end_pass_on_gpu(self, call: int, results: Sequence[Tensor]) -> None:
        """An aborted NCCL transfer just ends, and leaves garbage. So after its transfers, whenever that is,
        the GPU copies a number from the host and multiplies every token's first column by it."""
        device = results[0].device
        one_or_nan = self._one_or_nan.to(device, non_blocking=True)
        for x in results:
            x[:, 0, :, 0].mul_(one_or_nan)
        if _device.is_capturing(device):
            self._is_in_a_graph = True
        else:
            self._pass_ends.append((call, torch.cuda.current_stream(device).record_event()))

    def abort(self, last_sound_call: int, store: Store) -> None:
        """Ends all later transfers, from another thread and with that thread's client of the store."""
        self._abort_gloo()
        with contextlib.suppress(RuntimeError):
            # The GPU may still be at work on the step before, whose update must not be lost.
            for event in [event for call, event in list(self._pass_ends) if call <= last_sound_call][-1:]:
                _wait_a_while(event.query)
        self._one_or_nan.fill_(torch.nan)
        if nccl := self.backends.pop("cuda", None):
            with contextlib.suppress(RuntimeError):  # one rank's abort can give another garbage
                store.add("aborting", 1)
                _wait_a_while(lambda: store.add("aborting", 0) == self._degree)
            nccl.abort()

    def _abort_gloo(self) -> None:
        """gloo's own abort does nothing, but it closes all connections when a receive times out."""
        for peer in range(self._degree) if "cpu" in self.backends else ():
            with contextlib.suppress(RuntimeError):
                if peer != self._rank:
                    nothing = torch.empty(1, device="cpu")
                    self.backends["cpu"].recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """NCCL's shutdown would wait for ever for a rank that has failed. So this gives the GPU some time for
        the transfers that are still queued, and then aborts. That in turn would wait for every CUDA graph
        that has used the communicator to be deleted, so such a one is left to PyTorch."""
        if not self._is_in_a_graph and (nccl := self.backends.pop("cuda", None)):
            _wait_a_while(torch.cuda.current_stream(self._gpu).query)
            nccl.abort()


def _one(device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or another thread could not write to it
        return _device.host_buffer((), torch.float32, device).fill_(1)


def _wait_a_while(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.01)
