"""The output head in PyTorch's operations, on one tile of rows and vocabulary at a time.

Logits and sums are in fp32 at least. The outer loop is over blocks of the vocabulary. So the gradient of a
16-bit weight is rounded only once, although it never exists whole in fp32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringspan._loss.predictions import Predictions

# The most rows of a tile, and the most elements of a tile together with its block of the weight. Backward
# holds three times as many.
CPU_TILE, GPU_TILE = (1024, 1 << 22), (4096, 1 << 25)


def _tiling(p: Predictions) -> tuple[list[slice], list[slice]]:
    most_rows, elements = CPU_TILE if p.inputs.is_cpu else GPU_TILE
    hidden = 0 if p.weight is None else p.weight.size(1)
    rows = max(min(most_rows, len(p.rows), elements // 2 // max(hidden, 1)), 1)
    ids = max(elements // (rows + hidden), 1)
    return (
        [slice(start, start + rows) for start in range(0, len(p.rows), rows)],
        [slice(start, start + ids) for start in range(0, p.vocabulary, ids)],
    )


def _accumulator_type(p: Predictions) -> torch.dtype:
    return torch.promote_types(p.inputs.dtype, torch.float32)


def _gemm(p: Predictions, a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype != _accumulator_type(p):
        return torch.mm(a, b, out_dtype=_accumulator_type(p))
    return a.to(_accumulator_type(p)) @ b.to(_accumulator_type(p))


def _logits(p: Predictions, rows: slice, ids: slice) -> Tensor:
    if p.weight is None:
        tile = p.inputs[:, ids][p.rows[rows]].to(_accumulator_type(p))
    else:
        tile = _gemm(p, p.inputs[p.rows[rows]], p.weight[ids].T)
    return tile.div_(p.softcap).tanh_().mul_(p.softcap) if p.softcap else tile


def _places(p: Predictions, rows: slice, ids: slice, tile: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's target as a column of the tile, and whether it really lies there."""
    columns = p.targets[rows, None] - ids.start
    inside = columns.clamp(0, tile.size(1) - 1)
    return inside, inside == columns


def _powers(p: Predictions, tile: Tensor, top: Tensor) -> Tensor:
    tile.sub_(top)
    return (tile if p.temperature == 1 else tile.div_(p.temperature)).exp_()


def forward(p: Predictions) -> Sequence[Tensor]:
    """An online softmax over the vocabulary. With x = exp((logit - largest logit) / temperature), the
    statistics are the largest logit and the sum of x. `entropy_sum` is the sum of -x log x."""
    chosen, total, entropy_sum = p.inputs.new_zeros(3, len(p.rows), 1, dtype=_accumulator_type(p))
    top = torch.full_like(total, torch.finfo(total.dtype).min)
    row_slices, id_slices = _tiling(p)
    for ids in id_slices:
        for rows in row_slices:
            tile = _logits(p, rows, ids)
            columns, inside = _places(p, rows, ids, tile)
            chosen[rows] = torch.where(inside, tile.gather(1, columns), chosen[rows])
            higher = torch.maximum(top[rows], tile.amax(1, keepdim=True))
            rescale = _powers(p, top[rows], higher)
            entropy_sum[rows] = entropy_sum[rows] * rescale + total[rows] * torch.special.entr(rescale)
            total[rows] = total[rows] * rescale + _powers(p, tile, higher).sum(1, keepdim=True)
            entropy_sum[rows] += torch.special.entr(tile, out=tile).sum(1, keepdim=True)
            top[rows] = higher
            del tile
    values, entropy = (chosen - top) / p.temperature - total.log(), total.log() + entropy_sum / total
    return values[:, 0], entropy[:, 0], torch.cat([top, total], 1)


def backward(
    p: Predictions,
    saved: Sequence[Tensor],
    upstream: Sequence[Tensor],
    d_inputs: Tensor | None,
    d_weight: Tensor | None,
) -> None:
    """With q = power / total:  T d_logit = d_logprob (onehot - q) - d_entropy q (entropy + log q)."""
    entropy, top, total = saved[0][:, None], saved[1][:, :1], saved[1][:, 1:]
    d_logprobs, d_entropy = (x[:, None] / p.temperature for x in upstream)
    # A mean's gradients would vanish in fp16, so each row is scaled up for its GEMMs, by a power of two.
    row_scale = (d_logprobs.abs() + d_entropy.abs()).clamp(min=1e-30).log2().ceil().exp2()
    largest = torch.cat([row_scale, row_scale.new_zeros(1, 1)]).max()
    d_logprobs, d_entropy = d_logprobs / row_scale, d_entropy / row_scale
    power_factor, entropy_factor = (
        -(d_logprobs + d_entropy * (entropy - total.log())) / total,
        d_entropy / total,
    )
    uses_entropy = bool(d_entropy.any())
    by_row = d_inputs is not None and p.weight is not None
    d_rows = total.new_zeros(len(p.rows), p.inputs.size(1) * by_row)
    row_slices, id_slices = _tiling(p)
    for ids in id_slices:
        d_block = total.new_zeros(())
        for rows in row_slices:
            tile = _logits(p, rows, ids)
            slopes = tile.square().div_(-(p.softcap**2)).add_(1) if p.softcap else None
            _powers(p, tile, top[rows])
            if uses_entropy:
                tile = torch.special.entr(tile).mul_(entropy_factor[rows]).addcmul_(tile, power_factor[rows])
            else:
                tile.mul_(power_factor[rows])
            columns, inside = _places(p, rows, ids, tile)
            tile.scatter_add_(1, columns, d_logprobs[rows] * inside)
            tile = tile if slopes is None else tile.mul_(slopes)
            if p.weight is None and d_inputs is not None:
                d_inputs[:, ids].index_add_(0, p.rows[rows], tile.mul_(row_scale[rows]).to(d_inputs.dtype))
            if p.weight is not None:
                tile = tile.to(p.inputs.dtype) if tile.is_cuda else tile
                if by_row:
                    d_rows[rows] += _gemm(p, tile, p.weight[ids])
                if d_weight is not None:
                    states = (p.inputs[p.rows[rows]] * (row_scale[rows] / largest)).to(tile.dtype)
                    d_block = _gemm(p, tile.T, states).add_(d_block)
            del tile, slopes
        if d_weight is not None:
            d_weight[ids] = d_block.mul_(largest)
    if by_row and d_inputs is not None:
        d_inputs.copy_(d_rows.new_zeros(d_inputs.shape).index_add_(0, p.rows, d_rows.mul_(row_scale)))
