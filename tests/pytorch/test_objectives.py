"""Losses on shards, from token ids through attention to every gradient, against float64."""

import math
import os
import random

import formulas
import pytest
import torch
import unsplit
from sweeps import sweep
from thread_ranks import ThreadCommunicator, on_threads

import ringspan
from ringspan import Mask, Plan, Terms

DEVICE = os.environ.get("RINGSPAN_TEST_DEVICE", "cpu")
VOCABULARY, HIDDEN = 37, 16
CLIPS = {"clip_low": 0.1, "clip_high": 0.3, "dual_clip": 1.4}
EXTRAS = {"kl_coef": 0.3, "entropy_coef": 0.05}


def attend(x, plan=None, **options):
    """A model of one layer, which reads positions through ALiBi. Its attention is always the CPU's."""
    slopes, heads = torch.tensor([0.3, 0.05]), x.view(len(x), 2, HIDDEN // 2)
    if plan is not None:
        heads = heads.cpu()
        return x + ringspan.attention(heads, heads, heads, plan, alibi_slopes=slopes, **options).flatten(
            1
        ).to(x)
    whole = heads.transpose(0, 1)[None]
    out, _ = unsplit.attend(whole, whole, whole, *unsplit.dense([len(x)]), alibi_slopes=slopes)
    return x + out[0].transpose(0, 1).flatten(1)


def parameters(dtype, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.randn(VOCABULARY, HIDDEN, generator=generator) / 2).to(device, dtype).requires_grad_()
        for _ in "eh"
    ]


def score_whole(rollouts, embedding, head):
    for r in rollouts:
        states = attend(embedding[r["prompt_ids"] + r["response_ids"]])[len(r["prompt_ids"]) - 1 : -1]
        values = formulas.logprobs_and_entropy(states @ head.T, r["response_ids"], 0.8)
        yield r | dict(zip(("logprobs", "entropy"), values, strict=True))


def draw_rollouts():
    """A long prompt that leaves ranks without terms, responses of one token and of none, one fully masked."""
    draw = random.Random(0)
    prompts = [[draw.randrange(VOCABULARY) for _ in range(n)] for n in (61, 1, 5)]
    shapes = [(0, 29), (1, 1), (0, 1), (2, 7), (0, 13), (2, 0), (1, 17), (2, 4)]
    rollouts = [
        {"prompt_ids": prompts[p], "response_ids": [draw.randrange(VOCABULARY) for _ in range(n)]}
        for p, n in shapes
    ]
    for i, (r, scored) in enumerate(
        zip(rollouts, list(score_whole(rollouts, *parameters(torch.float64))), strict=True)
    ):
        r["loss_mask"] = [i != 3 and (j == 0 or draw.random() < 0.8) for j in range(len(r["response_ids"]))]
        r["advantage"] = (-1) ** (i // 2) * draw.uniform(0.5, 2)
        for name in ("old_logprobs", "ref_logprobs"):
            shift = [-0.5, 0.02, -0.6, 0, 0.4, 0, 0.05, 0.3][i]
            near = [x + shift + draw.gauss(0, 0.2) for x in scored["logprobs"].tolist()]
            r[name] = [x if kept else math.nan for x, kept in zip(near, r["loss_mask"], strict=True)]
    return rollouts


ROLLOUTS = draw_rollouts()


def column(name, rollouts=ROLLOUTS):
    return [r[name] for r in rollouts]


def score_shards(group, leaves, rollouts=ROLLOUTS, share=True, layout="contiguous", **options):
    packed = ringspan.pack_rollouts(column("prompt_ids", rollouts), column("response_ids", rollouts), share)
    plan = Plan(packed.mask, group, layout=layout)
    terms = Terms(plan, packed.responses, column("loss_mask", rollouts))
    states = attend(leaves[0][plan.shard(packed.input_ids)], plan, **options)
    return terms, *ringspan.logprobs(states, leaves[1], column("response_ids", rollouts), terms, 0.8)


def loss_on_shards(group, leaves, rollouts=ROLLOUTS, share=True, layout="contiguous", **settings):
    terms, logprobs, entropy = score_shards(group, leaves, rollouts, share, layout)
    given = {name: terms.shard(column(name, rollouts)) for name in ("old_logprobs", "ref_logprobs")}
    if settings["objective"] != "lm":
        given["advantages"] = column("advantage", rollouts)
    loss = ringspan.policy_loss(terms, logprobs, entropy=entropy, **given, **settings)
    loss.share.backward()
    return loss, len(terms)


def assert_gradients(shares, loss_of):
    """`shares` has each rank's leaves."""
    exact = parameters(torch.float64)
    loss_of(list(score_whole(ROLLOUTS, *exact))).backward()
    for i, want in enumerate(exact):
        total = sum(leaves[i].grad for leaves in shares)
        unsplit.assert_close("a gradient", total, want.grad, 2e-5, float(want.grad.abs().max()))


def expected(settings):
    metrics = formulas.metrics_of(score_whole(ROLLOUTS, *parameters(torch.float64)), **settings)
    return {name: pytest.approx(value.item(), rel=2e-5, abs=1e-6) for name, value in metrics.items()}


def settings_of(objective, reduction="token", kl_estimator="k3"):
    chosen = {"objective": objective, "reduction": reduction, "kl_estimator": kl_estimator}
    return chosen | EXTRAS | (CLIPS if objective != "lm" else {})


@pytest.mark.parametrize(
    ("objective", "reduction", "degree"),
    sweep(
        ["lm", "grpo", "gspo"],
        ["token", "sample"],
        [1, 2, 3, 8],
        sample=[
            ("lm", "token", 3),
            ("lm", "sample", 2),
            ("grpo", "token", 1),
            ("grpo", "sample", 8),
            ("gspo", "token", 8),
            ("gspo", "sample", 3),
        ],
    ),
)
def test_loss_metrics_and_gradients_match_float64(objective, reduction, degree):
    settings = settings_of(objective, reduction, ["k3", "k1", "k2"][degree % 3])
    shares = [parameters(torch.float32, DEVICE) for _ in range(degree)]
    how = {"share": degree != 2, "layout": "zigzag" if degree == 3 else "contiguous"}
    results = on_threads(degree, lambda group: loss_on_shards(group, shares[group.rank], **how, **settings))
    want = expected(settings)
    for loss, _ in results:
        assert {name: getattr(loss, name) for name in want} == want
    assert sum(loss.share.item() for loss, _ in results) == want["total"]
    assert objective == "lm" or 0.1 < results[0][0].clipped < 0.9
    assert degree < 8 or any(count == 0 for _, count in results)
    assert_gradients(shares, lambda samples: formulas.metrics_of(samples, **settings)["total"])


@pytest.mark.parametrize("group", [3])
@pytest.mark.skipif(DEVICE != "cpu", reason="gloo")
def test_over_gloo(group):
    leaves, settings = parameters(torch.float32), settings_of("gspo")
    assert loss_on_shards(group, leaves, **settings)[0].total == expected(settings)["total"]
    for leaf in leaves:
        torch.distributed.all_reduce(leaf.grad, group=group)
    assert_gradients([leaves], lambda samples: formulas.metrics_of(samples, **settings)["total"])


@pytest.mark.parametrize("reduction", ["token", "sample"])
def test_the_sequences_of_a_step_add_up(reduction):
    settings, shares = settings_of("gspo", reduction), [parameters(torch.float32, DEVICE) for _ in range(3)]
    count = len(ROLLOUTS) if reduction == "sample" else sum(map(sum, column("loss_mask")))

    def step(group):
        parts = ROLLOUTS[:3], ROLLOUTS[3:4], ROLLOUTS[4:]
        return sum(
            loss_on_shards(group, shares[group.rank], p, step_count=count, **settings)[0].total for p in parts
        )

    assert on_threads(3, step) == [expected(settings)["total"]] * 3
    assert_gradients(shares, lambda samples: formulas.metrics_of(samples, **settings)["total"])


def test_dpo_from_sample_sums_and_a_loss_on_whitened_and_unsharded_values():
    shares = [parameters(torch.float32, DEVICE) for _ in range(3)]

    def of_sums(sums):
        return -torch.nn.functional.logsigmoid(0.1 * (sums[::2] - sums[1::2])).mean()

    def step(group):
        terms, logprobs, entropy = score_shards(group, shares[group.rank])
        alike = of_sums(terms.sample_sums(logprobs)) + terms.unshard(entropy)[0].square().mean()
        (alike + terms.reduce(terms.whiten(entropy) * logprobs)).backward()

    def whole(samples):
        logprobs, entropy = ([s[name][s["loss_mask"]] for s in samples] for name in ("logprobs", "entropy"))
        spread, first = torch.cat(entropy), entropy[0].square().sum() / len(samples[0]["entropy"])
        whitened = (spread - spread.mean()) / (spread.var() + 1e-8).sqrt()
        return (
            of_sums(torch.stack([x.sum() for x in logprobs]))
            + first
            + (whitened * torch.cat(logprobs)).mean()
        )

    on_threads(3, step)
    assert_gradients(shares, whole)


@pytest.mark.skipif(DEVICE != "cpu", reason="exact mode is the CPU's")
def test_in_exact_mode_log_probs_have_the_same_bits_at_every_degree_and_packing():
    long = [r | {"prompt_ids": r["prompt_ids"] * 7} for r in ROLLOUTS]

    def scored(degree, layout, step, exact=True):
        def score(group):
            terms, values, _ = score_shards(
                group, parameters(torch.float32), long[::step], False, layout, exact=exact
            )
            return torch.cat(terms.unshard(values)[::step])

        return on_threads(degree, score)[0]

    assert torch.equal(scored(1, "contiguous", 1), scored(3, "zigzag-documents", -1))
    assert torch.equal(scored(8, "balanced", 1), scored(2, "zigzag", -1))
    assert not torch.equal(scored(1, "contiguous", 1, False), scored(3, "zigzag-documents", -1, False))


def on_two_ranks(lengths, work, loss_mask=None):
    """Responses back to back behind one token, split in the middle."""

    def run(group):
        plan = Plan(Mask(sum(lengths)), group, layout="contiguous")
        starts = [1 + sum(lengths[:i]) for i in range(len(lengths))]
        terms = Terms(plan, zip(starts, lengths, strict=True), loss_mask)
        return work(
            terms, lambda values: terms.shard(torch.tensor(values, dtype=torch.float64, device=DEVICE))
        )

    return on_threads(2, run)


def total_and_gradient(terms, logprobs, *arguments, **settings):
    loss = ringspan.policy_loss(terms, logprobs.requires_grad_(), *arguments, **settings)
    return loss, torch.cat(terms.unshard(*torch.autograd.grad(loss.share, logprobs))).tolist()


def test_the_mean_is_no_mean_of_the_ranks_means():
    losses, mask = [1, 9, 9, 9, 3, 3, 3, 9], [[1, 0, 0, 0, 1, 1, 1, 0]]
    assert sum(on_two_ranks([8], lambda terms, own: terms.reduce(own(losses)).item(), mask)) == pytest.approx(
        2.5
    )


def test_a_masked_term_is_skipped():
    def work(terms, own):
        given = {"advantages": [0], "ref_logprobs": own([-1.5, 0, math.nan]), "kl_coef": 1}
        return total_and_gradient(terms, own([-1, -1e10, -1]), **given)

    for loss, gradient in on_two_ranks([3], work, [[1, 0, 0]]):
        assert [loss.kl, *gradient] == pytest.approx([0.106531, 0.393469, 0, 0], abs=1e-6)


def test_both_reductions_of_the_clipped_loss():
    def work(terms, own):
        given = {"advantages": [1, -1], "old_logprobs": own([0] * 5)}
        ratios = own([1.5, 0.5, 1, 1.5, 0.5])
        return [
            total_and_gradient(terms, ratios.log(), reduction=name, **given) for name in ("token", "sample")
        ]

    for (by_token, gradient), (by_sample, _) in on_two_ranks([3, 2], work):
        assert [by_token.total, by_sample.total, *gradient] == pytest.approx(
            [-0.08, 0.125, 0, -0.1, -0.2, 0.3, 0]
        )


def test_the_sequence_ratio_and_whitening_span_the_ranks():
    def work(terms, own):
        loss = ringspan.policy_loss(
            terms, own([0.4, 0, 0, 0]), "gspo", advantages=[-1], old_logprobs=own([0] * 4)
        )
        return [loss.total, *terms.unshard(terms.whiten(own([1, 2, 3, 4])))[0].tolist()]

    assert (
        on_two_ranks([4], work) == [pytest.approx([1.105171, -1.1619, -0.3873, 0.3873, 1.1619], abs=1e-5)] * 2
    )


def test_advantages_by_term_and_ratios_that_overflow():
    def work(terms, own):
        given = {
            "term_advantages": own([1, 0, -1, 2]),
            "old_logprobs": own([-1e9, -1e9, -1e9, 0]),
            "dual_clip": 3,
        }
        return total_and_gradient(terms, own([0] * 4), **given)

    for loss, gradient in on_two_ranks([4], work):
        assert [loss.total, loss.clipped, *gradient] == pytest.approx(
            [(-1.2 + 3 - 2) / 4, 0.5, 0, 0, 0, -0.5]
        )


@pytest.mark.parametrize("objective", ["lm", "grpo", "gspo"])
def test_float64_keeps_its_precision(objective):
    settings, samples = settings_of(objective), list(score_whole(ROLLOUTS, *parameters(torch.float64)))
    packed = ringspan.pack_rollouts(column("prompt_ids"), column("response_ids"))
    terms = Terms(Plan(packed.mask), packed.responses, column("loss_mask"))
    given = {
        name: terms.shard([torch.as_tensor(x, dtype=torch.float64) for x in column(name, samples)]).detach()
        for name in ("logprobs", "entropy", "old_logprobs", "ref_logprobs")
    }
    leaves = {name: given[name].to(DEVICE).requires_grad_() for name in ("logprobs", "entropy")}
    advantages = None if objective == "lm" else column("advantage")
    loss = ringspan.policy_loss(terms, **given | leaves, advantages=advantages, **settings)
    want = formulas.metrics_of(samples, **settings)["total"]
    assert [loss.share.item(), loss.total] == [pytest.approx(want.item(), rel=1e-13)] * 2
    for name, leaf in leaves.items():
        (got,) = torch.autograd.grad(3 * loss.share, leaf, retain_graph=True)
        wants = torch.autograd.grad(3 * want, column(name, samples), retain_graph=True)
        unsplit.assert_close(name, got, terms.shard(wants), 1e-14)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(loss.share, leaves["logprobs"], create_graph=True)


def test_an_entropy_without_a_coefficient_is_only_reported():
    def work(terms, own):
        entropy = own([math.nan] * 2).requires_grad_()
        return ringspan.policy_loss(terms, own([-1, -3]), "lm", entropy=entropy)

    for loss in on_two_ranks([2], work):
        assert loss.total == 2 and math.isnan(loss.entropy)
        assert loss.share.isfinite() and not loss.share.requires_grad


@pytest.mark.parametrize("objective", ["grpo", "gspo"])
@pytest.mark.parametrize("length", [3, 3000])
def test_the_traffic_does_not_grow_with_the_length(monkeypatch, objective, length):
    sent, exchange = [], ThreadCommunicator._exchange
    monkeypatch.setattr(ThreadCommunicator, "start", None)
    monkeypatch.setattr(
        ThreadCommunicator, "_exchange", lambda self, x: (sent.append(len(x)), exchange(self, x))[1]
    )

    def work(terms, own):
        states = torch.ones(length * 7 // 2 + terms._comm.rank * (length % 2), 2, requires_grad=True)
        logprobs, _ = ringspan.logprobs(states, torch.eye(2), [[0] * length] * 7, terms)
        ringspan.policy_loss(terms, logprobs, objective, advantages=range(7)).share.backward()

    on_two_ranks([length] * 7, work)
    assert sorted(sent) == [7, 7] + [7, 7] * (objective == "gspo")


@pytest.mark.parametrize(
    ("on_rank_1", "phrase"),
    [
        (
            {"old_logprobs": torch.tensor([0, math.inf])},
            "rank 1: old_logprobs has inf on an unmasked token of sample 1",
        ),
        ({"old_logprobs": torch.zeros(4)}, r"rank 1: old_logprobs is \(4,\), but this rank has 2 terms"),
        ({"old_logprobs": torch.zeros(2)}, "differ in having old_logprobs"),
        ({"advantages": [1, 2]}, "differ in the advantages"),
        ({"advantages": [1]}, "there are 2 responses"),
        ({"advantages": None}, "needs either advantages"),
        ({"objective": "gspo"}, "differ in the objective: grpo on rank 0, gspo on rank 1"),
        ({"objective": "lm"}, "takes no advantages"),
        ({"kl_coef": 1}, "needs ref_logprobs"),
        ({"entropy_coef": 1}, "needs the entropy"),
        ({"dual_clip": 0.5}, "above 1"),
        ({"dual_clip": 0}, "above 1"),
        ({"clip_low": -1}, "must be at least 0"),
        ({"kl_estimator": "k4"}, "one of k1, k2, k3"),
        ({"reduction": "mean"}, "one of token, sample"),
        ({"step_count": 3}, "alone has 4 targets"),
    ],
)
def test_one_ranks_bad_input_is_everybodys_error(on_rank_1, phrase):
    def work(terms, own):
        with pytest.raises(ValueError, match=phrase):
            ringspan.policy_loss(
                terms, own([0] * 4), **{"advantages": [1, 1]} | (on_rank_1 if terms._comm.rank else {})
            )
        return ringspan.policy_loss(terms, own([-1] * 4), "lm").total

    assert on_two_ranks([2, 2], work) == [1, 1]


@pytest.mark.parametrize(
    ("target", "phrase"), [(2, "outside the vocabulary"), (-100, "mask it with loss_mask")]
)
def test_a_bad_target_on_one_rank_stops_all(target, phrase):
    def work(terms, own):
        with pytest.raises(ValueError, match=phrase):
            ringspan.logprobs_from_logits(torch.zeros(2, 2), [[0, 0, 0, target]], terms)

    on_two_ranks([4], work)


def test_responses_and_their_arrays_are_checked():
    plan = Plan(Mask([5, 2, 2], parents=[-1, 0, 0]))
    for arguments, phrase in [
        (([(0, 3)],), "needs a prompt"),
        (([(5, 6)],), "the sequence has 9"),
        (([(5, 2), (7, 2)],), "response 1 starts at position 5, but .* has 6; behind a shared prompt"),
        (([(5, 4)],), "runs on into another document"),
        (([(1, 2), (5, 2)], [[1, 1], [1]]), r"loss_mask\[1\] is \(1,\), but that response has 2 tokens"),
        (([(1, 2)], [[1, 0.5]]), "only 0 and 1"),
    ]:
        with pytest.raises(ValueError, match=phrase):
            Terms(plan, *arguments)


def test_a_shared_prompts_last_token_has_a_target_for_each_response():
    packed = ringspan.pack_rollouts([[7, 8, 9]] * 2, [[1, 2], [3, 4]])
    plan = Plan(packed.mask)
    assert packed.input_ids.tolist() == [7, 8, 9, 1, 2, 3, 4]
    assert plan.position_ids.tolist() == [0, 1, 2, 3, 4, 3, 4]
    assert Terms(plan, packed.responses).rows.tolist() == [2, 3, 2, 5]


def test_group_advantages():
    rewards, groups = [1, 0.1, 0, 5, 0.1, 0.25, 0.1], ["a", 2, "a", "alone", 2, "a", 2]
    got = ringspan.group_advantages(rewards, groups).tolist()
    assert got == pytest.approx(formulas.advantages_of(rewards, groups), abs=1e-6) and got[1] == 0
