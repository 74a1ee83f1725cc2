"""Models by hub name, from a loopback server, through the cache that huggingface_hub uses."""

import fcntl
import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import oracle
import pytest
from byte_model import FILES, encoded
from loopback_hub import MODEL, Hub, Storage
from program import FULL, assert_fails, few, records, run

pytestmark = pytest.mark.sanitized

IN_CACHE = "models--some-org--tiny.model"
TOKEN = "hf_madeUpForThisTest"


@pytest.fixture
def hub():
    server = Hub(dict(FILES))
    yield server
    server.stop()


@pytest.fixture
def storage(hub):
    hub.storage = Storage(hub.files)
    yield hub.storage
    hub.storage.stop()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / ".cache/huggingface/hub"


@pytest.fixture
def ringspan(tmp_path, hub):
    """Runs in a home of its own, with none of the user's hub settings."""
    unset = {
        name: None for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_", "XDG_"))
    }
    own = {"HOME": tmp_path, "HF_ENDPOINT": hub.url, "no_proxy": "*"}
    return lambda *words, mpi=0, **env: run(*words, mpi=mpi, env=unset | own | env)


@pytest.fixture
def tokenize(tmp_path, ringspan):
    data = tmp_path / "data.txt"
    data.write_text("hi")
    return lambda model=MODEL, **env: ringspan("tokenize", "--model", model, "--data", data, **env)


@pytest.fixture
def score(tmp_path, ringspan, hub, tiny):
    """The hub then has a whole model."""
    hub.files |= {path.name: path.read_bytes() for path in tiny.iterdir()}
    data = oracle.write_records(tmp_path / "ids.jsonl", oracle.random_records(9))
    return lambda model=MODEL, **env: ringspan("score", "--model", model, "--data", data, **env)


def assert_works(result):
    assert records(result) == encoded("hi")


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


def test_only_the_files_needed_are_downloaded_and_from_one_commit(tokenize, hub):
    hub.files["model.safetensors"] = b"weights"
    assert_works(tokenize())
    assert hub.downloads() == ["config.json", "tokenizer.json"]
    assert all(f"/resolve/{hub.commit}/" in path for _, path, _ in hub.requests[1:])


def test_a_cached_model_costs_one_request(tokenize, hub):
    assert_works(tokenize())
    hub.requests.clear()
    assert_works(tokenize())
    assert [method for method, _, _ in hub.requests] == ["HEAD"]


def test_a_new_commit_downloads_only_what_changed(tokenize, hub, cache):
    assert_works(tokenize())
    hub.requests.clear()
    hub.commit, hub.files["config.json"] = "2" * 40, b'{"vocab_size": 10}'
    assert_fails(tokenize(), "vocabulary (10)")
    assert hub.downloads() == ["config.json"]
    assert (cache / IN_CACHE / "refs/main").read_text() == hub.commit


def test_huggingface_hub_reads_our_cache(tokenize, cache):
    assert_works(tokenize())
    for name, content in FILES.items():
        path = huggingface_hub.hf_hub_download(MODEL, name, cache_dir=cache, local_files_only=True)
        assert Path(path).read_bytes() == content
    missing = huggingface_hub.try_to_load_from_cache(MODEL, "vocab.json", cache_dir=cache)
    assert missing is huggingface_hub._CACHED_NO_EXIST
    scanned = huggingface_hub.scan_cache_dir(cache)
    assert not scanned.warnings and scanned.size_on_disk == sum(map(len, FILES.values()))


def test_we_read_huggingface_hubs_cache(tokenize, hub, cache):
    for name in FILES:
        huggingface_hub.hf_hub_download(MODEL, name, cache_dir=cache, endpoint=hub.url, token=False)
    hub.requests.clear()
    assert_works(tokenize(HF_HUB_OFFLINE="True"))
    assert hub.requests == []
    assert_works(tokenize())
    assert hub.downloads() == []


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"HF_HUB_CACHE": "~/a", "HF_HOME": "~/b"}, "a"),
        ({"HF_HOME": "~/b", "XDG_CACHE_HOME": "~/c"}, "b/hub"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": "~/c d"}, "c d/huggingface/hub"),
    ],
)
def test_the_environment_places_the_cache(tokenize, tmp_path, variables, place):
    assert_works(tokenize(**variables))
    assert (tmp_path / place / IN_CACHE / "refs/main").exists()


def test_offline_without_a_cached_copy_says_so(tokenize, hub):
    assert_fails(tokenize(HF_HUB_OFFLINE=1), MODEL, "HF_HUB_OFFLINE")
    assert hub.requests == []


@pytest.mark.parametrize("outage", ["error", "silence", "closed"])
def test_the_cache_serves_when_the_hub_is_down(tokenize, hub, outage):
    assert_works(tokenize())
    hub.failure = 503
    if outage != "error":
        hub.shutdown()
    if outage == "closed":
        hub.server_close()
    result = tokenize(HF_HUB_ETAG_TIMEOUT=1)
    assert_works(result)
    assert f"using the cached {MODEL}" in result.stderr


@pytest.mark.parametrize(
    ("failure", "phrase", "code"),
    [(401, "HF_TOKEN", 2), (403, "gated", 2), (404, "no such model", 2), (503, 503, 1)],
)
def test_a_refusal_is_explained(tokenize, hub, cache, failure, phrase, code):
    hub.failure = failure
    assert_fails(tokenize(), MODEL, phrase, code=code)
    assert not cache.exists()


@pytest.mark.parametrize("name", ["./gone", "/gone/model", "a/b/c", "a/..", "a b", "a/b?c", "a--b"])
def test_a_name_that_no_hub_model_has_is_not_asked_for(tokenize, hub, name):
    assert_fails(tokenize(name), name, "neither a folder nor a hub name")
    assert hub.requests == []


def test_a_renamed_model_is_followed(tokenize):
    assert_works(tokenize("old/name"))


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_alone(tokenize, hub, storage, cache, source):
    cache.parent.mkdir(parents=True)
    (cache.parent / "token").write_text(f"{TOKEN}\n" if source == "file" else "outranked")
    result = tokenize(HF_TOKEN=TOKEN if source == "variable" else None)
    assert_works(result)
    assert {headers["Authorization"] for _, _, headers in hub.requests} == {f"Bearer {TOKEN}"}
    assert {headers["Authorization"] for _, _, headers in storage.requests} == {None}
    assert TOKEN not in result.stderr


def test_a_malformed_token_is_neither_sent_nor_shown(tokenize, hub):
    result = tokenize(HF_TOKEN=f"{TOKEN}\nsecond line")
    assert_fails(result, "HF_TOKEN")
    assert TOKEN not in result.stderr and hub.requests == []


def test_a_cut_download_resumes(tokenize, storage):
    storage.cut_after = 1000
    assert_works(tokenize())
    ranges = [headers["Range"] for _, path, headers in storage.requests if "/tokenizer.json" in path]
    assert ranges == [None, *(f"bytes={start}-" for start in range(1000, len(FILES["tokenizer.json"]), 1000))]


def test_a_server_may_ignore_the_range(tokenize, storage):
    content, storage.honours_ranges = FILES["tokenizer.json"], False
    storage.hiccups["GET", "tokenizer.json"] = [(200, {"Content-Length": len(content)}, content[:1000])]
    assert_works(tokenize())


def test_an_update_that_fails_leaves_the_old_snapshot_in_use_and_the_next_run_goes_on(
    tokenize, hub, storage, cache
):
    assert_works(tokenize())
    hub.commit, hub.files["tokenizer.json"] = "2" * 40, FILES["tokenizer.json"] + b" "
    storage.cut_after, hub.hiccups["GET", "tokenizer.json"] = 1000, [None, (410, {}, b"")]
    assert_fails(tokenize(), "tokenizer.json", code=1)
    assert_works(tokenize(HF_HUB_OFFLINE=1))
    storage.cut_after, storage.requests = None, []
    assert_works(tokenize())
    assert [headers["Range"] for _, _, headers in storage.requests] == ["bytes=1000-"]
    snapshot = cache / IN_CACHE / "snapshots" / hub.commit
    assert (snapshot / "tokenizer.json").read_bytes() == hub.files["tokenizer.json"]
    assert not list(cache.rglob("*.partial"))


@pytest.mark.parametrize("left", [b"<html>", FILES["tokenizer.json"], FILES["tokenizer.json"] * 2], ids=len)
def test_what_an_earlier_run_left_is_not_trusted(tokenize, cache, left):
    blob = cache / IN_CACHE / "blobs" / hashlib.sha256(FILES["tokenizer.json"]).hexdigest()
    blob.parent.mkdir(parents=True)
    blob.with_suffix(".partial").write_bytes(left)
    assert_works(tokenize())
    assert blob.read_bytes() == FILES["tokenizer.json"] and not list(cache.rglob("*.partial"))


def test_another_processs_partial_file_is_left_alone(tokenize, cache):
    blob = cache / IN_CACHE / "blobs" / hashlib.sha256(FILES["tokenizer.json"]).hexdigest()
    blob.parent.mkdir(parents=True)
    with blob.with_suffix(".partial").open("wb") as theirs:
        fcntl.flock(theirs, fcntl.LOCK_EX)
        assert_works(tokenize())
        theirs.write(b"a page of error")
    assert blob.read_bytes() == FILES["tokenizer.json"]


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        ({"X-Linked-Size": 5}, "announced 5 bytes and sent more"),
        ({"X-Linked-Size": 500}, "announced 500 bytes and sent fewer"),
        ({"X-Linked-Etag": '"../../outside"'}, "cannot name a file"),
        ({"X-Repo-Commit": ".."}, "cannot name a file"),
        ({"X-Repo-Commit": None}, "HF_ENDPOINT"),
        ({"Location": f"/{MODEL}/resolve/main/config.json"}, "redirects do not end"),
    ],
)
def test_a_wrong_reply_puts_nothing_in_the_cache(tokenize, hub, storage, tmp_path, overrides, phrase):
    hub.overrides = overrides
    assert_fails(tokenize(), phrase, code=1)
    assert files_in(tmp_path) == ["data.txt"]


def test_only_large_downloads_show_progress(tokenize, hub):
    hub.files["tokenizer.json"] += b" " * 2_000_000
    assert tokenize().stderr == f"ringspan: downloading {MODEL}/tokenizer.json: 0 of 2 MB\n"


def test_several_processes_download_at_once(tokenize, hub, cache):
    hub.files["tokenizer.json"] += b" " * 2_000_000
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(tokenize, [MODEL] * 4):
            assert_works(result)
    assert len(files_in(cache / IN_CACHE / "blobs")) == len(FILES)
    assert not [*cache.rglob("*.incomplete"), *cache.rglob("*.partial")]


@pytest.mark.parametrize("code", few([429, 503], [408, 500, 502, 504]))
def test_a_busy_hub_is_asked_again(score, hub, storage, tiny, code):
    for server, *request in [
        (hub, "HEAD", "config.json"),
        (hub, "HEAD", "tokenizer_config.json"),
        (hub, "GET", "additional_chat_templates"),
        (hub, "GET", "model.safetensors"),
        (storage, "GET", "tokenizer.json"),
    ]:
        server.hiccups[tuple(request)] = [(code, {"Retry-After": 0}, b"busy")] * 5
    assert records(score()) == records(score(tiny))
    assert not any((hub.hiccups | storage.hiccups).values())


@pytest.mark.parametrize(
    ("reply", "seconds"),
    [
        ((429, {"RateLimit": '"resolvers";r=0;t=0', "Retry-After": 0}, b""), 1),
        ((429, {"Retry-After": 2}, b""), 2),
    ],
    ids=["RateLimit", "Retry-After"],
)
def test_the_wait_is_as_long_as_the_hub_asks(tokenize, hub, reply, seconds):
    hub.hiccups["HEAD", "config.json"], start = [reply], time.monotonic()
    result = tokenize()
    assert_works(result)
    assert time.monotonic() - start > seconds and f"HTTP 429; retry 1 of 5 in {seconds} s" in result.stderr


@pytest.mark.skipif(not FULL, reason="seconds")
def test_a_wait_does_not_count_as_a_blocked_mpi_rank(score, ringspan, hub):
    hub.hiccups["HEAD", "config.json"] = [(429, {"Retry-After": 3}, b"")]
    assert ringspan("verify", "--model", MODEL, "--timeout", 1, mpi=3).stdout.endswith("ok\n")


def test_a_wait_of_hours_is_not_begun(tokenize, hub):
    hub.hiccups["HEAD", "config.json"] = [(429, {"Retry-After": 86400}, b"")]
    assert_fails(tokenize(), "try again in 86400 s", code=1)


def test_a_lost_connection_is_made_again_after_a_wait(tokenize, hub):
    hub.hiccups["HEAD", "tokenizer.json"] = [(None, {}, b"")]
    result = tokenize()
    assert_works(result)
    assert "retry 1 of 5 in 1 s" in result.stderr


@pytest.mark.parametrize("code", [400, 401, 403, 410])
def test_an_address_that_expires_is_resolved_again(tokenize, storage, code):
    storage.cut_after = 1000
    storage.hiccups["GET", "tokenizer.json"] = [None, (code, {"Retry-After": 0}, b"expired")]
    assert_works(tokenize())
    addresses = [path for _, path, _ in storage.requests]
    assert len(set(addresses)) == len(addresses)


def test_a_busy_hub_is_waited_for_when_the_cache_lacks_the_weights(ringspan, score, hub):
    assert ringspan("plan", "--model", MODEL, "--tokens", 64, "--cp", 3).returncode == 0
    hub.hiccups["HEAD", "config.json"] = [(503, {"Retry-After": 0}, b"")]
    assert records(score())


def test_only_a_commit_with_all_that_the_last_had_is_used_offline(tokenize, score, ringspan, hub, cache):
    before, config = records(score()), json.loads(hub.files["config.json"])
    hub.commit, hub.files["config.json"] = "2" * 40, json.dumps(config | {"vocab_size": 256}).encode()
    hub.files["model.safetensors"] += b" "
    hub.hiccups["GET", "model.safetensors"] = [(410, {}, b"")]
    assert_fails(score(), "model.safetensors", code=1)
    assert_works(tokenize())
    assert ringspan("plan", "--model", MODEL, "--tokens", 64, "--cp", 3).returncode == 0
    assert records(score(HF_HUB_OFFLINE=1)) == before

    hub.commit, hub.files["config.json"] = "3" * 40, json.dumps(config | {"rms_norm_eps": 1}).encode()
    hub.files["model.safetensors"] = hub.files["model.safetensors"][:-1]
    assert records(score()) == records(score(HF_HUB_OFFLINE=1)) != before


def test_an_interrupted_download_leaves_no_tokenizer_without_its_config(tokenize, ringspan, hub):
    hub.files |= {
        "config.json": b'{"hidden_size": 8, "num_attention_heads": 2}',
        "tokenizer_config.json": b"{}",
    }
    assert ringspan("plan", "--model", MODEL, "--tokens", 64, "--cp", 3).returncode == 0
    hub.hiccups["GET", "tokenizer_config.json"] = [(410, {}, b"")]
    assert_fails(tokenize(), "tokenizer_config.json", code=1)
    assert_fails(tokenize(HF_HUB_OFFLINE=1), "tokenizer.json")


def test_a_snapshot_that_is_known_to_be_partial_is_refused_offline(tokenize, hub, cache):
    for name in FILES:
        huggingface_hub.hf_hub_download(MODEL, name, cache_dir=cache, endpoint=hub.url, token=False)
    tree = cache / IN_CACHE / "trees" / f"{hub.commit}.json"
    tree.parent.mkdir()
    listed = {name: {"size": 1} for name in [*FILES, "README.md", "merges.txt"]}
    tree.write_text(json.dumps({"format_version": 1, "files": listed}))
    assert_works(tokenize(HF_HUB_OFFLINE=1))
    tree.write_text(json.dumps({"format_version": 1, "files": listed | {"added_tokens.json": {"size": 1}}}))
    assert_fails(tokenize(HF_HUB_OFFLINE=1), "lacks added_tokens.json", "HF_HUB_OFFLINE")


def test_chat_templates_come_with_the_model(score, hub, cache):
    names = ["chat_template.jinja", "additional_chat_templates/tool use.jinja", "generation_config.json"]
    hub.files |= {name: json.dumps({"is": name}).encode() for name in names}
    assert records(score())
    for name in names:
        path = huggingface_hub.hf_hub_download(MODEL, name, cache_dir=cache, local_files_only=True)
        assert Path(path).read_bytes() == hub.files[name]


def test_a_cached_model_without_further_templates_is_not_listed_again(score, hub):
    assert records(score())
    hub.requests.clear()
    assert records(score()) and len(hub.requests) == 1


def test_the_weights_that_the_config_names_are_downloaded(score, hub, tiny):
    config = json.loads(hub.files["config.json"]) | {"transformers_weights": "new.safetensors"}
    hub.files |= {
        "config.json": json.dumps(config).encode(),
        "new.safetensors": hub.files["model.safetensors"],
    }
    hub.files["model.safetensors"] = b"stale"
    assert records(score()) == records(score(tiny))
    assert "model.safetensors" not in hub.downloads()


def test_an_adapter_or_its_base_may_be_on_the_hub(score, hub, tiny, tmp_path):
    adapter = oracle.make_adapter(tmp_path / "adapter", tiny)
    expected = records(score(adapter))
    files = {path.name: path.read_bytes() for path in adapter.iterdir()}
    oracle.edit_config(adapter, "adapter_config.json", base_model_name_or_path=MODEL)
    assert records(score(adapter)) == expected != records(score())
    hub.commit, hub.files = "2" * 40, files
    assert records(score()) == records(score(HF_HUB_OFFLINE=1)) == expected
