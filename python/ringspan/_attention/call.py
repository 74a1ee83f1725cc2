"""One direction of one attention call.

A rank first checks its arguments and allocates its memory. If the plan or the kind of call is new, the ranks
then compare theirs. Otherwise the rank only writes the call into its log, and queues the work.
"""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ringspan import _device
from ringspan._attention.prepared import Prepared, Request, prepared_for
from ringspan._backends.executor import execute
from ringspan._backends.interface import Job, Kind, Scores
from ringspan._distributed.call_log import Call
from ringspan._distributed.consistency import check_consistency, raise_on_all_ranks
from ringspan._distributed.reports import CheckItems, Hashed, digest_of
from ringspan._native import C_TYPES
from ringspan._planning.layer import LayerPlan, LayerSource
from ringspan._planning.steps import Place, Shape

_DIRECTIONS: list[CheckItems] = [{"the call": "attention's forward"}, {"the call": "attention's backward"}]


class Settings(NamedTuple):
    scores: Scores
    backend: str = "auto"
    must_be_causal: bool = False
    returns_lse: bool = False


def _token_major(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """Allocates [batch, heads, tokens, ...] in the order of [batch, tokens, heads, ...]."""
    _, heads, tokens, *width = shape
    size = width[0] if width else 1
    return like.new_empty_strided(
        shape, (tokens * heads * size, size, heads * size, 1)[: len(shape)], dtype=dtype
    )


def _empty_like(x: Tensor, width: int) -> Tensor:
    """Allocates a dense result that is token-major if `x` is, so that the caller's transposes copy
    nothing."""
    shape = (*x.shape[:3], width)
    return _token_major(x, shape) if x.stride(2) > x.stride(1) else x.new_empty(shape)


def forward_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Allocates the output and the log-sum-exp."""
    return _empty_like(q, v.size(3)), _token_major(q, q.shape[:3], torch.float32)


def backward_results(q: Tensor, k: Tensor, v: Tensor, has_sinks: bool) -> tuple[Tensor, ...]:
    """Allocates the gradients of q, k and v, and this rank's share of that of the sinks."""
    gradients = (_token_major(x, x.shape) if x.size(0) > 1 else _empty_like(x, x.size(3)) for x in (q, k, v))
    return *gradients, q.new_zeros(q.size(1) * has_sinks, dtype=torch.float32)


def _suits_a_job(x: Tensor) -> bool:
    shape, strides = x.shape, x.stride()
    rows_continue = shape[0] == 1 or strides[0] == shape[2] * strides[2]
    return rows_continue and (len(shape) == 3 or strides[3] == 1 or shape[3] == 1)


def _shape_of(layer: LayerPlan, q: Tensor, k: Tensor, v: Tensor) -> Shape:
    if not q.dtype == k.dtype == v.dtype or not q.device == k.device == v.device:
        raise TypeError("q, k and v differ: " + ", ".join(f"{x.dtype} on {x.device}" for x in (q, k, v)))
    if q.dtype not in C_TYPES:
        raise NotImplementedError(f"attention takes float32, bfloat16 and float16, not {q.dtype}")
    own, of_q, of_k, of_v = layer.layout.tokens[layer.comm.rank], q.shape, k.shape, v.shape
    for name, shape in (("q", of_q), ("k", of_k), ("v", of_v)):
        if shape[2] != own:
            raise ValueError(
                f"{name} has {shape[2]} tokens, but this rank holds {own} of {layer.mask.tokens}; "
                "pass what plan.shard gives, as [batch, heads, tokens, dim] or [tokens, heads, dim]"
            )
    for what, sizes in (
        ("q, k and v differ in their batch size", (of_q[0], of_k[0], of_v[0])),
        ("k and v differ in their number of heads", (of_k[1], of_v[1])),
        ("q and k differ in their head size", (of_q[3], of_k[3])),
    ):
        if len(set(sizes)) > 1:
            raise ValueError(f"{what}: {sizes}")
    return Shape(of_q[1], of_k[1], of_q[3], of_v[3], q.dtype)


def run(source: LayerSource, settings: Settings, given: dict[Place, Tensor]) -> tuple[Tensor, ...]:
    """Collective. The tensors in `given` are [batch, heads, tokens, width]. If the output's gradient is among
    them, this is the backward pass."""
    q, backward = given[Place.Q], Place.D_OUT in given
    layer = source.layer_for(q.size(2))
    source.forward_calls += not backward
    comm, places = layer.comm, (Place.DQ, Place.DK, Place.DV) if backward else (Place.OUT, Place.LSE)
    with _device.made_current(q.device):
        while True:  # twice if the group's first check shows other nodes than were guessed
            try:
                prepared, job, results = _job_for(layer, settings, given, places)
                started = prepared.backend.start(job)
            except Exception as error:
                raise_on_all_ranks(comm, error)
            call = _call_of(layer, prepared, job)
            seed = _agree(layer, prepared, job, call)
            if prepared.nodes == layer.nodes:
                break
        if seed != job.scores.seed:
            started = prepared.backend.start(job := job._replace(scores=job.scores._replace(seed=seed)))
        if job.kind.batch > 0:
            log = comm.log
            with nullcontext() if log is None else log.recording(call):
                execute(job.steps, started, comm, call.digest)
        for place, result in zip(places, results, strict=False):
            if job.tensors[place] is not result:
                result.copy_(job.tensors[place])
        if job.steps.message_types:
            comm.put_nan_if_aborted(results[: 3 if backward else 1])
    return results


def _job_for(
    layer: LayerPlan, settings: Settings, given: dict[Place, Tensor], places: tuple[Place, ...]
) -> tuple[Prepared, Job, tuple[Tensor, ...]]:
    """Does everything that this rank's input can make fail. The results are for these places."""
    q, k, v, backward = given[Place.Q], given[Place.K], given[Place.V], Place.D_OUT in given
    shape, batch = _shape_of(layer, q, k, v), q.size(0)
    scores = settings.scores.checked(batch, shape.heads, layer.mask.tokens)
    if scores.dropout and _device.is_capturing(q.device):
        raise NotImplementedError(
            "attention with dropout cannot be captured: each replay would drop the same"
        )
    kind, has_sinks = Kind.of(backward, batch, shape, q.device, scores), scores.sinks is not None
    prepared = prepared_for(layer, Request(kind, *settings[1:], has_sinks))
    results = backward_results(q, k, v, has_sinks) if backward else forward_results(q, v)
    tensors = {
        place: x if _suits_a_job(x) else _token_major(x, x.shape).copy_(x) for place, x in given.items()
    }
    for place, x in zip(places, results, strict=False):
        tensors[place] = x if _suits_a_job(x) else _token_major(x, x.shape)
    job = Job(
        prepared.steps,
        kind,
        tensors,
        scores,
        d_sinks=results[3] if backward and has_sinks else None,
        lse_has_gradient=prepared.expects_d_lse or Place.D_LSE in given,
        reserved_sms=layer.comm.reserved_sms if layer.reserved_sms is None else layer.reserved_sms,
    )
    return prepared, job, results


def _call_of(layer: LayerPlan, prepared: Prepared, job: Job) -> Call:
    """Learned sinks differ in each layer and step, so values are no part of the kind of call. Those on a GPU
    are not read at all."""
    values: CheckItems = {
        name: Hashed.of(x.tolist())
        for name, x in (("the ALiBi slopes", job.scores.alibi_slopes), ("the sinks", job.scores.sinks))
        if x is not None and _device.may_read(x)
    }
    digest = hash((layer.digest, prepared.digest, digest_of(values) if values else 0))
    return Call(digest, (_DIRECTIONS[job.kind.backward], layer.check_items, prepared.check_items, values))


def _agree(layer: LayerPlan, prepared: Prepared, job: Job, call: Call) -> int:
    """Compares the call with the other ranks', unless that has been done. Returns the dropout seed.

    Ranks that are seeded alike draw the same seeds. Others have to fetch rank 0's at every call.
    """
    comm, seed, log = layer.comm, job.scores.seed, layer.comm.log
    needs_seed = job.scores.dropout > 0 and not layer.uses_own_seeds
    if comm.degree == 1 or (log is not None and log.has_agreed(layer, prepared.digest) and not needs_seed):
        return seed
    seeds = [theirs for (theirs,) in check_consistency(comm, call.joined_items(), [seed])]
    comm.open(job.kind.device)
    if log is not None:
        log.agree_on_plan(layer)
        log.agree_on_kind(prepared.digest)
    if needs_seed and layer.uses_own_seeds is None:
        layer.uses_own_seeds = len(set(seeds)) == 1
    return seeds[0] if needs_seed else seed
