"""The C library's output head, with as many threads as PyTorch uses. Its chunk of logits lives only as long
as the call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan._loss.predictions import Predictions
from ringspan._native import CData, check, create, ffi, lib, new_options, pointer_to


def _sources(p: Predictions, inputs: Tensor | None, weight: Tensor | None) -> dict[str, CData]:
    """The fields for the tensors that the logits come from, or for their gradients."""
    return {"logits" if p.weight is None else "states": pointer_to(inputs), "weight": pointer_to(weight)}


def _run(function: Any, p: Predictions, *arguments: Any) -> None:
    if len(p.rows) == 0:
        return
    inputs, weight = p.inputs.contiguous(), None if p.weight is None else p.weight.contiguous()
    predictions = new_options(
        "rsp_predictions",
        tokens=len(inputs),
        vocabulary=p.vocabulary,
        hidden=inputs.size(1),
        temperature=p.temperature,
        count=len(p.rows),
        rows=pointer_to(p.rows),
        targets=pointer_to(p.targets),
        **_sources(p, inputs, weight),
    )
    head = create(
        "rsp_head", lib.rsp_head_create, new_options("rsp_head_options", threads=torch.get_num_threads())
    )
    check(function(head, predictions, *arguments))


def forward(p: Predictions) -> Sequence[Tensor]:
    results = [p.inputs.new_empty(len(p.rows)) for _ in range(2)]
    _run(lib.rsp_logprobs_forward, p, *map(pointer_to, results))
    return results


def backward(
    p: Predictions,
    saved: Sequence[Tensor],
    upstream: Sequence[Tensor | None],
    d_inputs: Tensor | None,
    d_weight: Tensor | None,
) -> None:
    gradients = ffi.new("rsp_head_gradients *", _sources(p, d_inputs, d_weight))
    _run(lib.rsp_logprobs_backward, p, *map(pointer_to, upstream[:2]), gradients)
