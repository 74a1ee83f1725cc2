"""ringspan's own copy of a process group, for attention's transfers.

A NCCL communicator carries out its operations in order, on one stream. So on the caller's group, keys would
queue behind FSDP's all-gathers. And a copy can be aborted when the ranks' calls differ, which leaves the
caller's group usable. Only the group's own ranks take part in making it, and PyTorch does not register it.
"""

import contextlib
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from ringspan._device import host_buffer

_UNUSED_TAG = 0
_CLOSING_SECONDS = 60


class Channel:
    def __init__(self, store: Store, rank: int, degree: int) -> None:
        self._store, self._rank, self._degree = store, rank, degree
        self.group = dist.ProcessGroup(store, rank, degree)
        self.backends: dict[str, Any] = {}  # by the type of device
        # 1, or NaN once the channel is aborted. A GPU copies it after its transfers, whenever that is.
        self.soundness = torch.ones((), device="cpu")

    def add_gloo(self, timeout: timedelta) -> None:
        gloo = dist.ProcessGroupGloo(PrefixStore("gloo", self._store), self._rank, self._degree, timeout)
        self._add("cpu", dist.ProcessGroup.BackendType.GLOO, gloo)

    def add_nccl(self, device: torch.device, timeout: timedelta) -> None:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        options.is_high_priority_stream = True  # so that a transfer starts ahead of the queued thread blocks
        nccl = dist.ProcessGroupNCCL(PrefixStore("nccl", self._store), self._rank, self._degree, options)
        nccl.eager_connect_single_device(device)  # it takes all ranks, and some may have nothing to transfer
        self._gpu, self.soundness = device, host_buffer((), torch.float32, device).fill_(1)
        self._add("cuda", dist.ProcessGroup.BackendType.NCCL, nccl)

    def _add(self, device_type: str, kind: Any, backend: Any) -> None:
        self.group._register_backend(torch.device(device_type), kind, backend)
        self.backends[device_type] = backend

    def abort(self) -> None:
        """Ends all transfers, from any thread. Those over gloo raise. Those over NCCL just stop."""
        self.soundness.fill_(torch.nan)
        if nccl := self.backends.pop("cuda", None):
            nccl.abort()
        # gloo's own abort does nothing, but it closes all connections when a receive times out.
        for peer in range(self._degree) if "cpu" in self.backends else ():
            with contextlib.suppress(RuntimeError):
                if peer != self._rank:
                    nothing = torch.empty(1, device="cpu")
                    self.backends["cpu"].recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        """NCCL's shutdown would wait for ever for a rank that has failed. So this gives the GPU some time for
        the transfers that are still queued, and then aborts."""
        if nccl := self.backends.pop("cuda", None):
            deadline = time.monotonic() + _CLOSING_SECONDS
            while not torch.cuda.current_stream(self._gpu).query() and time.monotonic() < deadline:
                time.sleep(0.01)
            nccl.abort()
