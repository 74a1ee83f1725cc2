"""One direction of one attention call, in three phases.

Each rank first checks its arguments and allocates its memory. Then the ranks check that they have the same
arguments. Only then do they execute the plan, so that no bad input can leave another rank waiting.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ringspan._backends import registry
from ringspan._backends.executor import execute
from ringspan._backends.interface import Job, Scores
from ringspan._backends.self_check import self_check
from ringspan._distributed.consistency import CheckItems, Hashed, check_consistency, raise_on_all_ranks
from ringspan._native import C_TYPES
from ringspan._planning.layer import LayerPlan, LayerSource
from ringspan._planning.steps import Place, Shape


@dataclass(frozen=True)
class Settings:
    scores: Scores
    backend: str = "auto"
    must_be_causal: bool = False


def empty_like(tensor: Tensor, width: int) -> Tensor:
    """Allocates a dense result that is token-major if `tensor` is, so that the caller's transposes copy
    nothing."""
    batch, heads, tokens, _ = tensor.shape
    if tensor.stride(2) > tensor.stride(1):
        return tensor.new_empty(batch, tokens, heads, width).transpose(1, 2)
    return tensor.new_empty(batch, heads, tokens, width)


def forward_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Allocates the output and the log-sum-exp."""
    return empty_like(q, v.size(3)), q.new_empty(q.shape[:3], dtype=torch.float32)


def backward_results(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Allocates the gradients of q, k and v, and each batch row's share of the gradient of the sinks."""
    dq, dk, dv = (empty_like(x, x.size(3)) for x in (q, k, v))
    return dq, dk, dv, q.new_zeros(q.shape[:2], dtype=torch.float32)


def _shape_of(layer: LayerPlan, q: Tensor, k: Tensor, v: Tensor) -> Shape:
    if not q.dtype == k.dtype == v.dtype or not q.device == k.device == v.device:
        raise TypeError("q, k and v differ: " + ", ".join(f"{x.dtype} on {x.device}" for x in (q, k, v)))
    if q.dtype not in C_TYPES:
        raise NotImplementedError(f"attention takes float32, bfloat16 and float16, not {q.dtype}")
    own = layer.layout.tokens[layer.comm.rank]
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.size(2) != own:
            raise ValueError(
                f"{name} has {x.size(2)} tokens, but this rank holds {own} of {layer.mask.tokens}; "
                "pass what plan.shard gives, as [batch, heads, tokens, dim] or [tokens, heads, dim]"
            )
    for what, sizes in (
        ("q, k and v differ in their batch size", (q.size(0), k.size(0), v.size(0))),
        ("k and v differ in their number of heads", (k.size(1), v.size(1))),
        ("q and k differ in their head size", (q.size(3), k.size(3))),
    ):
        if len(set(sizes)) > 1:
            raise ValueError(f"{what}: {sizes}")
    return Shape(q.size(1), k.size(1), q.size(3), v.size(3), q.dtype)


def run(source: LayerSource, settings: Settings, given: dict[Place, Tensor]) -> tuple[Tensor, ...]:
    """Collective. The tensors in `given` are [batch, heads, tokens, width]. If the output's gradient is among
    them, this is the backward pass."""
    q, k, v = given[Place.Q], given[Place.K], given[Place.V]
    layer, scores, backward = source.layer_for(q.size(2)), settings.scores, Place.D_OUT in given
    batch, tokens = q.size(0), layer.mask.tokens
    source.forward_calls += not backward
    try:
        layer.comm.check_device(q.device)
        shape = _shape_of(layer, q, k, v)
        scores.check(batch, shape.heads, tokens)
        if settings.must_be_causal and not all(row.causal for row in layer.mask._rows):
            raise ValueError("is_causal is True, but the plan's mask lets queries see later keys")
        passes = layer.passes_for(batch, shape, backward, scores.exact)
        backend = registry.choose(settings.backend, q.device, shape, layer.mask._rows, scores, backward)
        self_check(backend, registry.BACKENDS["cpu"], q.device, shape)
        results: tuple[Tensor, ...] = backward_results(q, k, v) if backward else forward_results(q, v)
        places = (Place.DQ, Place.DK, Place.DV) if backward else (Place.OUT, Place.LSE)
        tensors = {place: _by_token(x) for place, x in (*given.items(), *zip(places, results, strict=False))}
        workspace = q.new_empty(0, dtype=torch.uint8)
        jobs = [
            Job(
                steps,
                row,
                {place: x[row] for place, x in tensors.items()},
                workspace,
                scores.of_row(row, batch, shape.heads, tokens),
                results[3][row] if backward and scores.sinks is not None else None,
                False,
                layer.comm.reserved_sms if layer.reserved_sms is None else layer.reserved_sms,
            )
            for row, steps in enumerate(passes)
        ]
        workspace = workspace.new_empty(max(map(backend.prepare, jobs), default=0))
    except Exception as error:
        raise_on_all_ranks(layer.comm, error)
    check_items = {
        "the call": "attention's backward" if backward else "attention's forward",
        **layer.check_items,
        "the batch size": batch,
        **dict(zip(_SHAPE_NAMES, shape, strict=True)),
        **_check_items_of(scores),
        "the backend": backend.name,
        "the instruction set, which exact mode needs alike": scores.exact and backend.instructions(q.device),
    }
    payloads = check_consistency(layer.comm, check_items, (scores.seed, Place.D_LSE in given))
    seeds, lse_gradients = zip(*payloads, strict=True)
    layer.comm.open(q.device)
    for planned in jobs:
        seeded = _seeded(planned.scores, seeds[0], planned.row)
        job = replace(planned, workspace=workspace, scores=seeded, lse_has_gradient=any(lse_gradients))
        execute(job, backend.start(job), layer.comm)
    return results


_SHAPE_NAMES = (
    "the number of heads",
    "the number of KV heads",
    "the head size",
    "the value heads' size",
    "the type",
)


def _check_items_of(scores: Scores) -> CheckItems:
    return {
        "the scale": scores.scale,
        "the soft cap": scores.softcap,
        "the ALiBi slopes": _digest(scores.alibi_slopes),
        "the sinks": _digest(scores.sinks),
        "the dropout": scores.dropout,
        "exact mode": scores.exact,
        "having a bias": scores.bias is not None,
        "having a score_mod": scores.score_mod is not None,
    }


def _digest(values: Tensor | None) -> Hashed:
    """Values on a GPU are not read, since the host would have to wait for them."""
    return Hashed.of(values.tolist() if values is not None and values.is_cpu else values is None)


def _seeded(scores: Scores, seed: int, row: int) -> Scores:
    """Each batch row gets a dropout seed of its own."""
    return replace(scores, seed=int(Hashed.of((seed, row)), 16)) if scores.dropout else scores


def _by_token(x: Tensor) -> Tensor:
    """Returns x as [batch, tokens, heads, width]. Only a tensor whose last dimension has gaps is copied."""
    x = x.detach() if x.dim() == 4 else x.detach()[..., None]
    return (x if x.stride(3) == 1 or x.size(3) == 1 else x.contiguous()).transpose(1, 2)
