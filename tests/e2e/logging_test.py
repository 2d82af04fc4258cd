"""The log: its formats, and its one line for each request."""

import fcntl
import json
import re
import subprocess
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
import httpx
import pytest

from tests.support.access import channel_to
from tests.support.clients import Json, grpc_client, send_and_hold
from tests.support.commands import DUMMY_FLAGS, FREE_PORTS, error_of
from tests.support.server import Server, baton_binary, serve, start, wait_until

SECRET = "my-private-words"
LONE_ROUTER = ("router", "--worker", "127.0.0.1:1")
TEMPLATE = "{{ raise_exception(messages[0].content) }}"


@pytest.fixture(scope="module")
def server(dummy_model: Path) -> Iterator[Server]:
    flags = ("--log-format", "json", "--served-model-name", "tiny", "--chat-template", TEMPLATE)
    with serve(dummy_model, *DUMMY_FLAGS, *flags) as started:
        yield started


def entries_of(server: Server) -> list[Json]:
    return [json.loads(line) for line in server.log().split("\n")[:-1]]


def entry_of(server: Server, request_id: str) -> Json:
    def found() -> list[Json]:
        return [entry for entry in entries_of(server) if entry.get("request_id") == request_id]

    wait_until(found, f"the line of {request_id}")
    (entry,) = found()
    return entry


def test_every_line_of_router_and_worker_is_an_object(server: Server) -> None:
    entries = entries_of(server)
    assert len({entry["pid"] for entry in entries}) == 2
    for entry in entries:
        assert entry["level"] in ("info", "warning")
        assert entry["message"]
        assert abs(datetime.fromisoformat(entry["time"]) - datetime.now(UTC)) < timedelta(hours=1)


def test_a_request_is_found_by_its_header(server: Server) -> None:
    request = {"prompt": SECRET * 4, "max_tokens": 5, "ignore_eos": True, "user": SECRET}
    server.http.post("/v1/completions", json=request)
    response = server.http.post("/v1/completions", json=request)
    entry, usage = entry_of(server, response.headers["X-Request-Id"]), response.json()["usage"]
    assert entry["completion_id"] == response.json()["id"]
    assert (entry["model"], entry["outcome"], entry["code"]) == ("tiny", "length", "OK")
    assert (entry["prompt_tokens"], entry["completion_tokens"]) == (usage["prompt_tokens"], 5)
    assert entry["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert 0 <= entry["queue_ms"] <= entry["first_token_ms"] <= entry["total_ms"]
    assert SECRET not in server.log()


def test_a_call_is_found_by_its_metadata(server: Server) -> None:
    for method in ("Generate", "GenerateStream"):
        call = grpc_client(server).start(method, {"text": SECRET, "sampling": {"max_tokens": 2}})
        request_id = dict(call.initial_metadata())["x-request-id"]
        assert entry_of(server, request_id)["prompt_tokens"] == len(SECRET)
    with channel_to(server) as channel, pytest.raises(grpc.RpcError) as error:
        channel.unary_unary("/baton.v1.Inference/Chat")(b"", metadata=[("x-request-id", "mine")])
    assert dict(error.value.initial_metadata())["x-request-id"] == "mine"
    assert entry_of(server, "mine")["code"] == "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    "body",
    [
        SECRET,
        json.dumps({"messages": [{"role": "user", "content": SECRET}]}),
        json.dumps({"messages": [{"role": "user", "content": "Hi"}], "model": SECRET}),
    ],
)
def test_rejections_are_logged_without_their_text(server: Server, body: str) -> None:
    response = server.http.post("/v1/chat/completions", content=body)
    assert response.is_client_error
    assert entry_of(server, response.headers["X-Request-Id"])["outcome"] == "rejected"
    assert SECRET not in server.log()


def test_a_cancelled_request_is_logged(server: Server) -> None:
    request = {"prompt": "a", "n": 128, "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with send_and_hold(server, "/v1/completions", **request) as held, held.makefile() as lines:
        header = next(line for line in lines if line.startswith("X-Request-Id"))
    assert entry_of(server, header.split()[1])["outcome"] == "abort"


@pytest.mark.parametrize(
    ("offered", "kept"),
    [("5b1c0e2a-77aa-4d3e", True), ('a" outcome=stop', False), ("a" * 129, False), ("", False)],
)
def test_a_plain_id_from_the_client_is_kept(server: Server, offered: str, kept: bool) -> None:
    response = server.http.post("/v1/completions", headers={"X-Request-Id": offered})
    assert (response.headers["X-Request-Id"] == offered) == kept
    entry_of(server, response.headers["X-Request-Id"])


def test_a_name_cannot_forge_a_text_line(dummy_model: Path) -> None:
    name = 'a" outcome=stop \x1b[31m'
    with serve(dummy_model, *DUMMY_FLAGS, "--served-model-name", name) as server:
        server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})
        wait_until(lambda: "total_ms" in server.log(), "the request's line")
        assert f"model={json.dumps(name)} outcome=length code=OK prompt_tokens=1" in server.log()
        assert "\x1b" not in server.log()


def test_a_failed_start_is_an_object_too() -> None:
    error = error_of("worker", "./no-such-model", *FREE_PORTS, "--log-format", "json")
    entry = json.loads(error.splitlines()[-1])
    assert entry["level"] == "error"
    assert "no-such-model" in entry["message"]


@pytest.mark.parametrize("flags", [("--disable-log-requests",), ("--log-level", "warning")])
def test_request_lines_can_be_left_out(flags: tuple[str, ...]) -> None:
    with start(*LONE_ROUTER, *flags) as router:
        router.http.post("/v1/completions")
        router.process.terminate()
        assert router.process.wait(60) == 0
        assert "request_id" not in router.log()


def test_an_unread_log_holds_up_no_request() -> None:
    command = [baton_binary(), *LONE_ROUTER, *FREE_PORTS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout
        assert process.stderr
        try:
            fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
            url = re.findall(r"http://\S+", process.stdout.readline().decode())[0]
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                # Each is refused on the router's thread, which also logs it.
                for _ in range(100):
                    assert http.post("/v1/completions", json={"prompt": "a"}).is_error
        finally:
            process.terminate()
        assert process.stderr.read().count(b"Request ended") == 100
