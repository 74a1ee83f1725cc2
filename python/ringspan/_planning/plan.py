"""A mask split over a group of ranks."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ringspan._device import to_device
from ringspan._distributed.consistency import check_consistency, raise_on_all_ranks
from ringspan._distributed.group import communicator_of
from ringspan._distributed.reports import Hashed
from ringspan._handles import handle_of
from ringspan._native import choice, integer, new_options
from ringspan._planning.layer import STRATEGIES, LayerPlan, fail, source_of
from ringspan._planning.layout import Layout, Runs, indices_of
from ringspan._planning.machine import Machine, stated_nodes, usual_machine
from ringspan._planning.mask import Mask

NOT_FOR_PYTORCH = "PyTorch's flex_attention cannot take a Plan; call ringspan.flex_attention"


class Plan:
    """Fixes which rank holds which tokens. Every rank makes it from the same arguments. Nothing is sent.

    Args:
        mask: one for all layers, or a list with each layer's. `plan[i]` is then layer i's plan.
        group: a process group or a 1-D mesh. None is one process.
        strategy: "ring", "allgather", "alltoall", "hybrid", "relay", or "auto" for the cheapest.
        layout: "contiguous", "zigzag", "zigzag-documents", "balanced", "whole-documents", "auto" for the
            cheapest, or for each rank a list of (start, end).
        ulysses_degree: the ranks in each Ulysses group of "hybrid".
        key_budget: the most bytes that a rank holds of keys, values and their gradients in transit.
        machine: the speeds of devices and links, and which ranks share a node. By default the group's first
            call finds the nodes.
        reserved_sms: the multiprocessors that our Hopper kernels leave free beside transfers; 8 under NCCL.
        recurrent_layers: how many the model has beside the layers of `mask`. "auto" counts what they pay for
            each cut in a document.
    """

    indices: Tensor
    """Where this rank's tokens lie in the whole sequence."""
    position_ids: Tensor
    """Their positions in their documents: [tokens], or [batch, tokens] if the mask is made row by row."""

    def __init__(
        self,
        mask: Mask | Sequence[Mask],
        group: "dist.ProcessGroup | DeviceMesh | None" = None,
        strategy: str = "auto",
        layout: str | Runs = "auto",
        *,
        ulysses_degree: int | None = None,
        key_budget: int | None = None,
        machine: Machine | None = None,
        reserved_sms: int | None = None,
        recurrent_layers: int = 0,
    ) -> None:
        masks = list(mask) if isinstance(mask, Sequence) else [mask]
        if not masks or not all(isinstance(each, Mask) for each in masks):
            raise TypeError("a Plan takes a ringspan.Mask, or a list with one for each layer")
        if len({each.tokens for each in masks}) > 1:
            raise ValueError(f"the layers' masks differ in length: {[each.tokens for each in masks]}")
        strategy_number = choice("strategy", strategy, STRATEGIES)
        if reserved_sms is not None and integer("reserved_sms", reserved_sms, bits=32) < 0:
            raise ValueError(f"reserved_sms is {reserved_sms}, but must not be negative")
        self._comm = comm = communicator_of(group)
        machine = Machine(*machine or usual_machine(comm))
        nodes, finds_nodes = (
            stated_nodes(machine, comm),
            machine.nodes is None and machine.ranks_per_node is None,
        )
        options = new_options(
            "rsp_plan_options",
            strategy=strategy_number,
            ulysses_degree=integer("ulysses_degree", ulysses_degree or 0, bits=32),
            key_budget=integer("key_budget", key_budget or 0),
            flops=machine.flops,
            bandwidth=machine.bandwidth,
            node_bandwidth=machine.node_bandwidth,
            latency=machine.latency,
            recurrent_layers=integer("recurrent_layers", recurrent_layers),
        )
        if isinstance(layout, str):
            rows = [row.pointer for each in masks for row in each._rows]
            made = Layout.of_kind(layout, rows, nodes, options)
        else:
            made = Layout.of_runs(layout, masks[0].tokens, comm.degree)
        with torch.inference_mode(False):
            self.indices = mark_dynamic(indices_of(made.runs[comm.rank]), 0)
            # It holds nothing, but torch.compile can vary its length.
            self._all_tokens = mark_dynamic(torch.empty(masks[0].tokens, 0, device="cpu"), 0)
            self._layers: list[Plan] = []
            self._set_layer(LayerPlan(masks[0], made, comm, options, nodes, finds_nodes, reserved_sms))
            if isinstance(mask, Sequence):
                plans = {each: self._with_mask(each) for each in dict.fromkeys(masks)}
                self._layers, self._is_one_layer = [plans[each] for each in masks], len(plans) == 1

    def shard(self, whole: Tensor, dim: int = 0) -> Tensor:
        """This rank's tokens of `whole`. It sends nothing, so the gradient of `whole` is this rank's share:
        sum it over the ranks like any parameter's."""
        if whole.size(dim) != len(self._all_tokens):
            raise ValueError(
                f"dimension {dim} has {whole.size(dim)} tokens, but the mask has {len(self._all_tokens)}"
            )
        return mark_dynamic(whole.index_select(dim, to_device(self.indices, whole.device)), dim)

    def unshard(self, shard: Tensor, dim: int = 0) -> Tensor:
        """Collective: every rank gets all tokens, in order. All ranks are taken to compute the same loss from
        them, so each keeps the gradient of its own tokens."""
        if not isinstance(shard, Tensor) or not isinstance(dim, int):
            raise_on_all_ranks(self._comm, TypeError("unshard takes a tensor and a whole number"))
        whole: Tensor = _unshard(shard, dim, self.indices, self._all_tokens, self._handle)
        return whole

    def __getitem__(self, layer: int) -> "Plan":
        return self._layers[layer] if self._layers else self

    __iter__ = None

    @property
    def BLOCK_SIZE(self) -> NoReturn:
        """PyTorch's flex_attention reads this first of a mask, so this is where its misuse can be
        explained."""
        raise AttributeError(NOT_FOR_PYTORCH)

    @property
    def rank(self) -> int:
        return self._comm.rank

    @property
    def degree(self) -> int:
        return self._comm.degree

    @property
    def runs(self) -> list[list[tuple[int, int]]]:
        """Each rank's (start, end). As another plan's `layout`, it gives the same shards."""
        return copy.deepcopy(self._layer.layout.runs)

    def __repr__(self) -> str:
        return f"Plan({self._layer.mask}, {len(self.indices)} tokens on rank {self.rank} of {self.degree})"

    def __deepcopy__(self, memo: object) -> "Plan":
        return self

    def _set_layer(self, layer: LayerPlan) -> None:
        self._layer, self._handle, self._is_one_layer = layer, handle_of(layer), True
        positions = torch.stack([row.positions[self.indices] for row in layer.mask._rows])
        self.position_ids = mark_dynamic(positions if layer.mask._by_row else positions[0], -1)

    def _with_mask(self, mask: Mask) -> "Plan":
        plan = copy.copy(self)
        plan._layers = []
        plan._set_layer(replace(self._layer, mask=mask))
        return plan


def handle_for(plan: Plan) -> Tensor:
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be a ringspan.Plan, not {type(plan).__name__}")
    if not plan._is_one_layer:
        fail(plan._handle, ValueError, "this plan has a mask for each layer; pass plan[i]")
    return plan._handle


def mark_dynamic(tensor: Tensor, dim: int) -> Tensor:
    """Tells torch.compile that the next batch will have another length here."""
    if not torch.compiler.is_compiling():
        torch._dynamo.maybe_mark_dynamic(tensor, dim % tensor.dim())
    return tensor


@torch.library.custom_op("ringspan::unshard", mutates_args=())
def _unshard(shard: Tensor, dim: int, indices: Tensor, all_tokens: Tensor, handle: Tensor) -> Tensor:
    """An all-gather of shards that are padded to the longest, with the tokens put back in order."""
    layer = source_of(handle).layer_for(len(indices))
    try:
        layer.comm.check_device(shard.device)
        if not -shard.dim() <= dim < shard.dim() or shard.size(dim) != len(indices):
            raise ValueError(
                f"this rank holds {len(indices)} tokens, which is not dimension {dim} of {tuple(shard.shape)}"
            )
        rows = shard.movedim(dim, 0)
        padded = rows.new_zeros(max(layer.layout.tokens), *rows.shape[1:])
        padded[: len(rows)] = rows
    except Exception as error:
        raise_on_all_ranks(layer.comm, error)
    check_items = {
        "the call": "unshard",
        "the number of tokens": layer.mask.tokens,
        "the layout": Hashed.of(layer.layout.hash),
        "the other dimensions": tuple(rows.shape[1:]),
        "the type": shard.dtype,
    }
    check_consistency(layer.comm, check_items)
    if padded.numel() > 0:  # it is sent as bytes, since neither gloo nor NCCL takes every dtype
        padded = (
            layer.comm.all_gather(padded.flatten().view(torch.uint8))
            .view(shard.dtype)
            .view(-1, *rows.shape[1:])
        )
    else:
        padded = padded.new_empty(layer.comm.degree * len(padded), *rows.shape[1:])
    return (
        padded.movedim(0, dim)
        .index_select(dim, to_device(layer.layout.gathered_rows, shard.device))
        .contiguous()
    )


@_unshard.register_fake
def _(shard: Tensor, dim: int, indices: Tensor, all_tokens: Tensor, handle: Tensor) -> Tensor:
    shape = list(shard.shape)
    shape[dim] = all_tokens.size(0)
    return shard.new_empty(shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dim, ctx.indices = inputs[1:3]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return gradient.index_select(ctx.dim, to_device(ctx.indices, gradient.device)), None, None, None, None


_unshard.register_autograd(_backward, setup_context=_save)
