"""Our GPU kernels beside PyTorch's cuDNN, flash and flex attention, which it calls directly. Only visible
pairs count as work. Every contender's results are compared before it is timed."""

import argparse
import functools
import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from gpu import split_run
from planning import long_tailed
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import ringspan
from ringspan.verify import Attend, differentiate

Run = Callable[[], object]
Contender = Callable[["Workload", torch.device], Attend | None]
WARM_SECONDS, ROUNDS, RANKS = 0.15, 5, 8
PYTORCH_KERNELS = ("cuDNN", "flash", "flex")


@dataclass(frozen=True)
class Workload:
    """Causal documents. With `shares_prompt`, all the others also see the first."""

    name: str
    lengths: list[int]
    target: float
    baselines: Sequence[str] = PYTORCH_KERNELS  # the target holds against each of these
    window: int | None = None
    softcap: float | None = None
    shares_prompt: bool = False
    least_tflops: float = field(default=0, kw_only=True)

    @property
    def mask(self) -> ringspan.Mask:
        parents = [-1] + [0] * (len(self.lengths) - 1) if self.shares_prompt else None
        return ringspan.Mask(self.lengths, sliding_window=self.window, parents=parents)

    def bounds(self, device: torch.device) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device=device)


def workloads(tokens: int) -> list[Workload]:
    rows = sorted(
        (long_tailed(2 * tokens, seed) for seed in range(21)), key=lambda row: sum(n * n for n in row)
    )
    return [
        Workload("One causal document", [tokens], 0.95, ["cuDNN"]),
        Workload("Long-tailed documents", rows[len(rows) // 2], 1.5, least_tflops=480),
        Workload("Window", [tokens], 1.3, window=max(tokens // 32, 2)),
        Workload("Soft cap", [tokens], 1.5, ["flex"], softcap=50.0),
        Workload(
            "A prompt with 8 responses", [tokens // 2] + [tokens // 16] * 8, 1.5, ["flex"], shares_prompt=True
        ),
    ]


# ---- The contenders, on [1, heads, tokens, dim] that lie token by token ----


def ours(work: Workload, exact: bool = False) -> Attend:
    plan = ringspan.Plan(work.mask)
    return lambda q, k, v: ringspan.attention(
        q, k, v, plan, softcap=work.softcap, exact=exact, backend="cuda"
    )


def ragged(attend: Attend) -> Attend:
    return lambda *qkv: attend(*(x[0].transpose(0, 1) for x in qkv)).transpose(0, 1)[None]


def cudnn(work: Workload, device: torch.device) -> Attend | None:
    if work.window or work.softcap or work.shares_prompt:
        return None
    if len(work.lengths) > 1:
        sizes = (*[work.bounds(device)] * 2, *[max(work.lengths)] * 2)
        return ragged(
            lambda *qkv: torch.ops.aten._cudnn_attention_forward(*qkv, None, *sizes, True, 0.0, True)[0]
        )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    return attend


def flash(work: Workload, device: torch.device) -> Attend | None:
    if work.softcap or work.shares_prompt:
        return None
    sizes = (*[work.bounds(device)] * 2, *[max(work.lengths)] * 2)
    window = {"window_size_left": (work.window or 0) - 1, "window_size_right": 0 if work.window else -1}
    return ragged(
        lambda q, k, v: torch.ops.aten._flash_attention_forward(
            q, k, v, *sizes, 0.0, True, False, scale=q.size(-1) ** -0.5, **window
        )[0]
    )


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def flex(work: Workload, device: torch.device) -> Attend | None:
    document = torch.arange(len(work.lengths)).repeat_interleave(torch.tensor(work.lengths)).to(device)
    tokens, prompt, window, cap = len(document), work.lengths[0], work.window, work.softcap

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        if len(work.lengths) == 1:
            return (k <= q) & (q - k < window) if window else k <= q
        related = document[q] == document[k]
        return (k <= q) & (related | (k < prompt) if work.shares_prompt else related)

    torch.compiler.reset()
    blocks = compiled(create_block_mask)(mask_mod, None, None, tokens, tokens, device)
    score_mod = (lambda score, *indices: cap * torch.tanh(score / cap)) if cap else None
    return functools.partial(
        compiled(flex_attention), score_mod=score_mod, block_mask=blocks, enable_gqa=True
    )


# ---- Measuring ----


def require_close(name: str, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for got, want in zip(results, expected, strict=True):
        error = float((got.float() - want.float()).norm() / want.float().norm())
        if not error < 0.02:
            raise ValueError(f"{name} and our unsplit kernels differ by {error:.2g}")


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, torch.device(options.device)

    def draw(self, tokens: int) -> list[Tensor]:
        o = self.options
        shapes = [(1, tokens, heads, o.dim) for heads in (o.heads, o.kv_heads, o.kv_heads, o.heads)]
        return [
            torch.randn(shape, device=self.device, dtype=torch.bfloat16).transpose(1, 2) for shape in shapes
        ]

    def mean_seconds(self, run: Run, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        torch.get_device_module(self.device).synchronize()
        return (time.perf_counter() - start) / repeats

    def seconds(self, runs: dict[str, Run]) -> dict[str, float]:
        """Medians. A GPU is limited by its power, so each is timed right after a while of itself, in random
        order."""
        repeats = {
            name: max(round(WARM_SECONDS / self.mean_seconds(run, 2)), 1) for name, run in runs.items()
        }
        samples: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(ROUNDS):
            for name in random.sample(list(runs), len(runs)):
                samples[name].append([self.mean_seconds(runs[name], repeats[name]) for _ in range(2)][1])
        return {name: statistics.median(each) for name, each in samples.items()}

    def tflops(self, work: Workload, seconds: float, gemms: int = 7) -> float:
        width: int = self.options.heads * self.options.dim
        return 2 * gemms * work.mask.pairs * width / seconds / 1e12

    def beside_pytorch(self, work: Workload, kernels: dict[str, Contender]) -> str:
        inputs, attend = self.draw(sum(work.lengths)), ours(work)
        expected = differentiate(attend, inputs)
        runs: dict[str, Run] = {
            "ours": lambda: differentiate(attend, inputs),
            "forward": lambda: attend(*inputs[:3]),
        }
        failed = []
        for name, make in kernels.items():
            try:
                if baseline := make(work, self.device):
                    require_close(name, differentiate(baseline, inputs), expected)
                    runs[name] = functools.partial(differentiate, baseline, inputs)
            except Exception as error:  # one baseline's failure must not cost the other figures
                print(f"{work.name}, {name}: {error}", file=sys.stderr)
                failed.append(f"**{name} failed**")
        seconds = self.seconds(runs)
        speeds = {name: self.tflops(work, each) for name, each in seconds.items()}
        fastest = min((seconds[name] for name in work.baselines if name in seconds), default=float("nan"))
        own = f"{speeds['ours']:.0f} (forward {self.tflops(work, seconds['forward'], 2):.0f})"
        others = ", ".join([f"{name} {speeds[name]:.0f}" for name in kernels if name in speeds] + failed)
        return row(work, own + missed(speeds["ours"], work.least_tflops), others, fastest / seconds["ours"])

    def split(self, work: Workload) -> str:
        inputs, attend = self.draw(sum(work.lengths)), ours(work)
        expected, on_ranks = differentiate(attend, inputs), split_run(inputs, RANKS, "cuda", "ring", True)
        for plan, results in on_ranks():
            require_close(f"rank {plan.rank}", results, [plan.shard(x, 2) for x in expected])
        return self.beside_usual(work, on_ranks, lambda: differentiate(attend, inputs), 7)

    def exact(self, work: Workload) -> str:
        inputs, usual, exact = self.draw(sum(work.lengths))[:3], ours(work), ours(work, exact=True)
        require_close("exact mode", [exact(*inputs)], [usual(*inputs)])
        return self.beside_usual(work, lambda: exact(*inputs), lambda: usual(*inputs), 2)

    def beside_usual(self, work: Workload, run: Run, usual: Run, gemms: int) -> str:
        own, other = (
            self.tflops(work, each, gemms) for each in self.seconds({"": run, "usual": usual}).values()
        )
        return row(work, f"{own:.0f}", f"our usual one {other:.0f}", own / other)

    def rows(self) -> Iterator[str]:
        """flex comes last, since it compiles for each work."""
        tokens = self.options.tokens
        works = workloads(tokens)
        for work in works:
            if "cuDNN" in work.baselines:
                yield self.beside_pytorch(work, {"cuDNN": cudnn, "flash": flash})
        yield self.split(Workload(f"A ring of {RANKS} ranks on one GPU", [2 * tokens], 0.95))
        yield self.exact(Workload("Exact mode's forward", [tokens], 0.9))
        for work in reversed(works):
            if "flex" in work.baselines:
                yield self.beside_pytorch(work, {"flex": flex})


def missed(value: float, target: float) -> str:
    return "" if value >= target else " **missed**"


def row(work: Workload, own: str, others: str, ratio: float) -> str:
    verdict = f"{ratio:.2f}{missed(ratio, work.target)} | {work.target}"
    return f"| {work.name} | {sum(work.lengths)} | {own} | {others} | {verdict} |"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in ("--tokens", 32768), ("--heads", 32), ("--kv-heads", 8), ("--dim", 128):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "The emulator"
    print(f"{hardware}, PyTorch {torch.__version__}: {options.heads} heads over {options.kv_heads} of size")
    print(f"{options.dim}, bf16, forward plus backward, in TFLOP/s.\n")
    print("| Work | Tokens | ringspan | Beside | Ratio | Target |\n|---|---|---|---|---|---|")
    for line in Bench(options).rows():
        print(line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
