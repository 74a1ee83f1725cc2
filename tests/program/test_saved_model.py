"""What a run leaves behind: the trained model, in a folder that works, and all that a user put there."""

import json
import os
import shutil
import signal
import subprocess
import time
import zlib

import oracle
import pytest
import torch
from byte_model import VOCABULARY, write_model
from program import PROGRAM, as_words, few, run
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

RECORDS = oracle.random_records(30, 17, 25)
END_OF_TEXT, END_OF_TURN, THINK = 256, 257, 258
TEMPLATES = {"default": "plain {{ messages }}", "tool_use": "tools {{ tools }}"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """As base models are published: in bf16, and stopping at the end of a text alone."""
    settings = {"vocab_size": 259, "max_position_embeddings": 64, "eos_token_id": END_OF_TEXT}
    folder = oracle.make_model(tmp_path_factory.mktemp("base"), torch.bfloat16, **settings)
    core = Tokenizer(models.BPE(VOCABULARY, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.add_special_tokens(["<|endoftext|>", "<|im_end|>", "</think>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=64, chat_template=TEMPLATES)
    tokenizer.backend_tokenizer.enable_truncation(64)
    tokenizer.save_pretrained(folder)
    (folder / "notes.txt").write_text("private")
    return folder


@pytest.fixture
def go(train, base, tmp_path):
    def run_in(*switches, model=base, data=RECORDS, **flags):
        data = oracle.write_records(tmp_path / "data.jsonl", data) if isinstance(data, list) else data
        flags = {"out": tmp_path / "run", "seq_len": 64, "lr": 1e-4} | flags
        return train(model, data, *switches, gradients=False, **flags)

    return run_in


def types_in(folder):
    return {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()}


def test_the_saved_model_scores_what_the_run_printed(go, base, tmp_path):
    training = go(steps=4, cp=3, eval_data=oracle.write_records(tmp_path / "eval.jsonl", RECORDS))
    printed, saved = training.metrics[-1]["eval_loss"], oracle.load(training.out / "model", "auto")
    assert oracle.loss_of(oracle.load(base), RECORDS) > printed + 1e-2
    assert oracle.loss_of(saved, RECORDS).item() == pytest.approx(printed, abs=1e-5)


@pytest.mark.parametrize("flags", few([{}, {"save_every": 2}], [{"mpi": 2}]), ids=str)
@pytest.mark.sanitized
def test_a_finished_run_can_be_saved_narrower_and_keeps_its_weights(go, tmp_path, flags):
    first = go(steps=2, **flags)
    wide, metrics = load_file(first.out / "model/model.safetensors"), first.metrics
    for _ in range(2):
        assert go("--resume", steps=2, save_type="source", **flags).metrics == metrics
    assert "is finished" in go("--resume", steps=2, **flags).result.stderr
    narrow = load_file(first.out / "model/model.safetensors")
    assert all(torch.equal(narrow[name], wide[name].bfloat16()) for name in wide)
    assert AutoConfig.from_pretrained(first.out / "model").dtype == torch.bfloat16
    widened = go("--resume", steps=2, save_type="fp32", **flags).result
    if "save_every" not in flags:
        assert widened.returncode == 2 and "no checkpoint has its weights whole" in widened.stderr
    kept = load_file(
        first.out / ("model" if "save_every" in flags else "earlier-model") / "model.safetensors"
    )
    assert all(torch.equal(kept[name], wide[name]) for name in wide)


GOOD = {"prompt_ids": [1, 2], "response_ids": [3, 4], "advantage": 1}
BAD = GOOD | {"old_logprobs": [-9999, -5], "advantage": -1}


@pytest.mark.parametrize("ranks", few([{"cp": 3}], [{}, {"dp": 2, "mpi": 4}]), ids=str)
@pytest.mark.sanitized
def test_a_bad_step_names_its_record_and_leaves_the_step_before(go, tmp_path, ranks):
    flags = {"data": [*[GOOD] * 5, BAD, GOOD], "objective": "grpo", "seq_len": 4} | ranks
    stopped = go("--no-shuffle", steps=7, **flags).result
    assert stopped.returncode == 1 and ".jsonl:6: " in stopped.stderr and "--lr" not in stopped.stderr
    assert "the checkpoint of step 5 is whole" in stopped.stderr
    whole = go("--no-shuffle", steps=5, out=tmp_path / "whole", **flags)
    assert go("--no-shuffle", "--resume", steps=5, **flags).weights == whole.weights
    skipping = go("--no-shuffle", "--resume", "--skip-bad-steps", steps=7, **flags)
    assert [line.get("skipped", False) for line in skipping.metrics] == [False] * 5 + [True, False]
    assert all(
        tensor.isfinite().all() for tensor in load_file(skipping.out / "model/model.safetensors").values()
    )


def start(*words, **options):
    return subprocess.Popen([PROGRAM, *map(str, words)], stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("spoilt", ["data", "eval_data"])
def test_bad_data_that_is_found_late_leaves_the_last_step(base, tmp_path, spoilt):
    data = oracle.write_records(tmp_path / "a.jsonl", RECORDS)
    assert not run(
        "tokenize", "--model", base, "--data", data, "--format", "megatron", "--out", tmp_path / "a.bin"
    ).returncode
    flags = {
        "model": base,
        "data": data,
        "eval_data": data,
        "eval_every": 1,
        "out": tmp_path / "run",
        "cp": 2,
    }
    process = start("train", *as_words(flags | {spoilt: tmp_path / "a.bin", "seq_len": 32, "steps": 10**6}))
    while "eval loss" not in process.stderr.readline():
        assert process.poll() is None
    with (tmp_path / "a.bin").open("r+b") as file:
        file.write(b"\xff\xff")
    assert "outside this model's vocabulary" in process.communicate(timeout=60)[1]
    done = len((tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert os.listdir(tmp_path / "run/checkpoints") == [f"step-{done:08}"]


@pytest.mark.parametrize("closed", ["pipe", "descriptor"])
def test_a_run_goes_on_when_nobody_reads_its_messages(go, base, tmp_path, closed):
    whole = go(steps=3, cp=2)
    reader, writer = os.pipe()
    os.close(reader)
    words = [PROGRAM, "train", "--config", whole.out / "settings.json", "--out", tmp_path / "again"]
    close = (lambda: [os.close(number) for number in range(3)]) if closed == "descriptor" else None
    assert subprocess.run(words, stdout=writer, stderr=writer, preexec_fn=close).returncode == 0
    assert (tmp_path / "again/model/model.safetensors").read_bytes() == whole.weights
    assert len([*map(json.loads, (tmp_path / "again/metrics.jsonl").read_text().splitlines())]) == 3


def test_a_long_run_keeps_one_recent_checkpoint_by_itself(go):
    training = go(steps=3, cp=2, save_minutes=1e-9)
    assert training.result.stderr.count("checkpoints/step-") == 3
    assert os.listdir(training.out / "checkpoints") == ["step-00000003"]


@pytest.mark.sanitized
def test_files_that_a_user_added_or_edited_are_kept(go):
    first = go(steps=2, save_every=1)
    model, checkpoints = first.out / "model", first.out / "checkpoints"
    mine = {
        model / "README.md": "card",
        model / "chat_template.jinja": "edited",
        model / "onnx/.hidden": "export",
        first.out / "notes.0123456789abcdef.incomplete": "unfinished",
    }
    for path, text in (mine | {checkpoints / "step-00000001/.scores": "good"}).items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    oracle.edit_config(model, my_setting=1)
    (checkpoints / "step-00000002/chat_template.jinja").write_text("edited")
    before = first.weights
    assert go("--resume", steps=4, save_every=1, keep=1).weights != before
    assert {path: path.read_text() for path in mine} == mine
    assert json.loads((model / "earlier-config.json").read_text())["my_setting"] == 1
    assert sorted(os.listdir(checkpoints)) == ["step-00000001.kept", "step-00000002.kept", "step-00000004"]
    assert [path.name for path in (checkpoints / "step-00000001.kept").rglob("*") if path.is_file()] == [
        ".scores"
    ]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_an_interrupted_command_leaves_nothing(base, tmp_path, number):
    data = oracle.write_records(tmp_path / "a.jsonl", RECORDS * 3000)
    words = ["score", "--model", base, "--data", data, "--out", tmp_path / "out/scores.jsonl"]
    process = start(*words, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    while not list(tmp_path.glob("out/*")):
        assert process.poll() is None
        time.sleep(0.002)
    process.send_signal(number)
    assert process.wait(timeout=60) == -number and os.listdir(tmp_path / "out") == []


def test_a_runs_settings_repeat_it_with_its_trace_and_gradients(go, tmp_path):
    first = go(trace=tmp_path / "run/trace.json", save_gradients=tmp_path / "gradients")
    before = sorted(os.listdir(first.out))
    assert run("train", "--config", first.out / "settings.json", "--out", tmp_path / "again").returncode == 0
    assert sorted(os.listdir(first.out)) == sorted(os.listdir(tmp_path / "again")) == before
    assert (tmp_path / "gradients.1").read_bytes() == (tmp_path / "gradients").read_bytes()


@pytest.mark.sanitized
def test_the_saved_folder_has_the_sources_templates_and_nothing_private(go, base):
    training = go(steps=1, save_every=1)
    assert len(go("--resume", steps=2, model=training.out / "checkpoints/step-00000001", keep=1).metrics) == 2
    for folder in ("model", "checkpoints/step-00000002"):
        assert AutoTokenizer.from_pretrained(training.out / folder).chat_template == TEMPLATES
    assert set(os.listdir(base)) - set(os.listdir(training.out / "model")) == {"notes.txt"}


def test_a_model_is_saved_with_the_template_that_its_chats_were_prepared_with(go):
    training = go(
        data=[RECORDS[0] | {"chat_template": "mine {{ messages }}"}, RECORDS[1] | {"chat_template": "qwen"}]
    )
    assert set(AutoTokenizer.from_pretrained(training.out / "model").chat_template.values()) == {
        "mine {{ messages }}"
    }


def lengths_of(training):
    folder = training.out / "model"
    assert training.metrics
    cut = json.loads((folder / "tokenizer.json").read_text())["truncation"]["max_length"]
    assert cut == AutoTokenizer.from_pretrained(folder).model_max_length
    return AutoConfig.from_pretrained(folder).max_position_embeddings, AutoTokenizer.from_pretrained(
        folder
    ).model_max_length


@pytest.mark.parametrize(
    ("flags", "length"),
    [
        ({"rope_scaling": "yarn:4"}, 256),
        ({"data": oracle.random_records(90), "seq_len": 100}, 90),
        ({"seq_len": 100}, 64),
    ],
)
def test_config_and_tokenizer_have_the_length_that_training_gave(go, flags, length):
    assert lengths_of(go(**flags)) == (length, length)


@pytest.mark.parametrize("seq_len", [64, 150])
def test_a_second_scaling_counts_from_the_unscaled_length(go, tmp_path, seq_len):
    first = go(rope_scaling="linear:2", seq_len=seq_len).out / "model"
    for scaling, length in [("linear:4", 256), ("yarn:8", 512), ("none", 64)]:
        assert lengths_of(go(model=first, rope_scaling=scaling, out=tmp_path / scaling)) == (length, length)


def chat(*answers):
    ids, labels = [], []
    for answer in answers:
        ids += [5, 6, END_OF_TURN, *answer]
        labels += [-100] * 3 + answer
    return {"input_ids": ids, "labels": labels}


TURNS = [[7, THINK, 8, END_OF_TURN], [9, THINK, 46, END_OF_TURN]]


@pytest.mark.parametrize(
    ("data", "removed", "stops"),
    [
        ([chat(*TURNS)], [], [END_OF_TEXT, END_OF_TURN]),
        ([chat([*TURNS[0], 10], [*TURNS[1], 10], [7, THINK])], [], [END_OF_TEXT, END_OF_TURN]),
        ([{"text": "a<|im_end|>\nb</think>c<|im_end|>\n"}], [], [END_OF_TEXT, END_OF_TURN]),
        ([chat([*TURNS[0], 10, 10])], [], [END_OF_TEXT, END_OF_TURN]),
        ([chat([*TURNS[0], 10, END_OF_TEXT])], [], [END_OF_TEXT, END_OF_TURN]),
        ([chat([7, THINK, 65], [8, THINK, END_OF_TEXT])], [], END_OF_TEXT),
        ([chat(*TURNS)], ["generation_config.json"], [END_OF_TEXT, END_OF_TURN]),
        ([chat(*TURNS)], ["tokenizer.json", "tokenizer_config.json"], [END_OF_TEXT, END_OF_TURN]),
        ([chat([7, 46], [THINK, 8, 9, 46], [7, 8, END_OF_TEXT])], [], END_OF_TEXT),
    ],
)
def test_the_model_stops_where_its_answers_ended(go, base, tmp_path, data, removed, stops):
    model = shutil.copytree(base, tmp_path / "model", ignore=shutil.ignore_patterns(*removed))
    saved = go(model=model, data=data).out / "model"
    assert oracle.load(saved).generation_config.eos_token_id == stops
    assert (
        "generation_config.json" in removed or GenerationConfig.from_pretrained(saved).eos_token_id == stops
    )


EARLIEST = ["--no-dropout", "--no-adapter", "--tokenizer-json-only", "--conventions", "1"]
LATER_SETTINGS = [flag[2:] for flag in EARLIEST] + ["split", "group-by", "save-minutes", "skip-bad-steps"]


def as_the_first_release_wrote_it(out):
    (folder,) = (out / "checkpoints").iterdir()
    state, sums = (json.loads((folder / name).read_text()) for name in ("state.json", "checksums.json"))
    state["settings"] = {
        name: value for name, value in state["settings"].items() if name not in LATER_SETTINGS
    }
    (out / "settings.json").write_text(json.dumps(state["settings"]))
    (folder / "state.json").write_text(json.dumps(state))
    sums["state.json"] = f"{zlib.crc32(json.dumps(state).encode()):08x}"
    (folder / "checksums.json").write_text(json.dumps(sums))
    return state


@pytest.mark.parametrize("mpi", few([0], [2]))
@pytest.mark.sanitized
def test_a_run_of_the_first_release_resumes_with_the_settings_that_it_had(go, tmp_path, mpi):
    """The fingerprint is what that release gives for this folder, which is read otherwise today."""
    model = write_model(tmp_path / "model")
    oracle.make_model(
        model,
        vocab_size=256,
        attention_dropout=0.3,
        max_position_embeddings=128,
        rope_scaling={"rope_type": "linear", "factor": 2.0},
    )
    (tmp_path / "data").mkdir()
    (tmp_path / "data/README.md").write_text("A card")
    (tmp_path / "data/test.csv").write_text("text\na\n")
    marked = RECORDS[0] | {"loss_mask": [0] * 30, "seq_lengths": [10, 20], "weight": 0}
    oracle.write_records(tmp_path / "data/train.jsonl", [marked, BAD | {"env_mask": [0, 1]}])
    flags = {"model": model, "data": tmp_path / "data", "rope_scaling": "yarn:4", "seq_len": 32, "mpi": mpi}
    whole = go(*EARLIEST, steps=4, out=tmp_path / "whole", **flags)
    state = as_the_first_release_wrote_it(go(*EARLIEST, steps=2, save_every=2, **flags).out)
    assert state["sources"][0]["fingerprint"] == "260ddb9951ef17e3"
    assert len(go("--resume", steps=3, **flags).metrics) == 3
    resumed = go("--resume", steps=4, **flags)
    assert (resumed.untimed, resumed.weights) == (whole.untimed, whole.weights)
    refused = go("--resume", steps=5, conventions=2, objective="lm", **flags).result
    assert refused.returncode == 2 and "--conventions is 2" in refused.stderr
