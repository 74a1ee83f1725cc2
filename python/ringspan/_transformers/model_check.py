"""The consistency check of a model: all ranks must hold the same settings, weights and buffers."""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from ringspan._distributed.communicator import Communicator
from ringspan._distributed.consistency import check_across_mesh
from ringspan._distributed.reports import CheckItems, Hashed
from ringspan._distributed.weights import SAME_MODEL, compare_weights
from ringspan._parallelism.state import ParallelState
from ringspan._transformers.anatomy import text_config
from ringspan._transformers.families import rope_reads_the_length

# Loading and saving write these, maybe on one rank alone, and they affect no result.
_NOT_COMPARED = {"architectures", "dtype", "transformers_version", "use_cache", "inference_mode"}


class Moment(IntEnum):
    """The model is compared the first time that each of these happens, since weights may be loaded after a
    first evaluation. A compiled model and a pipeline reach only the first two."""

    BATCH = 0
    BATCH_WITH_GRADIENTS = 1
    FORWARD_WITH_GRADIENTS = 2


class ModelCheck:
    def __init__(self, model: Any, state: ParallelState) -> None:
        self.model, self.state = model, state
        self.names: list[str] = []  # of the tensors at the last batch
        self.tp_comm = Communicator()
        self.done: dict[bool, Moment] = {}  # by whether the replicas took part

    def at_batch(self, tp_comm: Communicator, with_replicas: bool, has_changed: bool) -> None:
        """Collective: runs the check for a batch. All checks start anew if weights have been added, which
        takes a model that `has_changed`."""
        names = list(_tensors_of(self.model)) if has_changed else self.names
        if names != self.names:
            self.done.clear()
        self.names, self.tp_comm = names, tp_comm
        self.run_once(Moment.BATCH_WITH_GRADIENTS if torch.is_grad_enabled() else Moment.BATCH, with_replicas)

    def run_once(self, moment: Moment, with_replicas: bool) -> None:
        """Collective. The replicas take part only if asked to, since one of them alone may have a batch
        without targets or gradients."""
        state, tp_comm = self.state, self.tp_comm
        with_replicas = with_replicas and state.replicas.degree > 1
        if max(self.done.get(True, -1), self.done.get(with_replicas, -1)) >= moment:
            return
        copies = state.cp_comm, tp_comm, *(state.replicas.across if with_replicas else ())

        def check(check_items: CheckItems) -> None:
            outcome: CheckItems | Exception = {}
            try:
                check_across_mesh(copies, {"the call": "comparing the model", **check_items})
            except Exception as error:
                outcome = error
            check_across_mesh([state.pp_comm], outcome)  # they hold other weights, but must hear of a fault

        settings = {"grad_reduce": state.grad_reduce, **_settings_of(self.model)}
        check(
            {f"which settings the model has ({SAME_MODEL})": Hashed.of(list(settings))}
            | {f"{name} ({SAME_MODEL})": value for name, value in settings.items()}
        )
        compare_weights(_tensors_of(self.model), check)
        self.done[with_replicas] = moment


def _tensors_of(model: Any) -> dict[str, Tensor]:
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    if rope_reads_the_length(text_config(model)):  # its frequencies follow each call's length
        return {name: x for name, x in tensors.items() if "inv_freq" not in name or "original" in name}
    return tensors


def _compared(config: dict[Any, Any]) -> dict[Any, Any]:
    """A vision-language model's config holds others."""
    return {
        name: _compared(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _NOT_COMPARED and not str(name).startswith("_")
    }


def _settings_of(model: Any) -> dict[str, object]:
    settings = {f"the config's {name}": value for name, value in _compared(model.config.to_dict()).items()}
    for adapter, config in getattr(model, "peft_config", {}).items():
        for name, value in vars(config).items():
            if isinstance(value, (int, float)) and name not in _NOT_COMPARED:
                settings[f"{name} of the adapter {adapter!r}"] = value
    return dict(sorted(settings.items()))
