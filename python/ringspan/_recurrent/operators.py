"""What the three operators share: checking their tensors, the ranks' agreement, and torch.compile.

In eager mode an operator is made of differentiable parts. Their number and sizes change with each batch, so a
compiled graph holds one opaque operator in their place, whose backward runs the forward pass again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ringspan._distributed.consistency import raise_on_all_ranks
from ringspan._distributed.reports import CheckItems
from ringspan._planning.layer import LayerPlan, fail, source_of
from ringspan._recurrent import kernels
from ringspan._recurrent.convolution import convolve
from ringspan._recurrent.delta_rule import delta_rule
from ringspan._recurrent.kernel_calls import Kernel
from ringspan._recurrent.mamba2 import mamba2
from ringspan._recurrent.routes import Collective
from ringspan._recurrent.steps import Steps


class Operator(NamedTuple):
    on_shard: Callable[..., Tensor]
    usual_kernel: Callable[..., Kernel]
    # Each tensor's dimensions, of which those in brackets may be missing. The first is like the result.
    dimensions: dict[str, str]


_ROWS = "batch tokens"
_OPERATORS = {
    "causal_conv1d": Operator(
        convolve,
        kernels.for_convolution,
        {"x": f"{_ROWS} channels", "weight": "channels width", "bias": "channels"},
    ),
    "gated_delta_rule": Operator(
        delta_rule,
        kernels.for_delta_rule,
        {
            "v": f"{_ROWS} heads value_dim",
            "q": f"{_ROWS} key_heads key_dim",
            "k": f"{_ROWS} key_heads key_dim",
            "g": f"{_ROWS} heads (key_dim)",
            "beta": f"{_ROWS} heads",
        },
    ),
    "mamba2_scan": Operator(
        mamba2,
        kernels.for_mamba2,
        {
            "x": f"{_ROWS} heads head_dim",
            "dt": f"{_ROWS} heads",
            "B": f"{_ROWS} groups state_size",
            "C": f"{_ROWS} groups state_size",
            "A": "heads",
            "D": "heads (head_dim)",
            "dt_bias": "heads",
        },
    ),
}
_OPTIONAL = ("bias", "D", "dt_bias")


class _Job(NamedTuple):
    """All of a call but its tensors and its plan."""

    name: str
    kernel: Kernel | None
    options: tuple[tuple[str, Any], ...]
    tensors: tuple[str, ...]  # the names of those that are given


def apply(
    name: str, handle: Tensor, kernel: Kernel | None, options: Mapping[str, Any], **given: Tensor | None
) -> Tensor:
    """Collective. `given` is in the order of the operator's table."""
    tensors = {}
    for key, x in given.items():
        if isinstance(x, Tensor) and not isinstance(x, DTensor) and x.is_floating_point():
            tensors[key] = x
        elif x is not None or key not in _OPTIONAL:
            fail(handle, TypeError, f"{key} must be a plain tensor of floats")
    if kernel is not None and not callable(kernel):
        fail(handle, TypeError, f"kernel must be a function, not {type(kernel).__name__}")
    job = name, kernel, _fixed(tuple(options.items())), tuple(tensors)
    if not torch.compiler.is_compiling():
        return _run(_Job(*job), handle, list(tensors.values()))
    out: Tensor = _forward(list(tensors.values()), handle, _number_of(*job))
    return out


def _fixed(value: Any) -> Any:
    """Under `dynamic=True`, torch.compile would keep numbers open."""
    if isinstance(value, tuple):
        return tuple(_fixed(each) for each in value)
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _sizes_of(operator: Operator, tensors: dict[str, Tensor]) -> dict[str, int]:
    sizes: dict[str, tuple[int, str]] = {}
    for key, x in tensors.items():
        names = operator.dimensions[key].split()
        if not len(names) - names[-1].startswith("(") <= x.dim() <= len(names):
            raise ValueError(f"{key} is {tuple(x.shape)}, but must have the dimensions {', '.join(names)}")
        for name, size in zip((name.strip("()") for name in names), x.shape, strict=False):
            known, source = sizes.setdefault(name, (size, key))
            if size != known:
                raise ValueError(f"{source} and {key} differ in their {name}: {known} and {size}")
            if size == 0 and name != "tokens":
                raise ValueError(f"{key} is {tuple(x.shape)}, and so has no {name}")
    for name in sizes.keys() & {"key_heads", "groups"}:
        if sizes["heads"][0] % sizes[name][0]:
            raise ValueError(f"the {sizes[name][0]} {name} do not divide the {sizes['heads'][0]} heads")
    return {name: size for name, (size, _) in sizes.items()}


def _prepare(job: _Job, layer: LayerPlan, tensors: dict[str, Tensor]) -> tuple[Steps, CheckItems]:
    """Does everything that this rank's input can make fail."""
    sizes, first, options = (
        _sizes_of(_OPERATORS[job.name], tensors),
        tensors[job.tensors[0]],
        dict(job.options),
    )
    if len({x.device for x in tensors.values()}) > 1:
        raise TypeError(
            "the tensors differ: " + ", ".join(f"{key} on {x.device}" for key, x in tensors.items())
        )
    layer.comm.check_device(first.device)
    if (tokens := sizes.pop("tokens")) != (own := layer.layout.tokens[layer.comm.rank]):
        raise ValueError(
            f"{job.tensors[0]} has {tokens} tokens, but this rank holds {own} of {layer.mask.tokens}; "
            "pass what plan.shard gives"
        )
    history = (sizes.get("width", 1) - 1) * options.get("dilation", 1)
    steps = Steps.of(layer, sizes["batch"], history, sizes.get("heads", 0), first.device)
    forms = {f"the dimensions and type of {key}": (x.dim(), x.dtype) for key, x in tensors.items()}
    return steps, {
        "the tensors that are given": job.tensors,
        **sizes,
        **forms,
        **options,
        "the device": first.device.type,
    }


def _run(job: _Job, handle: Tensor, given: Sequence[Tensor]) -> Tensor:
    operator, first, tensors = _OPERATORS[job.name], given[0], dict(zip(job.tensors, given, strict=True))
    layer = source_of(handle).layer_for(first.size(1) if first.dim() > 1 else 0)
    layer.forward_calls += 1
    try:
        steps, items = _prepare(job, layer, tensors)
        kernel = job.kernel or operator.usual_kernel(**tensors)
    except Exception as error:
        raise_on_all_ranks(layer.comm, error)
    collective, is_empty = Collective(layer, job.name, items, first.device), first.size(1) == 0
    for key, x in tensors.items():
        if operator.dimensions[key].startswith(_ROWS):
            rows = x.flatten(0, 1)
            tensors[key] = F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, 1)) if is_empty else rows
    out = operator.on_shard(collective, steps, kernel, dict(job.options), **tensors)
    return torch.unflatten(out[:0] if is_empty else out, 0, first.shape[:2])


_jobs: list[_Job] = []


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _number_of(*fields: Any) -> int:
    if (job := _Job(*fields)) not in _jobs:
        _jobs.append(job)
    return _jobs.index(job)


@torch.library.custom_op("ringspan::recurrent", mutates_args=())
def _forward(tensors: list[Tensor], handle: Tensor, job: int) -> Tensor:
    with torch.no_grad():
        return tensors[0].new_empty(tensors[0].shape).copy_(_run(_jobs[job], handle, tensors))


@torch.library.custom_op("ringspan::recurrent_backward", mutates_args=())
def _backward(tensors: list[Tensor], d_out: Tensor, handle: Tensor, job: int) -> list[Tensor]:
    with torch.inference_mode(False):  # which switches autograd on again inside an operator
        leaves = [x.detach().requires_grad_() for x in tensors]
        out = _run(_jobs[job], handle, leaves)
        gradients = torch.autograd.grad(out, leaves, d_out.to(out.dtype))
    return [x.new_empty(x.shape).copy_(x) for x in gradients]


_forward.register_fake(lambda tensors, *others: tensors[0].new_empty(tensors[0].shape))
_backward.register_fake(lambda tensors, *others: [x.new_empty(x.shape) for x in tensors])


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.others = inputs[1:]


_forward.register_autograd(
    lambda ctx, d_out: (_backward(list(ctx.saved_tensors), d_out, *ctx.others), None, None),
    setup_context=_save,
)
