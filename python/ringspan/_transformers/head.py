"""A forward for the model's output head that gives log-probs in place of logits. It runs inside the head's
own call, so that what FSDP and tensor parallelism have hooked to it runs too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.utils.checkpoint import checkpoint

from ringspan._loss.logprobs import predict
from ringspan._loss.predictions import NO_TARGET
from ringspan._loss.terms import at_least_fp32
from ringspan._parallelism.randomness import forked
from ringspan._transformers.findings import Logits
from ringspan._transformers.shard import Shard

_CHUNK_LOGITS = 1 << 24


class Request:
    """Asks the head for log-probs. It is not a container, so that no hook casts or moves what it holds."""

    def __init__(self, shard: Shard, logits: Logits, vocabulary: int, salt: int) -> None:
        assert shard.rows is not None and shard.targets is not None
        self.rows, self.targets, self.extras = shard.rows, shard.targets, shard.extras
        self.temperature = shard.temperature / logits.scale
        self.softcap = logits.softcap and logits.softcap / logits.scale
        self.chunk, self.salt = max(_CHUNK_LOGITS // vocabulary, 1), salt

    def logits(self, projected: Tensor) -> Tensor:
        """Turns the head's own output into the model's."""
        logits = projected.to(at_least_fp32(projected))
        return (self.softcap * (logits / self.softcap).tanh() if self.softcap else logits) / self.temperature


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def __call__(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight, self.bias)


class HeadForward:
    def __init__(self, head: nn.Module) -> None:
        self.head = head

    def __call__(
        self, hidden: Tensor, *args: Any, ringspan_request: Request | None = None, **kwargs: Any
    ) -> Any:
        """With a request, it returns [2 or more, terms, 1 or more]. The first column has the log-probs, the
        entropy, and then the extras' details and score."""
        head: Any = self.head
        if ringspan_request is None:
            return type(head).forward(head, hidden, *args, **kwargs)
        request = ringspan_request
        if request.extras.read is not None:
            for rows in (
                slice(start, start + request.chunk) for start in range(0, hidden.size(1), request.chunk)
            ):
                request.extras.read(request.logits(type(head).forward(head, hidden[0, rows])), rows)
        if type(head).forward is not nn.Linear.forward:
            if isinstance(hidden, DTensor):
                raise NotImplementedError(
                    f"under tensor parallelism the head must be a Linear, not {type(head)}"
                )
            return _score_by_module(head, hidden, request)
        if isinstance(head.weight, DTensor):
            return _score_in_parts(head, hidden, request)
        hidden = hidden.full_tensor() if isinstance(hidden, DTensor) else hidden
        return _score(Linear(head.weight, head.bias), hidden, request.rows, request.targets, request)


def _stacked(by_term: Sequence[Tensor]) -> Tensor:
    return torch.stack([x[:, None] for x in by_term])  # FSDP warns of a view


def _score(project: Any, hidden: Tensor, rows: Tensor, targets: Tensor, request: Request) -> Tensor:
    settings, score = (request.temperature, request.softcap, request.extras.details), request.extras.score
    if isinstance(project, Linear) and project.bias is None and score is None:
        return _stacked(predict(hidden[0], project.weight, targets, rows, *settings))

    def of_chunk(states: Tensor, ids: Tensor) -> Tensor:
        projected = project(states)
        own = [] if score is None else [score(request.logits(projected), ids)]
        return _stacked([*predict(projected, None, ids, None, *settings), *own])

    scores: Tensor = _in_chunks(of_chunk, hidden[0, rows], targets, request.chunk)
    return scores


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _in_chunks(of_chunk: Any, states: Tensor, targets: Tensor, rows: int) -> Tensor:
    """A head that is not a plain matrix, such as one with a bias or an adapter, computes each chunk's logits
    itself, and computes them again in backward. So does any head for a score of the user's."""
    chunks = zip(torch.split(states, rows), torch.split(targets, rows), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks], 1)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _score_by_module(head: Any, hidden: Tensor, request: Request) -> Tensor:
    """An adapter may have dropout, for which a rank without terms draws nothing."""
    has_dropout = any(isinstance(x, nn.Dropout) and x.training and x.p > 0 for x in head.modules())
    with forked(hidden.device, request.salt, others_may_draw=has_dropout):
        return _score(
            lambda states: type(head).forward(head, states), hidden, request.rows, request.targets, request
        )


def _score_in_parts(head: Any, hidden: Tensor, request: Request) -> Tensor:
    """Under tensor parallelism, each rank gathers the weight and takes a share of the terms."""
    mesh = head.weight.device_mesh
    if not isinstance(hidden, DTensor) or mesh.ndim != 1:
        raise NotImplementedError("the head's weight is split, but not by ColwiseParallel or RowwiseParallel")
    states, weight, bias = (
        None if x is None else x.full_tensor(grad_placements=[Partial()])
        for x in (hidden, head.weight, head.bias)
    )
    assert states is not None and weight is not None
    # The terms are dealt out in turn, with padding to fill the last round.
    count, parts = request.targets.size(0), mesh.size()
    rows, targets = (
        F.pad(x, (0, -count % parts), value=padding).view(-1, parts)[:, mesh.get_local_rank()]
        for x, padding in ((request.rows, 0), (request.targets, NO_TARGET))
    )
    share = _score(Linear(weight, bias), states, rows, targets, request)
    before = mesh.get_local_rank()
    own = F.pad(share, (before, parts - 1 - before)).flatten(1)[:, :count, None]
    # The head's hook may split the last dimension. Each rank then still has the values in its first column.
    columns = torch.cat([own, own.detach().expand(-1, -1, mesh.size() - 1)], -1)
    return DTensor.from_local(columns, mesh, [Partial()], run_check=False).redistribute(mesh, [Replicate()])
