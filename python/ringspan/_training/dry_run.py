"""Works out a rank's memory in a training step, by running the split model on tensors that have no data.

That gives the activations of any family. What the operators, DDP, FSDP and AdamW hold is added by formula.
"""

import functools
import weakref
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from ringspan._batches.packed import read_batch
from ringspan._distributed.communicator import Communicator
from ringspan._fields import Fields
from ringspan._loss import head_tiled
from ringspan._parallelism.state import ParallelState, Placement
from ringspan._planning.layer import LayerPlan, source_of
from ringspan._planning.steps import Shape
from ringspan._transformers import hooks, trial
from ringspan._transformers.anatomy import stack_of, text_config
from ringspan._transformers.families import layers_of
from ringspan._transformers.sharder import Batch, Sharder

_CPU = torch.device("cpu")


class Run(NamedTuple):
    tokens: int
    degree: int = 1
    replicas: int = 1
    fsdp: bool = False
    precision: str = "mixed"  # fp32 weights under bf16=True. Or "bf16" or "fp32" for both.
    checkpointing: bool = True
    offload: bool = False
    mlp_chunk: int | None = None
    lora_rank: int = 0
    on_gpus: bool = True


class Budget(NamedTuple):
    """A rank's bytes at the peak of a step."""

    weights: int
    gradients: int
    optimizer: int
    communication: int  # DDP's buckets, or what FSDP has gathered
    activations: int
    on_host: int

    @property
    def on_device(self) -> int:
        return sum(self[:-1])


def budget_of(config: Any, run: Run) -> Budget:
    if layers_of(config.get_text_config(decoder=True)).recurrent:
        raise NotImplementedError("the memory of a recurrent layer depends on its kernels, and is not known")
    ranks, stored = run.degree * run.replicas, torch.bfloat16 if run.precision == "bf16" else torch.float32
    computed = torch.bfloat16 if run.fsdp and run.precision == "mixed" else stored
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with torch.device("meta"):
        wrapped = _model_of(config, computed, run.lora_rank)
    with fake:
        _move_to_cpu(wrapped)
    model = hooks.find_model(wrapped)
    counter = _step(wrapped, model, run, fake)
    sizes = [(x.numel(), x.requires_grad) for x in wrapped.parameters()]
    trained = sum(count for count, is_trained in sizes if is_trained) * (
        4 if run.lora_rank else stored.itemsize
    )
    frozen = sum(count for count, is_trained in sizes if not is_trained) * stored.itemsize
    in_head = in_layers = trained if ranks > 1 else 0
    if run.fsdp:
        # A layer is in use while the next arrives, and gradients are copied before they are sent.
        layer = max(sum(x.numel() for x in each.parameters()) for each in stack_of(model)) * computed.itemsize
        in_head = model.get_output_embeddings().weight.numel() * computed.itemsize + layer
        in_layers = in_head + (2 if run.lora_rank else 3) * layer
    communication, activations = max((in_head, counter.head_peak), (in_layers, counter.peak), key=sum)
    states = (size // (ranks if run.fsdp else 1) for size in (trained + frozen, trained, 2 * trained))
    return Budget(next(states), next(states), next(states), communication, activations, counter.on_host)


def _model_of(config: Any, dtype: torch.dtype, lora_rank: int) -> Any:
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    if lora_rank:
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, target_modules="all-linear"))
    return model


def _move_to_cpu(model: nn.Module) -> None:
    """Autocast does not act on the meta device. Tied weights stay tied."""

    @functools.cache
    def moved(x: Tensor) -> Tensor:
        made = torch.empty(x.shape, dtype=x.dtype)
        return nn.Parameter(made, x.requires_grad) if isinstance(x, nn.Parameter) else made

    for module in model.modules():
        for name, x in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            setattr(module, name, moved(x))


class _OneOfMany(Communicator):
    """A rank that plans, and never sends."""

    def __init__(self, rank: int, run: Run) -> None:
        self.rank, self.degree, self.on_gpus = rank, run.degree, run.on_gpus


def _batch_of(model: Any, run: Run) -> Batch:
    """One document, all of whose tokens are targets, on a rank in the middle."""
    ids, alone = torch.zeros(1, run.tokens, dtype=torch.int64), Communicator()
    sharder = Sharder(model, _OneOfMany(run.degree // 2, run), "auto", {})
    packed = read_batch({"input_ids": ids, "labels": ids}, Fields())
    return sharder.shard(packed, Placement(_CPU, alone), 1.0, 0)[0]


def _step(wrapped: Any, model: Any, run: Run, fake: FakeTensorMode) -> "_Counter":
    state = ParallelState(Communicator(), Communicator(), "sum")
    forward = hooks.install(model, state, trial.findings_for(model, _CPU), run.mlp_chunk)
    forward.decoder.without_probes()
    forward.decoder.has_custom_layers = True  # so that it forks no generator
    batch, counter = _batch_of(model, run), _Counter(run, text_config(model).vocab_size)
    if run.checkpointing:
        model._set_gradient_checkpointing(True, functools.partial(counter.checkpoint, use_reentrant=False))
    with fake:
        for x in wrapped.parameters():  # as in all but the first micro-batch of a step
            x.grad = torch.zeros_like(x) if x.requires_grad else None
        with counter:
            with torch.autocast("cpu", torch.bfloat16, enabled=run.precision == "mixed"):
                logprobs = wrapped(**batch).logprobs
            logprobs.sum().backward()
    return counter


class _Counter(TorchDispatchMode):
    """Counts the storages that operators make, for as long as they live."""

    def __init__(self, run: Run, vocabulary: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.run, self.vocabulary = run, vocabulary
        self.now = self.on_host = 0
        self.head_peak = self.peak = 0  # in the head, and elsewhere

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten._local_scalar_dense.default and not isinstance(args[0], FakeTensor):
            with _disable_current_modes():  # a plan's handle is real
                return function(*args)
        result = function(*args, **kwargs or {})
        known = {x.untyped_storage()._cdata for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)):
            if storage._cdata not in known:
                known.add(storage._cdata)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        held = self.now + self._scratch(function.name(), args)
        if function.name().startswith("ringspan::logprobs"):
            self.head_peak = max(self.head_peak, held)
        else:
            self.peak = max(self.peak, held)
        return result

    def _add(self, size: int) -> None:
        self.now += size

    def _scratch(self, name: str, args: Any) -> int:
        """What one of our operators holds while it runs."""
        if name.startswith("ringspan::attention"):
            is_backward, (q, k, v) = name.endswith("backward"), args[:3]
            with _disable_current_modes():
                layer = source_of(args[7 if is_backward else 3])
                assert isinstance(layer, LayerPlan)
                shape = Shape(q.size(1), k.size(1), q.size(3), v.size(3), q.dtype)
                return layer.pass_for(1, shape, is_backward).workspace_bytes
        if name == "ringspan::logprobs_backward" and (self.run.on_gpus or args[0].dtype != torch.float32):
            return head_tiled.backward_bytes(args[0], self.vocabulary, self.run.on_gpus)
        return 0

    def checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        def to_host(x: Tensor) -> tuple[torch.Size, torch.dtype]:
            self.on_host += x.nbytes
            return x.shape, x.dtype

        def from_host(saved: tuple[torch.Size, torch.dtype]) -> Tensor:
            return torch.empty(saved[0], dtype=saved[1])

        with saved_tensors_hooks(to_host, from_host) if self.run.offload else nullcontext():
            return checkpoint(*args, **kwargs)
