"""Counts, not times: the balance and the traffic of layouts, and how long planning takes."""

import json
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from measure import BUILD, Row, output_of

# The lengths that MagiAttention benchmarks on: each bin's upper edge, and its share in percent.
EDGES = [0, 10, 50, 100, 200, 500, *(1024 << i for i in range(8)), 192 * 1024]
SHARES = np.array([0.22, 2.91, 5.20, 10.23, 28.19, 24.64, 15.65, 7.34, 3.05, 1.29, 0.85, 0.14, 0.17, 0.14])
TOKENS, DEGREE, ROWS, CHUNK = 512 * 1024, 64, 20, 512


def long_tailed(tokens: int, seed: int) -> list[int]:
    """No document has more than a quarter of the row."""
    random, lengths, left = np.random.default_rng(seed), [], tokens
    while left:
        edge = random.choice(len(SHARES), p=SHARES / SHARES.sum())
        lengths.append(min(int(random.integers(EDGES[edge], EDGES[edge + 1])) + 1, tokens // 4, left))
        left -= lengths[-1]
    return lengths


def plan(lengths: list[int], degree: int, *flags: object) -> Any:
    with tempfile.NamedTemporaryFile("w") as docs:
        print(*lengths, sep="\n", file=docs, flush=True)
        return json.loads(
            output_of(BUILD / "ringspan", "plan", "--docs", docs.name, "--cp", degree, "--json", *flags)
        )


@dataclass(frozen=True)
class Balance:
    work: float  # the busiest rank's over the mean
    tokens: float  # likewise
    shards: float  # the mean of keys received


class CausalRow:
    """Counts for any layout from the mask's definition, which also checks the planner's."""

    def __init__(self, lengths: list[int], window: int = 0) -> None:
        self.lengths, self.window = lengths, window
        self.seen = np.concatenate([np.minimum(np.arange(1, n + 1), window or n) for n in lengths])

    def counts(self, owners: np.ndarray, rank: int) -> tuple[int, int, int]:
        (queries,) = np.nonzero(owners == rank)
        size = len(owners) + 1
        edges = np.bincount(queries + 1 - self.seen[queries], minlength=size) - np.bincount(
            queries + 1, minlength=size
        )
        return (
            int(self.seen[queries].sum()),
            len(queries),
            int(((edges.cumsum()[:-1] > 0) & (owners != rank)).sum()),
        )

    def balance(self, counts: list[tuple[int, int, int]]) -> Balance:
        pairs, tokens, keys = np.array(counts).T
        return Balance(pairs.max() / pairs.mean(), tokens.max() / tokens.mean(), keys.mean() / tokens.mean())

    def planned(self, layout: str) -> Balance:
        flags = [
            "--layout",
            layout,
            "--strategy",
            "ring",
            *(["--sliding-window", self.window] if self.window else []),
        ]
        ranks = plan(self.lengths, DEGREE, *flags)["ranks"]
        owners = np.full(len(self.seen), -1)
        for rank, planned in enumerate(ranks):
            for start, end in planned["runs"]:
                owners[start:end] = rank
        counts = [self.counts(owners, rank) for rank in range(DEGREE)]
        assert counts == [(r["pairs"], r["tokens"], r["keys_received"]) for r in ranks]
        return self.balance(counts)

    def greedy(self) -> Balance:
        """Chunks from the heaviest down, each to the rank with the least work that still has room."""
        areas = self.seen.reshape(-1, CHUNK).sum(1)
        work, room, owners = (
            np.zeros(DEGREE),
            np.full(DEGREE, len(areas) // DEGREE),
            np.empty(len(areas), int),
        )
        for chunk in np.argsort(-areas, kind="stable"):
            rank = owners[chunk] = np.argmin(np.where(room > 0, work, np.inf))
            work[rank] += areas[chunk]
            room[rank] -= 1
        by_token = owners.repeat(CHUNK)
        return self.balance([self.counts(by_token, rank) for rank in range(DEGREE)])


def means(rows: list[CausalRow]) -> list[Balance]:
    """Of balanced, zigzag and greedy."""
    each = [[vars(b) for b in (row.planned("balanced"), row.planned("zigzag"), row.greedy())] for row in rows]
    return [
        Balance(**{name: statistics.mean(row[i][name] for row in each) for name in each[0][0]})
        for i in range(3)
    ]


def run(rounds: int) -> Iterator[Row]:
    name = "Long-tailed documents, 512K tokens, 64 ranks"
    ours, zigzag, greedy = means([CausalRow(long_tailed(TOKENS, seed)) for seed in range(ROWS)])
    yield Row(
        name,
        "balanced",
        f"zigzag: {zigzag.work:.2f}, greedy: {greedy.work:.2f}",
        "busiest rank's work over the mean",
        ours.work,
    )
    yield Row(
        name,
        "balanced",
        f"zigzag: {zigzag.tokens:.2f}, greedy: {greedy.tokens:.2f}",
        "most tokens over the mean",
        ours.tokens,
    )
    baselines = f"zigzag: {zigzag.shards:.2f}, greedy: {greedy.shards:.2f}"
    yield Row(
        name, f"{ours.shards:.2f} shards", baselines, "of greedy's keys received", ours.shards / greedy.shards
    )

    ours, zigzag, greedy = means([CausalRow([TOKENS], 1024)])
    baselines = f"zigzag: {zigzag.shards:.2f}, greedy: {greedy.shards:.2f}"
    yield Row(
        "Window of 1024, 512K tokens, 64 ranks",
        f"balanced, work {ours.work:.2f}",
        baselines,
        "shards received",
        ours.shards,
    )

    for kind, rows in {
        "Long-tailed documents": [long_tailed(1 << 24, seed) for seed in range(rounds)],
        "One causal document": [[1 << 24]] * rounds,
    }.items():
        for layout, flags in {
            "balanced on a ring": ["--layout", "balanced", "--strategy", "ring"],
            "auto": [],
        }.items():
            plans = [plan(lengths, 1024, *flags) for lengths in rows]
            work = [
                np.array([r["computed_pairs"] * r["computed_heads"] for r in p["ranks"]], float)
                for p in plans
            ]
            name = f"{kind}, 16M tokens, 1024 ranks"
            yield Row(
                name,
                layout,
                "",
                "ms for one rank to plan",
                1e3 * statistics.median(p["seconds"] for p in plans),
            )
            yield Row(
                name,
                layout,
                "",
                "busiest rank's work over the mean (worst row)",
                max(w.max() / w.mean() for w in work),
            )
