"""Resolving and downloading models, against a mock hub on loopback."""

import dataclasses
import fcntl
import json
import random
import subprocess
import time
from pathlib import Path

import pytest

from tests.services.hub.mock_hub import PAGE_SIZE, REPO, MockHub, Reply, sha256
from tests.support.commands import FREE_PORTS, error_of
from tests.support.server import baton_binary

WEIGHTS = random.Random(0).randbytes(300_000)
TEXT_FILES = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b"{}",
    "chat_template.jinja": b"",
}
NEEDED = {**TEXT_FILES, "model.safetensors": WEIGHTS}
UNNEEDED = {"README.md": b"#", "pytorch_model.bin": b"1", "onnx/model.safetensors": b"2"}


@pytest.fixture
def hub():
    with MockHub() as mock:
        mock.publish({**NEEDED, **UNNEEDED})
        yield mock


class Client:
    """Runs hub_tool with an environment of its own, which names the mock as the only hub."""

    def __init__(self, hub: MockHub, home: Path):
        self.environment = {"HF_ENDPOINT": hub.url, "HOME": str(home)}
        self.cache = home / ".cache/huggingface/hub"
        self.repo = self.cache / "models--acme--tiny"
        self.progress = []

    def start(self, *flags: str, model: str = REPO, **environment: str) -> subprocess.Popen:
        tool = baton_binary().parents[1] / "test-bin/hub_tool"
        environment = {**self.environment, **environment}
        return subprocess.Popen([tool, model, *flags], env=environment, stdout=subprocess.PIPE)

    def finish(self, process: subprocess.Popen) -> dict:
        with process:
            *self.progress, result = (json.loads(line) for line in process.stdout)
        return result

    def resolve(self, *flags: str, **settings: str) -> Path:
        result = self.finish(self.start(*flags, **settings))
        assert result["code"] == "OK", result
        return Path(result["folder"])

    def error(self, *flags: str, **settings: str) -> str:
        return "{code}: {message}".format(**self.finish(self.start(*flags, **settings)))


@pytest.fixture
def client(hub, tmp_path):
    return Client(hub, tmp_path / "my home")


def contents(folder: Path) -> dict[str, bytes]:
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def weight_ranges(hub: MockHub) -> list[str | None]:
    return [request.headers.get("Range") for request in hub.requests if request.to_storage]


def tamper_with_weights(hub: MockHub, **changes) -> None:
    hub.tamper = lambda request, reply: (
        dataclasses.replace(reply, **changes) if request.to_storage else reply
    )


def sharded(*shards: str) -> dict[str, bytes]:
    index = {"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}}
    files = {shard: shard.encode() for shard in shards}
    return {**TEXT_FILES, **files, "model.safetensors.index.json": json.dumps(index).encode()}


def test_fetches_what_serving_needs_and_then_needs_no_network(hub, client):
    folder = client.resolve()
    assert folder == client.repo / "snapshots" / hub.refs["main"]
    assert contents(folder) == NEEDED
    assert (folder / "model.safetensors").readlink() == Path("../../blobs") / sha256(WEIGHTS)
    finished = [p["file"] for p in client.progress if p["done"] == p["total"]]
    assert sorted(finished) == sorted(NEEDED)

    hub.requests.clear()
    assert client.resolve() == folder
    assert client.resolve(model=f"{REPO}@{hub.refs['main']}") == folder
    assert hub.requests == []


def test_fetches_only_the_shards_that_the_index_names(hub, client):
    files = sharded("model-1.safetensors", "more/part #2.safetensors")
    hub.publish({**files, "consolidated.safetensors": b"the same again"})
    assert contents(client.resolve()) == files


def test_fetches_a_lone_safetensors_file_of_any_name(hub, client):
    files = {**TEXT_FILES, "gptq_model-4bit-128g.safetensors": WEIGHTS}
    hub.publish({**files, **UNNEEDED, "adapter_model.safetensors": b"3", "tiny.gguf": b"4"})
    assert contents(client.resolve()) == files
    hub.requests.clear()
    assert client.resolve() == client.resolve(HF_HUB_OFFLINE="1")
    assert hub.requests == []

    for names in [["adapter_model"], ["model-00001-of-00002"], ["4bit", "8bit"]]:
        hub.publish(TEXT_FILES | {f"{name}.safetensors": b"5" for name in names})
        assert "or model.safetensors" in client.error("--refresh"), names


def test_weights_can_come_later(client):
    assert contents(client.resolve("--no-weights")) == TEXT_FILES
    assert "HF_HUB_OFFLINE" in client.error(HF_HUB_OFFLINE="1")
    assert contents(client.resolve()) == NEEDED


def test_only_a_refresh_moves_to_a_new_commit_and_only_once_it_is_whole(hub, client):
    old = client.resolve()
    hub.publish({**NEEDED, "model.safetensors": b"new"})
    tamper_with_weights(hub, status=500)
    assert client.error("--refresh").startswith("UNAVAILABLE")
    assert client.resolve() == old
    tamper_with_weights(hub)
    new = client.resolve("--refresh")
    assert (new / "model.safetensors").read_bytes() == b"new"
    assert client.resolve() == new


def test_a_refresh_repairs_a_damaged_cache(client):
    folder = client.resolve()
    (folder / "model.safetensors").write_bytes(WEIGHTS[:10])
    (folder / "config.json").resolve().unlink()
    assert contents(client.resolve("--refresh")) == NEEDED


def test_revisions(hub, client):
    commit = hub.publish(NEEDED, "refs/pr/1")
    assert client.resolve("--revision=refs/pr/1").name == commit
    assert client.resolve(model=f"{REPO}@refs/pr/1", HF_HUB_OFFLINE="true").name == commit
    assert client.error("--revision=v9") == f"NOT_FOUND: {REPO} has no revision v9"
    assert "contradicts" in client.error("--revision=v1", model=f"{REPO}@v2")


def test_local_paths_and_bad_names_never_reach_the_hub(hub, client, tmp_path):
    assert client.resolve(model=str(tmp_path)) == tmp_path
    assert "has no revision" in client.error("--revision=v1", model=str(tmp_path))
    for model in ["", "./gone", str(tmp_path / "gone"), "a/b/c", "a/..", "a--b/c", "a b"]:
        assert client.error(model=model).startswith("NOT_FOUND: there is no folder"), model
    assert "there is no file 'gone.gguf'" in client.error(model="gone.gguf")
    assert "cannot be a URL" in client.error(model=f"{hub.url}/{REPO}")
    assert "not a valid revision" in client.error("--revision=../../x")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("variable", "below"),
    [("HF_HUB_CACHE", "."), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")],
)
def test_cache_location(client, tmp_path, variable, below):
    assert client.resolve(**{variable: "~/there"}).parents[2] == tmp_path / "my home/there" / below


def test_huggingface_hub_reads_our_cache(hub, client):
    import huggingface_hub

    folder = client.resolve()
    found = huggingface_hub.snapshot_download(
        REPO, cache_dir=client.cache, endpoint=hub.url, token=False, local_files_only=True
    )
    assert Path(found) == folder
    scan = huggingface_hub.scan_cache_dir(client.cache)
    assert scan.warnings == []
    assert scan.size_on_disk == sum(len(data) for data in NEEDED.values())


def test_we_read_the_cache_of_huggingface_hub(hub, client):
    import huggingface_hub

    folder = huggingface_hub.snapshot_download(
        REPO, cache_dir=client.cache, endpoint=hub.url, token=False, allow_patterns=list(NEEDED)
    )
    hub.requests.clear()
    assert client.resolve() == Path(folder)
    assert hub.requests == []


def test_a_snapshot_that_may_lack_files_serves_when_the_hub_is_down(hub, client):
    folder = client.resolve()
    (client.repo / ".no_exist").rename(client.repo / "forgotten")
    hub.requests.clear()
    hub.tamper = lambda *_: Reply(503)
    assert client.resolve() == folder
    assert len(hub.requests) == 5


@pytest.mark.parametrize(
    "refusal",
    [
        Reply(401, {"X-Error-Code": "GatedRepo"}),
        Reply(401),
        Reply(429, {"Retry-After": "200"}),
    ],
    ids=["gated", "private", "rationed"],
)
def test_such_a_snapshot_also_serves_at_once_when_the_hub_refuses(hub, client, refusal):
    folder = client.resolve()
    (client.repo / ".no_exist").rename(client.repo / "forgotten")
    hub.requests.clear()
    hub.tamper = lambda *_: refusal
    assert client.resolve() == folder
    assert len(hub.requests) == 1


def test_a_long_list_of_files_is_read_page_by_page(hub, client):
    hub.publish({f"samples/{i}.txt": b"" for i in range(2 * PAGE_SIZE)} | NEEDED)
    assert contents(client.resolve()) == NEEDED
    assert [r.to_storage for r in hub.requests if "/tree/" in r.path] == [False] * 3


def test_a_broken_connection_resumes_for_as_long_as_it_makes_progress(hub, client):
    tamper_with_weights(hub, cut_after=40_000)
    assert contents(client.resolve()) == NEEDED
    assert weight_ranges(hub) == [None, *(f"bytes={n}-" for n in range(40_000, 300_000, 40_000))]


def test_a_failed_download_is_invisible_and_the_next_run_resumes_it(hub, client):
    # This server also ignores ranges, so no try gets further than the first.
    tamper_with_weights(hub, status=200, body=WEIGHTS, cut_after=1000)
    assert client.error().startswith("UNAVAILABLE")
    assert not list(client.repo.glob("snapshots/*/model.safetensors"))
    tamper_with_weights(hub)
    assert contents(client.resolve()) == NEEDED
    assert weight_ranges(hub)[-1] == "bytes=1000-"


@pytest.mark.parametrize("kept", [b"wrong", WEIGHTS, WEIGHTS + b"!"], ids=len)
def test_any_leftover_ends_as_the_right_file(client, kept):
    (client.repo / "blobs").mkdir(parents=True)
    (client.repo / f"blobs/{sha256(WEIGHTS)}.incomplete").write_bytes(kept)
    assert contents(client.resolve()) == NEEDED
    assert not list(client.repo.glob("blobs/*.incomplete"))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("spoil", [bytes.swapcase, lambda body: body + b"!"], ids=["bits", "size"])
def test_wrong_bytes_never_reach_a_snapshot(hub, client, name, spoil):
    hub.tamper = lambda request, reply: (
        dataclasses.replace(reply, body=spoil(reply.body))
        if request.method == "GET" and request.path.endswith(name)
        else reply
    )
    assert client.error().startswith(f"DATA_LOSS: {name}")
    assert not list(client.repo.glob(f"snapshots/*/{name}"))


def test_passing_errors_are_retried(hub, client):
    failures = [Reply(429), Reply(502), Reply(503)]
    hub.tamper = lambda _, reply: failures.pop() if failures else reply
    assert contents(client.resolve()) == NEEDED


@pytest.mark.parametrize("headers", [{"RateLimit": '"api";r=0;t=0'}, {"Retry-After": "1"}], ids=str)
def test_a_rate_limit_is_waited_out(hub, client, headers):
    def ration(_, reply):
        arrivals.append(time.monotonic())
        return Reply(429, headers) if arrivals[-1] < arrivals[0] + 1 else reply

    arrivals = []
    hub.tamper = ration
    assert contents(client.resolve()) == NEEDED
    assert arrivals[1] >= arrivals[0] + 1


def test_a_rate_limit_that_is_too_long_or_not_reached_is_not_waited_for(hub, client):
    hub.tamper = lambda *_: Reply(429, {"RateLimit": '"api";r=0;t=86400'})
    assert "with HF_TOKEN set, it allows more" in client.error()
    assert len(hub.requests) == 1

    failures = [Reply(503, {"RateLimit": '"api";r=499;t=86400'})]
    hub.tamper = lambda _, reply: failures.pop() if failures else reply
    assert contents(client.resolve()) == NEEDED


def test_concurrent_pulls_wait_for_the_lock_and_download_once(hub, client):
    lock_path = client.cache / ".locks" / client.repo.name / f"{sha256(WEIGHTS)}.lock"
    lock_path.parent.mkdir(parents=True)
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        processes = [client.start() for _ in range(3)]
        for process in processes:
            reports = (json.loads(line) for line in process.stdout)
            assert any(r.get("waiting") and r["file"] == "model.safetensors" for r in reports)
        assert weight_ranges(hub) == []
    for process in processes:
        assert contents(Path(client.finish(process)["folder"])) == NEEDED
    assert weight_ranges(hub) == [None]


@pytest.mark.parametrize("from_file", [False, True])
def test_the_token_goes_to_the_hub_alone(hub, client, from_file):
    client.cache.mkdir(parents=True)
    (client.cache.parent / "token").write_bytes(b"\xef\xbb\xbfhf_file\r\n")
    client.resolve(HF_TOKEN="" if from_file else "hf_variable")
    token = "Bearer hf_file" if from_file else "Bearer hf_variable"
    sent = {(r.to_storage, r.headers.get("Authorization")) for r in hub.requests}
    assert sent == {(False, token), (True, None)}


@pytest.mark.parametrize("form", ["http://{other}", "//{other}", "http://{hub}@{other}"])
def test_no_redirect_takes_the_token_to_another_host(hub, client, form):
    with MockHub("127.0.0.2") as other:
        other.publish(NEEDED)
        hosts = {"hub": hub.url, "other": other.url}
        base = form.format(**{key: url.removeprefix("http://") for key, url in hosts.items()})
        hub.tamper = lambda request, _: Reply(307, {"Location": base + request.path})
        assert contents(client.resolve(HF_TOKEN="hf_secret")) == NEEDED
    assert {r.headers["Authorization"] for r in hub.requests} == {"Bearer hf_secret"}
    assert {(r.method, r.to_storage) for r in other.requests} >= {("HEAD", False), ("GET", True)}
    assert "hf_secret" not in repr(other.requests)


def test_the_token_can_be_withheld(hub, client):
    client.resolve(HF_TOKEN="hf_secret", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    assert {r.headers.get("Authorization") for r in hub.requests} == {None}


@pytest.mark.parametrize("status", [403, 404])
def test_a_refusal_by_the_storage_host_blames_neither_token_nor_name(hub, client, status):
    tamper_with_weights(hub, status=status, body=b"")
    assert client.error(HF_TOKEN="hf_good").endswith(
        f"at {hub.storage_url}/, which does not give it (HTTP {status}); "
        "a proxy or firewall may block that host"
    )


def test_a_refused_file_over_50_gb_names_the_tool_that_can_fetch_it(hub, client):
    size = 50_000_000_001

    def enlarge(request, reply):
        if "X-Linked-Size" in reply.headers:
            reply.headers["X-Linked-Size"] = str(size)
        return Reply(400) if request.to_storage else reply

    # A sparse start, so that the disk has room for the rest.
    (client.repo / "blobs").mkdir(parents=True)
    with (client.repo / f"blobs/{sha256(WEIGHTS)}.incomplete").open("wb") as partial:
        partial.truncate(size - 1)
    hub.tamper = enlarge
    assert f"only to `hf download {REPO}`" in client.error()


def test_serve_says_how_to_get_a_gated_model(hub, tmp_path):
    hub.tamper = lambda *_: Reply(401, {"X-Error-Code": "GatedRepo"})
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    error = error_of("serve", REPO, *FREE_PORTS, env=env | {"HF_TOKEN": "hf_no_access"})
    assert f"ask for access at {hub.url}/{REPO}, then set HF_TOKEN" in error


def test_refusals_say_what_to_do(hub, client):
    assert client.error(model="acme/typo").startswith("NOT_FOUND: acme/typo is neither a folder")
    assert len(hub.requests) == 1
    assert "check HF_TOKEN" in client.error(model="acme/typo", HF_TOKEN="hf_expired")
    assert "more than a token" in client.error(HF_TOKEN="hf_a\nhf_b")
    assert "must start with" in client.error(HF_ENDPOINT=hub.url.removeprefix("http://"))

    gated = Reply(401, {"X-Error-Code": "GatedRepo"})
    hub.tamper = lambda request, reply: gated if "/resolve/" in request.path else reply
    assert client.error().startswith(f"PERMISSION_DENIED: {REPO} is gated: ask for access at")


def test_a_model_in_another_format_is_named_as_such(hub, client):
    hub.publish({**TEXT_FILES, **UNNEEDED})
    assert "or model.safetensors, nor a GGUF file" in client.error()
    hub.publish(UNNEEDED)
    assert "has no config.json" in client.error()


def test_the_side_files_of_quantizers_are_fetched(hub, client):
    names = ["quantize_config", "quant_config", "quantization_config", "hf_quant_config"]
    sides = {f"{name}.json": b"{}" for name in names}
    hub.publish({**NEEDED, **sides})
    assert contents(client.resolve()) == {**NEEDED, **sides}


SPLIT = [f"Q6_K/tiny-Q6_K-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
GGUF_NAMES = [
    *(f"tiny-{tag}.gguf" for tag in ["Q4_K", "Q4_K_M", "Q4_K_M-imat", "IQ4_NL", "BF16", "Q2_K"]),
    *["tiny.f16.gguf", "mmproj-tiny-f16.gguf", "tiny-base-Q8_0.gguf", "tiny-chat-Q8_0.gguf"],
    *["tiny-Q2_K-00001-of-00002.gguf", "tiny-Q2_K-00002-of-00002.gguf", *SPLIT],
]
GGUF_FILES = {name: name.encode() for name in [*GGUF_NAMES, "README.md", "config.json"]}


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("Q4_K_M", ["tiny-Q4_K_M.gguf"]),
        ("q4_k", ["tiny-Q4_K.gguf"]),
        ("F16", ["tiny.f16.gguf"]),
        ("Q2_K", ["tiny-Q2_K.gguf"]),
        ("chat-Q8_0", ["tiny-chat-Q8_0.gguf"]),
        ("tiny-base-Q8_0.gguf", ["tiny-base-Q8_0.gguf"]),
        ("Q6_K", SPLIT),
    ],
)
def test_a_tag_fetches_one_gguf_model_and_then_needs_no_network(hub, client, tag, names):
    snapshot = client.repo / "snapshots" / hub.publish(GGUF_FILES)
    assert client.resolve(model=f"{REPO}:{tag}") == snapshot / names[0]
    assert contents(snapshot) == {name: GGUF_FILES[name] for name in names}

    hub.requests.clear()
    assert client.resolve(model=f"{REPO}:{tag}") == snapshot / names[0]
    assert client.resolve(model=f"{REPO}:{tag}", HF_HUB_OFFLINE="1") == snapshot / names[0]
    assert hub.requests == []
    assert "is not complete" in client.error(model=f"{REPO}:IQ4_NL", HF_HUB_OFFLINE="1")


def test_a_tag_that_does_not_pick_one_model_lists_those_that_would(hub, client):
    hub.publish(GGUF_FILES)
    missing = client.error(model=f"{REPO}:Q5_K_M")
    assert missing.startswith(f"NOT_FOUND: {REPO} has no Q5_K_M; write {REPO}:TAG with one of ")
    tags = missing.split("one of ")[1]
    assert client.error().endswith(f"holds GGUF files; write {REPO}:TAG with one of {tags}")
    assert client.error(model=f"{REPO}:Q8_0").endswith(
        "one of tiny-base-Q8_0.gguf, tiny-chat-Q8_0.gguf"
    )
    assert "no tag after its colon" in client.error(model=f"{REPO}:")
    assert weight_ranges(hub) == []
    assert len({client.resolve(model=f"{REPO}:{tag}") for tag in tags.split(", ")}) == 10


def test_a_split_model_is_used_only_whole(hub, client):
    hub.publish(GGUF_FILES)
    first = client.resolve(model=f"{REPO}:Q6_K")
    last = first.with_name(Path(SPLIT[-1]).name)
    last.unlink()
    assert "is not complete" in client.error(model=f"{REPO}:Q6_K", HF_HUB_OFFLINE="1")
    assert client.resolve(model=f"{REPO}:Q6_K") == first
    assert last.exists()

    hub.publish(dict.fromkeys(SPLIT[:2], b"x"))
    assert client.error("--refresh", model=f"{REPO}:Q6_K").endswith(f"has no {SPLIT[2]}")


def test_a_tag_goes_with_a_revision_and_beside_safetensors(hub, client):
    assert client.error(model=f"{REPO}:Q4_K") == f"NOT_FOUND: {REPO} has no GGUF model"
    commit = hub.publish({**GGUF_FILES, **NEEDED}, "v2")
    for model in [f"{REPO}:Q4_K@v2", f"{REPO}@v2:Q4_K"]:
        assert client.resolve(model=model).parts[-2:] == (commit, "tiny-Q4_K.gguf")
    assert client.resolve(model=f"{REPO}@v2").name == commit


def test_a_folder_without_safetensors_stands_for_its_one_gguf_model(client, tmp_path):
    for name in ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf", "config.json"]:
        (tmp_path / name).touch()
    assert client.resolve(model=str(tmp_path)) == tmp_path / "a-00001-of-00002.gguf"
    (tmp_path / "b.gguf").touch()
    assert client.error(model=str(tmp_path)).endswith("name one of a-00001-of-00002.gguf, b.gguf")
    assert client.resolve(model=str(tmp_path / "b.gguf")) == tmp_path / "b.gguf"
    (tmp_path / "model.safetensors").touch()
    assert client.resolve(model=str(tmp_path)) == tmp_path
    assert "there is no file" in client.error(model=str(tmp_path / "c.gguf"))


def test_an_importance_matrix_is_no_model_but_one_made_with_it_is(client, tmp_path):
    for name in ["imatrix_x.gguf", "a-imatrix.gguf", "a.imatrix.gguf", "a-IQ4_XS-imatrix.gguf"]:
        (tmp_path / name).touch()
    assert client.resolve(model=str(tmp_path)) == tmp_path / "a-IQ4_XS-imatrix.gguf"


def test_a_file_too_large_for_the_disk_is_refused_before_it_starts(hub, client):
    def enlarge(_, reply):
        if "X-Linked-Size" in reply.headers:
            reply.headers["X-Linked-Size"] = str(2**62)
        return reply

    hub.tamper = enlarge
    error = client.error()
    assert error.startswith("RESOURCE_EXHAUSTED: model.safetensors needs")
    assert "HF_HUB_CACHE" in error
    assert weight_ranges(hub) == []


def test_names_from_the_server_cannot_leave_the_cache(hub, client, tmp_path):
    for shard in ["../../../../out.safetensors", str(tmp_path / "out.safetensors")]:
        hub.publish(sharded(shard))
        assert "names a file outside the model" in client.error()

    for name in ["../../../../out", "a/../../../../../out", str(tmp_path / "out")]:
        hub.publish(TEXT_FILES | {f"{name}.safetensors": b"1", f"{name}-Q8_0.gguf": b"2"})
        assert "nor a GGUF file" in client.error()
        assert "has no GGUF model" in client.error(model=f"{REPO}:Q8_0")

    hub.publish(NEEDED)
    for header in ["ETag", "X-Linked-Etag"]:
        hub.tamper = lambda _, reply, header=header: dataclasses.replace(
            reply, headers={**reply.headers, header: '"../../../out"'}
        )
        assert "gives no checksum" in client.error()
    hub.tamper = lambda *_: Reply(body=b'{"sha": "../../../out", "siblings": []}')
    assert "lacks a commit" in client.error()
    assert not list(tmp_path.rglob("out*"))
