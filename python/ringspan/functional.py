"""Attention on shards."""

from collections.abc import Sequence
from typing import Literal, NoReturn, overload

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ringspan import _operators
from ringspan._agreement import refuse
from ringspan._layer import source_of
from ringspan._mods import ScoreMod
from ringspan._score_mod import with_score_mod
from ringspan.plan import Plan

PerHead = Tensor | Sequence[float]


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: PerHead | None = None,
    sinks: PerHead | None = None,
    dropout_p: float = 0.0,
    return_lse: Literal[False] = False,
    exact: bool = False,
    backend: str = "auto",
    *,
    bias: Tensor | None = None,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: PerHead | None = None,
    sinks: PerHead | None = None,
    dropout_p: float = 0.0,
    *,
    return_lse: Literal[True],
    exact: bool = False,
    backend: str = "auto",
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: PerHead | None = None,
    sinks: PerHead | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    exact: bool = False,
    backend: str = "auto",
    *,
    bias: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends this rank's queries to every key that the plan's mask lets them see.

    Collective, forward and backward: every rank calls it, also one that holds no token. If the ranks'
    arguments differ, or one rank's are wrong, all get the same error.

    A score is `softcap * tanh(scale * q.k / softcap) - slope * |distance| + bias`. A query that sees no key
    gets output 0 and, without sinks, log-sum-exp -inf.

    Args:
        q, k, v: shards, as [batch, heads, tokens, dim] or [tokens, heads, dim]. k and v may have fewer heads.
        sinks: a logit for each head that joins the softmax's sum. Its gradient is this rank's share.
        dropout_p: drawn from rank 0's default CPU generator, and the same at every degree.
        return_lse: also gives the log-sum-exp, which is differentiable and has the shape of `q[..., 0]`.
        exact: a document's results have the same bits however it is split and packed.
        backend: "cpu", "cuda", "cudnn", "flash", "flex", or "auto" to pick by what the call needs.
        bias: a constant that broadcasts to [batch, heads, tokens, tokens] of the whole sequence.
    """
    handle = handle_for(plan)
    check_tensors(handle, q, k, v, packed=True)
    packed = q.dim() == 3
    if packed:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out, lse = attend(
        q, k, v, handle, scale, softcap, alibi_slopes, sinks, bias, dropout_p, backend, exact=exact
    )
    if packed:
        out, lse = out.squeeze(0).transpose(0, 1), lse.squeeze(0).transpose(0, 1)
    return (out, lse) if return_lse else out


def handle_for(plan: Plan) -> Tensor:
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be a ringspan.Plan, not {type(plan).__name__}")
    if not plan._is_one_layer:
        fail(plan._handle, ValueError, "this plan has a mask for each layer; pass plan[i]")
    return plan._handle


def fail(handle: Tensor, kind: type[Exception], message: str) -> NoReturn:
    """Raises on all ranks, for what is found before the operator."""
    if torch.compiler.is_compiling():
        torch._dynamo.graph_break(msg=message)  # under fullgraph, this is the error that shows
    raise _shared_error(handle, kind, message)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _shared_error(handle: Tensor, kind: type[Exception], message: str) -> Exception:
    refuse(source_of(handle).peers, kind(message))


def check_tensors(handle: Tensor, q: Tensor, k: Tensor, v: Tensor, packed: bool) -> None:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        fail(handle, TypeError, "q, k and v must be tensors")
    if isinstance(q, DTensor) or isinstance(k, DTensor) or isinstance(v, DTensor):
        fail(handle, TypeError, "q, k and v must be plain tensors; pass a DTensor's to_local()")
    if not q.dim() == k.dim() == v.dim() or q.dim() not in ((3, 4) if packed else (4,)):
        forms = "[batch, heads, tokens, dim]" + (" or [tokens, heads, dim]" if packed else "")
        fail(
            handle, ValueError, f"q, k and v have {q.dim()}, {k.dim()} and {v.dim()} dimensions, not {forms}"
        )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    handle: Tensor,
    scale: float | None,
    softcap: float | None = None,
    alibi_slopes: PerHead | None = None,
    sinks: PerHead | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    backend: str = "auto",
    must_be_causal: bool = False,
    score_mod: ScoreMod | None = None,
    exact: bool = False,
) -> tuple[Tensor, Tensor]:
    """All calls end here. torch.compile traces it, so it reads nothing that changes with the batch."""
    for name, number in (("scale", scale), ("softcap", softcap), ("dropout_p", dropout_p)):
        if not (number is None or isinstance(number, (int, float))):
            fail(handle, TypeError, f"{name} must be a number, not {type(number).__name__}")
    if not isinstance(backend, str):
        fail(handle, TypeError, f"backend must be a name, not {type(backend).__name__}")
    if q.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(q.device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    arguments = (
        *(q, k, v, handle),
        _as_fp32(handle, "sinks", sinks, q, constant=False),
        _as_fp32(handle, "alibi_slopes", alibi_slopes, q, constant=True),
        _as_fp32(handle, "bias", bias, q, constant=True),
        torch.randint(1 << 62, (1,), device="cpu") if dropout_p else None,
        *(scale, softcap or 0.0, dropout_p or 0.0, backend, bool(must_be_causal), bool(exact)),
    )
    out, lse = _operators.forward(*arguments) if score_mod is None else with_score_mod(score_mod, *arguments)
    return out, lse


def _as_fp32(handle: Tensor, name: str, values: PerHead | None, q: Tensor, constant: bool) -> Tensor | None:
    if values is None:
        return None
    if isinstance(values, (list, tuple)) and all(isinstance(value, (int, float)) for value in values):
        values = torch.tensor(values, dtype=torch.float32)
    if not isinstance(values, Tensor) or not values.is_floating_point():
        fail(handle, TypeError, f"{name} must be a tensor of floats")
    if constant and values.requires_grad and torch.is_grad_enabled():
        fail(handle, NotImplementedError, f"{name} gets no gradient here; detach it if it is a constant")
    values = values.to(q.device, torch.float32)
    return values.contiguous() if name != "bias" else values
