"""The objectives' formulas for each term, on the terms' device. They are written once, in
src/loss/formulas.h."""

from typing import NamedTuple

import torch
from torch import Tensor

from ringspan._device import made_current
from ringspan._gpu import current_stream, gpu_of, missing_support
from ringspan._native import CData, check, choice, enum_choices, lib, new_options, pointer_to

_OBJECTIVES = enum_choices("rsp_objective_kind", "RSP_OBJECTIVE_")
_KL_ESTIMATORS = enum_choices("rsp_kl_estimator", "RSP_KL_")


class Objective(NamedTuple):
    """The settings of an rsp_objective. Its reduction is unused, since `Terms` supplies the weights."""

    kind: str
    kl_estimator: str
    clip_low: float
    clip_high: float
    dual_clip: float  # 0 for none
    kl_coef: float
    entropy_coef: float

    def checked_for_c(self) -> CData:
        kind = choice("objective", self.kind, _OBJECTIVES)
        estimator = choice("kl_estimator", self.kl_estimator, _KL_ESTIMATORS)
        settings = new_options("rsp_objective", **self._asdict() | {"kind": kind, "kl_estimator": estimator})
        check(lib.rsp_objective_check(settings))
        return settings


class TermLosses(NamedTuple):
    """An rsp_term_loss for each term."""

    policy: Tensor
    clipped: Tensor
    kl: Tensor
    slope: Tensor


def losses_of(
    objective: Objective, logprobs: Tensor, log_ratios: Tensor, advantages: Tensor, ref_log_ratios: Tensor
) -> TermLosses:
    """The tensors are in float64, and are the fields of rsp_term."""
    terms = torch.stack([logprobs, log_ratios, advantages, ref_log_ratios], 1)
    return TermLosses(*_losses(terms, *objective[:2], list(map(float, objective[2:]))).unbind(1))


@torch.library.custom_op("ringspan::term_losses", mutates_args=())
def _losses(terms: Tensor, kind: str, kl_estimator: str, numbers: list[float]) -> Tensor:
    """Only a device for which this build has no kernels has to send its terms through the host."""
    settings, device = Objective(kind, kl_estimator, *numbers).checked_for_c(), terms.device
    has_kernel = missing_support(device) is None
    terms = terms if has_kernel else terms.cpu()
    losses = torch.empty_like(terms)
    arguments = settings, pointer_to(terms), len(terms), pointer_to(losses)
    if has_kernel:
        with made_current(device):
            check(lib.rsp_py_gpu_losses(gpu_of(device), current_stream(device), *arguments))
    else:
        lib.rsp_py_losses(*arguments)
    return losses.to(device)


_losses.register_fake(lambda terms, *settings: torch.empty_like(terms))
