"""Policy losses on shards. This module weighs the terms' losses, sums them over the ranks, and hands their
gradients to autograd. On a GPU it only queues work."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringspan import _device
from ringspan._distributed.consistency import check_and_sum, raise_on_all_ranks
from ringspan._distributed.reports import Hashed
from ringspan._loss.formulas import Objective, losses_of
from ringspan._loss.terms import Terms, at_least_fp32
from ringspan._native import check, ffi, lib, never_compiled

_CONSTANTS = ("old_logprobs", "term_advantages", "ref_logprobs", "advantages")  # which must be finite
_POLICY, _KL, _ENTROPY, _CLIPPED = range(4)  # places among the sums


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


class _UnreadLoss(Loss):
    """A loss whose numbers stay on the GPU until one of them is asked for."""

    numbers: Tensor  # the six of a Loss, and how many values of each of _CONSTANTS are not finite

    @functools.cached_property
    def read(self) -> Loss:
        values = self.numbers.tolist()
        for name, count in zip(_CONSTANTS, values[-len(_CONSTANTS) :], strict=True):
            if count:
                raise ValueError(f"{name} is not finite on {count:.0f} unmasked token(s), so the loss is NaN")
        return Loss(self.share, *values[: -len(_CONSTANTS)])

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read)

    def __getitem__(self, index: Any) -> Any:
        return self.share if index == 0 else self.read[index]

    def __repr__(self) -> str:
        return repr(self.read)

    def __reduce__(self) -> tuple[Any, ...]:
        return Loss, tuple(self.read)


for _name in Loss._fields[1:]:
    setattr(_UnreadLoss, _name, property(operator.attrgetter(f"read.{_name}")))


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
    of one float for each sample. It waits for no GPU until you read one of the result's numbers. Tensors are
    by term. Only `logprobs` and `entropy` get gradients.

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
        if torch._C._are_functorch_transforms_active():
            raise NotImplementedError(
                "policy_loss cannot run under torch.func; write that loss with terms.reduce"
            )
        if dual_clip == 0:  # C would take it for None
            raise ValueError("dual_clip is 0, but must be None or above 1")
        settings = Objective(
            objective, kl_estimator, clip_low, clip_high, dual_clip or 0, kl_coef, entropy_coef
        )
        _check_given(settings, terms, given, advantages is not None)
        device = logprobs.device
        if objective == "gspo" or not logprobs.is_cpu:
            terms._comm.check_device(device)
        by_sample = None if advantages is None else _sample_advantages(terms, advantages)
        own = _OwnTerms(settings, terms, given, by_sample, terms._weights(reduction, step_count))
    except Exception as error:
        raise_on_all_ranks(terms._comm, error)
    compared = (
        by_sample.tolist() if by_sample is not None and _device.may_read(by_sample) else by_sample is None
    )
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
        "the advantages": Hashed.of(compared),
        "the device": device.type,
        "the type": logprobs.dtype,
    }
    sums = check_and_sum(terms._comm, check_items, own.sums)
    if objective == "gspo":
        own.add_samples(sums, at_least_fp32(logprobs))

    inputs = (
        [logprobs, _device.to_device(entropy, device)] if entropy is not None and entropy_coef else [logprobs]
    )
    has_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    gradients = [own.d_logprobs, own.weights * -entropy_coef][: len(inputs)]
    results = torch.cat([_total(settings, own.sums), *gradients])
    results *= terms._part_of_step(reduction, step_count, has_gradient)
    numbers = torch.cat([_total(settings, sums), sums])
    if _device.may_read(logprobs):
        return Loss(_Share.apply(results, *inputs), *numbers.tolist())  # type: ignore[no-untyped-call]
    results.masked_fill_(sums[-len(_CONSTANTS) :].any(), torch.nan)
    loss = _UnreadLoss(_Share.apply(results, *inputs), *numbers[:6])  # type: ignore[no-untyped-call]
    loss.numbers = numbers
    return loss


class _OwnTerms:
    """This rank's part of a loss, in float64 on the device of the log-probs."""

    def __init__(
        self,
        settings: Objective,
        terms: Terms,
        given: dict[str, Tensor],
        advantages: Tensor | None,
        sample_weights: Tensor,
    ) -> None:
        device = given["logprobs"].device

        def placed(x: Tensor) -> Tensor:
            return _device.to_device(x.detach(), device).double()

        self.settings, self.terms, self.samples = settings, terms, _device.to_device(terms.samples, device)
        self.sample_weights = placed(sample_weights)
        self.weights = self.sample_weights[self.samples]
        values = {name: placed(x) for name, x in given.items()}
        if advantages is not None:
            self.sample_advantages = placed(advantages)
            values["advantages"] = self.sample_advantages[self.samples]
        new, zeros = values["logprobs"], torch.zeros_like(self.weights)
        self.log_ratios = new - values.get("old_logprobs", new)
        losses = losses_of(
            settings,
            new,
            self.log_ratios,
            values.get("advantages", values.get("term_advantages", zeros)),
            new - values["ref_logprobs"] if "ref_logprobs" in values else zeros,
        )
        self.d_logprobs = self.weights * losses.slope
        metrics = (
            losses.policy,
            losses.kl,
            values.get("entropy", zeros),
            losses.clipped,
            self.log_ratios.abs(),
        )
        self.sums = (torch.stack(metrics) * self.weights).sum(1)  # in the order of a Loss's fields
        if not _device.may_read(new):
            constants = torch.stack([values.get(name, zeros) for name in _CONSTANTS])
            self.sums = torch.cat([self.sums, (~constants.isfinite()).sum(1)])

    def add_samples(self, all_sums: Tensor, sent_type: torch.dtype) -> None:
        """Collective: adds GSPO's policy loss, which is GRPO's with a sample's mean log-ratio. Every rank has
        all samples, so each adds the same to the sums over all ranks."""
        zeros = torch.zeros_like(self.sample_weights)
        sums = zeros.index_add(0, self.samples, self.log_ratios.to(sent_type).double()).to(sent_type)
        sums = self.terms._comm.all_reduce(sums) if len(sums) else sums
        counts = _device.to_device(self.terms.counts, zeros.device)
        grpo = self.settings._replace(kind="grpo", kl_coef=0)
        losses = losses_of(grpo, zeros, sums.double() / counts.clamp(min=1), self.sample_advantages, zeros)
        all_sums[_POLICY] += (counts * self.sample_weights * losses.policy).sum()
        all_sums[_CLIPPED] += (counts * self.sample_weights * losses.clipped).sum()
        self.sums[_POLICY] += (self.weights * losses.policy[self.samples]).sum()
        self.d_logprobs += self.weights * losses.slope[self.samples]


def _total(settings: Objective, sums: Tensor) -> Tensor:
    """A metric without a coefficient is only reported, so a NaN in it must not reach the loss."""
    total = sums[_POLICY, None]
    for place, factor in ((_KL, settings.kl_coef), (_ENTROPY, -settings.entropy_coef)):
        total = total + factor * sums[place] if factor else total
    return total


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


def _check_given(settings: Objective, terms: Terms, given: dict[str, Tensor], has_advantages: bool) -> None:
    present = {
        # Unlike a caller in C, a rank without terms or samples must pass the same inputs as the others.
        **dict.fromkeys(("has_terms", "has_samples"), True),
        **{name: name in given for name in ("logprobs", "entropy", "ref_logprobs", "term_advantages")},
        "advantages": has_advantages,
    }
    check(lib.rsp_py_check_given_inputs(settings.checked_for_c(), ffi.new("rsp_given_inputs *", present)))
    for name, values in given.items():
        terms._check(name, values)
        if name in _CONSTANTS:
            terms._check_finite(name, values.cpu() if given["logprobs"].is_cpu else values)


def _sample_advantages(terms: Terms, advantages: Tensor | Sequence[float]) -> Tensor:
    device = advantages.device if isinstance(advantages, Tensor) else "cpu"
    values = torch.as_tensor(advantages, dtype=torch.float64, device=device).detach()
    if values.shape != terms.counts.shape:
        raise ValueError(f"advantages is {tuple(values.shape)}, but there are {len(terms.counts)} responses")
    if _device.may_read(values):
        terms._check_finite("advantages", values[terms.samples])
    return values.masked_fill(_device.to_device(terms.counts == 0, values.device), 0)
