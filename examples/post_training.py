"""GRPO steps and a DPO loss on shards, beside the same in one process. No log-prob leaves its rank.

torchrun --nproc-per-node 3 examples/post_training.py
"""

import copy
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from llama3 import VOCABULARY, Transformer
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import ringspan


class Attend(torch.nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, attn_mask: ringspan.Plan, enable_gqa: bool) -> Tensor:
        return ringspan.attention(q, k, v, attn_mask)


class Batch:
    """Responses with their prompts as one sequence, and this rank's part of it."""

    def __init__(self, prompts: list[Tensor], responses: list[Tensor], mesh: DeviceMesh | None) -> None:
        packed = ringspan.pack_rollouts(prompts, responses)  # holds each prompt once
        self.plan = ringspan.Plan(packed.mask, mesh)
        self.terms = ringspan.Terms(self.plan, packed.responses)
        self.ids, self.responses = self.plan.shard(packed.input_ids), responses

    def score(self, model: Transformer) -> tuple[Tensor, Tensor]:
        """The log-prob and entropy of this rank's terms."""
        states = model.states(self.ids[None], self.plan.position_ids.to(self.ids.device), self.plan)
        return ringspan.logprobs(states, model.output.weight, self.responses, self.terms)


def step(model: Transformer, loss: Tensor, mesh: DeviceMesh | None) -> None:
    loss.backward()  # type: ignore[no-untyped-call]
    for parameter in model.parameters():
        if mesh is not None:
            dist.all_reduce(parameter.grad, group=mesh.get_group())  # a sum, not a mean
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()


def grpo(model: Transformer, reference: Transformer, batch: Batch, mesh: DeviceMesh | None) -> list[float]:
    advantages = ringspan.group_advantages([1.0, 0.0, 0.5, 0.0, 1.0, 0.0], groups="aaaabb")
    with torch.no_grad():
        old, ref = batch.score(model)[0], batch.score(reference)[0]
    losses = []
    for _ in range(3):
        logprobs, entropy = batch.score(model)
        loss = ringspan.policy_loss(
            batch.terms,
            logprobs,
            "grpo",
            advantages=advantages,
            old_logprobs=old,
            ref_logprobs=ref,
            entropy=entropy,
            kl_coef=0.05,
            entropy_coef=0.01,
        )
        step(model, loss.share, mesh)
        losses.append(loss.total)
    return losses


def dpo(model: Transformer, reference: Transformer, batch: Batch, mesh: DeviceMesh | None) -> list[float]:
    """Responses come in pairs: the chosen one, then the rejected one."""
    with torch.no_grad():
        ref = batch.score(reference)[0]
    losses = []
    for _ in range(3):
        margins = batch.terms.sample_sums(batch.score(model)[0] - ref)  # a float a response crosses the ranks
        loss = -F.logsigmoid(0.1 * (margins[0::2] - margins[1::2])).mean()
        step(model, loss, mesh)
        losses.append(loss.item())
    return losses


def train(method: Callable[..., list[float]], mesh: DeviceMesh | None) -> list[float]:
    torch.manual_seed(0)  # all ranks have the same weights and the same rollouts
    model = Transformer("sdpa")
    for layer in model.layers.values():
        layer.get_submodule("attention").inner_attention = Attend()
    long, short = torch.randint(VOCABULARY, (301,)), torch.randint(VOCABULARY, (17,))
    responses = [torch.randint(VOCABULARY, (length,)) for length in (90, 1, 33, 64, 7, 120)]
    return method(model, copy.deepcopy(model), Batch([long] * 4 + [short] * 2, responses, mesh), mesh)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cp_mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    with torch.device(device):
        for each in (grpo, dpo):
            for number, (split, whole) in enumerate(
                zip(train(each, cp_mesh), train(each, None), strict=True), 1
            ):
                if cp_mesh.get_rank() == 0:
                    print(f"{each.__name__} step {number}: loss {split:.6f}, unsplit {whole:.6f}")
    dist.destroy_process_group()
