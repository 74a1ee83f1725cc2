"""Our GEMM at SmolLM2-135M's shapes, beside the OpenBLAS that numpy ships."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from measure import CORES, Row, alternate, in_process, native
from threadpoolctl import threadpool_info, threadpool_limits

# Tokens, inputs and outputs: a rank's share of a row of 2048, and a chunk of the head.
LAYERS = {
    "qkv": (1024, 576, 960),
    "out": (1024, 576, 576),
    "gate and up": (1024, 576, 3072),
    "down": (1024, 1536, 576),
    "head": (256, 576, 49152),
}


def openblas() -> str:
    (found,) = [pool for pool in threadpool_info() if "numpy" in pool["filepath"]]
    return f"OpenBLAS {found['version']} ({found['architecture']} kernels)"


def compare(rows: int, columns: int, depth: int, form: str, threads: int, rounds: int) -> dict[str, float]:
    """GFLOP/s. `form` says of a and of b whether it lies transposed."""
    random = np.random.default_rng(0)
    a = random.standard_normal((depth, rows) if form[0] == "T" else (rows, depth), np.float32)
    b = random.standard_normal((columns, depth) if form[1] == "T" else (depth, columns), np.float32)
    left, right = a.T if form[0] == "T" else a, b.T if form[1] == "T" else b
    c = np.empty((rows, columns), np.float32)
    flops = 2 * rows * columns * depth
    repeats = max(1, min(6, int(1e10 / flops)))
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(threads):
        a.tofile(Path(folder, "a"))
        b.tofile(Path(folder, "b"))
        flags = [f"--transpose-{name}" for name, letter in zip("ab", form, strict=True) if letter == "T"]
        sizes = ["--rows", rows, "--columns", columns, "--depth", depth]
        ours = native(
            "product", "--folder", folder, *sizes, *flags, "--threads", threads, "--repeats", repeats
        )
        ours()
        got = np.fromfile(Path(folder, "c"), np.float32).reshape(rows, columns)
        np.testing.assert_allclose(got, left @ right, rtol=0, atol=2e-5 * depth**0.5)
        baseline = in_process(lambda: np.matmul(left, right, out=c), repeats)
        return {
            name: flops / s / 1e9
            for name, s in alternate({"ours": ours, "baseline": baseline}, 3 * rounds).items()
        }


def run(rounds: int) -> Iterator[Row]:
    for threads in (1, CORES):
        for form, purpose in {"NT": "forward", "NN": "input gradient", "TN": "weight gradient"}.items():
            results = {}
            for name, (tokens, inputs, outputs) in LAYERS.items():
                sizes = {
                    "NT": (tokens, outputs, inputs),
                    "NN": (tokens, inputs, outputs),
                    "TN": (outputs, inputs, tokens),
                }
                results[name] = compare(*sizes[form], form, threads, rounds)
            ours, baseline = (
                statistics.geometric_mean(r[side] for r in results.values()) for side in ("ours", "baseline")
            )
            ratios = {name: r["ours"] / r["baseline"] for name, r in results.items()}
            worst = min(ratios, key=lambda name: ratios[name])
            yield Row(
                f"GEMM, {purpose}, {threads} thread{'s' * (threads > 1)}",
                f"{ours:.0f} GFLOP/s",
                f"OpenBLAS: {baseline:.0f}",
                f"times the baseline (worst shape: {worst}, {ratios[worst]:.2f})",
                ours / baseline,
            )
