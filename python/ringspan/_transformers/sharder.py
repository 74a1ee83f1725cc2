"""Cuts this rank's part out of a packed batch, and makes the plans for it. It sends nothing."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan._attention.prepared import Request, prepare_ahead
from ringspan._batches.packed import PackedBatch, digest
from ringspan._device import to_device
from ringspan._distributed.communicator import Communicator
from ringspan._distributed.reports import CheckItems, Hashed
from ringspan._loss.logprobs import check_temperature
from ringspan._loss.predictions import check_targets
from ringspan._loss.terms import Terms
from ringspan._parallelism.state import Placement
from ringspan._planning.mask import Mask
from ringspan._planning.plan import Plan, mark_dynamic
from ringspan._transformers.anatomy import body_of, text_config
from ringspan._transformers.families import FULL, Layers, Reach, family_of, layers_of, rope_reads_the_length
from ringspan._transformers.images import OwnImages
from ringspan._transformers.shard import KEYWORD, Shard
from ringspan._transformers.vision import Image, Vision

_SAME = "each rank of a group needs the same batch; see cp.sampler"
_MOST_AHEAD = 256  # batches whose plans are kept; a step may take so many before it shards the first


class Batch(dict[str, Any]):
    """The model's keyword arguments on this rank."""

    plan: Plan
    terms: Terms | None
    """With labels or responses: what the output's `logprobs` and `entropy` are of."""

    def __init__(
        self,
        packed: PackedBatch,
        plan: Plan,
        shard: Shard,
        length: int,
        device: torch.device,
        terms: Terms | None,
    ) -> None:
        self.plan, self.terms, self.shard = plan, terms, shard
        self._shape, self._places = packed.shape, packed.places
        shard.columns = packed.shape[1]

        def padded_shard(whole: Tensor, value: int) -> Tensor:
            own = plan.shard(whole)
            padding = own.new_full((length - len(own), *own.shape[1:]), value)
            return mark_dynamic(to_device(torch.cat([own, padding])[None], device), 1)

        # RoPE that depends on the length reads the largest position, which is then the whole batch's.
        shard.positions = positions = padded_shard(packed.positions, packed.last_position)
        if (repeats := packed.repeats) is not None:
            shard.repeats = to_device(plan.shard(repeats), device)
        if packed.axes is not None:
            positions = mark_dynamic(padded_shard(packed.axes.T, packed.last_position).permute(2, 0, 1), 2)
        name = "inputs_embeds" if packed.tokens.is_floating_point() else "input_ids"
        super().__init__(
            {name: padded_shard(packed.tokens, 0), KEYWORD: shard},
            position_ids=positions,
            # With a mask, transformers does not take the jumps in a shard's positions for documents.
            attention_mask=mark_dynamic(torch.ones(1, length, dtype=torch.bool, device=device), 1),
            use_cache=False,
        )

    def unshard(self, values: Tensor) -> Tensor:
        """Collective: turns this rank's [1, tokens, ...], such as logits or hidden states, into the batch's
        [rows, columns, ...], with zeros on padding. Its gradient is that of `Plan.unshard`."""
        whole = self.plan.unshard(values[0, : len(self.plan.indices)])
        padded = whole.new_zeros(self._shape[0] * self._shape[1], *whole.shape[1:])
        return padded.index_copy(0, to_device(self._places, whole.device), whole).view(
            *self._shape, *whole.shape[1:]
        )


Plans = dict[Reach, Plan]
"""A plan for each mask that a layer may ask for. They share one layout."""


class Documents(NamedTuple):
    """All that a batch's plans depend on."""

    layers: Layers
    lengths: tuple[int, ...] = (0,)
    parents: tuple[int, ...] | None = None
    spans: tuple[tuple[int, int], ...] = ()

    def mask(self, reach: Reach) -> Mask:
        return Mask(
            self.lengths, sliding_window=reach[0], chunk=reach[1], parents=self.parents, spans=self.spans
        )


class Sharder:
    def __init__(self, model: Any, comm: Communicator, backend: str, plan_options: dict[str, Any]) -> None:
        self.model, self.comm, self.backend, self.plan_options = model, comm, backend, plan_options
        self._requests: defaultdict[Reach, dict[Request, None]] = defaultdict(dict)
        self._ahead: dict[Documents, Plans] = {}  # the oldest first

    def plans(self, documents: Documents, with_backward: bool) -> Plans:
        """Makes the plans, and prepares them for the calls that the model has made on earlier batches."""
        attention, recurrent = documents.layers
        masks = {reach: documents.mask(reach) for reach in dict.fromkeys([*attention, FULL])}
        options = {"recurrent_layers": recurrent} | self.plan_options
        plan = Plan([masks[x] for x in attention], self.comm, **options)  # type: ignore[arg-type]
        plans = {x: plan[attention.index(x)] if x in attention else plan._with_mask(masks[x]) for x in masks}
        for each in plans.values():
            each._layer.uses_own_seeds = True  # the ranks draw the same ones; see `group_seed`
        prepare_ahead({each._layer: self._requests[x] for x, each in plans.items()}, with_backward)
        return plans

    def plan_ahead(self, packed: PackedBatch, with_backward: bool) -> None:
        """Keeps the plans for a later `shard` of the same documents. One thread at a time may call it."""
        documents = self._documents_of(packed)
        self._ahead[documents] = self.plans(documents, with_backward)
        for key in list(self._ahead)[:-_MOST_AHEAD]:
            self._ahead.pop(key, None)

    def vision_of(self, packed: PackedBatch) -> Vision | None:
        kind = family_of(self.model.config).vision
        return None if kind is None else kind(self.model.config, packed, packed.media)

    def _documents_of(self, packed: PackedBatch) -> Documents:
        vision, parents = self.vision_of(packed), None if packed.parents is None else tuple(packed.parents)
        spans = tuple(vision.spans()) if vision else ()
        return Documents(layers_of(text_config(self.model)), tuple(packed.lengths), parents, spans)

    def _read_images(self, packed: PackedBatch) -> list[Image]:
        """Also gives the batch the positions and the ids that its images need."""
        if (vision := self.vision_of(packed)) is None:
            if packed.axes is not None:
                raise ValueError("this model takes no position_ids with three dimensions")
            return []
        if images := vision.images():  # Gemma's id for an image may lie outside its vocabulary
            places = torch.cat([image.places for image in images]).to(packed.tokens.device)
            packed.tokens = packed.tokens.index_fill(0, places, 0)
        packed.axes = vision.axes(body_of(self.model), images)
        return images

    def shard(
        self, packed: PackedBatch, placement: Placement, temperature: float, length: int
    ) -> tuple[Batch, CheckItems]:
        """`length` is that of the shard with its padding, or 0 for the least that will do."""
        check_temperature(temperature)
        config, images = text_config(self.model), self._read_images(packed)
        ids, vocabulary = None if packed.tokens.is_floating_point() else packed.tokens, config.vocab_size
        if ids is not None and len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < vocabulary:
            raise ValueError(
                f"input_ids run from {ids.min()} to {ids.max()}, outside the model's {vocabulary}"
            )
        documents = self._documents_of(packed)
        plans = self._ahead.pop(documents, None) or self.plans(documents, torch.is_grad_enabled())
        plan, tp_degree = plans[FULL], placement.tp_comm.degree
        # torch.compile would treat a length of 1 as a special case.
        least = max(len(plan.indices) + rope_reads_the_length(config), 2)
        if 0 < length < least:
            raise ValueError(
                f"a micro-batch of {len(packed.places)} tokens is longer than the pipeline's max_tokens"
            )
        padded_length = -(-(length or least) // tp_degree) * tp_degree
        shard = Shard(plans, self.backend, has_padding=padded_length > len(plan.indices) or tp_degree > 1)
        shard.mend_queries, terms = family_of(config).mend_queries, None
        if vision := self.vision_of(packed):
            shard.blank_images = functools.partial(OwnImages, vision, [], plan._layer, placement.device)
            shard.images = OwnImages(vision, images, plan._layer, placement.device) if images else None
        if packed.responses is not None and packed.targets is not None:
            check_targets(packed.targets, vocabulary)
            terms = Terms(plan, packed.responses, packed.loss_mask)
            shard.rows = mark_dynamic(to_device(terms.rows.clone(), placement.device), 0)
            shard.targets = mark_dynamic(to_device(terms.shard(packed.targets).long(), placement.device), 0)
            shard.temperature = float(temperature)
        elif temperature != 1:
            raise ValueError("a temperature needs labels; without them the model gives its own logits")
        check_items: CheckItems = {
            f"the batch's shape ({_SAME})": packed.shape,
            f"the batch's tokens ({_SAME})": Hashed(digest(ids, packed.places)),
            "the batch's documents": Hashed.of(
                (packed.lengths, packed.parents, digest(packed.positions, packed.axes))
            ),
            "the batch's images": Hashed.of([(x.grid, x.pixels.shape, int(x.places[0])) for x in images]),
            "the batch's labels": Hashed.of(
                (digest(packed.targets), None if terms is None else terms._check_items)
            ),
            "the temperature": float(temperature),
            **plan._layer.check_items,
            "the layers' windows": list(plans),
        }
        return Batch(packed, plan, shard, padded_length, placement.device, terms), check_items
