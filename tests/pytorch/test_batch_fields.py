"""cp.shard and the Trainer read a batch's fields as the program reads a record's."""

import models
import pytest
import torch
import transformers
from field_cases import HONOURED, IDS, LAST_TWO, MASKED, REFUSED

import ringspan
from ringspan._batches.collator import ColumnKeeper, unless_refused
from ringspan._batches.packed import read_batch
from ringspan._fields import Fields
from ringspan.trainer import Trainer


def lengths_and_targets(batch, renamings=None):
    packed = read_batch(batch, Fields(renamings))
    return [packed.lengths, [target for target in packed.targets.tolist() if target != -100]]


def stacked(value):
    """As a collator gives it for two equal rows."""
    if isinstance(value, dict):
        return {name: stacked(inner) for name, inner in value.items()}
    try:
        return torch.tensor([value, value])
    except (TypeError, ValueError, RuntimeError):
        return [value, value]


@pytest.mark.parametrize("case", HONOURED)
def test_masks_and_packing_under_any_known_name(case):
    fields, lengths, targets = HONOURED[case]
    record = {"input_ids": IDS, "labels": IDS} | fields
    assert lengths_and_targets(record) == [lengths, targets]
    if "cu_seqlens" not in fields:  # which would count through both rows
        assert lengths_and_targets(stacked(record)) == [lengths * 2, targets * 2]


@pytest.mark.parametrize(("fields", "phrase"), REFUSED, ids=str)
def test_a_field_that_cannot_be_honoured_is_refused_unless_called_harmless(fields, phrase):
    record = {"input_ids": IDS, "labels": IDS} | fields
    for batch in [record] + [stacked(record)] * ("cu_seqlens" not in fields):
        with pytest.raises((TypeError, ValueError), match=phrase):
            lengths_and_targets(batch)
    assert lengths_and_targets(record, dict.fromkeys(fields, "ignore")) == [[8], IDS[1:]]


def test_a_mask_needs_no_labels_and_a_mark_leaves_out_its_row():
    assert lengths_and_targets({"input_ids": IDS, "keep": LAST_TWO}, {"keep": "loss_mask"}) == [[8], [17, 18]]
    rows = {"input_ids": [IDS, IDS[::-1]], "labels": [MASKED, IDS[::-1]]}
    for mark in (
        {"label": [True, False]},
        {"label": [None, "false"]},
        {"weight": [None, 0]},
        {"sample_weight": torch.tensor([1.0, 0.0])},
    ):
        assert lengths_and_targets(rows | mark) == [[8, 8], [17, 18]]


def test_a_jump_in_positions_means_what_it_does_to_transformers():
    model, reference = models.make(), models.exact("llama")
    ids = torch.randint(97, (1, 23), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.tensor([[*range(11), *range(900, 912)]])}
    batch["attention_mask"] = torch.ones_like(ids)
    cp = ringspan.parallelize(model, None, "sum", fields={"origin": "ignore"})
    model(**cp.shard(**batch, origin=ids, source=["web"])).loss.backward()
    logits = reference(**batch | {"labels": None}).logits
    torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]).backward()
    models.assert_gradients({name: x.grad for name, x in model.named_parameters()}, reference)
    assert lengths_and_targets(batch | {"attention_mask": None})[0] == [11, 12]
    for positions in ([index // 2 for index in range(23)], [*range(900, 911), *range(100, 112)]):
        assert lengths_and_targets(batch | {"position_ids": positions})[0] == [23]
    assert lengths_and_targets(batch | {"position_ids": [*range(5, 16), *range(12)]})[0] == [11, 12]


def test_a_field_is_compared_with_each_rows_own_tokens():
    batch = {"input_ids": [IDS, IDS], "attention_mask": [[1] * 8, [1] * 5 + [0] * 3]}
    for value in ([LAST_TWO, [0, 0, 0, 1, 1]], [[4, 4], [3, 2]], [[4, 4], [5]], [0, 4, 8, 11, 13]):
        with pytest.raises(TypeError, match=r"other .* would not be used"):
            read_batch(batch | {"other": value}, Fields())


def padded_on_the_left(rows):
    assert all(row.keys() == {"input_ids"} for row in rows)
    ids = torch.tensor([[0] * (12 - len(row["input_ids"])) + row["input_ids"] for row in rows])
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}


@pytest.mark.parametrize("collate", [padded_on_the_left, transformers.DataCollatorWithFlattening()])
def test_the_trainer_drops_no_column_that_bears_on_the_loss(tmp_path, collate):
    def evaluate(rows, collator):
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], disable_tqdm=True)
        return Trainer(models.make(), arguments, data_collator=collator, cp_degree=1).evaluate(rows)[
            "eval_loss"
        ]

    rows = [
        {"input_ids": IDS, "completion_mask": [0, 0, 1, 1, 0, 1, 1, 1], "seq_lengths": [3, 5], "id": 1},
        {"input_ids": IDS[:5], "completion_mask": [0, 1, 1, 1, 0], "seq_lengths": [5], "id": 2},
    ]
    reference, losses = models.exact("llama"), []
    for ids, kept in [(IDS[:3], [2]), (IDS[3:], [2, 3, 4]), (IDS[:5], [1, 2, 3])]:
        logprobs = reference(torch.tensor([ids])).logits[0].log_softmax(1)
        losses += [-logprobs[at - 1, ids[at]].item() for at in kept]
    assert evaluate(rows, collate) == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    with pytest.raises(TypeError, match="keep has a value for each token"):
        evaluate([{"input_ids": IDS, "keep": LAST_TWO}], collate)
    with pytest.raises(ValueError, match="the collator changes its tokens"):
        evaluate(rows, lambda some: collate([{"input_ids": row["input_ids"][:4]} for row in some]))


FLATTEN = transformers.DataCollatorWithFlattening()


@pytest.mark.parametrize(
    ("columns", "collate", "expected"),
    [
        ({"position_ids": [0, 1, 2, 0, 1, 2, 3, 4]}, FLATTEN, [[3, 5], [12, 13, 15, 16, 17, 18]]),
        ({"attention_mask": [1, 1, 1, 2, 2, 2, 2, 2]}, FLATTEN, [[3, 5], [12, 13, 15, 16, 17, 18]]),
        ({"shift_labels": [*MASKED[1:], -100]}, FLATTEN, [[8], [17, 18]]),
        ({"labels": MASKED}, lambda rows: {"input_ids": [IDS], "labels": [IDS]}, [[8], [17, 18]]),
        ({"label": False, "labels": IDS}, transformers.default_data_collator, [[8], []]),
        ({"completion_mask": [1] * 8}, transformers.default_data_collator, [[8], IDS[1:]]),
        ({"token_type_ids": [0] * 8, "id": 3}, FLATTEN, [[8], IDS[1:]]),
        (
            {"labels": [1, 2], "id": 3},
            lambda rows: {"input_ids": [[5, 1, 2]], "labels": [[-100, 1, 2]]},
            [[3], [1, 2]],
        ),
    ],
)
def test_what_a_collator_drops_is_laid_over_its_batch(columns, collate, expected):
    for names in ({"label"}, None) if collate is FLATTEN else ({"label"},):
        batch = ColumnKeeper(collate, names, Fields())([{"input_ids": IDS} | columns])
        assert lengths_and_targets(unless_refused(batch)) == expected
