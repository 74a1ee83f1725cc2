"""The changes that `parallelize` makes to a model, and their removal. It sets the config's attention
implementation, and replaces the forward of the model and of its head."""

import copy
import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from ringspan._parallelism.state import ParallelState
from ringspan._transformers import attention, families
from ringspan._transformers.decoder import Decoder
from ringspan._transformers.head import HeadForward, Request
from ringspan._transformers.shard import KEYWORD, Shard

_ARGUMENTS = {"input_ids", "inputs_embeds", "position_ids", "attention_mask", "output_hidden_states", KEYWORD}
_REASONS = {
    "labels": "pass labels to cp.shard, which shifts them before they are split",
    "num_items_in_batch": "pass num_items_in_batch to cp.shard",
    "output_router_logits": families.ROUTER_LOSS,
}


@dataclass
class ShardOutput(ModelOutput):  # type: ignore[misc]
    """With targets there are no logits, but `logprobs` and `entropy` by term."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None


def find_model(wrapped: nn.Module) -> Any:
    """Returns the transformers model inside any wrappers of DDP, PEFT or torch.compile."""
    modules = wrapped.modules() if isinstance(wrapped, nn.Module) else ()
    model = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if model is None:
        raise TypeError(f"parallelize takes a transformers model, not {type(wrapped).__name__}")
    return model


def install(model: Any, state: ParallelState) -> "ModelForward":
    """Makes the changes. Those of an earlier `parallelize` are removed first."""
    if isinstance(vars(model).get("forward"), ModelForward):
        remove(model, model.forward)
    families.check_model(model)
    copies: dict[int, Any] = {}  # since another model may have been made from the same config
    for module in _configured(model):
        module.config = copy.deepcopy(module.config, copies)
    model.forward = forward = ModelForward(model, model.config._attn_implementation, state)
    _set_attention(model, attention.NAME)
    forward.refresh()
    return forward


def _configured(model: Any) -> list[Any]:
    """Returns the modules that have a config. Each reads its attention implementation from there, and a
    copied layer has a copy of the config."""
    return [x for x in model.modules() if isinstance(vars(x).get("config"), PreTrainedConfig)]


def _set_attention(model: Any, name: str) -> None:
    for config in {id(module.config): module.config for module in _configured(model)}.values():
        config._attn_implementation = name


def hook_head(model: Any) -> Any:
    """Returns the head with our forward on it. An adapter or a new vocabulary may replace the head at any
    time."""
    head = model.get_output_embeddings()
    if not isinstance(vars(head).get("forward"), HeadForward):
        if "forward" in vars(head):
            raise NotImplementedError(
                "the forward of the model's head has been replaced, as by transformers' own tensor "
                "parallelism, and would be left out; use PyTorch's parallelize_module"
            )
        head.forward = HeadForward(head)
    return head


def remove(model: Any, forward: "ModelForward") -> None:
    if model.config._attn_implementation == attention.NAME:
        _set_attention(model, forward.usual_attention)
    forward.decoder.remove()
    vars(model).pop("forward", None)
    forward.is_installed = False
    for module in model.modules():
        if isinstance(vars(module).get("forward"), HeadForward):
            del module.forward


class ModelForward:
    """Replaces the model's forward. A hook would not do, since PEFT calls `forward` directly. A deep copy of
    the model is split like the original."""

    def __init__(self, model: Any, usual_attention: str, state: ParallelState) -> None:
        self.model, self.usual_attention, self.state = model, usual_attention, state
        self.__name__, self.is_installed, self.is_whole = "forward", True, True
        self.decoder = Decoder(model, state)

    def refresh(self) -> None:
        """Takes account of the modules that have changed since the last batch."""
        families.check_layers(self.model)
        hook_head(self.model)
        self.decoder.refresh()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.model).forward.__get__(self.model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, shard = self.model, kwargs.get(KEYWORD)
        if not self.is_whole:
            raise RuntimeError("a Pipeline has cut this model into stages; call its step or evaluate")
        if shard is None:
            return self._unsplit(*args, **kwargs)
        if args:
            kwargs = {**self.__signature__.bind_partial(*args).arguments, **kwargs}
        as_tuple = kwargs.pop("return_dict", None) is False
        arguments = self.checked(kwargs)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling() and shard.before_training:
            shard.before_training()
        if shard.targets is None:
            output = self.decoder(partial(type(model).forward, model), arguments, "logits")
            logits = output.logits.full_tensor() if isinstance(output.logits, DTensor) else output.logits
            result = ShardOutput(
                logits=logits[:, : shard.indices.size(0)], hidden_states=output.hidden_states
            )
        else:
            result = self.score(self.decoder(model.base_model, arguments, "last_hidden_state"), shard)
        return result.to_tuple() if as_tuple else result

    def checked(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        if self.model.config._attn_implementation != attention.NAME:
            raise RuntimeError("the model's attention implementation was changed after parallelize")
        for name, value in kwargs.items():
            if name not in _ARGUMENTS and not (value is None or (isinstance(value, int) and value == 0)):
                raise NotImplementedError(_REASONS.get(name, f"{name} cannot be honoured on a shard"))
        tokens = kwargs["input_ids"] if kwargs.get("input_ids") is not None else kwargs["inputs_embeds"]
        if kwargs.get("position_ids") is None or tokens.shape[:2] != kwargs["position_ids"].shape:
            raise NotImplementedError(
                "the tokens are not those of cp.shard; a learned prompt cannot be split"
            )
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.state.check_ddp(DistributedDataParallel._get_active_ddp_module())  # type: ignore[no-untyped-call]
        return {name: value for name, value in kwargs.items() if name in _ARGUMENTS} | {"use_cache": False}

    def score(self, decoded: Any, shard: Shard) -> ShardOutput:
        config = self.model.config
        assert shard.rows is not None and shard.targets is not None
        logits = families.FAMILIES[config.model_type](config)
        request = Request(
            shard.rows, shard.targets, shard.temperature, logits, config.vocab_size, self.state.salt
        )
        scores = hook_head(self.model)(decoded.last_hidden_state, ringspan_request=request)
        scores = scores.full_tensor() if isinstance(scores, DTensor) else scores
        logprobs, entropy = (scores[i, :, 0].clone() for i in range(2))  # FSDP warns of views
        if shard.refusal is not None and logprobs.requires_grad:
            raise ValueError(shard.refusal)
        loss = None if shard.weight is None else -logprobs.sum() * shard.weight
        return ShardOutput(loss=loss, logprobs=logprobs, entropy=entropy, hidden_states=decoded.hidden_states)

    def _unsplit(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the original model, for generation. With gradients, the caller has probably forgotten
        cp.shard, and they would be too large by the degree."""
        model = self.model
        if torch.is_grad_enabled():
            raise RuntimeError(f"{attention.UNSHARDED}, or under torch.no_grad() for a run that is not split")
        split = model.config._attn_implementation
        _set_attention(model, self.usual_attention)
        try:
            return type(model).forward(model, *args, **kwargs)
        finally:
            _set_attention(model, split)
