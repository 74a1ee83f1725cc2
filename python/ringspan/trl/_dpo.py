"""TRL's DPOTrainer."""

from typing import Any

import trl
from trl.trainer import dpo_trainer

from ringspan.trl._trainer import TrlTrainer


class DPOTrainer(TrlTrainer, trl.DPOTrainer):  # type: ignore[misc]
    _module, _shares_prompts = dpo_trainer, True

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The main process writes them to the dataset's cache. A dataset in memory has one in each
        process."""
        with self._as_replicas():
            self.accelerator.is_main_process |= not getattr(dataset, "cache_files", True)
            return super()._precompute_ref_logps(dataset, *args, **kwargs)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        return self._with_predictions(model, inputs, "input_ids", prediction_loss_only)
