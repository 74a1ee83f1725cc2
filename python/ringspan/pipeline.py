"""A split model as stages of `torch.distributed.pipelining`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.pipelining.schedules import PipelineScheduleSingle

from ringspan._distributed.group import communicator_of
from ringspan._native import integer
from ringspan._transformers.hooks import ModelForward
from ringspan._transformers.parallelize import Parallelized
from ringspan._transformers.shard import STAGE_INPUT
from ringspan._transformers.sharder import Batch

# A layout may give a rank up to 64 tokens more than an even share, and a shard may need one token of padding.
_EXTRA_TOKENS = 65


class Pipeline:
    """Shares the model's layers out over `group`, and drops those of other ranks from it.

    Stages exchange tensors of one shape, so each shard is padded to its share of `max_tokens`, the most
    that a micro-batch may have. Apart from that, micro-batches may differ in length and documents.

    Args:
        schedule: a class of `torch.distributed.pipelining`. Stages are dealt to the ranks in turn, so
            V-shaped schedules cannot be used.
    """

    stages: list[nn.Module]
    """This rank's. Give them to `fully_shard` before the first step, and optimize their parameters."""

    def __init__(
        self,
        cp: Parallelized,
        group: dist.ProcessGroup | DeviceMesh,
        microbatches: int,
        max_tokens: int,
        schedule: type = Schedule1F1B,
        stages_per_rank: int = 1,
    ) -> None:
        self._cp, self._comm, self._kind = cp, communicator_of(group), schedule
        self._schedules: dict[str, Any] = {}
        self._group = group.get_group() if isinstance(group, DeviceMesh) else group
        self._microbatches = integer("microbatches", microbatches)
        self._length = -(-integer("max_tokens", max_tokens) // cp._state.cp_comm.degree) + _EXTRA_TOKENS
        self._count = self._comm.degree * integer("stages_per_rank", stages_per_rank)
        self._numbers = range(self._comm.rank, self._count, self._comm.degree)
        cp._state._check_apart("the pipeline", self._comm)
        is_single = issubclass(schedule, PipelineScheduleSingle)
        if (is_single and stages_per_rank != 1) or schedule.__name__ in (
            "ScheduleZBVZeroBubble",
            "ScheduleDualPipeV",
        ):
            raise NotImplementedError(
                f"{schedule.__name__} cannot run {stages_per_rank} stages that go round the ranks"
            )
        _check_model(cp._model, self._count)
        self.stages = [_Stage(cp._model, cp._forward, [number], self._count) for number in self._numbers]
        _prune(cp._model, self._numbers, self._count)
        cp._roots, cp._state.pp_comm, cp._forward.is_whole = self.stages, self._comm, False

    def step(self, batches: Sequence[Mapping[str, Any]]) -> Tensor:
        """Collective: forward and backward on these micro-batches, each as for `cp.shard`. It adds the
        gradient of their loss as one batch, and returns that loss on every rank."""
        for module in self._cp._model.modules():
            options = getattr(getattr(module, "_gradient_checkpointing_func", None), "keywords", {})
            if getattr(module, "gradient_checkpointing", False) and options.get("use_reentrant", True):
                raise NotImplementedError("a pipeline needs checkpointing with use_reentrant=False")
        return self._run("step", batches)

    def evaluate(self, batches: Sequence[Mapping[str, Any]]) -> Tensor:
        """Collective: the same loss, without gradients."""
        with torch.no_grad():
            return self._run("eval", batches)

    def _run(self, method: str, batches: Sequence[Mapping[str, Any]]) -> Tensor:
        if len(batches) != self._microbatches:
            raise ValueError(f"the pipeline takes {self._microbatches} micro-batches, not {len(batches)}")
        if getattr(self._cp._model.config, "output_router_logits", False):
            raise NotImplementedError(
                "a balance loss needs all layers' routers; switch output_router_logits off"
            )
        count = self._cp.count_targets(batches)
        shards = _Microbatches([self._cp._shard(dict(batch), count, 1.0, self._length) for batch in batches])
        device, numbers = shards.batches[0]["position_ids"].device, torch.arange(len(batches), device="cpu")
        losses: list[Tensor] = []
        run = getattr(self._built(device, method), method)
        run(number=numbers, shards=shards, target=numbers, losses=losses, return_outputs=False)
        own = sum((loss.detach() for loss in losses), torch.zeros((), device=device))
        return self._cp.reduce(self._comm.all_reduce(own))

    def _built(self, device: torch.device, method: str) -> Any:
        """Stages learn at their first call whether gradients travel, so each method has its own."""
        if method not in self._schedules:
            stages = [
                PipelineStage(stage, number, self._count, device, group=self._group)
                for stage, number in zip(self.stages, self._numbers, strict=True)
            ]
            given = stages[0] if issubclass(self._kind, PipelineScheduleSingle) else stages
            self._schedules[method] = self._kind(
                given, self._microbatches, loss_fn=lambda loss, _: loss.sum(), scale_grads=False
            )
        return self._schedules[method]


class _Microbatches:
    """This is not a container, so the schedule passes it whole to every micro-batch instead of splitting
    it."""

    def __init__(self, batches: list[Batch]) -> None:
        self.batches = batches


class _Stage(nn.Module):
    """A shallow copy of the model with only this stage's modules. They keep their names, after `model.`"""

    def __init__(self, whole: Any, forward: ModelForward, numbers: list[int], count: int) -> None:
        super().__init__()
        self.model, self.is_last = _shell(whole), count - 1 in numbers
        setattr(self.model, whole.base_model_prefix, _shell(whole.base_model))
        self.model.forward = ModelForward(
            self.model, forward.usual_attention, forward.state, forward.findings
        )
        _prune(self.model, numbers, count)
        self.model.forward.decoder.refresh(forward.findings)

    def forward(self, incoming: Tensor | None = None, *, number: Tensor, shards: _Microbatches) -> Any:
        batch = shards.batches[int(number)]
        arguments = self.model.forward.checked(batch)
        if incoming is not None:  # a model may scale its embeddings, so the states join behind that
            arguments |= {"input_ids": None, "inputs_embeds": incoming.detach(), STAGE_INPUT: incoming}
        decoded = self.model.forward.decoder(self.model.base_model, arguments, "last_hidden_state")
        return (
            self.model.forward.score(decoded.last_hidden_state, batch.shard)["loss"][None]
            if self.is_last
            else decoded.last_hidden_state
        )


class _Elsewhere(nn.Module):
    """Takes the place of a layer that belongs to another stage."""

    def __init__(self, is_earlier: bool) -> None:
        super().__init__()
        self.is_earlier = is_earlier

    def forward(self, states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return kwargs[STAGE_INPUT] if self.is_earlier else states


def _shell(module: Any) -> Any:
    shell = copy.copy(module)
    shell._modules = dict(module._modules)
    return shell


def _check_model(model: Any, count: int) -> None:
    if "layers" not in (model.config.base_model_pp_plan or ()):
        raise NotImplementedError(f"{type(model).__name__} does not say how it splits into stages")
    if not 0 < count <= len(model.base_model.layers):
        raise ValueError(f"{len(model.base_model.layers)} layers cannot make {count} stages")
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise ValueError("make the pipeline first, and then give its stages to fully_shard")
    head = {id(weight) for weight in model.get_output_embeddings().parameters()}
    if count > 1 and any(
        id(x) in head and x.requires_grad for x in model.get_input_embeddings().parameters()
    ):
        raise NotImplementedError("the head is tied to the embedding, and two stages cannot train one weight")


def _prune(model: Any, numbers: Sequence[int], count: int) -> None:
    base, names = model.base_model, list(model.config.base_model_pp_plan)
    owners = [i * count // len(base.layers) for i in range(len(base.layers))]
    base.layers = nn.ModuleList(
        layer if owner in numbers else _Elsewhere(owner < numbers[0])
        for layer, owner in zip(base.layers, owners, strict=True)
    )
    for i, name in enumerate(names):
        if name != "layers" and (0 if i < names.index("layers") else count - 1) not in numbers:
            setattr(base, name, nn.Identity())
    if count - 1 not in numbers:
        model.set_output_embeddings(nn.Identity())
