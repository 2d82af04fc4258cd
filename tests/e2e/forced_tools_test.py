"""Calls that a grammar enforces, in each published format. The weights are random."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import pytest

from tests.e2e.tools_test import (
    CALLERS,
    CHAT,
    EOS,
    LLAMA,
    MISTRAL,
    NAMED_TOKENS,
    QUESTION,
    QWEN3,
    calls_of,
    train_tokenizer,
)
from tests.support.clients import Json, post
from tests.support.commands import DUMMY_FLAGS
from tests.support.server import Server, serve, write_dummy_model

DAYS = {"days": {"type": "integer", "minimum": 1, "maximum": 7, "description": "How many"}}
PARAMETERS = {
    "weather": {"type": "object", "properties": DAYS, "required": ["days"]},
    "time": {"type": "object", "properties": {}},
}
TOKENIZER = train_tokenizer()


def tools(**fields: object) -> list[Json]:
    functions = [{"name": k, "description": "d", "parameters": v} for k, v in PARAMETERS.items()]
    return [{"type": "function", "function": function | fields} for function in functions]


def favouring(biases: dict[str, float]) -> dict[str, float]:
    return {str(TOKENIZER.token_to_id(token)): bias for token, bias in biases.items()}


@dataclass
class Caller:
    name: str
    server: Server

    def ask(self, **fields: object) -> list[Json]:
        request = {"messages": QUESTION, "tools": tools(), "n": 8, "seed": 0, "max_tokens": 900}
        request["logit_bias"] = favouring(
            {EOS: 2, "<think>": -100, "<": -100 * (self.name == QWEN3)}
        )
        return list(post(self.server, CHAT, **request | fields)["choices"])


@pytest.fixture(scope="module", params=CALLERS)
def caller(
    request: pytest.FixtureRequest, data_dir: Path, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Caller]:
    folder = write_dummy_model(tmp_path_factory.mktemp("m"), vocab_size=TOKENIZER.get_vocab_size())
    TOKENIZER.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(NAMED_TOKENS))
    template = data_dir / "templates" / f"{request.param}.jinja"
    with serve(folder, *DUMMY_FLAGS, "--chat-template", template) as server:
        yield Caller(request.param, server)


def checked_calls(choice: Json) -> list[str]:
    assert choice["finish_reason"] == "tool_calls", choice
    calls = calls_of(choice["message"])
    for name, arguments in calls:
        jsonschema.validate(arguments, PARAMETERS[name] | {"additionalProperties": False})
    return [name for name, _ in calls]


def test_a_required_call_is_made(caller: Caller) -> None:
    choices = caller.ask(tool_choice="required", n=16)
    assert {name for choice in choices for name in checked_calls(choice)} == set(PARAMETERS)
    assert not any(choice["message"]["content"] for choice in choices)


def test_a_named_function_is_called_once(caller: Caller) -> None:
    named = {"type": "function", "function": {"name": "weather"}}
    assert [checked_calls(choice) for choice in caller.ask(tool_choice=named)] == 8 * [["weather"]]


def test_a_strict_tool_leaves_the_choice_but_not_the_arguments(caller: Caller) -> None:
    opener = {LLAMA: "<|python_tag|>", MISTRAL: "[TOOL_CALLS]"}.get(caller.name, "<tool_call>")
    request = {"tools": tools(strict=True), "parallel_tool_calls": False}
    for choice in caller.ask(**request, logit_bias=favouring({opener: 100})):
        assert len(checked_calls(choice)) == 1
    for choice in caller.ask(**request, logit_bias=favouring({"a": 100}), max_tokens=5):
        assert choice["message"]["content"] == "aaaaa"


def test_with_a_response_format_it_calls_or_answers(caller: Caller) -> None:
    choices = caller.ask(guided_choice=["Sunny"], n=32)
    assert {choice["finish_reason"] for choice in choices} == {"stop", "tool_calls"}
    assert {choice["message"]["content"] or "Sunny" for choice in choices} == {"Sunny"}


@pytest.mark.parametrize("caller", [QWEN3], indirect=True)
def test_reasoning_stays_free(caller: Caller) -> None:
    biases = favouring({"<think>": 100, "</think>": 100})
    choices = caller.ask(tools=None, guided_choice=["Sunny"], logit_bias=biases, n=16)
    assert {choice["message"]["content"] for choice in choices} == {"Sunny"}
    assert any(choice["message"].get("reasoning_content") for choice in choices)
