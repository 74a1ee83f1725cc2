"""The C library's head, with PyTorch's number of threads. Its chunk lives only as long as the call."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan import _library
from ringspan._head.predictions import Predictions
from ringspan._library import Owned, address_of, c


def _run(function: Any, p: Predictions, *arguments: Any) -> None:
    if len(p.rows) == 0:
        return
    options = _library.HeadOptions(ctypes.sizeof(_library.HeadOptions), torch.get_num_threads())
    inputs, weight = p.inputs.contiguous(), None if p.weight is None else p.weight.contiguous()
    sources = (None, None, inputs) if weight is None else (inputs, weight, None)
    predictions = _library.Predictions(
        *(ctypes.sizeof(_library.Predictions), len(inputs), p.vocabulary, inputs.size(1)),
        *map(address_of, sources),
        *(p.temperature, len(p.rows), p.rows.data_ptr(), p.targets.data_ptr()),
    )
    head = Owned(c.rsp_head_destroy, c.rsp_head_create, ctypes.byref(options))
    _library.check(function(head, ctypes.byref(predictions), *arguments))


def forward(p: Predictions) -> Sequence[Tensor]:
    results = [p.inputs.new_empty(len(p.rows)) for _ in range(2)]
    _run(c.rsp_logprobs_forward, p, *map(address_of, results))
    return results


def backward(
    p: Predictions,
    saved: Sequence[Tensor],
    upstream: Sequence[Tensor],
    d_inputs: Tensor | None,
    d_weight: Tensor | None,
) -> None:
    gradients = (None, None, d_inputs) if p.weight is None else (d_inputs, d_weight, None)
    addresses = _library.HeadGradients(*map(address_of, gradients))
    _run(c.rsp_logprobs_backward, p, *map(address_of, upstream), ctypes.byref(addresses))
