"""Adapters for ATen's flash and cuDNN attention operators. They run on the tiles that C lowers a stage to."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ringspan._backends.interface import Job
from ringspan._backends.kernel_calls import BackwardInputs, KernelCall, Rows, pad_head_dim
from ringspan._backends.reference import plain_attention
from ringspan._device import to_device
from ringspan._planning.steps import Pass, Step, Tile

aten = torch.ops.aten
_CAUSAL = (-1, 0)
# The flash kernel's launch grid has a dimension for the tiles, which limits their number. Its backward pads
# the dQ of each tile by _TILE_PADDING rows.
_MOST_TILES, _TILE_PADDING, _TILES_ALWAYS_TAKEN = 65535, 128, 256


def _has(operator: str, device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator, "CPU"))


def has_flash(device: torch.device) -> bool:
    return _has("aten::_flash_attention_forward", device) and torch._C._get_flash_sdp_enabled()


def has_cudnn(device: torch.device) -> bool:
    is_enabled = torch._C._get_cudnn_sdp_enabled() and (device.type == "cpu" or torch._C._has_cudnn)
    return _has("aten::_scaled_dot_product_cudnn_attention", device) and is_enabled


class TileCall(KernelCall):
    """A call on tiles that share one window."""

    def __init__(self, tiles: Sequence[Tile], device: torch.device) -> None:
        self.queries = Rows([tile.queries for tile in tiles], device)
        self.keys = Rows([tile.keys for tile in tiles], device)
        self.window = tiles[0].window


class ReferenceCall(TileCall):
    """Computes a full tile of one query or one key by the formula, since cuDNN refuses such a tile."""

    def forward(self, job: Job, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return plain_attention(q, k, v, job.scores.scale)


class AtenCall(TileCall):
    """ATen's kernels need dense rows of one width, which is a multiple of 8. Their backward takes the
    log-sum-exp over all keys."""

    @abstractmethod
    def run_forward(self, scale: float, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def run_backward(self, scale: float, lse: Tensor, *d_out_q_k_v_out: Tensor) -> Sequence[Tensor]: ...

    def forward(self, job: Job, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = self.run_forward(job.scores.scale, *(pad_head_dim(x, _width(q, v)) for x in (q, k, v)))
        return out[..., : v.size(-1)], lse

    def backward(self, job: Job, q: Tensor, k: Tensor, v: Tensor, inputs: BackwardInputs) -> Sequence[Tensor]:
        take, width = self.queries.take, _width(q, v)

        def run(*tensors: Tensor) -> list[Tensor]:
            wide = self.run_backward(
                job.scores.scale, take(inputs.lse), *(pad_head_dim(x, width) for x in tensors)
            )
            return [gradient[..., : x.size(-1)] for gradient, x in zip(wide, (q, k, v), strict=True)]

        out, rest = inputs.output_for_delta
        dq, dk, dv = run(take(inputs.d_out), q, k, v, take(out))
        if rest is not None:  # with values of 0, a score's gradient is its probability times -delta
            delta = take(rest)[..., None].to(q.dtype)
            more_q, more_k, _ = run(delta, q, k, torch.zeros_like(v), torch.ones_like(delta))
            dq, dk = dq + more_q, dk + more_k
        return dq, dk, dv


def _width(q: Tensor, v: Tensor) -> int:
    return -(-max(q.size(-1), v.size(-1)) // 8) * 8


class FlashCall(AtenCall):
    def __init__(self, tiles: Sequence[Tile], device: torch.device) -> None:
        super().__init__(tiles, device)
        sides = [
            [end - start for start, end in side] for side in zip(*(tile[:2] for tile in tiles), strict=True)
        ]
        bounds = [
            torch.tensor([0, *itertools.accumulate(side)], dtype=torch.int32, device="cpu") for side in sides
        ]
        # The longest lengths are upper bounds. One of 1 would select a special path for decoding.
        self.arguments = (
            *(to_device(side, device) for side in bounds),
            *(max(*side, 2) for side in sides),
            0.0,
            self.window == _CAUSAL,
        )

    def options(self, scale: float) -> dict[str, Any]:
        left, right = (-1, -1) if self.window == _CAUSAL else self.window
        return {"scale": scale, "window_size_left": left, "window_size_right": right}

    def run_forward(self, scale: float, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._flash_attention_forward(q, k, v, *self.arguments, False, **self.options(scale))
        return out, lse.T

    def run_backward(self, scale: float, lse: Tensor, *d_out_q_k_v_out: Tensor) -> Sequence[Tensor]:
        # The operator takes dropout's state, but does not read it.
        unread = lse.new_empty(2, dtype=torch.uint64), lse.new_empty((), dtype=torch.uint64)
        gradients: Sequence[Tensor] = aten._flash_attention_backward(
            *d_out_q_k_v_out, lse.T.contiguous(), *self.arguments, *unread, **self.options(scale)
        )
        return gradients


class CudnnCall(AtenCall):
    """One tile, as [1, heads, tokens, dim]."""

    def run_forward(self, scale: float, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            *map(_batched, (q, k, v)), None, True, 0.0, self.window == _CAUSAL, False, scale=scale
        )
        return out[0].transpose(0, 1), lse.reshape(q.size(1), q.size(0)).T

    def run_backward(self, scale: float, lse: Tensor, *d_out_q_k_v_out: Tensor) -> Sequence[Tensor]:
        _, q, k, *_ = d_out_q_k_v_out
        unread = lse.new_empty((), dtype=torch.int64)  # dropout's state
        gradients = aten._scaled_dot_product_cudnn_attention_backward(
            *map(_batched, d_out_q_k_v_out),
            lse.T.contiguous()[None, ..., None],
            *(unread, unread, None, None, None, len(q), len(k), 0.0, self.window == _CAUSAL),
            scale=scale,
        )
        return [gradient[0].transpose(0, 1) for gradient in gradients]


def _batched(x: Tensor) -> Tensor:
    return x[None].transpose(1, 2)


def _grouped(tiles: Iterator[Tile], most_rows: int) -> Iterator[list[Tile]]:
    """Cuts the tiles into groups for one call each. A call copies the rows of its tiles, so this bounds the
    memory of those copies where many tiles share rows, and the memory of the padding where tiles are
    short."""
    most_tiles = min(max(most_rows // _TILE_PADDING, _TILES_ALWAYS_TAKEN), _MOST_TILES)
    group: list[Tile] = []
    rows = 0
    for tile in tiles:
        own = sum(end - start for start, end in tile[:2])
        if rows + own > most_rows or len(group) == most_tiles:
            yield group
            group, rows = [], 0
        group.append(tile)
        rows += own
    yield group


def flash_calls(steps: Pass, step: Step, device: torch.device) -> list[KernelCall]:
    most_rows = 2 * (step.views[0].tokens + step.views[1].tokens)
    by_window = itertools.groupby(steps.tiles(step, ragged=True), lambda tile: tile.window)
    return [FlashCall(group, device) for _, tiles in by_window for group in _grouped(tiles, most_rows)]


def cudnn_calls(steps: Pass, step: Step, device: torch.device) -> list[KernelCall]:
    return [
        (ReferenceCall if any(end - start == 1 for start, end in tile[:2]) else CudnnCall)([tile], device)
        for tile in steps.tiles(step, ragged=False)
    ]
