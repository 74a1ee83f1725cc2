"""The host's time alone, as rank 0 of 8, with kernels and transfers that do nothing.

`run` starts this file again, on the emulator's library with its kernels switched off. So the cuda backend
runs up to each launch, on CPU tensors. Transfers go to PyTorch's fake process group.
"""

import itertools
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from measure import BUILD, Row, alternate, in_process
from planning import long_tailed
from torch import Tensor
from torch.distributed.tensor.experimental._context_parallel import _attention as pytorch_ring
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

import ringspan
from ringspan._attention import prepared
from ringspan._backends.interface import Kind, Scores
from ringspan._planning.steps import Shape
from ringspan._transformers.families import FULL

TOKENS, RANKS, LAYERS, ROWS = 1 << 16, 8, 32, 8
SHAPE = Shape(32, 8, 128, 128, torch.bfloat16)
DOCUMENTS = [long_tailed(TOKENS, seed) for seed in range(10)]
REPEATS = 2 * len(DOCUMENTS)
Work = Callable[[], object]


def step_of(attend: Callable[..., Tensor], rows: int, tokens: int, dim: int) -> Work:
    q, k, v, d_out = (
        torch.empty(rows, tokens, heads, dim, dtype=SHAPE.dtype).transpose(1, 2)
        for heads in (SHAPE.heads, SHAPE.kv_heads, SHAPE.kv_heads, SHAPE.heads)
    )
    leaves = [x.requires_grad_() for x in (q, k, v)]
    return lambda: torch.autograd.grad(attend(*leaves), leaves, d_out)


def in_turn(works: list[Work]) -> Work:
    turns = itertools.cycle(works)
    return lambda: next(turns)()


def our_layer(rows: int, **options: Any) -> Work:
    def on(lengths: list[int]) -> Work:
        plan = ringspan.Plan(
            ringspan.Mask(lengths), dist.group.WORLD, machine=ringspan.Machine.gpus(), **options
        )
        work = step_of(
            lambda q, k, v: ringspan.attention(q, k, v, plan, backend="cuda"), rows, len(plan.indices), 128
        )
        work()
        return work

    return in_turn([on(lengths) for lengths in DOCUMENTS])


class PytorchRing(torch.autograd.Function):
    """PyTorch's ring without the DTensor dispatch that leads to it, which would cost it more."""

    @staticmethod
    def forward(ctx: Any, *qkv: Tensor) -> Tensor:
        def kernel(q: Tensor, *others: Any, **options: Any) -> tuple[Tensor, ...]:
            return torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)

        ring: Any = pytorch_ring._templated_ring_attention
        out, lse = ring(dist.group.WORLD, 2, kernel, *qkv, is_causal=True)
        ctx.save_for_backward(*qkv, out, lse)
        return torch.as_tensor(out)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        def kernel(query: Tensor, key: Tensor, value: Tensor, **others: Any) -> tuple[Tensor, ...]:
            return tuple(map(torch.empty_like, (query, key, value)))

        ring: Any = pytorch_ring._templated_ring_attention_backward
        return ring(dist.group.WORLD, 2, kernel, d_out, "grad_out", *ctx.saved_tensors, is_causal=True)


def pytorchs_layer(rotation: str) -> Work:
    """Its operations do not depend on the length, so two tokens of width 1 make them do next to nothing."""
    work = step_of(PytorchRing.apply, 1, 2, 1)

    def rotating() -> None:
        pytorch_ring.set_rotate_method(rotation)
        work()

    return rotating


def new_batch() -> Work:
    """`cp.shard` for a model with Llama 3 8B's layers and heads, once it knows their calls."""
    sizes = {"num_attention_heads": SHAPE.heads, "num_key_value_heads": SHAPE.kv_heads, "head_dim": SHAPE.dim}
    config: Any = LlamaConfig(
        vocab_size=256, hidden_size=32, intermediate_size=8, num_hidden_layers=LAYERS, **sizes
    )
    model = LlamaForCausalLM(config)
    cp = ringspan.parallelize(model, dist.group.WORLD, "sum", backend="cuda", machine=ringspan.Machine.gpus())
    for backward in (False, True):
        kind = Kind.of(backward, 1, SHAPE, torch.device("cpu"), Scores(SHAPE.dim**-0.5))
        cp._sharder._requests[FULL][prepared.Request(kind, "cuda")] = None
    ids = torch.randint(256, (1, TOKENS))
    assert len(cp.shard(input_ids=ids, labels=ids).plan._layer.prepared) == 2
    return in_turn([partial(cp.shard, input_ids=ids, labels=ids, lengths=each) for each in DOCUMENTS])


def measure(rounds: int) -> list[Row]:
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    vars(prepared)["self_check"] = lambda *arguments: None  # it needs kernels that compute
    works = {
        "ours": our_layer(1),
        "ours on a ring": our_layer(1, strategy="ring", layout="zigzag"),
        "rows": our_layer(ROWS),
        "new batch": new_batch(),
        **{rotation: pytorchs_layer(rotation) for rotation in ("allgather", "alltoall")},
    }
    ms = {
        name: 1e3 * seconds
        for name, seconds in alternate(
            {n: in_process(w, REPEATS) for n, w in works.items()}, 4 * rounds
        ).items()
    }
    theirs = min(ms["allgather"], ms["alltoall"])

    def row(work: str, ours: float, name: str, other: float) -> Row:
        return Row(work, f"{ours:.2f} ms", f"{name}: {other:.2f}", "times that", ours / other)

    return [
        row("One layer, forward and backward", ms["ours"], "PyTorch's ring", theirs),
        row("The same, as a zigzag ring", ms["ours on a ring"], "PyTorch's ring", theirs),
        row(f"A batch of {ROWS} rows", ms["rows"], "one row", ms["ours"]),
        row("`cp.shard`, with planning and work lists", ms["new batch"], "one layer", ms["ours"]),
    ]


def run(rounds: int) -> Iterator[Row]:
    library = str(BUILD / "emulator/libringspan_python.so")
    variables = os.environ | {"RINGSPAN_LIBRARY": library, "RINGSPAN_EMULATOR_SKIPS_KERNELS": "1"}
    yield from pickle.loads(subprocess.check_output([sys.executable, __file__, str(rounds)], env=variables))


if __name__ == "__main__":
    pickle.dump(measure(int(sys.argv[1])), sys.stdout.buffer)
