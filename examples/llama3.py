"""Trains a small Llama 3 split over ranks, once with SDPA and once with flex, beside an unsplit copy.

    torchrun --nproc-per-node 3 examples/llama3.py

The model is laid out as torchtitan's are: its attention ends in a module that only calls PyTorch's function.
It knows nothing of ringspan. `train` holds all that context parallelism adds.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import ringspan

VOCABULARY, WIDTH, HEADS, KV_HEADS, DIM, LAYERS = 256, 128, 4, 2, 32, 2
BATCHES = [[301, 7, 193], [64, 1, 250, 90], [433]]  # each step's documents


class SdpaWrapper(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return F.scaled_dot_product_attention(*args, **kwargs)


class FlexWrapper(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return flex_attention(*args, **kwargs)


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None, None] * 500000.0 ** -(torch.arange(0, DIM, 2, device=x.device) / DIM)
    pairs = torch.view_as_complex(torch.unflatten(x, -1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


class Attention(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.wq, self.wk, self.wv = (
            nn.Linear(WIDTH, n * DIM, bias=False) for n in (HEADS, KV_HEADS, KV_HEADS)
        )
        self.wo = nn.Linear(HEADS * DIM, WIDTH, bias=False)
        self.inner_attention = FlexWrapper() if kind == "flex" else SdpaWrapper()
        self.mask_name = "block_mask" if kind == "flex" else "attn_mask"

    def forward(self, x: Tensor, positions: Tensor, mask: object) -> Any:
        q, k, v = (w(x).unflatten(-1, (-1, DIM)) for w in (self.wq, self.wk, self.wv))
        q, k, v = (y.transpose(1, 2) for y in (rotate(q, positions), rotate(k, positions), v))
        out = self.inner_attention(q, k, v, enable_gqa=True, **{self.mask_name: mask})
        return self.wo(out.transpose(1, 2).flatten(2))


class TransformerBlock(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.attention, self.attention_norm, self.ffn_norm = (
            Attention(kind),
            nn.RMSNorm(WIDTH),
            nn.RMSNorm(WIDTH),
        )
        self.w1, self.w3 = (nn.Linear(WIDTH, 3 * WIDTH, bias=False) for _ in range(2))
        self.w2 = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, positions: Tensor, mask: object) -> Any:
        x = x + self.attention(self.attention_norm(x), positions, mask)
        normed = self.ffn_norm(x)
        return x + self.w2(F.silu(self.w1(normed)) * self.w3(normed))


class Transformer(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.tok_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleDict({str(i): TransformerBlock(kind) for i in range(LAYERS)})
        self.norm, self.output = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def states(self, tokens: Tensor, positions: Tensor, mask: object) -> Any:
        x = self.tok_embeddings(tokens)
        for layer in self.layers.values():
            x = layer(x, positions, mask)
        return self.norm(x)

    def forward(self, tokens: Tensor, positions: Tensor, mask: object) -> Any:
        return self.output(self.states(tokens, positions, mask))


def batch_of(lengths: list[int]) -> tuple[Tensor, Tensor, Tensor, Any]:
    """Tokens, targets, positions and the mask_mod. Targets are shifted before anything is split."""
    positions = torch.cat([torch.arange(length) for length in lengths])
    document = (positions == 0).cumsum(0)
    tokens = torch.randint(VOCABULARY // 8, (1, len(positions)))
    targets = tokens.roll(-1).masked_fill(positions.roll(-1) == 0, -100)
    return tokens, targets, positions, lambda b, h, q, k: (document[q] == document[k]) & (k <= q)


def train(kind: str, mesh: DeviceMesh) -> None:
    torch.manual_seed(0)  # all ranks have the same weights and the same batches
    model, unsplit = Transformer(kind), Transformer("sdpa")
    unsplit.load_state_dict(model.state_dict())
    optimizer = torch.optim.SGD([*model.parameters(), *unsplit.parameters()], lr=0.5)
    parallelize_module(
        model, mesh, {"layers.*.attention.inner_attention": ringspan.ContextParallel(seq_dim=2)}
    )

    for step, lengths in enumerate(BATCHES, 1):
        tokens, targets, positions, mask_mod = batch_of(lengths)
        count = len(positions)
        if kind == "flex":
            mask = ringspan.Mask.from_block_mask(
                create_block_mask(mask_mod, 1, 1, count, count, tokens.device)
            )
        else:
            mask = ringspan.Mask(lengths)
        plan = ringspan.Plan(mask, mesh)
        logits = model(plan.shard(tokens, dim=1), plan.shard(positions), plan)
        share = F.cross_entropy(logits[0], plan.shard(targets[0]), reduction="sum") / (targets != -100).sum()
        share.backward()  # type: ignore[no-untyped-call]
        loss = share.detach()
        for summed in (loss, *(parameter.grad for parameter in model.parameters())):
            dist.all_reduce(summed, group=mesh.get_group())

        index = torch.arange(count)
        expected = F.cross_entropy(
            unsplit(tokens, positions, mask_mod(0, 0, index[:, None], index))[0], targets[0]
        )
        expected.backward()  # type: ignore[no-untyped-call]
        torch.testing.assert_close(loss, expected)
        for ours, theirs in zip(model.parameters(), unsplit.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
        if mesh.get_rank() == 0:
            print(f"{kind} step {step}: loss {loss:.6f}, unsplit {expected:.6f}")
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    cp_mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    with torch.device(device):
        train("sdpa", cp_mesh)
        train("flex", cp_mesh)
    dist.destroy_process_group()
