"""Which ranks share a node."""

import functools
import os
import socket
from collections.abc import Sequence

from ringspan._distributed.reports import Hashed

Nodes = tuple[int, ...]
"""Each rank's node, numbered from 0 in the order of their lowest ranks."""


@functools.cache
def node_name() -> int:
    """Containers on different machines may have one host name, but torchrun numbers their nodes."""
    return int(Hashed.of((socket.gethostname(), os.environ.get("GROUP_RANK"))), 16)


def numbered(names: Sequence[int]) -> Nodes:
    numbers: dict[int, int] = {}
    return tuple(numbers.setdefault(name, len(numbers)) for name in names)


def consecutive(ranks_per_node: int, degree: int) -> Nodes:
    """0 ranks per node stands for all."""
    return tuple(rank // (ranks_per_node or degree) for rank in range(degree))
