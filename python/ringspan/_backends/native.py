"""The C library's kernels, on the caller's memory and with PyTorch's number of threads."""

import ctypes
import os
import threading
from typing import Any

import torch

from ringspan import _library
from ringspan._interpreter import Compute, Job
from ringspan._library import Owned, address_of, c

_of_this_thread = threading.local()


def workers() -> Owned:
    """Threads and scratch memory. They serve one caller at a time, and a forked child has none of them."""
    key = os.getpid(), torch.get_num_threads()
    if getattr(_of_this_thread, "key", None) != key:
        _of_this_thread.workers = Owned(c.rsp_py_cpu_destroy, c.rsp_py_cpu_create, key[1])
        _of_this_thread.key = key
    made: Owned = _of_this_thread.workers
    return made


def instruction_set() -> str:
    name: bytes = c.rsp_py_cpu_isa(workers())
    return name.decode()


def call_of(job: Job) -> Any:
    """The C library's form of it."""
    scores = job.scores
    call = _library.Call(job.steps.plan.address, job.steps.pointer, d_sinks=address_of(job.d_sinks))
    call.scores = _library.Scores(
        ctypes.sizeof(_library.Scores),
        scores.scale,
        scores.softcap,
        address_of(scores.alibi_slopes),
        address_of(scores.sinks),
        address_of(scores.bias),
        (0, 0, 0) if scores.bias is None else scores.bias.stride(),
        scores.dropout,
        scores.seed,
    )
    for place, tensor in job.tensors.items():
        call.tensors[place] = _library.Tensor(tensor.data_ptr(), *tensor.stride()[:2])
    return call


def prepare(job: Job) -> int:
    workers()
    return job.steps.workspace_bytes


def start(job: Job) -> Compute:
    call, cpu = call_of(job), workers()
    return lambda step: c.rsp_py_compute(cpu, ctypes.byref(call), job.workspace.data_ptr(), step.number)
