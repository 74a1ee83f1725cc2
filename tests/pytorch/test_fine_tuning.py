"""The main job on our kernels: `parallelize` fine-tunes in bf16 on three ranks, beside transformers' unsplit
run. `make test-emulator` runs this on the emulator's library, and `make test-gpu` on a GPU."""

import copy
import itertools

import models
import pytest
import torch
from models import DEVICE
from program import FULL, REPOSITORY
from sweeps import sweep
from thread_ranks import on_threads
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringspan
from ringspan._native import HAS_GPU_KERNELS

pytestmark = pytest.mark.skipif(
    DEVICE == "cpu" and not HAS_GPU_KERNELS, reason="it needs the emulator's library"
)


class GemmsInFp32(TorchDispatchMode):
    """Most CPUs multiply bf16 matrices a hundred times slower than fp32 ones. This sums and rounds as they
    do."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.mm.default and args[0].is_cpu and args[0].dtype == torch.bfloat16:
            return operator(*(x.float() for x in args)).bfloat16()
        return operator(*args, **kwargs or {})


def unsplit_loss(model, docs):
    logits = torch.cat([model(ids[None].to(DEVICE)).logits[0, :-1] for ids, _ in docs])
    return torch.nn.functional.cross_entropy(
        logits.float(), torch.cat([labels[1:] for _, labels in docs]).to(DEVICE)
    )


def train(model, batches, loss_of, rate, reduce=lambda x: x):
    """Under autocast, with fp32 weights. Returns the losses, and the first step's gradients."""
    optimizer, losses, first = torch.optim.AdamW(model.parameters(), lr=rate), [], None
    for docs in batches:
        with GemmsInFp32():
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = loss_of(docs)
            loss.backward()
        for parameter in model.parameters():
            parameter.grad = reduce(parameter.grad)
        first = torch.cat([x.grad.flatten() for x in model.parameters()]) if first is None else first
        optimizer.step()
        optimizer.zero_grad()
        losses.append(reduce(loss.detach()).item())
    return losses, first


def train_split(source, batches, rate):
    def work(group):
        model = copy.deepcopy(source)
        cp = ringspan.parallelize(model, group, "sum", backend="cuda")
        return train(
            model, batches, lambda docs: model(**cp.shard(**models.packed(docs))).loss, rate, group.all_reduce
        )

    return on_threads(3, work)[0]


def distance(got, want):
    return float((got.cpu() - want.cpu()).norm() / want.norm())


@pytest.mark.parametrize("family", sweep(["gemma2", "gpt_oss"], sample=["gpt_oss"]))
def test_a_tiny_model_follows_the_unsplit_run(family):
    """Gemma 2 has a soft cap, gpt-oss has sinks, and both have windows. Every expert is on, so rounding moves
    no token."""
    settings = {"head_dim": 8} | ({"num_experts_per_tok": 4} if family == "gpt_oss" else {})
    source, batches = models.make(family, **settings), [models.documents(41, 1, 2, 23)] * 3
    losses, gradients = train_split(source, batches, 3e-3)
    expected, _ = train(source, batches, lambda docs: unsplit_loss(source, docs), 3e-3)
    reference = models.exact(family, **settings)
    models.solve(reference, batches[0])
    assert losses == pytest.approx(expected, abs=0.01) and losses[-1] < losses[0] - 0.1
    assert distance(gradients, torch.cat([x.grad.flatten() for x in reference.parameters()])) < 0.03


@pytest.mark.skipif(DEVICE == "cpu" and not FULL, reason="a pretrained model on the emulator, for minutes")
def test_smollm2_follows_the_unsplit_run_on_this_manual():
    name, (tokens, steps) = "HuggingFaceTB/SmolLM2-135M-Instruct", (256, 6) if DEVICE == "cpu" else (2048, 10)
    offline = {
        "local_files_only": DEVICE != "cpu"
    }  # a GPU's machine may have no network, and has no time to wait
    try:
        source = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **offline).to(DEVICE).train()
    except OSError as error:
        pytest.skip(f"{name} is not at hand: {error}")
    tokenizer = AutoTokenizer.from_pretrained(name, **offline)
    paragraphs = (p for page in sorted(REPOSITORY.glob("docs/*.md")) for p in page.read_text().split("\n\n"))
    documents = (torch.tensor(tokenizer(p).input_ids[: tokens // 2]) for p in paragraphs if p[:1].isalpha())
    rows = [[], []]
    for row in rows:
        while left := tokens - sum(len(ids) for ids, _ in row):
            row.append((next(documents)[:left],) * 2)
    batches = list(itertools.islice(itertools.cycle(rows), steps))

    losses, gradients = train_split(source, batches, 5e-5)
    expected, unsplit_gradients = train(source, batches, lambda docs: unsplit_loss(source, docs), 5e-5)
    print(
        "split",
        losses,
        "unsplit",
        expected,
        "first gradients",
        distance(gradients, unsplit_gradients),
        sep="\n",
    )
    assert losses == pytest.approx(expected, abs=0.03) and losses[-2] < losses[0] - 0.3
    assert distance(gradients, unsplit_gradients) < 0.1
