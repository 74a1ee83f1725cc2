"""Carries out a pass's phases in order. It knows no mask, layout, strategy or kernel."""

from collections.abc import Sequence

from ringspan._backends.interface import Started
from ringspan._distributed.communicator import Communicator, Transfer, Work
from ringspan._planning.steps import Pass


def execute(steps: Pass, started: Started, comm: Communicator, tag: int) -> None:
    """Starts and awaits the exchanges, and hands everything between them to the backend in one call."""
    lent = comm.lend(started.workspace) if steps.message_types else started.workspace
    typed = {dtype: lent.view(dtype) for dtype in steps.message_types}
    exchanges: list[Sequence[Work]] = []
    for waits, computed, messages in steps.phases:
        for exchange in waits:
            for work in exchanges[exchange]:
                work.wait()
        try:
            if computed:
                started.compute(computed)
        except Exception as error:
            if (log := comm.log) is not None:
                log.fail(error)
            raise
        if messages:
            transfers = [
                Transfer(sending, peer, typed[dtype][a:b]) for sending, peer, dtype, a, b in messages
            ]
            exchanges.append(comm.start(transfers, tag))
