"""Random draws on shards.

Ranks are seeded alike, so that they shuffle alike. With that generator, all shards would get the same dropout
mask, and shards of different lengths would leave the generators in different states. So the model draws from
a fork of its device's generator, seeded by that one's state and the rank. Afterwards the state is put back,
and moved on by one draw if the fork was used. Checkpointing saves and restores a fork like any other state.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


def fork(device: torch.device, salt: int) -> Tensor:
    """Forks the generator, and returns the state to go back to. Ranks with different `salt` draw
    independently from here on."""
    generator = _default_generator(device)
    shared = generator.get_state()
    generator.manual_seed(_seed(shared, salt))
    return shared


def join(device: torch.device, salt: int, shared: Tensor, others_may_draw: bool = False) -> None:
    """Ends a fork, and leaves the generator in the same state on all ranks."""
    generator, unused = _default_generator(device), torch.Generator(device).manual_seed(_seed(shared, salt))
    has_drawn = not torch.equal(generator.get_state(), unused.get_state())
    generator.set_state(shared)
    if has_drawn or others_may_draw:
        torch.rand(1, device=device)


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
    digest = hashlib.blake2b(bytes(state.tolist()), digest_size=7, salt=salt.to_bytes(8, "little"))
    return int(digest.hexdigest(), 16)
