"""Whatever in the data bears on training is honoured, or refused before any work."""

import json

import oracle
import pytest
from byte_model import encoded, write_model
from field_cases import HONOURED, IDS, LAST_TWO, REFUSED
from folder_cases import CARD, FOLDERS, write_folder
from program import PROGRAM, assert_fails, records, run

pytestmark = pytest.mark.sanitized


@pytest.fixture
def read(tmp_path):
    model = write_model(tmp_path / "bytes")

    def tokenize(data, *flags):
        path = oracle.write_records(tmp_path / "data.jsonl", data) if isinstance(data, list) else data
        return run("tokenize", "--model", model, "--data", path, *flags)

    return tokenize


def lengths_and_targets(documents):
    targets = [label for each in documents for label in each.get("labels", each["input_ids"])[1:]]
    return [len(each["input_ids"]) for each in documents], [label for label in targets if label != -100]


@pytest.mark.parametrize("case", HONOURED)
def test_masks_and_packing_under_any_known_name(read, case):
    fields, *expected = HONOURED[case]
    assert list(lengths_and_targets(records(read([{"input_ids": IDS} | fields])))) == expected


@pytest.mark.parametrize(("fields", "phrase"), REFUSED, ids=str)
def test_a_field_that_cannot_be_honoured_is_refused_unless_called_harmless(read, fields, phrase):
    data = [{"input_ids": [1, 2]}, {"input_ids": IDS} | fields]
    assert_fails(read(data), "data.jsonl:2: ", phrase)
    assert records(read(data, "--field", *(f"{name}=ignore" for name in fields)))[1] == {"input_ids": IDS}


def test_a_packed_record_trains_as_its_documents_do(train, tiny):
    documents = oracle.random_records(7, 1, 12, 5)
    ids = [token for each in documents for token in each["input_ids"]]
    mask = [token % 3 > 0 for token in ids]
    for each in documents:
        each["labels"] = [token if token % 3 else -100 for token in each["input_ids"]]
    packed = {"input_ids": ids, "seq_lengths": [7, 1, 12, 5], "completion_mask": mask}
    training = train(tiny, [packed], cp=3, seq_len=13, global_batch_size=4)
    training.assert_matches(*oracle.loss_and_gradients(tiny, documents))


def test_a_shifted_label_on_a_documents_last_token_is_a_target(read):
    record = {"input_ids": [1, 2, 3, 4], "shift_labels": [2, 9, -100, 8], "seq_lengths": [2, 2]}
    assert lengths_and_targets(records(read([record]))) == ([3, 3], [2, 9, 8])


def test_a_field_can_be_given_a_meaning(read):
    data = [{"tokens": IDS, "keep": LAST_TWO}, {"body": "ab"}]
    assert_fails(read(data), "--field NAME=text")
    found = records(read(data, "--field", "tokens=input_ids", "k*=loss_mask", "--field", "body=text"))
    assert lengths_and_targets(found) == ([8, 2], [17, 18, ord("b")])
    for wrong in ("keep", "keep=mask_of_sorts", "=text"):
        assert_fails(read(data, "--field", wrong), "--field takes", wrong)
    assert_fails(read([{"text": "a", "body": "b"}], "--field", "body=text"), "text and body mean the same")


def test_a_list_that_has_the_tokens_length_by_chance_is_metadata(read):
    data = [{"text": "a" * length, "embedding": [0.25] * 4} for length in (4, 9, 2)]
    assert records(read(data)) == encoded("aaaa", "a" * 9, "aa")


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"label": False}, {"label": "FALSE"}, {"masked": True}, {"sample_weight": 0.0}]
)
def test_a_record_that_is_marked_as_unwanted_is_left_out(train, tiny, mark):
    good, bad = oracle.random_records(9, 7)
    training = train(tiny, [bad | mark, good | {"label": True}])
    assert training.untimed == train(tiny, [good]).untimed
    assert "1 of the records are marked" in training.result.stderr


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"loss_mask": [0, 1]}, "loss_mask must go with input_ids"),
        ({"completion": "c"}, "completion is not a part of the text"),
        ({"messages": [{"role": "assistant", "content": "c"}]}, "messages is not a part of the text"),
        ({"label": False}, "may be a class"),
        ({"seq_lengths": [1, 1]}, "packs several documents"),
        ({"chosen": "a", "rejected": "b"}, "preference pair"),
    ],
)
def test_what_text_cannot_honour_is_refused(read, fields, phrase):
    assert_fails(read([{"text": "ab"} | fields]), phrase)


def test_ordinary_fields_beside_text_are_harmless(read):
    fields = {"prompt": "Write!", "output": "b\n", "labels": ["news"], "image": "a.png", "prompt_len": 3}
    assert records(read([{"text": "ab"} | fields])) == encoded("ab")


def test_half_a_rollout_beside_input_ids_is_refused(read):
    assert_fails(read([{"input_ids": IDS, "prompt_ids": IDS[:3]}]), "prompt_ids would not keep the prompt")


def test_positions_that_the_program_would_not_use_are_refused(read):
    assert_fails(read([{"input_ids": [1, 2, 3], "position_ids": [0, 1, 900]}]), "must count from 0")


ROLLOUT = {"prompt_ids": [5, 6], "response_ids": [7, 8, 9], "advantage": -1}
OLD = [-3.0, -5.0, -4.5]


@pytest.mark.parametrize(
    "fields",
    [
        *({name: [1, 0, 0]} for name in ("response_mask", "completion_mask", "env_mask", "action_mask")),
        {"completion_mask": [1, 1, 0], "env_mask": [1, 0, 1]},
        {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, -100, 7, -100, -100]},
    ],
    ids=str,
)
def test_a_rollouts_mask_under_another_name(train, tiny, fields):
    known = train(tiny, [ROLLOUT | {"loss_mask": [1, 0, 0]}], objective="grpo")
    assert known.column("targets") == [1]
    assert train(tiny, [ROLLOUT | fields], objective="grpo").untimed == known.untimed


def test_a_responses_mask_is_applied_also_beside_input_ids(train, tiny):
    record = ROLLOUT | {"input_ids": [5, 6, 7, 8, 9], "loss_mask": [1, 0, 0]}
    assert train(tiny, [record], objective="lm").column("targets") == [1]


def test_log_probs_under_another_name_are_used_or_refused(train, tiny, tmp_path):
    known = train(tiny, [ROLLOUT | {"old_logprobs": OLD}], objective="grpo").untimed
    assert known != train(tiny, [ROLLOUT], objective="grpo").untimed
    assert train(tiny, [ROLLOUT | {"old_log_probs": OLD}], objective="grpo").untimed == known
    data = [ROLLOUT | {"engine": OLD}]
    assert_fails(train(tiny, data, objective="grpo").result, ":1: engine has a value", "--field engine=")
    assert train(tiny, data, objective="grpo", field="engine=old_logprobs").untimed == known
    path = oracle.write_records(tmp_path / "old.jsonl", [ROLLOUT | {"old_log_probs": OLD, "id": 7}])
    (scored,) = records(run("score", "--model", tiny, "--data", path, "--add", "old_logprobs"))
    assert scored.keys() == {*ROLLOUT, "id", "old_logprobs"}


def test_rewards_are_not_ignored_unless_that_is_asked_for(train, tiny):
    assert_fails(train(tiny, [ROLLOUT]).result, ":1: ", "--objective grpo", "--objective lm")
    assert train(tiny, [ROLLOUT], objective="lm").column("targets") == [3]


def test_a_groups_name_that_is_used_twice_is_refused(train, tiny, tmp_path):
    rollouts = oracle.random_rollouts([4, 5], [(0, 3), (0, 4), (1, 3), (1, 5)])
    data = [each | {"group": 0, "reward": index // 2} for index, each in enumerate(rollouts)]
    files = tuple(oracle.write_records(tmp_path / f"{i}.jsonl", data[2 * i : 2 * i + 2]) for i in (0, 1))
    assert_fails(train(tiny, files, objective="grpo").result, "1.jsonl:1: group 0", "0.jsonl", "--group-by")
    assert_fails(train(tiny, data, objective="grpo").result, ":4: group 0")
    assert train(tiny, files, objective="grpo", group_by="prompt").column("grad_norm") == [0]
    assert train(tiny, files, objective="grpo", group_by="name").column("grad_norm")[0] > 0.1
    assert train(tiny, data[:3], objective="grpo").column("grad_norm")[0] > 0.1  # an episode's later step


def as_record(name):
    return json.dumps({"input_ids": [ord(letter) % 100 for letter in name]})


@pytest.mark.parametrize(("names", "expected"), FOLDERS, ids=str)
def test_a_folder_is_read_as_a_dataset(train, tiny, tmp_path, names, expected):
    folder = write_folder(tmp_path / "test data", names, as_record)
    if isinstance(expected, str):
        assert_fails(train(tiny, folder).result, expected, "--split all")
        assert train(tiny, folder, split="all").column("tokens") == [sum(map(len, names))]
    else:
        assert train(tiny, folder).untimed == train(tiny, tuple(folder / name for name in expected)).untimed


def test_a_folders_held_out_split_is_evaluated(train, tiny, tmp_path, read):
    folder = write_folder(tmp_path / "data", ["train.jsonl", "validation.jsonl", "test.jsonl"], as_record)
    (line,) = train(tiny, folder, eval_data=folder).metrics
    assert (line["targets"], line["eval_targets"]) == (len("train.jsonl") - 1, len("validation.jsonl") - 1)
    assert records(read(folder, "--split", "test")) == [json.loads(as_record("test.jsonl"))]


def test_splits_that_only_the_card_knows_are_not_mixed(read, tmp_path):
    folder = write_folder(tmp_path / "data", ["a.jsonl", "b.jsonl"], as_record)
    (folder / "README.md").write_text(CARD)
    assert_fails(read(folder), "README.md has splits")


def test_records_are_known_by_their_content_and_tables_are_no_text(read, tmp_path):
    lines = '{"text": "a"}\n' + json.dumps({"text": "b", "unread": "x" * 3_000_000}) + "\n"
    for content in (lines, lines.partition("\n")[2]):
        (tmp_path / "a.jsonl.txt").write_text(content)
        assert records(read(tmp_path / "a.jsonl.txt")) == encoded("a", "b")[-content.count("\n") :]
    script = 'echo \'{"text": "a"}\' | "$0" tokenize --model "$1" --data /dev/stdin'
    assert records(run("-c", script, PROGRAM, tmp_path / "bytes", program="/bin/sh")) == encoded("a")
    (tmp_path / "a.txt").write_text('{"name": "a"}\nis JSON.')
    assert records(read(tmp_path / "a.txt")) == encoded('{"name": "a"}\nis JSON.')
    (tmp_path / "a.txt").write_text(json.dumps([{"text": "a"}], indent=2))
    assert records(read(tmp_path / "a.txt")) == encoded("a")
    (tmp_path / "a.txt").write_text('{"body": "a"}\n' * 2)
    assert_fails(read(tmp_path / "a.txt"), "--field NAME=text")
    (tmp_path / "a.CSV").write_text("text\na\n")
    assert_fails(read(tmp_path / "a.CSV"), "is a table")
