"""The two ends of the worked example in docs/objectives.md. It needs transformers.

    python examples/rollouts.py sample MODEL > rollouts.jsonl
    python examples/rollouts.py compare scored.jsonl after.jsonl

`sample` stands in for an inference engine, and rewards a response for getting to the answer soon.
"""

import argparse
import json
import statistics
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ANSWERS = {
    "What colour is the sky?": "blue",
    "What do cows drink?": "water",
    "What is the largest planet?": "jupiter",
    "What do bees make?": "honey",
}
RESPONSES, MOST_TOKENS = 6, 16


def sample(name: str) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for question, answer in ANSWERS.items():
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)[
            "input_ids"
        ]
        prompts = torch.tensor([prompt] * RESPONSES)
        # Without top-k, so that the responses come from the distribution that `score` measures.
        made = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            top_k=0,
            max_new_tokens=MOST_TOKENS,
        )
        for response in made[:, len(prompt) :].tolist():
            if tokenizer.eos_token_id in response:
                response = response[: response.index(tokenizer.eos_token_id) + 1]
            starts = (tokenizer.decode(response[: n + 1]).lower() for n in range(MOST_TOKENS))
            reward = sum(answer in start for start in starts) / MOST_TOKENS
            print(
                json.dumps(
                    {"prompt_ids": prompt, "response_ids": response, "reward": reward, "group": question}
                )
            )


def compare(before: Path, after: Path) -> None:
    rollouts, scores = (
        [json.loads(line) for line in path.read_text().splitlines()] for path in (before, after)
    )
    changes: dict[str, list[float]] = {"above": [], "below": []}
    for rollout, score in zip(rollouts, scores, strict=True):
        mean = statistics.mean(other["reward"] for other in rollouts if other["group"] == rollout["group"])
        if rollout["reward"] != mean:
            change = sum(score["logprobs"]) - sum(rollout["old_logprobs"])
            changes["above" if rollout["reward"] > mean else "below"].append(change)
    for side, values in changes.items():
        rose, mean = sum(change > 0 for change in values), sum(values) / max(len(values), 1)
        print(f"{side} the group's mean reward: {rose} of {len(values)} rose; log-prob moved by {mean:+.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("sample").add_argument("model")
    commands.add_parser("compare").add_argument("files", type=Path, nargs=2)
    arguments = parser.parse_args()
    if arguments.command == "sample":
        sample(arguments.model)
    else:
        compare(*arguments.files)
