"""Every way to make a mask, read back through attention itself."""

import itertools
import pickle
import random

import gloo_ranks
import pytest
import torch
import unsplit
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, or_masks

import ringspan
from ringspan import Mask, Plan
from ringspan._planning import block_masks

INDEX = torch.arange(301)
Q, K = INDEX[:, None], INDEX[None, :]
DOCUMENT = torch.stack([INDEX // 130, INDEX // 7])


def visible(mask, batch=1):
    """With the identity for values, the output is the matrix of probabilities."""
    halves = torch.eye(mask.tokens).expand(batch, 1, -1, -1).chunk(2, -1)
    return torch.cat([ringspan.attention(v * 0, v, v, Plan(mask)) for v in halves], -1)[:, 0] > 0


def causal(b, h, q, k):
    return k <= q


def documents_by_row(b, h, q, k):
    return (DOCUMENT[b][q] == DOCUMENT[b, k]) & (k <= q)


@pytest.mark.parametrize(
    "make",
    [
        lambda **settings: Mask(torch.tensor([130, 0, 1, 170]), **settings),
        lambda **settings: Mask(iter((130, 1, 170)), **settings),
        lambda **settings: Mask.from_cu_seqlens(
            torch.tensor([0, 130, 131, 301], dtype=torch.int32), **settings
        ),
        lambda **settings: Mask.from_position_ids([*range(130), 0, *range(170)], **settings),
        lambda **settings: Mask.from_position_ids(
            torch.tensor([[*range(9, 139), 0, *range(170)]]), **settings
        ),
    ],
)
def test_documents_in_every_spelling(make):
    assert torch.equal(visible(make(), 2)[1], unsplit.dense([130, 1, 170])[0])
    assert torch.equal(
        visible(make(sliding_window=5))[0], unsplit.dense([130, 1, 170], window_size=(4, 0))[0]
    )


@pytest.mark.parametrize(
    ("settings", "sees"),
    [
        ({"causal": False}, lambda q, k: (q - k).abs() < 3),
        ({"block": 4}, lambda q, k: (k // 4 <= q // 4) & (q - k < 3)),
        ({"prefixes": [7]}, lambda q, k: ((k <= q) | (k < 7)) & (q - k < 3)),
    ],
)
def test_a_sliding_window_makes_no_mask_causal(settings, sees):
    tokens = torch.arange(10)
    assert torch.equal(visible(Mask(10, sliding_window=3, **settings))[0], sees(tokens[:, None], tokens))


@pytest.mark.parametrize("seed", range(40))
def test_chunks_and_spans_combine_with_all_other_settings(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([0, 1, 9, 30]) for _ in range(4)] + [20]
    bounds = [0, *itertools.accumulate(lengths)]
    cuts = [sorted(draw.choices(range(start, end + 1), k=3)) for start, end in itertools.pairwise(bounds)]
    choices = {
        "chunk": draw.randint(1, 13),
        "spans": [span for each in cuts for span in itertools.pairwise(each) if span[0] < span[1]],
        "window_size": (draw.randint(0, 9), draw.choice([-1, 2])),
        "sink_tokens": 2,
        "block": draw.randint(2, 7),
        "prefixes": [draw.randint(0, length) for length in lengths],
        "parents": [draw.randrange(-1, i) for i in range(5)],
    }
    settings = {name: value for name, value in choices.items() if draw.random() < 0.5} | {"causal": True}
    if seed % 8 == 0:
        settings = {"causal": False, "chunk": choices["chunk"]}
    want = unsplit.dense(lengths, **settings)[0]
    assert torch.equal(visible(Mask(lengths, **settings))[0], want)


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"spans": [(3, 6)]}, "span 0 goes past its document's end at 5"),
        ({"spans": [(0, 3), (2, 4)]}, r"span 1 is \[2, 4\), but spans must"),
        ({"spans": [(9, 12)]}, "goes past the mask's 9 tokens"),
        ({"spans": [(1, 2, 3)]}, r"each of spans is \(start, end\)"),
        ({"spans": [(1, 2)], "causal": False}, "widen a causal mask"),
        ({"chunk": -1}, "cannot be negative"),
    ],
)
def test_bad_chunks_and_spans_are_named(settings, phrase):
    with pytest.raises(ValueError, match=phrase):
        Mask([5, 4], **settings)


PAST_LIMITS = """
import resource
import pytest
from ringspan import Mask

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 29),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
assert Mask(2**31).pairs == 2**30 * (2**31 + 1)
for make, phrase in [
    (lambda: Mask(2**31, block=2), "limit of 4194304 slices"),
    (lambda: Mask([1] * 5000, parents=[-1, *range(-1, 4998)]), "limit of 4194304 slices"),
    (lambda: Mask.from_slices(70000, [(0, 9, k, k + 1) for k in range(70000)]), "share a query, over"),
    (lambda: Mask.from_mask_mod(lambda b, h, q, k: k <= q, 2**31), "limit of 4398046511104"),
    (lambda: Mask.from_mask_mod(lambda b, h, q, k: k <= q + b, 9, batch=10**9), "limit of 65536"),
]:
    with pytest.raises(ValueError, match=phrase):
        make()
"""


def test_a_mask_past_a_limit_is_refused_under_a_cap_on_memory_and_time():
    process = gloo_ranks.CONTEXT.Process(target=exec, args=(PAST_LIMITS, {}))
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize(
    "mask_mod",
    [
        causal,
        lambda b, h, q, k: q >= 0,
        lambda b, h, q, k: q.new_ones((), dtype=torch.bool),
        and_masks(causal, lambda b, h, q, k: DOCUMENT[0][q] == DOCUMENT[0][k]),
        or_masks(lambda b, h, q, k: (q - k).abs() < 20, lambda b, h, q, k: k % 64 == 0),
    ],
)
def test_a_mask_mod_and_its_block_mask(mask_mod):
    expected = mask_mod(Q[0, 0], 0, Q, K).expand(301, 301)
    assert torch.equal(visible(Mask.from_mask_mod(mask_mod, 301), 2)[1], expected)
    for size in (128, (48, 100)):
        mask = Mask.from_block_mask(create_block_mask(mask_mod, None, None, 301, 301, "cpu", size))
        assert torch.equal(visible(mask, 2)[1], expected)
        assert mask.pairs == expected.sum()


@pytest.mark.parametrize("at_once", [1, 3, 7])
def test_partial_blocks_are_evaluated_in_batches_of_any_size(monkeypatch, at_once):
    def sparse(b, h, q, k):
        return (k <= q) & (((q - k) % 7 != 3) | (q - k > 40))

    monkeypatch.setattr(block_masks, "_MOST_PAIRS_AT_ONCE", at_once * 48 * 100)
    mask = Mask.from_block_mask(create_block_mask(sparse, None, None, 301, 301, "cpu", (48, 100)))
    assert torch.equal(visible(mask)[0], sparse(0, 0, Q, K))


def test_a_mask_mod_that_reads_its_row_is_made_row_by_row():
    expected = torch.stack([documents_by_row(b, 0, Q, K) for b in range(2)])
    assert torch.equal(visible(Mask.from_mask_mod(documents_by_row, 301, batch=2), 2), expected)
    block_mask = create_block_mask(documents_by_row, 2, 3, 301, 301, "cpu")
    assert torch.equal(visible(Mask.from_block_mask(block_mask), 2), expected)
    with pytest.raises(ValueError, match="batch has 2 rows, but the mask is made row by row and has 1"):
        visible(Mask.from_mask_mod(documents_by_row, 301), 2)


def test_a_block_mask_is_read_as_its_kernel_reads_it():
    def listing(*columns):
        return torch.ones(1, 1, 3, dtype=torch.int32), torch.tensor(columns).int().view(1, 1, 3, 1).expand(
            1, 1, 3, 3
        )

    block_mask = BlockMask.from_kv_blocks(*listing(0, 1, 2), *listing(2, 0, 0), 128, causal, (301, 301))
    expected = (Q // 128 == K // 128) & (K <= Q) | (torch.where(Q < 128, 2, 0) == K // 128)
    assert torch.equal(visible(Mask.from_block_mask(block_mask))[0], expected)


def test_a_mask_does_not_change_with_what_its_mask_mod_read():
    limit = torch.tensor(5)
    mask = Mask.from_mask_mod(lambda b, h, q, k: k < limit, 301)
    limit += 5
    assert torch.equal(visible(mask)[0], (K < 5).expand(301, 301))


def test_counts_do_not_wrap():
    assert Mask(65536).pairs == 2_147_516_416


def fails_late(b, h, q, k, calls=[]):  # noqa: B006
    calls.append(None)
    return k <= q if len(calls) < 6 else {}["late"]


@pytest.mark.parametrize(
    ("make", "kind", "phrase"),
    [
        (lambda: Mask([3, -1]), ValueError, "-1"),
        (lambda: Mask([3, 2.5]), TypeError, r"lengths\[1\] must be a whole number"),
        (lambda: Mask([True]), TypeError, "whole number"),
        (lambda: Mask([2**64 + 3]), ValueError, "too large"),
        (lambda: pickle.dumps(Mask(3)), TypeError, "send the lengths"),
        (lambda: Mask(None), TypeError, "lengths must be a sequence"),
        (lambda: Mask([3], "full"), TypeError, "causal"),
        (lambda: Mask([3], sliding_window=0), ValueError, "counts the token itself"),
        (lambda: Mask([3], sliding_window=2, window_size=(1, 0)), ValueError, "not both"),
        (lambda: Mask([3], window_size=(1, 0, 0)), ValueError, r"\(left, right\)"),
        (lambda: Mask([3], window_size=(1, 1)), ValueError, "pass causal=False to see them"),
        (lambda: Mask([3, 4], prefixes=[1]), ValueError, "1 entries for 2 documents"),
        (lambda: Mask.from_cu_seqlens([3, 5]), ValueError, "start with 0"),
        (lambda: Mask.from_cu_seqlens([0, 5, 3]), ValueError, "never fall"),
        (lambda: Mask.from_slices(9, [(0, 5, 0, 5), (4, 9, 4, 9)]), ValueError, "overlap"),
        (lambda: Mask.stack([Mask(3), Mask(4)]), ValueError, "differ in length"),
        (lambda: Mask.from_mask_mod(lambda b, h, q, k: q - k, 9), TypeError, "bools"),
        (lambda: Mask.from_mask_mod(lambda b, h, q, k: q - k < h, 9), NotImplementedError, "head's index"),
        (lambda: Mask.from_mask_mod(fails_late, 301), KeyError, "late"),
        (
            lambda: Mask.from_block_mask(create_block_mask(causal, 1, 1, 5, 9, "cpu")),
            ValueError,
            "whole sequence",
        ),
    ],
)
def test_bad_masks_are_refused(make, kind, phrase):
    with pytest.raises(kind, match=phrase):
        make()
