"""Fails whatever would make the host wait for a GPU, with or without one.

On a GPU that is PyTorch's sync debug mode. On a CPU, some tensors are marked as a device's, as is everything
that is computed from them. The package then takes its paths for a GPU on them, with real numbers.
"""

import contextlib
import threading
from unittest import mock

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ringspan import _device

aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.allclose}
INDEXING = {aten.index, aten.index_put, aten.index_put_}
_watching = threading.local()


def mark(*tensors):
    for x in tensors:
        x.untyped_storage().is_on_device = True


def is_marked(x):
    return torch.is_tensor(x) and hasattr(x.untyped_storage(), "is_on_device")


class _Watch(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        on_device = any(map(is_marked, tree_leaves((args, kwargs))))
        if operator.overloadpacket in INDEXING:
            reads = any(is_marked(x) and x.dtype == torch.bool for x in args[1])
        else:
            reads = operator.overloadpacket in READS or torch.Tag.dynamic_output_shape in operator.tags
        assert not (on_device and reads), f"{operator} waits for the device"
        if operator.namespace == "ringspan":  # a mode does not look into an operator by itself
            with self:
                results = OPDEFS[operator.name()]._init_fn(*args, **kwargs)
            on_device &= operator.name() != "ringspan::group_seed"
        else:
            results = operator(*args, **kwargs)
        mark(*(x for x in tree_leaves(results) if on_device and torch.is_tensor(x)))
        return results


@contextlib.contextmanager
def marks_count():
    """Makes the package take marked tensors for a GPU's. It is global, so it goes around all threads."""

    def guarded(name):
        usual = getattr(torch.Tensor, name)

        def read(x, *args, **kwargs):
            assert not (getattr(_watching, "is_on", False) and is_marked(x)), f"{name} waits for the device"
            return usual(x, *args, **kwargs)

        return mock.patch.object(torch.Tensor, name, read)

    may_read = mock.patch.object(_device, "may_read", lambda x: x.is_cpu and not is_marked(x))
    with may_read, guarded("tolist"), guarded("numpy"):
        yield


@contextlib.contextmanager
def no_reads(device, barrier=None):
    """Threads that play ranks on one GPU pass their `barrier`, since its mode is global."""
    if device == "cpu":
        _watching.is_on = True
        try:
            with _Watch():
                yield
        finally:
            _watching.is_on = False
        return
    barrier = barrier or threading.Barrier(1)
    barrier.wait(60)
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
        barrier.wait(60)
    finally:
        torch.cuda.set_sync_debug_mode("default")
