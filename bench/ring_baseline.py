"""The baseline on two ranks: a zigzag ring on PyTorch's CPU flash operator over gloo, with overlapped
transfers.

PyTorch's own context parallelism does not run on a CPU. Usage: ring_baseline.py FOLDER DIM REPEATS
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

HEADS = 8
flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class Swap:
    def __init__(self, mine: Tensor) -> None:
        self.theirs = torch.empty_like(mine)
        peer = 1 - dist.get_rank()
        self.requests = [dist.irecv(self.theirs, peer), dist.isend(mine, peer)]

    def wait(self) -> Tensor:
        for request in self.requests:
            assert request is not None
            request.wait()
        return self.theirs


def attend(q: Tensor, kv: Tensor, d_out: Tensor) -> list[Tensor]:
    """Rank 0's later queries see all of rank 1's keys, and rank 1's queries see rank 0's earlier keys."""
    half = q.shape[2] // 2
    rows, keys = (slice(half, None), slice(None)) if dist.get_rank() == 0 else (slice(None), slice(half))
    swap = Swap(kv)
    out, lse = flash(q, *kv, is_causal=True)
    part, part_lse = flash(q[:, :, rows], *swap.wait()[:, :, :, keys])
    out[:, :, rows].lerp_(part, torch.sigmoid(part_lse - lse[:, :, rows]).unsqueeze(-1))
    lse[:, :, rows] = torch.logaddexp(lse[:, :, rows], part_lse)

    swap = Swap(kv)
    dq, dk, dv = flash_backward(d_out, q, *kv, out, lse, 0.0, True)
    remote = swap.wait()[:, :, :, keys]
    parts = flash_backward(
        d_out[:, :, rows], q[:, :, rows], *remote, out[:, :, rows], lse[:, :, rows], 0.0, False
    )
    theirs = torch.zeros_like(kv)
    theirs[0, :, :, keys], theirs[1, :, :, keys] = parts[1:]
    swap = Swap(theirs)
    dq[:, :, rows] += parts[0]
    returned = swap.wait()
    return [out, dq, dk.add_(returned[0]), dv.add_(returned[1])]


def run_rank(rank: int, store: str, folder: Path, dim: int, repeats: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)

    def shard(name: str) -> Tensor:
        whole = torch.frombuffer(bytearray((folder / name).read_bytes()), dtype=torch.float32)
        chunks = whole.view(1, -1, HEADS, dim).transpose(1, 2).chunk(4, 2)
        return torch.cat([chunks[rank], chunks[3 - rank]], 2).contiguous()

    q, kv, d_out = shard("q"), torch.stack([shard("k"), shard("v")]), shard("d_out")
    for i in range(repeats + 1):
        start = time.perf_counter()
        results = attend(q, kv, d_out)
        dist.barrier()
        if i > 0 and rank == 0:
            print(time.perf_counter() - start)
    for name, result in zip(["out", "dq", "dk", "dv"], results, strict=True):
        other = Swap(result.contiguous()).wait()
        if rank == 0:
            first, last = result.chunk(2, 2)
            torch.cat([first, other, last], 2).transpose(1, 2).contiguous().numpy().tofile(folder / name)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (f"{scratch}/store", Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
        torch.multiprocessing.start_processes(run_rank, arguments, nprocs=2, start_method="fork")  # type: ignore[attr-defined,no-untyped-call]
