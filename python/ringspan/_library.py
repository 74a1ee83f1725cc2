"""The C library: its types, its functions, and who frees what. See src/python/binding.c."""

import ctypes
import operator
import os
import weakref
from ctypes import POINTER, c_bool, c_double, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NoReturn

import torch

TYPES = (torch.float32, torch.bfloat16, torch.float16)
PLACES, TENSORS = 19, 10
ERRORS: dict[int, type[Exception]] = {1: ValueError, 2: NotImplementedError, 4: MemoryError}


def _struct(**fields: Any) -> Any:
    return type("struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _counts(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), c_int64)


def _pointers(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), c_void_p)


def _list_of(item: Any) -> Any:
    return _struct(items=POINTER(item), **_counts("count capacity"))


Range = _struct(**_counts("start end"))
Slice = _struct(**_counts("q0 q1 k0 k1 lo hi offset"))
MaskOptions = _struct(
    size=c_size_t,
    causal=c_bool,
    **_counts("window_left window_right sink_tokens block"),
    prefixes=POINTER(c_int64),
    parents=POINTER(c_int64),
)
MaskFacts = _struct(documents=c_int64, lengths_hash=c_uint64, hash=c_uint64, demand=c_int, causal=c_bool)
Shape = _struct(**_counts("heads kv_heads dim value_dim"), type=c_int)
PlanOptions = _struct(
    size=c_size_t,
    strategy=c_int,
    ulysses_degree=c_int,
    **_counts("key_budget ranks_per_node"),
    flops=c_double,
    bandwidth=c_double,
    node_bandwidth=c_double,
    latency=c_double,
    exact=c_bool,
)
Run = _struct(**_counts("start end"), rank=c_int)
View = _struct(
    place=c_int,
    type=c_int,
    **_counts("tokens heads width first_token first_head offset token_stride head_stride"),
)
Step = _struct(kind=c_int, peer=c_int, views=Range, items=Range)
Pass = _struct(
    steps=_list_of(Step),
    views=_list_of(View),
    runs=_list_of(Range),
    blocks=_list_of(c_void_p),
    transfers=c_int64,
    buffer_bytes=c_int64 * PLACES,
)
Tensor = _struct(data=c_void_p, **_counts("token_stride head_stride"))
Scores = _struct(
    size=c_size_t,
    scale=c_float,
    softcap=c_float,
    alibi_slopes=c_void_p,
    sinks=c_void_p,
    bias=c_void_p,
    bias_strides=c_int64 * 3,
    dropout=c_float,
    dropout_seed=c_uint64,
)
Call = _struct(plan=c_void_p, steps=POINTER(Pass), scores=Scores, tensors=Tensor * TENSORS, d_sinks=c_void_p)
Tile = _struct(queries=Range, keys=Range, **_counts("left right"))
TileList = _list_of(Tile)
Grid = _struct(
    **_counts("height width"),
    cells=c_void_p,
    bitmaps=_list_of(c_uint64),
    query_indices=c_void_p,
    key_indices=c_void_p,
)
HeadOptions = _struct(size=c_size_t, threads=c_int, isa=c_void_p, chunk_bytes=c_int64, cpu=c_void_p)
Predictions = _struct(
    size=c_size_t,
    **_counts("tokens vocabulary hidden"),
    **_pointers("states weight logits"),
    temperature=c_double,
    count=c_int64,
    **_pointers("rows targets"),
)
HeadGradients = _struct(**_pointers("states weight logits"))
Response = _struct(**_counts("start length after"))
TermsSummary = _struct(
    count=c_int64,
    **_pointers("row_of sample_of entry_of"),
    **_counts("samples entries targets"),
    sample_targets=c_void_p,
)
Gpu = _struct(number=c_int, capability=c_int, sms=c_int)
GpuSettings = _struct(gpu=Gpu, reserved_sms=c_int, deterministic=c_bool)
TableMaker = ctypes.CFUNCTYPE(c_void_p, c_int64, c_int64, c_int64, c_int64)

_STATUS, _P = c_int, c_void_p
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result's type, then the arguments'
    "rsp_last_error": (ctypes.c_char_p,),
    "rsp_mask_from_documents": (_STATUS, _P, c_int64, _P, _P),
    "rsp_mask_from_slices": (_STATUS, c_int64, _P, c_int64, _P),
    "rsp_mask_destroy": (None, _P),
    "rsp_mask_tokens": (c_int64, _P),
    "rsp_mask_pairs": (c_int64, _P),
    "rsp_mask_positions": (None, _P, _P),
    "rsp_layout_create": (_STATUS, c_int, _P, c_int64, c_int, _P, _P, _P),
    "rsp_layout_from_runs": (_STATUS, c_int64, c_int, _P, c_int64, _P),
    "rsp_layout_destroy": (None, _P),
    "rsp_layout_runs": (POINTER(Run), _P, c_int, _P),
    "rsp_plan_create": (_STATUS, _P, _P, c_int, _P, _P, _P),
    "rsp_plan_destroy": (None, _P),
    "rsp_head_create": (_STATUS, _P, _P),
    "rsp_head_destroy": (None, _P),
    "rsp_logprobs_forward": (_STATUS, _P, _P, _P, _P),
    "rsp_logprobs_backward": (_STATUS, _P, _P, _P, _P, _P),
    "rsp_terms_create": (_STATUS, _P, c_int, _P, c_int64, _P, _P),
    "rsp_terms_destroy": (None, _P),
    "rsp_terms_summarize": (POINTER(TermsSummary), _P),
    "rsp_py_size_of_types": (c_int64,),
    "rsp_py_mask_facts": (None, _P, _P),
    "rsp_py_mask_filter": (_STATUS, _P, TableMaker, _P),
    "rsp_py_layout_hash": (c_uint64, _P),
    "rsp_py_first_head": (c_int64, _P),
    "rsp_py_pass": (POINTER(Pass), _P, c_bool),
    "rsp_py_cpu_create": (_STATUS, c_int, _P),
    "rsp_py_cpu_destroy": (None, _P),
    "rsp_py_cpu_isa": (ctypes.c_char_p, _P),
    "rsp_py_compute": (None, _P, _P, _P, c_int64),
    "rsp_py_tiles": (_STATUS, _P, c_int64, c_bool, _P),
    "rsp_py_tiles_free": (None, _P),
    "rsp_py_grid": (_STATUS, _P, c_int64, _P),
    "rsp_py_grid_free": (None, _P),
}
_GPU_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # see src/python/gpu_binding.c
    "rsp_py_gpu_is_emulated": (c_bool,),
    "rsp_py_gpu_describe": (_STATUS, c_int, _P),
    "rsp_py_gpu_is_proven": (c_bool, _P),
    "rsp_py_gpu_kernel": (_P, _P, _P),
    "rsp_py_gpu_pass_create": (_STATUS, _P, _P, _P),
    "rsp_py_gpu_pass_destroy": (None, _P),
    "rsp_py_gpu_tables": (POINTER(_list_of(ctypes.c_char)), _P),
    "rsp_py_gpu_workspace_bytes": (c_int64, _P, _P),
    "rsp_py_gpu_compute": (_STATUS, _P, _P, _P, _P, _P, _P, c_int64),
}


def _load() -> ctypes.CDLL:
    path = os.environ.get("RINGSPAN_LIBRARY") or str(Path(__file__).with_name("libringspan_python.so"))
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise ImportError(f"ringspan's C library does not load; `pip install .` builds it: {error}") from None
    functions = _FUNCTIONS | (_GPU_FUNCTIONS if hasattr(library, "rsp_py_gpu_compute") else {})
    for name, (result, *arguments) in functions.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    mirrored = [MaskOptions, Slice, Shape, PlanOptions, Run, View, Step, Pass, Call, Tile, Grid]
    mirrored += [HeadOptions, Predictions, HeadGradients, Response, TermsSummary]
    if library.rsp_py_size_of_types() != sum(map(ctypes.sizeof, mirrored)):
        raise ImportError(f"{path} is of another version of ringspan")
    return library


c = _load()
HAS_GPU_KERNELS = hasattr(c, "rsp_py_gpu_compute")


def check(status: int) -> None:
    if status:
        raise ERRORS.get(status, RuntimeError)(c.rsp_last_error().decode(errors="replace"))


class Owned:
    """What `create(*arguments, &result)` makes. It passes as a pointer, and is destroyed with this object."""

    def __init__(self, destroy: Any, create: Any, *arguments: Any) -> None:
        self._as_parameter_ = c_void_p()
        check(create(*arguments, ctypes.byref(self._as_parameter_)))
        process, address = os.getpid(), self._as_parameter_.value
        # A forked child has none of the parent's threads to join.
        weakref.finalize(self, lambda: os.getpid() == process and destroy(address)).atexit = False

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "masks and plans cannot be pickled; send the lengths, and make them where they are used"
        )

    @property
    def address(self) -> int | None:
        return self._as_parameter_.value


def integer(name: str, value: Any, bits: int = 64) -> int:
    """ctypes would wrap a large number round, and take True for 1."""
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


def array(item: Any, values: list[Any]) -> Any:
    return (item * len(values))(*values)


def address_of(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def copy_of(address: Any, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), address, tensor.nbytes)
    return tensor
