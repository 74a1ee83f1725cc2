"""Samples from a pretrained model and takes GRPO steps with FSDP2 and context parallelism, on CPUs or GPUs.

torchrun --nproc-per-node 2 examples/grpo.py
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringspan

QUESTION, ANSWER, RESPONSES, TOKENS = "What is the largest planet?", "jupiter", 8, 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
ringspan.watch()


def load() -> Any:
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)


# Rank 0 stands in for an inference engine. The reward is for getting to the answer soon.
policy, reference, tokenizer = load(), load().requires_grad_(False), AutoTokenizer.from_pretrained(args.model)
chat = [{"role": "user", "content": QUESTION}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
responses = torch.empty(RESPONSES, TOKENS, dtype=torch.int64, device=device)
if dist.get_rank() == 0:
    torch.manual_seed(0)
    ids = torch.tensor([prompt] * RESPONSES, device=device)
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    responses.copy_(policy.generate(ids, attention_mask=torch.ones_like(ids), **sampling)[:, len(prompt) :])
dist.broadcast(responses, 0)
starts = [tokenizer.batch_decode(responses[:, : n + 1]) for n in range(TOKENS)]
rewards = [sum(ANSWER in text.lower() for text in texts) / TOKENS for texts in zip(*starts, strict=True)]
if dist.get_rank() == 0:
    print("rewards:", *(f"{reward:.2f}" for reward in rewards), flush=True)
advantages = ringspan.group_advantages(rewards, [QUESTION] * RESPONSES)

for model in (policy, reference):
    for module in (*model.base_model.layers, model):
        fully_shard(module, mesh=mesh)
cp = ringspan.parallelize(policy, mesh, grad_reduce="mean")
ringspan.parallelize(reference, mesh, grad_reduce="mean")
optimizer = torch.optim.AdamW(policy.parameters(), lr=2e-6)

batch = cp.shard_rollouts([prompt] * RESPONSES, responses.tolist())  # holds the prompt once
assert batch.terms is not None
with torch.no_grad():
    old, ref = policy(**batch).logprobs, reference(**batch).logprobs
for step in (1, 2, 3):
    output = policy(**batch)
    loss = ringspan.policy_loss(
        batch.terms, output.logprobs, advantages=advantages, old_logprobs=old, ref_logprobs=ref, kl_coef=0.01
    )
    cp.scale(loss.share).backward()  # type: ignore[no-untyped-call]
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.total:.4f}, KL {loss.kl:.2e}, {loss.clipped:.0%} clipped", flush=True)
dist.destroy_process_group()
