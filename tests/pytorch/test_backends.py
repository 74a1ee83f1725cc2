"""The adapters of PyTorch's kernels, with ranks as threads. `make test-gpu-vendor` runs this on a GPU;
without one, stand-ins take the place of the CUDA kernels."""

import contextlib
import os

import gpu
import pytest
import stand_ins
import torch
from problems import (
    HALVES,
    MASKS,
    PLAIN_MASKS,
    SCORES,
    STRATEGIES,
    WINDOW_MASKS,
    Problem,
    check,
    check_sinks,
    draw_problem,
)
from program import FULL
from sweeps import WHOLE, sweep
from thread_ranks import on_threads

import ringspan
from ringspan import Mask, Plan
from ringspan._attention import prepared
from ringspan._backends import aten, self_check
from ringspan._planning.steps import Shape, StepKind

DEVICE = os.environ.get("RINGSPAN_TEST_DEVICE", "cpu")
without_a_gpu = pytest.mark.skipif(DEVICE != "cpu", reason="it looks into the stand-ins")

SERVED = {
    "cudnn": {"masks": PLAIN_MASKS, "scores": ["scale", "sinks"], "dtypes": HALVES},
    "flash": {"masks": PLAIN_MASKS + WINDOW_MASKS, "scores": ["scale", "sinks"], "dtypes": HALVES},
    "flex": {"masks": MASKS[::-1], "scores": SCORES},
}
# On a GPU, each new shape costs cuDNN a second and flex many.
PROBLEMS = (
    {"cudnn": 2, "flash": 27, "flex": 2}
    if DEVICE != "cpu"
    else {name: 100 if FULL else len(served["masks"]) for name, served in SERVED.items()}
)


@pytest.fixture(autouse=True)
def kernels():
    with stand_ins.registered() if DEVICE == "cpu" else contextlib.nullcontext():
        yield


def check_on_threads(problem, degree, **options):
    sinks = on_threads(degree, lambda group: check(problem, group, device=DEVICE, **options))
    if sinks[0]:
        check_sinks(problem, sum(share for share, _ in sinks), sinks[0][1])


@pytest.mark.parametrize(
    ("backend", "degree"), sweep(SERVED, [2, 3, 5], sample=[("cudnn", 3), ("flash", 3), ("flex", 2)])
)
def test_random_problems_match_float64(backend, degree, monkeypatch):
    if not WHOLE:  # nearly every problem would need a self-check of its own, and other tests have those
        monkeypatch.setattr(prepared, "self_check", lambda *arguments: None)
    for seed in range(degree * PROBLEMS[backend], (degree + 1) * PROBLEMS[backend]):
        check_on_threads(draw_problem(seed, degree, **SERVED[backend]), degree, backend=backend)


@pytest.mark.parametrize(
    ("backend", "causal", "strategy"),
    sweep(
        ["cudnn", "flash"],
        [True, False],
        STRATEGIES[:4],
        sample=[
            ("cudnn", True, "ring"),
            ("cudnn", False, "hybrid"),
            ("flash", True, "alltoall"),
            ("flash", False, "allgather"),
        ],
    ),
)
def test_one_long_document(backend, causal, strategy):
    plan = {"strategy": strategy, "layout": "zigzag"}
    problem = Problem.of([512], settings={"causal": causal}, dims=(64, 64), dtype=torch.bfloat16, plan=plan)
    check_on_threads(problem, 4, backend=backend)


@pytest.mark.parametrize("tokens", sweep([33, 127], sample=[33]))
def test_flex_takes_short_shards_with_grouped_heads(tokens):
    plan = {"strategy": "ring", "layout": "contiguous"}
    check_on_threads(Problem.of([2 * tokens], heads=(8, 2), dims=(64, 64), plan=plan), 2, backend="flex")


@without_a_gpu
def test_a_flash_call_has_a_bounded_number_of_tiles(monkeypatch):
    """Its grid takes 65,535, and its backward pads each to 128 rows."""
    sizes = []
    monkeypatch.setattr(aten, "FlashCall", lambda tiles, device: sizes.append(len(tiles)))
    for length, count, most in (2, 70_000, 4375), (40, 70_000, 65_535):
        layer = Plan(Mask([length] * count))._layer
        steps = layer.pass_for(1, Shape(1, 1, 8, 8, torch.bfloat16), backward=True)
        sizes.clear()
        aten.flash_calls(
            steps, next(step for step in steps.steps if step.kind == StepKind.ATTEND), torch.device("cpu")
        )
        assert sum(sizes) == count and max(sizes) == most


def test_many_short_documents_in_several_flash_calls():
    check_on_threads(Problem.of([2] * 600, heads=(1, 1), dtype=torch.float16), 2, backend="flash")


def test_a_score_mod_sees_global_indices():
    problem = Problem.of([300], batch=2, plan={"strategy": "alltoall", "layout": "zigzag"})
    b, h, q, k = torch.meshgrid(*map(torch.arange, (2, 4, 300, 300)), indexing="ij")

    def score_mod(score, b, h, q, k):
        return score * (1 + h) / 4 + (q * (k + b) % 7) / 3

    def attend(q, k, v, plan):
        return ringspan.flex_attention(q, k, v, score_mod, plan, enable_gqa=True)

    check_on_threads(
        problem, 3 if WHOLE else 2, attend=attend, change=lambda scores: score_mod(scores, b, h, q, k)
    )


@without_a_gpu
def test_bf16_error_grows_little_with_the_degree():
    q, k, v, d_out = torch.randn(4, 512, 2, 64, generator=torch.Generator().manual_seed(0)).bfloat16()

    def results(group, dtype, backend):
        plan = Plan(Mask(512), group, "ring")
        leaves = [plan.shard(x).to(dtype).requires_grad_() for x in (q, k, v)]
        out = ringspan.attention(*leaves, plan, backend=backend)
        return torch.stack(
            [plan.unshard(x) for x in (out, *torch.autograd.grad(out, leaves, plan.shard(d_out)))]
        )

    exact = results(None, torch.float32, "cpu")
    alone, split = (
        on_threads(degree, lambda group: results(group, torch.bfloat16, "flash"))[0] for degree in (1, 16)
    )
    assert ((split - exact).flatten(1).norm(dim=1) <= 1.6 * (alone - exact).flatten(1).norm(dim=1)).all()


@without_a_gpu
@pytest.mark.parametrize(("backend", "lengths"), [("flash", [90, 7, 200, 1, 33, 64]), ("cudnn", [395])])
def test_a_stage_is_one_call(backend, lengths):
    def attend(group):
        plan = Plan(Mask(lengths), group, "ring", "zigzag-documents")
        x = torch.ones(len(plan.indices), 1, 8, dtype=torch.bfloat16)
        ringspan.attention(x, x, x, plan, backend=backend)

    attend(None)  # the self-check
    stand_ins.calls.clear()
    on_threads(4, attend)
    assert stand_ins.calls == {backend: 4 * 4}


@without_a_gpu
@pytest.mark.parametrize(
    ("backend", "operator", "wrong", "phrase"),
    [
        (
            "flash",
            "_flash_attention_forward",
            lambda out, lse, *rest: (out, lse / 0.693, *rest),
            "out is off",
        ),
        ("flash", "_flash_attention_backward", lambda dq, dk, dv: (dq, dk * 1.1, dv), "dk is off"),
        (
            "cudnn",
            "_scaled_dot_product_cudnn_attention",
            lambda out, *rest: (out * torch.nan, *rest),
            "out is off",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:(?s).*Overriding")
def test_the_self_check_stops_a_wrong_kernel(backend, operator, wrong, phrase):
    right = getattr(stand_ins, f"{backend}_{'backward' if 'backward' in operator else 'forward'}")
    x = torch.ones(9, 1, 8, dtype=torch.bfloat16)
    self_check._compare.cache_clear()
    with (
        stand_ins.registered(**{operator: lambda *args, **kwargs: wrong(*right(*args, **kwargs))}),
        pytest.raises(RuntimeError, match=f"'{backend}' fails its self-check.*{phrase}"),
    ):
        ringspan.attention(x, x, x, Plan(Mask(9)), backend=backend)


@pytest.mark.parametrize(
    ("backend", "mask", "options", "phrase"),
    [
        ("cudnn", Mask(9, sliding_window=3), {}, "windows"),
        ("flash", Mask.from_mask_mod(lambda b, h, q, k: q != k, 9), {}, "masks from a mask_mod"),
        ("flash", Mask(9), {"softcap": 1, "bias": torch.zeros(9)}, "bias, softcap"),
        ("flash", Mask(9), {"dropout_p": 0.1}, "dropout_p"),
        (
            "flex",
            Mask.from_slices(9, [(0, 9, 0, 9, None, 0, 4)]),
            {"alibi_slopes": [1.0]},
            "alibi_slopes on slices",
        ),
    ],
)
def test_what_a_backend_lacks_is_refused_by_name(backend, mask, options, phrase):
    x = torch.ones(9, 1, 8, dtype=torch.bfloat16, device=DEVICE)
    with pytest.raises(NotImplementedError, match=f"'{backend}' lacks {phrase}"):
        ringspan.attention(x, x, x, Plan(mask), backend=backend, **options)


@without_a_gpu
def test_the_gpu_benchmark_checks_and_times_every_case(capsys, monkeypatch):
    monkeypatch.setattr(
        gpu, "alternate", lambda contenders, rounds: {name: run()[0] for name, run in contenders.items()}
    )
    gpu.main(["--tokens", "16", "--degree", "2", "--device", "cpu"])
    assert capsys.readouterr().out.count(" ms | ") == 2 * len(gpu.CASES)
