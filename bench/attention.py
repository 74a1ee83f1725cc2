"""Attention beside PyTorch's CPU kernels. Only visible pairs count as work."""

import dataclasses
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from measure import CORES, Contender, Row, alternate, in_process, mpirun, native, output_of, peak
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

HEADS = 8
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Work:
    lengths: tuple[int, ...]
    dim: int = 64
    window: int = 0
    type: str = "fp32"
    kv_heads: int = HEADS
    forward_only: bool = False
    turn_repeats: int | None = None

    @property
    def gigaflops(self) -> float:
        pairs = sum(min(i + 1, self.window or n) for n in self.lengths for i in range(n))
        return pairs * HEADS * self.dim * (4 if self.forward_only else 14) / 1e9

    @property
    def repeats(self) -> int:
        return self.turn_repeats or max(2, min(10, int(100 / self.gigaflops)))

    def sdpa(self) -> Attend:
        """One call for each document, or one with a dense mask for a window."""
        grouped = self.kv_heads != HEADS
        if self.window:
            mask = torch.ones(self.lengths * 2, dtype=torch.bool).tril().triu(1 - self.window)
            return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)

        def by_document(*qkv: Tensor) -> Tensor:
            documents = zip(*(torch.split(x, list(self.lengths), 2) for x in qkv), strict=True)
            return torch.cat([attend(*document) for document in documents], 2)

        return attend if len(self.lengths) == 1 else by_document


class Inputs:
    """One draw, as PyTorch likes it in memory and token-major in files for ringspan."""

    def __init__(self, work: Work, folder: str) -> None:
        self.work, self.folder = work, Path(folder)
        torch.manual_seed(0)
        heads = {"q": HEADS, "k": work.kv_heads, "v": work.kv_heads, "d_out": HEADS}
        self.tensors = [
            torch.randn(1, n, sum(work.lengths), work.dim).to(TYPES[work.type]) for n in heads.values()
        ]
        for name, tensor in zip(heads, self.tensors, strict=True):
            tensor.transpose(1, 2).contiguous().view(torch.uint8).numpy().tofile(self.folder / name)
        torch.tensor(work.lengths).numpy().tofile(self.folder / "lengths")
        self.expected = self.run(work.sdpa(), [x.float() for x in self.tensors])

    def run(self, attend: Attend, tensors: list[Tensor]) -> list[Tensor]:
        qkv = [x.detach().requires_grad_(not self.work.forward_only) for x in tensors[:3]]
        out = attend(*qkv)
        return [out] if self.work.forward_only else [out.detach(), *torch.autograd.grad(out, qkv, tensors[3])]

    def checked(self, contender: Contender) -> Contender:
        """Runs it once, and holds what it leaves in the folder against PyTorch in fp32."""
        contender()
        for name, want in zip(["out", "dq", "dk", "dv"], self.expected, strict=False):
            got = torch.frombuffer(bytearray((self.folder / name).read_bytes()), dtype=TYPES[self.work.type])
            limit = float(want.abs().max()) * (2e-5 if self.work.type == "fp32" else 1e-2)
            torch.testing.assert_close(got.float(), want.transpose(1, 2).flatten(), rtol=0, atol=limit)
            (self.folder / name).unlink()
        return contender

    def ours(self, threads: int = CORES, degree: int = 1, launcher: Sequence[str] = ()) -> Contender:
        w = self.work
        flags = [
            "--dim",
            w.dim,
            "--kv-heads",
            w.kv_heads,
            "--documents",
            len(w.lengths),
            "--window",
            w.window,
        ]
        flags += ["--type", w.type, "--threads", threads, "--cp", degree, "--repeats", w.repeats]
        flags += ["--forward-only"] * w.forward_only
        for name in ["out", "dq", "dk", "dv"]:
            (self.folder / name).unlink(missing_ok=True)
        return self.checked(native("attention", "--folder", self.folder, *flags, launcher=launcher))

    def baseline(self, attend: Attend | None = None, repeats: int | None = None) -> Contender:
        chosen = attend or self.work.sdpa()
        return in_process(lambda: self.run(chosen, self.tensors), repeats or self.work.repeats)

    def gloo_ring(self) -> Contender:
        command = [
            sys.executable,
            Path(__file__).with_name("ring_baseline.py"),
            self.folder,
            self.work.dim,
            self.work.repeats,
        ]
        return self.checked(lambda: [float(line) for line in output_of(*command).split()])

    def speeds(self, rounds: int, **contenders: Contender) -> dict[str, float]:
        """GFLOP/s."""
        seconds = alternate(contenders, rounds)
        return {name: (1 if name == "peak" else self.work.gigaflops) / s for name, s in seconds.items()}


@contextmanager
def inputs(work: Work) -> Iterator[Inputs]:
    with tempfile.TemporaryDirectory() as folder:
        yield Inputs(work, folder)


def ratio(work: str, ours: float, baseline_name: str, baseline: float) -> Row:
    measure = "of that" if baseline_name.startswith(("FMA", "twice", "our", "the")) else "times the baseline"
    return Row(work, f"{ours:.0f} GFLOP/s", f"{baseline_name}: {baseline:.0f}", measure, ours / baseline)


def causal(rounds: int) -> Iterator[Row]:
    for dim in (64, 128):
        for tokens in (4096, 8192):
            with inputs(Work((tokens,), dim)) as x:
                s = x.speeds(rounds, ours=x.ours(), baseline=x.baseline())
                name = f"Causal, size {dim}, {tokens} tokens"
                yield ratio(name, s["ours"], "SDPA", s["baseline"])


def ranks(rounds: int) -> Iterator[Row]:
    for tokens in (4096, 8192):
        with inputs(Work((tokens,))) as x:
            s = x.speeds(rounds, threads=x.ours(1, 2), MPI=x.ours(1, 2, mpirun(2)), baseline=x.gloo_ring())
        for transport in ("threads", "MPI"):
            name = f"Causal, size 64, {tokens} tokens, 2 ranks over {transport}"
            yield ratio(name, s[transport], "zigzag ring on SDPA over gloo", s["baseline"])


def crowded(rounds: int) -> Iterator[Row]:
    """More ranks than cores: a rank that spun while it waited would starve the one that it waits for."""
    launchers = {"threads": [], "Open MPI": mpirun(8), "MPICH": ["mpiexec.mpich", "-iface", "lo", "-n", "8"]}
    with inputs(Work((4096,))) as x:
        s = x.speeds(rounds, two=x.ours(1, 2), **{name: x.ours(1, 8, how) for name, how in launchers.items()})
    for name in launchers:
        yield ratio(f"Causal, size 64, 4096 tokens, 8 ranks over {name}", s[name], "our 2 ranks", s["two"])


def masks(rounds: int) -> Iterator[Row]:
    with inputs(Work((301, 977, 128, 640, 512, 833, 450, 255))) as x:
        s = x.speeds(rounds, ours=x.ours(), baseline=x.baseline())
        yield ratio("8 documents in 4096 tokens", s["ours"], "SDPA for each document", s["baseline"])
    with inputs(Work((8192,), window=512)) as x:
        s = x.speeds(rounds, ours=x.ours(), baseline=x.baseline(repeats=1), peak=peak(CORES))
        yield ratio("Window of 512 in 8192 tokens", s["ours"], "SDPA with a dense mask", s["baseline"])
        yield ratio("Window of 512 in 8192 tokens", s["ours"], "FMA peak", s["peak"])
    with inputs(Work((4096,), window=512, forward_only=True)) as x:
        blocks = create_block_mask(
            lambda b, h, q, k: (k <= q) & (q - k < 512), 1, 1, 4096, 4096, device="cpu"
        )
        flex: Callable[..., Tensor] = torch.compile(flex_attention)
        torch.testing.assert_close(flex(*x.tensors[:3], block_mask=blocks), x.expected[0], rtol=0, atol=1e-4)
        s = x.speeds(
            rounds, ours=x.ours(), baseline=x.baseline(lambda q, k, v: flex(q, k, v, block_mask=blocks))
        )
        yield ratio(
            "Window of 512 in 4096 tokens, forward", s["ours"], "compiled flex_attention", s["baseline"]
        )


def types_and_heads(rounds: int) -> Iterator[Row]:
    with inputs(Work((4096,), type="bf16")) as x:
        s = x.speeds(rounds, ours=x.ours(), baseline=x.baseline())
        yield ratio("Causal, size 64, 4096 tokens, bf16", s["ours"], "SDPA in bf16", s["baseline"])
    with inputs(Work((4096,), kv_heads=1)) as x:
        s = x.speeds(rounds, ours=x.ours(), one=x.ours(1))
        yield ratio(
            "Causal, size 64, 4096 tokens, 1 KV head", s["ours"], "twice our one thread", 2 * s["one"]
        )


def run(rounds: int) -> Iterator[Row]:
    for part in (causal, ranks, crowded, masks, types_and_heads):
        yield from part(rounds)
