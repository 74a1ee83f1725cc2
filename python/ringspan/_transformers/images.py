"""Encodes each image on one rank, and sends its embeddings to the ranks that hold its tokens."""

import heapq
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan._device import to_device
from ringspan._planning.layer import LayerPlan
from ringspan._recurrent.routes import Collective, Route, Side, send_rows
from ringspan._transformers.vision import Image, Vision


def _encoders(images: Sequence[Image], degree: int) -> list[int]:
    """From the largest down, each goes to the rank that has the fewest tokens to encode."""
    loads, ranks = [(0, rank) for rank in range(degree)], [0] * len(images)
    for i in sorted(range(len(images)), key=lambda i: -len(images[i].places)):
        load, ranks[i] = loads[0]
        heapq.heapreplace(loads, (load + len(images[i].places), ranks[i]))
    return ranks


def _side(rows: Tensor, peers: Tensor, device: torch.device) -> Side:
    ordered, order = peers.sort(stable=True)
    ranks, counts = torch.unique_consecutive(ordered, return_counts=True)
    return Side(to_device(rows[order], device), dict(zip(ranks.tolist(), counts.tolist(), strict=True)))


class OwnImages:
    """This rank's part in a batch's images. A rank that has none encodes a blank one, so that the encoder's
    weights get a gradient, and FSDP gathers them, on all ranks alike."""

    def __init__(
        self, vision: Vision, images: Sequence[Image], layer: LayerPlan, device: torch.device
    ) -> None:
        rank, encoders = layer.comm.rank, _encoders(images, layer.comm.degree)
        own = [image for image, encoder in zip(images, encoders, strict=True) if encoder == rank]
        own = own or [vision.blank(vision.config)]
        self._encode, self._layer = vision.encode, layer
        self._pixels = to_device(torch.cat([image.pixels for image in own]), device)
        self._grids = to_device(torch.tensor([image.grid for image in own], device="cpu"), device)

        none, longest = torch.zeros(0, dtype=torch.int64, device="cpu"), max(layer.layout.tokens)
        gathered = layer.layout.gathered_rows[torch.cat([none, *(image.places for image in images)])]
        senders = torch.cat(
            [none, *(torch.full_like(x.places, i) for x, i in zip(images, encoders, strict=True))]
        )
        is_sent, is_held = senders == rank, gathered // longest == rank
        sent, held = (torch.arange(int(x.sum()), device="cpu") for x in (is_sent, is_held))
        sides = _side(sent, gathered[is_sent] // longest, device), _side(held, senders[is_held], device)
        self._route = Route(*sides, len(sent), len(held))
        self._rows = to_device(gathered[is_held] % longest, device)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def merged(self, body: Any, embeddings: Tensor) -> Tensor:
        """Collective: puts the images' embeddings among those of the text, which are [1, tokens, width]."""
        features = self._encode(body, self._pixels, self._grids)[: self._route.source_rows].to(
            embeddings.dtype
        )
        items = {"the embeddings' width": features.size(1), "their type": features.dtype}
        collective = Collective(self._layer, "the images' exchange", items, features.device)
        return embeddings.index_copy(1, self._rows, send_rows(collective, self._route, features)[None])
