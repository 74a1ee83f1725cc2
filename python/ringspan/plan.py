"""A mask split over a group of ranks."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ringspan._layer import STRATEGIES, Layer, handle_of, plan_options
from ringspan._layout import Layout, Runs, indices_of
from ringspan._library import integer
from ringspan._peers import peers_of
from ringspan._unshard import unshard
from ringspan.mask import Mask

NOT_FOR_PYTORCH = "PyTorch's flex_attention cannot take a Plan; call ringspan.flex_attention"


class Machine(NamedTuple):
    """What "auto" assumes. The defaults are a CPU's, and `Machine.gpus()` is used for an NCCL group."""

    ranks_per_node: int = 0  # 0 if all are on one node
    flops: float = 2e11  # a rank's, in attention
    bandwidth: float = 3e9  # bytes a second into a rank, from other nodes
    node_bandwidth: float = 1e10  # and from its own
    latency: float = 5e-6  # seconds a message

    @staticmethod
    def gpus() -> "Machine":
        """Round figures for nodes of eight H100s."""
        return Machine(8, 4e14, 4e10, 3e11, 1e-5)


class Plan:
    """Fixes which rank holds which tokens. Every rank makes it from the same arguments, without talking.

    Args:
        mask: one for all layers, or a list with each layer's. `plan[i]` is then layer i's plan.
        group: a process group or a 1-D mesh. None is one process.
        strategy: "ring", "allgather", "alltoall", "hybrid", or "auto" for the cheapest.
        layout: "contiguous", "zigzag", "zigzag-documents", "balanced", "auto" for the cheapest, or for each
            rank a list of (start, end).
        ulysses_degree: the ranks in a team of "hybrid".
        key_budget: the most bytes that a rank holds of travelling keys and their gradients.
        reserved_sms: the multiprocessors that our Hopper kernels leave free beside transfers; 8 under NCCL.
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
    ) -> None:
        masks = list(mask) if isinstance(mask, Sequence) else [mask]
        if not masks or not all(isinstance(each, Mask) for each in masks):
            raise TypeError("a Plan takes a ringspan.Mask, or a list with one for each layer")
        if len({each.tokens for each in masks}) > 1:
            raise ValueError(f"the layers' masks differ in length: {[each.tokens for each in masks]}")
        if strategy not in STRATEGIES:
            raise ValueError(f"strategy is {strategy!r}, but must be one of {', '.join(STRATEGIES)}")
        if reserved_sms is not None and integer("reserved_sms", reserved_sms, bits=32) < 0:
            raise ValueError(f"reserved_sms is {reserved_sms}, but must not be negative")
        self._peers = peers = peers_of(group)
        machine = machine or (Machine.gpus() if peers.on_gpus else Machine())
        options = plan_options(
            STRATEGIES.index(strategy),
            integer("ulysses_degree", ulysses_degree or 0, bits=32),
            integer("key_budget", key_budget or 0),
            *machine,
        )
        if isinstance(layout, str):
            made = Layout.of_kind(
                layout, [row for each in masks for row in each._rows], peers.degree, options
            )
        else:
            made = Layout.of_runs(layout, masks[0].tokens, peers.degree)
        with torch.inference_mode(False):
            self.indices = varying(indices_of(made.runs[peers.rank]), 0)
            self._gathered_rows = varying(made.gathered_rows, 0)
            self._layers: list[Plan] = []
            self._take(Layer(masks[0], made, peers, options, reserved_sms))
            if isinstance(mask, Sequence):
                plans = {each: self._with_mask(each) for each in dict.fromkeys(masks)}
                self._layers, self._is_one_layer = [plans[each] for each in masks], len(plans) == 1

    def shard(self, whole: Tensor, dim: int = 0) -> Tensor:
        """This rank's tokens of `whole`. It sends nothing, so the gradient of `whole` is this rank's share:
        sum it over the ranks like any parameter's."""
        if whole.size(dim) != len(self._gathered_rows):
            raise ValueError(
                f"dimension {dim} has {whole.size(dim)} tokens, but the mask has {len(self._gathered_rows)}"
            )
        return varying(whole.index_select(dim, self.indices.to(whole.device, non_blocking=True)), dim)

    def unshard(self, shard: Tensor, dim: int = 0) -> Tensor:
        """Collective: every rank gets all tokens, in order. All ranks are taken to compute the same loss from
        them, so each keeps the gradient of its own tokens."""
        return unshard(shard, dim, self.indices, self._gathered_rows, self._handle)

    def __getitem__(self, layer: int) -> "Plan":
        return self._layers[layer] if self._layers else self

    __iter__ = None

    @property
    def BLOCK_SIZE(self) -> NoReturn:
        """The first thing that PyTorch's flex_attention asks of a mask."""
        raise AttributeError(NOT_FOR_PYTORCH)

    @property
    def rank(self) -> int:
        return self._peers.rank

    @property
    def degree(self) -> int:
        return self._peers.degree

    @property
    def runs(self) -> list[list[tuple[int, int]]]:
        """Each rank's (start, end). As another plan's `layout`, it gives the same shards."""
        return copy.deepcopy(self._layer.layout.runs)

    def __repr__(self) -> str:
        return f"Plan({self._layer.mask}, {len(self.indices)} tokens on rank {self.rank} of {self.degree})"

    def __deepcopy__(self, memo: object) -> "Plan":
        return self

    def _take(self, layer: Layer) -> None:
        self._layer, self._handle, self._is_one_layer = layer, handle_of(layer), True
        positions = torch.stack([row.positions[self.indices] for row in layer.mask._rows])
        self.position_ids = varying(positions if layer.mask._by_row else positions[0], -1)

    def _with_mask(self, mask: Mask) -> "Plan":
        plan = copy.copy(self)
        plan._layers = []
        plan._take(replace(self._layer, mask=mask, passes={}))
        return plan


def varying(tensor: Tensor, dim: int) -> Tensor:
    """Tells torch.compile that the next batch will have another length here."""
    if not torch.compiler.is_compiling():
        torch._dynamo.maybe_mark_dynamic(tensor, dim % tensor.dim())
    return tensor
