"""ringspan's own GPU kernels, on PyTorch's current stream and in its memory. See src/cuda/device.h."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan._backends.interface import Compute, Job
from ringspan._native import HAS_GPU_KERNELS, CData, check, copy_of, create, ffi, lib, pointer_to
from ringspan._planning.steps import Step


class _WorkLists(NamedTuple):
    """A pass's work lists for one kernel."""

    on_host: CData  # an rsp_gpu_pass
    on_gpu: Tensor


@functools.cache
def _gpu_of(device: torch.device) -> CData:
    if not HAS_GPU_KERNELS:
        raise NotImplementedError(
            "this ringspan was built without them; install it again with nvcc (12.8 or later) on the PATH"
        )
    if lib.rsp_py_gpu_is_emulated():
        if device.type != "cpu":
            raise NotImplementedError("the emulator takes CPU tensors")
    elif device.type != "cuda" or torch.version.hip:
        raise NotImplementedError("they run on NVIDIA GPUs")
    return create("rsp_gpu", lib.rsp_py_gpu_create, device.index or 0, destroy=lib.rsp_py_gpu_destroy)


def missing_support(device: torch.device) -> str | None:
    try:
        _gpu_of(device)
    except NotImplementedError as error:
        return f"kernels for {device} ({error})"
    return None


def is_proven(device: torch.device) -> bool:
    """Whether the kernels have passed `make test-gpu` on this architecture, and were no slower than
    PyTorch's."""
    return missing_support(device) is None and bool(lib.rsp_py_gpu_is_proven(_capability(device)))


def architecture(device: torch.device) -> str:
    return f"sm_{_capability(device)}"


def _capability(device: torch.device) -> int:
    return int(lib.rsp_py_gpu_capability(_gpu_of(device)))


def _stream_of(device: torch.device) -> int:
    return 0 if device.type == "cpu" else int(torch.cuda.current_stream(device).cuda_stream)


def _made_current(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "cpu" else torch.cuda.device(device)


class _GpuCall:
    """A job as the C library's GPU device takes it."""

    def __init__(self, job: Job) -> None:
        self.job, self.stream = job, _stream_of(job.device)
        self.call, self.gpu = job.as_c_call(), _gpu_of(job.device)  # kept alive for the struct below
        self.pointer = ffi.new(
            "rsp_py_gpu_call *",
            {
                "call": self.call,
                "gpu": self.gpu,
                "reserved_sms": job.reserved_sms,
                "deterministic": torch.are_deterministic_algorithms_enabled(),
            },
        )
        # Each stream gets its own copy, since PyTorch's allocator tracks only the stream that made a tensor.
        key = job.device, self.stream, lib.rsp_py_gpu_kernel(self.pointer)
        if key not in job.steps.prepared:
            job.steps.prepared[key] = self._make_work_lists()
        self.work_lists: _WorkLists = job.steps.prepared[key]

    def _make_work_lists(self) -> _WorkLists:
        made = create(
            "rsp_gpu_pass", lib.rsp_py_gpu_pass_create, self.pointer, destroy=lib.rsp_py_gpu_pass_destroy
        )
        size = ffi.new("int64_t *")
        tables = lib.rsp_py_gpu_tables(made, size)
        return _WorkLists(made, copy_of(tables, torch.uint8, size[0]).to(self.job.device, non_blocking=True))


def prepare(job: Job) -> int:
    call = _GpuCall(job)
    return int(lib.rsp_py_gpu_workspace_bytes(call.pointer, call.work_lists.on_host))


def start(job: Job) -> Compute:
    call = _GpuCall(job)
    memory = pointer_to(call.work_lists.on_gpu), pointer_to(job.workspace)
    stream = ffi.cast("void *", call.stream)

    def compute(step: Step) -> None:
        with _made_current(job.device):
            check(lib.rsp_py_gpu_compute(call.pointer, call.work_lists.on_host, *memory, stream, step.number))

    return compute
