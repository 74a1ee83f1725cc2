"""Policy losses on shards. docs/objectives.md has the formulas."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ringspan._agreement import Hashed, agree_and_sum, refuse
from ringspan.terms import Terms, at_least_fp32, sum_at

OBJECTIVES = ("lm", "grpo", "gspo")
KL_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda k: k,
    "k2": lambda k: k * k / 2,
    "k3": lambda k: torch.expm1(-k) + k,
}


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


class _Clips(NamedTuple):
    low: float
    high: float
    dual: float | None

    def check(self, objective: str) -> None:
        if not (self.low >= 0 and self.high >= 0):
            raise ValueError(f"the clips are {self.low} and {self.high}, but must be at least 0")
        if not (self.dual is None or self.dual > 1):
            raise ValueError(f"dual_clip is {self.dual}, but must be None or above 1")
        if objective == "lm" and self != (0.2, 0.2, None):
            raise ValueError("the lm objective has no ratio to clip; choose grpo or gspo")

    def apply(self, log_ratio: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and where a clip holds. There the ratio is not used, so it may overflow."""
        ratio = log_ratio.detach().exp()
        bounded = torch.where(
            advantage > 0, ratio.clamp(max=1 + self.high), ratio.clamp(1 - self.low, self.dual)
        )
        idle = advantage == 0
        clipped = (bounded != ratio) & ~ratio.isnan() & ~idle
        used = torch.where(clipped, bounded, log_ratio.masked_fill(clipped | idle, 0).exp())
        return -advantage * used, clipped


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
    """The policy term + kl_coef KL - entropy_coef entropy. Gradients are to be summed over the ranks.

    Collective, also for a rank without terms: it costs one small exchange, and for "gspo" an all-reduce of a
    float a sample. Tensors are by term. Only `logprobs` and `entropy` get gradients.

    Args:
        objective: "lm", "grpo" with a ratio for each token, or "gspo" with one for each sample.
        advantages: one for each response, the same on every rank.
        term_advantages: in their place, for "grpo".
        old_logprobs: by default `logprobs`, as constants.
        reduction, step_count: as for `Terms.reduce`. With replicas, only `share` counts them.
        dual_clip: the most that the ratio counts under a negative advantage.
        kl_estimator: with k = logprobs - ref_logprobs, "k1" is k, "k2" is k^2 / 2, and "k3" exp(-k) - 1 + k.
    """
    if not isinstance(terms, Terms):
        raise TypeError(f"terms must be a ringspan.Terms, not {type(terms).__name__}")
    clips = _Clips(clip_low, clip_high, dual_clip)
    try:
        _check_settings(objective, kl_estimator, kl_coef, entropy_coef, ref_logprobs, entropy)
        clips.check(objective)
        terms._check("logprobs", logprobs)
        device, new = logprobs.device, logprobs.double()
        if objective == "gspo":
            terms._peers.check_device(device)
        old = new.detach() if old_logprobs is None else _constant(terms, "old_logprobs", old_logprobs, device)
        by_sample, advantage = _advantages(terms, objective, advantages, term_advantages, device)
        samples, sample_weights = terms.samples.to(device), terms._weights(reduction, step_count).to(device)
        policy = clipped = kl = spread = torch.zeros_like(old)
        if objective == "lm":
            policy = -new
        if objective == "grpo":
            policy, clipped = clips.apply(new - old, advantage)
        if ref_logprobs is not None:
            kl = KL_ESTIMATORS[kl_estimator](new - _constant(terms, "ref_logprobs", ref_logprobs, device))
        if entropy is not None:
            terms._check("entropy", entropy)
            spread = entropy.double()
        weights = sample_weights[samples]
        own = [(weights * x.detach()).sum() for x in (policy, kl, spread, clipped, (new - old).abs())]
    except Exception as error:
        refuse(terms._peers, error)
    facts = {
        "the call": "policy_loss",
        **terms._facts,
        "the objective": objective,
        "having old_logprobs": old_logprobs is not None,
        "the reduction": reduction,
        "step_count": step_count and float(step_count),
        "the clips": tuple(clip and float(clip) for clip in clips),
        "the KL estimator": None if ref_logprobs is None else kl_estimator,
        "the KL coefficient": float(kl_coef),
        "the entropy coefficient": None if entropy is None else float(entropy_coef),
        "the advantages": Hashed.of(by_sample.tolist()),
        "the device": device.type,
        "the type": logprobs.dtype,
    }
    sums = agree_and_sum(terms._peers, facts, own)

    if objective == "gspo":  # every rank gets all samples' ratios, so the metrics need no further exchange
        counts, log_ratios = terms.counts.to(device), (new.detach() - old).to(at_least_fp32(logprobs))
        means = sum_at(terms._peers, log_ratios, samples, len(counts)).double() / counts.clamp(min=1)
        sums[0], sums[3] = (float((counts * sample_weights * x).sum()) for x in clips.apply(means, by_sample))
        policy, _ = clips.apply(means[samples] + (new - new.detach()), advantage)
    loss, total = policy, sums[0]
    for coefficient, values, mean in ((kl_coef, kl, sums[1]), (-entropy_coef, spread, sums[2])):
        if coefficient:
            loss, total = loss + coefficient * values, total + coefficient * mean
    weights = weights * terms._part_of_step(reduction, step_count, loss.requires_grad)
    return Loss((weights * loss).sum().to(at_least_fp32(logprobs)), total, *sums)


def _check_settings(
    objective: str,
    kl_estimator: str,
    kl_coef: float,
    entropy_coef: float,
    ref: Tensor | None,
    entropy: Tensor | None,
) -> None:
    for name, value, known in (
        ("objective", objective, OBJECTIVES),
        ("kl_estimator", kl_estimator, KL_ESTIMATORS),
    ):
        if value not in known:
            raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(known)}")
    if not (0 <= kl_coef < math.inf and math.isfinite(entropy_coef)):
        raise ValueError(
            f"kl_coef ({kl_coef}) must be at least 0, and it and entropy_coef ({entropy_coef}) finite"
        )
    if kl_coef and ref is None:
        raise ValueError("kl_coef needs ref_logprobs")
    if entropy_coef and entropy is None:
        raise ValueError("entropy_coef needs the entropy")


def _constant(terms: Terms, name: str, values: Tensor, device: torch.device) -> Tensor:
    terms._check(name, values)
    terms._check_finite(name, values)
    return values.detach().to(device, torch.float64)


def _advantages(
    terms: Terms,
    objective: str,
    by_sample: Tensor | Sequence[float] | None,
    by_term: Tensor | None,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Both ways, each empty if it is not known."""
    given = (by_sample is not None) + (by_term is not None)
    unknown = torch.zeros(0, dtype=torch.float64, device=device)
    if objective == "lm" and given:
        raise ValueError("the lm objective takes no advantages; choose grpo or gspo")
    if objective != "lm" and (given != 1 or (objective == "gspo" and by_sample is None)):
        raise ValueError("grpo needs either advantages or term_advantages, and gspo needs advantages")
    if by_sample is None:
        return unknown, unknown if by_term is None else _constant(terms, "term_advantages", by_term, device)
    values = torch.as_tensor(by_sample, dtype=torch.float64, device=device).detach()
    if values.shape != terms.counts.shape:
        raise ValueError(f"advantages is {tuple(values.shape)}, but there are {len(terms.counts)} responses")
    values = values.masked_fill(terms.counts.to(device) == 0, 0)
    return values, _constant(terms, "advantages", values[terms.samples.to(device)], device)
