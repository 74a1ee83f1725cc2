"""Measures the links between all of the world's ranks."""

from collections.abc import Callable, Hashable, Sequence

import torch
import torch.distributed as dist

from ringspan._distributed.nodes import Nodes


def rings_between_nodes(nodes: Nodes) -> Sequence[Hashable]:
    """The first ranks of all nodes form one ring, the second ranks another, and so on."""
    return [nodes[:rank].count(node) for rank, node in enumerate(nodes)]


def ring_exchange(rings: Sequence[Hashable], size: int, device: torch.device) -> Callable[[], None] | None:
    """`rings` names each rank's. The result sends `size` bytes around all rings at once, so that links are as
    busy as in training. It is None if no ring has two ranks."""
    if len(set(rings)) == len(rings):
        return None
    rank = dist.get_rank()
    ring = [peer for peer, name in enumerate(rings) if name == rings[rank]]
    after, before = (ring[(ring.index(rank) + step) % len(ring)] for step in (1, -1))
    sent, received = torch.zeros(2, size, dtype=torch.uint8, device=device)

    def exchange() -> None:
        if len(ring) > 1:
            for work in dist.batch_isend_irecv(
                [dist.P2POp(dist.irecv, received, before), dist.P2POp(dist.isend, sent, after)]
            ):
                work.wait()

    return exchange
