"""The Python package beside PyTorch's CPU attention, both in this process and on the same tensors."""

from collections.abc import Iterator

import torch
from measure import Row

import ringspan
from attention import Work, inputs, ratio

WORKS = [
    ("Causal, size 64, 4096 tokens", Work((4096,)), "SDPA"),
    ("Causal, size 128, 4096 tokens", Work((4096,), 128), "SDPA"),
    ("Causal, size 64, 256 tokens", Work((256,), turn_repeats=50), "SDPA"),
    (
        "8 documents in 4096 tokens",
        Work((301, 977, 128, 640, 512, 833, 450, 255)),
        "SDPA for each document",
    ),
]


def compare(name: str, work: Work, baseline: str, rounds: int) -> Row:
    plan = ringspan.Plan(ringspan.Mask(work.lengths))

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return ringspan.attention(q, k, v, plan)

    with inputs(work) as x:
        for got, want in zip(x.run(attend, x.tensors), x.expected, strict=True):
            torch.testing.assert_close(got, want, rtol=0, atol=2e-5 * float(want.abs().max()))
        speeds = x.speeds(rounds, ours=x.baseline(attend), baseline=x.baseline())
    return ratio(name, speeds["ours"], baseline, speeds["baseline"])


def run(rounds: int) -> Iterator[Row]:
    for case in WORKS:
        yield compare(*case, rounds)
