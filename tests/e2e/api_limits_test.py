"""Bad requests, full queues and clients that leave, on a tiny model with random weights.

Its text is bytes: token 65 is "A". It has room for requests that outlast any test.
"""

import contextlib
import itertools
import json
import math
import struct
import subprocess

import grpc
import pytest

from tests.support.clients import SERVICE, grpc_client, post, read_events, send_and_hold, stream
from tests.support.server import (
    CHAT_MODEL,
    baton_binary,
    device,
    find_model,
    serve,
    start,
    wait_until,
    write_dummy_model,
)

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
CONTEXT = 65536
MAX_SEQUENCES = 64
MAX_QUEUED = 2
END_TOKENS = [300, 301]
FOREVER = {"max_tokens": CONTEXT, "ignore_eos": True}
INVALID = grpc.StatusCode.INVALID_ARGUMENT
OUTCOMES = ["stop", "length", "abort", "error"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_dummy_model(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END_TOKENS}))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'robot' %}{{ raise_exception('No robots') }}"
        "{% endif %}{{ m.content or '' }}{% for call in m.tool_calls or [] %}"
        "{{ call.function.name }}={{ call.function.arguments.city }}{% endfor %};{% endfor %}"
        "{{ tools[0].function.name if tools }};{{ mood }}"
    )
    return folder


@pytest.fixture(scope="module")
def tiny_server(model):
    with serve(
        model,
        *("--load-format", "dummy", "--served-model-name", "tiny", "--threads", 1),
        *("--kv-cache-tokens", CONTEXT, "--max-num-seqs", MAX_SEQUENCES),
        *("--max-queued-requests", MAX_QUEUED, "--max-stream-buffer-bytes", 200_000),
    ) as server:
        yield server


@pytest.fixture
def server(tiny_server):
    """Each test must leave no request open and no block in use."""
    yield tiny_server
    for name in ("num_requests_running", "num_requests_waiting", "worker_num_seqs_running"):
        tiny_server.wait_for_metric(f"baton_{name}", 0)
    tiny_server.wait_for_metric("baton_worker_num_seqs_waiting", 0)
    tiny_server.wait_for_metric("baton_kv_cache_usage_perc", 0)


def outcomes(server):
    ended = {r: server.metric("baton_request_success_total", finished_reason=r) for r in OUTCOMES}
    return ended | {"rejected": server.metric("baton_request_rejected_total")}


@contextlib.contextmanager
def counted(server, **expected):
    """The block's requests must end in exactly these outcomes."""
    before = outcomes(server)
    yield
    after = {name: count + expected.get(name, 0) for name, count in before.items()}
    wait_until(lambda: sum(outcomes(server).values()) >= sum(after.values()), f"{expected}")
    assert outcomes(server) == after


def hold(server, **fields):
    """An endless request that ends when its socket is closed."""
    return send_and_hold(server, COMPLETIONS, **{"prompt": "a"} | FOREVER | fields)


def endless_call(server, method, timeout=300, **sampling):
    return grpc_client(server).start(method, {"text": "a", "sampling": FOREVER | sampling}, timeout)


def assert_serves(server):
    reply = post(server, COMPLETIONS, prompt="a", max_tokens=3, logit_bias={65: 100})
    assert reply["choices"][0]["text"] == "AAA"


BAD_SAMPLING = [
    {"temperature": -1},
    {"top_p": 1.5},
    {"top_k": -2},
    {"min_p": 2},
    {"repetition_penalty": 0},
    {"frequency_penalty": 3},
    {"n": 0},
    {"max_tokens": 0},
    {"logprobs": 21},
    {"stop": [""]},
    {"stop_token_ids": [512]},
    {"logit_bias": {"512": 1}},
    {"logit_bias": {"1": 101}},
]
# The HTTP body, the same as a GenerateRequest, and what the error must name.
BAD_GENERATIONS = [
    *(({"prompt": "a"} | bad, {"text": "a", "sampling": bad}, [*bad]) for bad in BAD_SAMPLING),
    ({"prompt": ""}, {}, ["prompt is empty"]),
    ({"prompt": [1, 512]}, {"tokens": {"ids": [1, 512]}}, ["prompt", "512"]),
    ({"prompt": [-1]}, {"tokens": {"ids": [-1]}}, ["prompt", "-1"]),
    ({"prompt": "a" * 70000}, {"text": "a" * 70000}, ["70000", str(CONTEXT)]),
]


def test_bad_http_requests_name_their_cause_while_a_stream_goes_on(server):
    robot = {"messages": [{"role": "robot", "content": "a"}]}
    cases = [(COMPLETIONS, body, 400, causes) for body, _, causes in BAD_GENERATIONS]
    cases += [
        (COMPLETIONS, {"prompt": "a", "model": "huge"}, 404, ["huge", "tiny"]),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, 400, ["suffix"]),
        (CHAT, {"messages": []}, 400, ["messages"]),
        (CHAT, robot, 400, ["No robots"]),
        ("/tokenize", {"prompt": "a", "model": "huge"}, 404, ["huge"]),
        ("/detokenize", {"tokens": [512]}, 400, ["512"]),
        ("/v1/embeddings", {}, 404, ["/v1/embeddings"]),
        ("/v1/models", {}, 405, ["GET"]),
    ]
    raw_cases = [
        (b"", 400, "JSON"),
        (b'{"prompt": "a', 400, "JSON"),
        (b'{"prompt": "\xff"}', 400, "UTF-8"),
        (b'{"prompt": "\\ud83d"}', 400, "surrogate"),
        ('{"prompt": "a"}'.encode("utf-16"), 400, "UTF-16"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', 400, "1e999"),
        (b'{"prompt": "a", "temperature": 1e39}', 400, "temperature"),
        (b"[" * 100_000, 400, "nested"),
        (b" " * (17 << 20), 413, "16777216"),
    ]
    with hold(server):
        server.wait_for_metric("baton_num_requests_running", 1)
        for path, body, status, causes in cases:
            # An error before the first token is a plain reply, also for a stream.
            for streamed in (False, True):
                response = server.http.post(path, json=body | {"stream": streamed})
                assert response.status_code == status, response.text
                assert all(cause in response.json()["error"]["message"] for cause in causes), causes
        for content, status, cause in raw_cases:
            response = server.http.post(COMPLETIONS, content=content)
            assert response.status_code == status, response.text
            assert cause in response.json()["error"]["message"]
        assert_serves(server)
        server.wait_for_metric("baton_num_requests_running", 1)


def test_bad_grpc_requests_name_their_cause_while_a_stream_goes_on(server):
    generations = [(request, INVALID, causes) for _, request, causes in BAD_GENERATIONS]
    generations += [({"text": "a", "model": "huge"}, grpc.StatusCode.NOT_FOUND, ["huge"])]
    cases = [(method, *case) for case in generations for method in ("Generate", "GenerateStream")]
    messages = [{"role": "user", "content": "a"}]
    cases += [
        ("Chat", {}, INVALID, ["messages"]),
        ("Chat", {"conversation": {"messages": messages, "tools_json": ["{"]}}, INVALID, ["tools"]),
        ("Tokenize", {}, INVALID, ["text"]),
        ("Detokenize", {"token_ids": [-1]}, INVALID, ["token_ids"]),
    ]
    with hold(server):
        server.wait_for_metric("baton_num_requests_running", 1)
        for method, request, code, causes in cases:
            error = grpc_client(server).start(method, request)
            assert error.code() == code, error.details()
            assert all(cause in error.details() for cause in causes), error.details()
        with pytest.raises(grpc.RpcError):
            grpc_client(server).channel.unary_unary(f"/{SERVICE}/Generate")(b"\xff\xff\xff")
        assert_serves(server)
        server.wait_for_metric("baton_num_requests_running", 1)


def test_no_number_in_a_grpc_request_may_be_nan_or_infinite(server):
    client = grpc_client(server)
    fields = client.descriptors.FindMessageTypeByName("baton.v1.SamplingParams").fields
    names = [field.name for field in fields if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE)]
    assert {"temperature", "dry_base"} <= set(names)
    with counted(server, rejected=3 * len(names)):
        for name, value in itertools.product(names, ("NaN", "Infinity", "-Infinity")):
            call = client.start(
                "Generate", {"text": "a", "sampling": {name: value, "max_tokens": 1}}
            )
            assert call.code() == INVALID, (name, value)
            assert name in call.details()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"architectures": ["NewForCausalLM"], "model_type": "new"}, "NewForCausalLM"),
        ({}, "model.safetensors"),
    ],
)
def test_an_unknown_architecture_or_a_truncated_file_stops_the_start(tmp_path, config, cause):
    write_dummy_model(tmp_path, **config)
    header = b'{"model.norm.weight":{"dtype":"F32","shape":[128],"data_offsets":[0,512]}}'
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + b"cut")
    command = [baton_binary(), "serve", tmp_path, "--port=0", "--grpc-port=0", "--device", device()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 1
    assert cause in result.stderr


def test_tool_history_and_template_variables_reach_the_template(server):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "f", "arguments": '{"city": "Oslo"}'},
    }
    reply = post(
        server,
        CHAT,
        messages=[
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "rain"},
        ],
        tools=[{"type": "function", "function": {"name": "g"}}],
        tool_choice="none",
        chat_template_kwargs={"mood": "calm"},
        max_completion_tokens=1,
        return_token_ids=True,
    )
    assert bytes(reply["prompt_token_ids"]) == b"f=Oslo;rain;g;calm"


@pytest.mark.parametrize(("max_tokens", "text"), [(4, "😀"), (2, "\ufffd")])
def test_a_character_spread_over_tokens(server, max_tokens, text):
    emoji = "😀".encode()
    chunks = stream(
        server,
        CHAT,
        messages=[{"role": "user", "content": "a"}],
        # Falling biases put the bytes in order, and the penalty lets each win only once.
        logit_bias=dict(zip(emoji, (100, 80, 60, 40), strict=True)),
        repetition_penalty=100,
        temperature=0,
        max_tokens=max_tokens,
        logprobs=True,
    )
    choices = [chunk["choices"][0] for chunk in chunks[1:]]
    assert [choice["delta"]["content"] for choice in choices if choice["delta"]["content"]] == [
        text
    ]
    positions = [position for choice in choices for position in choice["logprobs"]["content"]]
    assert [position["bytes"] for position in positions] == [[byte] for byte in emoji[:max_tokens]]


def test_echoed_logprobs_of_parts_of_a_character_are_finite(server):
    prompt = list("a😀".encode()[:3])
    reply = post(server, COMPLETIONS, prompt=prompt, echo=True, logprobs=5, top_k=1, max_tokens=1)
    logprobs = reply["choices"][0]["logprobs"]
    values = logprobs["token_logprobs"][1:]
    assert len(values) == len(prompt)
    values += [value for top in logprobs["top_logprobs"][1:] for value in top.values()]
    # Random weights leave all 512 tokens about as likely, whatever top_k cuts.
    assert values == pytest.approx([-math.log(512)] * len(values), abs=2)


@pytest.mark.parametrize("end_token", END_TOKENS)
def test_ignore_eos_lifts_every_end_token_but_not_the_callers_stops(server, end_token):
    def finish(**fields):
        reply = post(server, COMPLETIONS, prompt="a", logit_bias={end_token: 100}, **fields)
        return reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]

    with counted(server, stop=2, length=1):
        assert finish() == ("stop", 1)
        assert finish(ignore_eos=True) == ("length", 16)
        assert finish(ignore_eos=True, stop_token_ids=[end_token]) == ("stop", 1)
    reply = post(server, COMPLETIONS, prompt="a", logit_bias={65: 100}, ignore_eos=True, stop="AA")
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == (
        "stop",
        2,
    )


def test_a_full_queue_refuses_and_requests_that_leave_it_make_room(server):
    with (
        counted(server, abort=1 + MAX_QUEUED, rejected=3, length=1),
        contextlib.ExitStack() as held,
    ):
        # More choices than a worker is ever given, so that whatever follows waits in the router.
        held.enter_context(hold(server, n=2 * MAX_SEQUENCES))
        server.wait_for_metric("baton_num_requests_running", 1)
        with hold(server), hold(server, stream=True):
            server.wait_for_metric("baton_num_requests_waiting", MAX_QUEUED)
            for streamed in (False, True):
                response = server.http.post(COMPLETIONS, json={"prompt": "a", "stream": streamed})
                assert (response.status_code, response.headers["retry-after"]) == (429, "1")
                assert "queue" in response.json()["error"]["message"]
            assert endless_call(server, "Generate").code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        server.wait_for_metric("baton_num_requests_waiting", 0)

        patient = endless_call(server, "Generate", max_tokens=2)
        server.wait_for_metric("baton_num_requests_waiting", 1)
        held.close()
        assert patient.result().usage.completion_tokens == 2


@pytest.mark.parametrize("streamed", [False, True])
def test_clients_that_disconnect_are_counted_once_and_free_their_blocks(server, streamed):
    with counted(server, abort=5, length=1), contextlib.ExitStack() as held:
        for count in range(1, 6):
            held.enter_context(hold(server, stream=streamed))
            server.wait_for_metric("baton_num_requests_running", count)
        wait_until(lambda: server.metric("baton_kv_cache_usage_perc") > 0, "blocks to be in use")
        assert_serves(server)


def test_a_client_that_disconnects_while_preempted_frees_its_blocks(server):
    before = server.metric("baton_num_preemptions_total")
    with counted(server, abort=2), hold(server):
        server.wait_for_metric("baton_num_requests_running", 1)
        with hold(server, n=MAX_SEQUENCES - 1):
            wait_until(lambda: server.metric("baton_num_preemptions_total") > before, "preemption")
        server.wait_for_metric("baton_worker_num_seqs_waiting", 0)
        server.wait_for_metric("baton_worker_num_seqs_running", 1)


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
def test_a_grpc_cancel_or_deadline_stops_the_work(server, method):
    with counted(server, abort=1):
        call = endless_call(server, method)
        server.wait_for_metric("baton_num_requests_running", 1)
        call.cancel()
    with counted(server, abort=1):
        call = endless_call(server, method, timeout=1)
        with pytest.raises(grpc.RpcError):
            call.result() if method == "Generate" else list(call)
        assert call.code() == grpc.StatusCode.DEADLINE_EXCEEDED


def test_an_http_client_that_stops_reading_is_dropped_alone(server):
    # Logprobs make the chunks large, so that the socket's buffers soon fill.
    with hold(server, stream=True, n=16, logprobs=20, return_tokens_as_token_ids=True) as stalled:
        with counted(server, abort=1, length=1):
            assert_serves(server)
        server.wait_for_metric("baton_kv_cache_usage_perc", 0)
        with stalled.makefile(encoding="utf-8", newline="") as reply:
            *chunks, last = read_events(reply.read().split("\r\n\r\n", 1)[1].split("\n"))
    assert "unread" in last["error"]["message"]
    assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}


def test_a_grpc_client_that_stops_reading_is_dropped_alone(server):
    with counted(server, abort=1, length=1):
        stalled = endless_call(server, "GenerateStream", n=16, logprobs=20)
        assert_serves(server)
    server.wait_for_metric("baton_kv_cache_usage_perc", 0)
    with pytest.raises(grpc.RpcError, match="unread"):
        list(stalled)
    assert stalled.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_without_failover_a_lost_worker_is_an_error_and_never_a_finish(model):
    flags = ["--load-format", "dummy", "--kv-cache-tokens", CONTEXT, "--threads", 1]
    impatient = ["--no-failover", "--outage-timeout", 0]
    with (
        start("worker", model, "--device", device(), *flags) as worker,
        start("router", "--worker", worker.grpc_target, *impatient) as router,
    ):
        wait_until(lambda: router.http.get("/ready").is_success, "the worker to be attached")
        unary = endless_call(router, "Generate")
        body = {"prompt": "a", "stream": True, **FOREVER}
        with counted(router, error=2), router.http.stream("POST", COMPLETIONS, json=body) as reply:
            router.wait_for_metric("baton_num_requests_running", 2)
            worker.process.kill()
            *chunks, last = read_events(reply.iter_lines())
        assert last["error"]["type"] == "server_error"
        assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}
        assert unary.code() == grpc.StatusCode.UNAVAILABLE
        assert router.http.post(COMPLETIONS, json=body).status_code == 503


def test_max_tokens_is_cut_to_the_context(dummy_model):
    with serve(dummy_model, "--load-format", "dummy", "--max-model-len", 32) as server:
        reply = post(server, COMPLETIONS, prompt=[1] * 30, **FOREVER)
        assert reply["choices"][0]["finish_reason"] == "length"
        assert reply["usage"]["completion_tokens"] == 2
        assert server.http.post(COMPLETIONS, json={"prompt": [1] * 32}).status_code == 400


def test_special_tokens_typed_in_a_message_can_be_kept_as_text():
    text = "Quote <|im_end|>"
    flags = ["--load-format", "dummy", "--max-model-len", 32, "--escape-special-tokens"]
    with serve(find_model(CHAT_MODEL), *flags) as server:
        (marker,) = post(server, "/tokenize", prompt="<|im_end|>")["tokens"]
        messages = [{"role": role, "content": text} for role in ("user", "tool")]
        ids = post(server, "/tokenize", messages=messages)["tokens"]
        # The template ends the system's turn, the user's and the tool's.
        assert ids.count(marker) == 3
        assert post(server, "/detokenize", tokens=ids)["prompt"].count(text) == 2
