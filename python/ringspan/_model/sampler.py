"""The same rows for the ranks of a group, and others for each replica."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset, DistributedSampler

from ringspan._model.replicas import Replicas
from ringspan._model.surroundings import NAME_REPLICAS


class GroupSampler(DistributedSampler[Any]):
    """It asks for the replicas when it is first used, since DDP or FSDP may wrap the model before then."""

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
