"""Mamba-2's scan on a shard.

The kernel starts every section from zero. A state only decays, by one factor for each head and token, so a
section's final state and its outputs' share of the starting state are one GEMM each.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ringspan._recurrent.kernel_calls import Kernel, KernelCall, KernelCalls, takes_packed
from ringspan._recurrent.routes import Collective
from ringspan._recurrent.scan import starting_states
from ringspan._recurrent.steps import Section, Steps


def _stretches(steps: Steps) -> list[Section]:
    """The sections, with neighbours that are whole documents joined."""
    joined = []
    for is_whole, group in itertools.groupby(steps.sections, lambda x: x.start is None and x.end is None):
        sections = list(group)
        joined += [sections[0]._replace(tokens=sum(x.tokens for x in sections))] if is_whole else sections
    return joined


def mamba2(
    collective: Collective,
    steps: Steps,
    kernel: Kernel,
    options: dict[str, Any],
    x: Tensor,
    dt: Tensor,
    B: Tensor,
    C: Tensor,
    A: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
) -> Tensor:
    """The first four are [rows, heads or groups, ...]."""
    dt = dt.to(torch.promote_types(dt.dtype, torch.float32))
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if options["dt_softplus"] else dt).clamp(*options["dt_limit"])
    chunk, (heads, dim), (groups, width) = options["chunk_size"], x.shape[1:], B.shape[1:]

    def run(call: KernelCall, inputs: Sequence[Tensor], A: Tensor = A) -> Tensor:
        x, dt, B, C = inputs
        packing = {} if call.seq_idx is None else {"seq_idx": call.seq_idx}
        out: Tensor = kernel(x, dt, A, B, C, chunk_size=chunk, D=D, dt_limit=options["dt_limit"], **packing)
        return out

    def trial(values: Tensor, call: KernelCall) -> Tensor:
        return run(call, [values, *(y.new_ones(*values.shape[:2], *y.shape[1:]) for y in (dt, B, C))], 0 * A)

    calls = steps.derived(KernelCalls, takes_packed(kernel, x, trial), chunk, False)
    out = calls.output([run(call, inputs).flatten(0, 1) for call, inputs in calls.inputs(x, dt, B, C)])
    if not steps.has_cuts:
        return out

    sections, maps = steps.derived(_stretches), dict[int, tuple[Tensor, Tensor | None]]()
    lengths = [section.tokens for section in sections]
    log_decays, parts = (dt * A).split_with_sizes(lengths), list(out.split_with_sizes(lengths))
    for section, log_decay, step, value, key in zip(
        sections, log_decays, *(y.split_with_sizes(lengths) for y in (dt, x, B)), strict=True
    ):
        if section.end is not None:
            # Summed from the end, so that the tokens that still count there lose no precision.
            from_here = log_decay.flip(0).cumsum(0).flip(0)
            weights = step * F.pad(from_here[1:], (0, 0, 0, 1)).exp()
            weighted = (value * weights[..., None]).to(out.dtype).reshape(len(key), groups, -1)
            end = torch.einsum("tgv,tgn->gvn", weighted, key.to(out.dtype)).reshape(heads, dim, width)
            maps[section.end] = end, None if section.start is None else from_here[0].exp().view(heads, 1, 1)
    states, tie = starting_states(collective, steps, maps, ((dim, width), (1, 1)), out)
    for i, (section, query) in enumerate(zip(sections, C.split_with_sizes(lengths), strict=True)):
        if section.start is not None:
            state = states[section.start].to(out.dtype).view(groups, -1, width)
            read = torch.einsum("tgn,gvn->tgv", query.to(out.dtype), state).reshape(-1, heads, dim)
            parts[i] = parts[i].addcmul(read, log_decays[i].cumsum(0).exp()[..., None]).to(out.dtype)
    return torch.cat([*parts, tie])
