"""Checks ringspan on your own devices:  torchrun --nproc-per-node N -m ringspan.verify

Every strategy is compared with unsplit attention, forward and backward: on a short sequence under three masks
with float64, and on the timed causal one with PyTorch's kernel. Exits with 1 if any is wrong. It also
measures the kernels and the links, and prints the `Machine` that describes them.
"""

import argparse
import functools
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel

import ringspan
from ringspan._backends.reference import plain_attention
from ringspan._backends.registry import BACKENDS
from ringspan._distributed import links
from ringspan._distributed.group import communicator_of
from ringspan._planning.layer import STRATEGIES

# The largest error, as a share of the largest value of each result.
TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2, "float16": 5e-3}

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def parse(on_gpus: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser("ringspan.verify", description=__doc__)
    for flag, default in (
        ("--tokens-per-rank", 8192 if on_gpus else 1024),
        ("--heads", 32 if on_gpus else 8),
        ("--kv-heads", 8 if on_gpus else 2),
        ("--dim", 128 if on_gpus else 64),
        ("--repeats", 5),
        ("--timeout", 300),
    ):
        parser.add_argument(flag, type=positive, default=default, help=f"default: {default}")
    parser.add_argument("--dtype", choices=TOLERANCES, default="bfloat16" if on_gpus else "float32")
    parser.add_argument("--backend", choices=["auto", *BACKENDS], default="auto")
    options = parser.parse_args()
    if options.heads % options.kv_heads:
        parser.error("--kv-heads must divide --heads")
    return options


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def differentiate(attend: Attend, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Takes q, k, v and the output's gradient. Returns the output, dq, dk and dv."""
    q, k, v = (x.detach().requires_grad_() for x in inputs[:3])
    out = attend(q, k, v)
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), inputs[3])]


def in_float64(visible: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    tokens_first = [x[0].transpose(0, 1) for x in (q, k, v)]
    out, _ = plain_attention(tokens_first[0], tokens_first[1], tokens_first[2], q.size(3) ** -0.5, visible)
    return out.transpose(0, 1)[None]


def pytorch_causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most bytes of PyTorch's tensors that `run` adds at any time."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler talks
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]"
    )
    return max(itertools.accumulate((change for _, change in events), initial=0))


class Check:
    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self.options, self.device, self.degree = options, device, dist.get_world_size()
        self.tokens = options.tokens_per_rank * self.degree
        self.inputs = self.draw(self.tokens)
        self.unsplit = differentiate(pytorch_causal, self.inputs)

    def draw(self, tokens: int) -> list[Tensor]:
        o, generator = self.options, torch.Generator().manual_seed(tokens)
        return [
            torch.randn(1, heads, tokens, o.dim, generator=generator).to(self.device, getattr(torch, o.dtype))
            for heads in (o.heads, o.kv_heads, o.kv_heads, o.heads)
        ]

    def largest(self, value: float) -> float:
        """The maximum over the ranks. It also serves as a barrier."""
        tensor = torch.tensor(value, dtype=torch.float64, device=self.device).nan_to_num(torch.inf, torch.inf)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return float(tensor)

    def error(self, plan: ringspan.Plan, shards: Sequence[Tensor], wholes: Sequence[Tensor]) -> float:
        errors = [
            ((shard - plan.shard(whole, 2)).abs() / whole.abs().max().clamp(min=1e-3)).flatten().double()
            for shard, whole in zip(shards, wholes, strict=True)
        ]
        return self.largest(float(torch.cat([*errors, errors[0].new_zeros(1)]).max()))

    def on_shards(self, plan: ringspan.Plan, inputs: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        shards = [plan.shard(x, 2) for x in inputs]
        return lambda: differentiate(
            lambda q, k, v: ringspan.attention(q, k, v, plan, backend=self.options.backend), shards
        )

    def short_cases(self) -> Iterator[tuple[ringspan.Mask, Tensor]]:
        """Each mask, with the same as a matrix."""
        lengths = [301, 1, 58, 157]
        index = torch.arange(sum(lengths), device=self.device)
        behind = index[:, None] - index
        document = torch.arange(4).repeat_interleave(torch.tensor(lengths)).to(self.device)
        yield ringspan.Mask(len(index), causal=False), behind.abs() >= 0
        yield ringspan.Mask(lengths), (behind >= 0) & (document[:, None] == document)
        if self.options.backend != "cudnn":
            yield ringspan.Mask(len(index), sliding_window=99), (behind >= 0) & (behind < 99)

    def short_error(self, strategy: str) -> float:
        errors = []
        for mask, visible in self.short_cases():
            plan, inputs = ringspan.Plan(mask, dist.group.WORLD, strategy), self.draw(mask.tokens)
            expected = differentiate(functools.partial(in_float64, visible), [x.double() for x in inputs])
            errors.append(self.error(plan, self.on_shards(plan, inputs)(), expected))
        return max(errors)

    def seconds(self, run: Callable[[], object], calls: int = 1) -> float:
        """The slowest rank's median time for a call."""
        seconds = []
        for _ in range(self.options.repeats):
            self.largest(0)
            start = time.perf_counter()
            for _ in range(calls):
                run()
            self.largest(0)
            seconds.append((time.perf_counter() - start) / calls)
        return self.largest(statistics.median(seconds))

    def flops(self, tokens: int) -> float:
        return float(14 * self.options.dim * self.options.heads * tokens * (tokens + 1) / 2)

    def costs(self, run: Callable[[], object]) -> str:
        """The time, all ranks' speed together, and the largest rank's memory."""
        median, peak = self.seconds(run), peak_bytes(run, self.device)
        speed = self.flops(self.tokens) / median
        return f"{median * 1e3:10.1f} {speed / 1e9:10.0f} {self.largest(peak) / 2**20:8.0f}"

    def machine(self) -> str:
        """As Python. It is measured with all ranks busy at once. A kind of link that the job lacks gets the
        other kind's speed."""
        nodes, tokens = communicator_of(dist.group.WORLD).nodes or (0,), self.options.tokens_per_rank
        alone = self.on_shards(ringspan.Plan(ringspan.Mask(tokens)), self.draw(tokens))
        alone()
        figures = {"flops": self.flops(tokens) / self.seconds(alone, calls=3)}
        size = 1 << (25 if self.device.type == "cuda" else 22)
        for name, rings in (("node_bandwidth", nodes), ("bandwidth", links.rings_between_nodes(nodes))):
            large, small = (links.ring_exchange(rings, each, self.device) for each in (size, 1))
            if large and small:
                large()
                figures["latency"] = self.seconds(small, calls=50)
                figures[name] = size / self.seconds(large, calls=5)
                figures.setdefault("bandwidth", figures[name])
                figures.setdefault("node_bandwidth", figures[name])
        fields = "".join(
            f", {name}={figures[name]:.2e}" for name in ringspan.Machine._fields if name in figures
        )
        return f"ringspan.Machine(ranks_per_node=None{fields})"

    def strategy_row(self, strategy: str) -> tuple[str, bool]:
        plan = ringspan.Plan(ringspan.Mask(self.tokens), dist.group.WORLD, strategy)
        run = self.on_shards(plan, self.inputs)
        short, timed = self.short_error(strategy), self.error(plan, run(), self.unsplit)
        right = max(short, timed) <= TOLERANCES[self.options.dtype]
        return f"{short:8.1e} {timed:8.1e} {self.costs(run)}  {'ok' if right else 'WRONG'}", right

    def pytorch_row(self) -> str:
        plan = ringspan.Plan(ringspan.Mask(self.tokens), dist.group.WORLD, layout="zigzag")  # as it splits
        shards = [x.clone() for x in self.inputs]
        try:
            mesh = init_device_mesh(self.device.type, (self.degree,))
            with context_parallel(mesh, buffers=shards, buffer_seq_dims=[2] * 4):
                error = self.error(plan, differentiate(pytorch_causal, shards), self.unsplit)
                return f"{'':8} {error:8.1e} {self.costs(lambda: differentiate(pytorch_causal, shards))}"
        except Exception as error:
            return f"does not run here ({type(error).__name__})"


def main() -> int:
    on_gpus = torch.cuda.is_available()
    options = parse(on_gpus)
    if "LOCAL_RANK" not in os.environ:
        print(
            "ringspan.verify: start it as `torchrun --nproc-per-node N -m ringspan.verify`", file=sys.stderr
        )
        return 2
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    ringspan.watch(options.timeout)

    def say(name: str, text: str) -> None:
        if dist.get_rank() == 0:
            print(f"{name:19} {text}".rstrip(), flush=True)

    try:
        check = Check(options, device)
        hardware = torch.cuda.get_device_name() if on_gpus else f"{torch.get_num_threads()} CPU thread(s)"
        say(
            f"{check.degree} ranks, each on {hardware}; PyTorch {torch.__version__};",
            f"backend {options.backend}",
        )
        say(
            f"{check.tokens} causal tokens, {options.heads} heads ({options.kv_heads} KV) of {options.dim},",
            f"{options.dtype}, forward and backward\n",
        )
        say("", f"{'float64':>8} {'unsplit':>8} {'ms':>10} {'GFLOP/s':>10} {'MiB':>8}")
        all_right = True
        for strategy in STRATEGIES:
            row, right = check.strategy_row(strategy)
            say(strategy, row)
            all_right &= right
        say("PyTorch, unsplit", f"{'':17} {check.costs(lambda: differentiate(pytorch_causal, check.inputs))}")
        say("PyTorch's own CP", check.pytorch_row())
        say("\nErrors are shares of the largest value,", f"and may be {TOLERANCES[options.dtype]:g}.")
        say("\nOn this hardware, give a plan", f"machine={check.machine()}")
        return 0 if all_right else 1
    except (NotImplementedError, ValueError) as error:
        print(f"ringspan.verify: {error}", file=sys.stderr)
        return 2
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    sys.exit(main())
