"""Answers TRL's `model(..., fused_lm_head=True)` from shards. Only a few numbers for each token are
gathered."""

import math
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import FusedCausalLMOutput

from ringspan._batches.packed import PackedBatch
from ringspan._batches.shared_prompts import with_shared_prompts
from ringspan._distributed.communicator import Communicator
from ringspan._loss.predictions import Details
from ringspan._training.token_losses import TokenLosses
from ringspan._transformers import router
from ringspan._transformers.anatomy import text_config
from ringspan._transformers.parallelize import Parallelized
from ringspan._transformers.shard import Extras
from ringspan._transformers.sharder import Batch

_DETAILS = {"mean_logits": "mean_logit", "is_top1": "is_top", "log_sum_sq_probs": "log_sum_of_squares"}


class FusedHead:
    def __init__(
        self, cp: Parallelized, temperature: float, outputs: tuple[str, ...], shares_prompts: bool
    ) -> None:
        if unknown := set(outputs) - {"log_probs", "entropy", *_DETAILS}:
            raise NotImplementedError(f"this release of TRL asks for {sorted(unknown)}, which ringspan lacks")
        self.cp, self.temperature, self.shares_prompts = cp, temperature, shares_prompts
        self.details = [name for name in outputs if name in _DETAILS]
        self.losses: TokenLosses | None = None  # whose negatives then stand in for the log-probs

    def __deepcopy__(self, memo: object) -> None:
        """A copy of the model belongs to no trainer."""

    def __call__(
        self, output_router_logits: bool = False, use_cache: bool = False, **inputs: Any
    ) -> FusedCausalLMOutput:
        cp, (batch, places) = self.cp, self._shard(inputs)
        output = cp._forward(**batch, output_router_logits=output_router_logits)
        by_term = {
            "log_probs": output.logprobs if self.losses is None else -self.losses.of(output),
            "entropy": output.entropy,
            "label_mask": torch.ones_like(output.logprobs),
            **{name: getattr(Details(*output.extras[:4]), _DETAILS[name]) for name in self.details},
        }
        comm, shape = cp._state.cp_comm, batch._shape
        whole = _Gather.apply(torch.stack(list(by_term.values())), places, math.prod(shape), comm)  # type: ignore[no-untyped-call]
        first = 0 if inputs.get("shift_labels") is not None else 1
        shifted = whole.view(-1, *shape)[..., first:]
        fields = {name: x.clone() for name, x in zip(by_term, shifted, strict=True)}  # FSDP warns of views
        for name in fields.keys() - {"log_probs", "entropy"}:
            fields[name] = (
                fields[name].detach() > 0 if name in ("label_mask", "is_top1") else fields[name].detach()
            )
        loss = -fields["log_probs"].sum() / fields["label_mask"].sum().clamp(min=1)
        aux_loss = self._balance_loss(output, batch) if output_router_logits else None
        return FusedCausalLMOutput(loss=loss, aux_loss=aux_loss, **fields)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _shard(self, inputs: dict[str, Any]) -> tuple[Batch, Tensor]:
        """Also returns, by term, where its label lies in the flattened batch."""
        read: list[PackedBatch] = []

        def pack() -> PackedBatch:
            packed = self.cp._read(inputs)
            read.append(with_shared_prompts(packed) if self.shares_prompts else packed)
            return read[0]

        batch = self.cp._shard_without_loss("TRL's forward", pack, self.temperature)
        batch.shard.extras = Extras(details=bool(self.details))
        if self.losses is not None:
            self.losses.ask(batch, text_config(self.cp._model).vocab_size)
        places, responses = read[0].places, read[0].responses
        assert batch.terms is not None and responses is not None
        if inputs.get("shift_labels") is None:
            places = torch.cat([places[start : start + length] for start, length, _ in responses])
        return batch, batch.terms.shard(places).to(self.cp._state.device)

    def _balance_loss(self, output: Any, batch: Batch) -> Tensor:
        """TRL has this one for any mixture of experts, also where the model itself adds none."""
        shard = batch.shard
        assert shard.routed_with is not None
        if not output.router_logits:
            return torch.zeros((), device=self.cp._state.device)
        top_k = text_config(self.cp._model).num_experts_per_tok
        share, whole = router.balance_loss(output.router_logits, top_k, shard.routed_with, shard.repeats)
        return whole + (self.cp._state.cp_comm.degree - 1) * (share - share.detach())


class _Gather(torch.autograd.Function):
    """All ranks compute the same loss from the result, and each keeps the gradient of its own terms. That is
    multiplied by the degree, since DDP and FSDP divide by it."""

    @staticmethod
    def forward(ctx: Any, by_term: Tensor, places: Tensor, size: int, comm: Communicator) -> Tensor:
        ctx.places, ctx.degree = places, comm.degree
        return comm.all_reduce(by_term.new_zeros(len(by_term), size).index_copy_(1, places, by_term))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient[:, ctx.places] * ctx.degree, None, None, None
