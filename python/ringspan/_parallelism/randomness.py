"""Random draws on shards.

Ranks are seeded alike, so that they shuffle alike. With that generator, all shards would get the same dropout
mask, and shards of different lengths would leave the generators in different states. So the model draws from
a fork of its device's generator, seeded by that one's state and the rank. Afterwards the state is put back,
and moved on by one draw if the fork was used. Checkpointing saves and restores a fork like any other state.

Attention's dropout needs seeds that are alike on all shards, even inside a fork. So a fork's seed is made of
a part that the group shares and of the rank, and `group_seed` can take it apart again.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# A fork's seed, from its highest bits: a mark, the rank in the group, and the group's number plus that rank.
_MARK, _RANK_BITS, _NUMBER_BITS = 0xA5, 14, 42


def fork(device: torch.device, salt: int) -> Tensor:
    """Forks the generator, and returns the state to go back to. Ranks with different `salt` draw
    independently from here on."""
    generator = _default_generator(device)
    shared = generator.get_state()
    generator.manual_seed(_seed(shared, salt))
    return shared


def join(device: torch.device, salt: int, shared: Tensor, others_may_draw: bool = False) -> bool:
    """Ends a fork, and leaves the generator in the same state on all ranks. Returns whether it was used."""
    generator, unused = _default_generator(device), torch.Generator(device).manual_seed(_seed(shared, salt))
    has_drawn = not torch.equal(generator.get_state(), unused.get_state())
    generator.set_state(shared)
    if has_drawn or others_may_draw:
        torch.rand(1, device=device)
    return has_drawn


@contextmanager
def forked(device: torch.device, salt: int, others_may_draw: bool = False) -> Iterator[None]:
    shared = fork(device, salt)
    try:
        yield
    finally:
        join(device, salt, shared, others_may_draw)


def state_bytes(device: torch.device) -> int:
    return 16 if device.type == "cuda" else _CPU_STATE_BYTES  # a seed and an offset


_CPU_STATE_BYTES = len(torch.get_rng_state())


def _default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _seed(state: Tensor, salt: int) -> int:
    rank = salt % (1 << _RANK_BITS)
    return _fork_seed(_number_from(bytes(state.tolist()) + (salt - rank).to_bytes(8, "little")), rank)


def _number_from(data: bytes) -> int:
    return int(hashlib.blake2b(data, digest_size=8).hexdigest(), 16) % (1 << _NUMBER_BITS)


def _fork_seed(number: int, rank: int) -> int:
    """The CPU's generator uses only the lowest 32 bits, so those too must differ between ranks."""
    return (_MARK << _RANK_BITS | rank) << _NUMBER_BITS | (number + rank) % (1 << _NUMBER_BITS)


@torch.library.custom_op("ringspan::group_seed", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def group_seed(after: Tensor) -> Tensor:
    """Draws a seed from the CPU's generator. Ranks that were seeded alike get the same one, also inside a
    fork. `after` keeps the draw in its place in a compiled graph. It must be on the CPU, since recomputation
    restores the generator of its device."""
    high, low = divmod(torch.initial_seed(), 1 << _NUMBER_BITS)
    mark, rank = divmod(high, 1 << _RANK_BITS)
    if mark != _MARK:
        return torch.randint(1 << 62, (1,), device="cpu")
    number = _number_from(((low - rank) % (1 << _NUMBER_BITS)).to_bytes(8, "little"))
    torch.default_generator.manual_seed(_fork_seed(number, rank))
    return torch.tensor([number], device="cpu")


group_seed.register_fake(lambda after: torch.empty(1, dtype=torch.int64, device="cpu"))
