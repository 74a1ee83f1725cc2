"""Log-probs and entropy of a rank's own tokens, without the logits ever being whole.

Two modules compute them: `head_cpu` for fp32 on a CPU without a soft cap, and `head_tiled` for all else. Both
have

    forward(predictions) -> log-probs, entropy, and any statistics that backward needs
    backward(predictions, [entropy, statistics], [d_logprobs, d_entropy, d_mean_logprob], d_inputs, d_weight)

where the gradients start as zeros, or are None if they are not needed. Of those that are given, all but the
first may be None too. Only `head_tiled` knows of `Details`.
"""

from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ringspan import _device
from ringspan._loss import head_cpu, head_tiled
from ringspan._loss.predictions import NO_TARGET, Details, Predictions, check_targets
from ringspan._loss.terms import ByResponse, Terms, at_least_fp32


def logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: ByResponse,
    terms: Terms | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The targets' log-probs and the entropy under `softmax(hidden @ weight.T / temperature)`.

    Both are differentiable, and in fp32 at least. Nothing is sent. Logits exist for one chunk at a time, and
    backward computes them again.

    Args:
        hidden: this rank's states, [..., hidden size].
        weight: the output head, [vocabulary, hidden size]. Its gradient is this rank's share.
        targets: with `terms`, the ids of every response; the results are then by term. Without `terms`, one
            id for each state, already shifted; the results then have that shape. -100 is skipped, and gives
            0.
        softcap: the logits are `softcap * tanh(logits / softcap)` before the temperature, as in Gemma 2.
    """
    if softcap is not None and not 0 < softcap < 1e30:
        raise ValueError(f"softcap is {softcap}, but must be None or positive and finite")
    return _checked(targets, terms, temperature, softcap, hidden, weight)


def logprobs_from_logits(
    logits: Tensor, targets: ByResponse, terms: Terms | None = None, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The same from this rank's logits, [..., vocabulary]. A logit of -inf rules its id out."""
    return _checked(targets, terms, temperature, None, logits)


def _checked(
    targets: Any, terms: Terms | None, temperature: float, softcap: float | None, *source: Tensor
) -> tuple[Tensor, Tensor]:
    if terms is None:
        _check(temperature, *source)
        if not isinstance(targets, Tensor) or targets.shape != source[0].shape[:-1]:
            raise ValueError(
                f"without terms, targets must be a tensor of shape {tuple(source[0].shape[:-1])}"
            )
        rows, shape = None, targets.shape
    else:
        targets = _targets_of(terms, targets, temperature, *source)
        rows, shape = terms.rows, targets.shape
    inputs, weight = source[0].reshape(-1, source[0].size(-1)), source[1] if len(source) > 1 else None
    targets = targets if targets.is_cpu else targets.to(inputs.device)  # the host can skip those that it has
    values, entropy = predict(inputs, weight, targets.flatten(), rows, temperature, softcap)
    return values.view(shape), entropy.view(shape)


def predict(
    inputs: Tensor,
    weight: Tensor | None,
    targets: Tensor,
    rows: Tensor | None,
    temperature: float,
    softcap: float | None,
    with_details: bool = False,
) -> tuple[Tensor, ...]:
    """Every way to log-probs ends here. `inputs` is [tokens, width], and holds states, or logits if there is
    no weight. Returns the log-probs and the entropy, and then the `Details` if they are asked for."""
    if weight is not None and torch.is_autocast_enabled(inputs.device.type) and inputs.dtype != torch.float64:
        inputs, weight = (x.to(torch.get_autocast_dtype(inputs.device.type)) for x in (inputs, weight))
    settings = float(temperature), softcap or 0.0, with_details
    values, entropy, _, details = _forward(inputs, weight, targets, rows, *settings)
    return (values, entropy, details[0], *details[1:].detach()) if with_details else (values, entropy)


def check_temperature(temperature: float) -> None:
    if not isinstance(temperature, (float, Real)) or not 1e-30 <= float(temperature) <= 1e30:
        raise ValueError(f"temperature is {temperature!r}, but must be a positive number")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _targets_of(terms: Terms, targets: ByResponse, temperature: float, *source: Tensor) -> Tensor:
    """Every rank checks every target, so that all raise the same error without sending anything."""
    if not isinstance(terms, Terms):
        raise TypeError(f"terms must be a ringspan.Terms, not {type(terms).__name__}")
    _check(temperature, *source)
    if source[0].shape[:-1].numel() != terms._tokens:
        raise ValueError(
            f"this rank holds {terms._tokens} tokens, which is not {tuple(source[0].shape[:-1])}"
        )
    whole = terms._joined("targets", targets)
    unmasked = whole if terms._kept is None else whole.where(_device.to_device(terms._kept, whole.device), 0)
    check_targets(unmasked, source[-1].size(0 if len(source) > 1 else -1))
    are_there, problem = (
        (unmasked != NO_TARGET).all(),
        "a term has the target -100, and would count all the same; mask it with loss_mask",
    )
    if not _device.may_read(whole):
        torch._assert_async(are_there, problem)
    elif not are_there.tolist():
        raise ValueError(problem)
    return terms.shard(whole)


def _check(temperature: float, *source: Tensor) -> None:
    if not all(
        isinstance(x, Tensor) and not isinstance(x, DTensor) and x.is_floating_point() for x in source
    ):
        raise TypeError("the states, the weight and the logits must be plain tensors of floats")
    check_temperature(temperature)
    inputs, *weights = source
    if inputs.dim() == 0 or inputs.size(-1) == 0:
        raise ValueError(f"the states or logits are {tuple(inputs.shape)}, and have no last dimension to use")
    for weight in weights:
        if weight.dim() != 2 or weight.size(0) == 0 or weight.size(1) != inputs.size(-1):
            raise ValueError(f"weight is {tuple(weight.shape)}, but must be [vocabulary, {inputs.size(-1)}]")
        is_cast = torch.is_autocast_enabled(inputs.device.type)
        if weight.device != inputs.device or (weight.dtype != inputs.dtype and not is_cast):
            raise TypeError(
                "the states and the weight differ: " + ", ".join(f"{x.dtype} on {x.device}" for x in source)
            )


def _kernels(p: Predictions) -> Any:
    is_plain = _device.may_read(p.inputs) and p.inputs.dtype == torch.float32 and not p.softcap
    return head_cpu if is_plain else head_tiled


@torch.library.custom_op("ringspan::logprobs", mutates_args=())
def _forward(
    inputs: Tensor,
    weight: Tensor | None,
    targets: Tensor,
    rows: Tensor | None,
    temperature: float,
    softcap: float,
    with_details: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the log-probs, the entropy, two numbers for each target that backward may use, and the
    details."""
    p = Predictions.of(inputs, weight, targets, rows, temperature, softcap)
    with torch.autocast(inputs.device.type, enabled=False):
        found = head_tiled.forward(p, True) if with_details else _kernels(p).forward(p)
    results: tuple[Tensor, Tensor, Tensor, Tensor] = _results(inputs, weight, targets, with_details)
    for result, values in zip((*results[:2], *results[2], *results[3]), found, strict=False):
        p.put(result, values)
    return results


@_forward.register_fake
def _results(
    inputs: Tensor, weight: Tensor | None, targets: Tensor, *others: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    values, details = inputs.new_zeros(targets.size(0), dtype=at_least_fp32(inputs)), len(Details._fields)
    by_target = (values.new_zeros(count, targets.size(0)) for count in (2, details if others[-1] else 0))
    return values, torch.zeros_like(values), next(by_target), next(by_target)


@torch.library.custom_op("ringspan::logprobs_backward", mutates_args=())
def _backward(
    inputs: Tensor,
    weight: Tensor | None,
    targets: Tensor,
    rows: Tensor | None,
    temperature: float,
    softcap: float,
    saved: list[Tensor],
    d_logprobs: Tensor,
    d_entropy: Tensor | None,
    d_mean_logprob: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor, Tensor]:
    """A gradient that is not wanted is empty."""
    p = Predictions.of(inputs, weight, targets, rows, temperature, softcap)
    gradients: tuple[Tensor, Tensor] = _gradients(inputs, weight, wanted)
    others = [
        None if x is None or (_device.may_read(x) and not x.any()) else p.take(x)
        for x in (d_entropy, d_mean_logprob)
    ]
    with torch.autocast(inputs.device.type, enabled=False):
        (_kernels(p) if others[1] is None else head_tiled).backward(
            p,
            [p.take(x) for x in (saved[0], *saved[1])],
            (p.take(d_logprobs), *others),
            *(x if want else None for x, want in zip(gradients, wanted, strict=True)),
        )
    return gradients


@_backward.register_fake
def _gradients(inputs: Tensor, weight: Any, *others: Any) -> tuple[Tensor, Tensor]:
    wanted = others[-1]
    return inputs.new_zeros(inputs.shape if wanted[0] else 0), inputs.new_zeros(
        weight.shape if wanted[1] else 0
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], *output[1:3])
    ctx.numbers, ctx.has_details = inputs[4:6], inputs[6]


def _differentiate(
    ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None, _: Tensor | None, d_details: Tensor | None
) -> tuple[Tensor | None, ...]:
    *inputs, entropy, statistics = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:2])
    upstream = (
        torch.zeros_like(entropy) if d_logprobs is None else d_logprobs,
        d_entropy,
        d_details[0] if ctx.has_details and d_details is not None else None,
    )
    gradients = _backward(*inputs, *ctx.numbers, [entropy, statistics], *upstream, wanted)
    return *(x if want else None for x, want in zip(gradients, wanted, strict=True)), *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save)
