"""The C library's CPU kernels. They work on the caller's memory, with as many threads as PyTorch uses."""

import os
import threading
from collections.abc import Sequence

import torch

from ringspan._backends.interface import Job, Kind, Started
from ringspan._native import CData, create, ffi, lib, pointer_to, text_of
from ringspan._planning.steps import Pass

_of_this_thread = threading.local()


def _thread_pool() -> CData:
    """An rsp_cpu serves one caller at a time, so each calling thread has its own. A forked child needs a new
    one too, since it has none of the pool's threads."""
    key = os.getpid(), torch.get_num_threads()
    if getattr(_of_this_thread, "key", None) != key:
        _of_this_thread.pool = create("rsp_cpu", lib.rsp_cpu_create, key[1], ffi.NULL)
        _of_this_thread.key = key
    return _of_this_thread.pool


def instruction_set(device: torch.device) -> str:
    return text_of(lib.rsp_cpu_isa(_thread_pool()))


def prepare(passes: Sequence[tuple[Pass, Kind]]) -> None:
    """The CPU kernels read the plan as it is."""


def start(job: Job) -> Started:
    workspace = job.new_workspace(job.steps.workspace_bytes)
    arguments = _thread_pool(), job.as_c_call(), pointer_to(workspace)
    return Started(workspace, lambda steps: lib.rsp_py_compute(*arguments, steps.start, steps.stop))
