"""Finds the state that each section starts from.

A section maps that state to `transition @ state + end`. So all ranks compute their ends and transitions at
the same time, and only these and the states travel. Backward is the same scan in reverse.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan._handles import handle_of, held_by
from ringspan._recurrent.routes import Collective
from ringspan._recurrent.steps import Steps


class _Scan:
    def __init__(self, collective: Collective, steps: Steps) -> None:
        self.collective, self.steps = collective, steps


def starting_states(
    collective: Collective,
    steps: Steps,
    maps: Mapping[int, tuple[Tensor, Tensor | None]],
    shapes: tuple[tuple[int, int], tuple[int, int]],
    after: Tensor,
) -> tuple[Sequence[Tensor], Tensor]:
    """Collective and differentiable. Returns the states by `Section.start`, in fp32 or wider.

    Args:
        maps: by `Section.end`, its end and, if it resumes, its transition. Both have the heads first.
        shapes: those of one head's end and transition. A transition of (1, 1) is a factor.
        after: the output of a kernel. If it needs a gradient, backward runs on this rank too.

    Also returns no rows of `after`'s shape, to be joined to the rank's output: a rank that uses no state must
    still take part in backward.
    """
    dtype, ordered = torch.promote_types(after.dtype, torch.float32), [maps[i] for i in range(len(maps))]
    none, zeros = (after.new_zeros(0, *shapes[0], dtype=dtype), after.new_zeros((), dtype=dtype))
    ends = torch.cat([none, *(end.to(dtype) for end, _ in ordered)])
    transitions = torch.cat(
        [zeros.expand(0, *shapes[1])]
        + [zeros.expand(steps.heads, *shapes[1]) if x is None else x.to(dtype) for _, x in ordered]
    )
    starts, _ = _scan(ends, transitions, after, handle_of(_Scan(collective, steps)))
    tie = starts[:0].to(after.dtype).reshape(0, *after.shape[1:])
    return starts.unflatten(0, (steps.resuming, steps.heads)).unbind(), tie


def _add_product(to: Tensor, transition: Tensor, state: Tensor) -> None:
    if transition.size(-1) == 1:
        to.addcmul_(transition, state)
    else:
        to.baddbmm_(transition, state)


@torch.library.custom_op("ringspan::scan", mutates_args=())
def _scan(ends: Tensor, transitions: Tensor, after: Tensor, handle: Tensor) -> tuple[Tensor, Tensor]:
    """Also returns the transitions that this rank has scanned over, for backward."""
    scan: _Scan = held_by(handle)
    steps = scan.steps
    states, scanned = scan.collective.exchange(1, (steps.ends, ends), (steps.transitions, transitions))
    for to, before, rows in steps.scan:
        _add_product(states[to : to + rows], scanned[to : to + rows], states[before : before + rows])
    return scan.collective.exchange(2, (steps.starts, states))[0], scanned


@torch.library.custom_op("ringspan::scan_backward", mutates_args=())
def _scan_backward(
    d_starts: Tensor, starts: Tensor, scanned: Tensor, handle: Tensor
) -> tuple[Tensor, Tensor]:
    """A transition's gradient does not travel, since it follows from that of the end beside it."""
    scan: _Scan = held_by(handle)
    steps = scan.steps
    (d_states,) = scan.collective.exchange(-2, (steps.starts.reversed(), d_starts))
    for to, before, rows in reversed(steps.scan):
        _add_product(d_states[before : before + rows], scanned[to : to + rows].mT, d_states[to : to + rows])
    (d_ends,) = scan.collective.exchange(-1, (steps.ends.reversed(), d_states))
    d_transitions = d_ends.new_zeros(len(d_ends), *scanned.shape[1:])
    for _, _, start, end in steps.sections:
        if start is not None and end is not None:
            state, d_end, d_transition = (
                x.narrow(0, i * steps.heads, steps.heads)
                for x, i in ((starts, start), (d_ends, end), (d_transitions, end))
            )
            if scanned.size(-1) == 1:
                d_transition.copy_((d_end * state).sum((1, 2), keepdim=True))
            else:
                d_transition.baddbmm_(d_end, state.mT)
    return d_ends, d_transitions


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    ctx.handle = inputs[3]
    ctx.save_for_backward(*output)


def _backward(ctx: Any, d_starts: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_scan_backward(d_starts, *ctx.saved_tensors, ctx.handle), None, None


_scan.register_autograd(_backward, setup_context=_save)
