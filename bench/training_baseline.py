"""The baseline for a training step: transformers with SDPA and fused AdamW, in fp32.

Usage: training_baseline.py MODEL DATA STEPS plain|checkpointing|compiled
Prints each step's loss and seconds as a line of JSON.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from measure import CORES
from transformers import AutoModelForCausalLM


def main(name: str, data: str, steps: str, mode: str) -> None:
    torch.set_num_threads(CORES)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa")
    model.train()
    if mode == "checkpointing":
        model.gradient_checkpointing_enable()
    if mode == "compiled":
        model.compile()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0, fused=True)
    ids = torch.tensor([json.loads(Path(data).read_text())["input_ids"]])
    for _ in range(int(steps)):
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"loss": loss.item(), "seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main(*sys.argv[1:])
