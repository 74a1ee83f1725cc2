"""A causal convolution on a shard.

The kernel runs over the rank's rows as they lie, which is right for all but the first few of each section.
Those are computed again in a second, small call, each behind the inputs that really come before it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan._recurrent.kernel_calls import Kernel
from ringspan._recurrent.routes import Collective, Route, send_rows
from ringspan._recurrent.steps import Steps


class _Edges(NamedTuple):
    """Each section has a window: the inputs before it, and as many of its own."""

    taken: Tensor  # the rows that are sent, and then those that are wrong
    halo: Route  # from the former
    windows: Tensor  # rows of the table of a zero row, the wrong rows' inputs and the halo
    results: Tensor  # where the windows have the wrong rows' outputs


def _edges(steps: Steps) -> _Edges:
    history, halo = steps.history, steps.halo
    rows, tokens, starts = torch.tensor(
        [(x.row, x.tokens, -1 if x.start is None else x.start) for x in steps.sections], device="cpu"
    ).T[..., None]
    offsets = torch.arange(history, device="cpu")
    is_own = offsets < tokens
    own = is_own.flatten().cumsum(0).view_as(is_own)
    before = torch.where(starts < 0, 0, 1 + own[-1, -1] + starts * history + offsets)
    results = torch.cat([torch.zeros_like(is_own), is_own], 1).flatten().nonzero().flatten()
    sent = halo.sent._replace(rows=torch.arange(len(halo.sent.rows), device=steps.device))
    return _Edges(
        torch.cat([halo.sent.rows, steps.on_device((rows + offsets)[is_own])]),
        halo._replace(sent=sent, source_rows=len(sent.rows)),
        steps.on_device(torch.cat([before, own], 1).flatten()),
        steps.on_device(results),
    )


def convolve(
    collective: Collective,
    steps: Steps,
    kernel: Kernel,
    options: dict[str, Any],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """`x` and the result are [rows, channels]."""

    def run(rows: Tensor) -> Tensor:
        out: Tensor = kernel(rows.T[None], weight, bias, **options)
        return out.squeeze(0).T

    if steps.history == 0 or (len(steps.sections) == 1 and not steps.has_cuts):
        return run(x)
    edges = steps.derived(_edges)
    sizes = [edges.halo.source_rows, len(edges.results)]
    sent, own = x.index_select(0, edges.taken).split_with_sizes(sizes)
    halo = [send_rows(collective, edges.halo, sent)] if steps.has_cuts else []
    windows = torch.cat([x.new_zeros(1, x.size(1)), own, *halo]).index_select(0, edges.windows)
    return run(x).index_copy(0, edges.taken[sizes[0] :], run(windows).index_select(0, edges.results))
