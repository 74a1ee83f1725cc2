"""What a loss is divided by under data parallelism.

With replicas that the caller has named, a count is their total, and a loss is scaled for all their ranks.
With replicas that were found from DDP or FSDP, a count is their mean, and a loss is scaled for one group. The
gradient is the same, but the second also fits code that knows of one group alone.
"""

import math

import torch

from ringspan._agreement import agree_in_turn
from ringspan._model.surroundings import NAME_REPLICAS, Surroundings


class MeanCount(float):
    """From `count_targets`, and so known to be the replicas' mean."""


class Counter:
    def __init__(self, around: Surroundings) -> None:
        self.around = around
        self.last_was_joint = True  # whether the last loss counted the replicas
        self._last_count = math.nan  # the caller may hand it back as a tensor
        self._known_means: set[str] = set()  # the arguments in which the caller gives means

    @property
    def takes_means(self) -> bool:
        return self.around.knows_replicas == "from wrapper"

    def joins(self, has_gradient: bool = True) -> bool:
        """Whether the replicas count together. One that was found may evaluate alone."""
        return not self.takes_means or (has_gradient and torch.is_grad_enabled())

    def count(self, own: int) -> float:
        """Collective over all replicas."""
        replicas = self.around.replicas
        total = replicas.total(own)
        self._last_count = MeanCount(total / replicas.degree) if self.takes_means else total
        return self._last_count

    def check_given(self, name: str, given: float, own: int) -> None:
        """Collective the first time. Code that names no replicas may count their mean, or count all and
        multiply the loss, or not. Only a mean can be told from the others: it is the one just counted,
        or below the first batches' total."""
        if not self.takes_means or isinstance(given, MeanCount) or name in self._known_means:
            return
        replicas = self.around.replicas
        way_out = (
            f"give it what cp.count_targets returns, or {NAME_REPLICAS} and count all replicas, and do not "
            "multiply the loss by their number"
        )
        agree_in_turn(replicas.across, {f"{name}, which must be alike on replicas ({way_out})": float(given)})
        if given >= replicas.total(own) and not math.isclose(given, self._last_count, rel_tol=1e-6):
            raise ValueError(f"DDP or FSDP has replicas, which {name} may count or not; {way_out}")
        self._known_means.add(name)
