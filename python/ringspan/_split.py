"""How the tokens are split when a drop-in's mask argument does not say."""

import weakref
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ringspan import _captures
from ringspan._agreement import refuse
from ringspan._contiguous import Contiguous
from ringspan._layer import handle_of
from ringspan._mods import Blocks
from ringspan._peers import Peers
from ringspan.functional import fail, handle_for
from ringspan.mask import Mask
from ringspan.plan import NOT_FOR_PYTORCH, Plan


class PlanAsMask:
    """A plan that PyTorch's scaled_dot_product_attention accepts where it wants a tensor. Plan itself has no
    __torch_function__, since torch.compile could then not pass one to checkpoint."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def __getitem__(self, layer: int) -> "PlanAsMask":
        return PlanAsMask(self.plan[layer])

    @property
    def BLOCK_SIZE(self) -> NoReturn:
        raise AttributeError(NOT_FOR_PYTORCH)

    @classmethod
    def __torch_function__(cls, *arguments: object, **keywords: object) -> object:
        return NotImplemented


class Split:
    """By a plan's layout, or else contiguously over `peers`."""

    def __init__(self, peers: Peers, plan: Plan | None) -> None:
        self.peers, self.plan = peers, plan
        self.full, self.causal = (handle_of(Contiguous(peers, causal)) for causal in (False, True))
        self._converted: weakref.WeakKeyDictionary[BlockMask, tuple[_captures.Captures, Tensor]]
        self._converted = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: object) -> "Split":
        return self

    def handle(self, mask: object, is_causal: bool = False) -> Tensor:
        mask = mask.plan if isinstance(mask, PlanAsMask) else mask
        if isinstance(mask, Plan):
            if mask._peers.members != self.peers.members:
                fail(
                    self.full, ValueError, "the plan in the mask argument is for other ranks than this module"
                )
            return handle_for(mask)
        if isinstance(mask, BlockMask):
            converted: Tensor = self._convert(mask)
            return converted
        if mask is not None:
            fail(
                self.full,
                NotImplementedError,
                f"a {type(mask).__name__} cannot be split; pass a ringspan.Plan as the mask",
            )
        if self.plan is not None:
            return handle_for(self.plan)
        return self.causal if is_causal else self.full

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _convert(self, block_mask: BlockMask) -> Tensor:
        """Once, and again whenever something that its mask_mod reads has changed."""
        try:
            captures = _captures.of_mask_mod(block_mask.mask_mod, block_mask.kv_indices.device)
            if block_mask not in self._converted or self._converted[block_mask][0].seen != captures.seen:
                self._converted[block_mask] = captures, self._handle_of(block_mask)
        except Exception as error:
            refuse(self.peers, error)
        return self._converted[block_mask][1]

    def _handle_of(self, block_mask: BlockMask) -> Tensor:
        mask = Mask.from_block_mask(block_mask)
        if self.plan is None:
            return handle_of(Contiguous(self.peers, mask))
        # A BlockMask may narrow a layer's mask. If it were wider, one of the two would go unheeded.
        blocks, layers = Blocks(block_mask), dict.fromkeys(self.plan._layers or [self.plan])
        if not any(_lies_within(mask, blocks, layer._layer.mask) for layer in layers):
            raise ValueError("the BlockMask has pairs that the mask of plan= lacks; make the plan from it")
        return self.plan._with_mask(mask)._handle


def _lies_within(mask: Mask, blocks: Blocks, other: Mask) -> bool:
    return mask.tokens == other.tokens and all(
        other._rows[i % len(other._rows)].filter(blocks.table(i)).pairs == row.pairs
        for i, row in enumerate(mask._rows)
    )
