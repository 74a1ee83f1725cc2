"""The predictions of an evaluation. `preprocess_logits_for_metrics` gets a chunk of a shard's logits at a
time, and only its results are gathered."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ringspan._loss.predictions import NO_TARGET
from ringspan._transformers.sharder import Batch

Preprocess = Callable[[Tensor, Tensor | None], Any]


class Predictions:
    def __init__(self, preprocess: Preprocess | None, labels: Tensor | None) -> None:
        self.preprocess, self.labels = preprocess or (lambda logits, labels: logits), labels
        self.batch: Batch | None = None
        self._chunks: list[Any] = []

    def ask(self, batch: Batch) -> None:
        """Has the model hand over its logits for this batch."""
        self.batch, own = batch, None
        if self.labels is not None:
            own = batch.plan.shard(self.labels.flatten()[batch._places])
            own = F.pad(own, (0, batch["position_ids"].size(-1) - len(own)), value=NO_TARGET)[None]

        def read(logits: Tensor, rows: slice) -> None:
            self._chunks.append(self.preprocess(logits[None], None if own is None else own[:, rows]))

        batch.shard.extras = batch.shard.extras._replace(read=read)

    def whole(self) -> Any:
        """Collective. Returns them in the batch's shape, with zeros on padding."""
        batch = self.batch
        assert batch is not None
        return tree_map(lambda *chunks: batch.unshard(torch.cat(chunks, 1)), *self._chunks)


def check_preprocess(preprocess: Preprocess, vocabulary: int, device: torch.device) -> None:
    """Tries it on random logits, which it must treat token by token."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 7, vocabulary, generator=generator, device="cpu").to(device)
    labels = logits.argmax(-1)
    labels[0] = labels[0].roll(1)  # so that some are the likeliest id, with a shift and without
    whole, part = tree_leaves(preprocess(logits, labels)), []
    for row in range(2):
        part.append(tree_leaves(preprocess(logits[row, None, 1:6].flip(1), labels[row, None, 1:6].flip(1))))
    for got, *rows in zip(whole, *part, strict=True):
        fits = isinstance(got, Tensor) and got.shape[:2] == (2, 7) and rows[0].shape[:2] == (1, 5)
        if not fits or not torch.allclose(got[:, 1:6].double(), torch.cat(rows).flip(1).double(), 1e-4, 1e-5):
            raise NotImplementedError(
                "preprocess_logits_for_metrics gets a chunk of tokens at a time, so it must give [rows, "
                "tokens, ...] and treat each token alone; shift and reduce in compute_metrics"
            )
