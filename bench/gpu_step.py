"""A training step of `ringspan train --device cuda` beside transformers, on one document and one GPU.

transformers has fp32 weights under bf16 autocast, compiled layers and loss, fused AdamW, and the faster of
cuDNN's and flash attention. It recomputes only as much as it must to fit. Both start from the same random
weights, and their first losses are compared. Useful work is 6 FLOPs for a weight and a token, and 14 for
a pair of tokens and an element of a query. All rows of a work stand beside the same run of transformers.
"""

import argparse
import contextlib
import gc
import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from measure import output_of
from runs import MIB, train_command, write_row
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

WIDTHS = ["vocab_size", "hidden_size", "intermediate_size"]
SIZES = [*WIDTHS, "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"]
MODELS = {
    "Qwen3-0.6B": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128),
    "Llama-3.2-1B": ("llama", 128256, 2048, 8192, 16, 32, 8, 64),
}
SMALL = {"A tiny model": ("qwen3", 128, 32, 48, 2, 2, 1, 16)}
PEAK_TFLOPS = {"H100": 989, "H200": 989, "A100": 312, "B200": 2250}  # dense bf16, of the SXM boards
LOSS_TOKENS = 8192
WAYS = ["no recomputation", "chunked loss", "chunked loss, checkpointing"]


class Step(NamedTuple):
    loss: float  # of the first step, which is not timed
    seconds: list[float]
    memory: float
    way: str


def ours(folder: Path, data: Path, steps: int, *flags: str) -> Step:
    """It allocates what its dry run says. It reports at once, since transformers may compile for minutes."""
    with tempfile.TemporaryDirectory() as out:
        command = train_command(folder, data, out, steps, "--device", "cuda", "--save-type", "bf16", *flags)
        plan = output_of(*command, "--dry-run")
        output_of(*command)
        lines = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    way, total = re.findall(r"(with\w* recomputation).*total +([\d.]+)", plan, re.S)[0]
    way += " and offloading" * ("(0 layers" not in plan)
    step = Step(lines[0]["loss"], [line["seconds"] for line in lines[1:]], float(total) * MIB, way)
    print(f"ringspan, {folder.name}: {step}", file=sys.stderr, flush=True)
    return step


def now(device: str) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def fastest_attention(config: Any, tokens: int, device: str) -> SDPBackend:
    shapes = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
    q, k, v = (
        torch.randn(1, heads, tokens, config.head_dim, device=device).bfloat16().requires_grad_()
        for heads in shapes
    )

    def seconds_of(backend: SDPBackend) -> float:
        for _ in range(2):
            start = now(device)
            try:
                with sdpa_kernel(backend):
                    F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).backward(q)  # type: ignore[no-untyped-call]
            except RuntimeError as error:
                print(f"{backend.name} does not take {tokens} tokens: {error}", file=sys.stderr)
                return float("inf")
        return now(device) - start

    return min(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION][: 1 + (device == "cuda")], key=seconds_of
    )


def summed_loss(states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(states, weight).float(), targets, reduction="sum")


def train(folder: Path, ids: Tensor, steps: int, recomputes: int) -> Step:
    """At 1 it recomputes the logits, in chunks, and at 2 also the layers."""
    device = ids.device.type
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    model.to(device).train()
    backend, loss_of = fastest_attention(model.config, len(ids), device), summed_loss
    if recomputes == 2:
        model.gradient_checkpointing_enable()
    if device == "cuda":
        torch.compiler.reset()
        torch.cuda.reset_peak_memory_stats()
        loss_of = torch.compile(summed_loss, dynamic=False)
        for layer in model.model.layers:
            layer.compile(dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0, fused=True)
    targets, weight, losses, seconds = F.pad(ids[1:], (0, 1), value=-100), model.lm_head.weight, [], []
    for _ in range(steps):
        start = now(device)
        with sdpa_kernel(backend):
            with torch.autocast(device, torch.bfloat16):
                states = model.model(ids[None], use_cache=False).last_hidden_state[0]
                if recomputes == 0:
                    loss = loss_of(states, weight, targets)
                else:
                    chunks = zip(
                        torch.split(states, LOSS_TOKENS), torch.split(targets, LOSS_TOKENS), strict=True
                    )
                    loss = torch.stack(
                        [checkpoint(loss_of, x, weight, y, use_reentrant=False) for x, y in chunks]
                    ).sum()
            (loss / (len(ids) - 1)).backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item() / (len(ids) - 1))
        seconds.append(now(device) - start)
    memory = torch.cuda.max_memory_allocated() if device == "cuda" else float("nan")
    return Step(losses[0], seconds[1:], memory, f"{backend.name.split('_')[0].lower()}, {WAYS[recomputes]}")


def theirs(folder: Path, data: Path, steps: int, device: str) -> Step:
    ids = torch.tensor(json.loads(data.read_text())["input_ids"], device=device)
    for recomputes in range(len(WAYS)):
        step = None
        with contextlib.suppress(torch.OutOfMemoryError):
            step = train(folder, ids, steps, recomputes)
        gc.collect()
        torch.cuda.empty_cache()
        if step is not None:
            return step
    raise SystemExit(f"transformers does not fit {len(ids)} tokens")


def useful_flops(config: Any, tokens: int) -> float:
    queries, keys = (
        heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads)
    )
    weights = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    a_layer = 6 * weights * tokens + 14 * queries * tokens * (tokens + 1) / 2
    return float(config.num_hidden_layers * a_layer + 6 * config.hidden_size * config.vocab_size * tokens)


def compare(name: str, folder: Path, tokens: int, options: argparse.Namespace, peak: float) -> None:
    config, steps = AutoConfig.from_pretrained(folder), 4 if tokens <= 32768 else 2
    data = write_row(folder / "row.jsonl", [tokens], config.vocab_size)
    rounds = [
        (ours(folder, data, steps), theirs(folder, data, steps, options.device))
        for _ in range(options.rounds)
    ]
    own, peer = (
        side[0]._replace(seconds=[x for step in side for x in step.seconds])
        for side in zip(*rounds, strict=True)
    )
    savings = ["--recompute"] * ("without" in own.way) + ["--offload"] * (tokens <= 32768)
    for run in [own, *(ours(folder, data, steps, flag, "on") for flag in savings)]:
        assert abs(run.loss / peer.loss - 1) < 2e-3, (run.loss, peer.loss)
        seconds, peers = statistics.median(run.seconds), statistics.median(peer.seconds)
        tflops = useful_flops(config, tokens) / seconds / 1e12
        print(
            f"| {name}, {tokens} tokens | {seconds:.2f} s, {run.memory / 2**30:.1f} GiB ({run.way}) "
            f"| {peers:.2f} s, {peer.memory / 2**30:.1f} GiB ({peer.way}) | {peers / seconds:.2f} "
            f"| {tflops / peak:.0%} | {run.memory / peer.memory:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32768, 131072])
    parser.add_argument("--rounds", type=int, default=1, help="how often the two take turns")
    parser.add_argument(
        "--device", default="cuda", help="transformers'; cpu takes a tiny model, for the emulator"
    )
    options = parser.parse_args()
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "The emulator"
    peak = next((tflops for name, tflops in PEAK_TFLOPS.items() if name in hardware), float("nan"))
    print(f"{hardware}, PyTorch {torch.__version__}\n")
    print("| Work | ringspan | transformers | Times as fast | Of the peak | Of its memory |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as root:
        models = MODELS if options.device == "cuda" else SMALL
        for name, (family, *sizes) in models.items():
            settings = dict(zip(SIZES, sizes, strict=True)) | {"max_position_embeddings": max(options.tokens)}
            with torch.device(options.device):
                config = AutoConfig.for_model(family, tie_word_embeddings=True, **settings)
                AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
                    Path(root, name)
                )
        for tokens in options.tokens:
            for name in models:
                compare(name, Path(root, name), tokens, options, peak)


if __name__ == "__main__":
    main()
