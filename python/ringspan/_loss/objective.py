"""Policy losses on shards.

The formulas, their derivatives and the checks of their settings are in C (src/loss/objective.h). This module
brings the terms to the host, exchanges the sums between ranks, and hands the gradients to autograd.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan._distributed.consistency import Hashed, check_and_sum, raise_on_all_ranks
from ringspan._loss.terms import Terms, at_least_fp32
from ringspan._native import (
    CData,
    check,
    choice,
    enum_choices,
    ffi,
    lib,
    never_compiled,
    new_options,
    pointer_to,
)

_OBJECTIVES = enum_choices("rsp_objective_kind", "RSP_OBJECTIVE_")
_KL_ESTIMATORS = enum_choices("rsp_kl_estimator", "RSP_KL_")


class Loss(NamedTuple):
    """Call `share.backward()` on every rank. The numbers are over all ranks, under the loss's reduction, and
    are 0 where their input is missing."""

    share: Tensor
    total: float
    policy: float
    kl: float
    entropy: float
    clipped: float  # the share of terms whose policy gradient a clip removes
    abs_log_ratio: float  # |log p - old|: 0 only if every ratio is exactly 1


_METRICS = Loss._fields[2:]  # those that rsp_metrics has under the same names


@never_compiled
def policy_loss(
    terms: Terms,
    logprobs: Tensor,
    objective: str = "grpo",
    *,
    advantages: Tensor | Sequence[float] | None = None,
    term_advantages: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    entropy: Tensor | None = None,
    reduction: str = "token",
    step_count: float | None = None,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
    kl_coef: float = 0.0,
    kl_estimator: str = "k3",
    entropy_coef: float = 0.0,
) -> Loss:
    """The loss is the policy loss + kl_coef * KL - entropy_coef * entropy. Sum its gradients over the ranks.

    Collective, also for a rank without terms. It costs one small exchange, and for "gspo" also an all-reduce
    of one float for each sample. Tensors are by term. Only `logprobs` and `entropy` get gradients.

    Args:
        objective: "lm", "grpo" with a ratio for each token, or "gspo" with one for each sample.
        advantages: one for each response, the same on every rank.
        term_advantages: one for each term, in place of `advantages`. Only "grpo" takes them.
        old_logprobs: by default `logprobs`, as constants.
        reduction, step_count: as for `Terms.reduce`. With replicas, only `share` counts them.
        dual_clip: the most that the ratio counts under a negative advantage.
        kl_estimator: with k = logprobs - ref_logprobs, "k1" is k, "k2" is k^2 / 2, and "k3" exp(-k) - 1 + k.
    """
    if not isinstance(terms, Terms):
        raise TypeError(f"terms must be a ringspan.Terms, not {type(terms).__name__}")
    by_term = {
        "entropy": entropy,
        "old_logprobs": old_logprobs,
        "ref_logprobs": ref_logprobs,
        "term_advantages": term_advantages,
    }
    given = {"logprobs": logprobs} | {name: x for name, x in by_term.items() if x is not None}
    try:
        settings = _settings(objective, clip_low, clip_high, dual_clip, kl_estimator, kl_coef, entropy_coef)
        present = {
            # Unlike a caller in C, a rank without terms or samples must pass the same inputs as the others.
            **dict.fromkeys(("has_terms", "has_samples"), True),
            **{name: name in given for name in ("logprobs", "entropy", "ref_logprobs", "term_advantages")},
            "advantages": advantages is not None,
        }
        check(lib.rsp_py_check_given_inputs(settings, ffi.new("rsp_given_inputs *", present)))
        on_host = _copy_to_host(terms, given)
        if objective == "gspo":
            terms._comm.check_device(logprobs.device)
        sample_advantages = _sample_advantages(terms, advantages)
        sample_weights = terms._weights(reduction, step_count)
        own, gradients = _add_terms(settings, terms, on_host, sample_advantages, sample_weights)
    except Exception as error:
        raise_on_all_ranks(terms._comm, error)
    check_items = {
        "the call": "policy_loss",
        **terms._check_items,
        "the objective": objective,
        "having old_logprobs": old_logprobs is not None,
        "the reduction": reduction,
        "step_count": step_count and float(step_count),
        "the clips": tuple(clip and float(clip) for clip in (clip_low, clip_high, dual_clip)),
        "the KL estimator": None if ref_logprobs is None else kl_estimator,
        "the KL coefficient": float(kl_coef),
        "the entropy coefficient": None if entropy is None else float(entropy_coef),
        "the advantages": Hashed.of(None if sample_advantages is None else sample_advantages.tolist()),
        "the device": logprobs.device.type,
        "the type": logprobs.dtype,
    }
    sums = check_and_sum(terms._comm, check_items, [getattr(own, name) for name in _METRICS])
    metrics = ffi.new("rsp_metrics *", dict(zip(_METRICS, sums, strict=True)))

    if objective == "gspo":
        assert sample_advantages is not None
        log_ratio_sums = _log_ratio_sums(terms, on_host, logprobs)
        losses, d_logprobs = _add_samples(
            settings, terms, log_ratio_sums, sample_advantages, sample_weights, metrics
        )
        own.policy = float(losses[terms.samples].sum())
        gradients[0] += d_logprobs[terms.samples]
    reported = [getattr(metrics, name) for name in _METRICS]
    if not entropy_coef:  # the entropy is then only reported, so a NaN in it must not reach the loss
        own.entropy = metrics.entropy = 0

    inputs = [logprobs, entropy.to(logprobs.device)] if entropy is not None and entropy_coef else [logprobs]
    has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    results = torch.cat(
        [gradients.new_tensor([lib.rsp_py_total_loss(settings, own)]), *gradients[: len(inputs)]]
    )
    results *= terms._part_of_step(reduction, step_count, has_gradient)
    share = _Share.apply(results.to(logprobs.device), *inputs)  # type: ignore[no-untyped-call]
    return Loss(share, lib.rsp_py_total_loss(settings, metrics), *reported)


class _Share(torch.autograd.Function):
    """Connects what C has computed to autograd. `results` is the rank's share of the loss, followed by its
    gradient for each of the inputs. It stays in float64 until it is multiplied by the incoming gradient."""

    @staticmethod
    def forward(ctx: Any, results: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(results[1:].view(len(inputs), len(inputs[0])))
        return results[0].to(at_least_fp32(inputs[0]), copy=True)

    @staticmethod
    def backward(ctx: Any, d_share: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("policy_loss has no second derivative; leave out create_graph=True")
        (gradients,) = ctx.saved_tensors
        return None, *(gradients * d_share)


def _settings(
    objective: str,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
    kl_estimator: str,
    kl_coef: float,
    entropy_coef: float,
) -> CData:
    """Returns a checked rsp_objective. Its reduction is unused, since `Terms` supplies the weights."""
    if dual_clip == 0:  # C would take it for None
        raise ValueError("dual_clip is 0, but must be None or above 1")
    settings = new_options(
        "rsp_objective",
        kind=choice("objective", objective, _OBJECTIVES),
        clip_low=clip_low,
        clip_high=clip_high,
        dual_clip=dual_clip or 0,
        kl_estimator=choice("kl_estimator", kl_estimator, _KL_ESTIMATORS),
        kl_coef=kl_coef,
        entropy_coef=entropy_coef,
    )
    check(lib.rsp_objective_check(settings))
    return settings


def _copy_to_host(terms: Terms, by_term: dict[str, Tensor]) -> dict[str, Tensor]:
    """Checks the tensors, and returns them in float64 on the CPU. Those on a GPU come in one copy."""
    for name, values in by_term.items():
        terms._check(name, values)
    device = by_term["logprobs"].device
    on_host = {name: x.detach().double().contiguous() for name, x in by_term.items() if x.is_cpu}
    if on_gpu := {name: x.detach().to(device, torch.float64) for name, x in by_term.items() if not x.is_cpu}:
        on_host.update(zip(on_gpu, torch.stack(list(on_gpu.values())).cpu(), strict=True))
    for name in ("old_logprobs", "term_advantages", "ref_logprobs"):
        if name in on_host:
            terms._check_finite(name, on_host[name])
    return on_host


def _sample_advantages(terms: Terms, advantages: Tensor | Sequence[float] | None) -> Tensor | None:
    if advantages is None:
        return None
    values = torch.as_tensor(advantages, dtype=torch.float64, device="cpu").detach()
    if values.shape != terms.counts.shape:
        raise ValueError(f"advantages is {tuple(values.shape)}, but there are {len(terms.counts)} responses")
    terms._check_finite("advantages", values[terms.samples])
    return values.masked_fill(terms.counts == 0, 0)


def _c_arrays(c_type: str, count: int, **arrays: Tensor | None) -> CData:
    """A struct of pointers to dense float64 tensors on the CPU, which the caller must keep alive."""
    return ffi.new(f"{c_type} *", {"count": count, **{name: pointer_to(x) for name, x in arrays.items()}})


def _add_terms(
    settings: CData,
    terms: Terms,
    on_host: dict[str, Tensor],
    sample_advantages: Tensor | None,
    sample_weights: Tensor,
) -> tuple[CData, Tensor]:
    """Returns this rank's rsp_metrics, and the gradients of its log-probs and entropy as [2, terms]."""
    weights = sample_weights[terms.samples]
    advantages = (
        on_host.get("term_advantages") if sample_advantages is None else sample_advantages[terms.samples]
    )
    own, gradients = ffi.new("rsp_metrics *"), weights.new_empty(2, len(terms))
    arrays = _c_arrays(
        "rsp_term_arrays",
        len(terms),
        weights=weights,
        advantages=advantages,
        d_logprobs=gradients[0],
        d_entropy=gradients[1],
        **{name: x for name, x in on_host.items() if name != "term_advantages"},
    )
    lib.rsp_py_add_terms(settings, arrays, own)
    return own, gradients


def _log_ratio_sums(terms: Terms, on_host: dict[str, Tensor], logprobs: Tensor) -> Tensor:
    """Collective: each sample's sum of log-ratios. The all-reduce runs on the device of the log-probs."""
    new, dtype = on_host["logprobs"], at_least_fp32(logprobs)
    log_ratios = (new - on_host.get("old_logprobs", new)).to(dtype).double()
    own = new.new_zeros(len(terms.counts)).index_add_(0, terms.samples, log_ratios)
    return terms._comm.all_reduce(own.to(logprobs.device, dtype)).cpu().double() if len(own) else own


def _add_samples(
    settings: CData, terms: Terms, log_ratio_sums: Tensor, advantages: Tensor, weights: Tensor, metrics: CData
) -> tuple[Tensor, Tensor]:
    """Adds GSPO's policy loss to the metrics. Returns, by sample, the loss and the gradient of each term."""
    targets, losses, d_logprobs = terms.counts.double(), torch.empty_like(weights), torch.empty_like(weights)
    arrays = _c_arrays(
        "rsp_sample_arrays",
        len(targets),
        targets=targets,
        weights=weights,
        log_ratio_sums=log_ratio_sums,
        advantages=advantages,
        losses=losses,
        d_logprobs=d_logprobs,
    )
    lib.rsp_py_add_samples(settings, arrays, metrics)
    return losses, d_logprobs
