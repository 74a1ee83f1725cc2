"""What a loss is divided by under data parallelism.

With replicas that the caller has named, a count is their total, and a loss is scaled for all their ranks.
With replicas that were found from DDP or FSDP, a count is their mean, and a loss is scaled for one group. The
gradient is the same, but the second also fits code that knows of one group alone.
"""

import math

import torch

from ringspan._distributed.consistency import check_across_mesh
from ringspan._parallelism.replicas import NAME_REPLICAS
from ringspan._parallelism.state import ParallelState


class MeanCount(float):
    """A count that comes from `count_targets`, and so is known to be the replicas' mean."""


class TargetCounter:
    """Counts targets over the replicas."""

    def __init__(self, state: ParallelState) -> None:
        self.state = state
        self.last_was_joint = True  # whether the last loss counted the replicas
        self._last_count = math.nan  # the caller may hand it back as a tensor
        self._known_means: set[str] = set()  # the arguments in which the caller gives means

    @property
    def counts_are_means(self) -> bool:
        return self.state.knows_replicas == "from wrapper"

    def counts_jointly(self, has_gradient: bool = True) -> bool:
        """Whether the replicas count together. A replica that was found from a wrapper may evaluate alone."""
        return not self.counts_are_means or (has_gradient and torch.is_grad_enabled())

    def count(self, own: int) -> float:
        """Collective over all replicas."""
        replicas = self.state.replicas
        total = replicas.total(own)
        self._last_count = MeanCount(total / replicas.degree) if self.counts_are_means else total
        return self._last_count

    def check_given(self, name: str, given: float, own: int) -> None:
        """Checks a count of the caller's own. Collective the first time.

        A caller that names no replicas may pass their mean, or their total with or without multiplying the
        loss by their number. Only the mean can be recognised, so only it is accepted: it equals what was just
        counted, or else it is below the total of the first batches.
        """
        if not self.counts_are_means or isinstance(given, MeanCount) or name in self._known_means:
            return
        replicas = self.state.replicas
        way_out = (
            f"give it what cp.count_targets returns, or {NAME_REPLICAS} and count all replicas, and do not "
            "multiply the loss by their number"
        )
        check_across_mesh(
            replicas.across, {f"{name}, which must be alike on replicas ({way_out})": float(given)}
        )
        if given >= replicas.total(own) and not math.isclose(given, self._last_count, rel_tol=1e-6):
            raise ValueError(f"DDP or FSDP has replicas, which {name} may count or not; {way_out}")
        self._known_means.add(name)
