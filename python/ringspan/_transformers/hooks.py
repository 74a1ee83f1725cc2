"""The changes that `parallelize` makes to a model, and their removal. It sets the config's attention
implementation, intercepts the recurrent functions, and replaces the forward of the model and of its head."""

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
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
from ringspan._transformers import attention, recurrent, router
from ringspan._transformers.anatomy import body_of, decoder_of, text_config
from ringspan._transformers.chunked_mlp import ChunkedForward, chunk_mlps
from ringspan._transformers.decoder import Decoder
from ringspan._transformers.findings import Findings
from ringspan._transformers.head import HeadForward, Request
from ringspan._transformers.shard import KEYWORD, Shard

_ARGUMENTS = {
    *(
        "input_ids",
        "inputs_embeds",
        "position_ids",
        "attention_mask",
        "output_hidden_states",
        "output_router_logits",
    ),
    KEYWORD,
}
_REASONS = {
    "labels": "pass labels to cp.shard, which shifts them before they are split",
    "num_items_in_batch": "pass num_items_in_batch to cp.shard",
}


@dataclass
class ShardOutput(ModelOutput):  # type: ignore[misc]
    """With targets there are no logits, but `logprobs` and `entropy` by term."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    aux_loss: Tensor | None = None
    router_logits: tuple[Tensor, ...] | None = None
    extras: tuple[Tensor, ...] | None = None  # by term, as the shard has asked for them


def find_model(wrapped: nn.Module) -> Any:
    """Returns the transformers model inside any wrappers of DDP, PEFT or torch.compile."""
    modules = wrapped.modules() if isinstance(wrapped, nn.Module) else ()
    model = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if model is None:
        raise TypeError(f"parallelize takes a transformers model, not {type(wrapped).__name__}")
    return model


def uninstall(model: Any) -> None:
    """Removes the changes of an earlier `parallelize`, if there are any."""
    if isinstance(vars(model).get("forward"), ModelForward):
        remove(model, model.forward)


def install(
    model: Any, state: ParallelState, findings: Findings, mlp_chunk: int | None = None
) -> "ModelForward":
    copies: dict[int, Any] = {}  # since another model may have been made from the same config
    for module in _configured(model.modules()):
        module.config = copy.deepcopy(module.config, copies)
    forward = ModelForward(model, text_config(model)._attn_implementation, state, findings)
    forward.mlp_chunk = mlp_chunk
    forward.refresh()
    model.forward = forward
    set_attention(model, attention.NAME)
    return forward


def _configured(modules: Iterable[nn.Module]) -> list[Any]:
    return [x for x in modules if isinstance(vars(x).get("config"), PreTrainedConfig)]


def set_attention(model: Any, name: str) -> None:
    """Each module reads it from its own config, and a copied layer has a copy. A vision encoder keeps its
    attention."""
    configs = map(text_config, _configured([model, body_of(model), *decoder_of(model).modules()]))
    for config in {id(config): config for config in configs}.values():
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
    if text_config(model)._attn_implementation == attention.NAME:
        set_attention(model, forward.usual_attention)
    forward.decoder.remove()
    vars(model).pop("forward", None)
    forward.is_installed = False
    for module in model.modules():
        if isinstance(vars(module).get("forward"), (HeadForward, ChunkedForward)):
            del module.forward


class ModelForward:
    """Replaces the model's forward. A hook would not do, since PEFT calls `forward` directly. A deep copy of
    the model is split like the original."""

    def __init__(self, model: Any, usual_attention: str, state: ParallelState, findings: Findings) -> None:
        self.model, self.usual_attention, self.state, self.findings = model, usual_attention, state, findings
        self.__name__, self.is_installed, self.is_whole = "forward", True, True
        self.decoder = Decoder(model, state)
        self.mlp_chunk: int | None = None
        self.fused_head: Callable[..., Any] | None = None  # answers TRL's calls

    def refresh(self) -> None:
        """Takes account of the modules that have changed since the last batch."""
        self.decoder.refresh(self.findings)
        if self.mlp_chunk:
            chunk_mlps(self.model, self.mlp_chunk)
        recurrent.intercept(self.model)
        hook_head(self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.model).forward.__get__(self.model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, shard = self.model, kwargs.get(KEYWORD)
        if not self.is_whole:
            raise RuntimeError("a Pipeline has cut this model into stages; call its step or evaluate")
        if self.fused_head is not None and kwargs.pop("fused_lm_head", False):
            return self.fused_head(*args, **kwargs)
        if shard is None:
            return self._unsplit(*args, **kwargs)
        if args:
            kwargs = {**self.__signature__.bind_partial(*args).arguments, **kwargs}
        as_tuple = kwargs.pop("return_dict", None) is False
        arguments = self.checked(kwargs)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling() and shard.before_training:
            shard.before_training()
        if shard.targets is None:
            output = self.decode(partial(type(model).forward, model), arguments, "logits")
            logits = output.logits.full_tensor() if isinstance(output.logits, DTensor) else output.logits
            fields: dict[str, Any] = {"logits": logits[:, : shard.indices.size(0)]}
        else:
            output = self.decode(body_of(model), arguments, "last_hidden_state")
            fields = self.score(output.last_hidden_state, shard)
        if arguments.get("output_router_logits"):
            self._add_balance_loss(fields, output.router_logits, shard)
        result = ShardOutput(**fields, hidden_states=output.hidden_states)
        return result.to_tuple() if as_tuple else result

    def checked(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        if text_config(self.model)._attn_implementation != attention.NAME:
            raise RuntimeError("the model's attention implementation was changed after parallelize")
        for name, value in kwargs.items():
            if name not in _ARGUMENTS and not (value is None or (isinstance(value, int) and value == 0)):
                raise NotImplementedError(_REASONS.get(name, f"{name} cannot be honoured on a shard"))
        tokens = kwargs["input_ids"] if kwargs.get("input_ids") is not None else kwargs["inputs_embeds"]
        if kwargs.get("position_ids") is None or tokens.shape[:2] != kwargs["position_ids"].shape[-2:]:
            raise NotImplementedError(
                "the tokens are not those of cp.shard; a learned prompt cannot be split"
            )
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.state.check_ddp(DistributedDataParallel._get_active_ddp_module())  # type: ignore[no-untyped-call]
        arguments = {name: x for name, x in kwargs.items() if name in _ARGUMENTS and x is not None}
        if arguments.get(
            "output_router_logits", getattr(text_config(self.model), "output_router_logits", False)
        ):
            if self.findings.router_refusal is not None:
                raise NotImplementedError(self.findings.router_refusal)
            arguments["output_router_logits"] = True
        return arguments | {"use_cache": False}

    def decode(self, forward: Callable[..., Any], arguments: dict[str, Any], result: str) -> Any:
        images = arguments[KEYWORD].images

        def with_images(
            input_ids: Tensor | None = None, inputs_embeds: Tensor | None = None, **others: Any
        ) -> Any:
            text = self.model.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
            return forward(inputs_embeds=images.merged(body_of(self.model), text), **others)

        return self.decoder(forward if images is None else with_images, arguments, result)

    def score(self, hidden: Tensor, shard: Shard) -> dict[str, Any]:
        logits, vocabulary = self.findings.logits, text_config(self.model).vocab_size
        request = Request(shard, logits, vocabulary, self.state.salt)
        scores = hook_head(self.model)(
            hidden if logits.before == 1 else hidden * logits.before, ringspan_request=request
        )
        scores = scores.full_tensor() if isinstance(scores, DTensor) else scores
        logprobs, entropy, *extras = (x[:, 0].clone() for x in scores.unbind())  # FSDP warns of views
        if shard.refusal is not None and logprobs.requires_grad:
            raise ValueError(shard.refusal)
        loss = None if shard.weight is None else -logprobs.sum() * shard.weight
        return {"loss": loss, "logprobs": logprobs, "entropy": entropy, "extras": tuple(extras) or None}

    def _add_balance_loss(
        self, fields: dict[str, Any], by_layer: Sequence[Tensor] | None, shard: Shard
    ) -> None:
        assert shard.positions is not None and shard.routed_with is not None
        logits = tuple(x.reshape(-1, x.size(-1)) for x in by_layer or ())
        if any(x.size(0) != shard.positions.size(1) for x in logits):
            raise NotImplementedError("the balance loss needs routers that see all of a rank's tokens")
        fields["router_logits"] = logits = tuple(shard.without_padding(x, 0) for x in logits)
        if logits and self.findings.has_balance_loss:
            top_k = router.setting(self.model, "num_experts_per_tok")
            share, fields["aux_loss"] = router.balance_loss(logits, top_k, shard.routed_with, shard.repeats)
            if fields.get("loss") is not None:
                weight = router.setting(self.model, "router_aux_loss_coef") * shard.balance_weight
                fields["loss"] = fields["loss"] + weight * share

    def _unsplit(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the original model, for generation. With gradients, the caller has probably forgotten
        cp.shard, and they would be too large by the degree."""
        model = self.model
        if torch.is_grad_enabled():
            raise RuntimeError(f"{attention.UNSHARDED}, or under torch.no_grad() for a run that is not split")
        split = text_config(model)._attn_implementation
        set_attention(model, self.usual_attention)
        try:
            return type(model).forward(model, *args, **kwargs)
        finally:
            set_attention(model, split)
