"""Split attention on one GPU, with ranks as threads, beside one unsplit call. All ranks share the GPU, so
the ratio is what splitting costs: smaller kernels, copies and merges. It says nothing of a network."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from measure import alternate, in_process
from thread_ranks import on_threads
from torch import Tensor

import ringspan
from ringspan.verify import differentiate

TARGET = 0.9
CASES = [
    ("cudnn", "ring", True),
    ("cudnn", "ring", False),
    ("cudnn", "allgather", True),
    ("cudnn", "alltoall", True),
    ("cudnn", "hybrid", True),
    ("cudnn", "relay", True),
    ("flash", "ring", True),
    ("flex", "ring", True),
]


def split_run(
    inputs: Sequence[Tensor], degree: int, backend: str, strategy: str, causal: bool
) -> Callable[[], Any]:
    """The function gives each rank's plan and results. Plans and shards are made before it."""

    def prepare(group: Any) -> tuple[ringspan.Plan, list[Tensor]]:
        plan = ringspan.Plan(ringspan.Mask(inputs[0].size(2), causal), group, strategy, "zigzag")
        return plan, [plan.shard(x.transpose(1, 2), 1).transpose(1, 2) for x in inputs]

    ranks = on_threads(degree, prepare, on_gpus=True)

    def attend(group: Any) -> tuple[ringspan.Plan, list[Tensor]]:
        plan, shards = ranks[group.rank]
        return plan, differentiate(lambda q, k, v: ringspan.attention(q, k, v, plan, backend=backend), shards)

    return lambda: on_threads(degree, attend)


def compare(inputs: Sequence[Tensor], degree: int, backend: str, strategy: str, causal: bool) -> str:
    def unsplit() -> list[Tensor]:
        return differentiate(
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True), inputs
        )

    def ended(run: Callable[[], object]) -> Callable[[], object]:
        return lambda: (run(), inputs[0][0, 0, 0, 0].item())  # reading a value waits for the GPU

    split, expected = split_run(inputs, degree, backend, strategy, causal), unsplit()
    for plan, results in split():
        for got, want in zip(results, expected, strict=True):
            torch.testing.assert_close(got, plan.shard(want, 2), rtol=0, atol=0.03 * float(want.abs().max()))
    seconds = alternate({"split": in_process(ended(split), 3), "unsplit": in_process(ended(unsplit), 3)}, 3)
    share = seconds["unsplit"] / seconds["split"]
    times = f"{seconds['split'] * 1e3:.1f} ms | {seconds['unsplit'] * 1e3:.1f} ms"
    work = f"{backend}, {strategy}, {'causal' if causal else 'full'}"
    return f"| {work} | {times} | {share:.2f}{' **missed**' * (share < TARGET)} |"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--degree", type=int, default=4)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    inputs = [
        torch.randn(1, options.tokens, heads, 128, device=options.device, dtype=torch.bfloat16).transpose(
            1, 2
        )
        for heads in (32, 8, 8, 32)
    ]
    hardware = torch.cuda.get_device_name() if inputs[0].is_cuda else options.device
    print(f"{hardware}, PyTorch {torch.__version__}: {options.tokens} tokens on {options.degree} ranks,")
    print("32 heads (8 KV) of 128, bf16, forward plus backward.\n")
    print(f"| Work | Split | One SDPA call | Of its speed (target {TARGET}) |\n|---|---|---|---|")
    for case in CASES:
        print(compare(inputs, options.degree, *case), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
