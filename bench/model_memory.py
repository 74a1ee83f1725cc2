"""A rank's activations under `ringspan.parallelize` on gloo ranks, beside the unsplit model's.

Run with a store's path, a rank and a degree, it prints the bytes that a step adds to that rank's tensors.
Degree 0 is transformers alone.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
import transformers
from measure import Row, output_of
from runs import MIB

import ringspan
from ringspan.verify import peak_bytes

TOKENS = 8192
# A small vocabulary, so that the unsplit run's logits do not flatter the ratio.
SHAPE = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8}


def measure(store: str, rank: int, degree: int) -> tuple[int, float]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", num_attention_heads=4, num_key_value_heads=2, **SHAPE)
    model: Any = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    ids = torch.randint(config.vocab_size, (1, TOKENS))
    batch: dict[str, Any] = {"input_ids": ids, "labels": ids, "use_cache": False}
    if degree:
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=degree)
        batch = ringspan.parallelize(model, dist.group.WORLD, "sum").shard(input_ids=ids, labels=ids)
    losses = []

    def step() -> None:
        losses.append(model(**batch).loss)
        losses[0].backward()

    return peak_bytes(step, torch.device("cpu")), losses[0].item()


def largest_and_loss(degree: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(max(degree, 1)) as threads:
        command = [sys.executable, __file__, f"{folder}/store"]
        lines = list(
            threads.map(lambda rank: output_of(*command, rank, degree).split(), range(max(degree, 1)))
        )
    return max(int(line[0]) for line in lines) / MIB, sum(float(line[1]) for line in lines)


def run(rounds: int) -> Iterator[Row]:
    unsplit, loss = largest_and_loss(0)
    for degree in (2, 4):
        ours, split_loss = largest_and_loss(degree)
        assert abs(split_loss - loss) < 1e-5 * loss
        work, baseline = (
            f"Activations at {TOKENS} tokens, degree {degree}",
            f"transformers, unsplit: {unsplit:.0f}",
        )
        yield Row(work, f"{ours:.0f} MiB", baseline, "of that", ours / unsplit)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print(*measure(sys.argv[1], *map(int, sys.argv[2:])))
