"""DPO and GRPO on long prompts: ringspan's trainers on two ranks, beside TRL's own with two threads.

Run with a folder, a workload and a degree, it trains, and prints the seconds of each step but the first, the
first gradient's norm, and the most bytes that the process held. Degree 0 is TRL's own trainer.
"""

import itertools
import json
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset
from measure import CORES, Row, output_of, torchrun
from runs import MIB

import ringspan.trl

MODEL, LAYERS = "HuggingFaceTB/SmolLM2-135M-Instruct", 6
PROMPT, ANSWER, ANSWERS, STEPS = 4096, 256, 8, 2
WORKLOADS = ("DPO", "GRPO", "GRPO with generation")


class Clock(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.marks.append(time.perf_counter())


def text(tokens: int, seed: int) -> str:
    """Each of these words is one token."""
    return "".join(random.Random(seed).choices([" the", " of", " one", " day", " was", " long"], k=tokens))


def given_answers(prompts: list[str], trainer: Any) -> dict[str, Any]:
    """Stands in for a vLLM server."""
    answers = [text(ANSWER, seed) for seed in range(len(prompts))]
    prompt_ids, completion_ids = (trainer.processing_class(x)["input_ids"] for x in (prompts, answers))
    return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}


def reward(completion_ids: list[list[int]], **others: Any) -> list[float]:
    return [sum(ids) % 11 / 11 for ids in completion_ids]


def trainer_of(folder: str, workload: str, degree: int) -> Any:
    kind, rows = workload.split()[0], [{"prompt": text(PROMPT, seed)} for seed in range(STEPS)]
    settings: dict[str, Any] = {"max_steps": STEPS, "logging_steps": 1, "save_strategy": "no"}
    options: dict[str, Any] = {"cp_degree": degree} if degree else {}
    if kind == "DPO":
        settings |= {"per_device_train_batch_size": 1, "max_length": None}
        rows = [row | {"chosen": text(ANSWER - 1, -1), "rejected": text(ANSWER - 1, -2)} for row in rows]
    else:
        settings |= {"per_device_train_batch_size": ANSWERS, "num_generations": ANSWERS}
        settings |= {"max_completion_length": ANSWER, "generation_kwargs": {"min_new_tokens": ANSWER}}
        options |= {"reward_funcs": reward, "rollout_func": given_answers if workload == kind else None}
    config = getattr(trl, f"{kind}Config")(f"{folder}/run", use_cpu=True, bf16=False, **settings)
    trainer = getattr(ringspan.trl if degree else trl, f"{kind}Trainer")
    return trainer(f"{folder}/model", args=config, train_dataset=Dataset.from_list(rows), **options)


def train(folder: str, workload: str, degree: int) -> dict[str, float]:
    torch.set_num_threads(CORES // max(degree, 1))
    # TRL scores the prompts' tokens too unless it is on a GPU, which would flatter us.
    trl.trainer.utils._use_triton = lambda device: True
    trainer, clock = trainer_of(folder, workload, degree), Clock()
    trainer.add_callback(clock)
    trainer.train()
    return {
        "seconds": statistics.median(end - start for start, end in itertools.pairwise(clock.marks)),
        "norm": trainer.state.log_history[0]["grad_norm"],
        "bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def measure(folder: str, workload: str, degree: int) -> dict[str, float]:
    """The largest of the ranks' figures."""
    launcher = torchrun(degree) if degree else [sys.executable]
    lines = output_of(*launcher, __file__, folder, workload, degree).splitlines()
    ranks = [json.loads(line) for line in lines if line.startswith('{"seconds"')]
    return {name: max(rank[name] for rank in ranks) for name in ranks[0]}


def run(rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=LAYERS)
        for part in (model.float(), transformers.AutoTokenizer.from_pretrained(MODEL)):
            part.save_pretrained(f"{folder}/model")
        for workload in WORKLOADS:
            runs = [
                [measure(folder, workload, degree) for degree in (CORES, 0)] for _ in range(rounds // 2 + 1)
            ]
            ours, theirs = (
                {name: statistics.median(each[name] for each in side) for name in side[0]}
                for side in zip(*runs, strict=True)
            )
            assert abs(ours["norm"] / theirs["norm"] - 1) < 1e-2, (ours, theirs)
            seconds = f"{ours['seconds']:.1f} s a step", f"TRL: {theirs['seconds']:.1f}"
            yield Row(workload, *seconds, "times as fast", theirs["seconds"] / ours["seconds"])
            sizes = f"{ours['bytes'] / MIB:.0f} MiB a rank", f"TRL: {theirs['bytes'] / MIB:.0f}"
            yield Row(workload, *sizes, "of its memory", ours["bytes"] / theirs["bytes"])


if __name__ == "__main__":
    os.environ["CI"] = "1"  # which switches TRL's telemetry off
    figures = train(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    os.write(sys.stdout.fileno(), f"\n{json.dumps(figures)}\n".encode())
