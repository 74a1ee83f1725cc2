"""Log-probs and entropy against float64. `make test-gpu` runs this on a GPU."""

import os

import formulas
import pytest
import torch
import unsplit

import ringspan
from ringspan._loss import head_tiled
from ringspan._loss.logprobs import predict
from ringspan.verify import peak_bytes

DEVICE = os.environ.get("RINGSPAN_TEST_DEVICE", "cpu")
TOKENS, HIDDEN, VOCABULARY = 67, 23, 1031
GRADIENT_TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for name in ("CPU_TILE", "GPU_TILE"):
        monkeypatch.setattr(head_tiled, name, (16, 9000))


def draw(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (
        torch.randn(rows, HIDDEN, generator=generator).to(dtype) for rows in (TOKENS, VOCABULARY)
    )
    targets = torch.randint(VOCABULARY, (TOKENS,), generator=generator)
    targets[::4], targets[1], targets[2] = -100, 0, VOCABULARY - 1
    return hidden, weight / 2, targets, torch.randn(2, TOKENS, generator=generator)


def compare(function, sources, targets, upstream, temperature=0.7, **cap):
    kept = targets != -100
    exact = [x.double().detach().requires_grad_() for x in sources]
    logits = exact[0][kept] @ exact[1].T if len(exact) == 2 else exact[0][kept]
    logits = cap["softcap"] * (logits / cap["softcap"]).tanh() if cap else logits
    wants = formulas.logprobs_and_entropy(logits.clamp(min=-1e4), targets[kept], temperature)
    torch.autograd.backward(wants, list(upstream[:, kept].double()))

    leaves = [x.to(DEVICE, copy=True).requires_grad_() for x in sources]
    leaves[0].data[~kept] = torch.nan  # skipped, not multiplied by zero
    gots = function(*leaves, targets.to(DEVICE), temperature=temperature, **cap)
    torch.autograd.backward(gots, list(upstream.masked_fill(~kept, torch.nan).to(gots[0])))
    for name, got, want in zip(("logprobs", "entropy"), gots, wants, strict=True):
        unsplit.assert_close(name, got[kept], want, 1e-12 if got.dtype == torch.float64 else 2e-6)
        assert not got[~kept].any()
    for leaf, want in zip(leaves, exact, strict=True):
        unit = float(want.grad.abs().max())
        unsplit.assert_close("a gradient", leaf.grad, want.grad, GRADIENT_TOLERANCE[leaf.dtype], unit)


@pytest.mark.parametrize("with_entropy", [True, False])
@pytest.mark.parametrize("dtype", GRADIENT_TOLERANCE)
def test_from_states_and_from_logits(dtype, with_entropy):
    hidden, weight, targets, upstream = draw(dtype)
    upstream[1] *= with_entropy
    compare(ringspan.logprobs, [hidden, weight], targets, upstream)
    compare(ringspan.logprobs, [hidden, weight], targets, upstream, softcap=3.0)
    compare(
        ringspan.logprobs_from_logits, [(hidden.double() @ weight.double().T).to(dtype)], targets, upstream
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ids_that_are_ruled_out_and_logits_far_from_zero(dtype):
    hidden, weight, targets, upstream = draw(dtype)
    logits = hidden @ weight.T + 3e3
    logits[:, :700] = -torch.inf
    compare(
        ringspan.logprobs_from_logits,
        [logits],
        torch.where(targets < 0, targets, 700 + targets % 300),
        upstream,
    )


def test_small_gradients_do_not_vanish_in_fp16():
    hidden, weight, targets, upstream = draw(torch.float16)
    compare(ringspan.logprobs, [hidden * 1e3, weight / 1e3], targets, upstream * 1e-1, temperature=1.0)
    weight = (weight / 1e3).to(DEVICE).requires_grad_()
    values, _ = ringspan.logprobs((hidden * 1e3).to(DEVICE), weight, targets.to(DEVICE))
    (large,), (small,) = (
        torch.autograd.grad(values.sum() * f, weight, retain_graph=True) for f in (1e-2, 1e-8)
    )
    unsplit.assert_close("d_weight", small.double() * 1e6, large.double().cpu(), 3e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_temperature_divides_the_logits(dtype):
    logits = torch.tensor([[1, 3]], dtype=dtype, device=DEVICE).log()
    results = ringspan.logprobs_from_logits(logits, torch.tensor([1]), temperature=0.5)
    assert [x.item() for x in results] == pytest.approx([-0.105361, 0.325083], abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batches_strides_frozen_weights_and_no_target_at_all(dtype):
    hidden, weight, targets, _ = (x.to(DEVICE) for x in draw(dtype))
    want, _ = ringspan.logprobs(hidden[:66], weight, targets[:66])
    leaf = hidden[:66].view(2, 33, HIDDEN).transpose(0, 1).requires_grad_()
    got, _ = ringspan.logprobs(leaf, weight.T.contiguous().T, targets[:66].view(2, 33).T.int())
    torch.testing.assert_close(got.T.flatten(), want)
    got.sum().backward()
    assert leaf.grad.any()
    for tokens in (0, 5):
        leaves = [x.clone().requires_grad_() for x in (hidden[:tokens], weight)]
        sum(ringspan.logprobs(*leaves, torch.full((tokens,), -100))).sum().backward()
        assert not any(x.grad.any() for x in leaves)


def test_autocast_lowers_the_gemm_and_keeps_fp32_results():
    hidden, weight, targets, _ = (x.to(DEVICE) for x in draw())
    with torch.autocast(DEVICE, torch.bfloat16):
        got, _ = ringspan.logprobs(hidden, weight.requires_grad_(), targets)
        got.sum().backward()
    assert got.dtype == weight.grad.dtype == torch.float32
    assert torch.equal(got, ringspan.logprobs(hidden.bfloat16(), weight.bfloat16(), targets)[0])


def test_it_compiles_whole():
    hidden, weight, targets, upstream = draw()
    function = torch.compile(ringspan.logprobs, fullgraph=True, backend="aot_eager")
    compare(function, [hidden, weight], targets, upstream)


@pytest.mark.parametrize(("tokens", "width"), [(1100, 32), (3, 1024)])
def test_neither_logits_nor_an_fp32_weight_are_ever_whole(monkeypatch, tokens, width):
    """Either would take 128 MiB. The C library's chunk has a test of its own."""
    monkeypatch.undo()
    hidden, weight = (
        torch.ones(n, width, device=DEVICE).bfloat16().requires_grad_() for n in (tokens, 32768)
    )
    targets = torch.zeros(tokens, dtype=torch.long)
    peak = peak_bytes(lambda: sum(ringspan.logprobs(hidden, weight, targets)).sum().backward(), weight.device)
    assert 16 << 20 < peak - weight.nbytes < (64 if DEVICE == "cpu" else 512) << 20


@pytest.mark.parametrize(
    ("changes", "kind", "phrase"),
    [
        ({"targets": torch.full((TOKENS,), VOCABULARY)}, ValueError, "target 1031 is outside the vocabulary"),
        ({"targets": torch.full((TOKENS,), -1)}, ValueError, "only -100 is skipped"),
        ({"targets": torch.zeros(TOKENS)}, TypeError, "token ids"),
        ({"targets": torch.zeros(TOKENS - 1, dtype=torch.long)}, ValueError, r"shape \(67,\)"),
        ({"weight": torch.zeros(HIDDEN, VOCABULARY)}, ValueError, r"\[vocabulary, 23\]"),
        ({"weight": torch.zeros(VOCABULARY, HIDDEN).half()}, TypeError, "differ"),
        ({"temperature": 0}, ValueError, "temperature is 0"),
    ],
)
def test_bad_input_is_named(changes, kind, phrase):
    hidden, weight, targets, _ = draw()
    with pytest.raises(kind, match=phrase):
        ringspan.logprobs(**{"hidden": hidden, "weight": weight, "targets": targets} | changes)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_the_details_that_trainers_ask_for(softcap):
    hidden, weight, targets, upstream = draw()
    targets[5::6] = (hidden @ weight.T).argmax(1)[5::6]
    exact, kept = [x.double().requires_grad_() for x in (hidden, weight)], targets != -100
    logits = exact[0][kept] @ exact[1].T
    logits = (softcap * (logits / softcap).tanh() if softcap else logits) / 0.7
    all_logprobs = logits.log_softmax(1)
    wants = (
        *(all_logprobs.mean(1), logits.mean(1), (logits.argmax(1) == targets[kept]).double()),
        (2 * all_logprobs).logsumexp(1),
    )
    torch.autograd.backward(
        [all_logprobs.gather(1, targets[kept, None])[:, 0], wants[0]], list(upstream[:, kept].double())
    )
    leaves = [x.to(DEVICE).requires_grad_() for x in (hidden, weight)]
    values, _, *details = predict(*leaves, targets.to(DEVICE), None, 0.7, softcap, with_details=True)
    torch.autograd.backward([values, details[0]], list(upstream.to(DEVICE)))
    for got, want in zip(details, wants, strict=True):
        unsplit.assert_close("a detail", got[kept], want, 4e-6)
    for leaf, want in zip(leaves, exact, strict=True):
        unsplit.assert_close("a gradient", leaf.grad, want.grad, 2e-5, float(want.grad.abs().max()))
