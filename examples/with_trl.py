"""Teaches a model to find one fact in a long list, with TRL's SFT, DPO or GRPO under FSDP2.

torchrun --nproc-per-node 2 examples/with_trl.py sft --out out/sft
"""

import argparse
import os
import random
from typing import Any

import torch
import torch.distributed as dist
from datasets import Dataset
from trl import DPOConfig, GRPOConfig, SFTConfig

from ringspan.trl import DPOTrainer, GRPOTrainer, SFTTrainer

COLOURS = ["red", "green", "blue", "black", "white", "brown", "pink", "grey"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("method", choices=["sft", "dpo", "grpo"])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", required=True)
parser.add_argument("--facts", type=int, default=24, help="in a prompt, of about 8 tokens each")
parser.add_argument("--steps", type=int, default=12)
args = parser.parse_args()


def question(seed: int) -> dict[str, Any]:
    draw = random.Random(f"{args.method} {seed}")
    colours = draw.choices(COLOURS, k=args.facts)
    facts = " ".join(f"Door {door} is {colour}." for door, colour in enumerate(colours))
    door = draw.randrange(args.facts)
    right, wrong = colours[door], draw.choice([colour for colour in COLOURS if colour != colours[door]])
    return {
        "prompt": [{"role": "user", "content": f"{facts}\nWhat colour is door {door}?"}],
        "chosen": [{"role": "assistant", "content": f"Door {door} is {right}."}],
        "rejected": [{"role": "assistant", "content": f"Door {door} is {wrong}."}],
    }


def is_right(completions: list[Any], chosen: list[Any], **others: Any) -> list[float]:
    return [float(got == want) for got, want in zip(completions, chosen, strict=True)]


data = Dataset.from_list([question(seed) for seed in range(4 * args.steps)])
shared = {"model": args.model, "cp_degree": int(os.environ["WORLD_SIZE"])}
settings: dict[str, Any] = {
    "output_dir": args.out,
    "max_steps": args.steps,
    "logging_steps": 4,
    "save_strategy": "no",
    "disable_tqdm": True,
    "fsdp": True,
    "use_cpu": not torch.cuda.is_available(),
    "bf16": torch.cuda.is_available(),
}
if args.method == "sft":
    config = SFTConfig(**settings, per_device_train_batch_size=2, learning_rate=5e-5, max_length=None)
    data = data.remove_columns("rejected").rename_column("chosen", "completion")
    trainer = SFTTrainer(args=config, train_dataset=data, **shared)
elif args.method == "dpo":
    config = DPOConfig(**settings, per_device_train_batch_size=2, learning_rate=5e-6, max_length=None)
    trainer = DPOTrainer(args=config, train_dataset=data, **shared)
else:
    config = GRPOConfig(
        **settings, per_device_train_batch_size=8, learning_rate=5e-6, max_completion_length=10
    )
    trainer = GRPOTrainer(args=config, train_dataset=data, reward_funcs=is_right, **shared)
trainer.train()
trainer.save_model()
dist.destroy_process_group()
