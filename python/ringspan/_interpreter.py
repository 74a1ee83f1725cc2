"""Carries out a pass's steps. It knows no mask, layout, strategy or kernel."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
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
    reserved_sms: int = 0

    @property
    def device(self) -> torch.device:
        return self.workspace.device


Compute = Callable[[Step], None]
"""Carries out the steps of a job that are no transfer and no wait."""


def interpret(job: Job, compute: Compute, peers: Peers) -> None:
    """NCCL ends batches in order, so each of the plan's exchanges is one batch."""
    queued: list[Transfer] = []
    started: dict[int, list[Work]] = {}
    for step in job.steps.steps:
        if step.kind in (Kind.SEND, Kind.RECEIVE):
            data = job.steps.buffer_view(job.workspace, step.views[0])
            queued.append(Transfer(step.kind == Kind.SEND, step.peer, data))
        elif step.kind == Kind.LAUNCH:
            started.update(zip(step.items, peers.start(queued), strict=True))
            queued = []
        elif step.kind == Kind.WAIT:
            for transfer in step.items:
                for work in started.pop(transfer):
                    work.wait()
        else:
            compute(step)
