"""Shards that nobody planned: they are contiguous, and their lengths are known only at the call."""

import functools
import itertools

from ringspan._agreement import Facts, agree
from ringspan._layer import Layer, Source
from ringspan._peers import Peers
from ringspan.mask import Mask
from ringspan.plan import Plan


class Contiguous(Source):
    """Under a mask of the whole sequence, or else under a causal (True) or full (False) one of any length."""

    def __init__(self, peers: Peers, mask: Mask | bool) -> None:
        self.peers = peers
        self._facts: Facts = {
            "the call": "attention without a plan",
            "the BlockMask's number of tokens": None if isinstance(mask, bool) else mask.tokens,
        }
        self._layer_of = functools.lru_cache(maxsize=8)(functools.partial(_layer_of, peers, mask))

    def layer_for(self, own_tokens: int) -> Layer:
        news = agree(self.peers, self._facts, [own_tokens])
        return self._layer_of(tuple(tokens for (tokens,) in news))


def _layer_of(peers: Peers, mask: Mask | bool, lengths: tuple[int, ...]) -> Layer:
    mask = Mask(sum(lengths), causal=mask) if isinstance(mask, bool) else mask
    if mask.tokens != sum(lengths):
        raise ValueError(
            f"the BlockMask has {mask.tokens} tokens, but the shards have {' + '.join(map(str, lengths))}; "
            "make it for the whole sequence"
        )
    runs = [[run] for run in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    return Plan(mask, peers, layout=runs)._layer  # type: ignore[arg-type]
