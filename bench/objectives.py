"""Log-probs with entropy beside plain PyTorch, and what exact mode costs `ringspan score`.

Run with a contender's name, it prints the bytes that one forward and backward pass adds to the process.
"""

import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import runs
import torch
from measure import BUILD, CORES, Row, alternate, in_process, output_of, stderr_of
from torch import Tensor
from training import MODEL, VOCABULARY

import ringspan

TOKENS, HIDDEN = 8192, 576
Head = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def plain(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    everything = torch.nn.functional.linear(hidden, weight).log_softmax(-1)
    return everything.gather(1, targets[:, None])[:, 0], -(everything.exp() * everything).sum(-1)


HEADS: dict[str, Head] = {"ours": ringspan.logprobs, "plain": plain}


def draw(tokens: int) -> list[Tensor]:
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, HIDDEN), torch.randn(VOCABULARY, HIDDEN).mul_(0.1)
    return [hidden.requires_grad_(), weight.requires_grad_(), torch.randint(VOCABULARY, (tokens,))]


def both_ways(head: Head, inputs: Sequence[Tensor]) -> list[Tensor]:
    logprobs, entropy = head(*inputs)
    gradients = torch.autograd.grad(-(logprobs + 0.1 * entropy).mean(), inputs[:2])
    return [logprobs.detach(), entropy.detach(), *gradients]


def added_bytes(head: Head) -> int:
    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    both_ways(head, draw(2))  # loads the code
    inputs = draw(TOKENS)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status("VmRSS")
    both_ways(head, inputs)
    return status("VmHWM") - before


def compare_heads(rounds: int) -> Iterator[Row]:
    inputs = draw(TOKENS)
    for got, want in zip(*(both_ways(head, inputs) for head in HEADS.values()), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=2e-5 * float(want.abs().max()))
    seconds = alternate(
        {name: in_process(partial(both_ways, head, inputs), 1) for name, head in HEADS.items()}, rounds
    )
    mebibytes = {name: int(output_of(sys.executable, __file__, name)) / runs.MIB for name in HEADS}
    work = f"Log-probs with entropy, {TOKENS} tokens"
    ours, baseline = seconds.values()
    yield Row(work, f"{ours:.1f} s", f"plain PyTorch: {baseline:.1f}", "times as fast", baseline / ours)
    ours, baseline = mebibytes.values()
    yield Row(work, f"{ours:.0f} MiB", f"plain PyTorch: {baseline:.0f}", "of its memory", ours / baseline)


def cost_of_exact_mode(name: str, data: Path, degree: int, rounds: int) -> Row:
    """By the program's own clock, which leaves out loading the model."""
    logprobs = {}

    def score(*flags: str) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "scores")
            command = ["score", "--model", MODEL, "--data", data, "--cp", degree, "--out", out, *flags]
            report = stderr_of(BUILD / "ringspan", *command)
            lines = out.read_text().splitlines()
        logprobs[flags] = torch.tensor([x for line in lines for x in json.loads(line)["logprobs"]])
        return [1 / float(re.findall(r"(\d+) tokens/s", report)[-1])]

    exact, usual = alternate({"exact": partial(score, "--exact"), "usual": score}, rounds).values()
    torch.testing.assert_close(*logprobs.values(), rtol=0, atol=2e-3)
    work = f"`score --exact --cp {degree}`, {name}"
    return Row(
        work, f"{1 / exact:.0f} tokens/s", f"without `--exact`: {1 / usual:.0f}", "of that", usual / exact
    )


def run(rounds: int) -> Iterator[Row]:
    yield from compare_heads(rounds // 2 + 1)
    with tempfile.TemporaryDirectory() as folder:
        long = runs.write_row(Path(folder, "long.jsonl"), [8192], VOCABULARY)
        short = runs.write_row(
            Path(folder, "short.jsonl"), [301, 977, 128, 640, 512, 833, 450, 255], VOCABULARY
        )
        for degree in (1, 2):
            yield cost_of_exact_mode("one document of 8192 tokens", long, degree, rounds // 2 + 1)
        yield cost_of_exact_mode("8 documents in 4096 tokens", short, 2, rounds)


if __name__ == "__main__":
    torch.set_num_threads(CORES)
    print(added_bytes(HEADS[sys.argv[1]]))
