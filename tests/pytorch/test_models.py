"""`parallelize` on each family and form of batch, with ranks as threads. `make test-gpu` runs it too."""

import copy

import formulas
import models
import pytest
import torch
import transformers
import unsplit
from models import DEVICE, documents, packed
from program import FULL
from sweeps import WHOLE, sweep
from thread_ranks import on_threads

import ringspan
from ringspan._transformers import head

DOCUMENTS = documents(41, 1, 2, 23)


def on_ranks(degree, work, family="llama", options=None, **settings):
    """Calls `work(model, cp)`. Returns its results, and the sums of the gradients."""
    made = [models.make(family, **settings) for _ in range(degree)]

    def run(group):
        return work(made[group.rank], ringspan.parallelize(made[group.rank], group, "sum", **options or {}))

    return on_threads(degree, run), models.sum_of_gradients(made)


def learn(batch):
    def work(model, cp):
        output = model(**cp.shard(**batch))
        assert output.logits is None
        output.loss.backward()
        return cp.reduce(output.loss).item()

    return work


def check(batch, docs=DOCUMENTS, degree=3, family="llama", options=None, **settings):
    reference = models.exact(family, **settings)
    losses, gradients = on_ranks(degree, learn(batch), family, options, **settings)
    assert losses == [pytest.approx(models.solve(reference, docs), rel=1e-5)] * degree
    models.assert_gradients(gradients, reference)


@pytest.mark.parametrize("family", models.SETTINGS)
def test_every_family_has_the_unsplit_loss_and_gradients(family):
    check(packed(DOCUMENTS), degree=3 if WHOLE else 2, family=family)


@pytest.mark.parametrize("degree", [2, 5, 8] if FULL else [5])
@pytest.mark.parametrize(
    ("strategy", "layout"),
    [("ring", "zigzag"), ("alltoall", "balanced"), ("hybrid", "zigzag-documents")][0 if WHOLE else -1 :],
)
def test_windows_and_caps_under_each_strategy(strategy, layout, degree):
    check(packed(DOCUMENTS), degree=degree, family="gemma2", options={"strategy": strategy, "layout": layout})


LAYOUTS = ["contiguous", "zigzag", "zigzag-documents", "balanced", "whole-documents"]


@pytest.mark.parametrize(
    ("family", "layout"),
    sweep(
        [*models.HYBRIDS, "llama4_text"],
        LAYOUTS,
        sample=[("qwen3_next", "zigzag-documents"), ("falcon_h1", "balanced")],
    ),
)
def test_hybrids_and_chunks_on_every_layout(family, layout):
    docs = documents(141, 1, 2, 23)
    check(packed(docs), docs, 5, family, {"layout": layout})


@pytest.mark.parametrize(
    "family", sweep(["llama", *models.HYBRIDS], sample=["llama", "qwen3_5_text", "nemotron_h"])
)
def test_ranks_without_a_token_or_a_target(family):
    docs = [(torch.tensor([3, 4, 6]), torch.tensor([-100, -100, 6]))]
    check(packed(docs), docs, 5, family, options={"layout": "contiguous"})
    with pytest.warns(UserWarning, match="has no target"):
        losses, gradients = on_ranks(2, learn({"input_ids": [[1, 2]], "labels": [[1, -100]]}))
    assert losses == [0, 0] and not any(x.any() for x in gradients.values())


def padded(side):
    pad = torch.nn.utils.rnn.pad_sequence
    ids, labels = (
        pad(list(x), True, value, side)
        for x, value in zip(zip(*DOCUMENTS, strict=True), (0, -100), strict=True)
    )
    return {
        "input_ids": ids,
        "labels": labels,
        "attention_mask": pad([torch.ones_like(x) for x, _ in DOCUMENTS], True, 0, side),
    }


def flattened(**options):
    collator = transformers.DataCollatorWithFlattening(**options)
    return collator([{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in DOCUMENTS])


def two_packed_rows():
    rows = [packed(DOCUMENTS[:2]), packed(DOCUMENTS[2:])]
    batch = {
        name: torch.nn.utils.rnn.pad_sequence([row[name][0] for row in rows], True, value)
        for name, value in (("input_ids", -1), ("labels", -100))
    }
    return batch | {"attention_mask": batch["input_ids"] >= 0, "lengths": [row["lengths"] for row in rows]}


def shifted():
    labels = torch.cat([torch.cat([labels[1:], torch.tensor([-100])]) for _, labels in DOCUMENTS])
    return packed(DOCUMENTS) | {"labels": None, "shift_labels": labels}


BATCHES = {
    "right padding": lambda: padded("right"),
    "left padding": lambda: padded("left"),
    "position_ids": flattened,
    "cu_seq_lens_q": lambda: flattened(return_position_ids=False, return_flash_attn_kwargs=True),
    "all at once": lambda: flattened(return_flash_attn_kwargs=True, return_seq_idx=True),
    "packed and padded": two_packed_rows,
    "shift_labels": shifted,
}


@pytest.mark.parametrize("form", BATCHES)
def test_what_collators_give(form):
    check(BATCHES[form](), family="mistral" if form == "left padding" else "gpt2")


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "factor": 2.0},
    ],
)
def test_rope_that_reads_the_length_sees_the_whole_batchs(rope):
    docs, length = documents(61), {"original_max_position_embeddings": 24} if "long_factor" in rope else {}
    settings = {"rope_parameters": rope | length | {"rope_theta": 100.0}, "max_position_embeddings": 48}
    check(packed(docs), docs, options={"layout": "contiguous"}, **settings)


def test_logits_hidden_states_and_embeddings_in_the_batchs_shape():
    batch, reference = padded("left"), models.exact("gemma2")
    del batch["labels"]
    real = batch["attention_mask"].bool()

    def work(model, cp):
        embeddings = model.get_input_embeddings()(batch["input_ids"].to(DEVICE))
        own = cp.shard(inputs_embeds=embeddings, attention_mask=batch["attention_mask"])
        output = model(**own, output_hidden_states=True)
        logits = own.unshard(output.logits)
        logits.square().sum().backward()
        return logits.cpu(), own.unshard(output.hidden_states[1]).cpu()

    results, gradients = on_ranks(3, work, "gemma2")
    wants = [reference(ids[None], output_hidden_states=True) for ids, _ in DOCUMENTS]
    sum(want.logits.square().sum() for want in wants).backward()
    for logits, states in results:
        unsplit.assert_close("logits", logits[real], torch.cat([want.logits[0] for want in wants]), 2e-5)
        unsplit.assert_close(
            "states", states[real], torch.cat([want.hidden_states[1][0] for want in wants]), 2e-5
        )
        assert not logits[~real].any()
    models.assert_gradients(gradients, reference)


def test_accumulation_weighs_every_target_alike():
    parts, reference = [packed(DOCUMENTS[:1]), packed(DOCUMENTS[1:])], models.exact()

    def work(model, cp):
        count = cp.count_targets(parts)
        return sum(learn(part | {"num_items_in_batch": torch.tensor(count)})(model, cp) for part in parts)

    losses, gradients = on_ranks(3, work)
    assert losses == [pytest.approx(models.solve(reference, DOCUMENTS), rel=1e-5)] * 3
    models.assert_gradients(gradients, reference)


@pytest.mark.parametrize(
    "family", sweep(["gemma2", "llama4_text", "qwen3_next", "falcon_h1"], sample=["gemma2", "qwen3_next"])
)
def test_a_policy_and_its_reference_take_a_grpo_step_on_shared_prompts(family):
    ids = [each for each, _ in documents(30, 3, 9, 1, 14, 5)]
    prompts, responses, advantages = [ids[0], ids[1], ids[0], ids[0]], ids[2:], [1.0, -1.0, 0.5, -2.0]
    settings = {"objective": "grpo", "kl_coef": 0.5, "entropy_coef": 0.1}

    def frozen(model):
        other = copy.deepcopy(model).requires_grad_(False)
        other.lm_head.weight.mul_(0.5)
        return other

    def work(model, cp):
        batch = cp.shard_rollouts(prompts, responses, temperature=0.7)
        output, ref = model(**batch), frozen(model)(**batch).logprobs
        given = {"advantages": advantages, "ref_logprobs": ref, "entropy": output.entropy}
        loss = ringspan.policy_loss(batch.terms, output.logprobs, **given, **settings)
        cp.scale(loss.share).backward()
        return loss.total

    def scores(model, prompt, response):
        logits = model(torch.cat([prompt, response])[None]).logits[0, len(prompt) - 1 : -1]
        return formulas.logprobs_and_entropy(logits, response, 0.7)

    (totals, gradients), reference, samples = on_ranks(3, work, family), models.exact(family), []
    for *pair, advantage in zip(prompts, responses, advantages, strict=True):
        (logprobs, entropy), (ref, _) = scores(reference, *pair), scores(frozen(reference), *pair)
        samples.append(
            {"logprobs": logprobs, "entropy": entropy, "ref_logprobs": ref, "advantage": advantage}
        )
    want = formulas.metrics_of(samples, **settings)["total"]
    want.backward()
    assert totals == [pytest.approx(want.item(), rel=1e-4)] * 3
    models.assert_gradients(gradients, reference)


@pytest.mark.parametrize("family", ["qwen3", "phi"])
def test_no_tensor_holds_a_ranks_logits(family, monkeypatch):
    monkeypatch.setattr(head, "_CHUNK_LOGITS", 1 << 20)
    model = models.make(family, vocab_size=20000)
    batch = ringspan.parallelize(model, None, "sum").shard(**packed(documents(600)))
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        model(**batch).loss.backward()
    shapes = [x for event in profile.events() for x in event.input_shapes if x and isinstance(x[0], int)]
    assert 20000 * 32 <= max(torch.Size(shape).numel() for shape in shapes) < 20000 * 200 or DEVICE != "cpu"


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_split_model_generates_and_remove_undoes_all(family):
    model, ids = models.make(family), DOCUMENTS[0][0][None].to(DEVICE)
    twin = type(model)(model.config).to(DEVICE)
    usual, greedy = model(ids, labels=ids).loss, model.generate(ids, max_new_tokens=3)
    cp = ringspan.parallelize(model, None, "mean")
    assert twin(ids).logits.requires_grad, "a model with the same config is not split"
    assert torch.equal(model.generate(ids, max_new_tokens=3), greedy)
    for call, phrase in [
        (lambda: model(ids, labels=ids), "cp.shard"),
        (lambda: model.model(ids), "cp.shard"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=phrase):
            call()
    earlier, cp = cp, ringspan.parallelize(model, None, "sum")
    earlier.remove()
    assert model(**cp.shard(input_ids=ids, labels=ids)).loss.item() == pytest.approx(usual.item(), rel=1e-5)
    cp.remove()
    assert torch.equal(model(ids, labels=ids).loss, usual)
    assert not any("forward" in vars(module) for module in model.modules())
    with pytest.raises(RuntimeError, match="not split any more"):
        cp.shard(input_ids=ids)


IDS = torch.tensor([[1, 2, 3, 4]])


@pytest.mark.parametrize(
    ("on_rank_1", "phrase"),
    [
        ({"input_ids": IDS.flip(1)}, "ranks 0 and 1 differ in the batch's tokens.*cp.sampler"),
        ({"input_ids": IDS[:, :3], "labels": IDS[:, :3]}, "differ in the batch's shape"),
        ({"labels": IDS.flip(1)}, "differ in the batch's labels"),
        ({"lengths": [1, 3]}, "differ in the batch's documents"),
        ({"num_items_in_batch": 9}, "differ in num_items_in_batch"),
        ({"num_items_in_batch": 2}, "rank 1: num_items_in_batch is 2, but this batch alone has 3 targets"),
        ({"lengths": [1, 2]}, "must cover the batch's 4 tokens"),
        ({"lengths": [1, 3], "cu_seq_lens_q": [0, 2, 4]}, "give different documents"),
        ({"lengths": [4], "position_ids": [[0, 1, 0, 1]]}, "start again inside a document"),
        ({"input_ids": IDS.view(2, 2), "labels": None, "lengths": [1, 3]}, "spans two rows"),
        ({"attention_mask": [[1, 0, 1, 1]]}, "padding between the tokens of row 0"),
        ({"attention_mask": [[1, 1, -1, -1]]}, "must hold 0 for padding"),
        ({"attention_mask": [[1, 1, 1, 0]]}, "labels has targets on padding"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, r"attention_mask is \(1, 1, 4, 4\)"),
        ({"token_type_ids": IDS}, "token_type_ids cannot be split"),
        ({"labels": IDS + 94}, "target 97 is outside the vocabulary"),
        ({"input_ids": IDS + 94}, "outside the model's 97"),
    ],
)
def test_a_bad_or_different_batch_is_an_error_on_every_rank(on_rank_1, phrase):
    def work(model, cp):
        with pytest.raises((TypeError, ValueError), match=phrase):
            cp.shard(**{"input_ids": IDS, "labels": IDS} | (on_rank_1 if cp._state.cp_comm.rank else {}))
        cp.shard(input_ids=IDS)

    on_ranks(2, work)


@pytest.mark.parametrize(
    ("family", "settings", "phrase"),
    [
        ("mamba", {}, r"backbone.layers.0.mixer \(MambaMixer\) gives other outputs on a shard"),
        ("bloom", {}, r"\(BloomAttention\) fails on a shard.*computes attention itself"),
        ("opt", {"layerdrop": 0.1}, "layerdrop=0.1"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
    ],
)
def test_a_model_that_would_come_out_wrong_is_refused_by_name(family, settings, phrase):
    with pytest.raises(NotImplementedError, match=phrase):
        ringspan.parallelize(models.make(family, **settings), None, "sum")


def test_so_is_a_setting_or_an_argument():
    model = models.make()
    with pytest.raises(NotImplementedError, match="no causal language model"):
        ringspan.parallelize(model.model, None, "sum")
    with pytest.raises(ValueError, match="grad_reduce is 'avg'"):
        ringspan.parallelize(model, None, "avg")
    with pytest.raises(ValueError, match="strategy is 'star'"):
        ringspan.parallelize(model, None, "sum", strategy="star")
    cp = ringspan.parallelize(model, None, "sum")
    with (
        model.lm_head.register_forward_hook(lambda *given: given[2] / 2),
        pytest.raises(NotImplementedError, match="hook"),
    ):
        cp.shard(input_ids=IDS)
    batch = cp.shard(input_ids=IDS)
    for name, value in [
        ("labels", IDS),
        ("logits_to_keep", 1),
        ("output_attentions", True),
        ("use_cache", True),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            model(**batch | {name: value})
    with pytest.raises(NotImplementedError, match="would ignore its argument head_mask"):
        model.model(**batch, head_mask=IDS)
    model.set_attn_implementation("sdpa")
    with pytest.raises(RuntimeError, match="changed after parallelize"):
        model(**batch)
