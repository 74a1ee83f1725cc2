"""Families that ringspan has never met: a sound one is split, and any other is refused by its cause."""

import copy

import models
import pytest
import torch
import torch.nn.functional as F
from test_models import DOCUMENTS, learn
from thread_ranks import on_threads
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM, LlamaModel
from transformers.models.qwen3_next import modeling_qwen3_next

import ringspan


class NewConfig(LlamaConfig):
    model_type = "next_years"


class Extra(nn.Module):
    def __init__(self, mlp, change):
        super().__init__()
        self.mlp, self.change = mlp, change
        self.gate = nn.Parameter(torch.zeros(()))
        self.dropout, self.experts = nn.Dropout(0.1), nn.Parameter(torch.zeros(2, 32, 32))

    def forward(self, x):
        return self.mlp(x) + self.change(self, x)


def new_family(change=None, after=lambda output, **given: None, layer=1, **settings):
    """`change` adds to one layer's MLP, and `after` edits the model's output."""

    class NewForCausalLM(LlamaForCausalLM):
        config_class = NewConfig

        def __init__(self, config):
            super().__init__(config)
            if change and len(self.model.layers) > layer:
                self.model.layers[layer].mlp = Extra(self.model.layers[layer].mlp, change)

        def forward(self, input_ids=None, labels=None, **kwargs):
            output = super().forward(input_ids, **kwargs)
            after(output, config=self.config)
            if labels is not None:
                loss = F.cross_entropy(
                    output.logits[0, :-1], labels[0, 1:], label_smoothing=settings.get("smoothing", 0)
                )
                output = type(output)(loss=loss, logits=output.logits)
            return output

    return models.with_random_weights(NewForCausalLM(NewConfig(**models.TINY | settings)))


def check(model):
    copies = [copy.deepcopy(model) for _ in range(3)]

    def work(group):
        return learn(models.packed(DOCUMENTS))(
            copies[group.rank], ringspan.parallelize(copies[group.rank], group, "sum")
        )

    assert on_threads(3, work) == [pytest.approx(models.solve(model.double(), DOCUMENTS), rel=1e-5)] * 3
    models.assert_gradients(models.sum_of_gradients(copies), model)


def capped(output, config):
    output.logits = 1.5 * torch.tanh(output.logits * config.multiplier / 1.5)


def test_a_sound_one_is_split_with_its_scale_and_cap():
    check(new_family(lambda extra, x: extra.gate * x.flip(-1), capped, multiplier=0.7))


def test_a_scale_that_was_set_on_the_model_counts():
    model, reference, batch = models.make("cohere"), models.exact("cohere"), models.packed(DOCUMENTS)
    cp = ringspan.parallelize(model, None, "sum")
    for model.logit_scale in 0.5, 2:
        reference.logit_scale = model.logit_scale
        assert learn(batch)(model, cp) == pytest.approx(models.solve(reference, DOCUMENTS), rel=1e-5)


def test_a_subclass_may_take_more_arguments_and_the_positions_may_be_few():
    class Named(GPT2LMHeadModel):
        def __init__(self, config, name):
            super().__init__(config)

    config = GPT2Config(vocab_size=50, n_embd=16, n_head=2, n_layer=1, n_positions=12)
    model, ids = Named(config, "a name").eval(), torch.arange(11)[None]
    want = model(ids, labels=ids).loss
    cp = ringspan.parallelize(model, None, "sum")
    torch.testing.assert_close(model(**cp.shard(input_ids=ids, labels=ids)).loss, want)


def test_a_forward_that_overrides_a_known_familys_is_refused():
    class WithPenalty(LlamaForCausalLM):
        def forward(self, *args, penalty=0.0, **kwargs):
            output = super().forward(*args, **kwargs)
            output.loss = output.loss + penalty
            return output

    with pytest.raises(NotImplementedError, match="not that of transformers' LlamaForCausalLM"):
        ringspan.parallelize(WithPenalty(LlamaConfig(**models.TINY)), None, "sum")


def test_a_body_that_was_swapped_in_is_tried():
    class Summing(LlamaModel):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.last_hidden_state = output.last_hidden_state.cumsum(1)
            return output

    model = models.make()
    model.model = Summing(model.config)
    with pytest.raises(NotImplementedError, match=r"model \(Summing\) gives other outputs"):
        ringspan.parallelize(model, None, "sum")


def test_a_changed_config_is_tried_again():
    model, batch = new_family(after=capped, multiplier=0.7), models.packed(DOCUMENTS)
    cp = ringspan.parallelize(model, None, "sum")
    learn(batch)(model, cp)
    model.config.multiplier = 2.0
    want = models.solve(new_family(after=capped, multiplier=2.0).double(), DOCUMENTS)
    assert learn(batch)(model, cp) == pytest.approx(want, rel=1e-5)


MIXING = {
    "a shift": lambda extra, x: F.pad(x, (0, 0, 1, -1)),
    "a faint running sum": lambda extra, x: x.cumsum(1) / 3000,
    "a mean": lambda extra, x: x.mean(1, keepdim=True),
    "a gate that starts at 0": lambda extra, x: extra.gate * x.cumsum(1),
    "only in training": lambda extra, x: x.cumsum(1) * extra.training,
    "behind dropout": lambda extra, x: extra.dropout(x).cumsum(1) * extra.training,
    "a router": lambda extra, x: torch.where(x.roll(1, 1)[..., :1] > 0, *(x @ w for w in extra.experts)),
    "the length": lambda extra, x: x / x.size(1),
}


@pytest.mark.parametrize("kind", MIXING)
def test_a_module_that_mixes_tokens_is_named_and_the_model_is_left_alone(kind):
    model = new_family(MIXING[kind], layer=9, num_hidden_layers=12)
    state, attention = torch.get_rng_state(), model.config._attn_implementation
    with pytest.raises(
        NotImplementedError, match=r"model.layers.9.mlp \(Extra\) gives other outputs on a shard"
    ):
        ringspan.parallelize(model, None, "sum")
    assert "forward" not in vars(model) and model.config._attn_implementation == attention
    assert torch.equal(state, torch.get_rng_state())


def test_so_is_one_that_differs_from_the_others_only_by_its_number():
    class Numbered(LlamaForCausalLM):
        config_class = NewConfig

        def __init__(self, config):
            super().__init__(config)
            for i, layer in enumerate(self.model.layers):
                layer.mlp = Extra(layer.mlp, lambda extra, x, i=i: x.cumsum(1) * (i == 7))

    with pytest.raises(NotImplementedError, match=r"model.layers.7.mlp \(Extra\)"):
        ringspan.parallelize(Numbered(NewConfig(**models.TINY | {"num_hidden_layers": 9})), None, "sum")


def test_so_is_one_that_reads_places_even_if_only_long_rows_would_show_it():
    model = new_family(lambda extra, x: x * (torch.arange(x.size(1)) / 8192).floor()[:, None])
    with pytest.raises(
        NotImplementedError, match=r"\(Extra\) takes a token's place in the shard for its position"
    ):
        ringspan.parallelize(model, None, "sum")


def suppressed(output, config):
    output.logits = output.logits.index_fill(-1, torch.arange(50, 97), -30)


def clamped(output, config):
    output.logits = output.logits.clamp(-500, 500)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"after": clamped}, "does more to the decoder's output"),
        ({"after": suppressed}, "does more to the decoder's output"),
        ({"smoothing": 0.1}, "not the cross-entropy"),
    ],
)
def test_other_logits_or_another_loss_are_refused(options, phrase):
    with pytest.raises(NotImplementedError, match=phrase):
        ringspan.parallelize(new_family(**options), None, "sum")


def test_the_trial_calls_nothing_of_the_model_and_needs_no_weights():
    model, calls = models.make("qwen3_next"), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    learn(models.packed(DOCUMENTS))(model, ringspan.parallelize(model, None, "sum"))
    assert len(calls) == 1
    with torch.device("meta"):
        large = LlamaForCausalLM(
            LlamaConfig(vocab_size=10**6, intermediate_size=10**6, hidden_size=64, num_attention_heads=2)
        )
    ringspan.parallelize(large, None, "sum")


def test_a_kernel_that_passes_by_our_functions_later_is_refused(monkeypatch):
    model = models.make("qwen3_next")
    cp = ringspan.parallelize(model, None, "sum")
    learn(models.packed(DOCUMENTS))(model, cp)
    monkeypatch.setattr(modeling_qwen3_next, "causal_conv1d_fn", lambda x, *args, **kwargs: x + x.roll(1, 2))
    with pytest.raises(NotImplementedError, match="only 2 of the model's 3 calls"):
        learn(models.packed(DOCUMENTS))(model, cp)


def test_a_hybrids_layer_may_have_a_forward_of_the_users_but_no_convolution():
    model = models.make("qwen3_5_text")
    layer = model.model.layers[0]
    layer.forward = layer.forward
    cp = ringspan.parallelize(model, None, "sum")
    want = models.solve(models.exact("qwen3_5_text"), DOCUMENTS)
    assert learn(models.packed(DOCUMENTS))(model, cp) == pytest.approx(want, rel=1e-5)
    layer.mlp.smoothing = nn.Conv1d(32, 32, 3)
    with pytest.raises(NotImplementedError, match="wrong on a shard: Conv1d"):
        cp.shard(**models.packed(DOCUMENTS))
