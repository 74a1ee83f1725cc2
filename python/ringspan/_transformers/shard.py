"""What travels through the model to its attention layers and its head.

A shard may end in padding, which attention and the head leave out. It gives the model a length that it can
use: one that is not 0, is a multiple of the tensor-parallel degree, or is the same in all micro-batches of a
pipeline.
"""

from collections.abc import Callable

from torch import Tensor

from ringspan._planning.plan import Plan

# The keyword arguments under which a Shard, and the input of a pipeline stage, pass through the model.
KEYWORD = "ringspan_shard"
STAGE_INPUT = "ringspan_stage_input"


class Shard:
    """This rank's plans and targets for one batch. It is neither a tensor nor a container, so that DDP, FSDP
    and pipelines pass it on unchanged."""

    def __init__(self, plans: dict[int | None, Plan], backend: str, has_padding: bool) -> None:
        self.handles = {window: plan._handle for window, plan in plans.items()}
        self.indices = next(iter(plans.values())).indices  # its length is a size that torch.compile can vary
        self.backend, self.has_padding = backend, has_padding
        self.temperature = 1.0
        self.columns = 0  # of the whole batch
        self.refusal: str | None = None  # why this shard's gradients would be scaled wrongly
        self.before_training: Callable[[], None] | None = None  # a forward with gradients calls it
        self.is_probe = False  # whether attention is to treat each token alone, and send nothing
        self.rows: Tensor | None = None  # by term, like the targets
        self.targets: Tensor | None = None
        self.weight: Tensor | None = None  # of each term in the loss, if the model is to compute one


class LayerMask:
    """Stands in for the mask tensor that the model passes to a layer, so that attention learns the layer's
    window."""

    def __init__(self, window: int | None) -> None:
        self.window = window
