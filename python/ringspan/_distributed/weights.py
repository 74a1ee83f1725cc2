"""Checks that ranks hold the same weights, by a checksum of each tensor. It reads from the device once."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ringspan._distributed.group import communicator_of
from ringspan._distributed.reports import CheckItems, Hashed

SAME_MODEL = "all ranks need the same model: load one checkpoint, seed them alike, or broadcast rank 0's"

_CHUNK = 1 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def compare_weights(tensors: dict[str, Tensor], check: Callable[[CheckItems], object]) -> None:
    """Collective. `check` is a consistency check over all the ranks that should hold these tensors."""
    check(
        {f"the names of the weights ({SAME_MODEL})": Hashed.of(list(tensors))}
        | {f"{name} ({SAME_MODEL})": _described(x) for name, x in tensors.items()}
    )
    checksums = _checksums(tensors)
    check({f"the values of {name} ({SAME_MODEL})": Hashed.of(checksums[name]) for name in tensors})


def _described(tensor: Tensor) -> str:
    return f"{'trained' if tensor.requires_grad else 'frozen'} {list(tensor.shape)} of {tensor.dtype}"


def _checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    """A DTensor's checksum covers all its shards, so it differs between ranks only if their copies of one
    shard differ."""
    alike = defaultdict(list)
    for name, x in tensors.items():
        alike[x.device, (x.device_mesh, x.placements) if isinstance(x, DTensor) else None].append(name)
    checksums: dict[str, int] = {}
    for (_, sharding), names in alike.items():
        words = torch.stack([_checksum(tensors[name]) for name in names]).tolist()
        for dim, placement in enumerate(sharding[1] if sharding else ()):
            if sharding and not placement.is_replicate():
                everyone = communicator_of(sharding[0].get_group(dim)).all_gather_ints(words)
                words = [int(Hashed.of(shards), 16) for shards in zip(*everyone, strict=True)]
        checksums.update(zip(names, words, strict=True))
    return checksums


def _checksum(tensor: Tensor) -> Tensor:
    """Multiplies each value's bits by an odd number that depends on its index, and sums modulo 2^64. So the
    order of summation does not matter, but the order of the values does."""
    values = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
    total = torch.zeros((), dtype=torch.int64, device="cpu" if values.is_meta else values.device)
    if type(values) is not Tensor or values.is_meta or not values.numel():  # quantized, offloaded or empty
        return total
    bits = values.contiguous().flatten().view(_INTEGERS.get(values.element_size(), torch.int32))
    for start in range(0, len(bits), _CHUNK):
        chunk = bits[start : start + _CHUNK]
        total += (torch.arange(2 * start + 1, 2 * (start + len(chunk)), 2, device=bits.device) * chunk).sum()
    return total
