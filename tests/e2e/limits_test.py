"""The limits of docs/limits.md: a request at one is served, and one past it is refused by name.

The router's memory and each request's time are capped, far below what quadratic work would take.
"""

import contextlib
import json
import socket
from urllib.parse import urlsplit

import grpc
import psutil
import pytest

from tests.support.clients import grpc_client
from tests.support.commands import DUMMY_FLAGS
from tests.support.server import raise_open_file_limit, serve, wait_until, write_dummy_model

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
CONTEXT = 256
MIB = 1 << 20
MEMORY_CAP = 1024 * MIB
TIME_CAP_SECONDS = 30
MAX_CONNECTIONS = 8192


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_dummy_model(folder, max_position_embeddings=CONTEXT, eos_token_id=256)
    (folder / "chat_template.jinja").write_text(
        "{% set turns = range(count | default(0)) %}"
        "{% for _ in turns %}{% for _ in turns %}{% endfor %}{% endfor %}"
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    with serve(folder, *DUMMY_FLAGS) as server:
        router = psutil.Process(server.process.pid)
        cap = router.memory_info().data + MEMORY_CAP
        router.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        yield server


def send(server, fields, path=COMPLETIONS):
    body = {"prompt": "a", "max_tokens": 1} | fields
    return server.http.post(path, content=json.dumps(body), timeout=TIME_CAP_SECONDS)


def refusal(response, status=400):
    assert response.status_code == status, response.text[:500]
    return response.json()["error"]["message"]


def nested(levels):
    return {"unused": json.loads("[" * (levels - 1) + "]" * (levels - 1))}


# The limit, and the fields of a request of a given size.
COUNTS = {
    "nested": (128, nested),
    "maximum context length": (CONTEXT - 1, lambda size: {"prompt": "a" * size}),
    "n must": (128, lambda size: {"n": size}),
    "best_of": (128, lambda size: {"best_of": size}),
    "prompts times n": (1024, lambda size: {"prompt": ["a"] * size}),
    "stop has": (64, lambda size: {"stop": ["ab"] * size}),
    "stop strings": (1024, lambda size: {"stop": "a" * size}),
    "stop_token_ids": (1024, lambda size: {"stop_token_ids": [1] * size}),
    "logprobs": (20, lambda size: {"logprobs": size}),
    "cache_salt": (1024, lambda size: {"cache_salt": "a" * size}),
    "user": (256, lambda size: {"user": "a" * size}),
    "dry_sequence_breakers": (
        64,
        lambda size: {"dry_multiplier": 1, "dry_sequence_breakers": ["a"] * size},
    ),
    "256 bytes": (256, lambda size: {"dry_multiplier": 1, "dry_sequence_breakers": ["a" * size]}),
}


@pytest.mark.parametrize("cause", COUNTS)
def test_a_count_is_served_at_its_limit_and_refused_past_it(server, cause):
    limit, fields = COUNTS[cause]
    assert send(server, fields(limit)).status_code == 200
    assert cause in refusal(send(server, fields(limit + 1)))


def test_the_size_of_a_request(server):
    body = b'{"prompt": "a", "max_tokens": 1}'.ljust(16 * MIB)
    assert server.http.post(COMPLETIONS, content=body).status_code == 200
    assert "16777216" in refusal(server.http.post(COMPLETIONS, content=body + b" "), 413)
    assert "32768" in refusal(server.http.get("/health", headers={"X-Pad": "a" * 32768}), 431)
    assert f"length is {CONTEXT}" in refusal(send(server, {"prompt": "a" * 15 * MIB}))
    call = grpc_client(server).start("Generate", {"text": "a" * 64 * MIB}, TIME_CAP_SECONDS)
    assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert str(64 * MIB) in call.details()


def test_a_template_has_steps_for_a_long_chat_but_not_for_ever(server):
    messages = [{"role": "user", "content": "a"}] * 20_000 + [
        {"role": "tool", "content": "a" * 130_000}
    ]
    reply = send(server, {"prompt": None, "messages": messages}, "/tokenize")
    assert reply.json()["count"] == 150_000
    endless = {"messages": messages[:1], "chat_template_kwargs": {"count": 100_000}}
    assert "more than 20000000 steps" in refusal(send(server, endless, CHAT))


def numbered(count, value):
    return {f"{number:06}": value for number in range(count)}


def test_large_schemas_are_served(server):
    record = {"type": "object", "properties": numbered(10, {"$ref": "#/$defs/000999"})}
    wide = {"properties": numbered(200, record), "$defs": numbered(1000, {"type": "boolean"})}
    cases = [{"const": name, "title": name} for name in numbered(500, None)]
    # These two take minutes if each key is searched for.
    value = numbered(150_000, 0)
    equal = {"anyOf": [{"type": "null", "enum": [value], "const": value}, {"const": 1}]}
    names = numbered(150_000, True)
    references = {"$defs": names, "allOf": [{"$ref": f"#/$defs/{n}"} for n in [*names][-1000:]]}
    for schema in (wide, {"oneOf": cases}, equal, references):
        response = send(server, {"guided_json": schema})
        assert response.status_code == 200, response.text


MANY_CASES = [{}] * 40_000
TOO_LARGE = {
    "copied pattern": {"pattern": "a" * MIB, "anyOf": MANY_CASES},
    "copied name": {"required": ["a" * MIB], "anyOf": MANY_CASES},
    "crossed properties": {
        "allOf": [{"additionalProperties": True}] * 500 + [{"properties": numbered(100_000, True)}]
    },
    "revisited list": {
        "$defs": {"a": {"allOf": [True] * 100_000}},
        "allOf": [{"$ref": "#/$defs/a"}] * 40_000,
    },
    "long grammar": {"enum": [*numbered(150_000, None)]},
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_schema_that_is_too_large_is_refused(server, name):
    assert "schema is too large" in refusal(send(server, {"guided_json": TOO_LARGE[name]}))


def test_the_schemas_of_a_requests_tools_share_one_limit(server):
    def call_one_of(count):
        parameters = {"allOf": [{"anyOf": [{}, {}]}] * 12 + [{"const": {}}]}
        tools = [{"function": {"name": f"f{i}", "parameters": parameters}} for i in range(count)]
        messages = [{"role": "user", "content": "a"}]
        return send(server, {"messages": messages, "tools": tools, "tool_choice": "required"}, CHAT)

    assert call_one_of(1).status_code == 200
    assert "too many cases" in refusal(call_one_of(2000))


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_connections_past_the_limit_are_refused_until_others_close(dummy_model, protocol):
    most = raise_open_file_limit()
    if most < MAX_CONNECTIONS + 1000:
        pytest.skip(f"a process may open only {most} files")
    with serve(dummy_model, *DUMMY_FLAGS) as server, contextlib.ExitStack() as held:
        target = urlsplit(server.url if protocol == "http" else f"//{server.grpc_target}")
        # A gRPC server speaks first.
        greeting = b"GET /health HTTP/1.1\r\n\r\n" if protocol == "http" else b""

        def connect():
            address = (target.hostname, target.port)
            connection = held.enter_context(socket.create_connection(address, TIME_CAP_SECONDS))
            connection.sendall(greeting)
            return connection.recv(4096)

        def is_served(reply):
            return reply != b"" and not reply.startswith(b"HTTP/1.1 503")

        assert all(is_served(connect()) for _ in range(MAX_CONNECTIONS))
        refused = connect()
        assert b"limit of 8192 connections" in refused if protocol == "http" else refused == b""
        held.close()
        wait_until(lambda: is_served(connect()), "room for a connection")


def test_prompt_logprobs_take_no_memory_for_the_logits_of_the_whole_prompt(tmp_path):
    vocab_size, length = 1 << 16, 2048
    write_dummy_model(tmp_path, vocab_size=vocab_size, num_hidden_layers=1)
    with serve(tmp_path, *DUMMY_FLAGS, "--max-num-seqs", 32, "--device", "cpu") as server:
        (worker,) = psutil.Process(server.process.pid).children()
        cap = worker.memory_info().data + 4 * vocab_size * length // 8
        worker.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        response = send(server, {"prompt": [5] * length, "prompt_logprobs": 1})
        assert len(response.json()["choices"][0]["prompt_logprobs"]) == length
        assert worker.is_running()
