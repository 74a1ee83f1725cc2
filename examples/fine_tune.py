"""Fine-tunes a pretrained model on long text with FSDP2 and context parallelism, on CPUs or GPUs.

torchrun --nproc-per-node 2 examples/fine_tune.py docs/pytorch.md --out out/tuned
"""

import argparse
import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringspan

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--dp", type=int, default=1, help="replicas; the other ranks split each row")
parser.add_argument("--seq-len", type=int, default=2048)
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--out", type=Path)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
world = int(os.environ["WORLD_SIZE"])
mesh = init_device_mesh(device, (args.dp, world // args.dp), mesh_dim_names=("dp", "cp"))
everyone = init_device_mesh(device, (world,))
ringspan.watch()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
model.gradient_checkpointing_enable()
precision = MixedPrecisionPolicy(torch.bfloat16 if device == "cuda" else None, torch.float32)
for module in (*model.base_model.layers, model):
    fully_shard(module, mesh=everyone, mp_policy=precision)
cp = ringspan.parallelize(model, mesh["cp"], grad_reduce="mean", data_parallel=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

tokenizer = AutoTokenizer.from_pretrained(args.model)
rows = tokenizer(args.text.read_text(), return_tensors="pt", verbose=False).input_ids[0].split(args.seq_len)
loader = DataLoader(rows, sampler=cp.sampler(rows, shuffle=False))

for step, ids in zip(range(1, args.steps + 1), itertools.cycle(loader), strict=False):
    loss = model(**cp.shard(input_ids=ids, labels=ids)).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    whole = cp.reduce(loss)
    if dist.get_rank() == 0:
        print(f"step {step}: {ids.numel()} tokens, loss {whole:.4f}", flush=True)

if args.out:
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    model.save_pretrained(args.out, state_dict=weights, is_main_process=dist.get_rank() == 0)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(args.out)
dist.destroy_process_group()
