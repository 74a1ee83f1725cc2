"""PyTorch's two attention functions, with the same signatures. The mask argument carries the plan."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.nn.attention.flex_attention as pytorch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask, FlexKernelOptions
from torch.overrides import TorchFunctionMode

from ringspan._attention.operators import attend, check_tensors
from ringspan._distributed.communicator import Communicator
from ringspan._drop_in.split import Split
from ringspan._planning.flex_mods import ScoreMod
from ringspan._planning.layer import fail
from ringspan._planning.plan import Plan, handle_for

_UNSPLIT = Split(Communicator(), None)  # one rank holds all tokens


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Plan | Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attends on shards if `attn_mask` is a plan or the module is under `ContextParallel`. Otherwise it is
    PyTorch's own function.

    The plan's mask decides what is seen. `is_causal=True` beside it is checked: that mask must be causal.
    """
    split = _split_in_force(query)
    if split is None and not isinstance(attn_mask, Plan):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return split_sdpa(split, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def split_sdpa(
    split: Split | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    handle = handle_for(attn_mask) if split is None else split.handle(attn_mask, is_causal)
    check_tensors(handle, query, key, value, packed=False)
    _check_heads(handle, query, key, enable_gqa or key.size(1) == 1)
    return attend(query, key, value, handle, scale, dropout_p=dropout_p, must_be_causal=is_causal)[0]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: Plan | BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Attends on shards if `block_mask` is a plan or the module is under `ContextParallel`. A BlockMask and a
    `score_mod` both use indices of the whole sequence.

    Without a plan it is PyTorch's own function, except for self-attention on a CPU, where only ours has a
    backward.
    """
    arguments = (query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options)
    split = _split_in_force(query)
    if split is not None or isinstance(block_mask, Plan):
        return split_flex(split, *arguments, return_aux=return_aux)
    if query.is_cpu and query.shape[:1] + query.shape[2:] == key.shape[:1] + key.shape[2:]:
        return split_flex(_UNSPLIT, *arguments, return_aux=return_aux)
    return pytorch.flex_attention(*arguments, return_aux=return_aux)  # type: ignore[arg-type]


def split_flex(
    split: Split | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Tensor | tuple[Tensor, Tensor] | tuple[Tensor, AuxOutput]:
    handle = handle_for(block_mask) if split is None else split.handle(block_mask)
    check_tensors(handle, query, key, value, packed=False)
    _check_heads(handle, query, key, enable_gqa)
    if kernel_options:
        fail(handle, NotImplementedError, "kernel_options are not supported: the plan picks the kernels")
    if return_aux is not None and return_aux.max_scores:
        fail(handle, NotImplementedError, "max_scores is not supported")
    if return_aux is not None and return_lse:
        fail(handle, ValueError, "give return_lse or return_aux, not both")
    returns_lse = return_lse or (return_aux is not None and return_aux.lse)
    out, lse = attend(query, key, value, handle, scale, score_mod=score_mod, returns_lse=returns_lse)
    if return_aux is not None:
        return out, AuxOutput(lse=lse if return_aux.lse else None)
    return (out, lse) if return_lse else out


class Reroute(TorchFunctionMode):
    """Redirects both attention functions to `split`. The mode is entered inside one module's forward, so it
    is entered again when checkpointing recomputes that forward."""

    def __init__(self, split: Split, first: Tensor | None, seq_dim: int) -> None:
        super().__init__()
        self.split, self.has_attended = split, False
        self.first, self.seq_dim = first, seq_dim  # torch.compile would take a length for a constant
        self.with_gradients = torch.is_grad_enabled()

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            return split_sdpa(self.split_for(args[0] if args else kwargs["query"]), *args, **kwargs)
        if function is torch.ops.higher_order.flex_attention:
            self.refuse()
        return function(*args, **kwargs)

    def split_for(self, query: Tensor) -> Split:
        tokens = None if self.first is None else self.first.size(self.seq_dim)
        if tokens is not None and query.dim() == 4 and query.size(2) != tokens:
            message = (
                f"the module's input has {tokens} at seq_dim, but it attends with {query.size(2)} tokens"
            )
            fail(self.split.full, ValueError, message)
        if self.with_gradients and not torch.is_grad_enabled():
            message = "this module attends without gradients; put checkpointing around it, not inside"
            fail(self.split.full, NotImplementedError, message)
        self.has_attended = True
        return self.split

    def refuse(self) -> NoReturn:
        fail(
            self.split.full,
            NotImplementedError,
            "a module under ContextParallel must call scaled_dot_product_attention or "
            "ringspan.flex_attention; PyTorch's flex_attention is replaced only if forward is "
            "`return flex_attention(*args, **kwargs)`",
        )


def _split_in_force(query: Tensor) -> Split | None:
    """torch.compile passes only PyTorch's own functions to a mode, so ours look for the mode themselves."""
    for depth in reversed(range(torch._C._len_torch_function_stack())):
        mode = torch._C._get_function_stack_at(depth)
        if isinstance(mode, Reroute):
            return mode.split_for(query)
    return None


def _check_heads(handle: Tensor, query: Tensor, key: Tensor, enable_gqa: bool) -> None:
    if not enable_gqa and query.size(1) != key.size(1):
        fail(
            handle,
            ValueError,
            f"query has {query.size(1)} heads and key {key.size(1)}, but enable_gqa is False",
        )
