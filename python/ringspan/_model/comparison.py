"""Whether the ranks hold the same model: its settings, weights and buffers."""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from ringspan._agreement import Facts, Hashed, agree_in_turn
from ringspan._model import families
from ringspan._model.surroundings import Surroundings
from ringspan._peers import Peers
from ringspan._weights import SAME_MODEL, compare_weights

# Loading and saving write these, maybe on one rank alone, and they bear on no result.
_IDLE = {"architectures", "dtype", "transformers_version", "use_cache", "inference_mode"}


class Moment(IntEnum):
    """The model is compared at the first of each, since weights may be loaded after a first evaluation. A
    compiled model and a pipeline have only the first two."""

    BATCH = 0
    BATCH_WITH_GRADIENTS = 1
    FORWARD_WITH_GRADIENTS = 2


class Comparison:
    def __init__(self, model: Any, around: Surroundings) -> None:
        self.model, self.around = model, around
        self.names: list[str] = []  # of the tensors at the last batch
        self.tensor_peers = Peers()
        self.done: dict[bool, Moment] = {}  # by whether the replicas took part

    def at_batch(self, tensor_peers: Peers, with_replicas: bool) -> None:
        """Collective. It starts anew if weights have been added."""
        names = list(_tensors_of(self.model))
        if names != self.names:
            self.done.clear()
        self.names, self.tensor_peers = names, tensor_peers
        self.run_once(Moment.BATCH_WITH_GRADIENTS if torch.is_grad_enabled() else Moment.BATCH, with_replicas)

    def run_once(self, moment: Moment, with_replicas: bool) -> None:
        """Collective. A batch without targets or gradients may be one replica's alone."""
        around, tensor_peers = self.around, self.tensor_peers
        with_replicas = with_replicas and around.replicas.degree > 1
        if max(self.done.get(True, -1), self.done.get(with_replicas, -1)) >= moment:
            return
        copies = around.peers, tensor_peers, *(around.replicas.across if with_replicas else ())

        def agree(facts: Facts) -> None:
            outcome: Facts | Exception = {}
            try:
                agree_in_turn(copies, {"the call": "comparing the model", **facts})
            except Exception as error:
                outcome = error
            agree_in_turn([around.stage_peers], outcome)  # they hold other weights, but must hear of a fault

        settings = {"grad_reduce": around.grad_reduce, **_settings_of(self.model)}
        agree(
            {f"which settings the model has ({SAME_MODEL})": Hashed.of(list(settings))}
            | {f"{name} ({SAME_MODEL})": value for name, value in settings.items()}
        )
        compare_weights(_tensors_of(self.model), agree)
        self.done[with_replicas] = moment


def _tensors_of(model: Any) -> dict[str, Tensor]:
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    if families.rope_reads_the_length(model.config):  # its frequencies follow each call's length
        return {name: x for name, x in tensors.items() if "inv_freq" not in name or "original" in name}
    return tensors


def _settings_of(model: Any) -> dict[str, object]:
    settings = {
        f"the config's {name}": value
        for name, value in model.config.to_dict().items()
        if name not in _IDLE and not name.startswith("_")
    }
    for adapter, config in getattr(model, "peft_config", {}).items():
        for name, value in vars(config).items():
            if isinstance(value, (int, float)) and name not in _IDLE:
                settings[f"{name} of the adapter {adapter!r}"] = value
    return dict(sorted(settings.items()))
