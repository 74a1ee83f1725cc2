"""From a stream of documents to this rank's batch. It sends nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ringspan._agreement import Facts, Hashed
from ringspan._head.predictions import check_targets
from ringspan._model import families
from ringspan._model.shard import Batch, Shard
from ringspan._model.stream import Stream, digest
from ringspan._model.surroundings import Placement
from ringspan._peers import Peers
from ringspan.head import check_temperature
from ringspan.mask import Mask
from ringspan.plan import Plan, varying
from ringspan.terms import Terms

_SAME = "each rank of a group needs the same batch; see cp.sampler"


@dataclass(frozen=True)
class Cutter:
    config: Any
    peers: Peers
    backend: str
    plan_options: dict[str, Any]

    def plans(self, lengths: Sequence[int], parents: Sequence[int] | None) -> dict[int | None, Plan]:
        """For each window that a layer may ask for, on one layout."""
        windows = families.layer_windows(self.config)
        masks = {w: Mask(lengths, sliding_window=w, parents=parents) for w in dict.fromkeys([*windows, None])}
        plan = Plan([masks[w] for w in windows], self.peers, **self.plan_options)  # type: ignore[arg-type]
        return {w: plan[windows.index(w)] if w in windows else plan._with_mask(masks[w]) for w in masks}

    def cut(
        self, stream: Stream, placement: Placement, temperature: float, length: int
    ) -> tuple[Batch, Facts]:
        """`length` is the shard's with its filler, or 0 for the least that will do."""
        check_temperature(temperature)
        ids, vocabulary = None if stream.tokens.is_floating_point() else stream.tokens, self.config.vocab_size
        if ids is not None and len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < vocabulary:
            raise ValueError(
                f"input_ids run from {ids.min()} to {ids.max()}, outside the model's {vocabulary}"
            )
        plans = self.plans(stream.lengths, stream.parents)
        plan, unit = plans[None], placement.tensor_peers.degree
        least = max(
            len(plan.indices) + families.rope_reads_the_length(self.config), 2
        )  # compile sets 1 apart
        if 0 < length < least:
            raise ValueError(
                f"a micro-batch of {len(stream.places)} tokens is longer than the pipeline's max_tokens"
            )
        filled = -(-(length or least) // unit) * unit
        shard, terms = Shard(plans, self.backend, has_filler=filled > len(plan.indices) or unit > 1), None
        if stream.responses is not None and stream.targets is not None:
            check_targets(stream.targets, vocabulary)
            terms = Terms(plan, stream.responses, stream.loss_mask)
            shard.rows = varying(terms.rows.to(placement.device, copy=True), 0)
            shard.targets = varying(terms.shard(stream.targets).to(placement.device, torch.int64), 0)
            shard.temperature = float(temperature)
        elif temperature != 1:
            raise ValueError("a temperature needs labels; without them the model gives its own logits")
        facts: Facts = {
            f"the batch's shape ({_SAME})": stream.shape,
            f"the batch's tokens ({_SAME})": Hashed(digest(ids, stream.places)),
            "the batch's documents": Hashed.of((stream.lengths, stream.parents, digest(stream.positions))),
            "the batch's labels": Hashed.of(
                (digest(stream.targets), None if terms is None else terms._facts)
            ),
            "the temperature": float(temperature),
        }
        return Batch(stream, plan, shard, filled, placement.device, terms), facts
