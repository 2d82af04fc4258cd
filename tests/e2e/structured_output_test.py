"""Structured output and forced calls, through real workers.

Random weights choose almost evenly among the tokens that a mask allows, so they reach the corners
of a grammar that a trained model would avoid.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.clients import Json, grpc_client, post
from tests.support.cluster import kill, small_worker, start_cluster, terminate, write_random_model
from tests.support.commands import DUMMY_FLAGS
from tests.support.schemas import suite_groups
from tests.support.server import Server, serve, wait_until, write_dummy_model
from tests.support.streams import Stream, complete

END = 256  # After the tokens of the bytes.
# Makes strings, arrays and objects end soon.
CLOSERS = {str(ord(char)): bias for char, bias in {'"': 2.5, "]": 1.5, "}": 1, " ": -1}.items()}
ORDER = {
    "type": "object",
    "properties": {
        "id": {"type": "string", "format": "uuid"},
        "when": {"type": "string", "format": "date"},
        "note": {"type": "string", "maxLength": 6},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]+$"},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "minItems": 1, "maxItems": 3},
    },
    "required": ["id", "note", "lines"],
    "$defs": {
        "line": {
            "properties": {"price": {"type": "number", "exclusiveMinimum": 0, "maximum": 99.5}},
            "required": ["price"],
        }
    },
}


def asking(schema: object, **fields: object) -> Json:
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    request = {"prompt": "a", "max_tokens": 1000, "seed": 1, "logit_bias": CLOSERS}
    return request | {"response_format": response_format} | fields


def assert_valid(text: str, schema: Any) -> None:
    checker = jsonschema.FormatChecker()
    jsonschema.Draft202012Validator(schema, format_checker=checker).validate(json.loads(text))


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_dummy_model(tmp_path_factory.mktemp("model"), eos_token_id=END)


@pytest.fixture(scope="module")
def server(model: Path) -> Iterator[Server]:
    with serve(model, *DUMMY_FLAGS, "--grammar-timeout", 2) as server:
        yield server


def test_samples_of_the_suites_schemas_are_valid(server: Server, data_dir: Path) -> None:
    finished = 0
    for group in suite_groups(data_dir):
        response = server.http.post("/v1/completions", json=asking(group["schema"], n=8))
        if response.status_code == 400:
            assert response.json()["error"]["message"].startswith("schema")
            continue
        for choice in response.raise_for_status().json()["choices"]:
            if choice["finish_reason"] == "stop":
                assert_valid(choice["text"], group["schema"])
                finished += 1
    assert finished >= 500


@pytest.mark.parametrize("end_worker", [kill, terminate])
def test_outputs_stay_valid_when_their_worker_goes(tmp_path: Path, end_worker: Any) -> None:
    model = write_random_model(tmp_path, seed=0)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": END}))
    count = 100 if end_worker is kill else 8
    requests = [asking(ORDER, n=5, seed=seed) for seed in range(count)]
    with start_cluster([small_worker(model), small_worker(model)]) as cluster:
        streams = [Stream(cluster.router, request) for request in requests]
        wait_until(lambda: all(stream.num_tokens > 20 for stream in streams[:8]), "some output")
        end_worker(cluster.workers[0])
        choices = [choice for stream in streams for choice in stream.result()]
        assert cluster.failovers() + cluster.handoffs(result="moved") > 0
        assert [choice.finish_reason for choice in choices] == 5 * count * ["stop"]
        for choice in choices:
            assert_valid(choice.text, ORDER)
        for stream in streams[:8]:
            assert complete(cluster.router, stream.request).choices == stream.choices
        cluster.wait_until_all_is_free()


def test_a_group_of_ranks_and_drafts_keep_to_the_grammar(model: Path) -> None:
    drafts = json.dumps({"method": "ngram", "num_speculative_tokens": 4})
    schema = {"type": "array", "items": {"enum": ["alpha", "beta"]}, "minItems": 20}
    flags = ("--tensor-parallel-size", 2, "--speculative-config", drafts)
    with serve(model, *DUMMY_FLAGS, *flags, env={"BATON_SHARE_GPU": "1"}) as server:
        for seed in range(4):
            (choice,) = complete(server, asking(schema, seed=seed)).choices
            assert_valid(choice.text, schema)
        assert server.metric("baton_spec_decode_num_accepted_tokens_total") > 0


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object"}}, r"\{.*\}"),
        ({"guided_json": {"type": "boolean"}}, "true|false"),
        ({"guided_json": '{"const": null}'}, "null"),
        ({"guided_regex": r"\d{3}-é+"}, r"\d{3}-é+"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"structured_outputs": {"regex": "ab", "json": None, "disable_fallback": False}}, "ab"),
        ({"structured_outputs": {"json_object": True}}, r"\{.*\}"),
        ({"guided_regex": "a{1,9}", "min_tokens": 20}, "a{9}"),
        ({"guided_regex": "[a-c]{9}", "custom_token_bans": [ord("a")], "top_k": 1}, "[bc]{9}"),
        # httpx would end a line at any of these.
        ({"guided_choice": ["\x85\u2028\u2029"]}, "\x85\u2028\u2029"),
        # A lead byte that is all but forced must still make whole characters.
        ({"guided_regex": "[^a]{9}", "logit_bias": {"237": 100}}, "[\ud000-\ud7ff]{9}"),
    ],
)
def test_each_field_constrains_the_text(server: Server, fields: Json, pattern: str) -> None:
    for choice in complete(server, asking(True, response_format=None, n=8) | fields).choices:
        assert choice.finish_reason == "stop"
        assert re.fullmatch(pattern, choice.text, re.DOTALL), choice.text


def test_a_model_that_would_write_only_white_space_finishes_its_json(server: Server) -> None:
    schema = {"properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    spaces = {str(ord(char)): 100 for char in " \t\r\n"}
    for choice in complete(server, asking(schema, logit_bias=spaces, n=8)).choices:
        assert choice.finish_reason == "stop"
        assert_valid(choice.text, schema)


def test_grpc_and_koboldai_take_grammars(server: Server) -> None:
    sampling = {"structured_output": {"choice": {"values": ["only"]}}}
    reply = grpc_client(server).call("Generate", {"text": "a", "sampling": sampling})
    assert reply.choices[0].text == "only"
    reply = post(
        server,
        "/api/v1/generate",
        prompt="a",
        max_length=9,
        max_context_length=99,
        grammar='root ::= "only"',
    )
    assert reply["results"][0]["text"] == "only"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_json": {"pattern": "["}}, "schema.pattern has a [ without a ]"),
        ({"guided_grammar": "root ::= nothing"}, "the grammar does not compile"),
        ({"guided_regex": "(((a{0,99}b?){0,99}c?){0,99}){0,99}" * 900}, "--grammar-timeout"),
        (
            {"guided_regex": "a", "guided_choice": ["a"]},
            "guided_choice cannot be used with guided_r",
        ),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos cannot be used"),
        ({"guided_regex": "a", "use_beam_search": True}, "use_beam_search"),
        ({"guided_regex": "ab", "allowed_token_ids": [ord("a")]}, "bans leave no token"),
        (
            {"structured_outputs": {"whitespace_pattern": " "}},
            'structured_outputs["whitespace_pattern"] is not supported',
        ),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(server: Server, fields: Json, cause: str) -> None:
    response = server.http.post("/v1/completions", json={"prompt": "a"} | fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert (
        post(server, "/v1/completions", prompt="a", guided_regex="b")["choices"][0]["text"] == "b"
    )


class City(pydantic.BaseModel):
    name: str
    country: Literal["France", "Japan", "Peru"]
    millions: int = pydantic.Field(ge=1, le=40)


def test_openais_parse_with_a_real_model(chat_server: Server) -> None:
    client = openai.OpenAI(base_url=f"{chat_server.url}/v1", api_key="none")
    request: Json = {
        "model": chat_server.model,
        "messages": [{"role": "user", "content": "Describe Paris, in France, as JSON."}],
        "temperature": 0,
    }
    (choice,) = client.chat.completions.parse(**request, response_format=City).choices
    assert choice.message.parsed
    assert (choice.message.parsed.name, choice.message.parsed.country) == ("Paris", "France")

    tools = [openai.pydantic_function_tool(City)]
    (choice,) = client.chat.completions.parse(
        **request, tools=tools, tool_choice="required"
    ).choices
    assert choice.finish_reason == "tool_calls"
    assert choice.message.tool_calls
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, City)
