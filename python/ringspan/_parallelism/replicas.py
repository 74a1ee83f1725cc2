"""Data parallelism. A replica is a context-parallel group that trains the same weights on batches of its
own."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, DistributedSampler

from ringspan._distributed.communicator import Communicator
from ringspan._distributed.consistency import check_across_mesh, check_consistency

NAME_REPLICAS = "pass data_parallel= to parallelize"


@dataclass(frozen=True)
class Replicas:
    group: Communicator  # this rank's context-parallel group
    across: tuple[Communicator, ...]  # exchanging over each of these in turn reaches every replica
    includes_group: bool  # whether that reaches all ranks of each replica, or only one of each
    ranks: int  # of all replicas together
    index: int | None  # of this replica, or None if the groups form no regular mesh

    @staticmethod
    def named(group: Communicator, dp_comm: Communicator) -> "Replicas":
        return Replicas(group, (dp_comm,), False, group.degree * dp_comm.degree, dp_comm.rank)

    @staticmethod
    def under(group: Communicator, across: tuple[Communicator, ...], members: Sequence[int]) -> "Replicas":
        """Derives the replicas from `members`, the ranks over which DDP or FSDP reduces. `across` has a
        communicator for each dimension of their mesh."""
        own = [place for place, member in enumerate(sorted(members)) if member in group.members]
        if len(own) > 1:
            return Replicas(group, across, True, len(members), _index_of(own, len(members)))
        index = 0
        for comm in across:
            index = index * comm.degree + comm.rank
        return Replicas(group, across, False, group.degree * len(members), index)

    @property
    def degree(self) -> int:
        return -(-self.ranks // self.group.degree)

    def total(self, count: int) -> int:
        """Collective: sums a count over the replicas. All ranks of one replica pass the same count."""
        count = 0 if self.includes_group and self.group.rank else count
        for done, comm in enumerate(self.across, 1):
            try:
                count = sum(
                    theirs for (theirs,) in check_consistency(comm, {"the call": "counting targets"}, [count])
                )
            except Exception as error:
                check_across_mesh(self.across[done:], error)
        return count

    def all_reduce(self, share: Tensor) -> Tensor:
        """Collective: sums over all ranks of all replicas. It may overwrite `share`."""
        for comm in self.across if self.includes_group else (self.group, *self.across):
            share = comm.all_reduce(share)
        return share


def _index_of(places: list[int], ranks: int) -> int | None:
    """Returns the index of the group with these places among so many ranks, if the groups are one dimension
    of a mesh."""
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
    """Finds the DDP wrappers of a model. A module has no reference to its wrapper, so this asks the garbage
    collector for all instances of DDP, which takes some tens of milliseconds."""
    kinds = [DistributedDataParallel]
    for kind in kinds:
        kinds += kind.__subclasses__()
    wrappers = [x for x in gc.get_referrers(*kinds) if type(x) in kinds]
    return [ddp for ddp in wrappers if "reducer" in vars(ddp) and any(x is model for x in ddp.modules())]


class GroupSampler(DistributedSampler[Any]):
    """Gives the ranks of a group the same rows, and each replica its own. It looks for the replicas only when
    it is first used, since DDP or FSDP may wrap the model after the sampler is made."""

    def __init__(self, dataset: Dataset[Any], replicas: Callable[[], Replicas], **options: Any) -> None:
        super().__init__(dataset, 1, 0, **options)
        self._replicas: Callable[[], Replicas] | None = replicas
        del self.num_replicas, self.rank, self.num_samples, self.total_size

    def __getattr__(self, name: str) -> Any:
        if name not in ("num_replicas", "rank", "num_samples", "total_size") or self._replicas is None:
            raise AttributeError(name)
        replicas, epoch = self._replicas(), self.epoch
        if replicas.index is None:
            raise ValueError(f"cp.sampler cannot number groups that form no mesh; {NAME_REPLICAS}")
        super().__init__(
            self.dataset, replicas.degree, replicas.index, self.shuffle, self.seed, self.drop_last
        )
        self._replicas, self.epoch = None, epoch
        return getattr(self, name)
