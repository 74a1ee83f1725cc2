"""Carries out a pass's steps in order. It knows no mask, layout, strategy or kernel."""

from ringspan._backends.interface import Compute, Job
from ringspan._distributed.communicator import Communicator, Transfer, Work
from ringspan._planning.steps import StepKind


def execute(job: Job, compute: Compute, comm: Communicator) -> None:
    """Starts and awaits the transfers itself, and hands every other step to `compute`.

    NCCL finishes one batch of transfers before it begins the next. So transfers are queued until the plan
    launches them, and each of the plan's exchanges becomes one batch.
    """
    queued: list[Transfer] = []
    started: dict[int, list[Work]] = {}
    for step in job.steps.steps:
        if step.kind in (StepKind.SEND, StepKind.RECEIVE):
            data = job.steps.buffer_view(job.workspace, step.views[0])
            queued.append(Transfer(step.kind == StepKind.SEND, step.peer, data))
        elif step.kind == StepKind.LAUNCH:
            started.update(zip(step.items, comm.start(queued), strict=True))
            queued = []
        elif step.kind == StepKind.WAIT:
            for transfer in step.items:
                for work in started.pop(transfer):
                    work.wait()
        else:
            compute(step)
