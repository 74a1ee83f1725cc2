"""What travels through the model to its layers and its head.

A shard may end in padding, which attention and the head leave out. It gives the model a length that it can
use: one that is not 0, is a multiple of the tensor-parallel degree, or is the same in all micro-batches of a
pipeline.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ringspan._planning.plan import Plan
from ringspan._transformers.families import Reach
from ringspan._transformers.images import OwnImages

# The keyword arguments under which a Shard, and the input of a pipeline stage, pass through the model.
KEYWORD = "ringspan_shard"
STAGE_INPUT = "ringspan_stage_input"

# Keyword arguments that a model hands down to all its layers' functions, and that have no effect on those.
_HARMLESS = {
    *(
        "position_ids",
        "position_embeddings",
        "cache_position",
        "use_cache",
        "output_hidden_states",
        "output_router_logits",
        "return_dict",
    ),
    STAGE_INPUT,
}


def refuse_arguments(function: str, others: Mapping[str, object]) -> None:
    for name, given in others.items():
        if name not in _HARMLESS and given is not None and given is not False:
            raise NotImplementedError(f"{function} on shards would ignore its argument {name}")


class Extras(NamedTuple):
    """What a trainer wants of the logits beside log-probs. The functions get a chunk of them at a time, as
    [tokens, vocabulary]."""

    details: bool = False
    score: Callable[[Tensor, Tensor], Tensor] | None = None  # gives a value for each of these targets
    read: Callable[[Tensor, slice], None] | None = None  # sees all tokens, and is told which rows they are


class Shard:
    """This rank's plans and targets for one batch. It is neither a tensor nor a container, so that DDP, FSDP
    and pipelines pass it on unchanged."""

    def __init__(self, plans: dict[Reach, Plan], backend: str, has_padding: bool) -> None:
        self.handles = {reach: plan._handle for reach, plan in plans.items()}
        self.indices = next(iter(plans.values())).indices  # its length is a size that torch.compile can vary
        self.backend, self.has_padding = backend, has_padding
        self.temperature = 1.0
        self.columns = 0  # of the whole batch
        self.refusal: str | None = None  # why this shard's gradients would be scaled wrongly
        self.before_training: Callable[[], None] | None = None  # a forward with gradients calls it
        self.is_probe = False  # whether our operators are to treat each token alone, and send nothing
        self.rows: Tensor | None = None  # by term, like the targets
        self.targets: Tensor | None = None
        self.weight: Tensor | None = None  # of each term in the loss, if the model is to compute one
        self.extras = Extras()
        self.repeats: Tensor | None = None  # how many responses share each token, if any do
        self.positions: Tensor | None = None  # of its tokens, as the model gets them
        self.mend_queries: Callable[..., Tensor] | None = None  # see families.py
        self.images: OwnImages | None = None
        self.blank_images: Callable[[], OwnImages] | None = None  # for when only other replicas have images
        self.routed_with: Tensor | None = None  # a handle of the ranks whose tokens make one balance loss
        self.balance_weight: Tensor | None = None  # of this rank's share of that

    def without_padding(self, x: Tensor, dim: int) -> Tensor:
        return x.narrow(dim, 0, self.indices.size(0)) if self.has_padding else x

    def with_padding(self, x: Tensor, length: int) -> Tensor:
        """`x` is [1, tokens, ...]."""
        return F.pad(x, (0, 0) * (x.dim() - 2) + (0, length - x.size(1))) if self.has_padding else x


class LayerMask:
    """Stands in for the mask tensor that the model passes to a layer, so that attention learns what the layer
    sees."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
