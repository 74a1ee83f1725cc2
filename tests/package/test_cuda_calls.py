"""What can be seen of the CUDA path without a card: the choice of a backend, and its calls on fake tensors."""

import pytest
import torch
import unsplit
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

from ringspan import Mask, Plan, _backends, _call
from ringspan._backends import flex
from ringspan._interpreter import Job
from ringspan._peers import Peers
from ringspan._scores import Scores
from ringspan._steps import Kind, Place, Shape

CUDA = torch.device("cuda", 0)
LLAMA = Shape(32, 8, 128, 128, torch.bfloat16)
PREDICATE = Mask(700).filter(lambda b, h, q, k: (q - k < 300) | (k % 9 == 0))


class MutePeers(Peers):
    """One rank of three, whose peers agree with it and send nothing."""

    rank, degree = 1, 3

    def start(self, transfers):
        assert all(transfer.data.is_cuda and transfer.data.is_contiguous() for transfer in transfers)
        return [[] for _ in transfers]

    def gather_words(self, words):
        return [list(words)] * 3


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
    assert _backends.choose("auto", CUDA, shape, mask._rows, Scores(1.0, **scores)).name == expected


def test_dropout_on_a_card_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="'cudnn' lacks dropout_p; .*'flex' lacks dropout_p"):
        _backends.choose("auto", CUDA, LLAMA, Mask(9)._rows, Scores(1.0, dropout=0.1))


@pytest.mark.parametrize("strategy", ["ring", "alltoall"])
@pytest.mark.parametrize(
    ("backend", "mask", "operator"),
    [
        ("cudnn", Mask(701), "_scaled_dot_product_cudnn_attention"),
        ("cudnn", Mask(701, causal=False), "_scaled_dot_product_cudnn_attention"),
        ("flash", Mask([300, 1, 400], sliding_window=150), "_flash_attention"),
    ],
)
def test_the_cuda_operators_take_our_calls(monkeypatch, backend, mask, operator, strategy):
    seen = set()

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "attention" in operator.name():
                seen.add(operator.name())
                assert all(x.is_cuda for x in args if torch.is_tensor(x))
            return operator(*args, **kwargs or {})

    monkeypatch.setattr(_call, "self_check", lambda *arguments: None)  # it needs numbers
    plan = Plan(mask, MutePeers(), strategy)
    settings = _call.Settings(Scores(0.1), backend)
    with FakeTensorMode(allow_non_fake_inputs=True), Listing():
        q, k = (
            torch.empty(2, heads, len(plan.indices), 128, dtype=torch.bfloat16, device=CUDA)
            for heads in (32, 8)
        )
        given = {Place.Q: q, Place.K: k, Place.V: k}
        out, lse = _call.run(plan._layer, settings, given)
        given |= {Place.OUT: out, Place.LSE: lse, Place.D_OUT: out, Place.D_LSE: lse}
        dq, dk, *_ = _call.run(plan._layer, settings, given)
    assert len(seen) == 2 and all(name.startswith(f"aten::{operator}") for name in seen)
    assert (dq.shape, dk.shape, dq.device) == (q.shape, k.shape, CUDA)


def one_stage(mask, scores):
    steps = Plan(mask, layout=[[(350, 700), (0, 350)]])._layer.passes_for(
        1, Shape(4, 2, 16, 16, torch.float32), False
    )[0]
    (step,) = (step for step in steps.steps if step.kind == Kind.ATTEND)
    stage = flex.Stage(steps, step, torch.device("cpu"))
    return flex.Flex(stage, torch.device("cpu")), Job(steps, 0, {}, None, scores, None, False)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_pytorchs_flex_attention_gives_the_reference_on_our_block_mask_and_score_mod(monkeypatch):
    q, k, v = torch.randn(1, 4, 700, 16), torch.randn(1, 2, 700, 16), torch.randn(1, 2, 700, 16)
    scores = {"softcap": 2.0, "alibi_slopes": torch.rand(4) / 9, "bias": torch.randn(4, 700, 700)}
    call, job = one_stage(PREDICATE, Scores(0.3, **scores))
    index = torch.arange(700)
    visible = (index <= index[:, None]) & ((index[:, None] - index < 300) | (index % 9 == 0))
    expected = [
        x.roll(350, 2)
        for x in unsplit.attend(q.double(), k.double(), v.double(), visible, index, 0.3, **scores)
    ]
    q, k, v = (x.roll(350, 2) for x in (q, k, v))

    # Uncompiled it gives a log-sum-exp on a CPU, but reads only the mask_mod.
    monkeypatch.setattr(flex, "compiled", lambda: flex_attention)
    for name, got, want in zip(
        ("out", "lse"), call.forward(job, *(x[0].transpose(0, 1) for x in (q, k, v))), expected, strict=True
    ):
        unsplit.assert_close(name, got.transpose(0, 1)[None], want, 1e-5)

    # The lists are read here as its kernel reads them.
    cells = (
        torch.nn.functional.pad(visible.roll((350, 350), (0, 1)), (0, 68, 0, 68))
        .view(6, 128, 6, 128)
        .sum((1, 3))
    )
    for counts, columns, wanted in (
        (call.block_mask.kv_num_blocks, call.block_mask.kv_indices, (cells > 0) & (cells < 128**2)),
        (call.block_mask.full_kv_num_blocks, call.block_mask.full_kv_indices, cells == 128**2),
    ):
        assert wanted.any()
        listed = [row[:count].tolist() for count, row in zip(counts[0, 0], columns[0, 0], strict=True)]
        assert listed == [row.nonzero().flatten().tolist() for row in wanted]
