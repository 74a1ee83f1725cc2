"""TRL's SFTTrainer."""

from typing import Any

import trl
from trl.trainer import sft_trainer

from ringspan._training.replaced import replaced
from ringspan._training.token_losses import TokenLosses
from ringspan.trl._trainer import TrlTrainer


class SFTTrainer(TrlTrainer, trl.SFTTrainer):  # type: ignore[misc]
    _module, _shares_prompts = sft_trainer, False

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """For label smoothing or a `compute_loss_func`, TRL would ask for logits. So it is told of neither,
        and sums their values in place of log-probs. It adds no balance loss to them."""
        if return_outputs:
            raise NotImplementedError("return_outputs needs whole logits; use compute_metrics or predict")
        if not self.compute_loss_func and not (self.label_smoother and self.args.loss_type == "nll"):
            return super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        losses = TokenLosses(self.args.label_smoothing_factor, self.compute_loss_func, num_items_in_batch)
        with (
            replaced(self, compute_loss_func=None, label_smoother=None, router_aux_loss_coef=0.0),
            replaced(self.cp._forward.fused_head, losses=losses),
        ):
            return super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        return self._with_predictions(model, inputs, "labels", prediction_loss_only)
