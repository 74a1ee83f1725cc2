"""Whether ranks hold the same weights. They exchange a checksum of each tensor, in one read of the device."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ringspan._agreement import Facts, Hashed
from ringspan._peers import peers_of

SAME_MODEL = "all ranks need the same model: load one checkpoint, seed them alike, or broadcast rank 0's"

_CHUNK = 1 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def compare_weights(tensors: dict[str, Tensor], agree: Callable[[Facts], object]) -> None:
    """Collective. `agree` raises unless all ranks concerned pass it the same facts."""
    agree(
        {f"the names of the weights ({SAME_MODEL})": Hashed.of(list(tensors))}
        | {f"{name} ({SAME_MODEL})": _described(x) for name, x in tensors.items()}
    )
    checksums = _checksums(tensors)
    agree({f"the values of {name} ({SAME_MODEL})": Hashed.of(checksums[name]) for name in tensors})


def _described(tensor: Tensor) -> str:
    return f"{'trained' if tensor.requires_grad else 'frozen'} {list(tensor.shape)} of {tensor.dtype}"


def _checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    """A DTensor's covers all its shards, so it differs between ranks only if their copies of a shard do."""
    alike = defaultdict(list)
    for name, x in tensors.items():
        alike[x.device, (x.device_mesh, x.placements) if isinstance(x, DTensor) else None].append(name)
    checksums: dict[str, int] = {}
    for (_, sharding), names in alike.items():
        words = torch.stack([_checksum(tensors[name]) for name in names]).tolist()
        for dim, placement in enumerate(sharding[1] if sharding else ()):
            if sharding and not placement.is_replicate():
                everyone = peers_of(sharding[0].get_group(dim)).gather_words(words)
                words = [int(Hashed.of(shards), 16) for shards in zip(*everyone, strict=True)]
        checksums.update(zip(names, words, strict=True))
    return checksums


def _checksum(tensor: Tensor) -> Tensor:
    """Each value's bits times an odd number for its place, summed modulo 2^64 and so in any order."""
    values = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
    total = torch.zeros((), dtype=torch.int64, device="cpu" if values.is_meta else values.device)
    if type(values) is not Tensor or values.is_meta or not values.numel():  # quantized, offloaded or empty
        return total
    bits = values.contiguous().flatten().view(_INTEGERS.get(values.element_size(), torch.int32))
    for start in range(0, len(bits), _CHUNK):
        chunk = bits[start : start + _CHUNK]
        total += (torch.arange(2 * start + 1, 2 * (start + len(chunk)), 2, device=bits.device) * chunk).sum()
    return total
