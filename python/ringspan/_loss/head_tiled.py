"""The output head in PyTorch's operations, on one tile of rows and vocabulary at a time.

Logits and sums are in fp32 at least. Only what needs a tile's logits is done for each tile, since every
operation costs the host a launch. Backward's outer loop is over blocks of the vocabulary. So the gradient of
a 16-bit weight is rounded only once, although it never exists whole in fp32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringspan._loss.predictions import Details, Predictions

# The most rows of a tile, and the most elements of a tile together with its block of the weight. Backward
# holds three times as many.
CPU_TILE, GPU_TILE = (1024, 1 << 22), (4096, 1 << 25)


def _tiling(p: Predictions) -> tuple[list[slice], list[slice], int]:
    """Returns the tiles' rows and ids, and the number of ids in a whole block."""
    most_rows, elements = CPU_TILE if p.inputs.is_cpu else GPU_TILE
    hidden = 0 if p.weight is None else p.weight.size(1)
    rows = max(min(most_rows, len(p.rows), elements // 2 // max(hidden, 1)), 1)
    ids = max(elements // (rows + hidden), 1)
    return (
        [slice(start, start + rows) for start in range(0, len(p.rows), rows)],
        [slice(start, start + ids) for start in range(0, p.vocabulary, ids)],
        ids,
    )


def _accumulator_type(p: Predictions) -> torch.dtype:
    return torch.promote_types(p.inputs.dtype, torch.float32)


def _gemm(p: Predictions, a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype != _accumulator_type(p):
        return torch.mm(a, b, out_dtype=_accumulator_type(p))
    return a.to(_accumulator_type(p)) @ b.to(_accumulator_type(p))


def _gathered(p: Predictions, source: Tensor, rows: slice) -> Tensor:
    """A row that is skipped may hold anything, so it is read as zeros."""
    values = source.index_select(0, p.rows[rows])
    return values if p.is_skipped is None else values.masked_fill_(p.is_skipped[rows, None], 0)


def _logits(p: Predictions, states: Tensor | None, rows: slice, ids: slice) -> Tensor:
    """`states` are those of these rows, if there is a weight."""
    if p.weight is None or states is None:
        tile = _gathered(p, p.inputs[:, ids], rows).to(_accumulator_type(p))
    else:
        tile = _gemm(p, states, p.weight[ids].T)
    return tile.div_(p.softcap).tanh_().mul_(p.softcap) if p.softcap else tile


def _exponents(p: Predictions, tile: Tensor, top: Tensor) -> Tensor:
    tile.sub_(top)
    return tile if p.temperature == 1 else tile.div_(p.temperature)


def _within(columns: Tensor, tile: Tensor, width: int) -> Tensor:
    return columns if tile.size(1) == width else columns.clamp(max=tile.size(1) - 1)


def forward(p: Predictions, with_details: bool = False) -> Sequence[Tensor]:
    """With x = exp((logit - largest logit) / temperature), the statistics are the largest logit and the sum
    of x. Each tile gives those, and the sum of -x log x, for its own largest logit. They are joined at the
    end. The `Details` follow the statistics."""
    results = p.inputs.new_empty(8 if with_details else 4, len(p.rows), dtype=_accumulator_type(p))
    row_slices, id_slices, width = _tiling(p)
    for rows in row_slices:
        states, targets = None if p.weight is None else _gathered(p, p.inputs, rows), p.targets[rows, None]
        columns, by_tile, sums, norms = targets % width, [], [], []
        for ids in id_slices:
            tile = _logits(p, states, rows, ids)
            chosen = tile.gather(1, _within(columns, tile, width))
            top = tile.amax(1, keepdim=True).clamp_(min=torch.finfo(tile.dtype).min)
            sums += [tile.sum(1, keepdim=True)] if with_details else []
            total = _exponents(p, tile, top).exp_().sum(1, keepdim=True)
            norms += [torch.linalg.vector_norm(tile, dim=1, keepdim=True)] if with_details else []
            by_tile.append((chosen, top, total, torch.special.entr(tile, out=tile).sum(1, keepdim=True)))
            del tile
        candidates, tops, totals, entropy_sums = (torch.cat(each, 1) for each in zip(*by_tile, strict=True))
        top = tops.amax(1, keepdim=True)
        rescale = _exponents(p, tops, top).exp_()
        total = (totals * rescale).sum(1, keepdim=True)
        entropy_sum = (entropy_sums * rescale + totals * torch.special.entr(rescale)).sum(1, keepdim=True)
        exponent = _exponents(p, candidates.gather(1, targets // width), top)
        found = [exponent - total.log(), total.log() + entropy_sum / total, top, total]
        if with_details:
            mean = torch.cat(sums, 1).sum(1, keepdim=True) / p.vocabulary
            norm = torch.linalg.vector_norm(torch.cat(norms, 1) * rescale, dim=1, keepdim=True)
            found += Details(
                (mean - top) / p.temperature - total.log(),
                mean / p.temperature,
                (exponent == 0).to(total.dtype),
                2 * (norm / total).log(),
            )
        results[:, rows] = torch.cat(found, 1).T
    return results.unbind()


def backward(
    p: Predictions,
    saved: Sequence[Tensor],
    upstream: Sequence[Tensor | None],
    d_inputs: Tensor | None,
    d_weight: Tensor | None,
) -> None:
    """With q = x / total:

    T d_logit = d_logprob (onehot - q) - d_entropy q (entropy + log q) + d_mean_logprob (1 / vocabulary - q)
    """
    entropy, top, total = (x[:, None] for x in saved)
    total = total.clamp(min=1)  # as it is, except in a row that is skipped
    given = torch.stack([torch.zeros_like(saved[0]) if x is None else x for x in upstream])[..., None]
    # A mean's gradients would vanish in fp16, so each row is scaled up for its GEMMs, by a power of two.
    row_scale = (given.abs().sum(0) / p.temperature).clamp(min=1e-30).log2().ceil().exp2()
    largest = torch.cat([row_scale, row_scale.new_zeros(1, 1)]).max()
    d_logprobs, d_entropy, d_mean = given / p.temperature / row_scale
    # d_logit = floor + x (constant + slope log x), and d_logprob more at the target
    constant = -(d_logprobs + d_mean + d_entropy * (entropy - total.log())) / total
    floor, slope = d_mean / p.vocabulary, -d_entropy / total
    row_slices, id_slices, width = _tiling(p)
    blocks, columns = p.targets[:, None] // width, p.targets[:, None] % width
    states = None if p.weight is None else _gathered(p, p.inputs, slice(None))
    scaled = None if states is None or d_weight is None else states * (row_scale / largest).to(states.dtype)
    d_rows = None if states is None or d_inputs is None else total.new_zeros(states.shape)
    for block, ids in enumerate(id_slices):
        d_block, d_targets = None, d_logprobs * (blocks == block)
        for rows in row_slices:
            tile = _logits(p, None if states is None else states[rows], rows, ids)
            cap_slopes = tile.square().div_(-(p.softcap**2)).add_(1) if p.softcap else None
            _exponents(p, tile, top[rows])
            factors = constant[rows]
            if upstream[1] is not None:
                if p.weight is None or p.temperature != 1:  # then it may have -inf
                    tile.clamp_(min=-1e4)
                factors = torch.addcmul(factors, tile, slope[rows])
            torch.addcmul(floor[rows], factors, tile.exp_(), out=tile)
            del factors
            tile.scatter_add_(1, _within(columns[rows], tile, width), d_targets[rows])
            tile = tile if cap_slopes is None else tile.mul_(cap_slopes)
            if p.weight is None and d_inputs is not None:
                d_inputs[:, ids].index_add_(0, p.rows[rows], tile.mul_(row_scale[rows]).to(d_inputs.dtype))
            if p.weight is not None:
                tile = tile.to(p.inputs.dtype) if tile.is_cuda else tile
                if d_rows is not None:
                    d_rows[rows].add_(_gemm(p, tile, p.weight[ids]))
                if scaled is not None:
                    part = _gemm(p, tile.T, scaled[rows])
                    d_block = part if d_block is None else part.add_(d_block)
            del tile, cap_slopes
        if d_weight is not None and d_block is not None:
            torch.mul(d_block, largest, out=d_weight[ids])
    del states, scaled
    if d_rows is not None and d_inputs is not None:
        d_inputs.copy_(d_rows.new_zeros(d_inputs.shape).index_add_(0, p.rows, d_rows.mul_(row_scale)))


def backward_bytes(states: Tensor, vocabulary: int, on_gpu: bool) -> int:
    """About what `backward` holds beside its results, if all of these states have a target."""
    (tokens, hidden), elements = states.shape, (GPU_TILE if on_gpu else CPU_TILE)[1]
    with_tiles = 2 * states.nbytes + 3 * 4 * min(elements, (tokens + hidden) * vocabulary)
    return 4 * states.numel() + max(with_tiles, 4 * states.numel())
