"""Works with a GPU's tensors without making the host wait for it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def is_real_gpu(device: torch.device) -> bool:
    """Fake tensors may name a GPU that has never been used."""
    return device.type == "cuda" and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if is_real_gpu(device) else nullcontext()


def host_buffer(shape: torch.Size | tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory on the host from which a copy to `device` only has to be queued. PyTorch keeps pinned memory
    from other uses until such a copy has ended."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=is_real_gpu(device))


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`. The caller may write to `x` right afterwards."""
    if not x.is_cpu or device.type == "cpu":
        return x.to(device)
    if not torch.compiler.is_compiling():
        x = host_buffer(x.shape, x.dtype, device).copy_(x)
    return x.to(device, non_blocking=True)


def is_capturing(device: torch.device) -> bool:
    """Whether work on this device goes into a CUDA graph."""
    return is_real_gpu(device) and torch.cuda.is_current_stream_capturing()


def may_read(x: Tensor) -> bool:
    """Whether the host can look at the values without waiting for a device."""
    return x.is_cpu
