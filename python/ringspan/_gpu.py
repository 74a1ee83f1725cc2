"""A GPU as the C library's own kernels know it."""

import functools

import torch

from ringspan._native import HAS_GPU_KERNELS, CData, create, ffi, lib


@functools.cache
def gpu_of(device: torch.device) -> CData:
    """Returns an rsp_gpu, or raises NotImplementedError with the reason why the kernels cannot run there."""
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
        gpu_of(device)
    except NotImplementedError as error:
        return f"kernels for {device} ({error})"
    return None


def current_stream(device: torch.device) -> CData:
    return (
        ffi.NULL
        if device.type == "cpu"
        else ffi.cast("void *", torch.cuda.current_stream(device).cuda_stream)
    )
