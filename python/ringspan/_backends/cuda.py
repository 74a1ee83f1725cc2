"""ringspan's own GPU kernels, on PyTorch's current stream and in its memory. See src/cuda/device.h."""

import ctypes
import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan import _library
from ringspan._backends.native import call_of
from ringspan._interpreter import Compute, Job
from ringspan._library import Owned, c
from ringspan._steps import Pass, Step


class _Loaded(NamedTuple):
    """A pass's work lists for one kernel, and their copy on the GPU."""

    steps: Owned
    tables: Tensor


@functools.cache
def _describe(device: torch.device) -> Any:
    if not _library.HAS_GPU_KERNELS:
        raise NotImplementedError(
            "this ringspan was built without them; install it again with nvcc (12.8 or later) on the PATH"
        )
    if c.rsp_py_gpu_is_emulated():
        if device.type != "cpu":
            raise NotImplementedError("the emulator takes CPU tensors")
    elif device.type != "cuda" or torch.version.hip:
        raise NotImplementedError("they run on NVIDIA GPUs")
    gpu = _library.Gpu()
    _library.check(c.rsp_py_gpu_describe(device.index or 0, ctypes.byref(gpu)))
    return gpu


def absence(device: torch.device) -> str | None:
    """What keeps the kernels from running there."""
    try:
        _describe(device)
    except NotImplementedError as error:
        return f"kernels for {device} ({error})"
    return None


def is_proven(device: torch.device) -> bool:
    """Whether they have passed `make test-gpu` on this architecture, and were no slower than PyTorch's."""
    return absence(device) is None and bool(c.rsp_py_gpu_is_proven(ctypes.byref(_describe(device))))


def architecture(device: torch.device) -> str:
    return f"sm_{_describe(device).capability}"


def _stream_of(device: torch.device) -> int:
    return 0 if device.type == "cpu" else int(torch.cuda.current_stream(device).cuda_stream)


def _made_current(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "cpu" else torch.cuda.device(device)


def _load(steps: Pass, device: torch.device, settings: Any, call: Any) -> _Loaded:
    """Tables are kept for each stream, since the allocator knows only of the one that made them."""
    key = device, _stream_of(device), c.rsp_py_gpu_kernel(settings, call)
    if key not in steps.prepared:
        made = Owned(c.rsp_py_gpu_pass_destroy, c.rsp_py_gpu_pass_create, settings, call)
        tables = c.rsp_py_gpu_tables(made).contents
        on_host = _library.copy_of(tables.items, torch.uint8, tables.count)
        steps.prepared[key] = _Loaded(made, on_host.to(device, non_blocking=True))
    loaded: _Loaded = steps.prepared[key]
    return loaded


def _arguments(job: Job) -> tuple[Any, Any, _Loaded]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    settings = ctypes.pointer(_library.GpuSettings(_describe(job.device), job.reserved_sms, deterministic))
    call = ctypes.pointer(call_of(job))
    return settings, call, _load(job.steps, job.device, settings, call)


def prepare(job: Job) -> int:
    _, call, loaded = _arguments(job)
    return int(c.rsp_py_gpu_workspace_bytes(loaded.steps, call))


def start(job: Job) -> Compute:
    settings, call, loaded = _arguments(job)
    memory, stream = (loaded.tables.data_ptr(), job.workspace.data_ptr()), _stream_of(job.device)

    def compute(step: Step) -> None:
        with _made_current(job.device):
            _library.check(c.rsp_py_gpu_compute(settings, call, loaded.steps, *memory, stream, step.number))

    return compute
