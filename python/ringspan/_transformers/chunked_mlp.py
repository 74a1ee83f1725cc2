"""Computes MLPs on a chunk of tokens at a time, so that their wide activations never exist for a whole
shard."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from ringspan._transformers.anatomy import stack_of


class ChunkedForward:
    def __init__(self, mlp: nn.Module, tokens: int) -> None:
        self.mlp, self.tokens = mlp, tokens
        self.arguments = _arguments_of(mlp)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == self.arguments and not kwargs and args[0].size(-2) > self.tokens:
            return self._in_chunks(*args)
        return type(self.mlp).forward(self.mlp, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _in_chunks(self, *by_token: Tensor) -> Tensor:
        forward = type(self.mlp).forward
        chunks = zip(*(torch.split(x, self.tokens, -2) for x in by_token), strict=True)
        return torch.cat([checkpoint(forward, self.mlp, *each, use_reentrant=False) for each in chunks], -2)


def chunk_mlps(model: Any, tokens: int) -> None:
    mlps = [x for x in stack_of(model).modules() if _arguments_of(x)]
    if not mlps:
        raise NotImplementedError(f"mlp_chunk is set, but {type(model).__name__} has no MLP that it knows")
    for mlp in mlps:
        parts = list(mlp.modules())[1:]
        if any(isinstance(x, FSDPModule) or _is_tensor_parallel(x) for x in parts):
            raise NotImplementedError(
                "with mlp_chunk, ranks call an MLP's parts unequally often, so those cannot have tensor "
                "parallelism or be units of FSDP"
            )
        if not isinstance(vars(mlp).get("forward"), ChunkedForward | None):
            raise NotImplementedError(
                f"mlp_chunk is set, but a {type(mlp).__name__}'s forward has been replaced"
            )
        vars(mlp).setdefault("forward", ChunkedForward(mlp, tokens))


def _arguments_of(module: nn.Module) -> int:
    """An MLP takes states, and a mixture's experts also each token's choices and weights. A router is left
    out, since transformers records its logits at each call."""
    name = type(module).__name__.upper()
    if name.endswith("EXPERTS"):
        return 3
    return int(name.endswith("MLP") and not any("expert" in child for child, _ in module.named_children()))


def _is_tensor_parallel(module: nn.Module) -> bool:
    return bool(module._forward_hooks) and isinstance(getattr(module, "weight", None), DTensor)
