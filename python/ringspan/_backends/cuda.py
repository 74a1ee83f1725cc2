"""ringspan's own GPU kernels, on PyTorch's current stream and in its memory. See src/cuda/device.h."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringspan._backends.interface import Job, Kind, Started
from ringspan._device import host_buffer
from ringspan._gpu import current_stream, gpu_of, missing_support
from ringspan._native import CData, check, create, ffi, lib, pointer_to
from ringspan._planning.steps import Pass

_ALIGNMENT = 256


class _WorkLists(NamedTuple):
    """A pass's work lists for one kernel."""

    on_host: CData  # an rsp_gpu_pass
    on_gpu: Tensor


def is_proven(device: torch.device) -> bool:
    """Whether the kernels have passed `make test-gpu` on this architecture, and were no slower than
    PyTorch's."""
    return missing_support(device) is None and bool(lib.rsp_py_gpu_is_proven(_capability(device)))


def architecture(device: torch.device) -> str:
    return f"sm_{_capability(device)}"


def _capability(device: torch.device) -> int:
    return int(lib.rsp_py_gpu_capability(gpu_of(device)))


def _gpu_call(call: CData, kind: Kind, reserved_sms: int = 0) -> CData:
    """The caller keeps `call` alive."""
    return ffi.new(
        "rsp_py_gpu_call *", (call, gpu_of(kind.device), reserved_sms, kind.switches.deterministic)
    )


def prepare(passes: Sequence[tuple[Pass, Kind]]) -> None:
    """Makes the work lists that are missing, and uploads all of them in one copy."""
    device, made = passes[0][1].device, {}
    for steps, kind in passes:
        call = kind.as_c_call(steps)
        gpu_call = _gpu_call(call, kind)
        key = device, lib.rsp_py_gpu_kernel(gpu_call)
        if key not in steps.prepared and (steps, key) not in made:
            made[steps, key] = create(
                "rsp_gpu_pass", lib.rsp_py_gpu_pass_create, gpu_call, destroy=lib.rsp_py_gpu_pass_destroy
            )
    for ((steps, key), on_host), on_gpu in zip(made.items(), _upload([*made.values()], device), strict=True):
        steps.prepared[key] = _WorkLists(on_host, on_gpu)


def _upload(passes: Sequence[CData], device: torch.device) -> Sequence[Tensor]:
    if not passes:
        return []
    sizes = ffi.new("int64_t[]", len(passes))
    tables = [lib.rsp_py_gpu_tables(each, sizes + i) for i, each in enumerate(passes)]
    spaces = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    staged = host_buffer((sum(spaces),), torch.uint8, device)
    for table, size, start in zip(tables, sizes, itertools.accumulate(spaces, initial=0), strict=False):
        ffi.memmove(ffi.cast("char *", pointer_to(staged)) + start, table, size)
    return staged.to(device, non_blocking=True).split_with_sizes(spaces)


def start(job: Job) -> Started:
    device, call = job.kind.device, job.as_c_call()
    gpu_call = _gpu_call(call, job.kind, job.reserved_sms)
    on_host, on_gpu = job.steps.prepared[device, lib.rsp_py_gpu_kernel(gpu_call)]
    workspace = job.new_workspace(lib.rsp_py_gpu_workspace_bytes(gpu_call, on_host))
    arguments = gpu_call, on_host, pointer_to(on_gpu), pointer_to(workspace), current_stream(device)

    def compute(steps: range, kept_alive: CData = call) -> None:
        check(lib.rsp_py_gpu_compute(*arguments, steps.start, steps.stop))

    return Started(workspace, compute)
