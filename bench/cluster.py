"""Plans for clusters: their simulated speed, how well `auto` chooses, and the simulator against real runs."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from measure import BUILD, Row, output_of
from planning import long_tailed, plan

H100 = ("--machine", "h100")
TOKENS_PER_RANK = 8192
ZIGZAG_RING = ("--layout", "zigzag", "--strategy", "ring")
ALL_TO_ALL = ("--layout", "contiguous", "--strategy", "alltoall")


def share(plans: Sequence[Any], seconds: str = "simulated_seconds") -> float:
    """The rows' ideal time over another of their times."""
    return float(sum(each["ideal_seconds"] for each in plans) / sum(each[seconds] for each in plans))


def curve() -> Iterator[Row]:
    for kind, degree in itertools.product(
        ("Long-tailed documents", "One causal document"), (8 << i for i in range(8))
    ):
        tokens = degree * TOKENS_PER_RANK
        seeds = range(12 if degree <= 64 else 3)
        rows = [long_tailed(tokens, seed) for seed in seeds] if "tailed" in kind else [[tokens]]
        ours, ring, ulysses = (
            [plan(row, degree, *H100, *flags) for row in rows] for flags in ((), ZIGZAG_RING, ALL_TO_ALL)
        )
        link = sum(each["link_seconds"] for each in ours) / sum(each["ideal_seconds"] for each in ours)
        yield Row(
            f"{kind}, {degree} ranks",
            f"{statistics.mode(each['strategy'] for each in ours)}, busiest link {link:.2f}",
            f"zigzag ring: {share(ring):.2f}, all-to-all: {share(ulysses):.2f}",
            "of the ideal speed, simulated",
            share(ours),
        )


def masks(tokens: int) -> Iterator[tuple[list[int], tuple[object, ...]]]:
    yield from (([tokens], flags) for flags in ((), ("--mask", "full"), ("--sliding-window", 4096)))
    yield from ((long_tailed(tokens, seed), ()) for seed in (1, 4))
    yield [tokens // 2, tokens // 3, tokens // 6], ()
    yield [1000] * (tokens // 1000), ()


def auto_over_best(lengths: list[int], degree: int, *flags: object) -> float:
    strategies: list[tuple[object, ...]] = [("ring",), ("allgather",), ("alltoall",), ("relay",)]
    strategies += [("hybrid", "--ulysses-degree", size) for size in (2, 4, 8) if size < degree]
    layouts = ["contiguous", "zigzag", "balanced", *["whole-documents"] * (len(lengths) > 1)]
    best = min(
        plan(lengths, degree, *flags, "--layout", layout, "--strategy", *strategy)["simulated_seconds"]
        for layout in layouts
        for strategy in strategies
    )
    return float(plan(lengths, degree, *flags)["simulated_seconds"] / best)


def choices() -> Iterator[Row]:
    machines = (), ("--bandwidth", 12e9), ("--heads", 64, "--kv-heads", 64)
    ratios = [
        auto_over_best(lengths, degree, *H100, *flags, *machine)
        for degree, each in ((8, 8192), (16, 2048), (24, 4096), (64, 8192))
        for lengths, flags in masks(degree * each)
        for machine in machines
    ]
    within = f"{sum(ratio <= 1.1 for ratio in ratios)} within 10%, median {statistics.median(ratios):.2f}"
    yield Row(
        f"`auto` on {len(ratios)} jobs", within, "the simulator's best", "times as long at worst", max(ratios)
    )


def slowed_runs(rounds: int) -> Iterator[Row]:
    """Links are as slow beside the kernels as an H100's are, but for the factor by which shards here are
    shorter and their type wider."""
    degree, per_node, each, slowdown = 8, 4, 2048, 6
    shape = ("--heads", 8, "--kv-heads", 2, "--head-dim", 64)

    def measured(
        strategy: int, ranks: int, machine: Sequence[float], slower: int, lengths: list[int]
    ) -> float:
        return float(
            output_of(BUILD / "bench_slow_cluster", strategy, ranks, per_node, *machine, slower, *lengths)
        )

    for kind, lengths in {
        "Long-tailed documents": long_tailed(degree * each, 1),
        "Two documents": [degree * each // 3, degree * each * 2 // 3],
    }.items():
        work = sum(n * (n + 1) / 2 for n in lengths) * 8 * 64 * 14
        flops = work / slowdown / statistics.median(measured(1, 1, (1, 1, 1), 1, lengths) for _ in range(3))
        scale = flops / 5e14 * TOKENS_PER_RANK / each * 12 / 8
        machine = flops, 45e9 * scale, 3e11 * scale
        flags = itertools.chain(*zip(("--flops", "--bandwidth", "--node-bandwidth"), machine, strict=True))
        common = ("--layout", "balanced", "--ranks-per-node", per_node, *shape, *flags)
        for name, number in {"ring": 1, "alltoall": 3, "relay": 5}.items():
            planned = plan(lengths, degree, *common, "--strategy", name)
            seconds = statistics.median(
                measured(number, degree, machine, slowdown, lengths) for _ in range(rounds)
            )
            yield Row(
                f"{kind} over slowed links, {name}",
                f"measured: {seconds:.2f} s",
                f"simulated: {planned['simulated_seconds']:.2f} s, ideal: {planned['ideal_seconds']:.2f} s",
                "of the simulated time",
                seconds / planned["simulated_seconds"],
            )


def run(rounds: int) -> Iterator[Row]:
    yield from curve()
    yield from choices()
    yield from slowed_runs(rounds)
