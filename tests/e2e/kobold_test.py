"""The KoboldAI API on a real server. The dummy model's tokens are bytes."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from tests.support.clients import post
from tests.support.commands import DUMMY_FLAGS
from tests.support.server import Server, serve, wait_until, write_dummy_model

CONTEXT = 16_000
GENERATE, STREAM = "/api/v1/generate", "/api/extra/generate/stream"
STORY = {"prompt": "Once upon a time", "max_context_length": 256, "max_length": 30}
# What Kobold Lite sends by default.
LITE_FIELDS = json.loads("""{
    "n": 1, "rep_pen": 1.07, "temperature": 0.75, "top_p": 0.92, "top_k": 100, "top_a": 0,
    "typical": 1, "tfs": 1, "rep_pen_range": 360, "rep_pen_slope": 0.7,
    "sampler_order": [6, 0, 1, 3, 4, 2, 5], "memory": "", "trim_stop": true, "genkey": "KCPP1234",
    "min_p": 0, "dynatemp_range": 0, "dynatemp_exponent": 1, "smoothing_factor": 0, "nsigma": 0,
    "banned_tokens": [], "render_special": false, "logprobs": false, "presence_penalty": 0,
    "logit_bias": {}, "quiet": true, "stop_sequence": ["You:"], "use_default_badwordsids": false,
    "bypass_eos": false}""")


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    folder = tmp_path_factory.mktemp("kobold")
    model = write_dummy_model(folder, vocab_size=128, max_position_embeddings=CONTEXT)
    # These routes have defaults of their own.
    (model / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    with serve(model, *DUMMY_FLAGS, "--served-model-name", 'a "tiny" one') as server:
        yield server


def texts_of(server: Server, path: str = GENERATE, **fields: Any) -> list[str]:
    return [result["text"] for result in post(server, path, **STORY | fields)["results"]]


def completions_of(server: Server, **fields: Any) -> list[str]:
    request = {"prompt": STORY["prompt"], "max_tokens": STORY["max_length"], "top_k": 0} | fields
    return [choice["text"] for choice in post(server, "/v1/completions", **request)["choices"]]


def test_routes_that_describe_the_server(server: Server) -> None:
    versioned = {
        "info/version": {"result": "1.2.4"},
        "model": {"result": 'baton/a "tiny" one'},
        "config/max_length": {"value": CONTEXT // 2},
        "config/max_context_length": {"value": CONTEXT},
        "config/soft_prompts_list": {"values": []},
        "config/soft_prompt": {"value": ""},
    }
    extra = {
        "version": {"result": "KoboldCpp", "version": "1.63"},
        "true_max_context_length": {"value": CONTEXT},
        "preloadstory": {},
        "generate/check": {"results": [{"text": ""}]},
    }
    for prefix, replies in (("v1", versioned), ("latest", versioned), ("extra", extra)):
        for path, reply in replies.items():
            assert server.http.get(f"/api/{prefix}/{path}").json() == reply
    assert server.http.put("/api/v1/config/soft_prompt", json={"value": ""}).json() == {}
    assert server.http.put("/api/v1/config/soft_prompt", json={"value": "x"}).status_code == 400
    assert post(server, "/api/extra/tokencount", prompt="Hi") == {"value": 2, "ids": [72, 105]}


def test_choices_equal_those_of_completions(server: Server) -> None:
    expected = completions_of(server, n=3, seed=7, repetition_penalty=1.5)
    assert len(set(expected)) == 3
    for path in (GENERATE, "/api/latest/generate"):
        assert texts_of(server, path, n=3, sampler_seed=7, rep_pen=1.5) == expected


def test_a_front_ends_request_streams_the_same_text(server: Server) -> None:
    fields = LITE_FIELDS | {"sampler_seed": 3}
    response = server.http.post(STREAM, json=STORY | fields)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, end = response.text.split("\n\n")
    assert end == ""
    tokens = [json.loads(event.removeprefix("event: message\ndata: "))["token"] for event in events]
    assert len("".join(tokens)) == STORY["max_length"]
    assert ["".join(tokens)] == texts_of(server, **fields)


def test_a_long_prompt_loses_its_start(server: Server) -> None:
    fields = {"memory": "Bob. ", "max_context_length": 41, "temperature": 0}
    before = server.metric("baton_prompt_tokens_total")
    texts = texts_of(server, **fields)
    server.wait_for_metric("baton_prompt_tokens_total", before + 11)
    assert texts == completions_of(server, prompt="Bob. a time", temperature=0)


def test_default_bad_words_are_never_written(server: Server) -> None:
    bias = {ord("["): 100, ord("]"): 80, ord("x"): 60}
    assert texts_of(server, logit_bias=bias) == ["[" * 30]
    assert texts_of(server, logit_bias=bias, use_default_badwordsids=True) == ["x" * 30]


def test_check_and_abort(server: Server) -> None:
    def text_so_far() -> str:
        reply = server.http.request("GET", "/api/extra/generate/check", json={"genkey": "secret"})
        return str(reply.json()["results"][0]["text"])

    # Left alone, it would take minutes.
    long = {"genkey": "secret", "n": 8, "max_context_length": CONTEXT, "max_length": CONTEXT - 100}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.http.post, GENERATE, json=STORY | long)
        wait_until(text_so_far, "some text")
        seen = text_so_far()
        assert post(server, "/api/extra/abort", genkey="secret") == {}
    results = reply.result().json()["results"]
    assert len(results) == 8
    assert results[0]["text"].startswith(seen)
    assert text_so_far() == ""
    server.wait_for_metric("baton_request_success_total", 1, finished_reason="abort")
    line = f"request_id={reply.result().headers['X-Request-Id']} "
    wait_until(lambda: line in server.log(), "the request's line")
    assert "secret" not in server.log()


@pytest.mark.parametrize("path", [GENERATE, STREAM, "/api/extra/abort", "/api/extra/tokencount"])
@pytest.mark.parametrize("body", ["{", "[]", '{"prompt": 1, "genkey": 1}'])
def test_a_malformed_body_gets_400(server: Server, path: str, body: str) -> None:
    response = server.http.post(path, content=body)
    assert response.status_code == 400
    assert response.json()["error"]["message"]
