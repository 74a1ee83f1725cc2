"""A rank's part of a batch, as the model's arguments.

A shard may end in filler tokens, which attention and the head leave out. They give a model the length that it
needs: not 0, a multiple of the tensor-parallel degree, or the same in all micro-batches of a pipeline.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ringspan._model.stream import Stream
from ringspan.plan import Plan, varying
from ringspan.terms import Terms

KEYWORD = "ringspan_shard"


class Shard:
    """What travels through the model's keywords to each attention and to the head. It is no tensor and no
    container, so that DDP, FSDP and pipelines pass it on as it is."""

    def __init__(self, plans: dict[int | None, Plan], backend: str, has_filler: bool) -> None:
        self.handles = {window: plan._handle for window, plan in plans.items()}
        self.indices = next(iter(plans.values())).indices  # its length is a size that torch.compile can vary
        self.backend, self.has_filler = backend, has_filler
        self.temperature = 1.0
        self.columns = 0  # of the whole batch
        self.refusal: str | None = None  # why this shard's gradients would be scaled wrongly
        self.before_training: Callable[[], None] | None = None  # for a forward with gradients to call
        self.is_probe = False  # whether attention is to treat each token alone, and send nothing
        self.rows: Tensor | None = None  # by term, like the targets
        self.targets: Tensor | None = None
        self.weight: Tensor | None = None  # of each term in the loss, if the model is to take it


class Batch(dict[str, Any]):
    """The model's keyword arguments on this rank."""

    plan: Plan
    terms: Terms | None
    """With labels or responses: what the output's `logprobs` and `entropy` are of."""

    def __init__(
        self, stream: Stream, plan: Plan, shard: Shard, length: int, device: torch.device, terms: Terms | None
    ) -> None:
        self.plan, self.terms, self.shard = plan, terms, shard
        self._shape, self._places = stream.shape, stream.places
        shard.columns = stream.shape[1]

        def filled(whole: Tensor, value: int) -> Tensor:
            own = plan.shard(whole)
            filler = own.new_full((length - len(own), *own.shape[1:]), value)
            return varying(torch.cat([own, filler])[None].to(device), 1)

        name = "inputs_embeds" if stream.tokens.is_floating_point() else "input_ids"
        super().__init__(
            {name: filled(stream.tokens, 0), KEYWORD: shard},
            # RoPE that depends on the length reads the largest position, which is then the whole batch's.
            position_ids=filled(stream.positions, stream.last_position),
            # With a mask, transformers does not take the jumps in a shard's positions for documents.
            attention_mask=varying(torch.ones(1, length, dtype=torch.bool, device=device), 1),
            use_cache=False,
        )

    def unshard(self, values: Tensor) -> Tensor:
        """Collective: from this rank's [1, tokens, ...], such as logits or hidden states, to the batch's
        [rows, columns, ...], with zeros on padding. Its gradient is that of `Plan.unshard`."""
        whole = self.plan.unshard(values[0, : len(self.plan.indices)])
        padded = whole.new_zeros(self._shape[0] * self._shape[1], *whole.shape[1:])
        return padded.index_copy(0, self._places.to(whole.device), whole).view(*self._shape, *whole.shape[1:])
