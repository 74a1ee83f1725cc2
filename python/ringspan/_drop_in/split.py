"""Finds the plan for a call of a drop-in function, from its mask argument or else from its module's
settings."""

import functools
import itertools
import weakref
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ringspan._attention.captures import Captures, of_mask_mod
from ringspan._distributed.communicator import Communicator
from ringspan._distributed.consistency import check_consistency, raise_on_all_ranks
from ringspan._distributed.reports import CheckItems
from ringspan._handles import handle_of
from ringspan._planning.block_masks import Blocks
from ringspan._planning.layer import LayerPlan, LayerSource, fail
from ringspan._planning.mask import Mask
from ringspan._planning.plan import NOT_FOR_PYTORCH, Plan, handle_for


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


class ContiguousShards(LayerSource):
    """Shards without a plan. They are contiguous, and their lengths are known only at the call.

    `mask` is a mask of the whole sequence, or else True for a causal mask and False for a full one, of any
    length.
    """

    def __init__(self, comm: Communicator, mask: Mask | bool) -> None:
        self.comm = comm
        self._check_items: CheckItems = {
            "the call": "attention without a plan",
            "the BlockMask's number of tokens": None if isinstance(mask, bool) else mask.tokens,
        }
        self._layer_of = functools.lru_cache(maxsize=8)(functools.partial(_layer_of, comm, mask))

    def layer_for(self, own_tokens: int) -> LayerPlan:
        payloads = check_consistency(self.comm, self._check_items, [own_tokens])
        return self._layer_of(tuple(tokens for (tokens,) in payloads))


def _layer_of(comm: Communicator, mask: Mask | bool, lengths: tuple[int, ...]) -> LayerPlan:
    mask = Mask(sum(lengths), causal=mask) if isinstance(mask, bool) else mask
    if mask.tokens != sum(lengths):
        raise ValueError(
            f"the BlockMask has {mask.tokens} tokens, but the shards have {' + '.join(map(str, lengths))}; "
            "make it for the whole sequence"
        )
    runs = [[run] for run in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    return Plan(mask, comm, layout=runs)._layer  # type: ignore[arg-type]


class Split:
    """How a module's tokens are split: by the layout of `plan`, or else contiguously over `comm`."""

    def __init__(self, comm: Communicator, plan: Plan | None) -> None:
        self.comm, self.plan = comm, plan
        self.full, self.causal = (handle_of(ContiguousShards(comm, causal)) for causal in (False, True))
        self._converted: weakref.WeakKeyDictionary[BlockMask, tuple[Captures, Tensor]]
        self._converted = weakref.WeakKeyDictionary()

    def __deepcopy__(self, memo: object) -> "Split":
        return self

    def handle(self, mask: object, is_causal: bool = False) -> Tensor:
        mask = mask.plan if isinstance(mask, PlanAsMask) else mask
        if isinstance(mask, Plan):
            if mask._comm.members != self.comm.members:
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
        """Converts a BlockMask once, and again whenever something that its mask_mod reads has changed."""
        try:
            captures = of_mask_mod(block_mask.mask_mod, block_mask.kv_indices.device)
            if block_mask not in self._converted or self._converted[block_mask][0].seen != captures.seen:
                self._converted[block_mask] = captures, self._handle_of(block_mask)
        except Exception as error:
            raise_on_all_ranks(self.comm, error)
        return self._converted[block_mask][1]

    def _handle_of(self, block_mask: BlockMask) -> Tensor:
        mask = Mask.from_block_mask(block_mask)
        if self.plan is None:
            return handle_of(ContiguousShards(self.comm, mask))
        # A BlockMask may narrow a layer's mask. If it were wider, one of the two would be ignored.
        blocks, layers = Blocks(block_mask), dict.fromkeys(self.plan._layers or [self.plan])
        if not any(_lies_within(mask, blocks, layer._layer.mask) for layer in layers):
            raise ValueError("the BlockMask has pairs that the mask of plan= lacks; make the plan from it")
        return self.plan._with_mask(mask)._handle


def _lies_within(mask: Mask, blocks: Blocks, other: Mask) -> bool:
    return mask.tokens == other.tokens and all(
        other._rows[i % len(other._rows)].filter(blocks.predicate(i)).pairs == row.pairs
        for i, row in enumerate(mask._rows)
    )
