"""`backend="cuda"`. `make test-emulator` runs this on the emulator's library, and `make test-gpu` on a
GPU."""

import contextlib
import os
import re
from unittest import mock

import gpu_kernels
import pytest
import stand_ins
import torch
import unsplit
from problems import HALVES, STRATEGIES, Problem, check, check_sinks, draw_problem
from program import FULL
from sweeps import sweep
from thread_ranks import on_threads

import ringspan
from ringspan import Mask, Plan, _gpu
from ringspan._attention import prepared
from ringspan._backends import cuda, registry, self_check
from ringspan._backends.interface import Job, Kind, Scores
from ringspan._native import HAS_GPU_KERNELS, lib
from ringspan._planning.steps import Place, Shape

DEVICE = os.environ.get("RINGSPAN_TEST_DEVICE", "cpu")
EMULATED = DEVICE == "cpu"
pytestmark = pytest.mark.skipif(EMULATED and not HAS_GPU_KERNELS, reason="it needs the emulator's library")
only_emulated = pytest.mark.skipif(not EMULATED, reason="it needs CPU tensors")


def play(architecture):
    os.environ["RINGSPAN_EMULATED_GPU"] = architecture
    _gpu.gpu_of.cache_clear()


ARCHITECTURES = ["sm_90", "sm_80"] if EMULATED else ["here"]


@pytest.fixture(params=ARCHITECTURES)
def architecture(request, monkeypatch):
    """The emulator would spend most of its time on self-checks, which have a test of their own."""
    if EMULATED:
        play(request.param)
        monkeypatch.setattr(prepared, "self_check", lambda *arguments: None)
    yield request.param
    play("sm_90")


def check_on_threads(problem, degree):
    sinks = on_threads(degree, lambda group: check(problem, group, device=DEVICE, backend="cuda"))
    if sinks[0]:
        check_sinks(problem, sum(share for share, _ in sinks), sinks[0][1])


def draw(tokens, heads, dim, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(tokens)
    return [
        torch.randn(tokens, count, dim, generator=generator).to(DEVICE, dtype) for count in (*heads, heads[1])
    ]


def check_equal_documents(count, length, heads, dim, dtype, softcap=None):
    """As a batch they need no dense mask, so the reference is quick at a size that fills a GPU."""
    leaves = [x.requires_grad_() for x in draw(count * length, heads, dim, dtype)]
    d_out = torch.randn_like(leaves[0])
    out = ringspan.attention(*leaves, Plan(Mask([length] * count)), softcap=softcap, backend="cuda")
    batch = [x.detach().double().unflatten(0, (count, length)).transpose(1, 2) for x in (*leaves, d_out)]
    visible = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()
    expected, _ = unsplit.attend(*(x.requires_grad_() for x in batch[:3]), visible, softcap=softcap)
    gots, wants = torch.autograd.grad(out, leaves, d_out), torch.autograd.grad(expected, batch[:3], batch[3])
    for name, got, want in zip(("out", "dq", "dk", "dv"), (out, *gots), (expected, *wants), strict=True):
        unsplit.assert_close(name, got, want.transpose(1, 2).flatten(0, 1).cpu(), unsplit.TOLERANCE[dtype])


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("dim", [128, 64, 256][: 3 if FULL or not EMULATED else 1])
def test_each_kernel_alone(architecture, dim, softcap):
    """On a GPU these come first, and have more tasks than it has multiprocessors."""
    for dtype in HALVES:
        check_equal_documents(*(2, 140, (2, 1)) if EMULATED else (4, 701, (8, 2)), dim, dtype, softcap)


@pytest.mark.skipif(EMULATED and not FULL, reason="test_kernels.c has the same")
def test_so_many_short_documents_that_backward_keeps_groups_of_heads_whole(architecture):
    check_equal_documents(26 if EMULATED else 320, 60, (16, 8), 64, torch.float16)


@pytest.mark.parametrize(
    ("architecture", "degree"),
    sweep(ARCHITECTURES, [1, 3], sample=[("sm_90", 3), ("sm_80", 1)]),
    indirect=["architecture"],
)
def test_random_problems_match_float64(architecture, degree):
    first = 10 * degree + 5 * (architecture == "sm_80")
    for seed in range(first, first + (30 if FULL else 2 if EMULATED else 15)):
        check_on_threads(draw_problem(seed, degree, dtypes=HALVES), degree)


@only_emulated
@pytest.mark.parametrize("group", [3])
def test_gloo_ranks(group):
    scores = {"softcap": 2.5, "alibi_slopes": torch.tensor([0.1, 0.01])}
    problem = Problem.of([70, 1, 33], heads=(2, 1), dtype=torch.bfloat16, lse_in_loss=True, scores=scores)
    check(problem, group, backend="cuda")


@only_emulated
@pytest.mark.parametrize("group", [2])
def test_a_plan_says_how_many_multiprocessors_transfers_get(group):
    x, compute, seen = torch.ones(4, 1, 8, dtype=torch.bfloat16), lib.rsp_py_gpu_compute, []

    def reserved(plan):
        ringspan.attention(x, x, x, plan, backend="cuda")
        return seen[-1]

    def watched(call, *others):
        seen.append(call.reserved_sms)
        return compute(call, *others)

    with mock.patch.dict(vars(lib), rsp_py_gpu_compute=watched):
        assert reserved(Plan(Mask(8), group, layout="zigzag")) == 0
        assert reserved(Plan([Mask(8), Mask([4, 4])], group, layout="zigzag", reserved_sms=3)[1]) == 3
        with mock.patch.object(torch.distributed, "get_backend_config", lambda group: "cpu:gloo,cuda:nccl"):
            assert reserved(Plan(Mask(8), group, layout="zigzag")) == 8
    with pytest.raises(ValueError, match="reserved_sms is -1"):
        Plan(Mask(8), group, reserved_sms=-1)


FORMS = {
    "slices of one projection": lambda x: torch.cat([x, x, x], 2).chunk(3, 2)[1],
    "one element into its storage": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "rows with a gap of three": lambda x: torch.nn.functional.pad(x, (0, 3))[..., :-3],
    "one head for all": lambda x: x[:, :1].expand_as(x),
    "one token for all": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_strides_give_the_bits_of_dense_tensors(architecture, form):
    def results(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs[:3]]
        out = ringspan.attention(*leaves, Plan(Mask(40)), backend="cuda")
        return out, *torch.autograd.grad(out, leaves, inputs[0])

    strided = [FORMS[form](x) for x in draw(40, (2, 2), 16)]
    assert all(
        map(
            torch.equal,
            results(*strided),
            results(*(x.clone(memory_format=torch.contiguous_format) for x in strided)),
        )
    )


@pytest.mark.parametrize(
    ("architecture", "strategy"),
    sweep(ARCHITECTURES, ["ring", "alltoall"], sample=[("sm_90", "ring"), ("sm_80", "alltoall")]),
    indirect=["architecture"],
)
def test_dropout_drops_the_very_scores_that_the_cpu_drops(architecture, strategy, monkeypatch):
    monkeypatch.setattr(
        torch, "randint", lambda *arguments, **options: torch.tensor([7])
    )  # threads share a generator

    def kept(group, device, backend):
        plan = Plan(Mask([100, 36], causal=False), group, strategy)
        v = plan.shard(
            torch.eye(136, dtype=torch.float16, device=device).expand(2, 2, 136, 136), 2
        ).requires_grad_()
        out = ringspan.attention(v * 0, v, v, plan, dropout_p=0.4, backend=backend)
        out.backward(v.detach())
        return torch.stack([plan.unshard(x.detach(), 2).cpu() > 0 for x in (out, v.grad)])

    expected = kept(None, "cpu", "cpu")
    assert 0.55 < expected[0, ..., :100, :100].float().mean() < 0.65
    assert torch.equal(on_threads(3, lambda group: kept(group, DEVICE, "cuda"))[0], expected)


def test_exact_mode_has_the_same_bits_at_every_degree(architecture):
    lengths = [230, 1, 61] if EMULATED else [3001, 1, 61, 700]
    inputs = draw(sum(lengths), (2, 1), 16 if EMULATED else 128)

    def results(group, strategy, exact):
        plan = Plan(Mask(lengths), group, strategy)
        both = ringspan.attention(
            *map(plan.shard, inputs), plan, return_lse=True, exact=exact, backend="cuda"
        )
        return [plan.unshard(x) for x in both]

    def is_as_alone(degree, strategy, exact):
        split = on_threads(degree, lambda group: results(group, strategy, exact))[0]
        return all(map(torch.equal, split, results(None, "auto", exact)))

    assert all(
        is_as_alone(degree, strategy, True)
        for degree, strategy in zip((3, 2, 3, 4), STRATEGIES, strict=False)
    )
    assert not is_as_alone(3, "ring", False)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("architecture", sweep(ARCHITECTURES, sample=["sm_90"]), indirect=True)
def test_deterministic_algorithms_give_a_backward_that_repeats(architecture):
    tokens = 9001 if not EMULATED else 400 if FULL else 280
    inputs = draw(tokens, (4, 1), 64, torch.float16)

    def gradients(group):
        plan = Plan(Mask(tokens), group, "ring")
        leaves = [plan.shard(x).requires_grad_() for x in inputs]
        return torch.autograd.grad(
            ringspan.attention(*leaves, plan, backend="cuda"), leaves, leaves[0].detach()
        )

    with deterministic():
        first, second = ([x for rank in on_threads(3, gradients) for x in rank] for _ in range(2))
    assert all(map(torch.equal, first, second))


@only_emulated
def test_the_self_check_tries_both_kernels_and_stops_a_wrong_one(monkeypatch):
    as_c_call, x = Job.as_c_call, torch.ones(9, 1, 8, dtype=torch.bfloat16)
    ringspan.attention(x, x, x, Plan(Mask(9)), backend="cuda")
    for field in ("scale", "dropout"):

        def wrong(job, field=field):
            call = as_c_call(job)
            if job.tensors[Place.Q].dtype != torch.float32:  # which is the reference's
                setattr(call.scores, field, getattr(call.scores, field) * 1.3)
            return call

        monkeypatch.setattr(Job, "as_c_call", wrong)
        self_check._compare.cache_clear()
        with pytest.raises(RuntimeError, match=r"'cuda' fails its self-check.*out is off"):
            ringspan.attention(x, x, x, Plan(Mask(9)), backend="cuda")


@only_emulated
@pytest.mark.parametrize(
    ("scores", "unproven", "proven"),
    [
        ({}, "cudnn", "cuda"),
        ({"softcap": 30.0}, "flex", "cuda"),
        ({"dropout": 0.1}, "cuda", "cuda"),
        ({"exact": True}, "cuda", "cuda"),
        ({"score_mod": lambda score, *indices: score}, "flex", "flex"),
    ],
)
def test_auto_takes_our_kernels_for_what_the_others_refuse_until_they_are_proven(
    monkeypatch, scores, unproven, proven
):
    def chosen():
        shape = Shape(32, 8, 128, 128, torch.bfloat16)
        kind = Kind.of(False, 1, shape, torch.device("cuda", 0), Scores(1.0, **scores))
        return registry.choose("auto", kind, Mask(99)._rows).name

    h100 = _gpu.gpu_of(torch.device("cpu"))  # the emulator plays one
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    for module in (cuda, _gpu):
        monkeypatch.setattr(module, "gpu_of", lambda device: h100)
    assert chosen() == unproven
    monkeypatch.setattr(cuda, "is_proven", lambda device: True)
    assert chosen() == proven


@only_emulated
def test_what_they_lack_is_named(architecture):
    x, plan = torch.ones(9, 1, 8), Plan(Mask(9))
    with pytest.raises(NotImplementedError, match=r"'cuda' lacks torch\.float32"):
        ringspan.attention(x, x, x, plan, backend="cuda")
    play("sm_75")
    with pytest.raises(NotImplementedError, match="RINGSPAN_EMULATED_GPU must be sm_90 or sm_80"):
        ringspan.attention(x.half(), x.half(), x.half(), plan, backend="cuda")


@only_emulated
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_benchmark_checks_and_times_every_row(capsys, monkeypatch):
    """Without Inductor, PyTorch's flex_attention has a backward anywhere, behind a check of the device."""
    monkeypatch.setattr(torch.nn.attention.flex_attention, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr(prepared, "self_check", lambda *arguments: None)
    if not FULL:  # the second has every baseline, and flex takes a second for each
        sample = gpu_kernels.workloads(32)[:2]
        monkeypatch.setattr(gpu_kernels, "workloads", lambda tokens: sample)
    monkeypatch.setattr(gpu_kernels, "compiled", lambda function: function)
    for name, value in {"ROUNDS": 1, "WARM_SECONDS": 0, "RANKS": 2}.items():
        monkeypatch.setattr(gpu_kernels, name, value)
    with stand_ins.registered():
        gpu_kernels.main(
            ["--tokens", "32", "--heads", "2", "--kv-heads", "1", "--dim", "16", "--device", "cpu"]
        )
    rows = capsys.readouterr().out.splitlines()[5:]
    baselines = [re.findall(r"(cuDNN|flash|flex|usual one) \d", row) for row in rows]
    uncompiled = [["flash"], ["cuDNN", "flash"], *[["flash"]] * FULL]
    assert baselines == uncompiled + [["usual one"]] * 2 + [["flex"]] * (4 if FULL else 1)
    assert "cuDNN failed" in rows[0]  # PyTorch picks it for no CPU tensor


def test_one_launch_serves_rows_with_their_own_biases(architecture):
    scores = {"bias": torch.randn(3, 1, 45, 45)}
    check_on_threads(Problem.of([40, 5], heads=(2, 1), dtype=torch.float16, batch=3, scores=scores), 3)
