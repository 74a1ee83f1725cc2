"""Context parallelism as a style for PyTorch's `parallelize_module`."""

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.attention.flex_attention as pytorch
from torch import Tensor, nn
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle
from torch.utils._python_dispatch import _disable_current_modes

from ringspan._distributed.consistency import check_consistency
from ringspan._distributed.group import communicator_of
from ringspan._distributed.weights import compare_weights
from ringspan._drop_in.functions import Reroute, flex_attention
from ringspan._drop_in.split import PlanAsMask, Split
from ringspan._planning.plan import Plan


class ContextParallel(ParallelStyle):
    """For a module that is given shards of q, k and v, and calls `scaled_dot_product_attention` or
    `flex_attention` on them.

    The plan is the call's mask argument, or else `plan`. Without either, the shards are contiguous, in the
    order of the ranks and of any lengths. `seq_dim` is the tokens' dimension in the module's first argument.
    """

    def __init__(self, seq_dim: int = 2, plan: Plan | None = None) -> None:
        super().__init__()
        if not (plan is None or isinstance(plan, Plan)):
            raise TypeError(f"plan must be a ringspan.Plan, not {type(plan).__name__}")
        self.seq_dim, self.plan = seq_dim, plan

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        comm = communicator_of(device_mesh)
        if self.plan is not None and self.plan._comm.members != comm.members:
            raise ValueError("plan= is for other ranks than the mesh has")
        root, module = (
            module,
            getattr(module, "_checkpoint_wrapped_module", module),
        )  # split inside the wrapper
        if isinstance(module.forward, _SplitForward):
            raise ValueError(f"this {type(module).__name__} is under ContextParallel already")
        inner = flex_attention if _only_calls(module, pytorch.flex_attention) else module.forward
        module.forward = _SplitForward(module, inner, Split(comm, self.plan), self.seq_dim)
        return root


class _SplitForward:
    def __init__(self, module: nn.Module, inner: Callable[..., Any], split: Split, seq_dim: int) -> None:
        self.module, self.inner, self.split, self.seq_dim = module, inner, split, seq_dim
        self.has_compared = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not self.has_compared:
            self._compare_weights()
        # Under checkpoint, torch.compile forbids entering a mode, even one that is left again.
        return _disable_side_effect_safety_checks_for_current_subtracer(
            _SplitForward._forward, self, args, kwargs
        )

    def _compare_weights(self) -> None:
        """This waits for the first call, since DDP may broadcast the weights before it. Buffers are not
        compared, since they may rightly differ between ranks."""
        if weights := dict[str, Tensor](self.module.named_parameters()):
            with _disable_current_modes():  # selective checkpointing would expect these operators again
                compare_weights(weights, functools.partial(check_consistency, self.split.comm))
        self.has_compared = True

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args = tuple(_as_mask(argument) for argument in args)
        kwargs = {name: _as_mask(argument) for name, argument in kwargs.items()}
        first = args[0] if args and isinstance(args[0], Tensor) else None
        reroute = Reroute(self.split, first, self.seq_dim)
        with reroute:
            result = self.inner(*args, **kwargs)
        if not reroute.has_attended:
            reroute.refuse()
        return result


def _as_mask(argument: object) -> object:
    return PlanAsMask(argument) if isinstance(argument, Plan) else argument


def _only_calls(module: nn.Module, function: Callable[..., Any]) -> bool:
    """Whether forward is `return function(*args, **kwargs)`, with that function compiled or not.

    PyTorch's flex_attention cannot be intercepted, so such a forward is replaced. Any other might add a scale
    or a score_mod, which would be lost.
    """
    forward = getattr(module.forward, "__func__", None)
    if forward is None or not inspect.isfunction(forward):
        return False
    names: list[str] = []
    for instruction in dis.get_instructions(forward):
        if instruction.opname.startswith("LOAD_") and instruction.opname != "LOAD_CONST":
            names += instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        elif instruction.opname not in _PASSING_ON:
            return False
    spec = inspect.getfullargspec(forward)
    if len(spec.args) != 1 or len(names) < 3 or names[-2:] != [spec.varargs, spec.varkw]:
        return False
    scope = {**forward.__globals__, **inspect.getclosurevars(forward).nonlocals, spec.args[0]: module}
    callee: Any = scope.get(names[0])
    for name in names[1:-2]:
        callee = getattr(callee, name, None)
    return getattr(callee, "_torchdynamo_orig_callable", callee) is function


_PASSING_ON = {
    "RESUME",
    "COPY_FREE_VARS",
    "PUSH_NULL",
    "BUILD_MAP",
    "DICT_MERGE",
    "CALL_FUNCTION_EX",
    "RETURN_VALUE",
}
