"""The C library's CPU kernels. They work on the caller's memory, with as many threads as PyTorch uses."""

import os
import threading

import torch

from ringspan._backends.interface import Compute, Job
from ringspan._native import CData, create, ffi, lib, pointer_to, text_of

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


def prepare(job: Job) -> int:
    _thread_pool()
    return job.steps.workspace_bytes


def start(job: Job) -> Compute:
    call, pool, workspace = job.as_c_call(), _thread_pool(), pointer_to(job.workspace)
    return lambda step: lib.rsp_py_compute(pool, call, workspace, step.number)
