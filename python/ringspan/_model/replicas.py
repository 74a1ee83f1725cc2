"""Data parallelism: the groups that train the same weights on different batches."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ringspan._agreement import agree, agree_in_turn
from ringspan._peers import Peers


@dataclass(frozen=True)
class Replicas:
    group: Peers  # this rank's, which shares one batch
    across: tuple[Peers, ...]  # an exchange over each in turn reaches every replica
    includes_group: bool  # whether that reaches all ranks of each, or only this rank's counterparts
    ranks: int  # of all replicas
    index: int | None  # of this one, unless the groups lie in no regular pattern

    @staticmethod
    def named(group: Peers, counterparts: Peers) -> "Replicas":
        return Replicas(group, (counterparts,), False, group.degree * counterparts.degree, counterparts.rank)

    @staticmethod
    def under(group: Peers, across: tuple[Peers, ...], members: Sequence[int]) -> "Replicas":
        """From the ranks over which DDP or FSDP reduces: `members`, whose dimensions are `across`."""
        own = [place for place, member in enumerate(sorted(members)) if member in group.members]
        if len(own) > 1:
            return Replicas(group, across, True, len(members), _index_of(own, len(members)))
        index = 0
        for peers in across:
            index = index * peers.degree + peers.rank
        return Replicas(group, across, False, group.degree * len(members), index)

    @property
    def degree(self) -> int:
        return -(-self.ranks // self.group.degree)

    def total(self, count: int) -> int:
        """Collective: the sum of a count that each group's ranks have alike."""
        count = 0 if self.includes_group and self.group.rank else count
        for done, peers in enumerate(self.across, 1):
            try:
                count = sum(theirs for (theirs,) in agree(peers, {"the call": "counting targets"}, [count]))
            except Exception as error:
                agree_in_turn(self.across[done:], error)
        return count

    def sum(self, share: Tensor) -> Tensor:
        """Collective: over all ranks of all replicas. It may overwrite `share`."""
        for peers in self.across if self.includes_group else (self.group, *self.across):
            share = peers.sum(share)
        return share


def _index_of(places: list[int], ranks: int) -> int | None:
    """Which group has these places among so many ranks, if the groups are one dimension of a mesh."""
    stride = places[1] - places[0]
    span = stride * len(places)
    block, offset = divmod(places[0], span)
    is_regular = (
        ranks % span == 0
        and offset < stride
        and places == list(range(places[0], ranks, stride))[: len(places)]
    )
    return block * stride + offset if is_regular else None


def ddp_around(model: nn.Module) -> list[DistributedDataParallel]:
    """Nothing leads from a module to its wrapper, but the garbage collector finds a class's instances, in
    some tens of milliseconds."""
    kinds = [DistributedDataParallel]
    for kind in kinds:
        kinds += kind.__subclasses__()
    wrappers = [x for x in gc.get_referrers(*kinds) if type(x) in kinds]
    return [ddp for ddp in wrappers if "reducer" in vars(ddp) and any(x is model for x in ddp.modules())]
