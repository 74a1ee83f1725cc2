"""Qwen3-Next's recurrent layer on one rank of eight, beside the same layer on the same tokens unsplit."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from measure import Contender, Row, alternate
from planning import long_tailed
from thread_ranks import on_threads
from torch import Tensor
from transformers import Qwen3NextConfig, Qwen3NextForCausalLM
from transformers.models.qwen3_next import modeling_qwen3_next

import ringspan
from ringspan._distributed.communicator import Communicator, Transfer, Work
from ringspan._recurrent import kernels
from ringspan._recurrent.steps import Steps
from ringspan._transformers.shard import KEYWORD

SHARD, DEGREE, MIB = 8192, 8, 1 << 20


class OneOfMany(Communicator):
    """A rank whose peers agree with it at once, and send it zeros. It counts the bytes that it sends."""

    on_gpus = True  # for the layout's choice

    def __init__(self, rank: int, degree: int) -> None:
        self.rank, self.degree, self.members, self.sent = rank, degree, tuple(range(degree)), 0

    def start(self, transfers: Sequence[Transfer], tag: int) -> Sequence[Work]:
        for sending, _, data in transfers:
            if sending:
                self.sent += data.nbytes
            else:
                data.zero_()
        return []

    def all_gather_ints(self, values: Sequence[int]) -> list[list[int]]:
        return [list(values)] * self.degree


class Bench:
    def __init__(self) -> None:
        """The model has its real mix of layers, which the layout counts. Only the first one's mixer runs."""
        torch.manual_seed(0)
        small = {"vocab_size": 8, "num_experts": 0, "intermediate_size": 8, "num_hidden_layers": 4}
        self.model = Qwen3NextForCausalLM(Qwen3NextConfig(**small))
        self.layer = self.model.model.layers[0].linear_attn
        self.layer.A_log.data -= 6  # a slow decay, so that the check would see a lost state

    def shard(self, lengths: list[int], comm: Any) -> Any:
        cp = ringspan.parallelize(self.model, comm, "sum")
        return cp.shard(input_ids=torch.zeros(sum(lengths), dtype=torch.int64), lengths=lengths)

    def states(self, tokens: int) -> Tensor:
        generator = torch.Generator().manual_seed(tokens)
        return torch.randn(1, tokens, self.model.config.hidden_size, generator=generator).requires_grad_()

    def split(self, batch: Any, x: Tensor) -> Tensor:
        out: Tensor = self.layer(x, **{KEYWORD: batch.shard})
        return out

    def unsplit(self, lengths: list[int], x: Tensor) -> Tensor:
        return torch.cat([self.layer(document) for document in x.split_with_sizes(lengths, 1)], 1)

    def both_ways(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> list[Tensor]:
        out = forward(x)
        return [out.detach(), torch.autograd.grad(out, [x, *self.layer.parameters()], x.detach())[0]]

    def check(self) -> None:
        lengths = [200, 2, 98]
        x = self.states(sum(lengths))
        expected = self.both_ways(functools.partial(self.unsplit, lengths), x)
        batches = [self.shard(lengths, OneOfMany(rank, 3)) for rank in range(3)]

        def compare(group: Any) -> None:
            batch = batches[group.rank]
            batch.plan._layer.comm = group
            own = batch.plan.shard(x.detach(), 1).requires_grad_()
            for got, want in zip(
                self.both_ways(functools.partial(self.split, batch), own), expected, strict=True
            ):
                torch.testing.assert_close(
                    got, batch.plan.shard(want, 1), rtol=0, atol=1e-4 * float(want.abs().max())
                )

        on_threads(3, compare)

    def steps(self, batch: Any) -> tuple[Steps, Steps]:
        """Of the convolution and of the recurrence."""
        layer, cpu = batch.plan._layer, torch.device("cpu")
        return Steps.of(layer, 1, self.layer.conv_kernel_size - 1, 0, cpu), Steps.of(
            layer, 1, 0, self.layer.num_v_heads, cpu
        )

    def bytes_sent(self, batch: Any, element: int) -> int:
        """Forward and backward. Activations have `element` bytes, and states are in fp32."""
        convolution, recurrence = self.steps(batch)

        def rows(*sides: Any) -> int:
            return sum(
                count for side in sides for peer, count in side.counts.items() if peer != batch.plan.rank
            )

        states = rows(*recurrence.ends[:2], *recurrence.starts[:2], recurrence.transitions.sent)
        total: int = (
            rows(*convolution.halo[:2]) * self.layer.conv_dim * element
            + states * 4 * self.layer.head_k_dim**2
        )
        return total

    def traffic(self, name: str, rows: list[list[int]], degree: int) -> Row:
        """An all-to-all sends q, k, v, the gates and the output in bf16, and their gradients."""
        ranks = range(degree)
        ours = np.mean(
            [max(self.bytes_sent(self.shard(x, OneOfMany(r, degree)), 2) for r in ranks) for x in rows]
        )
        width = self.layer.conv_dim + self.layer.value_dim + 2 * self.layer.num_v_heads
        other = 2 * 2 * SHARD * width * (degree - 1) / degree
        work = f"{name}, {degree} ranks"
        return Row(
            work,
            f"{ours / MIB:.1f} MiB sent",
            f"all-to-all: {other / MIB:.0f}",
            "of its bytes",
            float(ours / other),
        )

    def timed(self, name: str, lengths: list[int], rounds: int) -> Iterator[Row]:
        """The rank that has the most tokens in sections that resume."""
        batch = max(
            (self.shard(lengths, OneOfMany(rank, DEGREE)) for rank in range(DEGREE)),
            key=lambda each: sum(x.tokens for x in self.steps(each)[1].sections if x.start is not None),
        )
        own = [x.tokens for x in self.steps(batch)[1].sections] if len(lengths) > 1 else [SHARD]
        x, whole = self.states(sum(own)), self.shard(own, None)

        def once(forward: Callable[[Tensor], Tensor]) -> Contender:
            def contender() -> list[float]:
                start = time.perf_counter()
                self.both_ways(forward, x)
                return [time.perf_counter() - start]

            return contender

        with torch.no_grad():
            self.split(batch, x), self.split(whole, x)  # a kernel is tried at its first call
        batch.plan._layer.comm.sent = 0
        forwards = {
            "ours": functools.partial(self.split, batch),
            "unsplit": functools.partial(self.unsplit, own),
        }
        if len(own) > 1:
            forwards["ringspan on one rank"] = functools.partial(self.split, whole)
        seconds = alternate({key: once(each) for key, each in forwards.items()}, rounds)
        assert batch.plan._layer.comm.sent == rounds * self.bytes_sent(batch, 4)
        ours = seconds.pop("ours")
        for key, other in seconds.items():
            yield Row(name, f"{ours:.1f} s", f"{key}: {other:.1f}", "times the time", ours / other)

    def activations(self, degree: int) -> float:
        """The bytes that a rank in the middle keeps for backward, of one document of a shard's length."""
        batch, kept = self.shard([SHARD], OneOfMany(degree // 2, degree)), dict[int, int]()

        def count(x: Tensor) -> Tensor:
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
            self.split(batch, self.states(len(batch.plan.indices)))
        weights = {x.untyped_storage().data_ptr() for x in self.layer.parameters()}
        return sum(size for address, size in kept.items() if address not in weights) / MIB


def short_documents(tokens: int) -> list[int]:
    cuts = np.cumsum(np.random.default_rng(0).integers(100, 1000, tokens // 100))
    return [int(x) for x in np.diff([0, *cuts[cuts < tokens], tokens])]


def plain_kernel(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: None = None, **options: Any) -> Any:
    return kernels.delta_rule(q, k, v, **options)


def run(rounds: int) -> Iterator[Row]:
    bench, tokens, rounds = Bench(), DEGREE * SHARD, rounds // 2 + 1
    bench.check()
    for degree in (DEGREE, 64):
        yield bench.traffic("One document", [[degree * SHARD]], degree)
        yield bench.traffic(
            "Long-tailed documents", [long_tailed(degree * SHARD, seed) for seed in range(3)], degree
        )
    whole = bench.activations(1)
    for degree in (2, 4, 8):
        own = bench.activations(degree)
        yield Row(
            f"Activations, {degree} ranks", f"{own:.0f} MiB", f"one rank: {whole:.0f}", "of that", own / whole
        )
    yield from bench.timed("Documents of 100 to 1,000 tokens", short_documents(tokens), rounds)
    yield from bench.timed("One document", [tokens], rounds)
    with mock.patch.object(modeling_qwen3_next, "torch_chunk_gated_delta_rule", plain_kernel):
        yield from bench.timed("One document, both on ringspan's PyTorch kernel", [tokens], rounds)
