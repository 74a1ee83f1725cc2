"""The hardware that plans are made for."""

from collections.abc import Sequence
from typing import NamedTuple

from ringspan._distributed.communicator import Communicator
from ringspan._distributed.nodes import Nodes, consecutive, numbered
from ringspan._native import integer, integers

_GPUS_PER_NODE = 8


class Machine(NamedTuple):
    """The hardware that "auto" and "relay" assume. The defaults describe CPUs. A plan without a machine takes
    those, or `Machine.gpus()` for an NCCL group, and finds the nodes itself."""

    ranks_per_node: int | None = 0  # consecutive ones; 0 if all are on one node, and None to find the nodes
    flops: float = 2e11  # what one rank achieves in attention
    bandwidth: float = 3e9  # bytes a second into a rank, from other nodes
    node_bandwidth: float = 1e10  # the same from ranks on its own node
    latency: float = 5e-6  # seconds for each exchange
    nodes: Sequence[int] | None = (
        None  # in place of ranks_per_node: a number for each rank, alike on one node
    )

    @staticmethod
    def gpus() -> "Machine":
        """Round figures for nodes of eight H100s."""
        return Machine(_GPUS_PER_NODE, 4e14, 4e10, 3e11, 1e-5)


def usual_machine(comm: Communicator) -> Machine:
    return (Machine.gpus() if comm.on_gpus else Machine())._replace(ranks_per_node=None)


def stated_nodes(machine: Machine, comm: Communicator) -> Nodes:
    """A guess if the machine leaves the nodes to be found."""
    if machine.nodes is not None:
        names = integers("the machine's nodes", machine.nodes)
        if len(names) != comm.degree:
            raise ValueError(
                f"the machine names the nodes of {len(names)} ranks, but the group has {comm.degree}"
            )
        return numbered(names)
    if machine.ranks_per_node is None:
        return consecutive(_GPUS_PER_NODE if comm.on_gpus else 0, comm.degree)
    if integer("ranks_per_node", machine.ranks_per_node) < 0:
        raise ValueError(f"ranks_per_node is {machine.ranks_per_node}, but cannot be negative")
    return consecutive(machine.ranks_per_node, comm.degree)
