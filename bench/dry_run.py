"""What `python -m ringspan.memory` expects, beside the tensors that a rank of the Trainer really holds.

Run under torchrun with a case's name, it prints each rank's peak in the second optimizer step.
"""

import itertools
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import peft
import torch
import transformers
from measure import Row, output_of, torchrun
from runs import MIB

from ringspan._training.dry_run import Run, budget_of
from ringspan.trainer import Trainer

LLAMA = {
    "vocab_size": 8192,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
CASES = {
    "DDP, fp32, no checkpointing": Run(2048, 2, precision="fp32", checkpointing=False),
    "DDP, mixed": Run(8192, 2),
    "DDP, bf16, LoRA": Run(8192, 2, precision="bf16", lora_rank=8),
    "FSDP, mixed": Run(8192, 2, fsdp=True),
    "FSDP, mixed, short": Run(2048, 2, 2, fsdp=True),
    "FSDP, mixed, chunked MLPs": Run(12288, 2, fsdp=True, mlp_chunk=1024),
}


class Marker(transformers.TrainerCallback):  # type: ignore[misc]
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        with torch.autograd.profiler.record_function("a step begins"):
            pass


def train(config: Any, run: Run, folder: str) -> None:
    dtype = torch.bfloat16 if run.precision == "bf16" else torch.float32
    model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if run.lora_rank:
        model = peft.get_peft_model(model, peft.LoraConfig(r=run.lora_rank, target_modules="all-linear"))
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_steps=2,
        bf16=run.precision == "mixed",
        gradient_checkpointing=run.checkpointing,
        fsdp=run.fsdp,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    ids = torch.randint(config.vocab_size, (run.tokens,), generator=torch.Generator().manual_seed(0))
    data, options = [{"input_ids": ids, "labels": ids}] * 4 * run.replicas, {"mlp_chunk": run.mlp_chunk}
    Trainer(
        model, args, train_dataset=data, callbacks=[Marker()], cp_degree=run.degree, cp_options=options
    ).train()


def measured(config: Any, run: Run) -> int:
    """Collective."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with (
        tempfile.TemporaryDirectory() as folder,
        torch.autograd.profiler.profile(profile_memory=True) as profile,
    ):
        train(config, run, folder)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    last_step = max(event.start_ns() for event in events if event.name() == "a step begins")
    changes = [event for event in events if event.name() == "[memory]"]
    held = itertools.accumulate(event.nbytes() for event in changes)
    return int(max(size for event, size in zip(changes, held, strict=True) if event.start_ns() > last_step))


def run(rounds: int) -> Iterator[Row]:
    for name, case in CASES.items():
        expected = budget_of(transformers.LlamaConfig(**LLAMA), case._replace(on_gpus=False)).on_device
        lines = output_of(*torchrun(case.degree * case.replicas), __file__, name).splitlines()
        most = max(int(line.split()[1]) for line in lines if line.startswith("peak "))
        work = f"{name}; {case.tokens} tokens, {case.replicas} x {case.degree} ranks"
        yield Row(
            work,
            f"{expected / MIB:.0f} MiB expected",
            f"measured: {most / MIB:.0f}",
            "of that",
            expected / most,
        )


if __name__ == "__main__":
    peak = measured(transformers.LlamaConfig(**LLAMA), CASES[sys.argv[1]])
    os.write(sys.stdout.fileno(), f"\npeak {peak}\n".encode())
