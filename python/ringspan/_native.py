"""Loads the C library through cffi, and converts arguments, errors and ownership between C and Python.

The library carries its own declarations, which the build takes from src/python/binding.h, so no C type is
repeated here. cffi releases the GIL during each call. A struct does not keep alive what its fields point to,
so whoever fills one must hold the arrays and tensors until the call has returned.
"""

import operator
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import cffi
import torch
from torch import Tensor

CData = Any
"""A C pointer, struct or array. Its fields are known only once the library has loaded."""
Function = TypeVar("Function", bound=Callable[..., Any])

ffi: Any = cffi.FFI()


def _load() -> Any:
    path = os.environ.get("RINGSPAN_LIBRARY") or str(Path(__file__).with_name("libringspan_python.so"))
    ffi.cdef("const char *rsp_py_declarations(void);")
    try:
        # cffi would unload the library at exit, while its worker threads may still be running.
        library: Any = ffi.dlopen(path, os.RTLD_NOW | os.RTLD_NODELETE)
    except OSError as error:
        raise ImportError(f"ringspan's C library does not load; `pip install .` builds it: {error}") from None
    if not hasattr(library, "rsp_py_declarations"):
        raise ImportError(f"{path} is of another version of ringspan")
    ffi.cdef(text_of(library.rsp_py_declarations()), override=True)
    return library


def text_of(string: CData) -> str:
    return str(ffi.string(string), errors="replace")


lib = _load()
HAS_GPU_KERNELS = hasattr(lib, "rsp_py_gpu_compute")

_VOID_POINTER = ffi.typeof("void *")

C_TYPES: dict[torch.dtype, int] = {
    torch.float32: lib.RSP_F32,
    torch.bfloat16: lib.RSP_BF16,
    torch.float16: lib.RSP_F16,
}
_ERRORS: dict[int, type[Exception]] = {
    lib.RSP_INVALID: ValueError,
    lib.RSP_UNSUPPORTED: NotImplementedError,
    lib.RSP_NO_MEMORY: MemoryError,
}


def check(status: int) -> None:
    """Raises the error that a C function has returned, if any."""
    if status:
        raise _ERRORS.get(status, RuntimeError)(text_of(lib.rsp_last_error()))


def create(c_type: str, constructor: Callable[..., int], *arguments: Any, destroy: Any = None) -> CData:
    """Calls `constructor(*arguments, &result)`. The result is destroyed when Python drops the pointer, by
    default with the function named after its type, such as rsp_mask_destroy."""
    result = ffi.new(f"{c_type} **")
    check(constructor(*arguments, result))
    pointer, process, destroy = result[0], os.getpid(), destroy or getattr(lib, f"{c_type}_destroy")
    # A forked child has none of the parent's threads, so it must not wait for them to end.
    weakref.finalize(pointer, lambda: os.getpid() == process and destroy(result[0])).atexit = False
    return pointer


def new_options(c_type: str, **fields: Any) -> CData:
    """Makes one of the option structs, which start with their own size. Other fields default to zero."""
    return ffi.new(f"{c_type} *", {"size": ffi.sizeof(c_type), **fields})


def enum_choices(c_type: str, prefix: str) -> dict[str, int]:
    """A C enum's values by the names that users give them: RSP_LAYOUT_ZIGZAG_DOCUMENTS is
    "zigzag-documents"."""
    values = sorted(ffi.typeof(c_type).elements.items())
    return {name.removeprefix(prefix).lower().replace("_", "-"): value for value, name in values}


def choice(name: str, given: str, choices: dict[str, int]) -> int:
    if not isinstance(given, str) or given not in choices:
        raise ValueError(f"{name} is {given!r}, but must be one of {', '.join(choices)}")
    return choices[given]


def integer(name: str, value: Any, bits: int = 64) -> int:
    """Checks an argument for a C integer. cffi would take True for 1, and its errors name no argument."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if abs(number) >= 1 << (bits - 1):
        raise ValueError(f"{name} is too large: {number}")
    return number


def integers(name: str, values: Any) -> list[int]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not hasattr(values, "__iter__"):
        raise TypeError(f"{name} must be a sequence of whole numbers, not {values!r}")
    return [integer(f"{name}[{i}]", value) for i, value in enumerate(values)]


def never_compiled(function: Function) -> Function:
    """For a function that passes C the addresses of its local variables, which torch.compile may free
    early."""
    return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def pointer_to(tensor: Tensor | None) -> CData:
    """The address of a tensor's data, or NULL for None. It does not keep the tensor alive."""
    return ffi.NULL if tensor is None else ffi.cast(_VOID_POINTER, tensor.data_ptr())


def copy_of(pointer: CData, dtype: torch.dtype, *shape: int) -> Tensor:
    """Copies C memory into a new CPU tensor."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    ffi.memmove(pointer_to(tensor), pointer, tensor.nbytes)
    return tensor
