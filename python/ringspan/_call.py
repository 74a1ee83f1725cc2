"""One direction of one call: each rank checks and allocates, all agree, and only then do they run."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ringspan import _backends, _library
from ringspan._agreement import agree, refuse
from ringspan._interpreter import Job, interpret
from ringspan._layer import Layer, Source
from ringspan._scores import Scores
from ringspan._self_check import self_check
from ringspan._steps import Place, Shape


@dataclass(frozen=True)
class Settings:
    scores: Scores
    backend: str = "auto"
    must_be_causal: bool = False


def empty_like(tensor: Tensor, width: int) -> Tensor:
    """Dense, and token-major if `tensor` is, so that the caller's transposes stay free."""
    batch, heads, tokens, _ = tensor.shape
    if tensor.stride(2) > tensor.stride(1):
        return tensor.new_empty(batch, tokens, heads, width).transpose(1, 2)
    return tensor.new_empty(batch, heads, tokens, width)


def forward_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp."""
    return empty_like(q, v.size(3)), q.new_empty(q.shape[:3], dtype=torch.float32)


def backward_results(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Their gradients, and each batch row's share of the sinks'."""
    dq, dk, dv = (empty_like(x, x.size(3)) for x in (q, k, v))
    return dq, dk, dv, q.new_zeros(q.shape[:2], dtype=torch.float32)


def _shape_of(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Shape:
    if not q.dtype == k.dtype == v.dtype or not q.device == k.device == v.device:
        raise TypeError("q, k and v differ: " + ", ".join(f"{x.dtype} on {x.device}" for x in (q, k, v)))
    if q.dtype not in _library.TYPES:
        raise NotImplementedError(f"attention takes float32, bfloat16 and float16, not {q.dtype}")
    own = layer.layout.tokens[layer.peers.rank]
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


def run(source: Source, settings: Settings, given: dict[Place, Tensor]) -> tuple[Tensor, ...]:
    """`given` is [batch, heads, tokens, width], and has an output's gradient in backward."""
    q, k, v = given[Place.Q], given[Place.K], given[Place.V]
    layer, scores, backward = source.layer_for(q.size(2)), settings.scores, Place.D_OUT in given
    batch, tokens = q.size(0), layer.mask.tokens
    source.forward_calls += not backward
    try:
        layer.peers.check_device(q.device)
        shape = _shape_of(layer, q, k, v)
        scores.check(batch, shape.heads, tokens)
        if settings.must_be_causal and not all(row.causal for row in layer.mask._rows):
            raise ValueError("is_causal is True, but the plan's mask lets queries see later keys")
        passes = layer.passes_for(batch, shape, backward, scores.exact)
        backend = _backends.choose(settings.backend, q.device, shape, layer.mask._rows, scores, backward)
        self_check(backend, q.device, shape)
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
                layer.peers.reserved_sms if layer.reserved_sms is None else layer.reserved_sms,
            )
            for row, steps in enumerate(passes)
        ]
        workspace = workspace.new_empty(max(map(backend.prepare, jobs), default=0))
    except Exception as error:
        refuse(layer.peers, error)
    facts = {
        "the call": "attention's backward" if backward else "attention's forward",
        **layer.facts(),
        "the batch size": batch,
        **dict(zip(_SHAPE_NAMES, shape, strict=True)),
        **scores.facts(),
        "the backend": backend.name,
        "the instruction set, which exact mode needs alike": scores.exact and backend.instructions(q.device),
    }
    seeds, lse_gradients = zip(*agree(layer.peers, facts, (scores.seed, Place.D_LSE in given)), strict=True)
    layer.peers.open(q.device)
    for planned in jobs:
        seeded = planned.scores.seeded(seeds[0], planned.row)
        job = replace(planned, workspace=workspace, scores=seeded, lse_has_gradient=any(lse_gradients))
        interpret(job, backend.start(job), layer.peers)
    return results


_SHAPE_NAMES = (
    "the number of heads",
    "the number of KV heads",
    "the head size",
    "the value heads' size",
    "the type",
)


def _by_token(x: Tensor) -> Tensor:
    """[batch, tokens, heads, width]. Only a tensor whose last dimension has gaps is copied."""
    x = x.detach() if x.dim() == 4 else x.detach()[..., None]
    return (x if x.stride(3) == 1 or x.size(3) == 1 else x.contiguous()).transpose(1, 2)
