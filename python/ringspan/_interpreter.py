"""Carries out a pass's steps. It knows no mask, layout, strategy or kernel."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ringspan._peers import Peers, Transfer, Work
from ringspan._scores import Scores
from ringspan._steps import Kind, Pass, Place, Step


@dataclass(frozen=True)
class Job:
    """One pass over one row of the batch."""

    steps: Pass
    row: int
    tensors: dict[Place, Tensor]  # each [tokens, heads, width]
    workspace: Tensor
    scores: Scores
    d_sinks: Tensor | None
    lse_has_gradient: bool  # on any rank


Compute = Callable[[Step], None]
"""Carries out the steps of a job that are no transfer and no wait."""


def interpret(job: Job, compute: Compute, peers: Peers) -> None:
    """NCCL ends batches in order, so transfers that all ranks start at the same point of the plan must share
    one. No wait or attention lies between those, so a batch starts just before either."""
    queued: dict[int, Transfer] = {}
    started: dict[int, list[Work]] = {}
    for step in job.steps.steps:
        if queued and step.kind in (Kind.WAIT, Kind.ATTEND):
            started.update(zip(queued, peers.start(list(queued.values())), strict=True))
            queued.clear()
        if step.kind in (Kind.SEND, Kind.RECEIVE):
            data = job.steps.buffer_view(job.workspace, step.views[0])
            queued[step.items.start] = Transfer(step.kind == Kind.SEND, step.peer, data)
        elif step.kind == Kind.WAIT:
            for transfer in step.items:
                for work in started.pop(transfer):
                    work.wait()
        else:
            compute(step)
