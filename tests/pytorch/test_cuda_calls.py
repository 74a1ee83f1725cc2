"""The CUDA path without a GPU: the choice of a backend, and its calls on fake tensors."""

import threading
import time
from contextlib import nullcontext

import pytest
import torch
import unsplit
from problems import Problem, check
from program import FULL
from sweeps import WHOLE, sweep
from thread_ranks import on_threads
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

from ringspan import Mask, Plan
from ringspan._attention import call as attention_call
from ringspan._attention import prepared
from ringspan._backends import flex, registry
from ringspan._backends.interface import Job, Kind, Scores
from ringspan._distributed.communicator import Communicator
from ringspan._planning.steps import Pass, Place, Shape, StepKind

CUDA = torch.device("cuda", 0)
LLAMA = Shape(32, 8, 128, 128, torch.bfloat16)
PREDICATE = Mask(700).filter(lambda b, h, q, k: (q - k < 300) | (k % 9 == 0))


class MuteCommunicator(Communicator):
    """One rank of three, whose peers pass every consistency check and send nothing."""

    rank, degree = 1, 3

    def start(self, transfers, tag):
        assert all(transfer.data.is_cuda and transfer.data.is_contiguous() for transfer in transfers)
        return []

    def all_gather_ints(self, values):
        return [list(values)] * 3


def choose(name, device, shape, rows, scores, backward=False):
    return registry.choose(name, Kind.of(backward, 1, shape, device, scores), rows)


@pytest.fixture(autouse=True)
def an_h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))


@pytest.mark.parametrize(
    ("mask", "shape", "scores", "expected"),
    [
        (Mask(99), LLAMA, {}, "cudnn"),
        (Mask(99, causal=False), LLAMA, {"sinks": torch.zeros(32)}, "cudnn"),
        (Mask([50, 49]), LLAMA, {}, "flash"),
        (Mask(99, sliding_window=9), LLAMA, {}, "flash"),
        (Mask(99), LLAMA._replace(dim=192), {}, "flash"),
        (PREDICATE, LLAMA, {}, "flex"),
        (Mask(99), LLAMA, {"softcap": 30.0}, "flex"),
        (Mask(99), LLAMA._replace(dtype=torch.float32), {}, "flex"),
    ],
)
def test_the_default_picks_by_what_the_call_needs(mask, shape, scores, expected):
    assert choose("auto", CUDA, shape, mask._rows, Scores(1.0, **scores)).name == expected


def test_a_build_without_our_kernels_says_so_where_only_they_would_do():
    with pytest.raises(
        NotImplementedError, match=r"'flex' lacks dropout_p; backend 'cuda' .*again with nvcc"
    ):
        choose("auto", CUDA, LLAMA, Mask(9)._rows, Scores(1.0, dropout=0.1))


@pytest.mark.parametrize("warn_only", [False, True])
def test_deterministic_algorithms_keep_backward_from_cudnn(warn_only):
    def chosen(name, backward=True):
        return choose(name, CUDA, LLAMA, Mask(99)._rows, Scores(1.0), backward).name

    assert chosen("auto") == "cudnn"
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        assert [chosen("auto"), chosen("flex"), chosen("cudnn", backward=False)] == ["flash", "flex", "cudnn"]
        with (
            nullcontext()
            if warn_only
            else pytest.raises(NotImplementedError, match="a deterministic backward")
        ):
            assert chosen("cudnn") == "cudnn"
    finally:
        torch.use_deterministic_algorithms(False)


CALLS = {
    "causal": ("cudnn", Mask(701), "_scaled_dot_product_cudnn_attention"),
    "full": ("cudnn", Mask(701, causal=False), "_scaled_dot_product_cudnn_attention"),
    "windows": ("flash", Mask([300, 1, 400], sliding_window=150), "_flash_attention"),
}


@pytest.mark.parametrize(
    ("call", "strategy"),
    sweep(CALLS, ["ring", "alltoall"], sample=[("causal", "ring"), ("windows", "alltoall")]),
)
def test_the_cuda_operators_take_our_calls(monkeypatch, call, strategy):
    (backend, mask, operator), seen = CALLS[call], set()

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "attention" in operator.name():
                seen.add(operator.name())
                assert all(x.is_cuda for x in args if torch.is_tensor(x))
            return operator(*args, **kwargs or {})

    monkeypatch.setattr(prepared, "self_check", lambda *arguments: None)  # it needs numbers
    plan = Plan(mask, MuteCommunicator(), strategy)
    settings = attention_call.Settings(Scores(0.1), backend)
    with FakeTensorMode(allow_non_fake_inputs=True), Listing():
        q, k = (
            torch.empty(2, heads, len(plan.indices), 128, dtype=torch.bfloat16, device=CUDA)
            for heads in (32, 8)
        )
        given = {Place.Q: q, Place.K: k, Place.V: k}
        out, lse = attention_call.run(plan._layer, settings, given)
        given |= {Place.OUT: out, Place.LSE: lse, Place.D_OUT: out, Place.D_LSE: lse}
        dq, dk, *_ = attention_call.run(plan._layer, settings, given)
    assert len(seen) == 2 and all(name.startswith(f"aten::{operator}") for name in seen)
    assert (dq.shape, dk.shape, dq.device) == (q.shape, k.shape, CUDA)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_takes_our_forward_call_on_cuda_tensors(monkeypatch):
    """Its backward is autograd's, which needs a device."""
    read_grid = Pass.grid

    def real_grid(steps, step):
        with unset_fake_temporarily():
            return read_grid(steps, step)

    monkeypatch.setattr(prepared, "self_check", lambda *arguments: None)
    monkeypatch.setattr(Pass, "grid", real_grid)
    monkeypatch.setattr(flex, "compiled", lambda: flex_attention)
    plan = Plan(PREDICATE, MuteCommunicator(), "alltoall", "contiguous")
    with FakeTensorMode(allow_non_fake_inputs=True):
        q = torch.empty(1, 6, len(plan.indices), 64, dtype=torch.bfloat16, device=CUDA)
        settings = attention_call.Settings(Scores(0.1, softcap=3.0), "flex")
        out, _ = attention_call.run(plan._layer, settings, dict.fromkeys((Place.Q, Place.K, Place.V), q))
    assert (out.shape, out.device) == (q.shape, CUDA)


@pytest.fixture
def flex_stage():
    """A call as a GPU would get it, of a rank that holds the second half before the first."""
    q, k, v = torch.randn(1, 4, 700, 16), torch.randn(1, 2, 700, 16), torch.randn(1, 2, 700, 16)
    scores = {"softcap": 2.0, "alibi_slopes": torch.rand(4) / 9, "bias": torch.randn(4, 700, 700)}
    index = torch.arange(700)
    visible = (index <= index[:, None]) & ((index[:, None] - index < 300) | (index % 9 == 0))
    expected = unsplit.attend(q.double(), k.double(), v.double(), visible, index, 0.3, **scores)

    layer = Plan(PREDICATE, layout=[[(350, 700), (0, 350)]])._layer
    steps = layer.pass_for(1, Shape(4, 2, 16, 16, torch.float32), backward=False)
    (step,) = (step for step in steps.steps if step.kind == StepKind.ATTEND)
    call = flex.FlexCall(flex.Stage(steps, step, q.device), q.device)
    job = Job(steps, None, {}, Scores(0.3, **scores).checked(1, 4, 700))
    return call, job, [x.roll(350, 2) for x in (q, k, v)], [x.roll(350, 2) for x in expected]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_uncompiled_flex_attention_gives_the_reference_on_our_call(monkeypatch, flex_stage):
    call, job, inputs, expected = flex_stage
    monkeypatch.setattr(flex, "compiled", lambda: flex_attention)
    results = call.forward(job, *(x[0].transpose(0, 1) for x in inputs))
    for name, got, want in zip(("out", "lse"), results, expected, strict=True):
        unsplit.assert_close(name, got.transpose(0, 1)[None], want, 1e-5)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_is_kept_from_its_kernel_for_decoding(monkeypatch, flex_stage):
    """Inductor would take that below 128 queries, and cannot compile it for 33 or more in groups of four
    heads."""
    call, job, inputs, _ = flex_stage
    asked = []

    def kernel(*arguments, **options):
        asked.append(options["kernel_options"])
        return flex_attention(*arguments, **options)

    monkeypatch.setattr(flex, "compiled", lambda: kernel)
    call.forward(job, *(x[0].transpose(0, 1) for x in inputs))
    assert asked == [{"BACKEND": "TRITON"}]


@pytest.mark.skipif(not FULL, reason="compiling takes half a minute")
def test_compiled_flex_attention_gives_the_reference_on_our_block_mask(flex_stage):
    """Only compiled does it read the lists of blocks. On a CPU it then gives no log-sum-exp."""
    call, job, inputs, expected = flex_stage
    out = flex.compiled()(*inputs, call.stage.score_mod(job), call.block_mask, 0.3, enable_gqa=True)
    assert call.block_mask.full_kv_num_blocks.any()
    unsplit.assert_close("out", out, expected[0], 1e-5)


def test_the_flex_adapter_of_a_gpu_gives_the_reference_gradients_on_pytorchs_own_backward(monkeypatch):
    """Without Inductor, PyTorch's flex_attention has a backward anywhere, behind a check of the device."""
    monkeypatch.setattr(torch.nn.attention.flex_attention, "_validate_device", lambda *tensors: None)
    kernel = torch.compile(flex_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    monkeypatch.setattr(flex, "compiled", lambda: kernel)
    monkeypatch.setattr(prepared, "self_check", lambda *arguments: None)
    monkeypatch.setattr(
        flex, "calls", lambda steps, step, device: [flex.FlexCall(flex.Stage(steps, step, device), device)]
    )
    problem = Problem.of([170, 31], lse_in_loss=True, scores={"softcap": 2.0}, plan={"layout": "zigzag"})
    on_threads(3 if WHOLE else 1, lambda group: check(problem, group, backend="flex"))


def test_a_thread_calls_flex_while_another_compiles_it(monkeypatch):
    """Inductor traces with FX for seconds, and a short trace stands in for that."""
    kernel, is_tracing = torch.compile(lambda x: x + 1, backend="eager"), threading.Event()
    kernel(torch.ones(1))

    def forward(call, rank):
        if rank == 0:
            torch.fx.symbolic_trace(lambda: (is_tracing.set(), time.sleep(0.1)))
        return kernel(torch.ones(1)).item()

    def work(group):
        assert group.rank == 0 or is_tracing.wait(60)
        return flex.FlexCall.forward(None, group.rank)

    monkeypatch.setattr(flex.FlexCall, "forward", forward)
    assert on_threads(3, work) == [2] * 3


def test_pytorchs_switches_turn_backends_off():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        assert choose("auto", CUDA, LLAMA, Mask(9)._rows, Scores(1.0)).name == "flash"
