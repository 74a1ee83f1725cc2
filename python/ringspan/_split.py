"""How the tokens are split when a drop-in's mask argument does not say."""

import weakref

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ringspan._agreement import refuse
from ringspan._contiguous import Contiguous
from ringspan._layer import handle_of
from ringspan._mods import Blocks
from ringspan._peers import Peers
from ringspan.functional import fail, handle_for
from ringspan.mask import Mask
from ringspan.plan import Plan


class Split:
    """By a plan's layout, or else contiguously over `peers`."""

    def __init__(self, peers: Peers, plan: Plan | None) -> None:
        self.peers, self.plan = peers, plan
        self.full, self.causal = (handle_of(Contiguous(peers, causal)) for causal in (False, True))
        self._converted: weakref.WeakKeyDictionary[BlockMask, Tensor] = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: object) -> "Split":
        return self

    def handle(self, mask: object, is_causal: bool = False) -> Tensor:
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
                "a mask tensor cannot be split; pass a Plan in its place (see Mask, and attention's bias)",
            )
        if self.plan is not None:
            return handle_for(self.plan)
        return self.causal if is_causal else self.full

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _convert(self, block_mask: BlockMask) -> Tensor:
        if block_mask not in self._converted:
            try:
                mask = Mask.from_block_mask(block_mask)
                if self.plan is None:
                    self._converted[block_mask] = handle_of(Contiguous(self.peers, mask))
                else:
                    _check_within(mask, Blocks(block_mask), self.plan)
                    self._converted[block_mask] = self.plan._with_mask(mask)._handle
            except Exception as error:
                refuse(self.peers, error)
        return self._converted[block_mask]


def _check_within(mask: Mask, blocks: Blocks, plan: Plan) -> None:
    """A BlockMask may narrow the plan's mask. If it were wider, one of the two would go unheeded."""
    rows = plan._layer.mask._rows
    if mask.tokens != rows[0].tokens or any(
        rows[i % len(rows)].filter(blocks.table(i)).pairs != row.pairs for i, row in enumerate(mask._rows)
    ):
        raise ValueError("the BlockMask has pairs that the mask of plan= lacks; make the plan from it")
